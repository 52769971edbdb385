"""Buffered writes to an index, in short transactions that each leave it consistent."""

import json
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from sqlite3 import Connection
from typing import NamedTuple

from relscene.search import postings
from relscene.search.database import IN_ID_LIST, VERSION, Database, encode_id_list
from relscene.search.embeddings import read_space
from relscene.search.graph_storage import (
    ATTRIBUTE,
    KINDS,
    OBJECT,
    PREDICATE,
    Entry,
    encode_attributes,
    encode_entry,
    read_columns,
    register_names,
)
from relscene.search.vector_index import build_cells

_FLUSH_INTERVAL = 2.0  # seconds
_BATCH_SIZE = 4096  # graphs

# An image's graph keeps the id of its earlier graph. A graph file's line always gets a new id.
_INSERT_ENTRY = """REPLACE INTO photos
    (id, source, hash, maker, stamp, image, width, height, boxes) VALUES (
    (SELECT id FROM photos WHERE :fingerprint NOT NULL AND source = :source), :source,
    :content_hash, :fingerprint, :file_signature, :image, :width, :height, :boxes)"""


@dataclass
class Changes:
    """The number of images and graph file entries with each outcome of an update."""

    added: int = 0
    changed: int = 0
    removed: int = 0
    unchanged: int = 0

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {outcome}" for outcome, count in vars(self).items())


class Provenance(NamedTuple):
    """The source of a graph, and the values that detect its modification."""

    source: bytes  # the encoded path of the image or graph file
    content_hash: str  # of the image or the line
    fingerprint: str | None = None  # of the model and its settings; for an image only
    file_signature: str | None = None  # the image's size and modification time


class IndexWriter:
    """Buffers entries and commits them periodically. The caller holds the index's output lock."""

    def __init__(self, database: Database) -> None:
        self.database, self.changes = database, Changes()
        self._buffer: list[tuple[Provenance, Entry | int]] = []
        self._flush_time = time.monotonic()

    def add_entry(self, provenance: Provenance, entry: Entry | int) -> None:
        """Add ``entry``, or a copy of the entry with that id, replacing an image's earlier one."""
        if isinstance(entry, Entry) and any(entry.attribute_scores):
            self.database.require_current_version("attributes")
        self._buffer.append((provenance, entry))
        if (
            len(self._buffer) >= _BATCH_SIZE
            or time.monotonic() > self._flush_time + _FLUSH_INTERVAL
        ):
            self.flush()

    def flush(self) -> None:
        """Commit the buffered entries."""
        buffer, self._buffer, self._flush_time = self._buffer, [], time.monotonic()
        if not buffer:
            return
        names = {kind: set[str]() for kind in KINDS}
        for _, entry in buffer:
            if isinstance(entry, Entry):
                names[OBJECT].update(entry.graph.labels)
                names[PREDICATE].update(entry.graph.predicates)
                names[ATTRIBUTE].update(*entry.attribute_scores)
        with self.database.open_transaction(write=True) as connection:
            name_ids = {kind: register_names(connection, kind, names[kind]) for kind in KINDS}
            is_current, graph_ids = self.database.get_version() == VERSION, []
            columns = ":id, :labels, :relations" + ", :embeddings" * is_current
            for provenance, entry in buffer:
                if isinstance(entry, Entry):
                    values = encode_entry(entry, name_ids, with_properties=is_current)
                else:
                    values = read_columns(connection, entry)
                values |= provenance._asdict()
                values["id"] = connection.execute(_INSERT_ENTRY, values).lastrowid
                connection.execute(f"REPLACE INTO graphs VALUES ({columns})", values)
                graph_ids.append(values["id"])
            postings.invalidate_segments(connection, graph_ids)
            # A segment is built as soon as it is full, so that few are stale at any time.
            for graph_id in graph_ids:
                if (graph_id + 1) % postings.SEGMENT_SIZE == 0:
                    self._build_segment(connection, graph_id // postings.SEGMENT_SIZE)

    def remove_graphs(self, graph_ids: Iterable[int]) -> None:
        """Delete the graphs, and count them in ``changes``."""
        for batch in batched(sorted(graph_ids), _BATCH_SIZE, strict=False):
            with self.database.open_transaction(write=True) as connection:
                for table in ("photos", "graphs"):
                    statement = f"DELETE FROM {table} WHERE id {IN_ID_LIST}"
                    connection.execute(statement, [encode_id_list(batch)])
                postings.invalidate_segments(connection, batch)
            self.changes.removed += len(batch)

    def build_stale_segments(self) -> None:
        """Flush, and build every stale segment, including those of an interrupted update."""
        self.flush()
        with self.database.open_transaction() as connection:
            segment_ids = postings.list_stale_segments(connection)
        for segment_id in segment_ids:
            with self.database.open_transaction(write=True) as connection:
                self._build_segment(connection, segment_id)

    def upgrade_index(self) -> None:
        """Convert the file to the current version in one transaction, then rebuild its segments."""
        with self.database.open_transaction(write=True) as connection:
            if (version := self.database.get_version()) < VERSION:
                self.database.extend_schema()
            if version == 2:
                _convert_attribute_column(connection)
            connection.execute("UPDATE segments SET directory = NULL")
        self.build_stale_segments()

    def _build_segment(self, connection: Connection, segment_id: int) -> None:
        is_current = self.database.get_version() == VERSION
        postings.build_postings(connection, segment_id, with_properties=is_current)
        if is_current and (space := read_space(connection)):
            build_cells(connection, segment_id, space)


def _convert_attribute_column(connection: Connection) -> None:
    """Store as facts the attributes that version 2 has as JSON."""
    query = "SELECT id, attributes, relations FROM photos JOIN graphs USING (id)"
    for graph_id, text, facts in connection.execute(
        f"{query} WHERE attributes NOT NULL"
    ).fetchall():
        scores = [dict.fromkeys(names, 1.0) for names in json.loads(text)]
        facts += encode_attributes(
            scores, register_names(connection, ATTRIBUTE, set().union(*scores))
        )
        connection.execute("UPDATE graphs SET relations = ? WHERE id = ?", [facts, graph_id])
    connection.execute("ALTER TABLE photos DROP COLUMN attributes")
