"""The ASGI application."""

import mimetypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from relscene.server import api_routes, labeling_routes, page_routes
from relscene.server.model_registry import ModelRegistry
from relscene.server.responses import register_error_handlers
from relscene.server.security import DOCS_PATH, SameOriginMiddleware, require_token
from relscene.server.service import Service
from relscene.server.settings import Settings
from relscene.viewer.page import STATIC_DIRECTORY as VIEWER_DIRECTORY

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_app(models: ModelRegistry, settings: Settings) -> FastAPI:
    """Create the API, its documentation and the web page. Only static files need no token."""
    service = Service(models, settings)

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start_background_tasks()
        yield
        service.close()

    app = FastAPIOffline(
        DOCS_PATH,
        redoc_url=None,
        title="relscene",
        summary="A photo in, a scene graph out.",
        version=version("relscene"),
        lifespan=manage_lifespan,
        # With their defaults, both of these contact other hosts.
        swagger_ui_parameters={"validatorUrl": None},
        telemetry={"auto_configure": False},
    )
    app.state.service = service
    register_error_handlers(app)
    app.add_middleware(SameOriginMiddleware, allow_any_host=settings.token is not None)
    for router in (api_routes.router, page_routes.router, labeling_routes.router):
        app.include_router(router, dependencies=[Depends(require_token)])

    @app.get("/", include_in_schema=False)
    async def get_index_page() -> FileResponse:
        return FileResponse(_STATIC_DIRECTORY / "index.html")

    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may say text/plain
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    app.mount("/viewer", StaticFiles(directory=VIEWER_DIRECTORY))
    return app
