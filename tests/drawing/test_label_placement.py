import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from relscene.drawing.label_placement import position_labels
from relscene.drawing.shapes import Rect
from relscene.structures.boxes import intersection

FRAME_SIZE, LABEL_SIZE = (600, 400), (80, 22)
BOX = [100.0, 100, 200, 200]


@given(
    st.lists(st.tuples(*[st.integers(0, 300), st.integers(0, 200)] * 2), min_size=1, max_size=25)
)
def test_labels_are_inside_frame_and_disjoint(rows):
    boxes = np.array([[x, y, x + w, y + h] for x, y, w, h in rows], dtype=float)
    rects = np.array(position_labels(boxes, [LABEL_SIZE] * len(boxes), FRAME_SIZE))
    assert (rects >= 0).all()
    assert (rects[:, 2:] <= FRAME_SIZE).all()
    assert np.count_nonzero(intersection(rects[:, None], rects[None])) == len(rects)


def test_label_is_above_its_box_unless_reserved():
    preferred = Rect(100, 78, 180, 100)
    assert position_labels(np.array([BOX]), [LABEL_SIZE], FRAME_SIZE) == [preferred]
    assert position_labels(np.array([BOX]), [LABEL_SIZE], FRAME_SIZE, [preferred]) == [
        Rect(100, 200, 180, 222)
    ]


def test_label_without_space_is_omitted():
    positions = position_labels(np.zeros((3, 4)), [(500, 22), LABEL_SIZE, LABEL_SIZE], (90, 30))
    assert positions == [None, Rect(0, 0, 80, 22), None]
