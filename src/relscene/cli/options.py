"""Options and arguments that several commands share."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from relscene.errors import DataError, UsageError
from relscene.filesystem import check_output_path
from relscene.formats.name_list import NAME_KEYS, read_name_list

type _Command = Callable[..., None]

IMAGE_OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")

_model_option = partial(Option, rich_help_panel="Running a model")
_dataset_option = partial(Option, rich_help_panel="Reading a data set")
_names_option = partial(Option, metavar="NAMES", rich_help_panel="Your own names")

ModelName = Annotated[
    str, Option(metavar="M", help="A shipped model, a checkpoint or a run directory.")
]
Threads = Annotated[int | None, _model_option(min=1, help="CPU threads.")]
BatchSize = Annotated[
    int | None,
    _model_option(min=1, max=64, help="Images per batch.", show_default="8 or 16 on CUDA, else 1"),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs.")]


def declare_runtime_options(
    *,
    device: Annotated[str, _model_option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    runtime: Annotated[str, _model_option(help="auto, openvino or torch.")] = "auto",
    precision: Annotated[str, _model_option(help="auto, fp32, bf16 or int8.")] = "auto",
    threads: Threads = None,
) -> None:
    """The fields of ``RuntimeOptions``."""


def declare_model_options(
    *,
    detector: Annotated[
        str | None,
        _model_option(
            metavar="NAME",
            help="A transformers detector, by hub name or directory, instead of the model's own.",
        ),
    ] = None,
    logit_adjust: Annotated[
        float, _model_option(help="Favor rare predicates: subtract this times log(prior).")
    ] = 0.0,
    stage: Annotated[
        str | None, _model_option(help="RRM's stage: rough or refined.", show_default="the last")
    ] = None,
    object_names: Annotated[
        str | None, _names_option(help="Only these objects: a,b,c, a text file or a JSON list.")
    ] = None,
    predicate_names: Annotated[str | None, _names_option(help="Only these predicates.")] = None,
    attribute_names: Annotated[str | None, _names_option(help="Only these attributes.")] = None,
    generic_person: Annotated[
        bool, _model_option("--generic-person", help="Say person, never man, woman, boy or girl.")
    ] = False,
) -> None:
    """The other keyword arguments of ``relscene.load``."""


def declare_dataset_options(
    *,
    split: Annotated[str | None, _dataset_option(help="Such as train, val or test.")] = None,
    images: Annotated[
        Path | None, _dataset_option(metavar="DIR", help="The image directory.")
    ] = None,
    only: Annotated[
        Path | None, _dataset_option(metavar="LIST", help="A text file of image names to keep.")
    ] = None,
    box_frame: Annotated[
        Literal["stored", "upright"] | None,
        _dataset_option(
            help="The pixels that the boxes of EXIF-rotated images refer to.",
            show_default="by recorded size, then by format",
        ),
    ] = None,
) -> None:
    """The keyword arguments that ``open_dataset`` and ``read_splits`` share."""


def add_option_group(
    group_name: str, *declarations: _Command, exclude: Sequence[str] = ()
) -> Callable[[_Command], _Command]:
    """Replace a command's parameter ``group_name`` by the parameters of ``declarations``.

    Typer has no reusable option groups. The command receives a dict of the options whose value
    is not the default, with each name list parsed to a tuple.
    """
    group = [
        parameter
        for declaration in declarations
        for parameter in signature(declaration).parameters.values()
        if parameter.name not in exclude
    ]

    def decorate_command(command: _Command) -> _Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            values = {p.name: v for p in group if (v := arguments.pop(p.name)) != p.default}
            values |= {key: _read_names(key, values[key]) for key in NAME_KEYS if key in values}
            command(**arguments, **{group_name: values})

        parameters = [p for p in signature(command).parameters.values() if p.name != group_name]
        parameters += group
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {p.name: p.annotation for p in parameters}
        return run_command

    return decorate_command


add_model_options = partial(
    add_option_group, "model_options", declare_runtime_options, declare_model_options
)
add_dataset_options = partial(add_option_group, "dataset_options", declare_dataset_options)


def format_flag(parameter_name: str) -> str:
    """Return "--object-names" for "object_names"."""
    return f"--{parameter_name.replace('_', '-')}"


def _read_names(parameter_name: str, argument: str) -> tuple[str, ...]:
    try:
        return read_name_list(argument)
    except DataError as error:
        raise UsageError(f"{format_flag(parameter_name)}: {error}") from error


def parse_query_arguments(arguments: list[str]) -> list[str]:
    """Return one query per argument if each has three or more words, else one joined query."""
    return arguments if all(len(part.split()) > 2 for part in arguments) else [" ".join(arguments)]


def check_output_file(option: str, path: Path, suffixes: Sequence[str], *, overwrite: bool) -> None:
    """Raise ``UsageError`` unless ``path`` has one of ``suffixes`` and may be written."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{option} {path}: give a file name that ends in {', '.join(suffixes)}")
    check_output_path(path, overwrite=overwrite, option=option)


def check_not_input(option: str, path: Path, input_paths: Iterable[Path | None]) -> None:
    """Raise ``UsageError`` if the output ``path`` is the same file as one of ``input_paths``."""
    if path.is_file() and any(p and os.path.exists(p) and path.samefile(p) for p in input_paths):
        raise UsageError(f"{option} {path} is an input of this run; choose another name")
