"""The inputs of a run: discovery of image files, and reading them together with their hashes."""

import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from relscene.errors import ImageError, UsageError
from relscene.filesystem import hash_file, make_relative_path, resolve_path
from relscene.formats.image import UNNAMED_IMAGE, check_image_header, read_header
from relscene.formats.image_files import find_images

VISUALIZATION_SUFFIX = ".graph.png"
VIDEO_SUFFIXES = frozenset(
    ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .ts .webm .wmv".split()
)
_MAX_BUFFERED_BYTES = 32 << 20

type ErrorHandler = Callable[[Path, str], object]  # the failed input and the reason


def are_videos(sources: Sequence[Path]) -> bool:
    """Return whether ``sources`` are video files. Raise ``UsageError`` if only some are."""
    videos = [path for path in sources if path.suffix.lower() in VIDEO_SUFFIXES]
    videos = [path for path in videos if not os.path.isdir(path)]
    if 0 < len(videos) < len(sources):
        raise UsageError(f"{videos[0]} is a video; give videos and images in separate runs")
    return bool(videos)


@dataclass(frozen=True)
class SourceScan:
    """The files of a run, and the directories in which they were found."""

    paths: dict[Path, Path]  # resolved path -> path as given
    directories: set[Path]  # resolved; without empty ones, which may be unmounted drives

    def select_deleted(self, missing_paths: Set[Path], moved_paths: Set[Path]) -> set[Path]:
        """Return the ``missing_paths`` that were deleted, as opposed to possibly unmounted.

        These are under a scanned directory, or under a renamed one: a missing directory of whose
        files at least half are among ``moved_paths``. The result excludes ``moved_paths``.
        """
        deleted = {path for path in missing_paths if not self.directories.isdisjoint(path.parents)}
        paths_by_root = defaultdict[Path, set[Path]](set)
        for path in missing_paths - deleted:
            paths_by_root[[path, *filter(is_missing, path.parents)][-1]].add(path)
        for paths in paths_by_root.values():
            if 2 * len(paths & moved_paths) >= len(paths):
                deleted |= paths
        return deleted - moved_paths


def scan_sources(sources: Iterable[Path], on_error: ErrorHandler) -> SourceScan:
    """Collect each named file and each image under a named directory, except visualizations."""

    def report_error(error: OSError) -> None:
        on_error(Path(error.filename), describe_error(error))

    scan = SourceScan({}, set())
    for source in sources:
        try:
            is_directory = stat.S_ISDIR(source.stat().st_mode)
        except OSError as error:
            report_error(error)
            continue
        paths = [source]
        if is_directory:
            images = find_images(source, report_error)
            paths = [path for path in images if not path.name.endswith(VISUALIZATION_SUFFIX)]
            # A symlinked subdirectory resolves to a path outside ``source``.
            parents = {path.parent for path in paths}
            depth = len(source.parts)
            ancestors = {Path(*p.parts[:n]) for p in parents for n in range(depth, len(p.parts))}
            scan.directories.update(map(Path.resolve, parents | ancestors))
        if not paths:
            on_error(source, "no images in this directory")
        for path in paths:
            scan.paths.setdefault(resolve_path(path), path)
    return scan


def drop_leading_invalid_images(paths: list[Path], on_error: ErrorHandler) -> list[Path]:
    """Return ``paths`` from the first valid header on, so that invalid input loads no model."""
    for index, path in enumerate(paths):
        try:
            check_image_header(path)
            return paths[index:]
        except ImageError as error:
            on_error(path, describe_error(error, path))
    return []


def is_missing(path: Path) -> bool:
    """Return whether ``path`` is known not to exist. An unreadable directory proves nothing."""
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def describe_error(error: Exception, path: Path | None = None) -> str:
    """Return the message of ``error`` without a leading name of the image at ``path``."""
    message = getattr(error, "strerror", None) or str(error)
    return message.removeprefix(f"{UNNAMED_IMAGE}: ").removeprefix(f"{path}: ")


def format_image_path(path: Path, output_path: Path | None) -> str:
    """Return the ``image`` value under which readers of ``output_path`` find the file ``path``.

    A relative path becomes relative to the output's directory. For stdout, whose final location
    is unknown, the result is absolute.
    """
    resolved_path = resolve_path(path)
    if output_path and not path.is_absolute():
        resolved_path = make_relative_path(resolve_path(output_path).parent, resolved_path)
    return resolved_path.as_posix()


class ImageSnapshot(NamedTuple):
    """An image file's content and its SHA-256, which stay consistent if the file changes."""

    path: Path
    source: bytes | Path  # a large file is not buffered, so ``verify_content`` must follow its use
    content_hash: str

    def verify_content(self) -> None:
        """Raise ``ImageError`` if an unbuffered file has changed since it was hashed."""
        if isinstance(self.source, Path) and hash_file(self.path) != self.content_hash:
            raise ImageError(f"{self.path}: the file changed while it was read; run again")


def read_snapshot(path: Path) -> ImageSnapshot:
    """Read and hash an image file. Raises ``OSError`` or ``ImageError``."""
    with path.open("rb") as file:
        content = file.read(_MAX_BUFFERED_BYTES + 1 if file.seekable() else -1)
        if len(content) <= _MAX_BUFFERED_BYTES or not file.seekable():
            return ImageSnapshot(path, content, hashlib.sha256(content).hexdigest())
    read_header(path)  # rejects a huge invalid file before it is hashed
    return ImageSnapshot(path, path, hash_file(path))
