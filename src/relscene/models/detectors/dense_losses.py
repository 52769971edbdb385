"""The losses of the dense heads and of the rescorer.

Annotators box only the objects that they relate, so DETR's confident boxes serve as pseudo-labels.
Shapes: B images, T target boxes, N boxes, C classes, G cells along a side.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from relscene.models.base import Features
from relscene.models.box_ops import compute_area, compute_pairwise_iou, to_center_size, to_corners
from relscene.models.detectors.dense import DenseDetector
from relscene.models.detectors.dense_head import DenseHead, DenseMaps, find_peaks
from relscene.models.layers import disable_autocast, gather_rows, get_cell_centers
from relscene.models.losses import average_losses, compute_quality_focal_losses, sum_losses

_PSEUDO_LABEL_SCORE, _PSEUDO_LABEL_WEIGHT, _MAX_PSEUDO_LABEL_COUNT = 0.8, 0.4, 12
_REGRESSED_COUNT, _JITTERED_COUNT, _PEAK_COUNT = 96, 24, 24
_CHANNEL_DROPOUT, _CLASS_MASK_RATE, _CERTAIN_SCORE = 0.2, 0.15, 0.95


class _DenseTargets(NamedTuple):
    boxes: Tensor  # (B, T, 4)
    labels: Tensor  # (B, T)
    weights: Tensor  # (B, T): 0 for padding
    class_mask: Tensor  # (B, C): 1 where an absent box is a negative


def compute_dense_losses(
    detector: DenseDetector,
    features: Features,
    boxes: Tensor,
    labels: Tensor,
    folds: Tensor,
    is_annotated: Tensor,
) -> dict[str, Tensor]:
    """Train each member on the images outside its fold. Labels (B, T) are -1 for padding.

    ``is_annotated`` (B, C) marks the classes that each image's source annotates.
    """
    class_mask = (is_annotated | (detector.coco_mapping.amax(0) > 0)).float()
    targets = _DenseTargets(*_add_pseudo_labels(detector, features, boxes, labels), class_mask)
    tokens, losses = features["dinov2_tokens"], []
    for fold, member in enumerate(detector.members):
        assert isinstance(member, DenseHead)
        rows = ((folds != fold) & (targets.weights.amax(1) > 0)).nonzero()[:, 0]
        if len(rows):
            mask = F.dropout(torch.ones_like(tokens[rows, :1]), _CHANNEL_DROPOUT, member.training)
            inputs = member, member(tokens[rows] * mask), _DenseTargets(*(x[rows] for x in targets))
            losses.append(_compute_proposal_losses(*inputs) | _compute_refinement_losses(*inputs))
    return {name: total / len(losses) for name, total in sum_losses(losses).items()}


@torch.no_grad()
def _add_pseudo_labels(
    detector: DenseDetector, features: Features, boxes: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Append the largest confident DETR boxes that no true box explains."""
    detr, valid = detector.decode_detr(features["detr_states"]), labels >= 0
    (scores, detr_labels), labels = detr.scores.max(-1), labels.clamp(min=0)
    is_synonym = detector.synonyms[detr_labels[..., None], labels[:, None]]
    iou = compute_pairwise_iou(detr.boxes, boxes) * valid[:, None]
    is_new = (scores > _PSEUDO_LABEL_SCORE) & (iou <= torch.where(is_synonym, 0.4, 0.8)).all(-1)
    count = min(_MAX_PSEUDO_LABEL_COUNT, scores.shape[1])
    areas, indices = (compute_area(detr.boxes) * is_new).topk(count)
    return (
        torch.cat([boxes, gather_rows(detr.boxes, indices)], dim=1),
        torch.cat([labels, detr_labels.gather(1, indices)], dim=1),
        torch.cat([valid.float(), _PSEUDO_LABEL_WEIGHT * (areas > 0)], dim=1),
    )


