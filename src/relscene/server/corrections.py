"""Corrected graphs and their images, stored as a data set that ``relscene train --data`` reads."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from fastapi import HTTPException
from filelock import FileLock

from relscene.datasets.label_normalization import fold_name
from relscene.datasets.layout import find_annotation_files
from relscene.errors import DataError, UsageError
from relscene.filesystem import write_atomically
from relscene.formats.graph_file import (
    from_record,
    parse_line,
    read_numbered_lines,
    to_line,
    to_record,
)
from relscene.formats.image import load_image
from relscene.formats.image_files import IMAGE_SUFFIXES
from relscene.server.schemas import SaveResult
from relscene.structures import boxes as box_ops
from relscene.structures.graph import SceneGraph

GRAPH_FILE_NAME, IMAGE_DIRECTORY_NAME = "graphs.jsonl", "photos"
HISTORY_FILE_NAME = ".replaced.jsonl"  # hidden, or readers would load it as a second split
LOCK_TIMEOUT_SECONDS = 30


class _Entry(NamedTuple):
    """One line of a graph file. A malformed line has no ``graph``, and is rewritten verbatim."""

    line: str
    graph: SceneGraph | None = None
    saved_at: str | None = None
    image_id: str | None = None


class CorrectionStore:
    """Holds one current graph per image, and every graph that was replaced or removed.

    Images are named by content hash, so no request supplies a path. A revision is a hash of the
    image's current line, or "" if there is none. It is compared under a file lock, so it detects
    writes by other processes and manual edits.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries_by_line: dict[str, _Entry] = {}
        self._graph_path = directory / GRAPH_FILE_NAME
        self._history_path = directory / HISTORY_FILE_NAME
        self._lock = FileLock(directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS)
        if directory.exists() and not directory.is_dir():
            raise UsageError(f"--save-to {directory} is not a directory")
        directory.mkdir(parents=True, exist_ok=True)
        with suppress(DataError):  # no data set yet
            for path in set(find_annotation_files(directory)) - {self._graph_path}:
                raise UsageError(
                    f"--save-to {directory} contains {path.name}, which training could read "
                    "instead of the corrections; use a separate directory"
                )

    def list_versions(self, image_id: str) -> dict[str, Any]:
        """Return the ``revision``, and all ``versions``: the current one, then newest first."""
        current, history = (
            [
                entry
                for entry in map(_parse_entry, _read_lines(path, image_id))
                if entry.image_id == image_id
            ]
            for path in (self._graph_path, self._history_path)
        )
        # An interrupted save leaves the same line in both files.
        entries = {entry.line: entry for entry in chain(current, reversed(history))}
        versions = [
            {"graph": to_record(graph), "savedAt": saved_at}
            for _, graph, saved_at, _ in entries.values()
            if graph is not None
        ]
        return {"revision": _compute_revision(current), "versions": versions}

    def list_image_ids(self) -> set[str]:
        """Return the content hashes of the images that have a current graph."""
        return {entry.image_id for entry in self._read_current_entries() if entry.image_id}

    def list_names(self) -> dict[str, list[str]]:
        """Return the names in the current graphs by kind, most frequent first."""
        graphs = _get_graphs(self._read_current_entries())
        return {
            kind: [name for name, _ in Counter(names).most_common()]
            for kind, names in _iterate_names(graphs).items()
        }

    def save_graph(
        self,
        image: bytes,
        file_name: str,
        graph: SceneGraph,
        expected_revision: str | None = None,
        *,
        allow_empty: bool = False,
    ) -> SaveResult:
        """Make ``graph`` the image's current graph, and move the previous one to the history.

        Raise a 409 if that would replace a revision other than ``expected_revision``.
        """
        if not graph.labels and not allow_empty:
            raise DataError("the graph has no objects; draw a box before saving")
        graph, image_id = _convert_to_ground_truth(graph, image), compute_image_id(image)
        with self._lock:
            current, others = self._partition_entries(image_id)
            graph, respelled = _unify_spellings(graph, _get_graphs(others))
            image_path = self._get_image_path(image_id, file_name)
            image_name = f"{IMAGE_DIRECTORY_NAME}/{image_path.name}"
            graph = graph.replace(image=image_name, omitted_relation_count=0)
            is_changed = [entry.graph for entry in current] != [graph]
            if is_changed:
                _check_revision(current, expected_revision)
            if not image_path.exists():
                self._write_file(image_path, image)
            saved = current
            if is_changed:
                saved_at = datetime.now(UTC).isoformat(timespec="seconds")
                saved = [_Entry(to_line(graph, original_name=file_name, saved_at=saved_at))]
                self._commit_entries([*others, *saved], archived=current)
        return SaveResult(
            image=image_name,
            replaced=bool(current),
            graphs=len(others) + 1,
            revision=_compute_revision(saved),
            respelled=respelled,
        )

    def remove_graph(self, image_id: str, expected_revision: str) -> None:
        """Move the image's current graph to the history, which still refers to the image file."""
        with self._lock:
            current, others = self._partition_entries(image_id)
            _check_revision(current, expected_revision)
            if current:
                self._commit_entries(others, archived=current)

    def _read_current_entries(self) -> list[_Entry]:
        """Read the graph file, and parse only the lines that the previous call did not see."""
        cache, lines = self._entries_by_line, _read_lines(self._graph_path)
        entries = [cache.get(line) or _parse_entry(line) for line in lines]
        self._entries_by_line = {entry.line: entry for entry in entries}
        return entries

    def _partition_entries(self, image_id: str) -> tuple[list[_Entry], list[_Entry]]:
        """Return the current entries of ``image_id``, and those of all other images."""
        entries = self._read_current_entries()
        return (
            [entry for entry in entries if entry.image_id == image_id],
            [entry for entry in entries if entry.image_id != image_id],
        )

    def _get_image_path(self, image_id: str, file_name: str) -> Path:
        directory = self.directory / IMAGE_DIRECTORY_NAME
        suffix = PurePosixPath(file_name).suffix.lower()
        new_path = directory / (image_id + (suffix if suffix in IMAGE_SUFFIXES else ".jpg"))
        return next(directory.glob(f"{image_id}.*"), new_path)

    def _commit_entries(self, entries: list[_Entry], archived: list[_Entry]) -> None:
        # The history is written first, so an interruption cannot lose a graph.
        if archived:
            history = self._history_path.read_bytes() if self._history_path.exists() else b""
            separator = b"\n" if history and not history.endswith(b"\n") else b""
            self._write_file(self._history_path, history + separator + _encode_entries(archived))
        self._write_file(self._graph_path, _encode_entries(entries))

    def _write_file(self, path: Path, content: bytes) -> None:
        """An existing file keeps its mode. A new one gets the mode of the graph file."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
            with suppress(FileNotFoundError, PermissionError):  # first save, or no modes (FAT)
                shutil.copymode(self._graph_path, temporary_path)


def compute_image_id(image: bytes) -> str:
    """Return the content hash that is the stem of the stored image's file name."""
    return hashlib.sha256(image).hexdigest()[:24]


