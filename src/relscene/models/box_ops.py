"""Batched box operations in torch. A box is normalized ``[x1, y1, x2, y2]`` on the last axis.

Shapes: B images, N and M boxes. Every function exports to ONNX with fixed output shapes.
"""

import torch
from torch import Tensor
from torchvision.ops import nms

from relscene.models.capture_mode import is_capture_mode

_MIN_SIDE = 2e-3
_EPSILON = 1e-12
# The default model needs at most 7 on the 150 validation images of VRD.
_CAPTURED_NMS_ITERATION_COUNT = 16


def to_center_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4) -> centers (..., 2) and strictly positive sizes (..., 2)."""
    top_left, bottom_right = boxes[..., :2], boxes[..., 2:]
    return (top_left + bottom_right) / 2, (bottom_right - top_left).clamp(min=_MIN_SIDE)


def to_corners(center: Tensor, size: Tensor) -> Tensor:
    """Invert ``to_center_size``."""
    return torch.cat([center - size / 2, center + size / 2], dim=-1)


def flip_boxes(boxes: Tensor) -> Tensor:
    """Return the boxes of the horizontally flipped image."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], dim=-1)


def compute_area(boxes: Tensor) -> Tensor:
    """(..., 4) -> (...)."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return (x2 - x1).clamp(min=0) * (y2 - y1).clamp(min=0)


def compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection areas of boxes that broadcast against each other."""
    width, height = (
        torch.minimum(first[..., axis + 2], second[..., axis + 2])
        - torch.maximum(first[..., axis], second[..., axis])
        for axis in (0, 1)
    )
    return width.clamp(min=0) * height.clamp(min=0)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of boxes that broadcast against each other; 0 for two empty boxes."""
    intersection = compute_intersection(first, second)
    union = compute_area(first) + compute_area(second) - intersection
    return intersection / union.clamp(min=_EPSILON)


def compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """(B, N, 4) and (B, M, 4) -> (B, N, M)."""
    return compute_iou(first[..., None, :], second[..., None, :, :])


def compute_pairwise_containment(first: Tensor, second: Tensor) -> Tensor:
    """(B, N, M): the fraction of each box of ``first`` that lies inside each box of ``second``."""
    intersection = compute_intersection(first[..., None, :], second[..., None, :, :])
    return intersection / compute_area(first).clamp(min=_EPSILON)[..., None]


def compute_union_boxes(first: Tensor, second: Tensor) -> Tensor:
    """Return the smallest boxes that enclose both."""
    top_left = torch.minimum(first[..., :2], second[..., :2])
    return torch.cat([top_left, torch.maximum(first[..., 2:], second[..., 2:])], dim=-1)


def compute_nms_mask(boxes: Tensor, labels: Tensor, valid: Tensor, iou_threshold: float) -> Tensor:
    """Run greedy per-label NMS on boxes (B, N, 4) that are sorted best first.

    Returns which of the ``valid`` (B, N) boxes are kept. In capture mode the result is exact
    unless a chain of boxes that each overlap the next is longer than the iteration count.
    """
    if is_capture_mode():  # torchvision's NMS synchronizes with the host
        has_same_label = labels[..., None] == labels[:, None]
        is_overlapping = compute_pairwise_iou(boxes, boxes) > iou_threshold
        conflicts = is_overlapping & has_same_label & valid[..., None]
        return _iterate_nms(conflicts, _CAPTURED_NMS_ITERATION_COUNT) & valid
    # Each label gets its own tile of a 64-column grid, so that small offsets preserve precision.
    tiles = torch.stack([labels % 64, labels // 64] * 2, dim=-1)
    # Invalid boxes share one location outside every tile, where they suppress each other at once.
    outside = torch.tensor([-2.0, -2.0, -1.0, -1.0], device=boxes.device)
    shifted = torch.where(valid[..., None], boxes.float() + 2 * tiles, outside)
    scores = torch.arange(boxes.shape[1], 0, -1, device=boxes.device).float()
    masks = []
    for image_boxes in shifted.unbind():
        indices = nms(image_boxes, scores, iou_threshold)
        masks.append(torch.zeros_like(scores).scatter(0, indices, scores[indices]))
    return (torch.stack(masks) > 0) & valid


def approximate_nms_mask(boxes: Tensor, iou_threshold: float, iteration_count: int = 4) -> Tensor:
    """Class-agnostic ``compute_nms_mask`` by fixed-point iteration, which needs no host sync."""
    return _iterate_nms(compute_pairwise_iou(boxes, boxes) > iou_threshold, iteration_count)


def _iterate_nms(conflicts: Tensor, iteration_count: int) -> Tensor:
    """conflicts (B, N, N) -> (B, N): the boxes that no earlier kept box conflicts with."""
    suppresses = conflicts.float().triu(1)
    is_kept = torch.ones_like(suppresses[:, :1])
    for _ in range(iteration_count):
        is_kept = (is_kept @ suppresses == 0).float()
    return is_kept[:, 0] > 0


def assign_nms_clusters(
    boxes: Tensor, labels: Tensor, valid: Tensor, iou_threshold: float
) -> Tensor:
    """Like ``compute_nms_mask``, but return the clusters as a (B, N, N) mask.

    Row i marks box i and the boxes that it suppresses, and is empty unless box i is kept.
    """
    keep = compute_nms_mask(boxes, labels, valid, iou_threshold)
    overlapping = compute_pairwise_iou(boxes, boxes) > iou_threshold
    suppresses = overlapping & (labels[..., None] == labels[:, None]) & (valid & ~keep)[:, None]
    indices = torch.arange(boxes.shape[1], device=boxes.device)
    candidates = (suppresses | (indices[:, None] == indices)) & keep[..., None]
    return candidates & (candidates.float().cumsum(1) == 1)
