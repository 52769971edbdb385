"""Resolves a recipe name, a user's data set and overrides into a validated plan."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.datasets.layout import find_splits
from relscene.errors import UsageError, format_validation_error
from relscene.models.base import Architecture
from relscene.models.registry import get_architecture, list_architectures
from relscene.models.trainable import ModelRecipe, StageConfig
from relscene.training.recipe import Recipe
from relscene.training.recipe_migration import migrate_settings

RECIPE_DIRECTORY = Path(__file__).parents[1] / "recipes"
_FINE_TUNE = "fine-tune"
_DEFAULT_VALIDATION_FRACTION = 0.1
_MAX_EXTENDS_DEPTH, _MAX_FILE_BYTES = 8, 1_000_000

type Table = dict[str, Any]


class TrainingPlan(NamedTuple):
    """A recipe with its architecture-specific parts validated. Skipped stages are omitted."""

    recipe: Recipe
    architecture: type[Architecture]
    model_recipe: ModelRecipe
    stages: dict[str, StageConfig]


def list_shipped_recipes() -> dict[str, Path]:
    """Return the package's recipe files by name."""
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}


def read_recipe(name: str | None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Read a shipped recipe or a TOML file, or start from the defaults if ``name`` is None.

    Override keys are dotted, as in "photos.epochs".
    """
    with report_errors(name or "settings"):
        table = _read_table(name) if name else {}
        return Recipe.model_validate(apply_overrides(table, overrides or {}))


def resolve_recipe(
    name: str | None, data: Path, selection: Mapping[str, str], overrides: Mapping[str, Any]
) -> Recipe:
    """Return the recipe for ``data``: the directory of the recipe's sources, or else one data set.

    ``selection`` holds the user's source settings, such as ``split``.
    """
    name = name or _FINE_TUNE
    with report_errors(name):
        table = _read_table(name)
        uses_recipe_sources = table.get("sources") and (
            name not in list_shipped_recipes() or _contains_sources(data, table)
        )
        if not (uses_recipe_sources or "sources" in overrides):
            table = adapt_to_dataset(_remove_own_data(name, table), data, selection)
            if any(key == "detector" or key.startswith("model.detector") for key in overrides):
                table.pop("initial_checkpoint", None)  # the user's detector replaces its detector
        elif selection:
            raise UsageError(f"{name} lists its own [[sources]]; set {', '.join(selection)} there")
        return Recipe.model_validate(apply_overrides(table, overrides))


def plan_training(recipe: Recipe, data_directory: Path) -> TrainingPlan:
    """Select the architecture, and validate the settings that belong to it."""
    name = recipe.initial_checkpoint
    checkpoint = read_checkpoint(find_checkpoint(name)) if name else None
    kind = recipe.model.get("kind", checkpoint.config["kind"] if checkpoint else "two-stage")
    if "kind" in recipe.model and kind not in (kinds := list_architectures()):
        raise UsageError(f"model.kind must be one of {', '.join(kinds)}, not {kind!r}")
    architecture, extra = get_architecture(kind), recipe.model_extra or {}
    option_names = {*architecture.options_type.model_fields}
    tables = {k: v for k, v in extra.items() if k not in option_names and isinstance(v, dict)}
    with report_errors("recipe"):
        options = architecture.options_type.model_validate(
            {k: extra[k] for k in extra if k not in tables}
        )
        model_recipe = ModelRecipe(recipe.model, options, checkpoint, data_directory)
        defaults = architecture.get_default_stages(model_recipe)
    stage_names = [*dict.fromkeys([*defaults, *recipe.stages])]
    for name in tables.keys() - set(stage_names):
        raise UsageError(
            f"{name}: unknown setting; this model's stages are {', '.join(stage_names)}"
        )
    stages = {}
    for name in stage_names:
        if not name.replace("-", "_").isidentifier():  # it becomes part of file names
            raise UsageError(f"stage name {name!r} may contain only letters, digits, - and _")
        settings = defaults.get(name, {}) | tables.get(name, {})
        with report_errors(f"stage {name}"):
            stage = architecture.stage_type.model_validate(settings)
        if stage.steps or stage.epochs:
            stages[name] = stage
    return TrainingPlan(recipe, architecture, model_recipe, stages)


@contextmanager
def report_errors(origin: str) -> Iterator[None]:
    """Convert errors of invalid settings to ``UsageError``, prefixed with ``origin``."""
    try:
        yield
    except ValidationError as error:
        raise UsageError(f"{origin}: {format_validation_error(error)}") from error
    except RecursionError:
        raise UsageError(f"{origin}: tables or arrays are nested too deeply") from None


def _read_table(name: str, base_directory: Path = Path(), depth: int = 0) -> Table:
    shipped_paths = list_shipped_recipes()
    path = shipped_paths.get(name, base_directory / name)
    if not path.is_file():
        raise UsageError(f"{name} is neither a recipe file nor one of: {', '.join(shipped_paths)}")
    if depth > _MAX_EXTENDS_DEPTH:
        raise UsageError(f"{path}: extends forms a cycle, or a chain of over {_MAX_EXTENDS_DEPTH}")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UsageError(f"{path}: a recipe may have at most {_MAX_FILE_BYTES:,} bytes")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path}: not TOML in UTF-8: {error}") from error
    table = _normalize_table(table)
    base = table.pop("extends", None)
    return _merge_tables(_read_table(str(base), path.parent, depth + 1), table) if base else table


def _normalize_table(table: Table) -> Table:
    """Migrate keys, and move the settings of ``[stages.NAME]`` to ``[NAME]``, where they merge."""
    if isinstance(stages := table.get("stages"), dict):
        table = _merge_tables(table, stages) | {"stages": {name: {} for name in stages}}
    return migrate_settings(table)


def _merge_tables(base: Table, changes: Mapping[str, Any]) -> Table:
    """Merge key by key, except that a table of another ``kind`` replaces the old one."""
    merged = dict(base)
    for key, value in changes.items():
        old: Any = merged.get(key)
        are_tables = isinstance(old, dict) and isinstance(value, dict)
        if are_tables and key == "model" and "kind" in value:
            old = {"kind": value["kind"]} | old  # naming the architecture keeps its keys
        if are_tables and value.get("kind", old.get("kind")) == old.get("kind"):
            value = _merge_tables(old, value)
        merged[key] = value
    return merged


def apply_overrides(table: Table, overrides: Mapping[str, Any]) -> Table:
    """Return ``table`` with the settings of dotted keys, such as "photos.epochs"."""
    changes: Table = {}
    for key, value in sorted(overrides.items(), key=lambda item: not item[0].endswith("kind")):
        for part in reversed(key.split(".")):
            value = {part: str(value) if isinstance(value, Path) else value}
        changes = _merge_tables(changes, value)
    return _merge_tables(table, _normalize_table(changes))


def _contains_sources(data: Path, table: Table) -> bool:
    """Return whether ``data`` is the data that a shipped recipe was written for."""
    sources = [*table["sources"], *filter(None, [table.get("validation")])]
    if paths := [source["path"] for source in sources if "path" in source]:
        return any((data / path).exists() for path in paths)
    return {source["split"] for source in sources} <= find_splits(data, None).keys()


def _remove_own_data(name: str, table: Table) -> Table:
    """Return the recipe that stands for ``name`` on a user's data set."""
    if name in list_shipped_recipes() and "fine_tune_recipe" in table:
        table = _read_table(table["fine_tune_recipe"]) | {"initial_checkpoint": name}
    elif table.get("sources"):
        table = {k: v for k, v in table.items() if k not in ("validation", "terms", "description")}
    return table


def adapt_to_dataset(table: Table, data: Path, selection: Mapping[str, str]) -> Table:
    """Replace the recipe's sources with the user's data set."""
    source = {"credit": data.absolute().name, **selection}
    if not selection.keys() & {"split", "only"}:
        splits = find_splits(data, Path(selection["images"]) if "images" in selection else None)
        if "train" in splits:
            source["split"] = "train"
            if "val" in splits:
                table.setdefault("validation", source | {"split": "val"})
    return {"validation_fraction": _DEFAULT_VALIDATION_FRACTION, **table, "sources": [source]}
