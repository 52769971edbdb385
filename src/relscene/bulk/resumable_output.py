"""A graph file that grows by one line per image, and that a later run resumes."""

import json
import logging
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

from relscene.bulk.job import PredictionResult
from relscene.bulk.sources import (
    ErrorHandler,
    SourceScan,
    describe_error,
    format_image_path,
    is_missing,
)
from relscene.errors import DataError, UsageError
from relscene.filesystem import (
    OutputExistsError,
    attribute_write_errors,
    hash_file,
    lock_output,
    resolve_path,
)
from relscene.formats.files import open_text_output, read_lines
from relscene.formats.graph_file import from_record, parse_line, to_line
from relscene.structures.graph import SceneGraph

logger = logging.getLogger(__name__)

HASH_LENGTH = 12  # of ``photo_hash``, in hex digits
_LINE_PREFIX = to_line(SceneGraph(image="?")).partition("?")[0]
_REMEDY = "Choose another --out, or replace the file with --overwrite."

type _EntryKey = tuple[Path, str]  # the resolved image path and its content hash


@dataclass
class ResumePlan:
    """The comparison of a graph file's entries with the image files."""

    pending_paths: list[Path] = field(default_factory=list)  # as given; they need a prediction
    retained: dict[_EntryKey, Path] = field(default_factory=dict)  # to the image's current path
    deleted_paths: set[Path] = field(default_factory=set)
    obsolete_paths: set[Path] = field(default_factory=set)  # changed, moved or deleted


class ResumableOutput:
    """Each line stores the run's fingerprint (``made_by``) and the image's hash (``photo_hash``).

    A gzip file cannot be appended to safely, so its lines go to a ``.part`` file until ``finish``.
    """

    def __init__(
        self, path: Path, fingerprint: str, exit_stack: ExitStack, *, overwrite: bool
    ) -> None:
        self._path, self._fingerprint, self._exit_stack = path, fingerprint, exit_stack
        self._overwrite, self._existed = overwrite, path.exists()
        self._is_compressed = path.suffix.lower() == ".gz"
        self._append_path = path.with_name(f"{path.name}.part") if self._is_compressed else path
        self._file: TextIO | None = None
        self._is_resumed = False

    def resume(
        self, scan: SourceScan, on_error: ErrorHandler, *, allow_renaming: bool = True
    ) -> ResumePlan:
        """Drop the entries of changed and deleted images, and update the paths of moved ones.

        Without ``allow_renaming``, only an image that has kept its file name counts as moved.
        """
        if self._overwrite or not (self._existed or self._append_path.exists()):
            return ResumePlan(list(scan.paths.values()))
        keys, byte_count = [], 0
        for key, line, _ in self._read_entries(self._path, self._append_path):
            keys.append(key)
            byte_count += len(line.encode())
        plan = _plan_resume(keys, scan, on_error, allow_renaming=allow_renaming)
        self._is_resumed = True
        is_clean = len(keys) == len(plan.retained) and not plan.obsolete_paths
        # The size differs after an interrupted write, or after an editor changed the encoding.
        if self._is_compressed or not is_clean or byte_count != self._path.stat().st_size:
            self._rewrite_entries(plan)
        return plan

    def read_results(self, scan: SourceScan) -> Iterator[PredictionResult]:
        """After ``resume``, yield the stored results of the images in ``scan``."""
        entries = self._read_entries(self._append_path) if self._is_resumed else ()
        for (path, content_hash), _, record in entries:
            if path in scan.paths:
                yield PredictionResult(scan.paths[path], from_record(record), content_hash)

    def append_result(self, result: PredictionResult) -> None:
        """Write one line and flush it. The first call performs the overwrite."""
        if self._file is None:
            self._exit_stack.enter_context(attribute_write_errors(self._append_path))
            self._file = self._exit_stack.enter_context(self._open_for_append())
        self._file.write(self._format_line(result.path, result.graph, result.content_hash))
        self._file.flush()

    def finish(self) -> None:
        """Compress the ``.part`` file into the output."""
        if self._file:
            self._file.close()
        if self._is_compressed and (self._file or self._is_resumed):
            with open_text_output(self._path, overwrite=self._existed or self._overwrite) as file:
                file.writelines(read_lines(self._append_path))
            self._append_path.unlink()

    def _open_for_append(self) -> TextIO:
        if self._overwrite:
            self._create_sidecar(self._append_path)
            for path in filter(Path.exists, {self._path, self._append_path}):
                with open_text_output(path):
                    pass
        mode: Literal["a", "x"] = "a" if self._overwrite or self._is_resumed else "x"
        try:
            return self._append_path.open(mode, encoding="utf-8", newline="")
        except FileExistsError:
            raise OutputExistsError(self._append_path) from None

    def _create_sidecar(self, path: Path) -> None:
        """Create ``path``, if it is missing, with the permissions of the output."""
        path.touch(stat.S_IMODE(self._path.stat().st_mode) if self._path.exists() else 0o666)

    def _format_line(self, path: Path, graph: SceneGraph, content_hash: str) -> str:
        graph = graph.replace(image=format_image_path(path, self._path))
        return to_line(graph, made_by=self._fingerprint, photo_hash=content_hash[:HASH_LENGTH])

    def _rewrite_entries(self, plan: ResumePlan) -> None:
        """Write the retained entries. Those of deleted images cannot be recomputed, so they are
        appended to a ``.deleted`` file.
        """
        remaining = dict(plan.retained)
        archive_path = self._path.with_name(f"{self._path.name}.deleted")
        self._create_sidecar(self._append_path)
        with open_text_output(self._append_path) as file, ExitStack() as stack:
            if plan.deleted_paths:
                self._create_sidecar(archive_path)
                archive = stack.enter_context(archive_path.open("a", encoding="utf-8", newline=""))
            for key, line, record in self._read_entries(self._path, self._append_path):
                if key[0] in plan.deleted_paths:
                    archive.write(line)
                elif (path := remaining.pop(key, None)) == key[0]:
                    file.write(line)
                elif path:
                    file.write(self._format_line(path, from_record(record), key[1]))
        if plan.deleted_paths:
            summary = _summarize_paths(plan.deleted_paths)
            logger.warning("%s: deleted; the graphs were moved to %s", summary, archive_path)

    def _read_entries(self, *paths: Path) -> Iterator[tuple[_EntryKey, str, dict[str, Any]]]:
        """Yield the key, line and record of each entry. Raise ``UsageError`` for a foreign line."""
        directory = resolve_path(self._path).parent
        for path in filter(Path.exists, dict.fromkeys(paths)):
            is_own_file = path != self._path  # a .part file, or one with a valid entry
            try:
                for line_number, line in enumerate(read_lines(path), 1):
                    if line.isspace() or (is_own_file and _is_truncated(line)):
                        continue
                    try:
                        record = parse_line(line)
                    except DataError as error:
                        raise DataError(f"{path}, line {line_number}: {error}") from error
                    if not isinstance(record, dict) or record.get("made_by") != self._fingerprint:
                        raise DataError(
                            f"{path} has graphs from another model, settings or program"
                        )
                    is_own_file = True
                    image_path = resolve_path(directory / str(record.get("image")))
                    key = image_path, str(record.get("photo_hash"))
                    yield key, line.removesuffix("\n") + "\n", record
            except DataError as error:
                raise UsageError(f"{error}. {_REMEDY}") from error


