"""COCO with relations: ``rel_annotations`` in the same file, or RelTR's sibling ``rel.json``."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.record_batches import consume_records
from relscene.datasets.records import (
    BACKGROUND_NAMES,
    Attributes,
    Box,
    Id,
    NameTable,
    Record,
    build_unique_name_table,
    build_vocabulary,
    convert_xywh_to_xyxy,
)
from relscene.datasets.selection import normalize_split_name
from relscene.datasets.shapes import convert_attributes, enclose_rotated_box
from relscene.errors import DataError
from relscene.formats.files import read_json

type _Builders = dict[Id, GraphBuilder]


class _Category(Record):
    id: Id
    name: str
    supercategory: Any = None


class _Document(Record):
    images: list[Any]
    annotations: list[Any]
    categories: list[_Category]
    rel_categories: list[_Category] | list[str] | None = None
    rel_annotations: list[Any] | None = None
    info: Any = None


class _Image(Record):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(Record):
    id: Id | None = None
    image_id: Id
    category_id: Id
    bbox: Box  # x, y, width, height
    score: float | None = None
    attributes: Attributes = ()
    area: Any = None
    iscrowd: Any = None


class _CvatAttributes(BaseModel):
    """The ``attributes`` of CVAT's export. ``bbox`` is the box before ``rotation``."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)

    occluded: Any
    rotation: float = 0
    keyframe: Any = None


class _Relation(Record):
    id: Any = None
    image_id: Id
    subject_id: Id
    object_id: Id
    predicate_id: Id
    score: float | None = None


class _Triplets(Record):
    rows: list[tuple[int, int, int]]


class _ReltrSplit(Record):
    rel_categories: list[_Category] | list[str]
    triplets: dict[Id, Any]


def find_reltr_splits(document: dict[str, Any]) -> dict[str | None, str]:
    """Map each split name to its key in ``rel.json``."""
    keys = [key for key, value in document.items() if isinstance(value, dict)]
    return {normalize_split_name(key): key for key in keys}


def read_reltr(context: ReaderContext, document: dict[str, Any]) -> Dataset:
    """Read one split of ``rel.json`` together with that split's COCO file."""
    key = find_reltr_splits(document)[context.split]
    coco_document, file = context.read_sibling_json(
        "the boxes", f"{key}.json", f"{context.split}.json"
    )
    reltr_file, context.file = context.file, file
    return _read_split(context, coco_document, (reltr_file, document))


def read_coco(context: ReaderContext, document: dict[str, Any]) -> Dataset:
    """Read a COCO file with its own relations, or those in ``rel.json`` under its file stem."""
    file = None if "rel_annotations" in document else context.find_sibling("rel.json")
    return _read_split(context, document, (file, read_json(file)) if file else None)


def _read_split(context: ReaderContext, content: Any, reltr: tuple[Path, Any] | None) -> Dataset:
    document = context.parse_required(_Document, content)
    content.clear()  # its references would keep the consumed annotations in memory
    classes = _build_category_table(document.categories, context.file)
    builders: _Builders = {}
    sizes = {}
    for image in context.parse_records(_Image, document.images, "images", "file_name"):
        if image.id in builders:
            cause = f"its id {image.id} is also that of {builders[image.id].image}"
            context.report_error("bad id", image.file_name, cause)
        else:
            builders[image.id] = GraphBuilder(context, image.file_name)
            sizes[image.id] = image.width, image.height
    used_ids = _add_objects(
        context, builders, sizes, document.annotations, classes, by_index=bool(reltr)
    )
    if reltr:
        predicates = _add_reltr_relations(context, builders, *reltr)
    else:
        predicates = _add_relations(context, builders, document)
    # Roboflow exports start with a category that has no boxes and is the parent of the others.
    parents = {str(category.supercategory) for category in document.categories}
    for category in document.categories:
        is_root = category.supercategory == "none" and category.name in parents
        if is_root and category.id not in used_ids:
            classes.pop(category.id, None)
    is_upright = isinstance(document.info, dict) and document.info.get("box_frame") == "upright"
    subset = context.file.name.partition(".")[0].partition("instances_")[2]
    subset_directories = [f"images/{subset}", subset] if subset else []
    return context.build_dataset(
        "coco",
        [builder.build_graph(sizes[image_id]) for image_id, builder in builders.items()],
        build_vocabulary(classes, predicates),
        context.find_image_directories(*subset_directories, "images"),
        default_frame="upright" if is_upright else None,
    )


def _build_category_table(
    categories: Sequence[_Category | str], file: Path, first_id: int = 0
) -> dict[Any, str]:
    entries = (
        (index, category) if isinstance(category, str) else (category.id, category.name)
        for index, category in enumerate(categories, first_id)
    )
    return build_unique_name_table(entries, file)


