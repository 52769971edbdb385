"""The recipe settings and training stages of a two-stage model."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from relscene.checkpoints.format import Checkpoint, find_checkpoint, read_checkpoint
from relscene.errors import UsageError
from relscene.models.config import DropoutRate, Probability
from relscene.models.trainable import ModelRecipe, Settings, StageConfig
from relscene.models.two_stage.network import TwoStageConfig

type Task = Literal["predcls", "sgcls", "sgdet"]
TASKS: tuple[Task, ...] = ("predcls", "sgcls", "sgdet")


class TwoStageOptions(Settings):
    """A recipe's top-level keys. ``detector`` and ``head`` name a model, as ``--model`` does."""

    # Reuse this model's detector, and a two-stage model's classes. An open-vocabulary model and a
    # model with the dense detector form an ensemble.
    detector: str | tuple[str, str] | None = None
    head: str | None = None  # reuse this model's relation head, which has the same names
    coco: bool = True  # the dense detector also gets the COCO classes that the data lacks
    backbone_weights: str = ""  # an R-CNN backbone's initial weights, by hub name
    words: str = ""  # the head's word vectors: a GloVe file, an encoder's hub name, or "none"


class TwoStageStage(StageConfig):
    """A stage. The settings after ``applies`` concern the relation head."""

    objective: Literal["dense", "rescorer", "rcnn", "head"] = "head"
    trainable: tuple[str, ...] = ("head.", "source_offsets")
    applies: bool = True  # False if the model lacks the stage's part, or reuses it
    # Pairs sampled from a graph. If ``weighted``, their weights compensate for the sampling, which
    # keeps the probabilities calibrated.
    max_related_count: PositiveInt = Field(default=64, alias="related")
    max_unrelated_count: PositiveInt = Field(default=32, alias="unrelated")
    weighted: bool = True
    jitter: Probability = 0.04  # noise on true boxes in PredCls, as a fraction of their size
    tasks: tuple[Task, ...] = Field(default=TASKS, min_length=1)  # one is drawn per sample
    replay: Probability = 0.1  # the sampling weight of graphs without images
    channel_dropout: DropoutRate = Field(default=0.1, alias="hide_channels")
    roi_lr_multiplier: PositiveFloat = Field(default=1, alias="dense_rate")
    word_noise: NonNegativeFloat = 0.3  # the norm of the noise on a unit word vector
    leave_one_out: bool = True  # a pair's frequency prior excludes its own annotation

    @model_validator(mode="before")
    @classmethod
    def _skip_unless_applicable(cls, settings: Any) -> Any:
        is_skipped = not settings.get("applies", True)
        return settings | {"epochs": 0, "steps": None} if is_skipped else settings

    def get_lr_multiplier(self, parameter_name: str) -> float:
        is_roi_layer = parameter_name.startswith(("head.object_mlp.", "head.union.mlp."))
        multiplier = self.roi_lr_multiplier if is_roi_layer else 1
        return multiplier * super().get_lr_multiplier(parameter_name)


def read_detector_checkpoints(recipe: ModelRecipe) -> dict[str, Checkpoint]:
    """Return the checkpoints that ``detector`` names, or else the initial one, by their kind."""
    if not (names := recipe.options.detector):
        initial = _get_initial_checkpoint(recipe)
        return {"two-stage": initial} if initial else {}
    names = (names,) if isinstance(names, str) else names
    checkpoints = [read_checkpoint(find_checkpoint(name)) for name in names]
    by_kind = {checkpoint.config["kind"]: checkpoint for checkpoint in checkpoints}
    if by_kind.keys() - {"two-stage", "open-vocabulary"} or len(by_kind) < len(names):
        raise UsageError(
            f"detector: {' and '.join(names)} is not a two-stage model such as easg, "
            "an open-vocabulary model such as default, or one of each"
        )
    return by_kind


def read_head_checkpoint(recipe: ModelRecipe) -> Checkpoint | None:
    """Return the checkpoint that ``head`` names, or else the initial one."""
    if name := recipe.options.head:
        return require_two_stage(read_checkpoint(find_checkpoint(name)), "head")
    return _get_initial_checkpoint(recipe)


