"""Matching of image paths: predictions to ground truth, and image files to ``--objects``."""

import filecmp
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from relscene.errors import DataError

type _Parts = tuple[str, ...]

_AMBIGUOUS = -1
# A path that is absolute or starts with ".." includes the location of its directory tree.
_EXTERNAL_PATH = re.compile(r"[/\\]|[A-Za-z]:|\.\.[/\\]|\w+://")
_SPLIT_OR_NUMBER = re.compile(r"train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|\d+", re.IGNORECASE)


def split_path(path: str) -> _Parts:
    """Return the components of ``path``, normalizing Windows separators and macOS accents."""
    normalized = unicodedata.normalize("NFC", path).replace("\\", "/")
    return tuple(part for part in normalized.split("/") if part not in ("", ".", ".."))


class ImageMatcher:
    """Matches query paths to the reference paths ``images`` by their longest common suffix.

    Two paths match if one is a suffix of the other, or if they are the same file of a moved
    directory tree. Queries are streamed, so a longer match may replace an earlier one.

    Args:
        source, query_source: The origin of each side, for messages.
        ignore_directories: Also match paths whose directories conflict.
        base_directories: What relative reference paths and query paths are relative to.
    """

    def __init__(
        self,
        images: Sequence[str | None],
        source: str,
        query_source: str,
        *,
        ignore_directories: bool = False,
        base_directories: tuple[Path, Path] = (Path(), Path()),
    ) -> None:
        self._images, self._query_source = [image or "" for image in images], query_source
        self._ignore_directories, self._base_directories = ignore_directories, base_directories
        self._index_by_suffix: dict[_Parts, int] = {}
        self._matches: dict[int, tuple[int, str]] = {}  # suffix length and query
        self._ties: dict[int, str] = {}
        self._query_count = 0
        self.first_query: str | None = None
        self.conflicts: dict[str, int] = {}  # rejected query -> reference with its file name
        self.moved_paths: dict[int, str] = {}  # reference -> its query in a moved tree
        index_by_path: dict[_Parts, int] = {}
        for index, image in enumerate(self._images):
            if not (parts := split_path(image)):
                raise DataError(f"{source}: graph {index + 1} has no image name to match by")
            if index_by_path.setdefault(parts, index) != index:
                raise DataError(f"{source}: {image} is listed twice; keep one graph per image")
            for start in range(1, len(parts)):
                is_shared = parts[start:] in self._index_by_suffix
                self._index_by_suffix[parts[start:]] = _AMBIGUOUS if is_shared else index
        self._index_by_suffix |= index_by_path
        self._index_by_name = {parts[-1]: index for parts, index in index_by_path.items()}
        self._directories = {parts[:-1] for parts in index_by_path}
        self._directory_suffixes = {p[i:] for p in self._directories for i in range(len(p))}

    @property
    def unmatched_count(self) -> int:
        """The number of queries that match no reference."""
        return self._query_count - len(self._matches)

    def match_image(self, query: str | None) -> int | None:
        """Return the index of the matching reference, or None if no reference is available."""
        self._query_count += 1
        location = f"{self._query_source}, entry {self._query_count}"
        if query is None or not (parts := split_path(query)):
            raise DataError(f"{location} has no image name to match by")
        self.first_query = self.first_query or query
        length = 0
        while length < len(parts) and parts[-length - 1 :] in self._index_by_suffix:
            length += 1
        if not length:
            return None
        index = self._index_by_suffix[parts[-length:]]
        if index == _AMBIGUOUS:
            if length == len(parts):
                raise DataError(f"{location}: several images match {query}; add its directory")
            self.conflicts[query] = self._index_by_name[parts[-1]]
            return None
        is_suffix = length in (len(parts), len(split_path(self._images[index])))
        if not (is_suffix or self._ignore_directories or self._is_moved(index, query, length)):
            self.conflicts[query] = index
            return None
        best_length, best_query = self._matches.get(index, (0, ""))
        if length > best_length:
            self._matches[index] = (length, query)
            self._ties.pop(index, None)
            self.moved_paths.pop(index, None)
            if not (is_suffix or self._ignore_directories):
                self.moved_paths[index] = query
            return index
        if split_path(best_query) == parts:
            raise DataError(f"{location}: {query} is listed twice; keep one graph per image")
        if length == best_length:
            self._ties[index] = query
        return None

    def _is_moved(self, index: int, query: str, suffix_length: int) -> bool:
        """Return whether two paths that differ before their common suffix name the same image."""
        if suffix_length == 1:
            return False
        paths = self._images[index], query
        files = [base / path for base, path in zip(self._base_directories, paths, strict=True)]
        if all(map(os.path.isfile, files)):
            return filecmp.cmp(files[0], files[1])
        if split_path(query)[-suffix_length - 1 : -1] in self._directory_suffixes:
            return False  # the query's directory is another reference directory
        roots = {_SPLIT_OR_NUMBER.sub("#", split_path(path)[-suffix_length - 1]) for path in paths}
        if len(roots) == 1:
            return False  # siblings such as train/images and test/images, or cam1/rgb and cam2/rgb
        return len(self._directories) > 1 or any(map(_EXTERNAL_PATH.match, paths))

    def check_ties(self) -> None:
        """After the last query, raise ``DataError`` if two queries match one reference equally."""
        for index, query in self._ties.items():
            raise DataError(
                f"{self._query_source}: {self._matches[index][1]} and {query} both match "
                f"{self._images[index]}; remove one, or add the directory to that name"
            )

    def describe_conflict(self, query: str) -> str:
        """Return why ``query``, a key of ``conflicts``, is not matched, and how to match it."""
        return (
            f"{query} and {self._images[self.conflicts[query]]} have the same file name but "
            "different directories; if they are the same image, use --ignore-directories"
        )
