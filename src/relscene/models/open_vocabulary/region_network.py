"""The open-vocabulary network's object detection, which the closed-vocabulary models share.

Shapes: B images, Q queries, N objects.
"""

from functools import cache, partial, reduce

import torch
from torch import Tensor, nn

from relscene.checkpoints.metadata import AreaView, SquareView, View
from relscene.checkpoints.text_embeddings import TEXT_LENGTH, embed_texts
from relscene.models import box_ops
from relscene.models.backbones import siglip
from relscene.models.backbones.base import FLIPPED_PREFIX
from relscene.models.backbones.detr import DetrBackbone, DetrHeads
from relscene.models.backbones.dinov2 import Dinov2Backbone
from relscene.models.backbones.dinov2_thumbnail import Dinov2ThumbnailBackbone
from relscene.models.base import Features
from relscene.models.graph_spec import GraphSpec
from relscene.models.layers import argsort_descending, disable_autocast, gather_rows
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.models.open_vocabulary.detector import (
    AnchorDetector,
    BackboneOutputs,
    DetectorOutputs,
)
from relscene.models.open_vocabulary.heads import RegionHead
from relscene.models.open_vocabulary.heatmap_detector import (
    HeatmapDetector,
    build_embedding_projection,
)
from relscene.models.open_vocabulary.view_merging import ViewDetections, merge_flipped_view
from relscene.structures.boxes import Floats
from relscene.text.name_tables import TextEncoder

_REGION_NMS_IOU, _VOTING_IOU, _OBJECT_NMS_IOU = 0.7, 0.55, 0.5
_LABELS_PER_REGION = 2


def build_backbones(config: OpenVocabularyConfig) -> nn.ModuleDict:
    """Return DETR, DINOv2 and SigLIP, or DINOv2 alone, with random weights."""
    dino = config.dino_side, config.dino_layers, config.dino, config.dino_width
    if config.heatmap_names:
        return nn.ModuleDict({"dino": Dinov2ThumbnailBackbone(*dino)})
    detr_view: View = SquareView(side=config.detr_side)
    if config.detr_pixel_count:
        detr_view = AreaView(pixel_count=config.detr_pixel_count)
    return nn.ModuleDict(
        {
            "detr": DetrBackbone(detr_view, config.detr, config.detr_config, config.detr_width),
            "dino": Dinov2Backbone(*dino, flip=config.flip),
            "siglip": siglip.SiglipBackbone(
                config.siglip_side,
                config.siglip,
                config.siglip_width,
                config.siglip_layer_count,
                flip=config.flip,
            ),
        }
    )


