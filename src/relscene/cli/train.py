"""``relscene train``: train a model from a data set or a recipe."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from relscene import training
from relscene.cli import options
from relscene.errors import UsageError


@options.add_option_group("runtime_options", options.declare_runtime_options)
@options.add_dataset_options()
def train(
    recipe: Annotated[
        str | None,
        Argument(
            metavar="[RECIPE]",
            help="A shipped recipe's name or a TOML file. Without one, few-shot training.",
        ),
    ] = None,
    *,
    data: Annotated[
        Path | None,
        Option(metavar="DATASET", help="A data set, or the base directory of the recipe's paths."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="The run's directory.", show_default="runs/ and the recipe's name"
        ),
    ] = None,
    keep_names: Annotated[
        bool,
        Option("--keep-names", help="Add the data's names to the default model's; do not replace."),
    ] = False,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Override a setting, as in photos.epochs=8."),
    ] = None,
    dataset_options: dict[str, Any],
    runtime_options: dict[str, Any],
) -> None:
    """Train a model. Run it again to resume after an interruption."""
    overrides = dict(map(parse_override, settings or ()))
    path, card = training.train(
        data,
        out,
        recipe=recipe,
        keep_names=keep_names,
        settings=overrides,
        **dataset_options,
        **runtime_options,
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"{path}\n{card.format_scores()}".strip())


def parse_override(text: str) -> tuple[str, Any]:
    """Split "photos.epochs=8" into key and value. A value that is not TOML is a string."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not key or not separator:
        raise UsageError(f"--set takes NAME=VALUE, such as photos.epochs=8, not {text!r}")
    literal = value.lower() if value.lower() in ("true", "false") else value
    try:
        return key, tomllib.loads(f"value = {literal}")["value"]
    except ValueError, RecursionError:
        return key, value
