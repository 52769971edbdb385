"""The open-vocabulary model's losses. All have fixed shapes and none waits for the device.

Labels are sparse, so each dataset supervises only its own style's scores and its own names.

Shapes: B images, Q queries, N true objects, M selected objects, T triplets, C rows.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from relscene.models import box_ops
from relscene.models.layers import encode_one_hot, gather_rows, get_cell_centers
from relscene.models.losses import average_losses, compute_giou, compute_quality_focal_losses
from relscene.models.open_vocabulary.config import ANCHOR_SCALES, CAPTION_STYLE, NATIVE_STYLE
from relscene.models.open_vocabulary.detector import DetectorOutputs
from relscene.models.open_vocabulary.heads import MASKED_LOGIT, Regions, RelationHead
from relscene.models.open_vocabulary.heatmap_detector import HeatmapDetector
from relscene.structures.name_table import Category, NameTable
from relscene.structures.predictions import Targets

type Losses = dict[str, Tensor]

_MODEL_LABEL_WEIGHT = 0.6
_PAIR_COUNT, _REGRESSED_CELL_COUNT = 56, 3
# Sends probability to a general name such as "van" where no specific one is recognizable. Most
# datasets call everyone "person", so that label says little against "man" or "girl".
_LITERAL_NAME_WEIGHT, _LITERAL_PERSON_WEIGHT = 0.4, 0.07


def get_label_weights(targets: Targets[Tensor]) -> Tensor:
    """(B, N): 1 for an annotator's object, less for a model-labeled one and 0 for padding."""
    scores = targets.object_scores
    return torch.where(scores >= 1, 1.0, _MODEL_LABEL_WEIGHT * scores)


def _draw_gaussians(targets: Targets[Tensor], side: int) -> Tensor:
    """Return (B, cells, N): a Gaussian at each object's center, lower for uncertain objects."""
    center, size = box_ops.to_center_size(targets.boxes)
    offsets = get_cell_centers(side, center.device)[:, None] - center[:, None]
    distances = (offsets / (size[:, None] / 6).clamp(min=0.5 / side)).square().sum(-1)
    # The lower bound avoids denormal numbers, which are slow on a CPU.
    heat = (-0.5 * (distances - distances.amin(1, keepdim=True))).clamp(min=-20).exp()
    return heat * targets.object_scores[:, None].sqrt()


def compute_heatmap_losses(
    detector: HeatmapDetector, detections: DetectorOutputs, targets: Targets[Tensor]
) -> Losses:
    """Train each class's heatmap, and the boxes of cells that are drawn from each Gaussian."""
    logits, weights = detections.proposal_logits, get_label_weights(targets)
    gaussians = _draw_gaussians(targets, detections.feature_map.shape[-1]).mT
    classes = targets.extras["heatmap_classes"].clamp(min=0)
    # Without this normalization, large objects would dominate through their number of cells.
    normalized = 4 * gaussians / gaussians.sum(-1, keepdim=True).clamp(min=1).sqrt()
    heat, cell_weights = (
        torch.zeros_like(logits).scatter_reduce(1, classes[..., None].expand_as(x), x, "amax")
        for x in (gaussians, normalized)
    )
    focal = compute_quality_focal_losses(logits, heat) * (cell_weights + 1 - heat)
    priorities = gaussians * (1 + torch.rand_like(gaussians) * detector.training)
    cells = priorities.topk(_REGRESSED_CELL_COUNT).indices.mT.flatten(1)
    boxes = detector.regress_boxes(
        detections.feature_map, cells, classes.tile(_REGRESSED_CELL_COUNT)
    )
    box_losses = 1 - compute_giou(boxes, targets.boxes.tile(1, _REGRESSED_CELL_COUNT, 1))
    box_weights = gaussians.gather(-1, cells.unflatten(1, (-1, classes.shape[1])).mT).mT.flatten(1)
    box_weights = box_weights * weights.tile(_REGRESSED_CELL_COUNT)
    return {
        "heatmap": focal.sum() / weights.sum().clamp(min=1),
        "heatmap_boxes": 4 * average_losses(box_losses, box_weights),
    }


