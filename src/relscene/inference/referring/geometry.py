"""Positions, sizes and spatial predicates, which are read from normalized boxes by rule."""

from collections.abc import Callable

import numpy as np

from relscene.inference.referring.verifier import compute_sigmoid
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats
from relscene.structures.description import Position, Size

# The axis and the sign of the subject's offset from the object.
_DIRECTIONS = {"left of": (0, -1), "right of": (0, 1), "above": (1, -1), "below": (1, 1)}
_PROXIMITIES = "near", "next to", "by"
# An object competes for "the left one" if it scores this fraction of the best.
_RIVAL_RATIO = 0.5
_REJECTED_FACTOR = 0.1


def _compute_centers(boxes: Floats) -> Floats:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def _compute_extents(boxes: Floats) -> Floats:
    return np.sqrt(box_ops.area(boxes)) + 1e-3


def compute_center_distances(boxes: Floats) -> Floats:
    """Return each box's distance from the center of the image."""
    distances: Floats = np.linalg.norm(_compute_centers(boxes) - 0.5, axis=-1)
    return distances


# How far each box is toward a position or size. 0 is neutral.
_MEASURES: dict[Position | Size, Callable[[Floats], Floats]] = {
    "left": lambda boxes: 0.5 - _compute_centers(boxes)[:, 0],
    "right": lambda boxes: _compute_centers(boxes)[:, 0] - 0.5,
    "top": lambda boxes: 0.5 - _compute_centers(boxes)[:, 1],
    "bottom": lambda boxes: _compute_centers(boxes)[:, 1] - 0.5,
    "center": lambda boxes: 0.2 - abs(_compute_centers(boxes)[:, 0] - 0.5),
    "foreground": lambda boxes: boxes[:, 3] + _compute_extents(boxes) - 0.9,
    "background": lambda boxes: 1.1 - boxes[:, 3] - _compute_extents(boxes),
    "largest": _compute_extents,
    "large": _compute_extents,
    "smallest": lambda boxes: 1 - _compute_extents(boxes),
    "small": lambda boxes: 1 - _compute_extents(boxes),
}


def score_modifier(modifier: Position | Size, boxes: Floats, scores: Floats, count: int) -> Floats:
    """Return a factor (N,) for each object, given the ``scores`` of the rest of the description.

    Of several likely objects, the ``count`` most extreme are meant. A single one must be in that
    part of the image. "Background", "large" and "small" accept the nearer half of the range.
    """
    measures = _MEASURES[modifier](boxes)
    is_rival = scores >= _RIVAL_RATIO * scores.max()
    best, worst = float(measures[is_rival].max()), float(measures[is_rival].min())
    if modifier in ("background", "large", "small"):
        is_selected = measures >= best - max((best - worst) / 2, 0.1)
    else:
        is_selected = is_rival & (measures >= np.sort(measures[is_rival])[-count:][0])
    if best - worst < 0.1:
        is_selected &= measures > 0
    return np.where(is_selected, 1, _REJECTED_FACTOR)


def compute_gaps(subjects: Floats, objects: Floats) -> Floats:
    """Return the distance between the edges of broadcastable boxes, relative to their mean size."""
    gaps = np.maximum(subjects[..., :2] - objects[..., 2:], objects[..., :2] - subjects[..., 2:])
    mean_extents = (_compute_extents(subjects) + _compute_extents(objects)) / 2
    distances: Floats = np.linalg.norm(gaps.clip(min=0), axis=-1) / mean_extents
    return distances


def score_spatial_predicate(name: str | None, subjects: Floats, objects: Floats) -> Floats | None:
    """Return the probability of ``name`` between broadcastable boxes, or None if it has no rule."""
    if name in _PROXIMITIES:
        return 0.9 * compute_sigmoid(4 * (0.7 - compute_gaps(subjects, objects)))
    if name not in _DIRECTIONS:
        return None
    axis, sign = _DIRECTIONS[name]
    offsets = sign * (_compute_centers(subjects) - _compute_centers(objects))[..., axis]
    sizes = [boxes[..., axis + 2] - boxes[..., axis] for boxes in (subjects, objects)]
    return compute_sigmoid(12 * (offsets / (sizes[0] + sizes[1] + 1e-3) - 0.15))
