"""The CSV writer, with one triplet per row. ``datasets.triplets`` is its reader."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from relscene.errors import DataError
from relscene.formats.files import get_format_suffix, open_text_output, parse_json
from relscene.formats.image_files import IMAGE_SUFFIXES
from relscene.formats.table import format_number_cell, format_text_cell, looks_like_merged_rows
from relscene.structures.graph import SceneGraph

# Without the byte order mark, Excel decodes UTF-8 with the system's code page.
ENCODING = "utf-8-sig"
ROLES = ("subject", "object")
BOX_COLUMNS = ("x1", "y1", "x2", "y2")
COLUMNS = (
    *("image", "subject", "predicate", "object", "score"),
    *(f"{role}_{field}" for role in ROLES for field in (*BOX_COLUMNS, "id", "score")),
    *("width", "height", "subject_attributes", "object_attributes"),
)

_ATTRIBUTE_SEPARATOR = re.compile(r"[,;|\r\n]")


class _ObjectCells(NamedTuple):
    label: str
    numbers: Sequence[str]  # the box, the ID and the score
    attributes: str


_NO_OBJECT = _ObjectCells("", [""] * 6, "")


def write_csv(
    path: str | os.PathLike[str], graphs: Iterable[SceneGraph], *, overwrite: bool = True
) -> None:
    """Write a CSV file atomically, tab-delimited if ``path`` ends in ``.tsv``."""
    with open_text_output(Path(path), ENCODING, overwrite=overwrite) as file:
        dump_csv(file, graphs, Path(path))


def dump_csv(file: TextIO, graphs: Iterable[SceneGraph], path: Path) -> None:
    """Write the table to ``file``. ``path`` selects the delimiter and is named in errors."""
    written_images: set[str | None] = set()
    delimiter = get_delimiter(path)
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(COLUMNS)
    for number, graph in enumerate(graphs, 1):
        is_duplicate = graph.image in written_images
        cause = "its image is listed twice" if is_duplicate else _diagnose_graph(graph, delimiter)
        if cause:
            raise DataError(
                f"{path}: graph {number} ({graph.image!r}) cannot be stored in a table: "
                f"{cause}; write a graph file instead"
            )
        written_images.add(graph.image)
        writer.writerows(_build_rows(graph))


def get_delimiter(path: Path) -> str:
    """Return the delimiter that the suffix of ``path`` implies."""
    return "\t" if get_format_suffix(path) == ".tsv" else ","


def has_image_suffix(name: str) -> bool:
    """Return whether ``name`` ends in the suffix of a supported image format."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def fits_cell(name: str) -> bool:
    """Return whether a file name round-trips through a cell with either delimiter."""
    is_trimmed_unicode = name == name.strip() == name.encode(errors="replace").decode()
    return is_trimmed_unicode and not any(looks_like_merged_rows(name, mark) for mark in ",\t")


def parse_attribute_cell(cell: str) -> list[str]:
    """Parse attribute names separated by commas, semicolons or bars, or given as a JSON list."""
    if not cell.startswith("["):
        return _ATTRIBUTE_SEPARATOR.split(cell)
    # pandas writes Python's repr of a list.
    names: list[str] = parse_json(cell if '"' in cell else cell.replace("'", '"'))
    if not all(isinstance(name, str) for name in names):
        raise DataError(f"attributes must be names, not {cell[:40]!r}")
    return names


def format_attribute_cell(names: Sequence[str]) -> str:
    """Format attribute names as an escaped cell that ``parse_attribute_cell`` reads back."""
    if any(name.lstrip().startswith("[") or _ATTRIBUTE_SEPARATOR.search(name) for name in names):
        return format_text_cell(json.dumps(names, ensure_ascii=False))
    return format_text_cell("; ".join(names))


def _diagnose_graph(graph: SceneGraph, delimiter: str) -> str | None:
    """Return why ``graph`` would not round-trip, or None."""
    if not graph.image or graph.image != graph.image.strip():
        return "its image has no name, or one that starts or ends with a space"
    if not (graph.labels or graph.width or graph.height or has_image_suffix(graph.image)):
        return "it has no object, no size and no image suffix"
    for name in {graph.image, *graph.labels, *graph.predicates}:
        if looks_like_merged_rows(name, delimiter):
            return f"{name!r} contains both a line break and the delimiter"
    return None


def _build_rows(graph: SceneGraph) -> Iterator[list[str]]:
    """Yield a row per relation, then one per unrelated object, or one row for an empty graph."""
    objects = [
        _ObjectCells(
            format_text_cell(item.label),
            list(map(format_number_cell, (*item.box, index, item.score))),
            format_attribute_cell(item.attributes) if item.attributes else "",
        )
        for index, item in enumerate(graph.objects)
    ]
    image = format_text_cell(graph.image or "")
    size = format_number_cell(graph.width), format_number_cell(graph.height)

    def build_row(
        subject: _ObjectCells,
        predicate: str = "",
        target: _ObjectCells = _NO_OBJECT,
        score: str = "",
    ) -> list[str]:
        triplet = subject.label, predicate, target.label, score
        attributes = subject.attributes, target.attributes
        return [image, *triplet, *subject.numbers, *target.numbers, *size, *attributes]

    for start, predicate, end, score in graph.relations:
        yield build_row(
            objects[start], format_text_cell(predicate), objects[end], format_number_cell(score)
        )
    for index in sorted(set(range(len(objects))) - set(graph.pairs.ravel().tolist())):
        yield build_row(objects[index])
    if not objects:
        yield build_row(_NO_OBJECT)