def compute_anchor_losses(detections: DetectorOutputs, targets: Targets[Tensor]) -> Losses:
    """Train each anchor on the nearest object of its scale, with a Gaussian heatmap."""
    side, weights = detections.feature_map.shape[-1], get_label_weights(targets)
    heat, size = _draw_gaussians(targets, side), box_ops.to_center_size(targets.boxes)[1]
    scale = size.prod(-1).sqrt().clamp(ANCHOR_SCALES[0], ANCHOR_SCALES[-1])
    fits = torch.stack([(scale / anchor).log2().abs() < 0.75 for anchor in ANCHOR_SCALES], dim=1)
    heat, owners = (item.flatten(1) for item in (heat[:, None] * fits[:, :, None]).max(-1))
    focal = compute_quality_focal_losses(detections.proposal_logits.flatten(1), heat)
    assert detections.anchor_boxes is not None
    box_losses = 1 - compute_giou(detections.anchor_boxes, gather_rows(targets.boxes, owners))
    box_weights = heat * (heat > 0.2) * gather_rows(weights, owners)
    return {
        "anchor_heatmap": 2 * focal.sum() / heat.sum().clamp(min=1),
        "anchor_boxes": 2 * average_losses(box_losses, box_weights),
    }


def compute_box_losses(
    detections: DetectorOutputs, box_logits: Tensor, targets: Targets[Tensor]
) -> Losses:
    """Train the refinements and the scores of the Q queries."""
    weights, losses = get_label_weights(targets), {}
    stage_boxes = [each[:, : box_logits.shape[1]] for each in detections.stage_boxes]
    affinity = (weights > 0)[:, None].float()
    if (classes := detections.query_classes) is not None:  # prefer objects of the query's class
        is_same_class = classes[..., None] == targets.extras["heatmap_classes"][:, None]
        affinity = affinity * torch.where(is_same_class, 1.4, 0.75)
    for stage, (start, end) in enumerate(pairwise(stage_boxes)):
        overlaps = box_ops.compute_pairwise_iou(start.detach(), targets.boxes) * affinity
        iou, indices = overlaps.max(-1)
        box_losses = 1 - compute_giou(end, gather_rows(targets.boxes, indices))
        box_weights = (iou > 0.42 + 0.1 * stage) * iou * gather_rows(weights, indices)
        losses[f"boxes_{stage + 1}"] = 2 * average_losses(box_losses, box_weights)
    boxes, styles = stage_boxes[-1].detach().clamp(0, 1), targets.extras["styles"]
    pairwise_iou = box_ops.compute_pairwise_iou(boxes, targets.boxes) * (weights > 0)[:, None]
    iou, agreement = pairwise_iou.amax(-1), ((pairwise_iou - 0.4) / 0.25).clamp(0, 1)
    present, annotated = (
        (agreement * scores[:, None]).amax(-1) for scores in (targets.object_scores, weights == 1)
    )
    everywhere = torch.ones_like(iou)
    terms = {
        "presence": (3.0, present, everywhere),
        "mentioned": (3.0, annotated, everywhere * (styles[:, :1] == CAPTION_STYLE)),
        "native_presence": (1.5, annotated, everywhere * (styles[:, 1:] == NATIVE_STYLE)),
        "box_quality": (2.0, iou, (iou > 0.3).float()),
    }
    for logits, (name, (scale, target, mask)) in zip(
        box_logits.unbind(-1), terms.items(), strict=True
    ):
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        losses[name] = scale * average_losses(entropy, mask)
    return losses


