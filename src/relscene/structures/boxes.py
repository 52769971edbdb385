"""Box arithmetic in NumPy. A box is ``[x1, y1, x2, y2]`` on the last axis."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

_EPSILON = 1e-12
_CHUNK_ROWS = 256


def area(boxes: Floats, *, inclusive: bool = False) -> Floats:
    """Return box areas. ``inclusive`` counts both end pixels, as the published evaluators do."""
    width = np.maximum(boxes[..., 2] - boxes[..., 0] + inclusive, 0)
    height = np.maximum(boxes[..., 3] - boxes[..., 1] + inclusive, 0)
    result: Floats = width * height
    return result


def intersection(a: Floats, b: Floats, *, inclusive: bool = False) -> Floats:
    """Return the intersection areas of broadcastable boxes."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0]) + inclusive
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1]) + inclusive
    result: Floats = np.maximum(width, 0) * np.maximum(height, 0)
    return result


def iou(a: Floats, b: Floats, *, inclusive: bool = False) -> Floats:
    """Return the intersection over union of broadcastable boxes."""
    intersection_area = intersection(a, b, inclusive=inclusive)
    total = area(a, inclusive=inclusive) + area(b, inclusive=inclusive) - intersection_area
    result: Floats = intersection_area / np.maximum(total, _EPSILON)
    return result


def iou_matrix(a: Floats, b: Floats, *, inclusive: bool = False) -> Floats:
    """Return the IoU of every box of ``a`` (rows) with every box of ``b`` (columns)."""
    return iou(a[:, None], b[None], inclusive=inclusive)


def giou_matrix(a: Floats, b: Floats) -> Floats:
    """Return the pairwise generalized IoU (Rezatofighi et al. 2019), in [-1, 1]."""
    a, b = a[:, None], b[None]
    intersection_area = intersection(a, b)
    union_area = area(a) + area(b) - intersection_area
    enclosing_area = np.maximum(area(union(a, b)), _EPSILON)
    result: Floats = (
        intersection_area / np.maximum(union_area, _EPSILON) - 1 + union_area / enclosing_area
    )
    return result


def containment_matrix(a: Floats, b: Floats) -> Floats:
    """Return the fraction of each box of ``a`` (rows) inside each box of ``b`` (columns)."""
    result: Floats = intersection(a[:, None], b[None]) / np.maximum(area(a), _EPSILON)[:, None]
    return result


def union(a: Floats, b: Floats) -> Floats:
    """Return the smallest boxes that enclose both ``a`` and ``b``."""
    low, high = np.minimum(a[..., :2], b[..., :2]), np.maximum(a[..., 2:], b[..., 2:])
    return np.concatenate([low, high], axis=-1)


def flip_horizontally(boxes: Floats, width: float) -> Floats:
    """Return the boxes of the horizontally flipped image."""
    flipped = boxes.copy()
    flipped[..., 0], flipped[..., 2] = width - boxes[..., 2], width - boxes[..., 0]
    return flipped


def grid_masks(boxes: Floats, side: int) -> Mask:
    """Return (N, side, side) masks of the cells that each normalized box touches."""
    corners, cells = (boxes * side).astype(np.int64).clip(0, side - 1)[..., None], np.arange(side)
    is_inside = (corners[:, :2] <= cells) & (cells <= corners[:, 2:])
    masks: Mask = is_inside[:, 1, :, None] & is_inside[:, 0, None, :]
    return masks


def assign_nms_clusters(conflicts: Mask, scores: Floats) -> Ints:
    """Run greedy NMS, and return for each item the best kept item that it conflicts with.

    A kept item maps to itself. Ties keep their input order.
    """
    clusters = np.full(len(scores), -1)
    for index in np.argsort(-scores, kind="stable").tolist():
        if clusters[index] < 0:
            clusters[conflicts[index] & (clusters < 0)] = index
            clusters[index] = index
    return clusters


def select_nms_indices(conflicts: Mask, scores: Floats) -> Ints:
    """Return the indices that greedy NMS keeps, by descending score."""
    keep_indices = np.flatnonzero(assign_nms_clusters(conflicts, scores) == np.arange(len(scores)))
    return keep_indices[np.argsort(-scores[keep_indices], kind="stable")]


def build_duplicate_matrix(boxes: Floats, labels: NDArray[Any], threshold: float) -> Mask:
    """Return which boxes share a label and have an IoU of at least ``threshold``."""
    result: Mask = labels[:, None] == labels[None]
    for start in range(0, len(boxes), _CHUNK_ROWS):  # bounds the floating-point temporaries
        rows = slice(start, start + _CHUNK_ROWS)
        result[rows] &= iou_matrix(boxes[rows], boxes) >= threshold
    return result
