"""The dense detector: a frozen DETR and an ensemble of dense heads, merged by a rescorer.

Shapes: B images, N boxes, Q DETR queries, C classes.
"""

from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import AreaView
from relscene.models.backbones.base import FLIPPED_PREFIX
from relscene.models.backbones.detr import DETR, DetrBackbone, DetrConfig, DetrHeads
from relscene.models.backbones.dinov2 import DINOV2, PATCH_SIZE, Dinov2Backbone
from relscene.models.base import Features
from relscene.models.box_ops import assign_nms_clusters, flip_boxes
from relscene.models.coco import build_coco_mapping
from relscene.models.config import Config, Count, Depth, ImageSide, Width
from relscene.models.detectors.base import Detections, Detector, FeatureMaps
from relscene.models.detectors.dense_head import DenseHead, DenseMaps, RefinedBoxes, find_peaks
from relscene.models.detectors.rescorer import (
    MIN_BOX_SIDE,
    BoxRescorer,
    Candidates,
    DetrDetections,
    RescorerInputs,
    build_rescorer_inputs,
)
from relscene.models.layers import (
    Tensors,
    argsort_descending,
    disable_autocast,
    encode_one_hot,
    gather_rows,
)
from relscene.structures.vocabulary import Vocabulary, build_synonym_matrix

_NMS_IOU, _MIN_DETR_SCORE = 0.55, 0.08

type _Ensemble = list[tuple[DenseHead, DenseMaps]]


class FrozenConfig(Config):
    """The frozen backbones and their input sizes."""

    detr: Pretrained = DETR
    detr_pixels: Annotated[int, Field(ge=32**2, le=4096**2)] = 384 * 512
    detr_width: Width = 256
    detr_architecture: DetrConfig = DetrConfig()
    dino: Pretrained = DINOV2
    dino_side: ImageSide = 336
    dino_layers: Annotated[tuple[Depth, ...], Field(min_length=1)] = (6, 9, 12)
    dino_width: Width = 384

    @property
    def grid_size(self) -> int:
        """Cells along one side of the feature map."""
        return self.dino_side // PATCH_SIZE

    @property
    def channels(self) -> int:
        """Channels of the feature map."""
        return self.dino_width * len(self.dino_layers)

    def build_dinov2(self, *, flip: bool = False) -> Dinov2Backbone:
        """Return the DINOv2 backbone, with random weights."""
        settings = self.dino_side, self.dino_layers, self.dino, self.dino_width
        return Dinov2Backbone(*settings, flip=flip)


class DenseConfig(Config):
    """The dense heads' sizes, and the number of boxes after each step."""

    kind: Literal["dense"] = "dense"
    frozen: FrozenConfig = FrozenConfig()
    members: Annotated[int, Field(ge=2, le=16)] = 3
    width: Width = 128
    dilations: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=32)] = (1, 2, 4)
    proposals: Count = 100
    detections: Count = 40
    flip: bool = Field(default=False, alias="mirror")  # test-time augmentation

    @property
    def channels(self) -> int:
        """Channels of the feature map."""
        return self.frozen.channels


