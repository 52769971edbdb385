"""Shared losses: set prediction (Carion et al. 2020) with Hungarian matching, and pair losses.

The losses are masked, so that they need no host synchronization.
Shapes: B images, Q queries, M targets, N objects, C classes, P predicates.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from relscene.models import box_ops
from relscene.models.layers import gather_rows
from relscene.structures.predictions import Targets

_FORBIDDEN_COST = 1e6
_EPSILON = 1e-12


class EntityPredictions(NamedTuple):
    """Detected entities, or the subjects or objects of predicted triplets."""

    logits: Tensor  # (B, Q, C + 1); the last class is "no object"
    boxes: Tensor  # (B, Q, 4)

    @classmethod
    def from_logits(cls, class_logits: Tensor, box_logits: Tensor) -> Self:
        """``box_logits`` (B, Q, 4) are those of each box's center and size."""
        return cls(class_logits, box_ops.to_corners(*box_logits.sigmoid().chunk(2, dim=-1)))

    def compute_probabilities(self) -> Tensor:
        """(B, Q, C), without "no object"."""
        return self.logits.softmax(-1)[..., :-1]


class EntityTargets(NamedTuple):
    """True entities. A label of -1 marks padding, or a query without a match."""

    labels: Tensor  # (B, M)
    boxes: Tensor  # (B, M, 4)

    def select(self, indices: Tensor) -> EntityTargets:
        """Return the rows ``indices`` (B, Q). An index of -1 gives padding."""
        boxes = gather_rows(F.pad(self.boxes, (0, 0, 1, 0)), indices + 1)
        return EntityTargets(select_labels(self.labels, indices), boxes)


class EntityComparison(NamedTuple):
    """Each prediction against each target. All fields are (B, Q, M)."""

    probability: Tensor  # of the target's class
    l1: Tensor
    giou: Tensor
    iou: Tensor  # 0 unless the most probable class is the target's


class EntityLossWeights(NamedTuple):
    """The weights of an entity loss's terms. The defaults are DETR's."""

    classification: float = 1
    l1: float = 5
    giou: float = 2


def select_labels(labels: Tensor, indices: Tensor) -> Tensor:
    """labels (B, M) and indices (B, Q) -> (B, Q). An index of -1 gives the label -1."""
    return F.pad(labels, (1, 0), value=-1).gather(1, indices + 1)


def gather_probabilities(probabilities: Tensor, labels: Tensor) -> Tensor:
    """probabilities (B, Q, C) and labels (B, M) -> (B, Q, M). Padding reads class 0."""
    indices = labels.clamp(min=0)[:, None].expand(-1, probabilities.shape[1], -1)
    return probabilities.gather(2, indices)


def compute_giou(first: Tensor, second: Tensor) -> Tensor:
    """Return the generalized IoU of boxes that broadcast against each other."""
    intersection = box_ops.compute_intersection(first, second)
    union = box_ops.compute_area(first) + box_ops.compute_area(second) - intersection
    hull = box_ops.compute_area(box_ops.compute_union_boxes(first, second))
    return intersection / union.clamp(min=_EPSILON) - 1 + union / hull.clamp(min=_EPSILON)


def _compute_l1(first: Tensor, second: Tensor) -> Tensor:
    """Return the L1 distance between the centers and sizes of broadcasting boxes."""
    top_left, bottom_right = (first - second).chunk(2, dim=-1)
    return ((top_left + bottom_right).abs() / 2 + (bottom_right - top_left).abs()).sum(-1)


@torch.no_grad()
def compare_entities(predictions: EntityPredictions, targets: EntityTargets) -> EntityComparison:
    """Return the terms of the matching costs."""
    probabilities = predictions.compute_probabilities()
    boxes = predictions.boxes[:, :, None], targets.boxes[:, None]
    has_label = probabilities.argmax(-1, keepdim=True) == targets.labels[:, None]
    return EntityComparison(
        gather_probabilities(probabilities, targets.labels),
        _compute_l1(*boxes),
        compute_giou(*boxes),
        box_ops.compute_iou(*boxes) * has_label,
    )


def compute_entity_cost(predictions: EntityPredictions, targets: EntityTargets) -> Tensor:
    """Return DETR's matching cost (B, Q, M), which is infinite for padding."""
    probability, l1, giou, _ = compare_entities(predictions, targets)
    return (5 * l1 - 2 * giou - probability).masked_fill(targets.labels[:, None] < 0, torch.inf)


