"""``train``: produces a model from a data set, a recipe, or both."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from relscene.checkpoints.format import RUN_FILE
from relscene.checkpoints.metadata import ModelCard
from relscene.errors import UsageError
from relscene.inference.backends import RuntimeOptions, require_torch

log = logging.getLogger(__name__)

type _Path = str | os.PathLike[str]


class TrainingResult(NamedTuple):
    """A finished run: its checkpoint, which ``load`` accepts, and the card with its scores."""

    path: Path
    card: ModelCard


def train(
    data: _Path | None = None,
    out: _Path | None = None,
    *,
    recipe: _Path | None = None,
    keep_names: bool = False,
    settings: Mapping[str, Any] | None = None,
    split: str | None = None,
    images: _Path | None = None,
    only: _Path | None = None,
    box_frame: str | None = None,
    device: str = "auto",
    runtime: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
) -> TrainingResult:
    """Adapt the default model to a data set by few-shot training, or run a recipe.

    Call it again to resume. ``keep_names`` adds the data's names to the model's instead of
    replacing them. ``settings`` overrides the recipe's, as in ``{"photos.epochs": 8}``. Messages go
    to the logger "relscene".
    """
    options = RuntimeOptions(str(device), runtime, precision, threads)
    name = None if recipe is None else os.fspath(recipe)
    if data is None and name is None:
        raise UsageError("give a data set with --data, or a recipe")
    require_torch("training")
    from relscene.training.few_shot.run import run_few_shot
    from relscene.training.few_shot.settings import find_unsupported_setting, resolve_settings
    from relscene.training.recipe_loader import resolve_recipe
    from relscene.training.run import run_recipe

    data_directory = Path(name or "").parent if data is None else Path(data).expanduser()
    paths = {"images": images, "only": only}
    selection = {
        key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path
    }
    selection |= {
        key: value for key, value in (("split", split), ("box_frame", box_frame)) if value
    }
    output_directory = Path(
        out or Path("runs", Path(name or data_directory.absolute()).stem)
    ).expanduser()
    overrides = dict(settings or {})
    cause = f"the recipe {name}" if name else find_unsupported_setting(overrides)
    if cause is None:
        overrides |= {"keep_names": True} if keep_names else {}
        few_shot = resolve_settings(data_directory, selection, overrides)
        checkpoint = run_few_shot(few_shot, data_directory, output_directory, options)
    elif keep_names:
        raise UsageError(f"--keep-names requires few-shot training, which does not take {cause}")
    else:
        if not name:
            log.warning("Few-shot training does not take %s, so the fine-tune recipe runs", cause)
        resolved = resolve_recipe(name, data_directory, selection, overrides)
        checkpoint = run_recipe(resolved, data_directory, output_directory, options)
    return TrainingResult(output_directory / RUN_FILE, checkpoint.card)
