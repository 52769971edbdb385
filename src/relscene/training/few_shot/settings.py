"""The settings of few-shot training, and the rule that selects it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.training.recipe import Recipe
from relscene.training.recipe_loader import adapt_to_dataset, apply_overrides, report_errors

_SHARED_KEYS = set(
    "description terms seed validation validation_fraction protocol merge_iou".split()
)


class FewShotRecipe(Recipe):
    """Of a recipe's own keys, only ``_SHARED_KEYS`` and ``initial_checkpoint`` apply."""

    model_config = ConfigDict(extra="forbid")

    initial_checkpoint: str = "default"
    keep_names: bool = False
    # The precision of the prior on each name's weights. Higher stays closer to zero-shot.
    regularization: float = Field(default=1.0, ge=1e-3, le=1e6)
    recall_weight: float = Field(default=2.0, ge=0.1, le=10)  # the threshold maximizes this F-beta


def find_unsupported_setting(overrides: Mapping[str, Any]) -> str | None:
    """Return what requires gradient training, if anything does."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        return "more than one process"
    with report_errors("settings"):
        table = apply_overrides({}, overrides)
    if isinstance(name := table.get("initial_checkpoint"), str) and not (
        name and read_checkpoint(find_checkpoint(name)).metadata.is_open_vocabulary
    ):
        return f"initial_checkpoint {name!r}"
    keys = _SHARED_KEYS | FewShotRecipe.__annotations__.keys()
    return next((f"the setting {key!r}" for key in table if key not in keys), None)


def resolve_settings(
    data: Path, selection: Mapping[str, str], overrides: Mapping[str, Any]
) -> FewShotRecipe:
    """Return the recipe for one data set. ``selection`` has source settings, such as ``split``."""
    table = adapt_to_dataset({"validation_fraction": 0}, data, selection)
    with report_errors("settings"):
        return FewShotRecipe.model_validate(apply_overrides(table, overrides))
