"""Builds a recipe's model and trains or restores each of its stages."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map

from relscene.checkpoints.format import (
    RANGES_PREFIX,
    Checkpoint,
    Tensors,
    find_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import ModelCard, TrainingData, View
from relscene.datasets import Dataset
from relscene.errors import DataError, ModelError, UsageError
from relscene.filesystem import hash_value
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.pytorch import can_compile, has_bf16
from relscene.inference.calibration import measure_int8_ranges
from relscene.inference.text_encoder import load_label_encoder
from relscene.models.registry import create_checkpoint, load_model
from relscene.models.trainable import Example, StageConfig, TrainingContext
from relscene.training.checkpoint_writer import read_state, write_state
from relscene.training.dataset import ImageLoader, SceneGraphDataset
from relscene.training.distributed import DistributedContext
from relscene.training.feature_cache import FeatureCache
from relscene.training.recipe import Recipe
from relscene.training.recipe_loader import TrainingPlan, report_errors
from relscene.training.sessions import open_openvino_session
from relscene.training.sources import NameSelector, hash_examples, read_training_set
from relscene.training.trainer import Environment, Trainer, Weights

log = logging.getLogger(__name__)

_SAMPLE_KEYS = set(
    "seed view_count horizontal_flip crop_probability crop_scale short_sides".split()
)
# In fp32 copies of the trainable weights: two resume states during a save, each with weights, two
# moments, EMA and best weights; and four float16 checkpoints. Each stage's result adds one.
_DISK_COPY_COUNT = 12


class StageRunner:
    """Holds the data and the model of a run. Constructing it writes nothing.

    ``datasets`` are the recipe's sources, already opened. With ``loaded_checkpoint``, the model is
    that checkpoint's, with its names and weights, instead of the one that the recipe builds.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        directory: Path,
        options: RuntimeOptions,
        distributed: DistributedContext,
        datasets: Sequence[Dataset] = (),
        loaded_checkpoint: Checkpoint | None = None,
    ) -> None:
        recipe, architecture, model_recipe, self._stages = plan
        self._recipe, self._distributed, device = recipe, distributed, distributed.device
        is_optimized = options.runtime != "torch"
        select_names: NameSelector = partial(architecture.select_names, model_recipe)
        if loaded := loaded_checkpoint:
            select_names = lambda *_: (loaded.vocabulary, loaded.attribute_names)  # noqa: E731
        with report_errors("model"):
            data = read_training_set(recipe, model_recipe.data_directory, select_names, datasets)
            self.data = data
            examples = data.examples + data.validation_examples
            label_names = data.vocabulary.objects
            if architecture.keeps_unknown_labels:
                labels = {label for example in examples for label in example.graph.labels}
                label_names += tuple(sorted(labels - set(label_names)))
            self.context = TrainingContext(
                *(model_recipe, data.vocabulary, data.attribute_names, label_names),
                tuple(source.name for source in recipe.sources),
                *(data.examples, data.validation_examples, device),
                embed_names=_embed_names,
                load_pixels=partial(_load_pixels, recipe),
                use_compile=is_optimized and can_compile(device),
            )
            torch.manual_seed(recipe.seed)
            model = load_model(loaded) if loaded else architecture.build_for_training(self.context)
            self.model = model.to(device)
        self._trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._parent = architecture.get_parent_checkpoint(model_recipe)
        self._card = create_model_card(recipe, data.examples, self._parent)
        self._log_prior = compute_log_prior(data.examples, data.vocabulary.predicates)
        views = [backbone.view for backbone in model.describe().backbones.values()]
        self._image_loader = ImageLoader(views, recipe)
        if recipe.image_cache:
            self._image_loader.preload(examples)
        text = tree_map(lambda x: x.detach().to(device), model.build_text_embeddings(self.context))
        self.text = text
        # Identifies all that determines the current weights, so that no stage result can be stale.
        settings = model_recipe.options.model_dump_json(), recipe.model_dump(include=_SAMPLE_KEYS)
        checkpoint, self._session = self._create_checkpoint({}), None
        self.initial_checkpoint = checkpoint
        self._key = hash_value((settings, checkpoint.content_hash, hash_examples(examples)))
        if is_optimized and device.type == "cpu" and options.precision in ("auto", "int8"):
            # With inherited ranges, the cached features are the int8 ones that inference computes.
            checkpoint = self._create_checkpoint({}, self._get_inherited_ranges())
            self._session = open_openvino_session(checkpoint, options.threads)
        prefers_bf16 = options.precision == "auto" and is_optimized and has_bf16(device)
        use_bf16 = prefers_bf16 or options.precision == "bf16"
        self._environment = Environment(
            directory, distributed, text, use_bf16, recipe.worker_count, self._write_checkpoint
        )

    def estimate_disk_bytes(self) -> int:
        """Return an upper bound of the output directory's size."""
        weight_bytes = sum(parameter.nbytes for parameter in self._trainable.values())
        return weight_bytes * (_DISK_COPY_COUNT + len(self._stages))

    def run_stages(self) -> Checkpoint:
        """Train or restore every stage, and return the model with its int8 ranges."""
        for name, stage in self._stages.items():
            self._run_stage(name, stage)
        self.model.eval()
        return self.create_final_checkpoint()

    def create_final_checkpoint(self) -> Checkpoint:
        """Return the current weights with their int8 ranges. The model must be in eval mode."""
        return self._create_checkpoint({}, self._get_int8_ranges())

    def start_stage(self, name: str, stage: StageConfig) -> None:
        """Select the parameters that ``stage`` trains, and its losses."""
        for parameter_name, parameter in self._trainable.items():
            parameter.requires_grad_(stage.get_lr_multiplier(parameter_name) > 0)
        self.model.start_stage(self.context, name, stage)
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise UsageError(f"Stage {name!r}: trainable = {stage.trainable} matches no parameter")

    def _run_stage(self, name: str, stage: StageConfig) -> None:
        model, environment = self.model, self._environment
        self._key = hash_value((self._key, name, stage.model_dump_json()))
        path = environment.output_directory / "stages" / f"{name}-{self._key[:12]}.pt"
        seed = int(hash_value((name, self._recipe.seed))[:8], 16)
        torch.manual_seed(seed)
        self.start_stage(name, stage)
        if weights := self._distributed.broadcast_result(lambda: read_state(path)):
            log.info("%s: restored from an earlier run", name)
        else:
            model.train()
            splits = [
                [example for example in model.select_examples(stage, split) if example.weight]
                for split in (self.data.examples, self.data.validation_examples)
            ]
            datasets = self.create_datasets(stage, splits)
            state_path = path.with_suffix(".progress")
            if not datasets[0].examples:
                raise DataError(f"Stage {name!r}: no source has examples that it can train on")
            weights = Trainer(model, name, stage, datasets, environment, seed, state_path).fit()
            if self._distributed.is_main:
                write_state(path, weights)
                state_path.unlink(missing_ok=True)
        model.load_state_dict(weights, strict=False)

    def create_datasets(
        self, stage: StageConfig, splits: Sequence[Sequence[Example]]
    ) -> list[SceneGraphDataset]:
        """Create one dataset per split, over cached features if that is possible."""
        model, recipe, read_features = self.model, self._recipe, None
        is_frozen = not any(parameter.requires_grad for parameter in model.backbones.parameters())
        has_fixed_views = recipe.view_count and not recipe.short_sides
        if stage.use_images and recipe.feature_cache and is_frozen and has_fixed_views:
            cache = FeatureCache(
                model, self._image_loader, self._session, use_bf16=self._environment.use_bf16
            )
            if cache.fill([e for split in splits for e in split], recipe, self._distributed):
                read_features = cache.read_features
        image_loader = self._image_loader if stage.use_images else None
        readers = image_loader, read_features, model.create_target_builder(self.context, stage)
        return [SceneGraphDataset(examples, recipe, self.context, *readers) for examples in splits]

    def _get_int8_ranges(self) -> Tensors:
        """Keep the parent checkpoint's ranges if it has the same backbones, or measure them."""
        if not (count := self._recipe.calibration_image_count):
            return {}
        if (ranges := self._get_inherited_ranges()) is not None:
            return ranges
        examples = {each.image_hash: each for each in self.data.examples if each.image_path}
        images = (self._image_loader.decode(examples[key]) for key in sorted(examples)[:count])
        return measure_int8_ranges(self.model, images)

    def _get_inherited_ranges(self) -> Tensors | None:
        name = self._recipe.int8_ranges
        parent = read_checkpoint(find_checkpoint(name)) if name else self._parent
        backbones = self.model.describe().backbones
        for key, backbone in backbones.items():
            source = parent.metadata.backbones.get(key) if parent else None
            if source and name:  # named ranges also serve another input size and further outputs
                options = backbone.options | source.options
                source = source.model_copy(update={"view": backbone.view, "options": options})
            if source != backbone:
                return None
        assert parent is not None
        names = {RANGES_PREFIX + name for name in backbones}
        return {name: tensor for name, tensor in parent.tensors.items() if name in names}

    def _create_checkpoint(self, weights: Weights, ranges: Tensors | None = None) -> Checkpoint:
        data, state = self.data, self.model.state_dict() | weights
        tensors = {"log_prior": self._log_prior, **(ranges or {})}
        checkpoint = create_checkpoint(
            self.model, data.vocabulary, self._card, tensors, data.attribute_names, state
        )
        for name, tensor in checkpoint.tensors.items():
            if not np.isfinite(tensor).all():
                raise ModelError(f"tensor {name!r} is not finite in float16; reduce learning_rate")
        return checkpoint

    def _write_checkpoint(self, name: str, weights: Weights) -> None:
        path = self._environment.output_directory / f"{name}.safetensors"
        write_checkpoint(path, self._create_checkpoint(weights))


