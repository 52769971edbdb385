"""From a checkpoint, an architecture or a recipe to an ``nn.Module``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from relscene.checkpoints.format import Checkpoint, find_checkpoint, read_checkpoint
from relscene.errors import UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.pytorch import get_device
from relscene.models.registry import load_model
from relscene.nn.module import SceneGraphModule
from relscene.nn.trainable_module import DataSource, TrainableModule, open_data
from relscene.training.distributed import DistributedContext
from relscene.training.recipe import Source
from relscene.training.recipe_loader import TrainingPlan, plan_training, read_recipe
from relscene.training.stage_runner import StageRunner

type _Path = str | os.PathLike[str]

_DATA_KEYS = "sources", "validation", "validation_fraction"


def load_module(
    model: _Path = "default", *, device: str | torch.device = "cpu"
) -> SceneGraphModule:
    """Return a checkpoint's model with its own names and weights, in evaluation mode.

    ``model`` is a shipped name, a checkpoint, or a training run's directory. Of a few-shot
    model, this is the starting model: the adapter is not part of the network.
    """
    checkpoint = read_checkpoint(find_checkpoint(model)).base
    module = SceneGraphModule(load_model(checkpoint), checkpoint)
    return module.to(get_device(str(device))).eval()


def prepare_training(
    model: _Path | None = None,
    *,
    data: DataSource,
    recipe: _Path | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
) -> TrainableModule:
    """Return a module to train on ``data``, a path or a result of ``open_dataset``.

    It starts from the checkpoint ``model``, or is the new model that ``recipe`` and ``settings``
    describe, as in ``relscene.train``. ``data`` replaces the recipe's sources and validation set.
    """
    overrides = {"feature_cache": False, **(settings or {})}
    for key in overrides:
        if key.partition(".")[0] in _DATA_KEYS:
            raise UsageError(f"settings cannot contain {key}; pass data, or call create_dataset")
    if model is not None:
        if recipe is not None or "initial_checkpoint" in overrides:
            raise UsageError("model excludes recipe and initial_checkpoint; pass only one of them")
        overrides["initial_checkpoint"] = str(find_checkpoint(model))
    dataset = open_data(data)
    resolved = read_recipe(None if recipe is None else os.fspath(recipe), overrides)
    changes = {"sources": (Source(credit=dataset.path.name),), "validation": None}
    # Without a seed of its own, the initialization follows the caller's torch.manual_seed.
    seed = resolved.seed if "seed" in resolved.model_fields_set else int(torch.randint(2**62, ()))
    resolved = resolved.model_copy(update=changes | {"validation_fraction": 0, "seed": seed})
    plan = plan_training(resolved, Path(recipe or "").parent)
    if not plan.stages:
        raise UsageError("every stage has 0 epochs, so the model has no losses")
    checkpoint = None if model is None else _select_loaded_checkpoint(plan)
    # The default runtime fills the feature cache through OpenVINO on a CPU.
    options = RuntimeOptions(str(device), "auto" if resolved.feature_cache else "torch")
    distributed = DistributedContext(options, process_count=1)
    runner = StageRunner(plan, Path(), options, distributed, [dataset], checkpoint)
    return TrainableModule(runner, resolved, plan.stages, is_loaded=checkpoint is not None)


def _select_loaded_checkpoint(plan: TrainingPlan) -> Checkpoint | None:
    """Return the initial checkpoint if it is trained as saved; None if a model is built on it."""
    recipe, checkpoint = plan.model_recipe, plan.model_recipe.initial_checkpoint
    assert checkpoint is not None
    settings, kind = dict(recipe.model_settings), checkpoint.config["kind"]
    if settings.pop("kind", kind) != kind or plan.architecture.adapts_checkpoints:
        return None
    if keys := sorted([*(f"model.{key}" for key in settings), *recipe.options.model_fields_set]):
        raise UsageError(
            f"{checkpoint.origin} is trained as it was saved, so settings cannot contain "
            f"{', '.join(keys)}; pass recipe instead of model to build a new one"
        )
    return checkpoint
