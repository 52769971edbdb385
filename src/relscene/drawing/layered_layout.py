"""The layered layout of one connected graph (Sugiyama, Tagawa and Toda, 1981).

Nodes occupy even columns and edge labels odd columns. An edge has a slot in every column that it
crosses, and slots never overlap, so no edge crosses a node or another edge's label. Unlike in the
paper, the column count is bounded: an edge may point left, or make a U-turn to its own column.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, pairwise
from random import Random
from statistics import fmean, median

Pair = tuple[int, int]

_MAX_RANKS = 4
# The costs of a rank assignment. An edge to the next rank costs 0.
_BACKWARD_COST, _SKIP_COST, _U_TURN_COST, _RANK_COST = 3.0, 0.6, 3.5, 1.2
_RESTART_COUNT, _SWEEP_COUNT = 8, 4
_MIN_GAP = 6  # between slots, after straightening an edge
_MAX_SHIFT = 20  # the largest vertical shift allowed for straightening an edge


@dataclass(eq=False)
class Slot:
    """The space of a node, a label or a crossing edge in one column. ``y`` is its center."""

    column: int
    height: float
    y: float = 0
    before: list[Slot] = field(default_factory=list, repr=False)
    after: list[Slot] = field(default_factory=list, repr=False)

    @property
    def is_leaf(self) -> bool:
        return len(self.before) + len(self.after) == 1


@dataclass(frozen=True)
class Route:
    """The slots of an edge from subject to object, and the slot of its label."""

    slots: list[Slot]
    label: Slot

    @property
    def is_u_turn(self) -> bool:
        return self.slots[0].column == self.slots[-1].column


def split_components(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Return the edges of each connected component, in input order."""
    component_ids = {node: node for pair in pairs for node in pair}
    for a, b in pairs:
        component_ids = {
            node: component_ids[a] if component_id == component_ids[b] else component_id
            for node, component_id in component_ids.items()
        }
    grouped: dict[int, list[Pair]] = {}
    for pair in pairs:
        grouped.setdefault(component_ids[pair[0]], []).append(pair)
    return list(grouped.values())


def build_routes(label_heights: Mapping[Pair, float], node_height: float) -> dict[Pair, Route]:
    """Assign a column to every node, and slots to every edge."""
    ranks = _assign_ranks(list(label_heights))
    nodes = {node: Slot(2 * rank, node_height) for node, rank in ranks.items()}
    routes = {}
    for pair, height in label_heights.items():
        start, end = nodes[pair[0]], nodes[pair[1]]
        step = 1 if end.column >= start.column else -1
        label = Slot(start.column + step, height)
        dummy_slots = [Slot(column, 0) for column in range(label.column + step, end.column, step)]
        routes[pair] = Route([start, label, *dummy_slots, end], label)
        for link in pairwise(routes[pair].slots):
            left, right = sorted(link, key=lambda slot: slot.column)
            left.after.append(right)
            right.before.append(left)
    return routes


