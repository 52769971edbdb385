"""``relscene convert``."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from relscene.cli import options
from relscene.cli.terminal import print_message
from relscene.errors import UsageError
from relscene.filesystem import check_output_path


@options.add_dataset_options()
def convert(
    source: Annotated[Path, Argument(metavar="DATASET", help="A file or directory.")],
    output_path: Annotated[
        Path, Argument(metavar="FILE", help="Named .jsonl, .json (COCO) or .csv, optionally .gz.")
    ],
    *,
    format: Annotated[
        str | None, Option(help="jsonl, coco, csv or label-studio.", show_default="by FILE")
    ] = None,
    dataset_options: dict[str, Any],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    skip_broken: Annotated[
        bool, Option("--skip-broken", help="Skip malformed items, and count them.")
    ] = False,
    keep_names: Annotated[
        bool, Option("--keep-names", help="Keep DATASET's image names, not paths relative to FILE.")
    ] = False,
) -> None:
    """Write a data set as a graph file, COCO with relations, CSV or Label Studio tasks."""
    from relscene.datasets import open_dataset
    from relscene.datasets.conversion import resolve_output_format, write_dataset
    from relscene.datasets.layout import find_annotation_files

    only = dataset_options.get("only")
    _reject_input_as_output(output_path, [*find_annotation_files(source), *filter(None, [only])])
    check_output_path(output_path, overwrite=overwrite)
    format = resolve_output_format(output_path, format)
    dataset = open_dataset(source, skip_broken=skip_broken, **dataset_options)
    _reject_input_as_output(output_path, dataset.files)
    counts = write_dataset(dataset, output_path, format, keep_names=keep_names, overwrite=overwrite)
    totals = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    print_message(f"wrote {output_path}: {totals}")


def _reject_input_as_output(output_path: Path, input_paths: Iterable[Path]) -> None:
    if output_path.is_file() and any(p.exists() and output_path.samefile(p) for p in input_paths):
        raise UsageError(f"{output_path}: is part of the input, which is never overwritten")