def _get_initial_checkpoint(recipe: ModelRecipe) -> Checkpoint | None:
    """Of an ensemble, keep only the dense member, which can learn the data's classes."""
    checkpoint = recipe.initial_checkpoint and require_two_stage(recipe.initial_checkpoint)
    if checkpoint is None or (detector := checkpoint.config["detector"])["kind"] != "ensemble":
        return checkpoint
    tensors = {
        name.replace("detector.dense.", "detector."): tensor
        for name, tensor in checkpoint.tensors.items()
        # The dense detector has another feature map, so the head's projection of it starts anew.
        if not name.startswith(("detector.open_vocabulary.", "head.channel_reduction."))
    }
    config = {**checkpoint.config, "detector": detector["dense"]}
    return replace(checkpoint, config=config, tensors=tensors)


def require_two_stage(checkpoint: Checkpoint | None, key: str = "initial_checkpoint") -> Checkpoint:
    """Return the checkpoint that the recipe's ``key`` names, which must be a two-stage model."""
    if checkpoint is None or checkpoint.config["kind"] != "two-stage":
        origin = checkpoint.origin if checkpoint else "unset"
        raise UsageError(f"{key} ({origin}) must name a two-stage model, such as easg")
    return checkpoint


def _inherit_detector_settings(recipe: ModelRecipe) -> dict[str, Any]:
    """Return the [model] settings that the detector's checkpoints determine."""
    configs = {kind: each.config for kind, each in read_detector_checkpoints(recipe).items()}
    if config := configs.get("open-vocabulary"):  # a detector does not use the calibration
        configs["open-vocabulary"] = {k: v for k, v in config.items() if k != "calibration"}
    if "two-stage" not in configs:
        return {"detector": configs["open-vocabulary"]} if configs else {}
    detector, words = (configs["two-stage"][key] for key in ("detector", "words"))
    if "open-vocabulary" in configs:
        if detector["kind"] != "dense":
            raise UsageError("detector: an ensemble needs the dense detector, as in easg-dense")
        detector = {"kind": "ensemble", "dense": detector}
        detector["open_vocabulary"] = configs["open-vocabulary"]
    return {"detector": detector, "words": words}


def resolve_config(recipe: ModelRecipe) -> TwoStageConfig:
    """Combine the recipe's [model] table with the configs of the checkpoints that it names."""
    settings, options = dict(recipe.model_settings), recipe.options
    detector_sources = {
        "initial_checkpoint": recipe.initial_checkpoint,
        "detector": options.detector,
        "[model.detector]": "detector" in settings,
    }
    if len(keys := [key for key, value in detector_sources.items() if value]) > 1:
        raise UsageError(f"{keys[0]} and {keys[1]} both determine the detector; remove one")
    settings |= _inherit_detector_settings(recipe)
    source = read_head_checkpoint(recipe)
    if source and (options.head or "head" not in settings):
        settings["head"] = source.config["head"]
    return TwoStageConfig.model_validate(settings)


def build_default_stages(recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
    """Return every stage, so that one recipe suits any detector and head."""
    config, options = resolve_config(recipe), recipe.options
    detector_kind = None if options.detector else config.detector.kind
    head = {"applies": config.head.kind != "freq" and not options.head, "weight_decay": 0.1}
    dense = {"applies": detector_kind == "dense", "weight_decay": 0.1}
    return {
        "dense": dense
        | {"objective": "dense", "trainable": ("detector.members.",)}
        | {"epochs": 5, "batch_size": 12, "learning_rate": 2e-3},
        "rescorer": dense
        | {"objective": "rescorer", "trainable": ("detector.rescorer.",)}
        | {"epochs": 12, "batch_size": 4, "learning_rate": 3e-3},
        "rcnn": {"applies": detector_kind == "rcnn", "objective": "rcnn"}
        | {"trainable": ("backbones.", "detector."), "epochs": 12, "batch_size": 8}
        | {"optimizer": "sgd", "learning_rate": 8e-3, "weight_decay": 1e-4, "max_grad_norm": 5},
        "pairs": head
        | {"use_images": False, "epochs": 12, "batch_size": 96, "learning_rate": 3e-3},
        "photos": head | {"epochs": 8, "batch_size": 32, "learning_rate": 1e-3},
        "detections": head
        | {"tasks": ("sgdet",), "epochs": 0, "batch_size": 32}
        | {"learning_rate": 1e-4, "weight_decay": 0},
    }
