"""Readers for scene graph data sets in their published layouts. Does not import torch."""

import gc
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from relscene.datasets.dataset import Dataset, ValidationIssue
from relscene.datasets.geometry import BOX_FRAMES, BoxFrame, HeaderResolver, find_box_unit_issues
from relscene.datasets.layout import SplitReaders, find_splits
from relscene.datasets.selection import (
    format_name_list,
    match_image_list,
    normalize_split_name,
    read_image_list,
    select_rows,
)
from relscene.datasets.vocabulary_reader import read_vocabulary
from relscene.errors import DataError, UsageError
from relscene.formats.files import get_format_suffix
from relscene.formats.graph_file import read_graphs
from relscene.structures.graph import SceneGraph

__all__ = ["Dataset", "open_dataset", "read_splits", "read_vocabulary", "stream_graphs"]

type _PathLike = str | os.PathLike[str]

_logger = logging.getLogger(__name__)


def open_dataset(
    path: _PathLike,
    *,
    split: str | None = None,
    images: _PathLike | None = None,
    only: _PathLike | None = None,
    skip_broken: bool = False,
    box_frame: BoxFrame | None = None,
) -> Dataset:
    """Read one split of a data set. The format is detected from the file or directory.

    ``images`` is the image directory, and ``only`` a text file that lists the images to keep.
    ``split`` is optional if there is one split, or one that contains all the listed images.
    ``box_frame`` states whether the boxes of EXIF-rotated images refer to the "stored" or the
    "upright" pixels; by default the recorded size, then the format, determines it.
    A malformed item or an invalid ID raises ``DataError``, unless ``skip_broken`` is true.
    Dropped items are counted in a logged warning and listed in ``Dataset.problems``.
    """
    readers = _select_splits(Path(path), split, images, box_frame)
    if len(readers) > 1 and only is None:
        raise UsageError(
            f"{path} has the splits {_format_splits(readers)}; choose one with --split"
        )
    datasets = _read_datasets(readers, path, only)
    if len(datasets) > 1:
        counts = ", ".join(f"{len(dataset.graphs):,} in {dataset.split}" for dataset in datasets)
        raise UsageError(
            f"{only}: these images are in several splits of {path} ({counts}); "
            "choose one with --split"
        )
    return _report_issues(datasets[0], skip_broken=skip_broken)


def _report_issues(dataset: Dataset, *, skip_broken: bool = False) -> Dataset:
    """Raise the first fatal issue unless ``skip_broken`` is true, and log the others."""
    if not skip_broken or not dataset.graphs:
        dataset.raise_fatal_issue()
    for note in dataset.notes:
        _logger.warning("%s: %s", dataset.path, note)
    _log_issues(dataset.problems)
    return dataset


def read_splits(
    path: _PathLike,
    *,
    split: str | None = None,
    images: _PathLike | None = None,
    only: _PathLike | None = None,
    box_frame: BoxFrame | None = None,
) -> list[Dataset]:
    """Read every split, or only ``split``. Invalid items are skipped and listed in ``problems``."""
    return _read_datasets(_select_splits(Path(path), split, images, box_frame), path, only)


def open_all_splits(path: Path) -> list[Dataset]:
    """Read every split as ``open_dataset`` reads one."""
    return list(map(_report_issues, read_splits(path)))


def is_streamable(path: Path) -> bool:
    """Return whether ``path`` is a graph file or a pipe, which are read line by line."""
    is_json_lines = get_format_suffix(path) in (".jsonl", ".ndjson")
    return not (path.is_dir() or (path.is_file() and not is_json_lines))


def stream_graphs(
    path: _PathLike, *, resolve_header: HeaderResolver | None = None
) -> Iterator[SceneGraph]:
    """Yield the graphs of a graph file or a data set of one split, in order and with their scores.

    ``resolve_header`` supplies image sizes to the formats that record none.
    """
    if not is_streamable(path := Path(path)):
        if len(readers := find_splits(path, None, None, resolve_header)) > 1:
            raise UsageError(
                f"{path} has the splits {_format_splits(readers)}; "
                "write one to a graph file with `relscene convert --split`"
            )
        yield from _report_issues(_read_datasets(readers, path, None)[0]).graphs
        return
    issues: list[ValidationIssue] = []
    for index, graph in enumerate(read_graphs(path)):
        issues += find_box_unit_issues([graph], path, index)
        yield graph
    _log_issues(issues)


def _log_issues(issues: Iterable[ValidationIssue]) -> None:
    """Log the first issue of each kind, with the count of that kind."""
    issues = list(issues)
    for kind, count in Counter(issue.kind for issue in issues).items():
        first_issue = next(issue for issue in issues if issue.kind == kind)
        hint = "; `relscene check` lists them all" if count > 1 else ""
        _logger.warning("%s (%s: %s in total%s)", first_issue, kind, f"{count:,}", hint)


def _format_splits(readers: SplitReaders) -> str:
    return ", ".join(filter(None, readers))


def _select_splits(
    path: Path, split: str | None, images: _PathLike | None, box_frame: BoxFrame | None
) -> SplitReaders:
    if box_frame not in (None, *BOX_FRAMES):
        raise UsageError(f'box_frame must be "stored" or "upright", not {box_frame!r}')
    readers = find_splits(path, None if images is None else Path(images), box_frame)
    if split is None:
        return readers
    if (name := normalize_split_name(split)) not in readers:
        hint = f"its splits are {_format_splits(readers)}" if any(readers) else "omit --split"
        raise UsageError(f"{path} has no split {split!r}; {hint}")
    return {name: readers[name]}


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """A reader allocates millions of live records, which the collector would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
def _read_datasets(readers: SplitReaders, path: _PathLike, only: _PathLike | None) -> list[Dataset]:
    if only is None:
        return [read_split() for read_split in readers.values()]
    entries = read_image_list(Path(only))
    datasets, unmatched, fatal_issues = [], entries, []
    for read_split in readers.values():
        dataset = read_split()
        fatal_issues += [issue for issue in dataset.problems if issue.fatal]
        if matches := match_image_list(dataset, entries):
            datasets.append(select_rows(dataset, sorted(set().union(*matches.values()))))
            unmatched = [entry for entry in unmatched if entry not in matches]
    if unmatched:
        source = f"{path} ({_format_splits(readers)})" if any(readers) else path
        hint = f"\nThey may be among the invalid items: {fatal_issues[0]}" if fatal_issues else ""
        raise DataError(
            f"{only}: {len(unmatched):,} of its {len(entries):,} images are not in {source}: "
            f"{format_name_list(unmatched)}{hint}"
        )
    return datasets