def create_model_card(
    recipe: Recipe, examples: Sequence[Example], parent: Checkpoint | None
) -> ModelCard:
    """Credit the recipe's sources, and the other sources of its parent checkpoint."""
    counts = Counter(example.source_index for example in examples)
    data = [
        TrainingData(
            credit=source.credit or "unnamed data",
            terms=source.terms,
            graphs=counts[index],
            photos=counts[index] * source.use_images,
        )
        for index, source in enumerate(recipe.sources)
    ]
    inherited = parent.card if parent else ModelCard()
    credits = {source.credit for source in recipe.sources}
    data += [x for x in inherited.data if x not in data and x.credit not in credits]
    terms = recipe.terms or inherited.terms
    return ModelCard(description=recipe.description, terms=terms, data=tuple(data))


def compute_log_prior(examples: Sequence[Example], predicates: Sequence[str]) -> np.ndarray:
    """Return each predicate's smoothed log frequency, relative to the commonest."""
    counts = Counter(name for e in examples if not e.is_auxiliary for name in e.graph.predicates)
    smoothed = np.array([counts[name] + 1 for name in predicates])
    return np.asarray(np.log(smoothed / smoothed.max()), np.float16)


def _embed_names(source: Pretrained, names: Sequence[str]) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        return torch.from_numpy(load_label_encoder(RuntimeOptions("cpu", "torch"), source)(names))


def _load_pixels(recipe: Recipe, example: Example, view: View) -> torch.Tensor:
    loader = ImageLoader([view], recipe)
    return torch.tensor(loader.resize(loader.decode(example)).pixels[0])
