"""The error that distinguishes an unreachable hub."""

from relscene.errors import ModelError


class HubConnectionError(ModelError):
    """The hub is unreachable. The message ends with the command for an offline copy."""
