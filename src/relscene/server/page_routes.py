"""The private routes of the web page. They are not part of the API and may change."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request
from fastapi.responses import Response

from relscene.drawing.legend import PALETTE
from relscene.server import schemas
from relscene.server.corrections import compute_image_id
from relscene.server.downloads import DOWNLOAD_FORMATS
from relscene.server.responses import JsonResponse
from relscene.server.service import ServiceDependency
from relscene.viewer.previews import PAGE_PREVIEW_SIZE, encode_preview
from relscene.viewer.view_model import build_view_models

_THUMBNAIL_SIZE = 480
_ImageId = Annotated[str, Path(pattern="^[0-9a-f]{24}$")]

router = APIRouter(prefix="/page", include_in_schema=False)


@router.get("/config")
async def get_config(service: ServiceDependency) -> Response:
    """Return the server's capabilities and defaults."""
    settings = service.settings
    return JsonResponse(
        {
            "models": service.models.names,
            "canSearch": bool(settings.index_path),
            "canSave": bool(settings.corrections_directory),
            "canLabel": bool(settings.labeling_directory),
            "maxUploadMegabytes": settings.max_upload_megabytes,
            "filterDefaults": schemas.FilterParams().get_filter_options(),
            "palette": PALETTE,
            "downloadFormats": {
                name: [title, suffix] for name, (title, suffix, _) in DOWNLOAD_FORMATS.items()
            },
        }
    )


@router.post("/preview")
async def create_preview(request: Request, service: ServiceDependency) -> Response:
    """Return the uploaded image as a JPEG preview, with its size and content hash."""

    def encode_upload(image: bytes) -> Response:
        preview = encode_preview(image, PAGE_PREVIEW_SIZE)
        return JsonResponse(preview | {"id": compute_image_id(image)})

    max_megabytes = service.settings.max_upload_megabytes
    return await service.io_queue.process_body(request, max_megabytes, encode_upload)


@router.get("/thumbnails/{key}")
async def get_thumbnail(service: ServiceDependency, key: str) -> Response:
    """Return the thumbnail of a search hit."""
    collection = service.collection
    thumbnail = await service.io_queue.run_task(
        lambda: encode_preview(collection.resolve_key(key), _THUMBNAIL_SIZE)
    )
    return JsonResponse(thumbnail)


@router.get("/corrections/{image_id}")
async def list_versions(service: ServiceDependency, image_id: _ImageId) -> Response:
    """Return the current revision and all saved versions of an image's graph."""
    store = service.corrections
    return JsonResponse(await service.io_queue.run_task(lambda: store.list_versions(image_id)))


@router.delete("/corrections/{image_id}", status_code=204)
async def remove_correction(
    service: ServiceDependency, image_id: _ImageId, expected_revision: str
) -> None:
    """Move an image's current graph from the training data to the history."""
    store = service.corrections
    await service.io_queue.run_task(lambda: store.remove_graph(image_id, expected_revision))


@router.post("/names")
async def parse_names(request: Request, service: ServiceDependency) -> Response:
    """Return the names in each list's text, or a 422 that names the invalid one."""
    lists = await service.run_json_task(
        request, schemas.NameLists, schemas.NameLists.parse_name_lists
    )
    return JsonResponse(lists)


@router.post("/scenes")
async def build_scenes(request: Request, service: ServiceDependency) -> Response:
    """Return the view model of each graph: names, colors and diagram."""

    def build_response(body: schemas.GraphList) -> Response:
        return JsonResponse(build_view_models([graph.to_scene_graph() for graph in body.graphs]))

    return await service.run_json_task(request, schemas.GraphList, build_response)


@router.post("/downloads/{format_name}")
async def export_graph(request: Request, service: ServiceDependency, format_name: str) -> Response:
    """Return an image's graph as a file."""
    if format_name not in DOWNLOAD_FORMATS:
        choices = ", ".join(DOWNLOAD_FORMATS)
        raise HTTPException(404, f"no format is named {format_name!r}; use {choices}")

    def render_file(body: schemas.AnnotatedImage) -> Response:
        graph = body.graph.to_scene_graph().replace(image=body.name)
        content = DOWNLOAD_FORMATS[format_name].render(body.photo, graph)
        return Response(content, media_type="application/octet-stream")

    return await service.run_json_task(request, schemas.AnnotatedImage, render_file)
