"""HICO-DET and V-COCO, as parallel lists of person boxes, object boxes, verbs and classes."""

from typing import Any

from pydantic import AliasChoices, Field

from relscene.datasets.dataset import Dataset
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box, NameTable, Record, build_name_table, build_vocabulary
from relscene.errors import DataError

_NEGATIVE_VERB = "no interaction"


class _Document(Record):
    annotations: list[Any] = Field(validation_alias=AliasChoices("annotations", "annotation"))
    objects: list[str]
    verbs: list[str] = Field(validation_alias=AliasChoices("verbs", "classes"))
    filenames: list[str] | None = None
    size: list[tuple[float, float]] | None = None


class _Image(Record):
    boxes_h: list[Box]
    boxes_o: list[Any]  # V-COCO marks an action without an object by null or NaN
    verbs: list[int] = Field(validation_alias=AliasChoices("verb", "actions"))
    objects: list[int] = Field(validation_alias=AliasChoices("object", "objects"))
    file_name: str | None = None


class _ObjectBox(Record):
    box: Box


def read_hoi(context: ReaderContext, content: Any) -> Dataset:
    """Read one file. A pair labeled "no interaction" gives its two boxes and no relation."""
    document = context.parse_required(_Document, content)
    image_count = len(document.annotations)
    for key, values in (("filenames", document.filenames), ("size", document.size)):
        if values is not None and len(values) != image_count:
            raise DataError(f'{context.file}: {image_count} images, but {len(values)} in "{key}"')
    classes, verbs = (
        {key: name.replace("_", " ") for key, name in build_name_table(names, context.file).items()}
        for names in (document.objects, document.verbs)
    )
    graphs, skipped_count = [], 0
    for index, record in enumerate(document.annotations):
        name = document.filenames[index] if document.filenames else None
        if image := context.parse_record(_Image, record, name or f"image {index}", name):
            builder = GraphBuilder(context, name or image.file_name)
            skipped_count += _add_interactions(builder, image, classes, verbs)
            graphs.append(builder.build_graph(document.size[index] if document.size else None))
    if skipped_count:
        context.notes.append(f"{skipped_count:,} actions have no object box and are skipped")
    vocabulary = build_vocabulary(
        {key: name for key, name in classes.items() if name != "background"},
        {key: name for key, name in verbs.items() if name != _NEGATIVE_VERB},
    )
    split_directory = f"images/{(context.split or '').removeprefix('hicodet_')}"
    directories = context.find_image_directories(
        f"hico_20160224_det/{split_directory}", split_directory, "images"
    )
    return context.build_dataset("actions", graphs, vocabulary, directories, default_frame="stored")


def _add_interactions(
    builder: GraphBuilder, image: _Image, classes: NameTable, verbs: NameTable
) -> int:
    """Add an image's rows, and return the number skipped because they have no object."""
    columns = {name: getattr(image, name) for name in ("boxes_h", "boxes_o", "verbs", "objects")}
    if not builder.check_equal_lengths(**columns):
        return 0
    skipped_count = 0
    rows = zip(*columns.values(), strict=True)
    for index, (person_box, box, verb_id, class_id) in enumerate(rows):
        item = f"row {index}"
        if classes.get(class_id) == "background" or _is_placeholder_box(box):
            skipped_count += 1
            continue
        location = f"{builder.image}, {item}"
        if record := builder.context.parse_record(_ObjectBox, {"box": box}, location):
            person_key = builder.intern_object("person", person_box)
            label = builder.resolve_name(classes, class_id, "class", item)
            object_key = builder.intern_object(label, record.box)
            if (verb := builder.resolve_name(verbs, verb_id, "verb", item)) != _NEGATIVE_VERB:
                builder.add_relation(item, person_key, verb, object_key)
    return skipped_count


def _is_placeholder_box(box: Any) -> bool:
    return not box or (isinstance(box, list) and all(not x or x != x or x == -1 for x in box))
