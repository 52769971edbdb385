"""The geometry of the node-link diagram, independent of the renderer. It reads left to right."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import ceil

from relscene.drawing.layered_layout import (
    Pair,
    Route,
    Slot,
    assign_coordinates,
    build_routes,
    order_slots,
    separate_positions,
    split_components,
)
from relscene.drawing.shapes import Point, Rect, Size

NODE_HEIGHT = 36
_ROW_GAPS = 26, 18, 10  # the largest gap at which the diagram fits is used
_COMPONENT_GAP = 28  # between vertically stacked connected components
_ISOLATED_NODE_GAP = 10  # between objects without relations
_STACK_GAP = 48  # between horizontally adjacent stacks of components
_MAX_OVERFLOW = 1.3  # the factor by which a stack may exceed the maximum height
_MIN_COLUMN_GAP = 40  # edges bend in the gaps between columns
_ARROW_LENGTH, _ARROW_WIDTH = 12, 10
_TAIL_WIDTH = 6  # the space that the start of an edge occupies on the side of a node
_CORNER_MARGIN = 6  # between a node's corner and its edges
_U_TURN_GAP = 18  # between the label of a U-turn edge and its return lane

Curve = tuple[Point, Point, Point, Point]  # a cubic Bezier curve


@dataclass(frozen=True)
class Edge:
    """A path from subject to object, with its label rectangle and arrowhead."""

    curves: list[Curve]
    label: Rect
    arrow: tuple[Point, Point, Point]

    def sample_points(self, steps: int = 16) -> list[Point]:
        """Approximate the path with a polyline."""
        points = [self.curves[0][0]]
        for a, b, c, d in self.curves:
            for step in range(1, steps + 1) if a[1] != d[1] else [steps]:
                t, u = step / steps, 1 - step / steps
                x, y = (
                    u**3 * a[i] + 3 * u * t * (u * b[i] + t * c[i]) + t**3 * d[i] for i in (0, 1)
                )
                points.append((x, y))
        return points


@dataclass(frozen=True)
class Diagram:
    nodes: dict[int, Rect]
    edges: dict[Pair, Edge]
    size: Size


@dataclass
class _Component:
    """A connected component whose slots are sized and ordered."""

    routes: dict[Pair, Route]
    columns: list[list[Slot]]
    height: float = 0


def compute_layout(
    node_widths: Sequence[int], labels: Mapping[Pair, Size], max_size: Size
) -> Diagram:
    """Position nodes and labeled edges, within about ``max_size`` if they fit.

    No rectangles overlap, and an edge crosses no node and no other edge's label. Edges may cross.
    """
    components = [
        _build_component({pair: labels[pair] for pair in pairs})
        for pairs in split_components(list(labels))
    ]
    for gap in _ROW_GAPS:
        for component in components:
            component.height = assign_coordinates(component.columns, component.routes.values(), gap)
        if _measure_stack(components) <= max_size[1]:
            break
    nodes: dict[int, Rect] = {}
    edges: dict[Pair, Edge] = {}
    left, width, height = 0.0, 0.0, 0.0
    for stack in _build_stacks(components, max_size[1]):
        routes = {pair: route for component in stack for pair, route in component.routes.items()}
        spans = _compute_column_spans(routes, node_widths, labels, left)
        ports = _assign_ports(routes)
        for pair, route in routes.items():
            edges[pair] = _build_edge(route, spans, ports[pair], labels[pair])
            for node, slot in zip(pair, (route.slots[0], route.slots[-1]), strict=True):
                start, end = spans[slot.column]
                nodes[node] = Rect(start, slot.y - slot.height / 2, end, slot.y + slot.height / 2)
        width, height = spans[-1][1], max(height, _measure_stack(stack))
        left = width + _STACK_GAP

    # Isolated nodes follow in wrapped rows.
    x, y, max_width = 0.0, height + 1.5 * _COMPONENT_GAP * bool(components), max(width, max_size[0])
    for node, node_width in enumerate(node_widths):
        if node not in nodes:
            if x and x + node_width > max_width:
                x, y = 0, y + NODE_HEIGHT + _ISOLATED_NODE_GAP
            nodes[node] = rect = Rect.from_corner(x, y, (node_width, NODE_HEIGHT))
            x, width, height = rect.right + _ISOLATED_NODE_GAP, max(width, rect.right), rect.bottom
    return Diagram(nodes, edges, (ceil(width), ceil(height)))


def _list_slots(routes: Mapping[Pair, Route]) -> list[Slot]:
    return list(dict.fromkeys(slot for route in routes.values() for slot in route.slots))


def _build_component(labels: Mapping[Pair, Size]) -> _Component:
    routes = build_routes({pair: size[1] for pair, size in labels.items()}, NODE_HEIGHT)
    for route in routes.values():
        route.label.height += _U_TURN_GAP * route.is_u_turn
    for (node, _), endpoints in _group_endpoints(routes).items():
        node.height = max(node.height, sum(port.width for port in endpoints) + 2 * _CORNER_MARGIN)
    return _Component(routes, order_slots(_list_slots(routes)))


def _measure_stack(stack: Sequence[_Component]) -> float:
    return sum(component.height + _COMPONENT_GAP for component in stack) - _COMPONENT_GAP


def _build_stacks(components: Sequence[_Component], max_height: float) -> list[list[_Component]]:
    """Distribute the components into stacks of similar height, and offset their slots."""
    count = min(len(components), ceil(_measure_stack(components) / (max_height * _MAX_OVERFLOW)))
    stacks: list[list[_Component]] = [[] for _ in range(count)]
    for component in sorted(components, key=lambda component: -component.height):
        stack = min(stacks, key=_measure_stack)
        top = _measure_stack(stack) + _COMPONENT_GAP
        for slot in _list_slots(component.routes):
            slot.y += top
        stack.append(component)
    return stacks


def _compute_column_spans(
    routes: Mapping[Pair, Route], node_widths: Sequence[int], labels: Mapping[Pair, Size], x: float
) -> list[tuple[float, float]]:
    """Return the x range of each column. The components of a stack share these ranges."""
    widths: dict[int, float] = defaultdict(float)
    gaps: dict[int, float] = defaultdict(float)
    for pair, route in routes.items():
        for slot, width in (
            (route.slots[0], node_widths[pair[0]]),
            (route.slots[-1], node_widths[pair[1]]),
            (route.label, labels[pair][0] + 2 * _U_TURN_GAP * route.is_u_turn),
        ):
            widths[slot.column] = max(widths[slot.column], width)
        for a, b in pairwise(route.slots):
            column = min(a.column, b.column)
            # Steep edges get a wider gap, so that those of a high-degree node stay distinct.
            gaps[column] = max(gaps[column], _MIN_COLUMN_GAP + min(abs(a.y - b.y) // 4, 70))
    spans = []
    for column in range(max(widths) + 1):
        spans.append((x, x + widths[column]))
        x += widths[column] + gaps[column]
    return spans


@dataclass(frozen=True)
class _Endpoint:
    """An edge's tail (``index`` 0) or head (1), and the adjacent slot on its route."""

    pair: Pair
    index: int
    neighbor: Slot

    @property
    def width(self) -> int:
        return _ARROW_WIDTH + 2 if self.index else _TAIL_WIDTH


