"""Request and response schemas, for validation and for the OpenAPI document."""

from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, Json

from relscene.errors import DataError, UsageError
from relscene.formats.graph_file import from_record
from relscene.formats.name_list import MAX_NAME_LENGTH, NAME_KEYS, parse_name_list
from relscene.inference import referring, triplet_filter
from relscene.inference.input_objects import MAX_BOXES
from relscene.search.index import TOP as SEARCH_TOP
from relscene.structures.description import QueryReport
from relscene.structures.graph import SceneGraph

MAX_RELATIONS, MAX_MATCHES, MAX_ATTRIBUTES = 1000, 100, 200

_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
_Box = Annotated[
    list[float],
    Field(min_length=4, max_length=4, description="x1, y1, x2, y2 in pixels of the upright image"),
]
_NameList = Annotated[
    str | None, Field(description="Only these names: comma-separated, or a JSON list")
]
_Threshold = Annotated[float, Field(ge=0, le=1, description="Minimum score")]
_ResultCount = Annotated[int, Field(ge=1, le=MAX_MATCHES, description="Maximum result count")]
_RelationCount = Annotated[int, Field(ge=1, le=MAX_RELATIONS, description="Maximum relation count")]


class _StrictSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")


class NameLists(_StrictSchema):
    object_names: _NameList = None
    predicate_names: _NameList = None
    attribute_names: _NameList = None

    def parse_name_lists(self) -> dict[str, Any]:
        """Parse the given name lists. Unlike on the command line, a value is never a file name."""
        name_lists = {}
        for key, text in self.model_dump(include=set(NAME_KEYS), exclude_none=True).items():
            try:
                name_lists[key] = parse_name_list(text)
            except DataError as error:
                raise UsageError(f"{key}: {error}") from error
        return name_lists


class _ModelParams(NameLists):
    model: str | None = Field(default=None, description="One of /api/models; the first by default")


class FilterParams(_ModelParams):
    top: _RelationCount = triplet_filter.DEFAULT_TOP
    threshold: _Threshold | None = Field(default=None, description="By default, the model's")
    predicates_per_pair: _RelationCount = 1

    def get_filter_options(self) -> dict[str, Any]:
        """Return the keyword arguments that ``predict`` and ``predict_stages`` share."""
        keys = {"top", "threshold", "predicates_per_pair"}
        return self.model_dump(include=keys, exclude_none=True) | self.parse_name_lists()


class _InputObjects(BaseModel):
    boxes: Json[list[_Box]] | None
    labels: Json[list[_Name]] | None


class PredictParams(FilterParams):
    boxes: str | None = Field(default=None, description="Input boxes, as [[10, 20, 200, 400]]")
    labels: str | None = Field(default=None, description='Their labels, as ["person"]')

    def parse_input_objects(self) -> dict[str, Any]:
        """Parse ``boxes`` and ``labels`` as JSON. FastAPI reads a list field as a repeated key."""
        return _InputObjects.model_validate(self, from_attributes=True).model_dump()


class _QueryParams(_StrictSchema):
    query: str = Field(examples=["woman in a red dress"])
    threshold: _Threshold | None = Field(default=None, description="By default, a calibrated one")
    report: bool = Field(default=False, description="Return an object with the query's report")


class ReferParams(_ModelParams, _QueryParams):
    top: _ResultCount = referring.DEFAULT_TOP


class SearchParams(_QueryParams):
    top: _ResultCount = SEARCH_TOP


class SceneObject(BaseModel):
    label: _Name
    box: _Box
    score: float | None = None
    attributes: list[_Name] = Field(
        default=[], max_length=MAX_ATTRIBUTES, description="Best first; omitted when empty"
    )


class Relation(BaseModel):
    subject: int = Field(description="An index into objects")
    predicate: _Name
    object: int
    score: float | None = None


class Graph(BaseModel):
    """One line of a graph file."""

    version: int = 1
    width: int | None = None
    height: int | None = None
    omitted_relation_count: int = Field(default=0, ge=0, description="Relations that top cut")
    objects: list[SceneObject] = Field(max_length=MAX_BOXES)
    relations: list[Relation] = Field(max_length=MAX_RELATIONS)

    def to_scene_graph(self) -> SceneGraph:
        """Validate the boxes and indices, and return the graph."""
        return from_record(self.model_dump())


class GraphList(_StrictSchema):
    graphs: list[Graph] = Field(min_length=1, max_length=4)


class AnnotatedImage(_StrictSchema):
    name: str = Field(default="photo.jpg", max_length=1000, description="The image's file name")
    photo: Base64Bytes
    graph: Graph


class Correction(AnnotatedImage):
    expected_revision: str | None = Field(
        default=None,
        description='The only revision that may be replaced, or "" for none; any other gives a '
        "409. If omitted, any revision is replaced. A replaced graph is kept in the history.",
    )
    allow_empty: bool = Field(default=False, description="Save a graph without objects: a negative")


ImageStatus = Literal["pending", "labeled", "skipped", "unreadable"]


class Navigation(_StrictSchema):
    """A move from the image with ``key`` to the nearest one with ``status``."""

    key: str | None = None  # None resumes the session
    step: Literal[-1, 0, 1] = 1
    status: ImageStatus | None = None
    order: Literal["uncertainty", "name"] = "uncertainty"  # of the images not yet displayed


class LabeledGraph(_StrictSchema):
    graph: Graph
    image_id: str  # the content hash of the image that was displayed
    expected_revision: str


class SkippedDraft(_StrictSchema):
    draft: Graph | None = None


class SaveResult(BaseModel):
    image: str = Field(description="The image's path in the data set")
    replaced: bool = Field(description="Whether the image already had a graph")
    graphs: int = Field(description="The number of graphs in the data set")
    revision: str = Field(description="The expected_revision for the image's next save")
    respelled: dict[str, str] = Field(description="Names changed to the data set's spelling")


class Match(BaseModel):
    subject: str
    predicate: str | None = Field(description="Null for a single object, unless it is its action")
    object: str | None
    subject_box: _Box
    object_box: _Box | None
    subject_attributes: list[str] = Field(description="The query's attributes that were verified")
    object_attributes: list[str]
    score: float
    subject_map: list[list[float]] | None = Field(default=None, description="SSAS's attention")
    object_map: list[list[float]] | None = None


class Hit(Graph):
    """The matching subgraph of an image."""

    score: float
    image: str | None = None
    statements: list[str]
    object_indices: list[int] = Field(description="The objects that the query names")
    photo: str | None = Field(description="The key for /api/photos, if the image is served")


class ReportedResults[Result](BaseModel):
    """The response to a query with ``report=true``."""

    status: Literal["found", "not_found", "cannot_judge"]
    report: QueryReport
    results: list[Result]


class ModelInfo(BaseModel):
    description: str
    terms: str
    tasks: list[str]
    stages: list[str]
    default_threshold: float
    is_open_vocabulary: bool = Field(description="Whether name lists may hold any words")
    objects: list[str]
    attributes: list[str]
    predicates: dict[str, str] = Field(description="Each name and its display phrase")


class ErrorResponse(BaseModel):
    detail: str = Field(description="The error message")


def _describe_body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    schema.pop("$defs", None)  # the response models register the same components
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


# Routes read their bodies after acquiring a queue slot, so FastAPI cannot infer these schemas.
IMAGE_BODY = _describe_body("application/octet-stream", {"type": "string", "format": "binary"})
CORRECTION_BODY = _describe_body(
    "application/json", Correction.model_json_schema(ref_template="#/components/schemas/{model}")
)
