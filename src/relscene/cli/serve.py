"""``relscene serve``: the HTTP service and its web page."""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from relscene.cli import options
from relscene.cli.terminal import print_message
from relscene.errors import UsageError
from relscene.formats.name_list import NAME_KEYS

_REQUIRED_MODULES = ("fastapi", "fastapi_offline", "uvicorn")
_access_option = partial(Option, rich_help_panel="Access and limits")


@options.add_model_options(exclude=["detector", "stage"])
def serve(
    *,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="M",
            help="A shipped name, a checkpoint or a run directory to serve. Repeat it for more.",
            show_default="all that are shipped",
        ),
    ] = None,
    index: Annotated[
        Path | None, Option(metavar="FILE", help="An index from `relscene search` to search.")
    ] = None,
    photos: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="A directory whose images a search may show. Repeat it for more.",
            show_default="the index's directory",
        ),
    ] = None,
    save_to: Annotated[
        Path | None, Option(metavar="DIR", help="Save corrected graphs here, as training data.")
    ] = None,
    label: Annotated[
        Path | None,
        Option(metavar="DIR", help="Label the photos in this directory. Requires --save-to."),
    ] = None,
    host: Annotated[
        str, _access_option(help="Any but a loopback address needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, _access_option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    token: Annotated[
        str | None,
        _access_option(envvar="RELSCENE_TOKEN", help="A secret that requests must carry."),
    ] = None,
    max_upload: Annotated[
        float, _access_option(metavar="MB", help="Maximum image file size.")
    ] = 32,
    queue: Annotated[
        int, _access_option(metavar="N", help="Maximum pending model requests; more get a 429.")
    ] = 8,
    model_options: dict[str, Any],
) -> None:
    """Serve a web page and an HTTP API to predict, refer, search, correct and label."""
    if not all(map(find_spec, _REQUIRED_MODULES)):
        raise UsageError(
            'serve requires the serve extra: pip install ".[serve]" in the source directory'
        )
    from relscene.server import Settings, create_app
    from relscene.server.model_registry import create_model_registry
    from relscene.server.sockets import (
        create_listener,
        create_server,
        get_server_url,
        warm_up_model,
    )

    settings = Settings(host, token, index, photos or (), save_to, max_upload, queue, label)
    if not model and model_options.keys() & NAME_KEYS:
        model = ["default"]  # the shipped closed-vocabulary models may lack the names
    models = create_model_registry(model or (), **model_options)
    with create_listener(host, port) as listener:
        app, url = create_app(models, settings), get_server_url(listener)
        print_message(f"Loading {models.names[0]}")
        warm_up_model(models.get_model())
        print_message(f"Serving at {url} (the API is described at {url}/docs). Ctrl+C stops it.")
        if label:
            print_message(f"To train on the labels: relscene train --data {save_to} --out RUN_DIR")
        with suppress(KeyboardInterrupt):
            create_server(app).run([listener])