@disable_autocast
def _compute_proposal_losses(
    head: DenseHead, maps: DenseMaps, targets: _DenseTargets
) -> dict[str, Tensor]:
    """Supervise a Gaussian at each center, and the box from cells under that Gaussian."""
    boxes, labels, weights, class_mask = targets
    side, logits, (center, size) = head.grid_size, maps.heatmap.flatten(2), to_center_size(boxes)
    sigma = (size / 5).clamp(0.5 / side, 3 / side)[:, :, None]
    offsets = get_cell_centers(side, boxes.device) - center[:, :, None]
    distance = (offsets / sigma).square().sum(-1)
    gaussians = (-0.5 * (distance - distance.amin(-1, keepdim=True))).clamp(min=-20).exp()
    gaussians = gaussians * (weights > 0)[..., None]  # (B, T, G * G)
    # Without this normalization, large objects would dominate through their number of cells.
    norms = gaussians.sum(-1, keepdim=True).clamp(min=1).sqrt()
    normalized = 8 * weights[..., None] * gaussians / norms
    indices = labels[..., None].expand_as(gaussians)
    heatmap, cell_weights = (
        torch.zeros_like(logits).scatter_reduce(1, indices, values, "amax")
        for values in (gaussians, normalized)
    )
    losses = compute_quality_focal_losses(logits, heatmap)
    losses = losses * (cell_weights + (1 - heatmap) * class_mask[..., None])

    rows = torch.multinomial(weights, _REGRESSED_COUNT, replacement=True)
    cells = torch.multinomial(gather_rows(gaussians, rows).flatten(0, 1).square(), 1).view_as(rows)
    regressed = head.regress_boxes(maps, cells, labels.gather(1, rows))
    box_loss = generalized_box_iou_loss(regressed, gather_rows(boxes, rows), reduction="mean")
    return {"heatmap": losses.sum() / (4 * weights.sum()), "box": 2 * box_loss}


@disable_autocast
def _compute_refinement_losses(
    head: DenseHead, maps: DenseMaps, targets: _DenseTargets
) -> dict[str, Tensor]:
    """Supervise the second step on the head's own proposals and on jittered target boxes."""
    boxes, labels, weights, class_mask = targets
    with torch.no_grad():
        cells, roi_labels = find_peaks(maps.heatmap, _PEAK_COUNT)
        rows = torch.multinomial(weights, _JITTERED_COUNT, replacement=True)
        center, size = to_center_size(gather_rows(boxes, rows))
        noise = 0.35 * torch.rand_like(size[..., :1])
        center = center + 0.6 * noise * size * torch.randn_like(size)
        jittered = to_corners(center, size * (1.2 * noise * torch.randn_like(size)).exp())
        rois = torch.cat([head.regress_boxes(maps, cells, roi_labels), jittered], 1).clamp(0, 1)
        roi_labels = torch.cat([roi_labels, labels.gather(1, rows)], dim=1)
        iou = compute_pairwise_iou(rois, boxes) * (weights > 0)[:, None]
        match_iou, matches = (iou * (roi_labels[..., None] == labels[:, None])).max(-1)
        nearest_iou, nearest = iou.max(-1)
    refined = head.refine_boxes(maps, rois, roi_labels)
    quality = ((match_iou - 0.3) / 0.4).clamp(0, 1)
    box_losses = generalized_box_iou_loss(refined.boxes, gather_rows(boxes, matches))
    class_losses = F.cross_entropy(
        refined.class_logits.mT, labels.gather(1, nearest), reduction="none", label_smoothing=0.02
    )
    box_weights = (match_iou > 0.3) * weights.gather(1, matches)
    class_weights = (nearest_iou > 0.55) * weights.gather(1, nearest)
    quality_weights = class_mask.gather(1, roi_labels)
    return {
        "quality": F.binary_cross_entropy_with_logits(
            refined.quality_logits, quality, quality_weights
        ),
        "refinement": 2 * average_losses(box_losses, box_weights),
        "class": 0.3 * average_losses(class_losses, class_weights),
    }


def compute_rescorer_losses(
    detector: DenseDetector, features: Features, boxes: Tensor, labels: Tensor, folds: Tensor
) -> dict[str, Tensor]:
    """Train the rescorer to find each true box's best match among out-of-fold candidates.

    A member's scores on its own training images would be overconfident.
    """
    rescorer, candidates = detector.rescorer, detector.find_candidates(features, folds)
    valid = candidates.valid & (rescorer.is_annotated[candidates.labels] > 0)
    is_match = (candidates.labels[..., None] == labels[:, None]) & valid[..., None]
    iou = compute_pairwise_iou(candidates.boxes, boxes) * is_match
    best_iou = (iou * (iou == iou.amax(1, keepdim=True))).amax(-1)
    targets = ((best_iou - 0.4) / 0.2).clamp(0, 1)  # a soft threshold at IoU 0.5
    is_masked = torch.zeros_like(valid)
    if rescorer.training:
        # Only a box that DETR found can simulate a class that DETR alone knows.
        is_masked = (torch.rand_like(targets) < _CLASS_MASK_RATE) & (candidates.detr_scores > 0.05)
        is_certain = valid & (candidates.detr_scores > _CERTAIN_SCORE)
        error = ((targets - rescorer.annotation_rate) * is_certain).sum()
        rescorer.annotation_rate.add_(error / (is_certain.sum() + 200)).clamp_(min=0.05)
    logits = rescorer.compute_logits(candidates, (~is_masked).float())
    losses = F.binary_cross_entropy_with_logits(
        logits, targets[..., None].expand_as(logits), reduction="none"
    )
    return {"ranking": average_losses(losses.mean(-1), valid)}
