"""PSG, the panoptic scene graphs of Yang et al. (2022). Boxes are read; masks are not."""

from typing import Any, Literal

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import (
    Box,
    Id,
    Record,
    build_name_table,
    build_vocabulary,
    convert_xywh_to_xyxy,
)


class _Document(Record):
    data: list[Any]
    test_image_ids: tuple[Id, ...] = ()
    thing_classes: list[str]
    stuff_classes: list[str]
    predicate_classes: list[str]


class _Annotation(Record):
    bbox: Box
    category_id: int
    bbox_mode: Literal[0, 1] = 0  # detectron2's BoxMode: XYXY_ABS or XYWH_ABS


class _Image(Record):
    image_id: Id
    file_name: str
    width: float | None = None
    height: float | None = None
    annotations: list[_Annotation]
    relations: list[tuple[int, int, int]]


def find_psg_splits(document: dict[str, Any]) -> list[str | None]:
    """Return the splits that have images in the file."""
    test_ids, records = document.get("test_image_ids"), document.get("data")
    if not (test_ids and isinstance(test_ids, list) and isinstance(records, list)):
        return ["train"]
    image_ids = {str(record.get("image_id")) for record in records if isinstance(record, dict)}
    return ["train", "test"] if image_ids - set(map(str, test_ids)) else ["test"]


def read_psg(context: ReaderContext, content: dict[str, Any]) -> Dataset:
    """Read one split. Duplicate test triplets count once, as in the benchmark's own loader."""
    document = context.parse_required(_Document, content)
    name_tables = (
        build_name_table([*document.thing_classes, *document.stuff_classes], context.file),
        build_name_table(document.predicate_classes, context.file),
    )
    is_test = context.split == "test"
    has_record = dict.fromkeys(document.test_image_ids, False)
    graphs, duplicate_count = [], 0
    for image in context.parse_records(_Image, document.data, "record", "file_name"):
        if (image.image_id in has_record) != is_test:
            continue
        triplets = image.relations
        if is_test:
            has_record[image.image_id], triplets = True, list(dict.fromkeys(triplets))
            duplicate_count += len(image.relations) - len(triplets)
        class_ids = [annotation.category_id for annotation in image.annotations]
        boxes = [
            convert_xywh_to_xyxy(*annotation.bbox) if annotation.bbox_mode else annotation.bbox
            for annotation in image.annotations
        ]
        builder = GraphBuilder(context, image.file_name)
        builder.add_indexed_graph(class_ids, boxes, triplets, name_tables)
        graphs.append(builder.build_graph((image.width, image.height)))
    for image_id, found in has_record.items():
        if is_test and not found:
            context.report_warning("bad id", "test_image_ids", f"image {image_id} has no record")
    if duplicate_count:
        context.notes.append(
            f"{duplicate_count:,} duplicate test triplets count once, as in the benchmark"
        )
    directories = context.find_image_directories("coco")
    return context.build_dataset("psg", graphs, build_vocabulary(*name_tables), directories)