def _read_lines(path: Path, substring: str = "") -> list[str]:
    """Return the lines that contain ``substring``, each terminated by a newline."""
    lines = read_numbered_lines(path) if path.exists() else ()
    return [line.rstrip("\r\n") + "\n" for _, line in lines if substring in line]


def _parse_entry(line: str) -> _Entry:
    try:
        record = parse_line(line)
        graph = from_record(record)
        return _Entry(line, graph, record.get("saved_at"), PurePosixPath(graph.image or "").stem)
    except DataError:
        return _Entry(line)


def _get_graphs(entries: list[_Entry]) -> list[SceneGraph]:
    return [entry.graph for entry in entries if entry.graph is not None]


def _iterate_names(graphs: list[SceneGraph]) -> dict[str, Iterable[str]]:
    """Return every occurrence of a label, a predicate and an attribute, by name list parameter."""
    return {
        "object_names": chain.from_iterable(graph.labels for graph in graphs),
        "predicate_names": chain.from_iterable(graph.predicates for graph in graphs),
        "attribute_names": chain.from_iterable(chain.from_iterable(g.attributes for g in graphs)),
    }


def _encode_entries(entries: list[_Entry]) -> bytes:
    return "".join(entry.line for entry in entries).encode()


def _compute_revision(entries: list[_Entry]) -> str:
    return hashlib.sha256(_encode_entries(entries)).hexdigest()[:16] if entries else ""


def _check_revision(current: list[_Entry], expected_revision: str | None) -> None:
    revision = _compute_revision(current)
    if current and expected_revision not in (None, revision):
        raise HTTPException(
            409,
            f"the image's saved graph has revision {revision!r}, but expected_revision is "
            f"{expected_revision!r}; nothing was changed",
        )


def _unify_spellings(
    graph: SceneGraph, saved_graphs: list[SceneGraph]
) -> tuple[SceneGraph, dict[str, str]]:
    """Respell names that readers would merge with one already in use, such as Person and person.

    Return the graph and the mapping from each changed name to its new spelling.
    """
    respelled: dict[str, str] = {}

    def map_spellings(occurrences: Iterable[str]) -> dict[str, str]:
        spellings: dict[str, str] = {}
        names = dict.fromkeys(occurrences)
        return {name: spellings.setdefault(fold_name(name), name) for name in names}

    def respell_names(names: Iterable[str], spellings: dict[str, str]) -> list[str]:
        respelled.update((name, spellings[name]) for name in names if name != spellings[name])
        return [spellings[name] for name in names]

    labels, predicates, attributes = map(
        map_spellings, _iterate_names([*saved_graphs, graph]).values()
    )
    return graph.replace(
        labels=respell_names(graph.labels, labels),
        predicates=respell_names(graph.predicates, predicates),
        attributes=[respell_names(names, attributes) for names in graph.attributes],
    ), respelled


def _convert_to_ground_truth(graph: SceneGraph, image: bytes) -> SceneGraph:
    """Clip the boxes and drop the scores. Raise for anything that training would reject or drop."""
    decoded = load_image(image, detail=64)
    width, height = decoded.width, decoded.height
    size = f"{width} x {height}"
    if (graph.width or width, graph.height or height) != (width, height):
        raise DataError(f"the image is {size}, not {graph.width} x {graph.height}")
    if graph.labels and graph.boxes.max() <= 1.01:
        raise DataError(f"the boxes are in 0..1, but must be in pixels of the image ({size})")
    boxes, names = graph.boxes.clip(0, [width, height] * 2), graph.node_names
    for index in np.flatnonzero(box_ops.area(boxes) <= 0):
        raise DataError(f"the box of {names[index]} has no area inside the image ({size})")
    for subject, predicate, target, _ in graph.relations:
        if subject == target:
            raise DataError(f"the relation {predicate!r} connects {names[subject]} to itself")
    return graph.replace(
        boxes=boxes, object_scores=None, relation_scores=None, width=width, height=height
    )
