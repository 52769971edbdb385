"""The reader of tables with one triplet per row, as annotated in a spreadsheet."""

import math
import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.label_normalization import fold_name
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box
from relscene.errors import DataError
from relscene.formats.csv_file import (
    BOX_COLUMNS,
    COLUMNS,
    ROLES,
    has_image_suffix,
    parse_attribute_cell,
)
from relscene.formats.table import Row, Table, normalize_column_title, parse_unambiguous_number
from relscene.structures.graph import SceneGraph

_TITLE_ALIASES = {
    "image": "photo file filename imagename imagefile imagepath path",
    "predicate": "relation relationship",
    "score": "relationscore tripletscore",
    "width": "imagewidth",
    "height": "imageheight",
} | {
    f"{role}{suffix}": " ".join(role + alias for alias in aliases.split())
    for role in ROLES
    for suffix, aliases in {
        "": "label name class",
        "_x1": "xmin left",
        "_y1": "ymin top",
        "_x2": "xmax right",
        "_y2": "ymax bottom",
        "_attributes": "attribute attrs",
    }.items()
}
COLUMNS_BY_TITLE = {
    title: name
    for name in COLUMNS
    for title in (normalize_column_title(name), *_TITLE_ALIASES.get(name, "").split())
}
_REQUIRED_COLUMNS = (
    "image",
    "predicate",
    *ROLES,
    *(f"{role}_{coordinate}" for role in ROLES for coordinate in BOX_COLUMNS),
)
_OBJECT_COLUMNS = {
    role: [f"{role}_{suffix}" for suffix in (*BOX_COLUMNS, "id", "score", "attributes")]
    for role in ROLES
}


class _Object(NamedTuple):
    """The subject or the object of one row."""

    id: float | str | None
    label: str
    box: Box
    score: float | None
    attributes: tuple[str, ...]

    @property
    def content_key(self) -> Hashable:
        return fold_name(self.label), self.box


@dataclass
class _ImageRows:
    """An image's distinct objects with their indices, and the rows that refer to those indices."""

    size: dict[str, float] = field(default_factory=dict)
    objects: dict[_Object, int] = field(default_factory=dict)
    occurrence_indices: list[int] = field(default_factory=list)
    occurrence_lines: list[int] = field(default_factory=list)
    relations: list[tuple[int, int, str, int, float | None]] = field(default_factory=list)

    def add_object(self, node: _Object, line_number: int) -> int:
        self.occurrence_indices.append(index := self.objects.setdefault(node, len(self.objects)))
        self.occurrence_lines.append(line_number)
        return index


def read_triplets(context: ReaderContext, table: Table) -> Dataset:
    """Read the table. The rows of an image need not be contiguous."""
    table.require_columns(_REQUIRED_COLUMNS)
    context.ignored_fields.update(table.unknown_titles)
    images: dict[str, _ImageRows] = defaultdict(_ImageRows)
    for line_number, cells in table.read_rows():
        row = {}
        try:
            row = table.parse_row(cells)
            if row.keys() <= {"image"} and not has_image_suffix(row.get("image", "")):
                cause = "names no image and no object; skipped"
                context.report_warning("stray row", f"line {line_number}", cause)
            elif "image" not in row:
                raise DataError("image is empty; name the image in every row")
            else:
                _add_row(images[row["image"]], table, row, line_number)
        except DataError as error:
            context.report_error("malformed", f"line {line_number}", str(error), row.get("image"))
    graphs = [_build_graph(GraphBuilder(context, name), images.pop(name)) for name in list(images)]
    directories = context.find_image_directories()
    return context.build_dataset("csv", graphs, None, directories, default_frame="upright")


