"""JSON responses. Every error response has the body ``{"detail": "message"}``."""

import json
import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from relscene.errors import ModelError, RelsceneError, format_validation_error
from relscene.structures.description import QueryResults

logger = logging.getLogger(__name__)

_HANDLED_ERRORS = RequestValidationError, ValidationError, ClientDisconnect, RelsceneError, OSError


class JsonResponse(JSONResponse):
    """ASCII-only JSON, which can also encode the lone surrogates of a non-UTF-8 file name."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def create_query_response(records: QueryResults[Any], *, with_report: bool) -> JsonResponse:
    """Return the records as a list, or in an object with the report.

    The ``Query-Status`` header gives the cause of an empty list, which has no field for it.
    """
    report = records.report
    status = "found" if records else "cannot_judge" if report.unknown_words else "not_found"
    body = {"status": status, "report": report.to_record(), "results": records}
    return JsonResponse(body if with_report else records, headers={"Query-Status": status})


def create_error_response(status_code: int, detail: str) -> JsonResponse:
    """Return an error response in the format of FastAPI's ``HTTPException``."""
    return JsonResponse({"detail": detail}, status_code)


def register_error_handlers(app: FastAPI) -> None:
    """Map invalid input to 422, I/O errors to 500 and model errors to 503."""

    async def handle_error(_: Request, error: Any) -> JsonResponse:
        if isinstance(error, RequestValidationError | ValidationError):
            return create_error_response(422, format_validation_error(error))  # type: ignore[arg-type]
        if isinstance(error, ClientDisconnect):
            return create_error_response(400, "the client disconnected during the upload")
        if isinstance(error, ModelError | OSError):
            logger.error("error: %s", error)
            return create_error_response(503 if isinstance(error, ModelError) else 500, str(error))
        return create_error_response(422, str(error))

    for error_type in _HANDLED_ERRORS:
        app.add_exception_handler(error_type, handle_error)
