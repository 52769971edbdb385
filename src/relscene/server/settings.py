"""Server configuration and its validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from relscene.errors import UsageError

MIN_TOKEN_LENGTH = 16
_TOKEN_HINT = 'generate one with: python -c "import secrets; print(secrets.token_urlsafe())"'


@dataclass(frozen=True)
class Settings:
    """The options of ``relscene serve``."""

    host: str = "127.0.0.1"
    token: str | None = field(default=None, repr=False)
    index_path: Path | None = None
    image_directories: Sequence[Path] = ()  # from which the images of search hits are served
    corrections_directory: Path | None = None
    max_upload_megabytes: float = 32
    queue_capacity: int = 8  # model requests that may upload, wait or run concurrently
    labeling_directory: Path | None = None

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise UsageError(
                f"--host {self.host!r} is not a loopback address, so it needs a token in "
                f"RELSCENE_TOKEN; {_TOKEN_HINT}"
            )
        if self.token is not None and (
            len(self.token) < MIN_TOKEN_LENGTH or not all("!" <= c <= "~" for c in self.token)
        ):
            raise UsageError(
                f"the token must be {MIN_TOKEN_LENGTH} or more ASCII characters, without spaces; "
                f"{_TOKEN_HINT}"
            )
        if self.image_directories and not self.index_path:
            raise UsageError("--photos requires --index")
        for directory in self.image_directories:
            if not directory.is_dir():
                raise UsageError(f"--photos {directory} is not a directory")
        if self.labeling_directory and not self.labeling_directory.is_dir():
            raise UsageError(f"--label {self.labeling_directory} is not a directory")
        if self.labeling_directory and not self.corrections_directory:
            raise UsageError("--label requires --save-to DIR, the directory for the training data")
        if not 0 < (megabytes := self.max_upload_megabytes) <= 2000:
            raise UsageError(f"--max-upload must be above 0 and at most 2000, not {megabytes}")
        if self.queue_capacity < 1:
            raise UsageError(f"--queue must be at least 1, not {self.queue_capacity}")


def is_loopback(host: str) -> bool:
    """Return whether ``host`` is localhost or a loopback address, without a DNS lookup."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
