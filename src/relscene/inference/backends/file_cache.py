"""A size-bounded cache of exported and compiled graphs. A file's name ends with its CRC-32."""

import logging
import mmap
import zlib
from collections.abc import Buffer
from contextlib import suppress
from pathlib import Path

from relscene.filesystem import get_cache_directory, write_atomically

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 2_000_000_000
_DIRECTORY_NAME = "openvino"


def find_cached_file(stem: str, suffix: str) -> Path | None:
    """Return the intact file stored under ``stem``, if any. Corrupt files are deleted."""
    with suppress(OSError):
        for path in _list_cached_files(stem, suffix):
            if _is_intact(path):
                with suppress(OSError):  # the cache may be read-only
                    path.touch()
                return path
            log.warning("%s is corrupt and will be rebuilt", path)
            path.unlink()
    return None


def get_cached_size(stem: str, suffix: str) -> int:
    """Return the size in bytes of the file stored under ``stem``, or 0. It is not verified."""
    with suppress(OSError):
        for path in _list_cached_files(stem, suffix):
            return path.stat().st_size
    return 0


def store_cached_file(stem: str, suffix: str, content: Buffer) -> None:
    """Store ``content``, then evict the least recently used files beyond ``MAX_CACHE_BYTES``."""
    try:
        directory = get_cache_directory(_DIRECTORY_NAME)
        with write_atomically(directory / f"{stem}-{zlib.crc32(content):08x}{suffix}") as path:
            path.write_bytes(content)
    except OSError as error:
        log.warning("Cannot cache the compiled model (%s); set RELSCENE_CACHE.", error)
        return
    with suppress(OSError):  # another process may be evicting too
        entries = [(path.stat(), path) for path in directory.glob("[!.]*")]
        total_bytes = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if total_bytes and total_bytes + status.st_size > MAX_CACHE_BYTES:
                path.unlink()
            total_bytes += status.st_size


def _list_cached_files(stem: str, suffix: str) -> list[Path]:
    return list(get_cache_directory(_DIRECTORY_NAME).glob(f"{stem}-*{suffix}"))


def _is_intact(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return path.stem.endswith(f"-{zlib.crc32(content):08x}")