class DenseDetector(Detector):
    """Member i of the ensemble is trained on every fold except fold i."""

    def __init__(self, config: DenseConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, self.fold_count, frozen = config, config.members, config.frozen
        class_count = len(vocabulary.objects)
        sizes = frozen.channels, frozen.dino_width, frozen.grid_size, config.width
        self.members = nn.ModuleList(
            DenseHead(*sizes, config.dilations, class_count) for _ in range(config.members)
        )
        self.rescorer = BoxRescorer(class_count)
        self.detr_heads = DetrHeads(frozen.detr, frozen.detr_width)
        # (92, C): the fraction of each COCO id's probability that goes to each class.
        self.coco_mapping = nn.Buffer(build_coco_mapping(vocabulary))
        synonyms = torch.from_numpy(build_synonym_matrix(vocabulary.objects))
        self.synonyms = nn.Buffer(synonyms, persistent=False)

    def build_backbones(self) -> nn.ModuleDict:
        frozen, flip = self.config.frozen, self.config.flip
        view = AreaView(pixel_count=frozen.detr_pixels)
        detr = DetrBackbone(
            view, frozen.detr, frozen.detr_architecture, frozen.detr_width, flip=flip
        )
        return nn.ModuleDict({"detr": detr, "dino": frozen.build_dinov2(flip=flip)})

    def get_feature_maps(self, features: Features) -> FeatureMaps:
        tokens, side = features["dinov2_tokens"].float(), self.config.frozen.grid_size
        extents = tokens.new_full((tokens.shape[0], 4), side)
        return FeatureMaps(tokens[:, 1:].unflatten(1, (side, side)), extents)

    def detect_objects(self, features: Features, folds: Tensor | None = None) -> Detections:
        detections = self._select_detections(self.find_candidates(features, folds))
        if not self.config.flip or folds is not None:
            return detections
        names = "detr_states", "dinov2_tokens"
        flipped = {name: features[FLIPPED_PREFIX + name] for name in names}
        flipped_detections = self._select_detections(self.find_candidates(flipped))
        boxes = flip_boxes(flipped_detections.boxes)
        return merge_detections(detections, flipped_detections._replace(boxes=boxes))

    def classify_boxes(
        self, features: Features, boxes: Tensor, folds: Tensor | None = None
    ) -> Tensor:
        return self._run_members(self._classify_boxes, features, folds, boxes)[0]

    def find_candidates(self, features: Features, folds: Tensor | None = None) -> RescorerInputs:
        """Return the boxes of both detectors after NMS."""
        return RescorerInputs(*self._run_members(self._find_candidates, features, folds))

    @disable_autocast
    def decode_detr(self, states: Tensor) -> DetrDetections:
        """Map DETR's states (B, Q, D) to boxes and scores of the model's classes."""
        probabilities, boxes = self.detr_heads(states)
        scores = probabilities @ self.coco_mapping
        return DetrDetections(boxes, scores, scores @ self.synonyms.float())

    def _run_members(
        self,
        function: Callable[..., Tensors],
        features: Features,
        folds: Tensor | None,
        *inputs: Tensor,
    ) -> Tensors:
        """Call ``function(ensemble, detr, *inputs)`` with all members, or with each fold's."""

        def run_subset(members: list[nn.Module], rows: Tensor | slice) -> Tensors:
            tokens = features["dinov2_tokens"][rows].float()
            ensemble = [(member, member(tokens)) for member in members]
            detr = self.decode_detr(features["detr_states"][rows])
            return function(ensemble, detr, *(tensor[rows] for tensor in inputs))

        if folds is None:
            return run_subset(list(self.members), slice(None))
        results = [run_subset([self.members[f]], folds == f) for f in sorted(set(folds.tolist()))]
        order = folds.argsort(stable=True).argsort()
        return tuple(torch.cat(outputs)[order] for outputs in zip(*results, strict=True))

    @disable_autocast
    def _classify_boxes(self, ensemble: _Ensemble, detr: DetrDetections, boxes: Tensor) -> Tensors:
        labels = torch.zeros_like(boxes[..., 0], dtype=torch.long)
        dense = _refine_boxes(ensemble, boxes, labels).class_logits.softmax(-1)
        agreement = detr.compute_agreement(boxes) * detr.scores.sum(-1)[:, None]
        # DETR has no "desk" or "van", so near-synonyms share its vote.
        votes = gather_rows(detr.scores + 0.5 * detr.synonym_scores, agreement.argmax(-1))
        votes = votes * (dense + 1e-3).sqrt()
        votes = votes / (votes.sum(-1, keepdim=True) + 1e-9)
        detr_weight = 0.8 * agreement.amax(-1, keepdim=True)
        return ((1 - detr_weight) * dense + detr_weight * votes,)

    @disable_autocast
    def _find_candidates(self, ensemble: _Ensemble, detr: DetrDetections) -> Tensors:
        dense_boxes, dense_labels, peak_scores = _propose_boxes(ensemble, self.config.proposals)
        synonym_scores, class_count = detr.synonym_scores, detr.scores.shape[2]
        support = torch.maximum(detr.scores, 0.2 * synonym_scores * (synonym_scores > 0.5))
        support = support.flatten(1)
        indices = argsort_descending(support, min(self.config.proposals * 2 // 3, support.shape[1]))
        boxes = torch.cat([gather_rows(detr.boxes, indices // class_count), dense_boxes], dim=1)
        labels = torch.cat([indices % class_count, dense_labels], dim=1)
        support, zeros = support.gather(1, indices), torch.zeros_like(peak_scores)
        detr_scores = torch.cat([synonym_scores.flatten(1).gather(1, indices), zeros], dim=1)
        peak_scores = torch.cat([torch.zeros_like(support), peak_scores], dim=1)
        is_from_detr = torch.cat([torch.ones_like(support), zeros], dim=1) > 0
        valid = torch.cat([support, zeros + 1], dim=1) > _MIN_DETR_SCORE

        _, quality_logits, class_logits = _refine_boxes(ensemble, boxes, labels)
        quality = quality_logits.sigmoid()
        dense_priority = (quality * peak_scores.clamp(min=0.1)).sqrt()
        priority = torch.where(detr_scores > 0.5, 1 + detr_scores + quality, dense_priority)
        order = argsort_descending(priority)
        fields = boxes, labels, valid, is_from_detr, peak_scores, quality, class_logits.softmax(-1)
        candidates = Candidates(*(gather_rows(field, order) for field in fields))
        clusters = assign_nms_clusters(*candidates[:3], _NMS_IOU).float()
        min_sides = (candidates.boxes[..., 2:] - candidates.boxes[..., :2]).amin(-1)
        candidates = candidates._replace(
            valid=(clusters.amax(-1) > 0) & (min_sides > MIN_BOX_SIDE),
            peak_scores=(clusters * candidates.peak_scores[:, None]).amax(-1),
        )
        is_coco_class = self.coco_mapping.amax(0) > 0.5
        return build_rescorer_inputs(candidates, detr, self.synonyms.float(), is_coco_class)

    def _select_detections(self, candidates: RescorerInputs) -> Detections:
        object_scores, ranking_scores = self.rescorer(candidates)
        count = min(self.config.detections, ranking_scores.shape[1])
        indices = argsort_descending(ranking_scores, count)
        fields = candidates.boxes, candidates.labels, object_scores, ranking_scores
        boxes, labels, object_scores, ranking_scores = (gather_rows(x, indices) for x in fields)
        probabilities = encode_one_hot(labels, self.coco_mapping.shape[1])
        return Detections(boxes, probabilities, object_scores, ranking_scores)


def _average(tensors: list[Tensor] | Tensors) -> Tensor:
    return sum(tensors[1:], tensors[0]) / len(tensors)


def _refine_boxes(ensemble: _Ensemble, boxes: Tensor, labels: Tensor) -> RefinedBoxes:
    outputs = [member.refine_boxes(maps, boxes, labels) for member, maps in ensemble]
    return RefinedBoxes(*map(_average, zip(*outputs, strict=True)))


def _propose_boxes(ensemble: _Ensemble, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes, labels and scores of the mean heatmap's ``count`` highest peaks."""
    heatmap = _average([maps.heatmap for _, maps in ensemble])
    side, (cells, labels) = heatmap.shape[2], find_peaks(heatmap, count)
    # The 3 x 3 neighborhood of a peak votes on its box.
    offsets = torch.arange(9, device=cells.device)
    rows = (cells[..., None] // side + offsets // 3 - 1).clamp(0, side - 1)
    columns = (cells[..., None] % side + offsets % 3 - 1).clamp(0, side - 1)
    voter_cells = (rows * side + columns).flatten(1)
    voter_labels = labels[..., None].expand(-1, -1, 9).flatten(1)
    logits = heatmap.flatten(1).gather(1, voter_labels * side**2 + voter_cells)
    logits = logits.unflatten(1, (-1, 9))
    votes = [member.regress_boxes(maps, voter_cells, voter_labels) for member, maps in ensemble]
    boxes = (_average(votes).unflatten(1, (-1, 9)) * (3 * logits).softmax(-1)[..., None]).sum(2)
    boxes = _refine_boxes(ensemble, boxes.clamp(0, 1), labels).boxes
    return boxes.clamp(0, 1), labels, logits[..., 4].sigmoid()


@disable_autocast
def merge_detections(first: Detections, second: Detections) -> Detections:
    """Average the objects that both have, and halve the others' ranking scores."""
    fields = [torch.cat([first[index], second[index]], dim=1) for index in range(4)]  # type: ignore[list-item]
    order = argsort_descending(fields[3])
    boxes, probabilities, object_scores, ranking_scores = (gather_rows(x, order) for x in fields)
    clusters = assign_nms_clusters(boxes, probabilities.argmax(-1), ranking_scores > 0, _NMS_IOU)
    weights = clusters * ranking_scores[:, None]
    indices = argsort_descending(weights.sum(-1), first.boxes.shape[1])
    weights = gather_rows(weights, indices)
    totals = weights.sum(-1)
    weights = weights / totals[..., None].clamp(min=1e-12)
    return Detections(
        weights @ boxes,
        gather_rows(probabilities, indices),
        (weights * object_scores[:, None]).sum(-1).clamp(max=1),
        (totals / 2).clamp(max=1),
    )