def _infer_first_id(categories: Sequence[_Category | str], used_ids: set[Id], file: Path) -> int:
    """Return 0 or 1: the predicate ID of the first entry in a list of names without IDs."""
    match categories:
        case [str(name), *_] if used_ids and 0 not in used_ids:
            if name.strip().lower() in {*BACKGROUND_NAMES, "background"}:
                return 0
            if len(categories) in used_ids:
                return 1
            raise DataError(
                f'{file}: "rel_categories" has no ids, and the predicate_id values fit numbering '
                f'from both 0 and 1; write each entry as {{"id": ..., "name": "{name}"}}'
            )
    return 0


def _find_builder(
    context: ReaderContext, builders: _Builders, image_id: Id, item: str
) -> GraphBuilder | None:
    if (builder := builders.get(image_id)) is None:
        context.report_error("bad id", item, f"image {image_id} is not among the images")
    return builder


def _add_objects(
    context: ReaderContext,
    builders: _Builders,
    sizes: dict[Id, tuple[float | None, float | None]],
    annotations: list[Any],
    classes: NameTable,
    *,
    by_index: bool,
) -> set[Id]:
    """Add the objects, keyed by ID or by index in their image. Return the category IDs used."""
    object_counts: Counter[str] = Counter()
    used_ids = set()
    for item, value, record in consume_records(context, _Annotation, annotations, "annotations"):
        key: Id = item if record is None or record.id is None else record.id
        if by_index and isinstance(value, dict):
            # A malformed annotation keeps its index, or later relations would refer to other boxes.
            image_key = str(value.get("image_id")).removesuffix(".0")
            key = object_counts[image_key]
            object_counts[image_key] += 1
        if record and (builder := _find_builder(context, builders, record.image_id, item)):
            label = builder.resolve_name(classes, record.category_id, "category", item)
            box, attributes = convert_xywh_to_xyxy(*record.bbox), record.attributes
            if isinstance(fields := value.get("attributes"), dict) and "occluded" in fields:
                if not (cvat := context.parse_record(_CvatAttributes, fields, item)):
                    continue
                box = enclose_rotated_box(box, cvat.rotation, sizes[record.image_id])
                user_fields = sorted((cvat.model_extra or {}).items())
                attributes = tuple(convert_attributes(user_fields, context.ignored_fields))
                context.ignored_fields.update(["occluded"] if cvat.occluded else [])
            elif fields and not attributes:
                context.ignored_fields.add("attributes")
            builder.add_object(key, label, box, record.score)
            if attributes:
                builder.add_attributes(key, attributes)
            used_ids.add(record.category_id)
            if record.iscrowd:
                context.ignored_fields.add("iscrowd")
    return used_ids


def _add_relations(context: ReaderContext, builders: _Builders, document: _Document) -> NameTable:
    """Add ``rel_annotations``, which refer to annotation IDs. Return the predicate table."""
    if document.rel_annotations is None:
        context.notes.append('no relations: it has no "rel_annotations" and no rel.json')
    records = consume_records(context, _Relation, document.rel_annotations or [], "rel_annotations")
    relations = {item: relation for item, _, relation in records if relation}
    categories = document.rel_categories or []
    used_ids = {relation.predicate_id for relation in relations.values()}
    first_id = _infer_first_id(categories, used_ids, context.file)
    predicates = _build_category_table(categories, context.file, first_id)
    for item, relation in relations.items():
        if builder := _find_builder(context, builders, relation.image_id, item):
            name = builder.resolve_name(predicates, relation.predicate_id, "predicate", item)
            builder.add_relation(
                item, relation.subject_id, name, relation.object_id, relation.score
            )
    return predicates


def _add_reltr_relations(
    context: ReaderContext, builders: _Builders, file: Path, document: Any
) -> NameTable:
    """Add the rows of ``rel.json``, which index an image's annotations. Return the predicates."""
    splits = find_reltr_splits(document) if isinstance(document, dict) else {}
    if context.split not in splits:
        raise DataError(
            f"{file}: has no relations for {context.file.name}, which must be named after one of "
            f"its splits: {', '.join(splits.values()) or 'it has none'}"
        )
    key = splits[context.split]
    fields = {"rel_categories": document.get("rel_categories"), "triplets": document[key]}
    split = context.parse_required(_ReltrSplit, fields, file)
    predicates = _build_category_table(split.rel_categories, file)
    with context.attribute_issues_to(file):
        for image_id, rows in split.triplets.items():
            item = f"{key}, image {image_id}"
            if builder := _find_builder(context, builders, image_id, item):
                triplets = context.parse_record(_Triplets, {"rows": rows}, item, builder.image)
                builder.add_indexed_relations(triplets.rows if triplets else (), predicates)
    return predicates