class RegionNetwork(nn.Module):
    """Finds, embeds and selects regions. A subclass sets ``config``, then adds the modules."""

    config: OpenVocabularyConfig

    def add_region_modules(self) -> None:
        """Create the detector and the region head."""
        config = self.config
        self.siglip_projection: nn.Module
        self.detector: AnchorDetector | HeatmapDetector
        if config.heatmap_names:
            self.siglip_projection = build_embedding_projection(config)
            self.detector = HeatmapDetector(config)
        else:
            self.detr_heads = DetrHeads(config.detr, config.detr_width)
            self.siglip_projection = siglip.SiglipProjection(config.siglip, config.siglip_width)
            self.detector = AnchorDetector(config)
        # Logits that a box is present, mentioned in a caption, labeled natively, and tight.
        self.box_scores = nn.Sequential(nn.Dropout(config.dropout), nn.Linear(config.width, 4))
        self.region_head = RegionHead(config, len(config.names.native_objects))

    def create_text_encoder(self) -> TextEncoder:
        """Return SigLIP's text encoder, which loads only if a text is not cached."""
        load_graph = cache(partial(build_text_graph, self.config))

        def encode_tokens(token_embeddings: Floats) -> Floats:
            vectors: Floats = load_graph().module(torch.from_numpy(token_embeddings)).numpy()
            return vectors

        return partial(embed_texts, source=self.config.siglip_text, encode=encode_tokens)

    def detect_regions(
        self, features: Features, extra_boxes: Tensor | None, *, is_flipped: bool = False
    ) -> tuple[BackboneOutputs, DetectorOutputs, Tensor]:
        """Run the detector on one view. The last result is the output of ``score_boxes``."""
        if self.config.heatmap_names:
            outputs, detections = self.detector(features, extra_boxes, self.siglip_projection)
            return outputs, detections, self.score_boxes(detections.states)
        prefix = FLIPPED_PREFIX if is_flipped else ""
        detr_probabilities, detr_boxes = self.detr_heads(features["detr_states"])
        if is_flipped:
            detr_boxes = box_ops.flip_boxes(detr_boxes)
            extra_boxes = None if extra_boxes is None else box_ops.flip_boxes(extra_boxes)
        intermediate, values, pooled, colors = siglip.split_tokens(
            features[f"{prefix}siglip_tokens"], self.config.siglip_grid_side
        )
        outputs = BackboneOutputs(
            *(features[f"{prefix}dinov2_tokens"], values, self.siglip_projection(pooled).float()),
            *(colors, detr_probabilities, detr_boxes),
        )
        detections = self.detector(outputs, intermediate, extra_boxes)
        return outputs, detections, self.score_boxes(detections.states)

    def score_boxes(self, states: Tensor) -> Tensor:
        """Return the logits (B, Q, 4) that ``decode_box_logits`` reads."""
        logits: Tensor = self.box_scores(states).float() - 1.5
        return logits

    def detect_views(self, features: Features, extra_boxes: Tensor | None) -> ViewDetections:
        count, views = self.config.query_count, []
        for is_flipped in (False, True) if self.config.flip else (False,):
            outputs, found, logits = self.detect_regions(
                features, extra_boxes, is_flipped=is_flipped
            )
            queries = (item[:, :count] for item in (found.boxes, found.states, logits))
            extra_states = None if extra_boxes is None else found.states[:, count:]
            views.append(ViewDetections._make([outputs, found.feature_map, *queries, extra_states]))
        return reduce(merge_flipped_view, views)

    @disable_autocast
    def select_regions(
        self, detections: ViewDetections, is_native: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the boxes, states, presence and ranking scores of the best distinct regions.

        Each query that survives class-agnostic NMS is averaged with the queries that overlap it.
        """
        boxes = detections.boxes
        presence, builtin_ranking, native_ranking = decode_box_logits(detections.box_logits)
        ranking = torch.lerp(builtin_ranking, native_ranking, is_native)
        priority = ranking * detections.box_logits[..., 3].sigmoid().square()
        order = argsort_descending(priority)
        is_kept = box_ops.compute_nms_mask(
            gather_rows(boxes, order), order * 0, order >= 0, _REGION_NMS_IOU
        )
        best = argsort_descending(gather_rows(ranking, order) * is_kept, self.config.region_count)
        indices, is_kept = gather_rows(order, best), gather_rows(is_kept.float(), best)
        iou = box_ops.compute_pairwise_iou(gather_rows(boxes, indices), boxes)
        weights = (iou - _VOTING_IOU).clamp(min=0) * priority[:, None]
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=1e-12)
        scores = weights @ torch.stack([presence, ranking], dim=-1) * is_kept[..., None]
        return weights @ boxes, weights @ detections.states.float(), scores[..., 0], scores[..., 1]

    def _select_objects(
        self, boxes: Tensor, group_probabilities: Tensor, ranking: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each object's region, group of names and that group's probability."""
        confidence, groups = (
            item.flatten(1) for item in group_probabilities.topk(_LABELS_PER_REGION)
        )
        scores = confidence * ranking[..., None].expand(-1, -1, _LABELS_PER_REGION).flatten(1)
        order = argsort_descending(scores)
        scores, groups = gather_rows(scores, order), gather_rows(groups, order)
        boxes = gather_rows(boxes, order // _LABELS_PER_REGION)
        scores = scores * box_ops.compute_nms_mask(boxes, groups, scores > 0, _OBJECT_NMS_IOU)
        best = argsort_descending(scores, self.config.object_count)
        indices, is_kept = gather_rows(order, best), gather_rows(scores, best) > 0
        confidence = gather_rows(confidence, indices) * is_kept
        return indices // _LABELS_PER_REGION, gather_rows(groups, best) * is_kept, confidence


def build_text_graph(config: OpenVocabularyConfig) -> GraphSpec:
    """Return the graph from ``token_embeddings`` (B, T, E) to unit-length ``embeddings`` (B, E)."""
    width = config.siglip_width
    encoder = siglip.SiglipTextEncoder(config.siglip_text, width, config.siglip_layer_count)
    encoder.load_pretrained()
    return GraphSpec(
        encoder.eval(),
        lambda inputs: {"embeddings": encoder(inputs["token_embeddings"])},
        {"token_embeddings": torch.zeros(1, TEXT_LENGTH, width)},
    )


def decode_box_logits(box_logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the probability of presence, and the ranking scores in built-in and native names."""
    presence, mentioned, native, quality = box_logits.sigmoid().unbind(-1)
    presence = torch.maximum(presence, mentioned)
    return presence, 0.3 * presence + 0.7 * mentioned, native * quality


def sum_by_index(values: Tensor, indices: Tensor) -> Tensor:
    """Add column i of ``values`` (B, N, rows) into column ``indices[i]``, dropping those at -1."""
    columns = indices.clamp(min=0).long().expand_as(values)
    return torch.zeros_like(values).scatter_add(-1, columns, values * (indices >= 0))