def compute_class_loss(logits: Tensor, labels: Tensor, no_object_weight: float | Tensor) -> Tensor:
    """Return the weighted mean cross-entropy. The label -1 selects the last class."""
    weights = torch.where(labels < 0, no_object_weight, 1.0)
    losses = F.cross_entropy(logits.mT, labels % logits.shape[-1], reduction="none")
    return average_losses(losses, weights)


def average_losses(losses: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean, or 0 if every weight is 0."""
    return (losses * weights).sum() / weights.sum().clamp(min=1)


def build_pair_targets(targets: Targets[Tensor], predicate_count: int) -> Tensor:
    """Return which predicates (B, N, N, P + 1) join each subject to each object.

    The last column, "no relation", is true if no other is, also for padding and the diagonal.
    """
    batch_size, count = targets.label_indices.shape
    subjects, objects, predicates = targets.triplets.unbind(-1)
    # Padded triplets are written to column 0, which is dropped.
    columns = ((subjects * count + objects) * predicate_count + predicates + 1) * (subjects >= 0)
    table = columns.new_zeros(batch_size, 1 + count * count * predicate_count, dtype=torch.bool)
    is_true = table.scatter(1, columns, value=True)[:, 1:].unflatten(1, (count, count, -1))
    return torch.cat([is_true, ~is_true.any(-1, keepdim=True)], dim=-1)


def compute_predicate_loss(logits: Tensor, is_true: Tensor) -> Tensor:
    """Return the mean cross-entropy of pairs (..., P + 1), or 0 without any. The true predicates
    of a pair share its probability equally, and a pair without a true column is ignored.
    """
    counts = is_true.sum(-1)
    losses = -(logits.float().log_softmax(-1) * is_true).sum(-1) / counts.clamp(min=1)
    return average_losses(losses, counts > 0)


def sum_losses[T](parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    """Sum each named loss term over ``parts``."""
    totals: dict[str, Any] = {}
    for losses in parts:
        totals |= {name: totals.get(name, 0) + value for name, value in losses.items()}
    return totals


def compute_entity_loss(
    predictions: EntityPredictions,
    matched: EntityTargets,
    weights: EntityLossWeights,
    no_object_weight: float | Tensor,
) -> Tensor:
    """Return the class, L1 and GIoU losses. ``matched`` has one row per query."""
    boxes = predictions.boxes, matched.boxes
    box_losses = weights.l1 * _compute_l1(*boxes) + weights.giou * (1 - compute_giou(*boxes))
    class_loss = compute_class_loss(predictions.logits, matched.labels, no_object_weight)
    return weights.classification * class_loss + average_losses(box_losses, matched.labels >= 0)


def match_queries(costs: Sequence[Tensor]) -> list[Tensor]:
    """Return each query's target index (B, Q), or -1, for each cost tensor (B, Q, M).

    A pair with a non-finite cost is never matched. All costs reach the host in one transfer.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import, and unused in inference

    flat_costs = torch.cat([cost.detach().flatten() for cost in costs]).cpu()
    assignments = []
    for cost, values in zip(costs, flat_costs.split([c.numel() for c in costs]), strict=True):
        assignment = np.full(cost.shape[:2], -1, np.int64)
        for image_index, matrix in enumerate(values.view(cost.shape).numpy()):
            is_allowed = np.isfinite(matrix)
            target_indices = np.flatnonzero(is_allowed.any(axis=0))
            feasible = np.where(is_allowed, matrix, _FORBIDDEN_COST)[:, target_indices]
            rows, columns = linear_sum_assignment(feasible)
            columns = target_indices[columns]
            assignment[image_index, rows] = np.where(is_allowed[rows, columns], columns, -1)
        assignments.append(assignment)
    joined = torch.from_numpy(np.concatenate(assignments, axis=1)).to(costs[0].device)
    return list(joined.split([cost.shape[1] for cost in costs], dim=1))


def compute_focal_cost(probabilities: Tensor) -> Tensor:
    """Return the change in focal loss if the classes with ``probabilities`` were the true ones."""
    positive = 0.25 * (1 - probabilities) ** 2 * -(probabilities + 1e-8).log()
    return positive - 0.75 * probabilities**2 * -(1 - probabilities + 1e-8).log()


def compute_quality_focal_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al. 2020) of each element, for soft ``targets``."""
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (logits.sigmoid() - targets).square()
