import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.structures import boxes as box_ops

A, B = np.array([0.0, 0, 4, 2]), np.array([2.0, 1, 6, 5])
box = st.tuples(*[st.integers(0, 8)] * 4).map(
    lambda v: np.array([v[0], v[1], v[0] + v[2], v[1] + v[3]], dtype=float)
)
box_lists = st.lists(box, max_size=8).map(lambda rows: np.reshape(rows, (-1, 4)))


def list_pixels(box, inclusive=False):
    x1, y1, x2, y2 = map(int, box)
    return {(x, y) for x in range(x1, x2 + inclusive) for y in range(y1, y2 + inclusive)}


def test_known_values():
    assert (box_ops.area(A), box_ops.area(A, inclusive=True)) == (8, 15)
    assert box_ops.iou(A, B) == pytest.approx(2 / 22)
    assert box_ops.iou(A, B, inclusive=True) == pytest.approx(6 / 34)
    assert box_ops.containment_matrix(np.array([A, B]), B[None]).tolist() == [[0.25], [1]]
    assert box_ops.union(A, B).tolist() == [0, 0, 6, 5]
    assert box_ops.flip_horizontally(B, 10).tolist() == [4, 1, 8, 5]


def test_zero_area_boxes_have_no_overlap():
    point = np.array([[3.0, 3, 3, 3]])
    assert box_ops.iou_matrix(point, point) == box_ops.containment_matrix(point, B[None]) == 0
    assert box_ops.area(np.array([5.0, 5, 1, 1])) == 0


@given(box_lists, box_lists, st.booleans())
def test_iou_equals_pixel_count(rows, columns, inclusive):
    matrix = box_ops.iou_matrix(rows, columns, inclusive=inclusive)
    assert matrix.shape == (len(rows), len(columns))
    for (row, column), value in np.ndenumerate(matrix):
        a, b = list_pixels(rows[row], inclusive), list_pixels(columns[column], inclusive)
        assert value == pytest.approx(len(a & b) / max(len(a | b), 1))


@given(box, box)
def test_union_encloses_both_boxes(a, b):
    assert list_pixels(a) | list_pixels(b) <= list_pixels(box_ops.union(a, b))


@given(box_lists)
def test_flip_preserves_iou_and_is_an_involution(boxes):
    flipped = box_ops.flip_horizontally(boxes, 20)
    assert np.array_equal(box_ops.iou_matrix(flipped, flipped), box_ops.iou_matrix(boxes, boxes))
    assert np.array_equal(box_ops.flip_horizontally(flipped, 20), boxes)


def test_suppressed_item_does_not_suppress():
    chain = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1]], dtype=bool)
    assert box_ops.assign_nms_clusters(chain, np.array([1.0, 2, 3])).tolist() == [0, 2, 2]
    assert box_ops.select_nms_indices(chain, np.array([1.0, 2, 3])).tolist() == [2, 0]
    assert box_ops.select_nms_indices(chain, np.zeros(3)).tolist() == [0, 2]


@given(box_lists, st.integers(0, 99))
def test_nms_result_is_conflict_free_and_maximal(boxes, seed):
    scores = np.random.default_rng(seed).integers(0, 4, len(boxes)).astype(float)
    conflicts = box_ops.iou_matrix(boxes, boxes) > 0.1
    kept = box_ops.select_nms_indices(conflicts, scores)
    assert not np.triu(conflicts[np.ix_(kept, kept)], 1).any()
    for item, cluster in enumerate(box_ops.assign_nms_clusters(conflicts, scores)):
        assert cluster in kept
        assert cluster == item or (conflicts[cluster, item] and scores[cluster] >= scores[item])


def test_duplicates_require_same_label_and_threshold():
    boxes, labels = np.array([A, [0, 0, 2, 2], A]), np.array(["cup", "cup", "mug"])
    assert box_ops.build_duplicate_matrix(boxes, labels, 0.5)[0].tolist() == [True, True, False]
    assert box_ops.build_duplicate_matrix(boxes, labels, 0.51)[0].tolist() == [True, False, False]
