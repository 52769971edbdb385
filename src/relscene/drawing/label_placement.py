"""Label placement: near the box, inside the frame, and without overlapping other labels."""

from collections.abc import Sequence

import numpy as np

from relscene.drawing.shapes import Rect, Size
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats

_MARGIN = np.array([-1.0, -1.0, 1.0, 1.0]) * 2


def position_labels(
    boxes: Floats, sizes: Sequence[Size], frame_size: Size, reserved: Sequence[Rect] = ()
) -> list[Rect | None]:
    """Return a rectangle for each box's label, or None if the frame has no free space for it."""
    positions: list[Rect | None] = [None] * len(boxes)
    occupied = np.array(reserved, dtype=float).reshape(-1, 4)
    # Small boxes are processed first, since they have the fewest good positions.
    for index in np.argsort(box_ops.area(boxes), kind="stable").tolist():
        size = sizes[index]
        if size[0] > frame_size[0] or size[1] > frame_size[1]:
            continue
        for corners in (
            _list_adjacent_corners(boxes[index], size),
            _list_grid_corners(frame_size, size),
        ):
            corners = corners.clip(0, np.subtract(frame_size, size)).round()
            candidates = np.hstack([corners, corners + size])
            is_free = ~box_ops.intersection(candidates[:, None] + _MARGIN, occupied[None]).any(
                axis=1
            )
            if is_free.any():
                candidates = candidates[is_free]
                best = candidates[_compute_costs(candidates, boxes, index).argmin()]
                occupied = np.vstack([occupied, best])
                positions[index] = Rect(*best.tolist())
                break
    return positions


def _list_adjacent_corners(box: Floats, size: Size) -> Floats:
    """Return the top-left corners of the positions that touch ``box``, in order of preference."""
    left, top, right, bottom = box
    width, height = size
    rows = top - height, top, bottom, bottom - height
    corners = [(x, y) for x in (left, right - width, (left + right - width) / 2) for y in rows]
    corners += [
        (x, y)
        for y in np.linspace(top, bottom - height, 5)
        for x in (right, left - width, left, right - width)
    ]
    return np.array(corners)


def _list_grid_corners(frame_size: Size, size: Size) -> Floats:
    step = max(size[1] / 2, max(frame_size) / 60)
    return np.mgrid[0 : frame_size[0] : step, 0 : frame_size[1] : step].reshape(2, -1).T


def _compute_costs(candidates: Floats, boxes: Floats, index: int) -> Floats:
    """Penalize each candidate for occluding boxes and for its distance from box ``index``."""
    occlusion = box_ops.containment_matrix(boxes, candidates)
    box = boxes[index]
    gaps = np.maximum(np.maximum(candidates[:, :2] - box[2:], box[:2] - candidates[:, 2:]), 0)
    order_penalty = np.linspace(0, 0.15, len(candidates))
    costs: Floats = occlusion.sum(axis=0) + np.hypot(*gaps.T) / 40 + order_penalty
    return costs
