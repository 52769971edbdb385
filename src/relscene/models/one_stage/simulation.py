"""Simulates a detector's output from true boxes, for training on graphs without images.

Shapes: B graphs, N entities.
"""

import torch
from torch import Tensor

from relscene.models.box_ops import compute_pairwise_iou, to_center_size, to_corners
from relscene.models.layers import argsort_descending, gather_rows
from relscene.models.losses import EntityTargets

# The mean and standard deviation of a score's logit, close to the dense detector's on VRD.
_TRUE_LOGIT, _DISTRACTOR_LOGIT = (-0.4, 1.7), (-3.0, 1.3)
# The standard deviation of a box's center and log size, relative to its size.
_TRUE_JITTER, _DISTRACTOR_JITTER = 0.07, 0.5
_NMS_IOU = 0.5


def simulate_detections(objects: EntityTargets, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes (B, N, 4), labels and scores (B, N) of ``count`` entities, best first.

    They are jittered true objects and distractors. A distractor is a displaced copy of a true
    object, a true box with another graph's label, or another graph's object.
    """
    is_true = objects.labels >= 0
    own = objects.select(torch.multinomial(is_true + 1e-9, count, replacement=True))
    kinds = torch.randint_like(own.labels, 5)
    is_copy, has_own_box = kinds < 2, kinds[..., None] < 3
    boxes = torch.where(has_own_box, own.boxes, own.boxes.roll(1, 0))
    jitter = torch.where(kinds == 2, _TRUE_JITTER, _DISTRACTOR_JITTER)[..., None]
    boxes = _jitter_boxes(boxes, jitter)
    labels = torch.where(is_copy, own.labels, own.labels.roll(1, 0))
    is_duplicate = compute_pairwise_iou(boxes, objects.boxes) > _NMS_IOU
    is_duplicate &= labels[..., None] == objects.labels[:, None]
    boxes = torch.cat([_jitter_boxes(objects.boxes, _TRUE_JITTER), boxes], dim=1)
    labels = torch.cat([objects.labels, labels.masked_fill(is_duplicate.any(2), -1)], dim=1)
    logits = [
        mean + deviation * torch.randn_like(each.boxes[..., 0])
        for each, (mean, deviation) in ((objects, _TRUE_LOGIT), (own, _DISTRACTOR_LOGIT))
    ]
    scores = torch.cat(logits, dim=1).sigmoid() * (labels >= 0)
    rows = argsort_descending(scores, count)
    return gather_rows(boxes, rows), labels.gather(1, rows).clamp(min=0), scores.gather(1, rows)


def _jitter_boxes(boxes: Tensor, deviation: float | Tensor) -> Tensor:
    center, size = to_center_size(boxes)
    shift, log_scale = (deviation * torch.randn_like(boxes)).chunk(2, dim=-1)
    return to_corners((center + shift * size).clamp(0, 1), size * log_scale.exp()).clamp(0, 1)
