"""Sampling weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene import SceneGraph
from relscene.models.trainable import Example
from relscene.training.sampler import compute_repeat_factors, draw_indices


def test_graphs_with_rare_predicates_are_repeated():
    graphs = [
        SceneGraph(["a", "b"], [[0, 0, 1, 1]] * 2, [[0, 1]], [name])
        for name in ["on"] * 99 + ["kick"]
    ]
    factors = compute_repeat_factors([Example(graph, 0) for graph in graphs], threshold=0.09)
    assert factors == pytest.approx([1] * 99 + [3])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=20), st.integers(0, 99))
def test_each_index_is_drawn_its_weight_rounded_up_or_down(quarters, seed):
    weights = np.array([*quarters, 4 - sum(quarters) % 4]) / 4
    counts = np.bincount(draw_indices(weights, np.random.default_rng(seed)), minlength=len(weights))
    assert (abs(counts - weights) < 1).all()
