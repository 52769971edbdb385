"""Mean IoU and KL on the grid, on cases with known values."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene import Match, SceneGraph
from relscene.evaluation.referring import ReferReport, build_maps, build_queries, score_queries
from relscene.structures import boxes as box_ops

# In cells: two people of 2 x 2 ride one horse of 4 x 4.
CELLS = np.array([[0, 0, 1.5, 1.5], [10, 0, 11.5, 1.5], [4, 4, 7.5, 7.5]])
GRAPH = SceneGraph(["person", "person", "horse"], CELLS / 14, [[0, 2], [1, 2]], ["ride"] * 2)


def score_matches(*matches):
    maps = build_maps([matches], np.full(4, 14))
    return ReferReport.from_scores([score_queries(GRAPH, lambda _: maps)])


def test_query_mask_covers_all_instances():
    triplets, masks = build_queries(GRAPH)
    assert triplets == [("person", "ride", "horse")] and masks.sum((2, 3)).tolist() == [[8, 16]]


def test_boxes_of_best_match_are_scored():
    report = score_matches(Match("person", "ride", "horse", *map(tuple, CELLS[1:]), 0.5))
    expected = {"subject-IoU": 50, "object-IoU": 100, "object-KL": 0, "several-subjects-IoU": 50}
    expected["subject-KL"] = (math.log(1 / 2) + math.log(1 / 8 / 1e-7)) / 2
    assert report.metrics == pytest.approx(expected, abs=1e-3)
    assert report.queries == {"all": 1, "several-subjects": 1, "several-objects": 0}
    assert "50.0    100.0" in str(report)


def test_attention_threshold_and_missing_match():
    maps = build_queries(GRAPH).masks[0] * np.array([0.5, 0.51])[:, None, None]
    metrics = score_matches(Match("a", "b", "c", (0,) * 4, (0,) * 4, 0.5, *maps)).metrics
    assert [metrics[name] for name in ("subject-IoU", "object-IoU", "subject-KL")] == pytest.approx(
        [0, 100, 0], abs=1e-3
    )
    assert score_matches().metrics["object-IoU"] == 0


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_grid_mask_includes_both_end_cells(coordinates):
    box = np.sort(np.reshape(coordinates, (2, 2)), axis=0).ravel()
    left, top, right, bottom = (min(int(value * 14), 13) for value in box)
    expected = np.zeros((14, 14), bool)
    expected[top : bottom + 1, left : right + 1] = True
    assert (box_ops.grid_masks(box[None], 14)[0] == expected).all()
