"""VG150 (Xu et al. 2017): ``VG-SGG.h5`` with its dictionaries and ``image_data.json``.

IDs are validated with whole-array operations, and graphs are built lazily.
"""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relscene.datasets.dataset import Dataset, LazyGraphs, ValidationIssue
from relscene.datasets.geometry import (
    Size,
    build_upright_graph,
    find_empty_boxes,
    find_image_header,
)
from relscene.datasets.h5_tables import BOX_SCALE, H5Tables, expand_ranges
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import (
    NameTable,
    Record,
    build_unique_name_table,
    build_vocabulary,
    describe_unknown_id,
)
from relscene.datasets.visual_genome import IMAGE_DIRECTORIES, ImageMetadata, parse_image_data
from relscene.errors import DataError
from relscene.structures.boxes import Ints, Mask
from relscene.structures.graph import SceneGraph

CORRUPT_IMAGE_IDS = frozenset({1592, 1722, 4616, 4617})  # in image_data.json, not in the h5 file
VALIDATION_IMAGE_COUNT = 5000


class _DictionaryFile(Record):
    label_to_idx: dict[str, int]
    predicate_to_idx: dict[str, int]
    attribute_to_idx: dict[str, int] | None = None


class Dictionaries(NamedTuple):
    """The names of ``VG-SGG-dicts.json``, by ID."""

    classes: NameTable
    predicates: NameTable
    attributes: NameTable


def find_vg150_splits(tables: H5Tables) -> dict[str | None, Ints]:
    """Return the image indices of each standard split: the images with a box and a relation."""
    is_annotated = _find_annotated_images(tables)
    train, val, test = (np.flatnonzero(is_annotated & (tables.split == code)) for code in range(3))
    if not len(val) and len(train) > VALIDATION_IMAGE_COUNT:
        val, train = train[:VALIDATION_IMAGE_COUNT], train[VALIDATION_IMAGE_COUNT:]
    splits = {"train": train, "val": val, "test": test}
    return {name: indices for name, indices in splits.items() if len(indices)} or {None: train}


def parse_dictionaries(document: object, file: Path) -> Dictionaries:
    """Parse the content of ``VG-SGG-dicts.json``."""
    record = ReaderContext(file).parse_required(_DictionaryFile, document)
    return Dictionaries._make(
        build_unique_name_table(sorted((key, name) for name, key in ids.items()), file)
        for ids in (record.label_to_idx, record.predicate_to_idx, record.attribute_to_idx or {})
    )


def read_vg150(context: ReaderContext, tables: H5Tables) -> Dataset:
    """Read one split."""
    stem = context.file.stem
    patterns = f"{stem}-dicts.json", f"{stem.replace('-with', '-dicts-with')}.json", "*dicts*.json"
    names = parse_dictionaries(*context.read_sibling_json("the names", *patterns))
    indices = find_vg150_splits(tables)[context.split]
    split = _SplitReader(context, tables, indices, names)
    in_split = tables.split == (tables.split[indices[0]] if len(indices) else 0)
    excluded_count = np.count_nonzero(in_split & ~_find_annotated_images(tables))
    if context.split != "val" and excluded_count:
        context.notes.append(
            f"images without a relation are in no standard split: {excluded_count:,}"
        )
    context.ignored_fields.update(tables.ignored_keys)
    return context.build_dataset(
        "vg150" if tables.is_scaled else "vg150 with pixel corners",
        LazyGraphs(split.image_names, split.build_graph, split.deferred_issues),
        build_vocabulary(names.classes, names.predicates),
        split.image_directories,
        is_oriented=True,
    )


def _find_annotated_images(tables: H5Tables) -> Mask:
    return (tables.box_ranges[:, 1] > 0) & (np.diff(tables.relation_ranges)[:, 0] > 0)


def _read_image_metadata(context: ReaderContext, tables: H5Tables) -> list[ImageMetadata] | None:
    """Return one entry per h5 row. Rows are aligned by this list, never by the files on disk."""
    if not tables.is_scaled and not context.find_sibling("image_data.json"):
        context.notes.append(
            "its boxes are pixel corners, not VG150's centers and sizes; without image_data.json, "
            "images have no size and are named row-0, row-1 and so on"
        )
        return None
    document, file = context.read_sibling_json("the image names and sizes", "image_data.json")
    images, row_count = parse_image_data(context, document, file), len(tables.split)
    if len(images) != row_count:
        images = [image for image in images if image.image_id not in CORRUPT_IMAGE_IDS]
    if len(images) != row_count:
        raise DataError(
            f"{file}: lists {len(images):,} images without the four corrupt ones, but "
            f"{context.file.name} has {row_count:,}; its rows have no ids, so the counts must match"
        )
    return images