def order_slots(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Return the slots of each column from top to bottom, minimizing edge crossings."""
    count = 1 + max(slot.column for slot in slots)
    columns = [[slot for slot in slots if slot.column == i] for i in range(count)]
    row = {slot: i for column in columns for i, slot in enumerate(column)}
    min_crossings, best = _count_crossings(columns, row), [list(column) for column in columns]
    rng = Random(0)
    for sweep in range(_RESTART_COUNT * _SWEEP_COUNT):
        if not min_crossings:
            break
        if sweep and sweep % _SWEEP_COUNT == 0:  # restart to escape a local minimum
            for column in columns:
                column.sort(key=lambda _: rng.random())
                row.update({slot: i for i, slot in enumerate(column)})
        _sweep_columns(columns, row, forward=sweep % 2 == 0)
        if (crossings := _count_crossings(columns, row)) < min_crossings:
            min_crossings, best = crossings, [list(column) for column in columns]
    return best


def assign_coordinates(columns: Sequence[list[Slot]], routes: Iterable[Route], gap: float) -> float:
    """Set each slot's ``y`` so that edges are near horizontal, and return the total height."""
    slots = [slot for column in columns for slot in column]
    for column in columns:
        _position_column(column, [0] * len(column), gap)
    # Means compact the slots, and medians then align them exactly.
    for get_target in (_compute_mean_y,) * _SWEEP_COUNT + (_compute_aligned_y,) * _SWEEP_COUNT:
        for column in (*columns, *columns[::-1]):
            _position_column(column, [get_target(slot) for slot in column], gap)
    for route in routes:
        _straighten_route(route, columns)
    top = min(slot.y - slot.height / 2 for slot in slots)
    for slot in slots:
        slot.y = round(slot.y - top)
    return max(slot.y + slot.height / 2 for slot in slots)


def _assign_ranks(pairs: list[Pair]) -> dict[int, int]:
    """Return the lowest-cost of several greedy rank assignments, each refined per node."""
    incident_edges: dict[int, list[Pair]] = {node: [] for pair in pairs for node in pair}
    for a, b in pairs:
        if a != b:
            incident_edges[a].append((a, b))
            incident_edges[b].append((a, b))

    def compute_cost(edges: list[Pair], ranks: dict[int, int]) -> float:
        spans = (ranks[b] - ranks[a] for a, b in edges if a in ranks and b in ranks)
        return sum(
            (abs(s) - 1) * _SKIP_COST + (s < 0) * _BACKWARD_COST if s else _U_TURN_COST
            for s in spans
        )

    def rank_greedily(root: int, root_rank: int, count: int) -> dict[int, int]:
        queue = [root]
        for node in queue:
            queue += dict.fromkeys(
                n for pair in incident_edges[node] for n in pair if n not in queue
            )
        ranks = {root: root_rank}
        for node in queue[1:] + queue + queue:
            ranks[node] = min(
                range(count), key=lambda r: compute_cost(incident_edges[node], ranks | {node: r})
            )
        min_rank = min(ranks.values())
        return {node: rank - min_rank for node, rank in ranks.items()}

    hubs = sorted(incident_edges, key=lambda node: -len(incident_edges[node]))[:2]
    counts = range(2, min(_MAX_RANKS, max(2, len(incident_edges))) + 1)
    candidates = (
        rank_greedily(hub, root_rank, n) for n in counts for hub in hubs for root_rank in range(n)
    )
    return min(
        candidates, key=lambda ranks: compute_cost(pairs, ranks) + _RANK_COST * max(ranks.values())
    )


def _count_crossings(columns: list[list[Slot]], row: dict[Slot, int]) -> int:
    total = 0
    for column in columns:
        links = [(row[slot], row[other]) for slot in column for other in slot.after]
        total += sum((a - c) * (b - d) < 0 for (a, b), (c, d) in combinations(links, 2))
    return total


def _sweep_columns(columns: list[list[Slot]], row: dict[Slot, int], *, forward: bool) -> None:
    """Sort each column by the barycenter heuristic, then apply beneficial adjacent swaps."""
    for column in columns if forward else columns[::-1]:
        neighbors = {slot: slot.before if forward else slot.after for slot in column}
        # A slot with no neighbor on that side keeps its row.
        movable = [slot for slot in column if neighbors[slot]]
        movable.sort(key=lambda slot: fmean([row[other] for other in neighbors[slot]]))
        column[:] = [movable.pop(0) if neighbors[slot] else slot for slot in column]
        row.update({slot: i for i, slot in enumerate(column)})

    def count_pair_crossings(upper: Slot, lower: Slot) -> int:
        sides = (upper.before, lower.before), (upper.after, lower.after)
        return sum(
            row[a] > row[b]
            for upper_neighbors, lower_neighbors in sides
            for a in upper_neighbors
            for b in lower_neighbors
        )

    for column in columns:
        for i in range(len(column) - 1):
            upper, lower = column[i : i + 2]
            if count_pair_crossings(lower, upper) < count_pair_crossings(upper, lower):
                column[i : i + 2] = lower, upper
                row[lower], row[upper] = i, i + 1


def _compute_mean_y(slot: Slot) -> float:
    return fmean([other.y for other in slot.before + slot.after])


def _compute_aligned_y(slot: Slot) -> float:
    """Return the y of the lowest-degree neighbors, so that edges diverge at high-degree nodes."""
    neighbors = slot.before + slot.after
    if slot.column % 2:
        degrees = [len(s.after) for s in slot.before] + [len(s.before) for s in slot.after]
        neighbors = [
            s for s, degree in zip(neighbors, degrees, strict=True) if degree == min(degrees)
        ]
        neighbors = [s for s in neighbors if not s.is_leaf] or neighbors  # leaves move later
    if len(slot.before) == len(slot.after) == 1:  # prefer one bend to two smaller bends
        return min((other.y for other in neighbors), key=lambda y: abs(y - slot.y))
    return median(other.y for other in neighbors)


def _straighten_route(route: Route, columns: Sequence[list[Slot]]) -> None:
    """Remove small bends from an edge, where adjacent slots leave space."""
    start, *inner_slots, end = route.slots
    runs: list[tuple[list[Slot], float, float]] = []  # slots, and their common y range
    for slot in inner_slots:
        run, (low, high) = [slot], _compute_y_range(slot, columns[slot.column])
        if runs and max(low, runs[-1][1]) <= min(high, runs[-1][2]):
            earlier, above, below = runs.pop()
            run, low, high = earlier + run, max(low, above), min(high, below)
        runs.append((run, low, high))
    leaves = [node.y for node in (start, end) if node.is_leaf]
    for run, low, high in runs:
        aligned_y = next((y for y in leaves if low <= y <= high), min(max(run[0].y, low), high))
        for slot in run:
            slot.y = aligned_y


def _compute_y_range(slot: Slot, column: list[Slot]) -> tuple[float, float]:
    """Return the minimum and maximum ``y`` of ``slot``."""
    row, margin = column.index(slot), slot.height / 2 + _MIN_GAP
    above = [other.y + other.height / 2 + margin for other in column[:row]]
    below = [other.y - other.height / 2 - margin for other in column[row + 1 :]]
    return max([slot.y - _MAX_SHIFT, *above]), min([slot.y + _MAX_SHIFT, *below])


def _position_column(column: list[Slot], targets: Sequence[float], gap: float) -> None:
    for slot, y in zip(
        column, separate_positions(targets, [s.height + gap for s in column]), strict=True
    ):
        slot.y = y


def separate_positions(targets: Sequence[float], heights: Sequence[float]) -> list[float]:
    """Return non-overlapping centers closest to ``targets``, by pooling adjacent violators."""
    steps = ((upper + lower) / 2 for upper, lower in pairwise(heights))
    offsets = list(accumulate(steps, initial=0.0))
    pools: list[tuple[float, int]] = []
    for target, offset in zip(targets, offsets, strict=True):
        total, count = target - offset, 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            pooled = pools.pop()
            total, count = total + pooled[0], count + pooled[1]
        pools.append((total, count))
    shifts = (total / count for total, count in pools for _ in range(count))
    return [shift + offset for shift, offset in zip(shifts, offsets, strict=True)]
