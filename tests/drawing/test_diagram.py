from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.drawing.diagram import compute_layout
from relscene.drawing.layered_layout import separate_positions, split_components

MAX_SIZE = 440, 900
nodes = st.integers(0, 11)
label_sizes = st.tuples(st.integers(20, 200), st.sampled_from([22, 44, 66]))


def build_diagram(pairs, count=None):
    count = count or 1 + max(map(max, pairs))
    return compute_layout([90] * count, dict.fromkeys(pairs, (60, 22)), MAX_SIZE)


def has_overlap(a, b):
    return a.left < b.right and b.left < a.right and a.top < b.bottom and b.top < a.bottom


def compute_distance(rect, point):
    return np.hypot(*np.subtract(rect.clamp_point(point), point))


@given(
    st.lists(st.integers(40, 250), min_size=12, max_size=12),
    st.dictionaries(st.tuples(nodes, nodes), label_sizes, max_size=30),
)
def test_layout_has_no_collisions(widths, labels):
    diagram = compute_layout(widths, labels, MAX_SIZE)
    assert sorted(diagram.nodes) == list(range(12))
    assert diagram.edges.keys() == labels.keys()
    rects = [*diagram.nodes.values(), *(edge.label for edge in diagram.edges.values())]
    assert not any(has_overlap(a, b) for a, b in combinations(rects, 2))
    assert np.min(rects) >= -1
    assert (np.array(rects)[:, 2:] <= np.add(diagram.size, 1)).all()
    for (subject, target), edge in diagram.edges.items():
        points = edge.sample_points()
        assert compute_distance(diagram.nodes[subject], points[0]) == 0
        assert compute_distance(diagram.nodes[target], edge.arrow[0]) <= 2
        line = np.vstack([np.linspace(a, b, 6) for a, b in pairwise(points)])[:, None]
        others = np.array([rect.expand_by(-0.5) for rect in rects if rect != edge.label])
        assert not ((line > others[:, :2]) & (line < others[:, 2:])).all(axis=2).any()


def test_chain_is_horizontal():
    diagram = build_diagram([(2, 0), (0, 1)])
    first, second = diagram.edges[2, 0].label, diagram.edges[0, 1].label
    row = diagram.nodes[2], first, diagram.nodes[0], second, diagram.nodes[1]
    assert all(a.right < b.left and a.center[1] == b.center[1] for a, b in pairwise(row))


def test_edge_across_a_column_is_horizontal():
    edge = build_diagram([(0, 1), (1, 2), (0, 2), (3, 1)]).edges[0, 2]
    assert {curve[3][1] for curve in edge.curves[:-2]} == {edge.label.center[1]}


def test_star_arrowheads_do_not_overlap():
    diagram = build_diagram([(leaf, 0) for leaf in range(1, 15)])
    edges = sorted(diagram.edges.values(), key=lambda edge: edge.label.top)
    assert all(a.arrow[2][1] < b.arrow[1][1] for a, b in pairwise(edges))
    assert diagram.size[1] <= MAX_SIZE[1]


@pytest.mark.parametrize(
    ("pairs", "count"),
    [
        ([(2 * i, 2 * i + 1) for i in range(30)], 60),
        ([(i, i + 1) for i in range(30)], 31),
        ([], 40),
    ],
)
def test_large_graphs_have_bounded_size(pairs, count):
    assert max(build_diagram(pairs, count).size) < 1500


def test_components_keep_input_order():
    assert split_components([(0, 1), (5, 5), (2, 3), (3, 1)]) == [
        [(0, 1), (2, 3), (3, 1)],
        [(5, 5)],
    ]


def test_separation_moves_only_overlapping_items():
    assert separate_positions([0, 0, 100], [10, 10, 10]) == [-5, 5, 100]
