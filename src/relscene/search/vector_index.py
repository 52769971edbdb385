"""Approximate nearest neighbors among image and region embeddings, by turbovec.

Each segment has one cell with its images, and k-means cells of its regions. A cell stores its
vectors' offsets from its centroid at 2 bits per dimension. Cells are derived data: a stale segment
is searched through its stored embeddings instead.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from sqlite3 import Connection
from typing import Any, NamedTuple

import numpy as np

from relscene.errors import DataError
from relscene.search.embeddings import REGION_COUNT, EmbeddingSpace, QueryVectors
from relscene.search.postings import get_graph_id_range, list_stale_segments
from relscene.structures.boxes import Floats, Ints

_IMAGE, _REGION = 0, 1  # rows of ``compute_similarities``
_BIT_WIDTH, _MAX_THREAD_COUNT = 2, 4
_MEAN_CELL_SIZE, _PROBED_CELL_COUNT = 8192, 4  # of regions, in each segment
_SAMPLE_SIZE, _ITERATION_COUNT = 8192, 8  # of k-means


class _Cell(NamedTuple):
    centroid: Floats
    graph_ids: Ints  # of each vector
    codes: Any  # a TurboQuantIndex


def build_cells(connection: Connection, segment_id: int, space: EmbeddingSpace) -> None:
    """Rebuild the cells of a segment."""
    from turbovec import TurboQuantIndex

    connection.execute("DELETE FROM vector_cells WHERE segment = ?", [segment_id])
    graph_ids, blobs = _read_embeddings(connection, segment_id)
    images, regions = space.decode_embeddings(blobs)
    rows = np.flatnonzero(regions.any(axis=2))
    regions = regions.reshape(-1, regions.shape[2])[rows]
    groups = [(_IMAGE, graph_ids, images @ space.basis.T)] + [
        (_REGION, graph_ids[rows[members] // REGION_COUNT], regions[members])
        for members in _cluster_vectors(regions)
    ]
    for kind, ids, vectors in groups:
        if len(ids):
            centroid, codes = vectors.mean(axis=0), TurboQuantIndex(vectors.shape[1], _BIT_WIDTH)
            codes.add(vectors - centroid)
            values = centroid.astype("<f4").tobytes(), ids.astype("<u4").tobytes(), codes.to_bytes()
            connection.execute(
                "INSERT INTO vector_cells VALUES (NULL, ?, ?, ?, ?, ?)", [segment_id, kind, *values]
            )


def _read_embeddings(connection: Connection, segment_id: int) -> tuple[Ints, list[bytes]]:
    id_range = get_graph_id_range(segment_id)
    query = "SELECT id, embeddings FROM graphs WHERE id >= ? AND id < ? AND embeddings NOT NULL"
    rows = connection.execute(query, [id_range.start, id_range.stop]).fetchall()
    return np.array([row[0] for row in rows], np.int64), [row[1] for row in rows]


def _cluster_vectors(vectors: Floats) -> list[Ints]:
    """Return the rows of each cluster of a spherical k-means."""
    if (cluster_count := len(vectors) // _MEAN_CELL_SIZE) < 2:
        return [np.arange(len(vectors))]
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[:_SAMPLE_SIZE]]
    centroids = sample[:cluster_count].copy()
    for _ in range(_ITERATION_COUNT):
        memberships = (sample @ centroids.T).argmax(axis=1) == np.arange(cluster_count)[:, None]
        centroids += memberships @ sample
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(min=1e-6)
    clusters = (vectors @ centroids.T).argmax(axis=1)
    return [np.flatnonzero(clusters == cluster) for cluster in range(cluster_count)]


class VectorIndex:
    """The cells of an index, in memory."""

    def __init__(self, space: EmbeddingSpace) -> None:
        self.space = space
        self._cells: dict[int, _Cell] = {}  # by row id, which is never reused
        self._groups: dict[tuple[int, int], list[_Cell]] = {}  # by segment id and kind
        self._stale_segments: list[int] = []

    def load_cells(self, connection: Connection) -> None:
        """Read the cells that have changed since the last call."""
        cells, groups = {}, dict[tuple[int, int], list[_Cell]]()
        self._stale_segments = list_stale_segments(connection)
        query = "SELECT id, segment, kind FROM vector_cells"
        for cell_id, segment_id, kind in connection.execute(query):
            if segment_id not in self._stale_segments:
                cells[cell_id] = self._cells.get(cell_id) or _read_cell(connection, cell_id)
                groups.setdefault((segment_id, kind), []).append(cells[cell_id])
        self._cells, self._groups = cells, groups

    def find_candidates(
        self, connection: Connection, query: QueryVectors, counts: Sequence[int]
    ) -> list[int]:
        """Return the graphs of the ``counts[0]`` nearest images and ``counts[1]`` regions."""
        vectors = self.space.basis @ query.image, query.region
        results: list[list[tuple[Floats, Ints]]] = [[(np.zeros(0), np.arange(0))] for _ in counts]
        probes = []
        for (_, kind), cells in self._groups.items():
            offsets = np.array([cell.centroid for cell in cells]) @ vectors[kind]
            rows = np.argsort(-offsets)[:_PROBED_CELL_COUNT]
            probes += [(kind, cells[row], offsets[row]) for row in rows]

        def search_cell(probe: tuple[int, _Cell, float]) -> tuple[int, Floats, Ints]:
            kind, cell, offset = probe
            scores, rows = cell.codes.search(vectors[kind][None], counts[kind])  # releases the GIL
            return kind, scores[0] + offset, cell.graph_ids[rows[0]]

        with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)) as executor:
            for kind, scores, ids in executor.map(search_cell, probes):
                results[kind].append((scores, ids))
        for segment_id in self._stale_segments:
            ids, blobs = _read_embeddings(connection, segment_id)
            for kind, scores in enumerate(self.space.compute_similarities(blobs, query)):
                results[kind].append((scores, ids))
        candidates = set[int]()
        for count, parts in zip(counts, results, strict=True):
            scores, ids = map(np.concatenate, zip(*parts, strict=True))
            best = np.argpartition(-scores, count)[:count] if len(ids) > count else slice(None)
            candidates.update(ids[best].tolist())
        return sorted(candidates)


def _read_cell(connection: Connection, cell_id: int) -> _Cell:
    from turbovec import TurboQuantIndex

    query = "SELECT centroid, graph_ids, codes FROM vector_cells WHERE id = ?"
    [(centroid, graph_ids, blob)] = connection.execute(query, [cell_id])
    try:
        codes = TurboQuantIndex.from_bytes(blob)
    except ValueError as error:
        raise DataError(
            f"cannot read vector cell {cell_id} of the index ({error}); rebuild it with --upgrade"
        ) from error
    return _Cell(np.frombuffer(centroid, "<f4"), np.frombuffer(graph_ids, "<u4"), codes)
