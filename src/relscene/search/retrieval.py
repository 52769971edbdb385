"""Exact top-k retrieval among the graphs without embeddings, reading as few postings as possible.

Each triplet of a match ranks at least as high as the match. So the most selective posting list is
read down to a cutoff rank, and the others only above that cutoff and in its graphs. The cutoff is
lowered until enough matches exceed it.
"""

from collections.abc import Iterable
from itertools import batched
from sqlite3 import Connection

import numpy as np

from relscene.search.conditions import NodeScores, score_conditions
from relscene.search.graph_storage import FactTable, Records, read_facts
from relscene.search.pattern_join import (
    MatchTable,
    TopMatches,
    concatenate_tables,
    decode_graph_ids,
    decode_scores,
    encode_ranks,
)
from relscene.search.postings import (
    ChunkDirectory,
    get_graph_id_range,
    list_stale_segments,
    read_chunks,
)
from relscene.search.query_plan import QueryPlan, TripletWeights
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.text.query_parser import Edge

_INITIAL_DEPTH, _DEPTH_FACTOR = 256, 4
_CHUNK_COST, _GRAPH_COST = 250, 700  # of one read, in units of one posting
_SCAN_BATCH_SIZE = 4096  # graphs

# Best first: graph id, score, and each node's object index if the graph matches every term.
type Ranking = list[tuple[int, float, Ints | None]]


def rank_graphs(
    connection: Connection,
    directory: ChunkDirectory,
    plan: QueryPlan,
    top: int,
    *,
    has_properties: bool,
) -> Ranking:
    """Return the ``top`` graphs without embeddings. Version 1 has no postings of properties."""
    top_matches = TopMatches(top, len(plan.nodes))
    if not all(part.any() for term in plan.terms for part in term.weights):
        return []
    has_postings = has_properties or all(t.kind == "relation" for t in plan.terms)
    segment_ids = list_stale_segments(connection)
    if not has_postings:
        segment_ids = [
            segment_id for (segment_id,) in connection.execute("SELECT id FROM segments")
        ]
    for segment_id in segment_ids:
        _scan_graphs(connection, get_graph_id_range(segment_id), plan, top_matches)
    # The first segment is cheap to search, and gives a threshold that prunes the others.
    for partition in directory.split_first_segment() if has_postings else ():
        lists = [_PostingList(connection, partition, term.weights) for term in plan.terms]
        _search_lists(connection, lists, plan, top_matches, max(_INITIAL_DEPTH, 2 * top))
    ranks, assignments = top_matches.table
    scores = decode_scores(ranks).astype(float).round(6).tolist()
    return list(zip(decode_graph_ids(ranks).tolist(), scores, assignments, strict=True))


def join_graphs(
    facts: FactTable, plan: QueryPlan, node_scores: NodeScores, top_matches: TopMatches
) -> None:
    """Insert the matches in ``facts`` that have every term and meet every condition."""
    edges = [term.edge for term in plan.terms]
    tables = [_match_facts(facts, term.weights, top_matches.threshold) for term in plan.terms]
    for node_index, (_, scores) in node_scores.items():
        rows = np.flatnonzero(scores)
        ranks = encode_ranks(scores[rows], facts.ids[facts.object_graphs[rows]])
        edges.append(Edge(node_index, None, node_index))
        tables.append(MatchTable(ranks, facts.get_object_indices(rows)[:, None]))
    top_matches.join_tables(edges, tables)


def _scan_graphs(
    connection: Connection, graph_ids: Iterable[int], plan: QueryPlan, top_matches: TopMatches
) -> None:
    for batch in batched(graph_ids, _SCAN_BATCH_SIZE, strict=False):
        if len((facts := read_facts(connection, batch)).ids):
            join_graphs(facts, plan, score_conditions(connection, facts, plan), top_matches)


def _match_facts(facts: FactTable, weights: TripletWeights, cutoff: int) -> MatchTable:
    rows, scores = weights.score_facts(facts)
    return _build_table(facts.records.take(rows), facts.graph_ids.take(rows), scores, cutoff)


