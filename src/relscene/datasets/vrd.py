"""Stanford VRD (Lu et al. 2016): ``annotations_{split}.json`` and two lists of names."""

from typing import Any

from relscene.datasets.dataset import Dataset
from relscene.datasets.geometry import build_upright_graph, find_image_header
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box, ImageSize, Record, build_name_table, build_vocabulary
from relscene.formats.files import read_json


class _Object(Record):
    category: int
    bbox: Box  # ymin, ymax, xmin, xmax


class _Relation(Record):
    subject: _Object
    predicate: int
    object: _Object


class _Image(Record):
    relations: list[_Relation]


class _Metadata(Record):
    sizes: dict[str, ImageSize]


def read_vrd(context: ReaderContext, document: dict[str, Any]) -> Dataset:
    """Read one split. Its boxes refer to stored pixels, and each image gives its own size."""
    classes, predicates = (
        build_name_table(*context.read_sibling_json("the names", file_name))
        for file_name in ("objects.json", "predicates.json")
    )
    sizes = {}
    if file := context.find_sibling(f"{context.split}_image_metadata.json"):
        metadata = context.parse_required(_Metadata, {"sizes": read_json(file)}, file)
        sizes = {name: (size.width, size.height) for name, size in metadata.sizes.items()}
    split_directory = f"sg_{context.split}_images"
    directories = context.find_image_directories(
        split_directory, f"sg_dataset/{split_directory}", "images"
    )
    graphs = []
    for name, relations in document.items():
        if (image := context.parse_record(_Image, {"relations": relations}, name, name)) is None:
            continue
        builder = GraphBuilder(context, name)
        for index, relation in enumerate(image.relations):
            item, keys = f"relation {index}", []
            for node in (relation.subject, relation.object):
                top, bottom, left, right = node.bbox
                label = builder.resolve_name(classes, node.category, "category", item)
                keys.append(builder.intern_object(label, (left, top, right, bottom)))
            predicate = builder.resolve_name(predicates, relation.predicate, "predicate", item)
            builder.add_relation(item, keys[0], predicate, keys[1])
        if header := find_image_header(directory / name for directory in directories):
            graph, size_mismatch = build_upright_graph(
                builder.build_graph, header, sizes.get(name), context.box_frame
            )
            if size_mismatch:
                builder.report_warning("wrong size", "", size_mismatch)
        else:
            graph = builder.build_graph(sizes.get(name))
        graphs.append(graph)
    vocabulary = build_vocabulary(classes, predicates)
    return context.build_dataset("vrd", graphs, vocabulary, directories, is_oriented=True)
