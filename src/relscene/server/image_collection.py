"""A search index and access control for the images of its hits."""

import hmac
import logging
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from relscene.search import SearchIndex
from relscene.server.security import resolve_served_file
from relscene.structures.description import QueryResults

logger = logging.getLogger(__name__)

_SIGNATURE_LENGTH = 32  # hexadecimal digits
_SAMPLE_SIZE = 1000  # index entries that are checked at startup


class ImageCollection:
    """Serves an image only by a signed key from a search, and only within ``image_directories``.

    An index can contain any path, because it may be built from an untrusted graph file.
    """

    def __init__(self, index_path: Path, image_directories: Sequence[Path]) -> None:
        self.index = SearchIndex(index_path, create=False)
        directories = image_directories or [index_path.expanduser().parent]
        self._directories = [directory.resolve() for directory in directories]
        self._secret = secrets.token_bytes()
        self._warn_about_unserved_images(self.index.sample_image_paths(_SAMPLE_SIZE))

    def search_images(
        self, query: str, top: int, threshold: float | None
    ) -> QueryResults[dict[str, Any]]:
        """Return the hits as records. ``photo`` is the image's key, or None if it is not served."""
        hits = self.index.search(query, top=top, threshold=threshold)
        records = (
            hit.to_record()
            | {
                "statements": hit.statements,
                "object_indices": hit.object_indices,
                "photo": self._create_key(hit.image),
            }
            for hit in hits
        )
        return QueryResults(records, hits.report)

    def resolve_key(self, key: str) -> Path:
        """Return the image path that ``key`` encodes, or raise a 404."""
        signature, hex_path = key[:_SIGNATURE_LENGTH], key[_SIGNATURE_LENGTH:]
        is_signed = hmac.compare_digest(signature.encode(), self._sign_path(hex_path).encode())
        if is_signed:
            image_path = os.fsdecode(bytes.fromhex(hex_path))
            if path := resolve_served_file(image_path, self._directories):
                return path
        raise HTTPException(404, "the image key is invalid or has expired; repeat the search")

    def _warn_about_unserved_images(self, paths: Sequence[Path]) -> None:
        if unserved := [path for path in paths if not resolve_served_file(path, self._directories)]:
            logger.warning(
                "%d of %d checked photos of the index are missing or outside %s, so their hits "
                "cannot be opened; pass their directory as --photos. The first is %s",
                *(len(unserved), len(paths), ", ".join(map(str, self._directories)), unserved[0]),
            )

    def _create_key(self, image_path: str | None) -> str | None:
        if not image_path or not resolve_served_file(image_path, self._directories):
            return None
        hex_path = os.fsencode(image_path).hex()
        return self._sign_path(hex_path) + hex_path

    def _sign_path(self, hex_path: str) -> str:
        return hmac.digest(self._secret, hex_path.encode(), "sha256").hex()[:_SIGNATURE_LENGTH]
