"""Joins the per-triplet match tables of a pattern into its top-k graphs.

A match's score is the minimum of its triplet scores. Matches are compared by rank: an integer
that orders by score, and then by ascending graph id. A higher rank is better.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relscene.structures.boxes import Floats, Ints
from relscene.text.query_parser import Edge

_MAX_GRAPH_ID = (1 << 32) - 1
_BATCH_SIZE = 1 << 15  # partial matches per join step


def encode_ranks(scores: Floats, graph_ids: Ints) -> Ints:
    """Return the ranks. The bit pattern of a non-negative float sorts like its value."""
    bits = scores.astype(np.float32, copy=False).view(np.int32).astype(np.int64)
    return bits << 32 | (_MAX_GRAPH_ID - graph_ids)


def decode_graph_ids(ranks: Ints) -> Ints:
    return ~ranks & _MAX_GRAPH_ID


def decode_scores(ranks: Ints) -> Floats:
    return (ranks >> 32).astype(np.int32).view(np.float32)


class MatchTable(NamedTuple):
    """M matches of a triplet, a pattern or a part of a pattern."""

    ranks: Ints  # (M,)
    nodes: Ints  # (M, node count): object indices, or -1 for an unbound node

    def take_rows(self, rows: Ints) -> MatchTable:
        return MatchTable(self.ranks.take(rows), self.nodes.take(rows, axis=0))


def concatenate_tables(tables: Sequence[MatchTable]) -> MatchTable:
    return MatchTable(*map(np.concatenate, zip(*tables, strict=True)))


class TopMatches:
    """The best match of each of the ``top`` best graphs so far, best first."""

    def __init__(self, top: int, node_count: int) -> None:
        self._top = top
        self.table = MatchTable(np.zeros(0, np.int64), np.zeros((0, node_count), np.int32))

    @property
    def threshold(self) -> int:
        """The rank that a match must exceed to enter ``table``."""
        return int(self.table.ranks[-1]) if len(self.table.ranks) == self._top else 0

    def join_tables(self, edges: Sequence[Edge], tables: Sequence[MatchTable]) -> None:
        """Insert every match that combines one row from the table of each edge."""
        remaining = sorted(zip(edges, tables, strict=True), key=lambda pair: len(pair[1].ranks))
        first_edge, table = remaining.pop(0)
        bound_nodes, steps = {first_edge.subject, first_edge.object}, []
        while remaining:
            overlaps = [len(bound_nodes & {edge.subject, edge.object}) for edge, _ in remaining]
            edge, edge_table = remaining.pop(overlaps.index(max(overlaps)))
            steps.append(_JoinStep(edge, edge_table, bound_nodes))
            bound_nodes |= {edge.subject, edge.object}
        if first_edge.subject != first_edge.object:
            table = table.take_rows(np.flatnonzero(table.nodes[:, 0] != table.nodes[:, 1]))
        nodes = np.full((len(table.ranks), len(bound_nodes)), -1, np.int32)
        for column, node in _list_endpoints(first_edge):
            nodes[:, node] = table.nodes[:, column]
        self._apply_steps(MatchTable(table.ranks, nodes), steps)

    def _apply_steps(self, partial: MatchTable, steps: Sequence[_JoinStep]) -> None:
        """Join depth first in batches, which bounds memory and lets early matches prune."""
        if not steps:
            self._insert_matches(partial)
            return
        starts, counts = steps[0].find_row_ranges(partial)
        rows = np.flatnonzero(counts)
        rows = rows[np.argsort(-partial.ranks[rows])]
        boundaries = np.flatnonzero(np.diff(counts[rows].cumsum() // _BATCH_SIZE)) + 1
        for batch in np.split(rows, boundaries):
            if len(batch := batch[self._select_improving_rows(partial.ranks[batch])]):
                extended = steps[0].extend_matches(
                    partial.take_rows(batch), starts[batch], counts[batch]
                )
                self._apply_steps(extended, steps[1:])

    def _select_improving_rows(self, ranks: Ints) -> Ints:
        """Return the indices of ``ranks`` that exceed the threshold and their graph's best rank."""
        rows = np.flatnonzero(ranks > self.threshold)
        if not len(top_ranks := self.table.ranks):
            return rows
        top_ranks = top_ranks[np.argsort(decode_graph_ids(top_ranks))]
        graph_ids = decode_graph_ids(ranks[rows])
        indices = np.searchsorted(decode_graph_ids(top_ranks), graph_ids)
        best_ranks = top_ranks.take(indices, mode="clip")
        is_new_graph = decode_graph_ids(best_ranks) != graph_ids
        return rows.compress(is_new_graph | (ranks[rows] > best_ranks))

    def _insert_matches(self, matches: MatchTable) -> None:
        improving = matches.take_rows(self._select_improving_rows(matches.ranks))
        merged = concatenate_tables([self.table, improving])
        order = np.argsort(-merged.ranks, kind="stable")
        _, first_indices = np.unique(decode_graph_ids(merged.ranks[order]), return_index=True)
        self.table = merged.take_rows(order[np.sort(first_indices)[: self._top]])


class _JoinStep:
    """The table of one edge, sorted by graph id and by the nodes that are already bound."""

    def __init__(self, edge: Edge, table: MatchTable, bound_nodes: set[int]) -> None:
        endpoints = _list_endpoints(edge)
        self._bound = [(column, node) for column, node in endpoints if node in bound_nodes]
        self._unbound = [(column, node) for column, node in endpoints if node not in bound_nodes]
        keys = _compute_join_keys(table, [column for column, _ in self._bound])
        order = np.argsort(keys, kind="stable")
        self._keys, self._table = keys.take(order), table.take_rows(order)

    def find_row_ranges(self, partial: MatchTable) -> tuple[Ints, Ints]:
        """Return the start and count of the rows that extend each partial match."""
        keys = _compute_join_keys(partial, [node for _, node in self._bound])
        order = np.argsort(keys)  # searchsorted is several times faster on sorted keys
        starts, ends = np.empty((2, len(keys)), np.int64)
        starts[order] = np.searchsorted(self._keys, keys[order])
        ends[order] = np.searchsorted(self._keys, keys[order], "right")
        return starts, ends - starts

    def extend_matches(self, partial: MatchTable, starts: Ints, counts: Ints) -> MatchTable:
        """Extend each partial match by each of its rows, unless two nodes would share an object."""
        parents = np.repeat(np.arange(len(counts)), counts)
        rows = np.arange(len(parents)) + (starts - counts.cumsum() + counts).take(parents)
        extended, extensions = partial.take_rows(parents), self._table.take_rows(rows)
        is_distinct = np.ones(len(rows), bool)
        for column, node in self._unbound:
            for bound_objects in extended.nodes.T:
                is_distinct &= bound_objects != extensions.nodes[:, column]
            extended.nodes[:, node] = extensions.nodes[:, column]
        np.minimum(extended.ranks, extensions.ranks, out=extended.ranks)
        return extended.take_rows(np.flatnonzero(is_distinct))


def _list_endpoints(edge: Edge) -> list[tuple[int, int]]:
    """Return (table column, pattern node) pairs. An edge from a node to itself binds one."""
    return list(enumerate(dict.fromkeys((edge.subject, edge.object))))


def _compute_join_keys(table: MatchTable, columns: list[int]) -> Ints:
    keys = decode_graph_ids(table.ranks)
    for column in columns:
        keys = keys << 16 | table.nodes[:, column]
    return keys