def _add_row(image: _ImageRows, table: Table, row: Row, line_number: int) -> None:
    for side in ("width", "height"):
        if side in row:
            value = table.parse_number(row, side, "size")
            if image.size.setdefault(side, value) != value:
                raise DataError(f"{side} is {value:g}, but {image.size[side]:g} in an earlier row")
    subject, target = _parse_object(table, row, "subject"), _parse_object(table, row, "object")
    if subject and target and "predicate" in row:
        score = table.parse_number(row, "score", "fraction") if "score" in row else None
        start, end = image.add_object(subject, line_number), image.add_object(target, line_number)
        image.relations.append((line_number, start, sys.intern(row["predicate"]), end, score))
    elif target or "predicate" in row:
        missing = next(name for name in ("subject", "predicate", "object") if name not in row)
        raise DataError(f"{missing} is empty; a row has a complete triplet, or only a subject")
    elif subject:
        image.add_object(subject, line_number)


def _parse_object(table: Table, row: Row, role: str) -> _Object | None:
    columns = _OBJECT_COLUMNS[role]
    *box_cells, id_cell, score_cell, attribute_cell = map(row.get, columns)
    if role not in row:
        if attribute_cell or any(box_cells):
            raise DataError(f"{role} is empty, but has a box or attributes")
        return None
    box: Any = tuple(map(parse_unambiguous_number, box_cells))
    if None in box:
        box = tuple(table.parse_number(row, column) for column in columns[:4])
    if box[2] < box[0] or box[3] < box[1]:
        raise DataError(
            f"the {role}'s box {list(box)} has a negative size; "
            "x2 and y2 are its bottom right corner, not its width and height"
        )
    try:
        object_id: float | str | None = id_cell and table.parse_number(row, columns[4])
    except DataError:
        object_id = id_cell  # an ID may be any text
    score = table.parse_number(row, columns[5], "fraction") if score_cell else None
    attributes = tuple(parse_attribute_cell(attribute_cell)) if attribute_cell else ()
    return _Object(object_id, sys.intern(row[role]), box, score, attributes)


def _list_object_keys(nodes: list[_Object]) -> list[Hashable]:
    """Objects are identified by ID. One without an ID is the first of equal label and box."""
    ids: list[Any] = [node.id for node in nodes]
    if None in ids:
        known_ids = {node.content_key: node.id for node in reversed(nodes) if node.id is not None}
        ids = [known_ids.get(key := n.content_key, key) if n.id is None else n.id for n in nodes]
    return [f"{key:.15g}" if isinstance(key, float) else key for key in ids]


def _build_graph(builder: GraphBuilder, image: _ImageRows) -> SceneGraph:
    nodes = list(image.objects)
    keys = _list_object_keys(nodes)
    sort_keys = [node.id if isinstance(node.id, float) else math.inf for node in nodes]
    occurrences = zip(image.occurrence_indices, image.occurrence_lines, strict=True)
    first_occurrences: dict[Hashable, tuple[int, int]] = {}
    mismatched_indices = set()  # of the objects whose label or box differs from the first one's
    for occurrence in sorted(occurrences, key=lambda occurrence: sort_keys[occurrence[0]]):
        index, line_number = occurrence
        key, node = keys[index], nodes[index]
        first_index, first_line = first = first_occurrences.setdefault(key, occurrence)
        if first is occurrence:
            builder.add_object(key, node.label, node.box, node.score)
        elif first_index == index:
            continue
        elif node.content_key != nodes[first_index].content_key:
            mismatched_indices.add(index)
        if index in mismatched_indices or node.score not in (None, nodes[first_index].score):
            cause = f"its {node.label} differs from the same object in line {first_line}"
            item = f"line {line_number}"
            builder.report_error("bad id", item, f"{cause}; give each object a unique id")
        elif node.attributes:
            builder.add_attributes(key, node.attributes)
    for line_number, start, predicate, end, score in image.relations:
        if start not in mismatched_indices and end not in mismatched_indices:
            builder.add_relation(f"line {line_number}", keys[start], predicate, keys[end], score)
    return builder.build_graph((image.size.get("width"), image.size.get("height")))