def _search_lists(
    connection: Connection,
    lists: list[_PostingList],
    plan: QueryPlan,
    top_matches: TopMatches,
    depth: int,
) -> None:
    while True:
        threshold = top_matches.threshold
        driver = min(lists, key=lambda postings: postings.estimate_cutoff(depth))
        cutoff = max(driver.find_cutoff(depth), threshold)
        if threshold and _estimate_round_cost(
            lists, threshold
        ) <= _DEPTH_FACTOR * _estimate_round_cost(lists, cutoff):
            cutoff = threshold  # one final round is cheaper than the intermediate ones
            driver = min(lists, key=lambda postings: postings.estimate_length(cutoff))
        if tables := _read_tables(connection, lists, driver, cutoff):
            if any(node.has_conditions for node in plan.nodes):
                graph_ids = np.flatnonzero(np.bincount(decode_graph_ids(tables[0].ranks))).tolist()
                _scan_graphs(connection, graph_ids, plan, top_matches)
            else:
                top_matches.join_tables([term.edge for term in plan.terms], tables)
        if top_matches.threshold >= cutoff:
            return
        depth *= _DEPTH_FACTOR


def _estimate_round_cost(lists: list[_PostingList], cutoff: int) -> int:
    lengths = [postings.estimate_length(cutoff) for postings in lists]
    return min(sum(lengths), _GRAPH_COST * min(lengths))


def _read_tables(
    connection: Connection, lists: list[_PostingList], driver: _PostingList, cutoff: int
) -> list[MatchTable]:
    """Return each list's matches above ``cutoff`` in the candidate graphs; [] if none."""
    tables = {driver: driver.read_matches(cutoff)}
    unread = [postings for postings in lists if postings is not driver]
    unread.sort(key=lambda postings: postings.estimate_cost(cutoff))
    latest_table = tables[driver]
    while len(latest_table.ranks) and unread:
        graph_mask = _build_graph_mask(latest_table)
        if unread[0].estimate_cost(cutoff) > _GRAPH_COST * np.count_nonzero(graph_mask):
            facts = read_facts(connection, np.flatnonzero(graph_mask).tolist())
            tables |= {p: _match_facts(facts, p.weights, cutoff) for p in unread}
            break
        postings = unread.pop(0)
        latest_table = tables[postings] = postings.read_matches(cutoff, graph_mask)
    smallest_table = min(tables.values(), key=lambda table: len(table.ranks))
    if not len(smallest_table.ranks):
        return []
    graph_mask = _build_graph_mask(smallest_table)
    return [_filter_by_graph(tables[postings], graph_mask) for postings in lists]


def _filter_by_graph(table: MatchTable, graph_mask: Mask) -> MatchTable:
    is_kept = graph_mask.take(decode_graph_ids(table.ranks), mode="clip")
    return table.take_rows(np.flatnonzero(is_kept))


def _build_graph_mask(table: MatchTable) -> Mask:
    """Return a mask over graph ids, with a false last element for clipped lookups."""
    graph_ids = decode_graph_ids(table.ranks)
    mask = np.zeros(graph_ids.max() + 2, bool)
    mask[graph_ids] = True
    return mask


