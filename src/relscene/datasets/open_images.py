"""Open Images (Kuznetsova et al. 2020): the official CSV, and the JSON that papers use."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from relscene.datasets.dataset import Dataset
from relscene.datasets.geometry import Size, build_upright_graph, find_image_header
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.label_normalization import fold_name
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import (
    Box,
    NameTable,
    Record,
    build_name_table,
    build_vocabulary,
    extract_name_tables,
    get_image_file_name,
)
from relscene.errors import DataError
from relscene.formats.table import Row, Table, normalize_column_title, read_pairs
from relscene.structures.graph import SceneGraph

NOMINAL_SIDE = 1024

_BOX_COLUMNS = ("XMin", "YMin", "XMax", "YMax")
_COLUMNS = (
    "ImageID",
    "RelationshipLabel",
    *(f"{column}{suffix}" for suffix in "12" for column in ("LabelName", *_BOX_COLUMNS)),
)
COLUMNS_BY_TITLE = {normalize_column_title(name): name for name in _COLUMNS} | {
    "relationlabel": "RelationshipLabel"
}
_NUMERIC_ID = re.compile(r"\d+[.,]\d+(E\+\d+)?")  # a spreadsheet's rendering of 1234567890123e45
_ATTRIBUTE_PREDICATE = "is"
_SPLIT_DIRECTORIES = {"train": "train", "val": "validation", "test": "test"}


class _Image(Record):
    img_fn: str
    img_size: tuple[float, float]
    bbox: list[Box]
    det_labels: list[int]
    rel: list[tuple[int, int, int]]


class _Triplet(NamedTuple):
    item: str
    objects: list[tuple[str, Box]]  # class ID and normalized box; an "is" row has only the subject
    predicate: str
    attribute_id: str


class _NameTables(NamedTuple):
    """Each table is empty if its description file is missing."""

    classes: NameTable
    predicates: NameTable
    attributes: NameTable


def read_open_images_json(context: ReaderContext, document: list[Any]) -> Dataset:
    """Read ``vrd-{split}-anno.json``."""
    categories, file = context.read_sibling_json("the names", "categories_dict.json")
    name_tables = extract_name_tables(categories, file, "obj", "rel")
    graphs = []
    for image in context.parse_records(_Image, document, "record", "img_fn"):
        builder = GraphBuilder(context, get_image_file_name(image.img_fn))
        builder.add_indexed_graph(image.det_labels, image.bbox, image.rel, name_tables)
        graphs.append(builder.build_graph(image.img_size))
    vocabulary = build_vocabulary(*name_tables)
    directories = context.find_image_directories("images")
    return context.build_dataset(
        "open images", graphs, vocabulary, directories, default_frame="stored"
    )


def read_open_images_csv(context: ReaderContext, table: Table) -> Dataset:
    """Read ``*-vrd.csv``. Its boxes are normalized, so the size is read from each image."""
    table.require_columns(_COLUMNS)
    context.ignored_fields.update(table.unknown_titles)
    triplets_by_image = _read_triplets(context, table)
    names = _read_name_tables(context)
    split_directory = _SPLIT_DIRECTORIES.get(context.split or "", "images")
    directories = context.find_image_directories(split_directory, "images")
    graphs, missing_count = [], 0
    for image, triplets in triplets_by_image.items():
        build_graph = partial(_build_graph, GraphBuilder(context, image), triplets, names)
        if header := find_image_header(directory / image for directory in directories):
            graphs.append(build_upright_graph(build_graph, header, None, context.box_frame)[0])
        else:
            graphs.append(build_graph((NOMINAL_SIDE, NOMINAL_SIDE)))
            missing_count += 1
    if missing_count:
        context.notes.append(
            f"{missing_count:,} images were not found, so their boxes are scaled to a nominal "
            f"{NOMINAL_SIDE} x {NOMINAL_SIDE} pixels, not to the image size; give --images"
        )
    is_declared = names.classes and names.predicates
    vocabulary = build_vocabulary(names.classes, names.predicates) if is_declared else None
    return context.build_dataset(
        "open images csv", graphs, vocabulary, directories, is_oriented=True
    )


def _build_graph(
    builder: GraphBuilder, triplets: list[_Triplet], names: _NameTables, size: Size
) -> SceneGraph:
    classes, predicates, attributes = names
    for item, objects, predicate, attribute_id in triplets:
        keys = []
        for class_id, box in objects:
            label = builder.resolve_name(classes, class_id, "class", item) if classes else class_id
            x1, y1, x2, y2 = (round(x * side, 4) for x, side in zip(box, size * 2, strict=True))
            keys.append(builder.intern_object(label, (x1, y1, x2, y2)))
        if predicate == _ATTRIBUTE_PREDICATE:
            attribute = attributes.get(attribute_id) or classes.get(attribute_id, attribute_id)
            builder.add_attributes(keys[0], [attribute])
        elif not predicates or builder.resolve_name(predicates, predicate, "predicate", item):
            builder.add_relation(item, keys[0], predicate, keys[1])
    return builder.build_graph(size)


def _read_triplets(context: ReaderContext, table: Table) -> dict[str, list[_Triplet]]:
    triplets = defaultdict(list)
    for line_number, cells in table.read_rows():
        item, image = f"line {line_number}", None
        try:
            row = table.parse_row(cells)
            if missing := [column for column in _COLUMNS if column not in row]:
                raise DataError(f"{missing[0]} is empty")
            if _NUMERIC_ID.fullmatch(row["ImageID"]):
                raise DataError(f"ImageID {row['ImageID']} was saved as a number; keep it as text")
            image = get_image_file_name(row["ImageID"])
            predicate = _normalize_predicate(row["RelationshipLabel"])
            suffixes = "1" if predicate == _ATTRIBUTE_PREDICATE else "12"
            objects = [_parse_object(table, row, suffix) for suffix in suffixes]
            triplets[image].append(_Triplet(item, objects, predicate, row["LabelName2"].lower()))
        except DataError as error:
            context.report_error("malformed", item, str(error), image)
    return triplets


def _parse_object(table: Table, row: Row, suffix: str) -> tuple[str, Box]:
    box = [table.parse_number(row, column + suffix, "fraction") for column in _BOX_COLUMNS]
    if not all(-0.01 <= value <= 1.01 for value in box):
        raise DataError(f"box {suffix} is {box}, but its coordinates must be fractions from 0 to 1")
    return row[f"LabelName{suffix}"].lower(), (box[0], box[1], box[2], box[3])


def _normalize_predicate(label: str) -> str:
    return fold_name(label.replace("_", " "))


def _read_descriptions(file: Path) -> NameTable:
    rows = [row if row[0][0] == "/" else row[::-1] for row in read_pairs(file)]
    if names := build_name_table({key.lower(): name for key, name in rows if key[0] == "/"}, file):
        return names
    raise DataError(f"{file}: has no row of an id and a name, such as /m/01yrx,Cat")


def _read_name_tables(context: ReaderContext) -> _NameTables:
    file = context.find_sibling("*classes-vrd.csv", "*boxable.csv", "*class-descriptions*.csv")
    classes = _read_descriptions(file) if file else {}
    if not classes:
        context.notes.append("no class description file was found, so labels are ids such as /m/01")
    predicates = {}
    if file := context.find_sibling("*relationships-description.csv"):
        # A title or header row is neither in lower case nor equal to its own description.
        keys = [
            _normalize_predicate(key)
            for key, description in read_pairs(file)
            if key.islower() or _normalize_predicate(key) == _normalize_predicate(description)
        ]
        if not (predicates := {key: key for key in keys if key != _ATTRIBUTE_PREDICATE}):
            raise DataError(f"{file}: has no row of a predicate and its description, such as at,at")
    file = context.find_sibling("*attributes-description.csv")
    return _NameTables(classes, predicates, _read_descriptions(file) if file else {})
