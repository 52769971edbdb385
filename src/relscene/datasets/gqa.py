"""GQA (Hudson and Manning 2019): its raw scene graphs, and the GQA-200 subset."""

from typing import Any

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import (
    Attributes,
    Box,
    ImageSize,
    Record,
    build_vocabulary,
    convert_xywh_to_xyxy,
    extract_name_tables,
    get_image_file_name,
)
from relscene.errors import DataError


class _Relation(Record):
    name: str
    object: str


class _Object(Record):
    name: str
    x: float
    y: float
    w: float
    h: float
    attributes: Attributes = ()
    relations: tuple[_Relation, ...] = ()


class _Image(Record):
    width: float | None = None
    height: float | None = None
    objects: dict[str, _Object]


class _Gqa200Document(Record):
    filenames_all: list[str]
    img_info_all: list[Any]
    gt_boxes_all: list[Any]
    gt_classes_all: list[Any]
    relationships_all: list[Any]


class _Gqa200Image(Record):
    img_info_all: ImageSize
    gt_boxes_all: list[Box]
    gt_classes_all: list[int]
    relationships_all: list[tuple[int, int, int]]


def read_gqa(context: ReaderContext, document: dict[str, Any]) -> Dataset:
    """Read ``{split}_sceneGraphs.json``."""
    graphs = []
    for image_id, record in document.items():
        name = get_image_file_name(image_id)
        if (image := context.parse_record(_Image, record, name, name)) is None:
            continue
        builder = GraphBuilder(context, name)
        for key, node in image.objects.items():
            builder.add_object(key, node.name, convert_xywh_to_xyxy(node.x, node.y, node.w, node.h))
            builder.add_attributes(key, node.attributes)
        for key, node in image.objects.items():
            for index, relation in enumerate(node.relations):
                item = f"object {key}, relation {index}"
                builder.add_relation(item, key, relation.name, relation.object)
        graphs.append(builder.build_graph((image.width, image.height)))
    directories = context.find_image_directories("images")
    return context.build_dataset("gqa", graphs, None, directories, default_frame="stored")


def read_gqa_200(context: ReaderContext, content: dict[str, Any]) -> Dataset:
    """Read ``GQA_200_{Split}.json``, whose parallel lists have one entry per image."""
    document = context.parse_required(_Gqa200Document, content)
    name_tables = extract_name_tables(
        *context.read_sibling_json("the names", "GQA_200_ID_Info.json"),
        "ind_to_classes",
        "ind_to_predicates",
    )
    columns = {key: getattr(document, key) for key in _Gqa200Image.model_fields}
    for key, values in columns.items():
        if len(values) != (count := len(document.filenames_all)):
            raise DataError(f'{context.file}: {count} file names, but {len(values)} in "{key}"')
    graphs = []
    for index, name in enumerate(map(get_image_file_name, document.filenames_all)):
        record = {key: values[index] for key, values in columns.items()}
        if image := context.parse_record(_Gqa200Image, record, name, name):
            builder, size = GraphBuilder(context, name), image.img_info_all
            builder.add_indexed_graph(
                image.gt_classes_all, image.gt_boxes_all, image.relationships_all, name_tables
            )
            graphs.append(builder.build_graph((size.width, size.height)))
    vocabulary = build_vocabulary(*name_tables)
    directories = context.find_image_directories("images")
    return context.build_dataset("gqa-200", graphs, vocabulary, directories, default_frame="stored")
