"""Listening sockets and the uvicorn server."""

import socket
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI

from relscene.errors import UsageError
from relscene.inference.model import Model


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. Port 0 selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise UsageError(f"cannot listen on {host}, port {port}: {cause}") from error
    # asyncio does not set TCP_NODELAY on such a socket; each response body would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_server_url(listener: socket.socket) -> str:
    """Return the URL at which local clients reach ``listener``."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def warm_up_model(model: Model, **options: Any) -> None:
    """Download and compile the model's networks before the first request, with ``options``."""
    if "sgdet" in model.tasks:
        image = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
        model.predict(image, threshold=0, **options)


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server that logs only warnings and errors. ``run([listener])`` starts it."""
    config = uvicorn.Config(
        app, log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=10
    )
    return uvicorn.Server(config)
