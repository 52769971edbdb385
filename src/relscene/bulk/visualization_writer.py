"""The directory of ``predict --draw``, in which each image keeps its file name across runs."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from relscene.bulk.job import PredictionResult
from relscene.bulk.resumable_output import HASH_LENGTH
from relscene.bulk.sources import VISUALIZATION_SUFFIX, ErrorHandler, describe_error, read_snapshot
from relscene.errors import ImageError
from relscene.filesystem import hash_value, make_relative_path, resolve_path, write_atomically
from relscene.formats.image import ImageSource
from relscene.structures.graph import SceneGraph

_MAX_STEM_BYTES = 200  # most file systems limit a name to 255
_OWNER_KEY, _VERSION_KEY = "relscene photo", "relscene version"  # PNG text chunks

type Renderer = Callable[[ImageSource, SceneGraph], Image.Image]


class _Visualization(NamedTuple):
    path: Path
    version: str | None


class VisualizationWriter:
    """Each PNG stores hashes of its image's path (the owner) and of what it shows (the version).

    A file is replaced or removed only on behalf of its owner.
    """

    def __init__(
        self, directory: Path, render: Renderer, fingerprint: str, on_error: ErrorHandler
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._real_directory = directory, directory.resolve()
        self._render, self._fingerprint, self._on_error = render, fingerprint, on_error
        self._used_names, self._collision_counts = set[str](), Counter[str]()
        self._names_by_stem = defaultdict[str, list[str]](list)  # files whose metadata is unread
        self._by_owner: dict[str | None, _Visualization] = {}
        for name in os.listdir(directory):
            self._used_names.add(name.casefold())
            if (stem := name.removesuffix(VISUALIZATION_SUFFIX)) != name:
                for image_stem in {stem, re.sub(r"-\d+$", "", stem)}:
                    self._names_by_stem[image_stem].append(name)

    def is_current(self, result: PredictionResult) -> bool:
        """Return whether the visualization of ``result`` exists and is up to date."""
        existing = self._find_visualization(result.path)
        return existing is not None and existing.version == self._hash_version(result)

    def write_results(self, results: Iterator[PredictionResult]) -> Iterator[PredictionResult]:
        """Yield ``results``, and draw each after the caller has stored it."""
        for result in results:
            yield result
            self.write_result(result)

    def write_result(self, result: PredictionResult) -> None:
        """Render and save ``result``, replacing the earlier visualization of its image."""
        try:
            snapshot = read_snapshot(result.path)
            if not snapshot.content_hash.startswith(result.content_hash):
                raise ImageError("the file changed before it was drawn; run again")
            rendered = self._render(snapshot.source, result.graph)
        except (ImageError, OSError) as error:
            self._on_error(result.path, describe_error(error, result.path))
            return
        owner, version = self._hash_owner(result.path), self._hash_version(result)
        metadata = PngInfo()
        metadata.add_text(_OWNER_KEY, owner)
        metadata.add_text(_VERSION_KEY, version)
        existing = self._find_visualization(result.path)
        path = existing.path if existing else self._allocate_path(_truncate_stem(result.path))
        with write_atomically(path, overwrite=existing is not None) as temporary_path:
            rendered.save(temporary_path, compress_level=1, pnginfo=metadata)
        self._by_owner[owner] = _Visualization(path, version)

    def remove_visualization(self, image_path: Path) -> None:
        """Delete the visualization of ``image_path``, if there is one."""
        if existing := self._find_visualization(image_path):
            del self._by_owner[self._hash_owner(image_path)]
            existing.path.unlink(missing_ok=True)
            self._used_names.discard(existing.path.name.casefold())

    def _find_visualization(self, image_path: Path) -> _Visualization | None:
        for name in self._names_by_stem.pop(_truncate_stem(image_path), ()):
            owner, version = _read_metadata(self._directory / name)
            self._by_owner[owner] = _Visualization(self._directory / name, version)
        return self._by_owner.get(self._hash_owner(image_path))

    def _hash_owner(self, image_path: Path) -> str:
        """Hash the relative path, so that a shared PNG does not disclose it."""
        relative_path = make_relative_path(self._real_directory, resolve_path(image_path))
        return hashlib.sha256(os.fsencode(relative_path)).hexdigest()[:16]

    def _hash_version(self, result: PredictionResult) -> str:
        return hash_value((self._fingerprint, result.content_hash[:HASH_LENGTH]))[:16]

    def _allocate_path(self, stem: str) -> Path:
        name = stem + VISUALIZATION_SUFFIX
        while name.casefold() in self._used_names:
            self._collision_counts[stem] += 1
            name = f"{stem}-{self._collision_counts[stem] + 1}{VISUALIZATION_SUFFIX}"
        self._used_names.add(name.casefold())
        return self._directory / name


def _truncate_stem(path: Path) -> str:
    return os.fsencode(path.stem)[:_MAX_STEM_BYTES].decode(errors="ignore")


def _read_metadata(path: Path) -> tuple[str | None, str | None]:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_OWNER_KEY), image.info.get(_VERSION_KEY)
    except OSError, Image.DecompressionBombError:
        return None, None
