"""Resumable, verified downloads from the Hugging Face hub. Only file URLs are requested."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self
from urllib.parse import quote

import httpx2
from filelock import FileLock

from relscene.checkpoints.errors import HubConnectionError
from relscene.errors import ModelError
from relscene.progress import track_progress

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_ATTEMPT_COUNT = 3
_TIMEOUT = httpx2.Timeout(300, connect=10)


class HubClient:
    """Downloads files of one repository. Use it as a context manager."""

    def __init__(self, name: str, revision: str, hub_home: Path, offline_command: str) -> None:
        self._name, self._revision, self._offline_command = name, revision, offline_command
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
            raise self._create_connection_error("HF_HUB_OFFLINE is set")
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        headers = {"user-agent": "relscene", "accept-encoding": "identity"}
        token_path = Path(os.environ.get("HF_TOKEN_PATH") or hub_home / "token").expanduser()
        token = os.environ.get("HF_TOKEN") or (token_path.is_file() and token_path.read_text())
        if token and token.strip():
            # httpx drops this header on a redirect to another origin, such as the CDN.
            headers["authorization"] = f"Bearer {token.strip()}"
        self._client = httpx2.Client(headers=headers, timeout=_TIMEOUT, follow_redirects=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._client.close()
        if isinstance(error, httpx2.RequestError):
            raise self._create_connection_error(f"{self._endpoint}: {error!r}") from error

    def resolve_commit(self, filename: str) -> str:
        """Return the commit that the revision currently names."""
        commit = self._request_headers(self._revision, filename).get("x-repo-commit", "")
        if not re.fullmatch(r"[0-9a-f]{40}", commit):
            raise self._create_connection_error(f"{self._endpoint} does not answer as a hub")
        return commit

    def download_file(self, commit: str, path: Path) -> None:
        """Download ``path.name`` at ``commit``, and verify it against the hub's ETag."""
        headers = self._request_headers(commit, path.name)
        etag = headers.get("x-linked-etag", headers.get("etag", "")).removeprefix("W/").strip('"')
        size = headers.get("x-linked-size", headers.get("content-length", ""))
        if not size.isdigit() or not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", etag):
            raise self._create_connection_error(f"{self._endpoint} sends no size and hash")
        self._download_range(self._get_url(commit, path.name), range(int(size)), etag, path)

    def download_tensors(self, filename: str, prefix: str, sha256: str, path: Path) -> None:
        """Save the tensors of ``filename`` under ``prefix`` as a safetensors file at ``path``."""
        url = self._get_url(self._revision, filename)
        header_size = int.from_bytes(b"".join(self._stream_range(url, range(8))), "little")
        data_offset = 8 + min(header_size, _MAX_HEADER_BYTES)
        try:
            header = json.loads(b"".join(self._stream_range(url, range(8, data_offset))))
            entries = {name: entry for name, entry in header.items() if name.startswith(prefix)}
            offsets = [offset for entry in entries.values() for offset in entry["data_offsets"]]
            start, stop = min(offsets), max(offsets)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"{url} has no safetensors tensors under {prefix!r}") from error
        for entry in entries.values():
            entry["data_offsets"] = [offset - start for offset in entry["data_offsets"]]
        encoded = json.dumps(entries).encode()
        encoded += b" " * (-len(encoded) % 8)
        byte_range = range(data_offset + start, data_offset + stop)
        new_header = len(encoded).to_bytes(8, "little") + encoded
        self._download_range(url, byte_range, sha256, path, new_header)

    def _download_range(
        self, url: str, byte_range: range, expected_hash: str, path: Path, header: bytes = b""
    ) -> None:
        """Write ``header`` and the range to ``path``, resuming an interrupted download."""
        partial_path = path.parents[2] / "blobs" / f"{expected_hash}.relscene.incomplete"
        with _name_file_in_errors(path):
            for directory in (path.parent, partial_path.parent):
                directory.mkdir(parents=True, exist_ok=True)
            with FileLock(partial_path.with_suffix(".lock")):
                if path.is_file():  # another process downloaded it
                    return
                if len(byte_range) > _CHUNK_BYTES:
                    log.info("Downloading %s (%.0f MB)", self._name, len(byte_range) / 1e6)
                if not partial_path.is_file() or partial_path.stat().st_size < len(header):
                    partial_path.write_bytes(header)
                for attempt in range(1, _ATTEMPT_COUNT + 1):
                    try:
                        remaining = byte_range[partial_path.stat().st_size - len(header) :]
                        self._append_range(url, remaining, partial_path)
                        break
                    except httpx2.TransportError:
                        if attempt == _ATTEMPT_COUNT:
                            raise
                # Files outside LFS are identified by their Git blob hash.
                is_git_blob = len(expected_hash) == 40
                state = hashlib.sha1(b"blob %d\0" % len(byte_range)) if is_git_blob else None
                with partial_path.open("rb") as file:
                    file.seek(len(header))
                    digest = hashlib.file_digest(file, lambda: state or hashlib.sha256())
                if digest.hexdigest() != expected_hash:
                    partial_path.unlink()
                    raise ModelError(
                        f"the download of {url} is corrupt and was discarded: its hash is "
                        f"{digest.hexdigest()}, expected {expected_hash}; try again"
                    )
                partial_path.replace(path)

    def _append_range(self, url: str, byte_range: range, path: Path) -> None:
        chunks = self._stream_range(url, byte_range) if byte_range else iter(())
        chunk_count = -(-len(byte_range) // _CHUNK_BYTES)
        if chunk_count > 1:
            chunks = track_progress(chunks, f"{self._name} (MiB)", chunk_count)
        with path.open("ab") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())

    def _stream_range(self, url: str, byte_range: range) -> Iterator[bytes]:
        headers = {"range": f"bytes={byte_range.start}-{byte_range.stop - 1}"}
        with self._client.stream("GET", url, headers=headers) as response:
            self._check_status(response, url.rpartition("/")[2])
            # A server that ignores the range sends the file from its start.
            offset = byte_range.start if response.status_code == 206 else 0
            for chunk in response.iter_bytes(_CHUNK_BYTES):
                yield chunk[max(byte_range.start - offset, 0) : byte_range.stop - offset]
                if (offset := offset + len(chunk)) >= byte_range.stop:
                    return

    def _request_headers(self, revision: str, filename: str) -> dict[str, str]:
        """Return the headers of the whole redirect chain; the hub's own precede the CDN's."""
        response = self._client.head(self._get_url(revision, filename))
        self._check_status(response, filename)
        hub_headers = {
            name: value
            for redirect in response.history
            for name, value in redirect.headers.items()
            if name.startswith("x-")
        }
        return dict(response.headers) | hub_headers

    def _get_url(self, revision: str, filename: str) -> str:
        return f"{self._endpoint}/{self._name}/resolve/{quote(revision, safe='')}/{filename}"

    def _check_status(self, response: httpx2.Response, filename: str) -> None:
        if response.is_success:
            return
        match response.headers.get("x-error-code"), response.status_code:
            case "GatedRepo", _:
                problem = (
                    f"is gated; accept its terms at {self._endpoint}/{self._name} and set HF_TOKEN"
                )
            case "RevisionNotFound", _:
                problem = f"has no revision {self._revision!r}"
            case "EntryNotFound", _:
                problem = f"has no file {filename}"
            case _, 401 | 403 | 404:
                problem = (
                    f"was not found at {self._endpoint} (HTTP {response.status_code}); check its "
                    "spelling, or set HF_TOKEN to a valid token if it is private"
                )
            case _, status_code:
                raise self._create_connection_error(f"{self._endpoint}: HTTP {status_code}")
        raise ModelError(f"{self._name} {problem}")

    def _create_connection_error(self, cause: str) -> HubConnectionError:
        return HubConnectionError(
            f"{self._name} is not cached and cannot be downloaded ({cause}). Connect once, or run "
            "this on another machine, copy DIR here and set RELSCENE_PRETRAINED=DIR:\n  "
            + self._offline_command
        )


@contextmanager
def _name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(
            f"cannot write {path}: {error.strerror or error}; set HF_HUB_CACHE to a writable "
            "directory with enough free space"
        ) from error
