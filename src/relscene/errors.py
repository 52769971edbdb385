"""Exceptions for invalid input. Messages name the file, the item and, if known, the fix."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class RelsceneError(Exception):
    """Base of every error that the command line reports without a traceback."""


class DataError(RelsceneError, ValueError):
    """A graph, a graph file or a data set is malformed."""


class ImageError(RelsceneError, ValueError):
    """An image is missing, corrupt or over the size limit."""


class ModelError(RelsceneError):
    """A model cannot be loaded or trained."""


class UsageError(RelsceneError, ValueError):
    """An argument or setting is invalid, or conflicts with another."""


def format_validation_error(error: ValidationError) -> str:
    """Return a one-line message that names the invalid setting."""
    detail = error.errors()[0]
    is_unknown = detail["type"] in ("extra_forbidden", "unexpected_keyword_argument")
    location = ".".join(map(str, detail["loc"]))
    return f"{location}: {'unknown setting' if is_unknown else detail['msg']}".removeprefix(": ")