@contextmanager
def open_resumable_output(
    path: Path, fingerprint: str, *, overwrite: bool = False
) -> Iterator[ResumableOutput]:
    """Lock ``path``. With ``overwrite``, its content is kept until there is a result to write."""
    with lock_output(path), ExitStack() as exit_stack:
        output = ResumableOutput(path, fingerprint, exit_stack, overwrite=overwrite)
        yield output
        output.finish()


def _plan_resume(
    keys: list[_EntryKey], scan: SourceScan, on_error: ErrorHandler, *, allow_renaming: bool
) -> ResumePlan:
    plan, stored_keys, latest_hashes = ResumePlan(), set(keys), dict(keys)
    missing_paths = {p for p in latest_hashes if p not in scan.paths and is_missing(p)}
    move_candidates = defaultdict[str, list[Path]](list)
    for path in sorted(missing_paths):
        move_candidates[latest_hashes[path]].append(path)
    for path, given_path in scan.paths.items():
        if path not in latest_hashes and not missing_paths:
            plan.pending_paths.append(given_path)
            continue
        try:
            content_hash = hash_file(path)[:HASH_LENGTH]
        except OSError as error:
            note = "; its stored graph may be stale" if path in latest_hashes else ""
            on_error(given_path, describe_error(error) + note)
            continue
        if (path, content_hash) in stored_keys:
            plan.retained[path, content_hash] = path
            del latest_hashes[path]
            continue
        if latest_hashes.pop(path, None):
            logger.warning("%s has changed since its graph was written", given_path)
            plan.obsolete_paths.add(path)
        candidates = move_candidates.get(content_hash, [])
        old_path = next((p for p in candidates if allow_renaming or p.name == path.name), None)
        if old_path:
            candidates.remove(old_path)
            plan.retained[old_path, latest_hashes.pop(old_path)] = given_path
            plan.obsolete_paths.add(old_path)
        else:
            plan.pending_paths.append(given_path)
    plan.deleted_paths = scan.select_deleted(missing_paths, missing_paths & plan.obsolete_paths)
    plan.obsolete_paths |= plan.deleted_paths
    plan.retained |= {k: k[0] for k in latest_hashes.items() if k[0] not in plan.deleted_paths}
    if unavailable_paths := missing_paths - plan.obsolete_paths:
        summary = _summarize_paths(unavailable_paths)
        logger.warning("%s: not found; the graphs are kept, and may be stale", summary)
    return plan


def _summarize_paths(paths: set[Path], max_count: int = 10) -> str:
    names = ", ".join(map(str, sorted(paths)[:max_count]))
    return f"{names} and {len(paths) - max_count:,} more" if len(paths) > max_count else names


def _is_truncated(line: str) -> bool:
    """Return whether ``line`` is a proper prefix of an entry, as an interrupted write leaves it."""
    if line.endswith("\n") or not _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
        return False
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or not {"]", "}"} & set(line[error.pos :])
    return False