def _compute_cross_entropy(log_probabilities: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    entropy = -log_probabilities.gather(-1, rows.clamp(min=0)[..., None])[..., 0]
    return average_losses(entropy, weights * (rows >= 0))


def compute_name_losses(
    logits: Tensor, names: NameTable[Tensor], covered: Tensor, rows: Tensor, weights: Tensor
) -> Losses:
    """Any name that implies the label is correct: ``covered`` (B, Q, C) marks those rows.

    ``rows`` (B, Q, 2) are the literal and the native row.
    """
    is_native = names.is_native > 0
    builtin = (logits + MASKED_LOGIT * is_native).log_softmax(-1)
    native = (logits + MASKED_LOGIT * ~is_native).log_softmax(-1)
    marginal = -(builtin + MASKED_LOGIT * ~covered).logsumexp(-1)
    is_person = names.categories[rows[..., 0]] == Category.PERSON
    literal_weights = torch.where(is_person, _LITERAL_PERSON_WEIGHT, _LITERAL_NAME_WEIGHT)
    literal = _compute_cross_entropy(builtin * literal_weights[..., None], rows[..., 0], weights)
    return {
        "names": average_losses(marginal, weights * covered.any(-1)) + literal,
        "native_names": 0.5 * _compute_cross_entropy(native, rows[..., 1], weights),
    }


def compute_attribute_losses(
    logits: Tensor, names: NameTable[Tensor], rows: Tensor, weights: Tensor, is_exhaustive: Tensor
) -> Losses:
    """``rows`` (B, Q, K) are the labeled attributes. A missing one is a negative only in images
    that ``is_exhaustive`` (B, 1) marks, but colors always compete with each other.
    """
    labeled = encode_one_hot(rows, logits.shape[-1]).amax(-2)
    is_color = names.categories == Category.COLOR
    entropy = F.binary_cross_entropy_with_logits(logits, labeled, reduction="none")
    colors = labeled * is_color
    color_entropy = -((logits + MASKED_LOGIT * ~is_color).log_softmax(-1) * colors).sum(-1)
    color_counts = colors.sum(-1)
    color_losses = color_entropy / color_counts.clamp(min=1)
    return {
        "attributes": 0.5 * average_losses(entropy.sum(-1), weights * is_exhaustive),
        "colors": 0.5 * average_losses(color_losses, weights * (color_counts > 0)),
    }


def compute_relation_losses(
    head: RelationHead,
    boxes: Tensor,
    label_embeddings: Tensor,
    is_annotated: Tensor,
    names: NameTable[Tensor],
    targets: Targets[Tensor],
    visual: tuple[Regions, Tensor, Tensor] | None,
) -> Losses:
    """Train on the M selected objects. ``visual``: their regions, the map, the image embedding."""
    count, triplets, styles = boxes.shape[1], targets.extras["triplets"], targets.extras["styles"]
    is_triplet, ends = triplets[..., 0] >= 0, triplets[..., :2].clamp(min=0)
    # Relatedness is trained on a sample of the pairs, so that crowded images do not dominate.
    is_pair = is_annotated[:, :, None] & is_annotated[:, None]
    is_pair = (is_pair & ~torch.eye(count, dtype=torch.bool, device=boxes.device)).flatten(1)
    sampled = (is_pair + torch.rand_like(is_pair.float())).topk(min(_PAIR_COUNT, count**2)).indices
    pair_weights = is_pair.gather(1, sampled) * targets.extras["has_relations"]
    true_pairs = torch.where(is_triplet, ends[..., 0] * count + ends[..., 1], -1)
    is_related = (sampled[..., None] == true_pairs[:, None]).any(-1).float()
    pair_indices = torch.cat(
        [torch.stack([sampled // count, sampled % count], dim=-1), ends], dim=1
    )
    verb_logits = appearance = None
    if visual is not None:
        regions, feature_map, image_embeddings = visual
        # Hiding the pixels at times keeps the branch without them calibrated on the same data.
        is_visible = torch.rand_like(boxes[:, :1, :1]) >= 0.25 * head.training
        appearance = regions, feature_map, is_visible.float()
        verb_logits = head.score_verbs(regions, image_embeddings, ends, names)
    hidden = head.encode_pairs(boxes, label_embeddings, pair_indices, appearance)
    pair_hidden, triplet_hidden = hidden.split([sampled.shape[1], ends.shape[1]], dim=1)
    style_indices, relatedness = styles.clamp(min=0), head.relatedness(pair_hidden).float()
    logits = head.score_predicates(triplet_hidden, verb_logits, names, style_indices)
    # A predicate that a style never labels is no negative in it.
    is_unlabeled = head.log_priors[names.learned_indices.long()].T[style_indices] <= 0
    log_probabilities = (logits + MASKED_LOGIT * is_unlabeled[:, None]).log_softmax(-1)
    losses = {}
    for column, prefix in enumerate(("", "native_")):
        has_style = styles[:, column, None] >= 0
        style_logits = gather_rows(relatedness.mT, style_indices[:, column, None])[:, 0]
        entropy = F.binary_cross_entropy_with_logits(style_logits, is_related, reduction="none")
        losses[f"{prefix}relatedness"] = 3 * average_losses(entropy, pair_weights * has_style)
        rows = triplets[..., 2 + column]
        is_known = ~is_unlabeled[:, column].gather(1, rows.clamp(min=0))
        losses[f"{prefix}predicates"] = _compute_cross_entropy(
            log_probabilities[:, :, column], rows, (is_triplet & is_known).float()
        )
    return losses
