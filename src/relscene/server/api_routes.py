"""The routes of the public HTTP API."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, Response

from relscene.formats.graph_file import to_record
from relscene.formats.image import read_header
from relscene.server import schemas
from relscene.server.responses import JsonResponse, create_query_response
from relscene.server.schemas import CORRECTION_BODY, IMAGE_BODY, Hit, Match, ReportedResults
from relscene.server.service import ServiceDependency
from relscene.structures.description import QueryResults
from relscene.structures.vocabulary import get_predicate_phrase

_CLIENT_ERROR = {"model": schemas.ErrorResponse, "description": "Rejected; 429 is a full queue"}

router = APIRouter(prefix="/api", responses={"4XX": _CLIENT_ERROR})


@router.post("/predict", response_model=schemas.Graph, openapi_extra=IMAGE_BODY)
async def predict_graph(
    request: Request, service: ServiceDependency, params: Annotated[schemas.PredictParams, Query()]
) -> Response:
    """The scene graph of the image in the body. `top=100&threshold=0` gives the ranked list."""

    def run_model(image: bytes) -> Response:
        options = params.parse_input_objects() | params.get_filter_options()
        model = service.models.get_model(params.model)
        return JsonResponse(to_record(model.predict(image, **options)))

    return await service.run_inference(request, run_model)


@router.post("/stages", response_model=dict[str, schemas.Graph], openapi_extra=IMAGE_BODY)
async def predict_stages(
    request: Request, service: ServiceDependency, params: Annotated[schemas.FilterParams, Query()]
) -> Response:
    """The graph of each of a model's stages, such as RRM's rough and refined, from one pass."""

    def run_model(image: bytes) -> Response:
        model = service.models.get_model(params.model)
        graphs = model.predict_stages(image, **params.get_filter_options())
        return JsonResponse({stage: to_record(graph) for stage, graph in graphs.items()})

    return await service.run_inference(request, run_model)


@router.post(
    "/refer", response_model=list[Match] | ReportedResults[Match], openapi_extra=IMAGE_BODY
)
async def find_matches(
    request: Request, service: ServiceDependency, params: Annotated[schemas.ReferParams, Query()]
) -> Response:
    """The objects or object pairs in the image that match a description, best first."""

    def run_model(image: bytes) -> Response:
        model = service.models.get_model(params.model)
        options = params.model_dump(include={"top", "threshold"}) | params.parse_name_lists()
        matches = model.refer(image, params.query, **options)
        records = QueryResults((match.to_record() for match in matches), matches.report)
        return create_query_response(records, with_report=params.report)

    return await service.run_inference(request, run_model)


@router.get("/search", response_model=list[Hit] | ReportedResults[Hit])
async def search_images(
    service: ServiceDependency, params: Annotated[schemas.SearchParams, Query()]
) -> Response:
    """The indexed images that match a description, best first."""
    hits = await service.io_queue.run_task(
        lambda: service.collection.search_images(params.query, params.top, params.threshold)
    )
    return create_query_response(hits, with_report=params.report)


@router.get("/photos/{key}", response_class=FileResponse)
async def get_image(service: ServiceDependency, key: str) -> Response:
    """The image file of a search hit. Keys are valid until the server stops."""

    def create_file_response() -> Response:
        path = service.collection.resolve_key(key)
        read_header(path)  # raises unless the file is an image
        return FileResponse(path, media_type="application/octet-stream")

    return await service.io_queue.run_task(create_file_response)


@router.post("/corrections", response_model=schemas.SaveResult, openapi_extra=CORRECTION_BODY)
async def save_correction(request: Request, service: ServiceDependency) -> Response:
    """Add an image and its ground-truth graph to the server's training data."""
    store = service.corrections

    def save_body(body: schemas.Correction) -> Response:
        graph = body.graph.to_scene_graph()
        result = store.save_graph(
            body.photo, body.name, graph, body.expected_revision, allow_empty=body.allow_empty
        )
        return JsonResponse(result.model_dump())

    return await service.run_json_task(request, schemas.Correction, save_body)


@router.get("/models")
async def list_models(service: ServiceDependency) -> list[str]:
    """The names of the served models. The first is the default."""
    return service.models.names


@router.get("/models/{name}", response_model=schemas.ModelInfo)
async def get_model_info(service: ServiceDependency, name: str) -> Response:
    """A model's tasks, stages and vocabulary."""

    def describe_model() -> dict[str, Any]:
        model = service.models.get_model(name)
        vocabulary = model.vocabulary
        return {
            "description": model.card.description,
            "terms": model.card.terms,
            "tasks": model.tasks,
            "stages": model.stages,
            "default_threshold": model.default_threshold,
            "is_open_vocabulary": model.is_open_vocabulary,
            "objects": vocabulary.objects,
            "attributes": model.attribute_names,
            "predicates": {each: get_predicate_phrase(each) for each in vocabulary.predicates},
        }

    return JsonResponse(await service.model_queue.run_task(describe_model))
