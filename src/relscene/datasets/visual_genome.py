"""Raw Visual Genome (Krishna et al. 2017): ``relationships.json`` or ``scene_graphs.json``."""

from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import (
    Attributes,
    Id,
    Record,
    convert_xywh_to_xyxy,
    get_image_file_name,
)
from relscene.formats.files import read_json

IMAGE_DIRECTORIES = ("VG_100K", "VG_100K_2", "images", "images/VG_100K", "images/VG_100K_2")

# The first release uses "id" for both.
_IMAGE_ID = AliasChoices("image_id", "id")
_OBJECT_ID = AliasChoices("object_id", "id")


class ImageMetadata(Record):
    """An entry of ``image_data.json``. Custom data sets in this layout add ``file_name``."""

    image_id: Id = Field(validation_alias=_IMAGE_ID)
    width: int = Field(gt=0, lt=2**31)
    height: int = Field(gt=0, lt=2**31)
    file_name: str | None = Field(None, validation_alias=AliasChoices("file_name", "filename"))

    def get_file_name(self) -> str:
        """Return the recorded file name, or else the one derived from the ID."""
        return get_image_file_name(self.file_name or self.image_id)


class _ImageList(Record):
    images: list[ImageMetadata]


class _ObjectAttributes(Record):
    object_id: Id = Field(validation_alias=_OBJECT_ID)
    attributes: Attributes = ()


class _Object(_ObjectAttributes):
    names: list[str] | str = Field(validation_alias=AliasChoices("names", "name"))
    x: float
    y: float
    w: float
    h: float
    merged_object_ids: tuple[Id, ...] = ()


class _Relationship(Record):
    predicate: str
    subject: _Object | Id = Field(validation_alias=AliasChoices("subject", "subject_id"))
    object: _Object | Id = Field(validation_alias=AliasChoices("object", "object_id"))
    relationship_id: Any = None


class _ImageAttributes(Record):
    image_id: Id = Field(validation_alias=_IMAGE_ID)
    attributes: tuple[_ObjectAttributes, ...] = ()


class _ImageObjects(Record):
    image_id: Id = Field(validation_alias=_IMAGE_ID)
    objects: tuple[_Object, ...] = ()


class _Image(_ImageObjects):
    relationships: list[_Relationship]
    width: float | None = None
    height: float | None = None


def parse_image_data(context: ReaderContext, document: Any, file: Path) -> list[ImageMetadata]:
    """Return the entries of ``image_data.json`` in file order."""
    return context.parse_required(_ImageList, {"images": document}, file).images


def read_visual_genome(context: ReaderContext, document: list[Any]) -> Dataset:
    """Read the relations, with the sizes, objects and attributes of the sibling files."""
    metadata, objects = {}, {}
    if file := context.find_sibling("image_data.json"):
        entries = parse_image_data(context, read_json(file), file)
        metadata = {entry.image_id: entry for entry in entries}
    if not any(isinstance(record, dict) and "objects" in record for record in document):
        objects = _read_sibling_lists(context, _ImageObjects, "objects")
    # attributes.json repeats each object's name and box, so those are not lost fields.
    ignored_fields = set(context.ignored_fields)
    attributes = _read_sibling_lists(context, _ImageAttributes, "attributes")
    context.ignored_fields &= ignored_fields
    graphs = []
    for image in context.parse_records(_Image, document, "record", "image_id"):
        entry = metadata.get(image.image_id)
        name = entry.get_file_name() if entry else get_image_file_name(image.image_id)
        builder = GraphBuilder(context, name)
        nodes = objects.get(image.image_id, image.objects)
        _add_annotations(builder, nodes, image.relationships, attributes.get(image.image_id, ()))
        width, height = (entry.width, entry.height) if entry else (None, None)
        graphs.append(builder.build_graph((image.width or width, image.height or height)))
    directories = context.find_image_directories(*IMAGE_DIRECTORIES)
    return context.build_dataset("visual genome", graphs, None, directories, default_frame="stored")


def _read_sibling_lists(
    context: ReaderContext, schema: type[_ImageObjects | _ImageAttributes], key: str
) -> dict[Id, Any]:
    """Map each image ID to its list under ``key`` in the optional file ``{key}.json``."""
    if (file := context.find_sibling(f"{key}.json")) is None:
        return {}
    with context.attribute_issues_to(file):
        records = context.parse_records(schema, read_json(file), "record", "image_id")
        return {record.image_id: getattr(record, key) for record in records}


def _add_annotations(
    builder: GraphBuilder,
    objects: tuple[_Object, ...],
    relationships: list[_Relationship],
    attributes: tuple[_ObjectAttributes, ...],
) -> None:
    """Relationships repeat their objects, sometimes renamed; ``objects`` takes precedence.

    Annotators typed both "ON" and "on", so all names are converted to lower case.
    """
    keys: dict[Id, Id] = {}
    endpoints = [node for relation in relationships for node in (relation.subject, relation.object)]
    nodes = [node for node in (*objects, *endpoints) if isinstance(node, _Object)]
    listed_ids = {node.object_id for node in objects}
    for node in nodes:
        if node.object_id not in keys:
            names = [node.names] if isinstance(node.names, str) else node.names
            if names[1:]:
                builder.context.ignored_fields.add("names after the first")
            box = convert_xywh_to_xyxy(node.x, node.y, node.w, node.h)
            builder.add_object(node.object_id, names[0].lower() if names else "", box)
            keys[node.object_id] = node.object_id
        for merged_id in node.merged_object_ids:
            if merged_id not in listed_ids:
                keys[merged_id] = keys[node.object_id]
    for entry in (*nodes, *attributes):
        if entry.attributes and entry.object_id in keys:
            builder.add_attributes(keys[entry.object_id], map(str.lower, entry.attributes))
    ids = [node.object_id if isinstance(node, _Object) else node for node in endpoints]
    for index, relationship in enumerate(relationships):
        item, pair = f"relationship {index}", ids[2 * index : 2 * index + 2]
        if unknown_ids := [key for key in pair if key not in keys]:
            # Not fatal: the published annotations are noisy, and users cannot correct them.
            cause = f"object {unknown_ids[0]} is not in this image; dropped"
            builder.report_warning("bad id", item, cause)
        else:
            builder.add_relation(item, keys[pair[0]], relationship.predicate.lower(), keys[pair[1]])