class _SplitReader:
    """Validates the rows of one split, and builds its graphs without the invalid rows."""

    def __init__(
        self, context: ReaderContext, tables: H5Tables, indices: Ints, names: Dictionaries
    ) -> None:
        self._context, self._tables, self._names = context, tables, names
        metadata = _read_image_metadata(context, tables)
        self._metadata = metadata and [metadata[index] for index in indices.tolist()]
        self.image_names = [image.get_file_name() for image in self._metadata or ()] or [
            f"row-{index}" for index in indices.tolist()
        ]
        self.image_directories = context.find_image_directories(*IMAGE_DIRECTORIES)
        self.deferred_issues: dict[ValidationIssue, None] = {}
        self._box_ranges = tables.box_ranges[indices]
        self._relation_ranges = tables.relation_ranges[indices]
        self._invalid_images: set[int] = set()
        self._box_is_valid = np.ones(len(tables.labels), dtype=bool)
        self._relation_is_valid = np.ones(len(tables.predicates), dtype=bool)
        self._attributes = tables.attributes if names.attributes else None
        if tables.attributes is not None and not names.attributes:
            context.notes.append('its attributes are ignored: no "attribute_to_idx" names them')
        self._validate_boxes()
        self._validate_relations()

    def build_graph(self, index: int) -> SceneGraph:
        """Build one graph. An existing image gives the size, as some recorded sizes are wrong."""
        if not self._metadata:
            return self._build_at_size(index, None)
        name, size = (
            self.image_names[index],
            (self._metadata[index].width, self._metadata[index].height),
        )
        paths = (os.path.join(directory, name) for directory in self.image_directories)
        if (header := find_image_header(paths)) is None:
            return self._build_at_size(index, size)
        build_at_size = partial(self._build_at_size, index)
        graph, cause = build_upright_graph(build_at_size, header, size, self._context.box_frame)
        if cause:
            issue = ValidationIssue("wrong size", self._context.file, name, cause, name)
            self.deferred_issues[issue] = None
        return graph

    def _report_issue(self, index: int, kind: str, item: str, cause: str) -> None:
        context, name = self._context, self.image_names[index]
        report = context.report_warning if kind == "empty box" else context.report_error
        report(kind, f"{name}, {item}", cause, name)
        self._invalid_images.add(index)

    def _validate_boxes(self) -> None:
        tables, names = self._tables, self._names
        rows, image_indices = expand_ranges(self._box_ranges)
        is_unknown = ~np.isin(tables.labels[rows], list(names.classes))
        for offset in np.flatnonzero(is_unknown | find_empty_boxes(tables.boxes[rows])):
            row, index = rows[offset], int(image_indices[offset])
            self._box_is_valid[row] = False
            if is_unknown[offset]:
                cause = describe_unknown_id("class", int(tables.labels[row]), names.classes)
                self._report_issue(index, "bad id", f"box row {row}", cause)
            else:
                cause = f"box {tables.boxes[row].tolist()} has no area; dropped with its relations"
                self._report_issue(index, "empty box", f"box row {row}", cause)
        if self._attributes is not None:
            ids = self._attributes[rows]
            for offset, slot in np.argwhere(~np.isin(ids, [0, *names.attributes])):
                cause = describe_unknown_id("attribute", int(ids[offset, slot]), names.attributes)
                index = int(image_indices[offset])
                self._report_issue(index, "bad id", f"box row {rows[offset]}", cause)

    def _validate_relations(self) -> None:
        tables, predicates = self._tables, self._names.predicates
        rows, image_indices = expand_ranges(self._relation_ranges)
        is_unknown = ~np.isin(tables.predicates[rows], list(predicates))
        pairs, bounds = tables.pairs[rows], self._box_ranges[image_indices]
        is_out_of_range = ((pairs < bounds[:, :1]) | (pairs >= bounds[:, 1:])).any(axis=1)
        for offset in np.flatnonzero(is_unknown | is_out_of_range):
            row = rows[offset]
            self._relation_is_valid[row] = False
            cause = (
                describe_unknown_id("predicate", int(tables.predicates[row]), predicates)
                if is_unknown[offset]
                else f"refers to the boxes {pairs[offset].tolist()}, but this image has the rows "
                f"{bounds[offset, 0]} to {bounds[offset, 1] - 1}"
            )
            self._report_issue(int(image_indices[offset]), "bad id", f"relation row {row}", cause)

    def _build_at_size(self, index: int, size: Size | None) -> SceneGraph:
        tables, (classes, predicates, attribute_names) = self._tables, self._names
        start, stop = self._box_ranges[index].tolist()
        relation_rows = np.arange(*self._relation_ranges[index].tolist())
        boxes, is_valid, attributes = tables.boxes[start:stop], None, None
        if index in self._invalid_images:
            relation_rows = relation_rows[self._relation_is_valid[relation_rows]]
            is_valid = self._box_is_valid[start:stop]
            boxes = boxes * is_valid[:, None]
        if size and tables.is_scaled:
            boxes = boxes * (max(size) / BOX_SCALE)
            clipped = np.minimum(np.maximum(boxes, 0), size + size)
            # A box entirely outside the image is not clipped, so the standard splits lose no box.
            boxes = np.where(find_empty_boxes(clipped)[:, None], boxes, clipped)
        if self._attributes is not None:
            attributes = [
                [attribute_names[key] for key in dict.fromkeys(ids) if key in attribute_names]
                for ids in self._attributes[start:stop].tolist()
            ]
        graph = SceneGraph(
            [classes.get(key, "unknown") for key in tables.labels[start:stop].tolist()],
            boxes,
            tables.pairs[relation_rows] - start,
            [predicates[key] for key in tables.predicates[relation_rows].tolist()],
            attributes=attributes,
            image=self.image_names[index],
            width=size[0] if size else None,
            height=size[1] if size else None,
        )
        return graph if is_valid is None else graph.keep_objects(is_valid)
