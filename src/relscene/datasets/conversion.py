"""Conversion of a data set to another format, with warnings for what that format cannot store."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from relscene.datasets.dataset import Dataset
from relscene.datasets.geometry import find_empty_boxes, find_image_header
from relscene.datasets.selection import format_name_list
from relscene.errors import UsageError
from relscene.filesystem import make_relative_path, resolve_path
from relscene.formats.coco_file import write_coco
from relscene.formats.csv_file import write_csv
from relscene.formats.files import get_format_suffix
from relscene.formats.graph_file import write_graphs
from relscene.formats.label_studio_file import write_label_studio
from relscene.structures.graph import SceneGraph

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "coco", ".csv": "csv", ".tsv": "csv"}
_logger = logging.getLogger(__name__)


def resolve_output_format(path: Path, requested: str | None = None) -> str:
    """Return the ``requested`` format, or else the one that the suffix implies."""
    implied = _FORMATS.get(get_format_suffix(path))
    if requested is None:
        if implied is None:
            raise UsageError(f"{path}: name it .jsonl, .json (COCO) or .csv, or give --format")
        return implied
    if (requested := requested.lower()) == "label-studio":
        return requested
    if requested not in _FORMATS.values():
        raise UsageError(f"--format must be jsonl, coco, csv or label-studio, not {requested!r}")
    if implied not in (None, requested) and (implied, requested) != ("coco", "jsonl"):
        raise UsageError(f"{path}: a file of this name would be read as {implied}, not {requested}")
    return requested


def write_dataset(
    dataset: Dataset, path: Path, format: str, *, keep_names: bool = False, overwrite: bool = False
) -> Counter[str]:
    """Write every graph, log what is omitted, and return the counts of what was written.

    An existing image is named by its path relative to ``path``, unless ``keep_names`` is true.
    """
    counts: Counter[str] = Counter()
    labels: set[str] = set()
    predicates: set[str] = set()
    empty_box_count = 0

    def generate_graphs() -> Iterator[SceneGraph]:
        nonlocal empty_box_count
        base_directory = Path.cwd() if format == "label-studio" else path.parent.resolve()
        for graph in _resolve_images(dataset, None if keep_names else base_directory):
            counts.update(images=1, objects=len(graph.labels), relations=len(graph.predicates))
            if attribute_count := sum(map(len, graph.attributes)):
                counts["attributes"] += attribute_count
            labels.update(graph.labels)
            predicates.update(graph.predicates)
            empty_box_count += int(find_empty_boxes(graph.boxes).sum())
            yield graph

    writers_with_vocabulary = {"coco": write_coco, "label-studio": write_label_studio}
    if write_with_vocabulary := writers_with_vocabulary.get(format):
        write_with_vocabulary(path, generate_graphs(), dataset.vocabulary, overwrite=overwrite)
    else:
        write_file = write_csv if format == "csv" else write_graphs
        write_file(path, generate_graphs(), overwrite=overwrite)
    _warn_about_names("these unsupported fields are not written", sorted(dataset.ignored_fields))
    if not write_with_vocabulary and (vocabulary := dataset.vocabulary):
        unused = [name for name in vocabulary.predicates if name not in predicates]
        unused += [name for name in vocabulary.objects if name not in labels]
        _warn_about_names("only COCO keeps the declared names that no graph uses", unused)
    if format != "jsonl" and empty_box_count:
        message = "%d boxes have no area, and are dropped when %s is read"
        _logger.warning(message, empty_box_count, path)
    return counts


def _warn_about_names(message: str, names: Iterable[str]) -> None:
    if name_list := format_name_list(names, 10):
        _logger.warning("%s: %s", message, name_list)


def _resolve_images(dataset: Dataset, base_directory: Path | None) -> Iterator[SceneGraph]:
    """Yield the graphs with missing sizes filled in and paths relative to ``base_directory``."""
    for graph in dataset.graphs:
        if graph.image and os.path.isfile(image_path := dataset.photo(graph)):
            if not (graph.width or graph.height) and (header := find_image_header([image_path])):
                graph = graph.replace(width=header.width, height=header.height)
            if base_directory:
                relative_path = make_relative_path(base_directory, resolve_path(image_path))
                graph = graph.replace(image=relative_path.as_posix())
        yield graph
