"""The inverted index: for each triplet of names, its occurrences in descending score order.

It covers the graphs without embeddings. Graphs are partitioned into segments by id. A segment's
postings are sorted by triplet and score and split into chunks; its directory lists the triplet and
maximum score of each chunk. A change to a graph makes its segment stale until it is rebuilt. A
search scans the graphs of a stale segment instead, so results are correct after every transaction.
"""

from collections.abc import Iterable
from itertools import pairwise
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from relscene.search.database import IN_ID_LIST, encode_id_list
from relscene.search.graph_storage import Records, read_facts
from relscene.structures.boxes import Ints

SEGMENT_SIZE = 32_768  # graphs; part of the file format
_MAX_CHUNK_SIZE = 2048  # postings
_CHUNK_BITS = 32  # chunk id = segment id << _CHUNK_BITS | index in the segment's directory

_POSTING_DTYPE = np.dtype(
    [("graph", "<u4"), ("subject", "<u2"), ("object", "<u2"), ("score", "<f4")]
)
_ENTRY_DTYPE = np.dtype(
    [(name, "<i4") for name in ("subject", "predicate", "object", "size")]
    + [("min_graph_id", "<u4"), ("max_score", "<f4")]
)


class ChunkDirectory(NamedTuple):
    """The C chunks of the segments that are not stale."""

    entries: Records  # (C,) of _ENTRY_DTYPE
    chunk_ids: Ints  # (C,), ascending

    def split_first_segment(self) -> tuple[ChunkDirectory, ChunkDirectory]:
        """Return the chunks of the first segment, and the remaining chunks."""
        entries, ids = self
        first_segment_id = ids[0] >> _CHUNK_BITS if len(ids) else 0
        end = np.searchsorted(ids, (first_segment_id + 1) << _CHUNK_BITS)
        return ChunkDirectory(entries[:end], ids[:end]), ChunkDirectory(entries[end:], ids[end:])


def get_graph_id_range(segment_id: int) -> range:
    return range(segment_id * SEGMENT_SIZE, (segment_id + 1) * SEGMENT_SIZE)


def invalidate_segments(connection: Connection, graph_ids: Iterable[int]) -> None:
    """Mark the segments of ``graph_ids`` as stale."""
    segment_ids = {(graph_id // SEGMENT_SIZE,) for graph_id in graph_ids}
    connection.executemany("REPLACE INTO segments VALUES (?, NULL)", segment_ids)


def list_stale_segments(connection: Connection) -> list[int]:
    rows = connection.execute("SELECT id FROM segments WHERE typeof(directory) = 'null'")
    return [segment_id for (segment_id,) in rows]


def build_postings(connection: Connection, segment_id: int, *, with_properties: bool) -> None:
    """Rebuild the chunks and the directory of a segment. Version 1 lists only relations."""
    facts = read_facts(connection, get_graph_id_range(segment_id))
    records = facts.records
    triplet_columns = facts.subject_labels, records["predicate"], facts.object_labels
    order = np.argsort(-records["score"], kind="stable")
    if not with_properties:
        order = order[records["predicate"].take(order) >= 0]
    for name_ids in triplet_columns[::-1]:
        # NumPy uses radix sort for integers of up to 16 bits.
        shifted_ids = name_ids - name_ids.min(initial=0)
        narrow_ids = shifted_ids.astype(np.min_scalar_type(shifted_ids.max(initial=0)))
        order = order.take(np.argsort(narrow_ids.take(order), kind="stable"))
    postings = records.take(order).view(_POSTING_DTYPE)
    postings["graph"] = facts.graph_ids.take(order)

    is_new_triplet = np.zeros(len(order), bool)
    for name_ids in triplet_columns:
        is_new_triplet |= np.diff(name_ids.take(order), prepend=-1) != 0  # no label id is -1
    boundaries = np.append(np.flatnonzero(is_new_triplet), len(order)).tolist()
    starts = [start for run in pairwise(boundaries) for start in range(*run, _MAX_CHUNK_SIZE)]
    entries = np.empty(len(starts), _ENTRY_DTYPE)
    entries["subject"], entries["predicate"], entries["object"] = (
        name_ids[order[starts]] for name_ids in triplet_columns
    )
    entries["size"] = np.diff([*starts, len(order)])
    entries["min_graph_id"] = np.minimum.reduceat(postings["graph"], np.array(starts, np.int64))
    entries["max_score"] = postings["score"][starts]

    start_id, end_id = segment_id << _CHUNK_BITS, (segment_id + 1) << _CHUNK_BITS
    chunks = (postings[start:end].tobytes() for start, end in pairwise([*starts, len(order)]))
    connection.execute("DELETE FROM chunks WHERE id >= ? AND id < ?", [start_id, end_id])
    connection.executemany("INSERT INTO chunks VALUES (?, ?)", enumerate(chunks, start_id))
    connection.execute("REPLACE INTO segments VALUES (?, ?)", [segment_id, entries.tobytes()])


def read_directory(connection: Connection) -> ChunkDirectory:
    """Return the concatenated directories of the segments that are not stale."""
    query = "SELECT id, directory FROM segments WHERE directory NOT NULL ORDER BY id"
    rows = connection.execute(query).fetchall()
    chunk_ids = [
        (segment_id << _CHUNK_BITS) + np.arange(len(blob) // _ENTRY_DTYPE.itemsize)
        for segment_id, blob in rows
    ]
    entries = np.frombuffer(b"".join(blob for _, blob in rows), _ENTRY_DTYPE)
    return ChunkDirectory(entries, np.concatenate([np.arange(0), *chunk_ids]))


def read_chunks(connection: Connection, chunk_ids: Ints) -> Records:
    """Return the postings of the chunks. ``chunk_ids`` must be ascending."""
    query = f"SELECT postings FROM chunks WHERE id {IN_ID_LIST} ORDER BY id"
    rows = connection.execute(query, [encode_id_list(chunk_ids.tolist())])
    return np.frombuffer(b"".join(blob for (blob,) in rows), _POSTING_DTYPE)
