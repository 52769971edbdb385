"""The names of live sources: ``-`` for stdin, ``camera:N``, and stream addresses."""

import os
import re
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from relscene.errors import UsageError

# The FFmpeg protocols that each scheme may use. RTSP media is interleaved on its TCP connection.
PROTOCOLS_BY_SCHEME = {
    "rtsp": "tcp",
    "rtsps": "tls,tcp",
    "rtmp": "rtmp,tcp",
    "rtmps": "rtmps,tls,tcp",
    "http": "http,tcp",
    "https": "https,tls,tcp",
    "tcp": "tcp",
    "udp": "udp",
}
_ADDRESS_PREFIX = re.compile(r"\s*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_CAMERA_NAME = re.compile(r"(?:camera:|/dev/video)([0-9]{1,4})", re.IGNORECASE)


class LiveSource(NamedTuple):
    """``target`` is an address, which may contain credentials, or a camera index."""

    kind: Literal["stdin", "camera", "address"]
    name: str  # for outputs and messages
    target: str = ""

    def __repr__(self) -> str:
        return f"<LiveSource {self.name}>"


def is_address(text: str) -> bool:
    """Return whether ``text`` starts with a URL scheme."""
    return bool(_ADDRESS_PREFIX.match(text))


def is_live_source(text: str) -> bool:
    """Return whether a command line argument is meant as a live source, and not as a file."""
    is_camera = text.lower().startswith("camera:") or bool(_CAMERA_NAME.fullmatch(text))
    return text == "-" or is_address(text) or (is_camera and not os.path.isfile(text))


def parse_live_source(text: str) -> LiveSource:
    """Raise ``UsageError`` for an invalid source. No message contains ``text``."""
    if text == "-":
        return LiveSource("stdin", "stdin")
    if camera := _CAMERA_NAME.fullmatch(text):
        return LiveSource("camera", f"camera:{int(camera[1])}", str(int(camera[1])))
    scheme, _, remainder = text.strip().partition("://")
    if (scheme := scheme.lower()) not in PROTOCOLS_BY_SCHEME:
        raise UsageError(
            "a live source must be - for stdin, camera:N with an index from 0, or an address "
            f"with one of the schemes {', '.join(PROTOCOLS_BY_SCHEME)}"
        )
    address = f"{scheme}://{remainder}"
    if not (host := _get_host(address)):
        raise UsageError(
            f"the {scheme} address must have the form {scheme}://[USER:PASSWORD@]HOST[:PORT]/PATH; "
            "percent-encode any / ? # or space in USER and PASSWORD, and any @ in PATH"
        )
    # The path and the query are omitted too, because they often hold a stream key or a password.
    return LiveSource("address", f"{scheme}://{host}", address)


def _get_host(address: str) -> str | None:
    """Return ``HOST[:PORT]``, or None if it cannot be told apart from the credentials."""
    try:
        parts = urlsplit(address)
        _ = parts.port  # validates it
    except ValueError:
        return None
    host = parts.netloc.rpartition("@")[2]
    is_ambiguous = address.count("@") != parts.netloc.count("@") or not address.isprintable()
    return host if not is_ambiguous and re.fullmatch(r"[\w.:%\[\]-]+", host) else None
