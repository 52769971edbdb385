"""Scores the candidates of DETR and of the dense heads on one scale.

Shapes: B images, N candidates, Q DETR queries, C classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models.box_ops import compute_area, compute_pairwise_containment, compute_pairwise_iou
from relscene.models.config import TEXT_EMBEDDING_WIDTH
from relscene.models.layers import (
    BOX_ENCODING_WIDTH,
    build_mlp,
    disable_autocast,
    encode_boxes,
    gather_rows,
)

MIN_BOX_SIDE = 0.004
# The first _DENSE_FEATURE_COUNT of the candidate features come from the dense heads.
_DENSE_FEATURE_COUNT, _FEATURE_COUNT = 10, 29
_NAME_WIDTH, _HIDDEN_WIDTH, _ENSEMBLE_SIZE = 12, 64, 3


class DetrDetections(NamedTuple):
    """DETR's predictions in the model's classes."""

    boxes: Tensor  # (B, Q, 4)
    scores: Tensor  # (B, Q, C)
    synonym_scores: Tensor  # (B, Q, C): summed over each class and its near-synonyms

    def compute_agreement(self, boxes: Tensor) -> Tensor:
        """(B, N, Q): 1 where a box and a query surely show one object, falling to 0 with IoU."""
        return ((compute_pairwise_iou(boxes, self.boxes) - 0.35) / 0.35).clamp(0, 1)


class Candidates(NamedTuple):
    """Labeled boxes after NMS."""

    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N)
    valid: Tensor  # (B, N)
    is_from_detr: Tensor  # (B, N)
    peak_scores: Tensor  # (B, N): the highest heatmap peak in the NMS cluster
    quality: Tensor  # (B, N)
    probabilities: Tensor  # (B, N, C): the dense heads' classification


class RescorerInputs(NamedTuple):
    """Candidates with their features."""

    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N)
    valid: Tensor  # (B, N)
    features: Tensor  # (B, N, _FEATURE_COUNT)
    detr_scores: Tensor  # (B, N): DETR's probability of this label in this box


def build_rescorer_inputs(
    candidates: Candidates, detr: DetrDetections, synonyms: Tensor, is_coco_class: Tensor
) -> RescorerInputs:
    """Compute the features. Their order and scales are part of the checkpoint format."""
    boxes, labels, valid, is_from_detr, peak_scores, quality, probabilities = candidates
    dense_scores = (peak_scores * quality).sqrt() * valid
    label_probability = probabilities.gather(2, labels[..., None])[..., 0]
    synonym_probability = (probabilities * F.embedding(labels, synonyms)).sum(-1)
    iou, same_label = compute_pairwise_iou(boxes, boxes), labels[..., None] == labels[:, None]
    agreement = detr.compute_agreement(boxes)
    detr_scores = (agreement * gather_rows(detr.scores.mT, labels)).amax(-1)
    synonym_scores = gather_rows(detr.synonym_scores.mT, labels)
    in_coco = is_coco_class[labels]

    # Annotators label the largest few objects of a class, so a box is compared with its peers.
    scores, areas = torch.where(in_coco, detr_scores, dense_scores), compute_area(boxes)
    indices = torch.arange(boxes.shape[1], device=boxes.device)
    peers = same_label & (indices[:, None] != indices) & valid[:, None]
    peer_scores = peers * scores[:, None]
    better_peers = peers & (scores[:, None] > scores[..., None])
    containment = compute_pairwise_containment(boxes, boxes)
    features = [
        *(2 * peak_scores, _scale_log(peak_scores), 2 * quality, _scale_log(quality)),
        *(label_probability, _scale_log(label_probability), _scale_log(synonym_probability)),
        2 * dense_scores,
        2 * (((iou > 0.5) & ~same_label) * dense_scores[:, None]).amax(-1),
        2 * ((same_label * dense_scores[:, None]).amax(-1) - dense_scores),
        *(is_from_detr.float(), in_coco.float()),
        *(detr_scores, _scale_log(1.001 - detr_scores.clamp(max=1))),
        (agreement * synonym_scores).amax(-1),
        (agreement * detr.scores.sum(-1)[:, None]).amax(-1),
        synonym_scores.amax(-1),
        peer_scores.sum(-1).log1p(),
        (peer_scores * (areas[:, None] > areas[..., None])).sum(-1).log1p(),
        *((better_peers * overlap).amax(-1) for overlap in (2 * iou, containment, containment.mT)),
        *_compute_container_features(boxes, labels, detr),
    ]
    return RescorerInputs(boxes, labels, valid, torch.stack(features, dim=-1), detr_scores)


def _compute_container_features(
    boxes: Tensor, labels: Tensor, detr: DetrDetections
) -> list[Tensor]:
    """Describe the DETR object of another class that contains each box, as a person a shirt."""
    query_scores, areas = detr.scores.amax(-1)[:, None], compute_area(detr.boxes)
    other_label = detr.scores.argmax(-1)[:, None] != labels[..., None]
    containment = compute_pairwise_containment(boxes, detr.boxes) * query_scores * other_label
    containment = containment * (containment > 0.4)
    indices = (containment * (0.2 + compute_pairwise_iou(boxes, detr.boxes) ** 0.3)).argmax(-1)
    strength = containment.gather(2, indices[..., None])[..., 0]
    containers, container_areas = gather_rows(detr.boxes, indices), areas.gather(1, indices)
    size = (containers[..., 2:] - containers[..., :2]).clamp(min=MIN_BOX_SIDE)
    offsets = 2 * ((boxes - containers) / torch.cat([size, size], dim=-1)).clamp(-1, 1)
    larger_count = ((areas[:, None] > container_areas[..., None]) * query_scores).sum(-1)
    features = [*offsets.unbind(-1), 2 * container_areas.sqrt(), larger_count.log1p()]
    return [strength, *(feature * strength for feature in features)]


def _scale_log(probabilities: Tensor) -> Tensor:
    return (probabilities + 1e-3).log() / 2 + 1


class BoxRescorer(nn.Module):
    """Predicts the probability that an annotator labels a candidate.

    A class that the training images never annotate is scored without its name and without the
    dense heads' features. Training masks both at random for the other classes.
    """

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.name_embeddings = nn.Buffer(torch.zeros(class_count, TEXT_EMBEDDING_WIDTH))
        self.is_annotated = nn.Buffer(torch.ones(class_count))
        # The fraction of certainly present objects that annotators label.
        self.annotation_rate = nn.Buffer(torch.full((1,), 0.5))
        self.name_projection = nn.Linear(TEXT_EMBEDDING_WIDTH, _NAME_WIDTH)
        input_width = _FEATURE_COUNT + BOX_ENCODING_WIDTH + _NAME_WIDTH + 1
        self.ensemble = nn.ModuleList(
            build_mlp(input_width, _HIDDEN_WIDTH, _HIDDEN_WIDTH, 1, dropout=0.1)
            for _ in range(_ENSEMBLE_SIZE)
        )

    @disable_autocast
    def compute_logits(self, inputs: RescorerInputs, class_mask: Tensor) -> Tensor:
        """Return (B, N, _ENSEMBLE_SIZE). ``class_mask`` (B, N) is 0 where the class is masked."""
        mask = class_mask[..., None]
        names = F.embedding(inputs.labels, self.name_projection(self.name_embeddings))
        dense_features = inputs.features[..., :_DENSE_FEATURE_COUNT] * mask
        other_features = inputs.features[..., _DENSE_FEATURE_COUNT:]
        parts = [dense_features, other_features, encode_boxes(inputs.boxes), names * mask, mask]
        features = torch.cat(parts, dim=-1)
        return torch.cat([member(features) for member in self.ensemble], dim=-1) - 3

    def forward(self, inputs: RescorerInputs) -> tuple[Tensor, Tensor]:
        """Return the object scores and the ranking scores (B, N).

        The probability of presence is that of annotation divided by the annotation rate (Elkan
        and Noto 2008), with tanh to keep it below 1.
        """
        logits = self.compute_logits(inputs, self.is_annotated[inputs.labels])
        ranking_scores = logits.mean(-1).sigmoid() * inputs.valid
        # DETR was trained on complete labels, but is overconfident at medium scores.
        detr_scores = inputs.detr_scores**6 * inputs.valid
        object_scores = torch.maximum((ranking_scores / self.annotation_rate).tanh(), detr_scores)
        return object_scores, ranking_scores