class _PostingList:
    """The chunks that match one triplet, best first. The leading chunks are cached once read."""

    def __init__(
        self, connection: Connection, directory: ChunkDirectory, weights: TripletWeights
    ) -> None:
        self._connection, self.weights = connection, weights
        entries = directory.entries
        rows, chunk_weights = weights.weigh_triplets(
            entries["subject"], entries["predicate"], entries["object"]
        )
        min_graph_ids = entries["min_graph_id"][rows].astype(np.int64)
        max_ranks = encode_ranks(entries["max_score"][rows] * chunk_weights, min_graph_ids)
        order = np.argsort(-max_ranks)
        self._chunk_ids, self._chunk_weights = (
            directory.chunk_ids[rows[order]],
            chunk_weights[order],
        )
        self._sizes = entries["size"][rows[order]].astype(np.int64)
        # Both have a sentinel for the end of the list.
        self._max_ranks = np.append(max_ranks[order], 0)
        self._offsets = np.append(0, self._sizes.cumsum())
        self._cached_count, self._cache = 0, self._read_chunks(0, 0, 0, None)

    def estimate_cutoff(self, depth: int) -> tuple[int, int]:
        """Estimate ``find_cutoff`` without reading. The list's length follows as a tiebreaker."""
        index = min(int(np.searchsorted(self._offsets, depth)), len(self._chunk_ids))
        return int(self._max_ranks[index]), int(self._offsets[-1])

    def find_cutoff(self, depth: int) -> int:
        """Return a rank that about ``depth`` postings exceed, or 0 if the list is no longer."""
        while self._cached_count < len(self._chunk_ids):
            if np.count_nonzero(self._cache.ranks > self._max_ranks[self._cached_count]) > depth:
                break
            end_offset = self._offsets[self._cached_count] * 3 // 2 + depth
            end = min(int(np.searchsorted(self._offsets, end_offset)), len(self._chunk_ids))
            matches = self._read_chunks(self._cached_count, end, 0, None)
            self._cached_count, self._cache = end, concatenate_tables([self._cache, matches])
        ranks = self._cache.ranks
        return int(np.partition(ranks, -depth - 1)[-depth - 1]) if len(ranks) > depth else 0

    def estimate_length(self, cutoff: int) -> int:
        """Return an upper bound on the number of postings above ``cutoff``."""
        uncached_count = self._offsets[self._find_end(cutoff)] - self._offsets[self._cached_count]
        return int(uncached_count + np.count_nonzero(self._cache.ranks > cutoff))

    def estimate_cost(self, cutoff: int) -> int:
        """Return the cost of ``read_matches``, in postings."""
        start, end = self._cached_count, self._find_end(cutoff)
        return int(self._offsets[end] - self._offsets[start]) + _CHUNK_COST * (end - start)

    def read_matches(self, cutoff: int, graph_mask: Mask | None = None) -> MatchTable:
        """Return the postings above ``cutoff``, optionally only those in ``graph_mask``."""
        cached = self._cache.take_rows(np.flatnonzero(self._cache.ranks > cutoff))
        if graph_mask is not None:
            cached = _filter_by_graph(cached, graph_mask)
        uncached = self._read_chunks(self._cached_count, self._find_end(cutoff), cutoff, graph_mask)
        return concatenate_tables([cached, uncached])

    def _find_end(self, cutoff: int) -> int:
        return max(self._cached_count, int(np.count_nonzero(self._max_ranks > cutoff)))

    def _read_chunks(
        self, start: int, end: int, cutoff: int, graph_mask: Mask | None
    ) -> MatchTable:
        indices = start + np.argsort(self._chunk_ids[start:end])
        # Batches of 2**16 postings fit in the CPU cache.
        boundaries = np.flatnonzero(np.diff(self._sizes[indices].cumsum() >> 16)) + 1
        tables = []
        for batch in np.split(indices, boundaries):
            postings = read_chunks(self._connection, self._chunk_ids[batch])
            weights = np.repeat(self._chunk_weights[batch], self._sizes[batch])
            if graph_mask is not None:
                rows = np.flatnonzero(graph_mask.take(postings["graph"], mode="clip"))
                postings, weights = postings.take(rows), weights.take(rows)
            graph_ids = postings["graph"].astype(np.int64)
            tables.append(_build_table(postings, graph_ids, postings["score"] * weights, cutoff))
        return concatenate_tables(tables)


def _build_table(records: Records, graph_ids: Ints, scores: Floats, cutoff: int) -> MatchTable:
    ranks = encode_ranks(scores, graph_ids)
    rows = np.flatnonzero(ranks > cutoff)
    records = records.take(rows)
    nodes = np.stack([records["subject"], records["object"]], axis=1, dtype=np.int32)
    return MatchTable(ranks.take(rows), nodes)