def _group_endpoints(routes: Mapping[Pair, Route]) -> dict[tuple[Slot, int], list[_Endpoint]]:
    """Group the endpoints by node and side."""
    sides = defaultdict(list)
    for pair, route in routes.items():
        for index, (node, neighbor) in enumerate((route.slots[:2], route.slots[:-3:-1])):
            sides[node, neighbor.column].append(_Endpoint(pair, index, neighbor))
    return sides


def _assign_ports(routes: Mapping[Pair, Route]) -> dict[Pair, list[float]]:
    """Return the y of each edge's tail and head, separated so that arrowheads do not overlap."""
    ports = {pair: [0.0, 0.0] for pair in routes}
    for (node, _), endpoints in _group_endpoints(routes).items():
        endpoints.sort(key=lambda port: (port.neighbor.y, port.index))
        widths = [port.width for port in endpoints]
        # Each endpoint is horizontal if possible, within the range that the others leave free.
        slack = node.height - 2 * _CORNER_MARGIN - sum(widths)
        top = node.y - node.height / 2 + _CORNER_MARGIN
        target_ys = separate_positions([port.neighbor.y for port in endpoints], widths)
        for port, port_y, offset in zip(endpoints, target_ys, accumulate(widths), strict=True):
            min_y = top + offset - port.width / 2
            ports[port.pair][port.index] = round(min(max(port_y, min_y), min_y + slack))
    return ports


def _build_edge(
    route: Route, spans: Sequence[tuple[float, float]], ports: Sequence[float], label: Size
) -> Edge:
    first, *inner_slots, last = route.slots
    step = route.label.column - first.column
    left, right = spans[route.label.column]
    y = route.label.y
    points = [(spans[first.column][step > 0], ports[0])]
    if route.is_u_turn:
        # The label is on the upper lane, and the lane order avoids a self-crossing.
        y -= _U_TURN_GAP / 2
        lanes = [y, y + label[1] / 2 + _U_TURN_GAP / 2][:: 1 if ports[0] < ports[1] else -1]
        bend = right - _U_TURN_GAP
        outbound = _interpolate_curves([*points, (left, lanes[0]), (bend, lanes[0])])
        turn = (bend, lanes[0]), (right, lanes[0]), (right, lanes[1]), (bend, lanes[1])
        curves, points, step = [*outbound, turn], [(bend, lanes[1]), (left, lanes[1])], -1
    else:
        curves = []
        points += [(x, slot.y) for slot in inner_slots for x in spans[slot.column][::step]]
    tip, port_y = spans[last.column][step < 0] - 2 * step, ports[1]
    base = tip - _ARROW_LENGTH * step
    curves += _interpolate_curves([*points, (base - step, port_y), (base + step, port_y)])
    arrow = ((tip, port_y), (base, port_y - _ARROW_WIDTH / 2), (base, port_y + _ARROW_WIDTH / 2))
    return Edge(curves, Rect.from_center((left + right) / 2, y, label), arrow)


def _interpolate_curves(points: Sequence[Point]) -> list[Curve]:
    """Return Bezier curves through ``points``, with a horizontal tangent at each."""
    return [
        (a, ((a[0] + b[0]) / 2, a[1]), ((a[0] + b[0]) / 2, b[1]), b) for a, b in pairwise(points)
    ]
