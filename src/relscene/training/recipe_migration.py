"""Translates the recipe keys of relscene 0.1 to the current ones."""

import copy
from collections.abc import Mapping
from typing import Any

from relscene.errors import UsageError

# Applied in order.
RECIPE_KEYS = {
    "start": "initial_checkpoint",
    "hold_out": "validation_fraction",
    "views": "view_count",
    "mirror": "horizontal_flip",
    "calibration": "calibration_image_count",
    "judge": "rescorer",
    "referring": "model",
    "decoder": "model.decoder",
    "trunk": "model.trunk",
    "backbone_rate": "backbone_lr_multiplier",
}
SOURCE_KEYS = {"photos": "use_images", "share": "sampling_weight"}
STAGE_KEYS = {
    "batch": "batch_size",
    "parts": "micro_batch_count",
    "optimiser": "optimizer",
    "rate": "learning_rate",
    "decay": "weight_decay",
    "clip": "max_grad_norm",
    "drops": "lr_milestones",
    "drop": "lr_gamma",
}
_KINDS_BY_KEYS = {
    ("referring",): "ssas",
    ("trunk",): "one-stage",
    ("decoder", "start"): "detector-one-stage",
}
_STAGE_NAMES = "dense judge rcnn pairs photos detections entities triplets shifts".split()


def migrate_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a recipe file's settings, or of overrides, with current keys."""
    migrated = copy.deepcopy(dict(settings))
    sources = migrated.get("sources")
    sources = sources if isinstance(sources, list | tuple) else ()
    for source in (*sources, migrated.get("validation")):
        _move_keys(source, SOURCE_KEYS)
    for name in _STAGE_NAMES:
        _move_keys(migrated.get(name), STAGE_KEYS)
    _move_keys(migrated.get("matching"), {"least_overlap": "min_iou"})
    _move_keys(migrated, RECIPE_KEYS)
    # These keys used to select the architecture.
    for keys, kind in _KINDS_BY_KEYS.items():
        if settings.keys() >= set(keys) and isinstance(migrated["model"], dict):
            migrated["model"].setdefault("kind", kind)
    # A self-contained one-stage recipe in the former layout had other defaults.
    has_source = "start" in settings or "trunk" in settings
    if has_source and settings.keys() >= {"decoder", "triplets"} and "extends" not in settings:
        migrated.setdefault("view_count", 2 if migrated.get("horizontal_flip", True) else 1)
        if isinstance(migrated.get("entities"), dict):
            migrated["entities"].setdefault("epochs", 1)
    return migrated


def _move_keys(table: Any, new_paths: Mapping[str, str]) -> None:
    """Move keys in place. A new path may be nested by one level, as in "model.trunk"."""
    for old_key, new_path in new_paths.items() if isinstance(table, dict) else ():
        if old_key in table:
            parent, _, new_key = new_path.rpartition(".")
            value = table.pop(old_key)
            target = table.setdefault(parent, {}) if parent else table
            if not isinstance(target, dict) or new_key in target:
                raise UsageError(
                    f"{old_key} is the former name of {new_path}; set only one of them"
                )
            target[new_key] = value
