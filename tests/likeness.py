"""Comparing two graphs of one photo."""

import numpy as np

from relscene.structures import boxes as box_ops


def statements(graph):
    return [(graph.labels[s], p, graph.labels[o]) for s, p, o, _ in graph.relations]


def assert_alike(graph, other, *, iou=0.98, score=0.01, best=10):
    """The best relations of ``graph`` are in ``other``, on the same boxes and with like scores."""
    assert (graph.width, graph.height) == (other.width, other.height)
    assert graph.relations
    overlap = box_ops.iou_matrix(graph.boxes, other.boxes)
    for row, statement in enumerate(statements(graph)[:best]):
        same = np.array([found == statement for found in statements(other)])
        same &= overlap[graph.pairs[row], other.pairs].min(axis=1) >= iou
        same &= abs(other.relation_scores - graph.relation_scores[row]) <= score
        assert same.any(), f"{statement} is not in\n{other}"
