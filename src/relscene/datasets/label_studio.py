"""Label Studio's JSON export, and pre-annotations in its import format.

Coordinates are percentages of the image as the browser shows it, which is upright.
``image_rotation`` turns only the editor's view, and does not affect them.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, ConfigDict, Field

from relscene.datasets.dataset import Dataset
from relscene.datasets.geometry import Size, find_image_header
from relscene.datasets.graph_builder import GraphBuilder
from relscene.datasets.image_paths import ImageLocation
from relscene.datasets.label_normalization import fold_name
from relscene.datasets.label_studio_urls import find_image_url, locate_task_images
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Box, Id, Record
from relscene.datasets.shapes import compute_enclosing_box, convert_attributes, enclose_rotated_box
from relscene.errors import DataError
from relscene.structures.graph import SceneGraph

_BOX_TYPES = ("rectangle", "rectanglelabels", "polygon", "polygonlabels")
_PROPERTY_TYPES = ("labels", "choices", "taxonomy", "textarea", "number", "rating", "datetime")
_Keyword = Annotated[str, Field(min_length=1), AfterValidator(fold_name)]


class _Annotation(BaseModel):
    """Not a ``Record``: Label Studio adds many bookkeeping keys, some with similar names."""

    model_config = ConfigDict(defer_build=True)

    result: list[dict[str, Any]]
    was_cancelled: bool | None = Field(
        None, validation_alias=AliasChoices("was_cancelled", "skipped")
    )
    ground_truth: bool | None = None
    updated_at: str | None = None


class _Task(BaseModel):
    model_config = ConfigDict(defer_build=True)

    data: dict[str, Any]
    annotations: list[_Annotation] | None = Field(
        None, validation_alias=AliasChoices("annotations", "completions")
    )
    predictions: list[_Annotation | int] | None = None  # an export has only their IDs


class _Relation(Record):
    type: _Keyword
    from_id: Id
    to_id: Id
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] | str | None = None


class _Value(Record):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    closed: Any = None
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    labels: list[str] | None = None
    choices: list[str | list[str]] | None = None  # a nested choice is a path
    taxonomy: list[list[str]] | None = None


class _Result(Record):
    type: _Keyword
    value: _Value
    id: Id | None = None
    from_name: str = ""
    to_name: str | None = None
    item_index: int | None = None
    original_width: float | None = None
    original_height: float | None = None
    image_rotation: Any = None
    origin: Any = None
    score: float | None = None


def read_label_studio(context: ReaderContext, document: Any) -> Dataset:
    """Read the submitted annotations, or the predictions if no task has an ``annotations`` key."""
    values = document if isinstance(document, list) else [document]
    items = [
        f"task {value.get('id', i) if isinstance(value, dict) else i}"
        for i, value in enumerate(values)
    ]
    parsed = (context.parse_record(_Task, v, item) for v, item in zip(values, items, strict=True))
    tasks = [(item, task) for item, task in zip(items, parsed, strict=True) if task]
    is_export = any(task.annotations is not None for _, task in tasks)
    urls, annotation_lists, skipped_count = [], [], 0
    for item, task in tasks:
        candidates = (task.annotations if is_export else task.predictions) or ()
        annotations = [a for a in candidates if isinstance(a, _Annotation) and not a.was_cancelled]
        if not annotations:  # an unlabeled image is not a negative example
            skipped_count += 1
            continue
        try:
            results = [result for annotation in annotations for result in annotation.result]
            urls.append(find_image_url(task.data, results))
            annotation_lists.append(annotations)
        except DataError as error:
            context.report_error("malformed", item, str(error))
    if skipped_count and not urls:
        raise DataError(
            f"{context.file}: none of its {len(tasks):,} tasks has a submitted annotation"
        )
    if skipped_count:
        context.notes.append(
            f"tasks without a submitted annotation are left out: {skipped_count:,}"
        )
    directories = context.find_image_directories("images")
    graphs = [
        _build_graph(context, location, annotations, with_scores=not is_export)
        for location, annotations in zip(
            locate_task_images(urls, directories), annotation_lists, strict=True
        )
    ]
    return context.build_dataset("Label Studio", graphs, None, directories, default_frame="upright")


def _build_graph(
    context: ReaderContext,
    location: ImageLocation,
    annotations: list[_Annotation],
    *,
    with_scores: bool,
) -> SceneGraph:
    builder = GraphBuilder(context, location.name)
    annotation = max(
        reversed(annotations), key=lambda a: (bool(a.ground_truth), a.updated_at or "")
    )
    if len(annotations) > 1 and sum(bool(a.ground_truth) for a in annotations) != 1:
        cause = f"has {len(annotations)} annotations; the one updated last is read"
        builder.report_warning("several annotations", "", cause)
    regions: dict[Id, list[_Result]] = {}  # the results of one region share its ID
    relations: dict[str, _Relation] = {}
    for index, value in enumerate(annotation.result):
        item = f"result {index}"
        arguments = value, f"{location.name}, {item}", location.name
        if "from_id" in value or value.get("type") == "relation":
            if relation := context.parse_record(_Relation, *arguments):
                relations[item] = relation
        elif result := context.parse_record(_Result, *arguments):
            regions.setdefault(item if result.id is None else result.id, []).append(result)
        else:  # already reported, so its relations need no report of their own
            regions.setdefault(str(value.get("id")), [])
    size = _find_size([result for results in regions.values() for result in results], location)
    with_scores &= all(any(r.score is not None for r in results) for results in regions.values())
    for key, results in regions.items():
        _add_region(builder, key, results, size, with_score=with_scores)
    for item, relation in relations.items():
        forward, backward = (relation.from_id, relation.to_id), (relation.to_id, relation.from_id)
        pairs = {"right": [forward], "left": [backward], "bi": [forward, backward]}
        predicates = [relation.labels] if isinstance(relation.labels, str) else relation.labels
        for subject_key, object_key in dict.fromkeys(pairs[relation.direction]):
            for predicate in predicates or [""]:
                builder.add_relation(item, subject_key, predicate, object_key)
    return builder.build_graph(size)


def _find_size(results: list[_Result], location: ImageLocation) -> Size | None:
    for result in results:
        # The editor records 1 x 1 if a task is submitted before its image has loaded.
        width, height = result.original_width or 0, result.original_height or 0
        if min(width, height) > 1:
            return round(width), round(height)
    header = find_image_header([location.path] if location.path else [])
    return (header.width, header.height) if header else None


def _add_region(
    builder: GraphBuilder, key: Id, results: list[_Result], size: Size | None, *, with_score: bool
) -> None:
    """Add a region. Its first label names it, and its other labels and choices are attributes."""
    item, ignored_fields = f"region {key}", builder.context.ignored_fields
    shapes = [result for result in results if result.type in _BOX_TYPES]
    box = None
    if not shapes:
        if other_types := [r.type for r in results if r.type not in _PROPERTY_TYPES]:
            cause = f"is of type {other_types[0]}, not a box; dropped with its relations"
            builder.report_warning("shape", item, cause)
        else:  # a label of the whole image
            ignored_fields.update(result.from_name or result.type for result in results)
    elif size is None:
        cause = "has no original_width and original_height, and no image file; give --images"
        builder.report_error("no size", item, cause)
    elif len(boxes := {_compute_box(shape.value, size) for shape in shapes}) > 1:
        builder.report_error("bad id", item, "two regions have this id")
    elif (box := boxes.pop()) is None:
        builder.report_error("malformed", item, "needs x, y, width and height, or points")
    if box is None:
        builder.add_object(key, None, (0, 0, 0, 0))
        return
    values = [result.value for result in sorted(results, key=lambda r: r.type not in _BOX_TYPES)]
    labels = [n for v in values for n in v.rectanglelabels or v.polygonlabels or v.labels or ()]
    names = [*labels, *convert_attributes(_list_choices(results), ignored_fields)]
    scores = [result.score for result in results if with_score and result.score is not None]
    builder.add_object(key, names[0] if names else "", box, scores[0] if scores else None)
    builder.add_attributes(key, (name for name in names[1:] if name != names[0]))


def _list_choices(results: list[_Result]) -> Iterator[tuple[str, str]]:
    for result in results:
        for choice in result.value.choices or result.value.taxonomy or ():
            yield result.from_name, choice if isinstance(choice, str) else "".join(choice[-1:])


def _compute_box(value: _Value, size: Size) -> Box | None:
    if value.points:
        x1, y1, x2, y2 = compute_enclosing_box(value.points)
    elif value.x is None or value.y is None or value.width is None or value.height is None:
        return None
    else:
        corners = (value.x, value.y), (value.x + value.width, value.y + value.height)
        x1, y1, x2, y2 = compute_enclosing_box(corners)
    x1, x2 = (round(x * size[0] / 100, 6) for x in (x1, x2))
    y1, y2 = (round(y * size[1] / 100, 6) for y in (y1, y2))
    return enclose_rotated_box((x1, y1, x2, y2), value.rotation or 0, size, pivot=(x1, y1))
