"""The private routes with which the web page labels a directory."""

from fastapi import APIRouter, Request
from fastapi.responses import Response

from relscene.server import schemas
from relscene.server.responses import JsonResponse
from relscene.server.service import ServiceDependency

router = APIRouter(prefix="/page/labeling", include_in_schema=False)


@router.get("/progress")
async def get_progress(service: ServiceDependency) -> Response:
    """Return the image count of each status, and the state of the ranking."""
    return JsonResponse(await service.labeling.get_progress())


@router.post("/navigation")
async def open_image(request: Request, service: ServiceDependency) -> Response:
    """Return the next, previous or current image with its draft, or null if there is none."""
    navigation = await service.run_json_task(request, schemas.Navigation, lambda body: body)
    return JsonResponse(await service.labeling.open_image(navigation))


@router.post("/images/{key}/graph")
async def save_graph(request: Request, service: ServiceDependency, key: str) -> Response:
    """Add an image of the directory and its graph to the training data."""
    session = service.labeling.session
    result = await service.run_json_task(
        request, schemas.LabeledGraph, lambda body: session.save_graph(key, body)
    )
    return JsonResponse(result.model_dump())


@router.post("/images/{key}/skip", status_code=204)
async def skip_image(request: Request, service: ServiceDependency, key: str) -> None:
    """Mark an image as skipped, and keep its edited draft."""
    session = service.labeling.session

    def skip_with_draft(body: schemas.SkippedDraft) -> None:
        session.skip_image(key, body.draft.to_scene_graph() if body.draft else None)

    await service.run_json_task(request, schemas.SkippedDraft, skip_with_draft)


@router.get("/names")
async def get_names(service: ServiceDependency) -> Response:
    """Return the user's name lists, and the names that the training data uses."""
    name_lists = service.labeling.session.log.name_lists
    used_names = await service.io_queue.run_task(service.corrections.list_names)
    return JsonResponse({"lists": name_lists, "usedNames": used_names})


@router.post("/names")
async def set_name_lists(request: Request, service: ServiceDependency) -> Response:
    """Parse the text of each list, apply the lists to the drafts, and return them."""
    labeling = service.labeling
    lists = await service.run_json_task(
        request, schemas.NameLists, schemas.NameLists.parse_name_lists
    )
    await labeling.set_name_lists(lists)
    return JsonResponse(lists)
