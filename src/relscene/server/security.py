"""Access control: cross-site requests, the token, and the directories that may be served."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from relscene.server.responses import create_error_response
from relscene.server.settings import is_loopback

DOCS_PATH = "/docs"
_CSP = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
# Swagger UI needs an inline script. Its page contains no request data.
_DOCS_CSP = f"{_CSP}; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'"
_HEADERS = {
    "Cache-Control": "no-cache",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_bearer = HTTPBearer(auto_error=False, description="Required if the server has a token.")


class SameOriginMiddleware:
    """Rejects cross-site browser requests and adds security headers to every response.

    DNS rebinding makes another site same-origin. A token prevents that; without one, only
    loopback host names are accepted.
    """

    def __init__(self, app: ASGIApp, *, allow_any_host: bool) -> None:
        self._app, self._allow_any_host = app, allow_any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = _DOCS_CSP if scope["path"] == DOCS_PATH else _CSP
                MutableHeaders(scope=message).update(_HEADERS | {"Content-Security-Policy": policy})
            await send(message)

        violation = self._find_violation(scope) if scope["type"] == "http" else None
        app = create_error_response(403, violation) if violation else self._app
        await app(scope, receive, send_with_headers)

    def _find_violation(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        if not self._allow_any_host and not is_loopback(_parse_hostname(host)):
            return f"without a token, the Host header must be a loopback name, not {host!r}"
        if headers.get("origin") not in (None, f"http://{host}", f"https://{host}"):
            return f"requests from the origin {headers['origin']} are not allowed"
        is_page = scope["path"] in ("/", DOCS_PATH)
        is_navigation = is_page and headers.get("sec-fetch-dest") == "document"
        if headers.get("sec-fetch-site") not in (None, "same-origin", "none") and not is_navigation:
            return "cross-site requests are not allowed"
        return None


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def resolve_served_file(path: str | Path, directories: Sequence[Path]) -> Path | None:
    """Return the real path if it is a regular file in one of the resolved ``directories``."""
    try:
        real_path = os.path.realpath(path)
    except ValueError:  # invalid path, such as one with a NUL byte
        return None
    is_inside = real_path.startswith(tuple(os.path.join(each, "") for each in directories))
    return Path(real_path) if is_inside and os.path.isfile(real_path) else None


async def require_token(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> None:
    """Raise a 401 if the server has a token and the request does not carry it."""
    token = request.app.state.service.settings.token
    if token and not (
        bearer and secrets.compare_digest(bearer.credentials.encode(), token.encode())
    ):
        detail = "the token is wrong" if bearer else "send the header Authorization: Bearer TOKEN"
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
