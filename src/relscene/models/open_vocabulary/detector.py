"""A class-agnostic detector over frozen features, and the cascade that other detectors share.

A convolutional neck proposes boxes at four scales, DETR's best boxes join them, and a cascade of
attention layers refines them all.

Shapes: B images, G cells along a side, K anchor scales, Q queries, N extra boxes, D width.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models import box_ops
from relscene.models.coco import COCO_ID_COUNT
from relscene.models.layers import (
    BOX_ENCODING_WIDTH,
    argsort_descending,
    build_mlp,
    encode_boxes,
    encode_positions,
    gather_rows,
    get_cell_centers,
    pool_boxes,
)
from relscene.models.open_vocabulary.config import ANCHOR_SCALES, OpenVocabularyConfig

_SAMPLE_SIDE, _SAMPLE_MARGIN, _SAMPLE_WIDTH = 6, 1.3, 24
_HEAD_COUNT = 4
_PROPOSAL_NMS_IOU, _CANDIDATES_PER_PROPOSAL = 0.5, 4


class BackboneOutputs(NamedTuple):
    """What the heads read of the backbones, in fp32."""

    dino_tokens: Tensor  # (B, 1 + G * G, channels), the class token first
    region_tokens: Tensor  # (B, T, channels): a projection maps their means to the text space
    image_embedding: Tensor  # (B, channels), in the text space
    colors: Tensor  # (B, 3, H, W): a thumbnail
    # Closed-vocabulary detections, which vote on names. DETR's last class is "no object".
    vote_probabilities: Tensor  # (B, queries, classes)
    vote_boxes: Tensor  # (B, queries, 4)


class DetectorOutputs(NamedTuple):
    """The last N rows of ``boxes``, ``states`` and each of ``stage_boxes`` are extra boxes."""

    feature_map: Tensor  # (B, D, G, G)
    proposal_logits: Tensor  # (B, K, G * G), by anchor scale or heatmap class
    stage_boxes: list[Tensor]  # each (B, Q + N, 4): the proposals, then each refinement
    boxes: Tensor  # (B, Q + N, 4): the last stage's, detached and clipped to the image
    states: Tensor  # (B, Q + N, D)
    anchor_boxes: Tensor | None = None  # (B, K * G * G, 4)
    query_classes: Tensor | None = None  # (B, Q): the heatmap that proposed each query


def sample_boxes(maps: Tensor, boxes: Tensor, margin: float) -> Tensor:
    """Sample maps (B, C, H, W) on a lattice over boxes (B, N, 4) -> (B, N, C * points)."""
    center, size = box_ops.to_center_size(boxes)
    lattice = (get_cell_centers(_SAMPLE_SIDE, boxes.device) - 0.5) * margin
    grid = 2 * (center[:, :, None] + size[:, :, None] * lattice) - 1
    return F.grid_sample(maps.float(), grid, align_corners=False).transpose(1, 2).flatten(2)


def get_sample_width(channel_count: int) -> int:
    """Return the output width of ``sample_boxes``."""
    return channel_count * _SAMPLE_SIDE**2


def to_feature_map(tokens: Tensor, side: int) -> Tensor:
    """(B, side * side, C) -> (B, C, side, side)."""
    return torch.unflatten(tokens.mT, 2, (side, side))


def apply_box_deltas(center: Tensor, size: Tensor, deltas: Tensor) -> Tensor:
    """Shift and scale boxes by relative ``deltas`` (..., 4), in fp32."""
    shift, log_scale = deltas.float().chunk(2, dim=-1)
    return box_ops.to_corners(
        center + 0.2 * shift * size, size * (0.4 * log_scale).clamp(-3, 3).exp()
    )


class ConvBlock(nn.Module):
    """A ConvNeXt block with row and column context, for regions that span the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.rows, self.columns = nn.Linear(width, width), nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.mlp = build_mlp(width, 2 * width, width)

    def forward(self, cells: Tensor) -> Tensor:
        """(B, G, G, D) -> (B, G, G, D)."""
        local = self.depthwise(cells.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        context = self.rows(cells.mean(2, keepdim=True)) + self.columns(cells.mean(1, keepdim=True))
        output: Tensor = cells + self.mlp(self.norm(local + 0.3 * context))
        return output


class RegionLayer(nn.Module):
    """Reads each box from the feature map, then lets it attend to the detector's own queries."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.reduce = nn.Conv2d(width, _SAMPLE_WIDTH, 1)
        input_width = get_sample_width(_SAMPLE_WIDTH) + 2 * width + BOX_ENCODING_WIDTH + 2
        self.region = nn.Linear(input_width, width)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projection, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.overlap_bias = nn.Linear(3, _HEAD_COUNT)
        self.mlp = build_mlp(width, 2 * width, width, dropout=dropout)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, states: Tensor, boxes: Tensor, feature_map: Tensor, votes: Tensor, key_count: int
    ) -> Tensor:
        """states (B, Q + N, D), their boxes and DETR's ``votes`` for them -> new states."""
        inputs = [
            sample_boxes(self.reduce(feature_map), boxes, _SAMPLE_MARGIN),
            pool_boxes(feature_map, boxes, feature_map.shape[-1]),
            encode_boxes(boxes),
            votes,
        ]
        states = states + self.dropout(self.region(torch.cat(inputs, dim=-1)))
        query, key, value = (
            part.unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
            for part in self.projection(self.attention_norm(states)).chunk(3, dim=-1)
        )
        key_boxes = boxes[:, :key_count]
        intersection = box_ops.compute_intersection(boxes[:, :, None], key_boxes[:, None])
        area = box_ops.compute_area(boxes) + 1e-6
        inside, holds = intersection / area[..., None], intersection / area[:, None, :key_count]
        overlaps = torch.stack([inside, holds, inside * holds], dim=-1)
        bias = self.overlap_bias(4 * overlaps).permute(0, 3, 1, 2)
        logits = query @ key[:, :, :key_count].transpose(2, 3) * query.shape[-1] ** -0.5 + bias
        attended = logits.softmax(-1) @ value[:, :, :key_count]
        states = states + self.dropout(self.output(attended.transpose(1, 2).flatten(2)))
        output: Tensor = states + self.mlp(self.mlp_norm(states))
        return output


class CascadeDetector(nn.Module):
    """Builds a feature map, refines proposals on it and gives each a state. Subclasses propose."""

    def __init__(self, config: OpenVocabularyConfig, layer_count: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.channel_dropout = nn.Dropout1d(config.dropout)
        self.dino_stem = nn.Linear(config.dino_channel_count, width)
        self.blocks = nn.Sequential(*(ConvBlock(width) for _ in range(config.block_count)))
        self.map_norm, self.norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.layers = nn.ModuleList(RegionLayer(width, config.dropout) for _ in range(layer_count))
        self.box_heads = nn.ModuleList(_build_box_head(width, 4) for _ in range(layer_count - 1))

    def apply_stem(self, stem: nn.Linear, tokens: Tensor) -> Tensor:
        """(B, T, channels) -> (B, T, D), with channel dropout in training."""
        output: Tensor = stem(self.channel_dropout(tokens.mT).mT if self.training else tokens)
        return output

    def encode_cells(self, dino: Tensor, other: Tensor | None = None) -> Tensor:
        """DINOv2's tokens (B, 1 + G * G, D) and ``other`` cells (B, G * G, D) -> (B, D, G, G)."""
        side, cells = self.config.grid_side, dino[:, 1:] + 0.3 * dino[:, :1]
        positions = encode_positions(get_cell_centers(side, dino.device), self.config.width)
        cells = (cells if other is None else cells + other) + 0.5 * positions
        feature_map: Tensor = self.map_norm(self.blocks(cells.unflatten(1, (side, side))))
        return feature_map.permute(0, 3, 1, 2)

    def refine_boxes(
        self,
        feature_map: Tensor,
        boxes: Tensor,
        extra_boxes: Tensor | None,
        vote: Callable[[Tensor], Tensor],
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return each stage's boxes, the final boxes and their states.

        ``extra_boxes`` (B, N, 4) are never moved, and do not affect the other queries. ``vote``
        maps boxes to the evidence (B, Q + N, D + 2) of their classes.
        """
        key_count = boxes.shape[1]
        if extra_boxes is not None:
            boxes = torch.cat([boxes, extra_boxes], dim=1)
        stage_boxes, states = [boxes], boxes.new_zeros(1, 1, self.config.width)
        for index, layer in enumerate(self.layers):
            boxes = stage_boxes[-1].detach().clamp(0, 1)
            states = layer(states, boxes, feature_map, vote(boxes), key_count)
            if index < len(self.box_heads):
                deltas = self.box_heads[index](self.norm(states[:, :key_count]))
                moved = apply_box_deltas(*box_ops.to_center_size(boxes[:, :key_count]), deltas)
                stage_boxes.append(
                    moved if extra_boxes is None else torch.cat([moved, extra_boxes], dim=1)
                )
        return stage_boxes, boxes, self.norm(states)


def _build_box_head(width: int, output_width: int) -> nn.Sequential:
    head = build_mlp(width, width, output_width)
    for parameter in head[-1].parameters():
        nn.init.zeros_(parameter)
    return head


class AnchorDetector(CascadeDetector):
    """Proposes class-agnostic boxes from DINOv2's and SigLIP's tokens, and adds DETR's."""

    def __init__(self, config: OpenVocabularyConfig) -> None:
        super().__init__(config, layer_count=3)
        self.siglip_stem = nn.Linear(2 * config.siglip_width, config.width)
        self.anchor_head = _build_box_head(config.width, 5 * len(ANCHOR_SCALES))
        self.detr_classes = nn.Linear(COCO_ID_COUNT, config.width)

    def forward(
        self, features: BackboneOutputs, siglip_tokens: Tensor, extra_boxes: Tensor | None
    ) -> DetectorOutputs:
        """``siglip_tokens`` (B, T, channels) are those of an intermediate layer."""
        feature_map = self.build_feature_map(features, siglip_tokens)
        logits, anchor_boxes, proposals = self.propose_boxes(feature_map)
        confidence = 1 - features.vote_probabilities[..., -1]
        detr_indices = argsort_descending(confidence, self.config.detr_proposal_count)
        boxes = torch.cat([gather_rows(features.vote_boxes, detr_indices), proposals], dim=1)
        refined = self.refine_boxes(feature_map, boxes, extra_boxes, partial(self.vote, features))
        return DetectorOutputs(feature_map, logits, *refined, anchor_boxes=anchor_boxes)

    def build_feature_map(self, features: BackboneOutputs, siglip_tokens: Tensor) -> Tensor:
        """Fuse DINOv2's and SigLIP's tokens on DINOv2's grid -> (B, D, G, G)."""
        config, side = self.config, self.config.grid_side
        layers = siglip_tokens, features.region_tokens
        normalized = [F.layer_norm(item, (config.siglip_width,)) for item in layers]
        dino = self.apply_stem(self.dino_stem, features.dino_tokens)
        siglip = self.apply_stem(self.siglip_stem, torch.cat(normalized, dim=-1))
        siglip = to_feature_map(siglip, config.siglip_grid_side)
        siglip = F.interpolate(siglip, (side, side), mode="bilinear").flatten(2).transpose(1, 2)
        return self.encode_cells(dino, siglip)

    def propose_boxes(self, feature_map: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return every anchor's logit and box, and the best boxes after NMS."""
        side = self.config.grid_side
        outputs = self.anchor_head(feature_map.flatten(2).transpose(1, 2)).float()
        outputs = outputs.unflatten(2, (len(ANCHOR_SCALES), 5)).transpose(1, 2)
        logits = outputs[..., 4] - 3
        scales = torch.stack([torch.full_like(logits[0, 0, :1], s) for s in ANCHOR_SCALES])
        centers = get_cell_centers(side, logits.device)
        boxes = apply_box_deltas(centers, scales[..., None], outputs[..., :4]).flatten(1, 2)
        heatmap = logits.unflatten(2, (side, side))
        # Penalties instead of masks keep the runners-up, for crowded images.
        is_dominated = F.max_pool2d(heatmap, 3, stride=1, padding=1) > heatmap
        ranking, count = (
            (heatmap - 0.5 * is_dominated.float()).flatten(1),
            self.config.proposal_count,
        )
        order = argsort_descending(ranking, min(_CANDIDATES_PER_PROPOSAL * count, ranking.shape[1]))
        candidates = gather_rows(boxes, order).detach()
        is_kept = box_ops.approximate_nms_mask(candidates, _PROPOSAL_NMS_IOU)
        indices = argsort_descending(gather_rows(ranking, order) + 10 * is_kept.float(), count)
        return logits, boxes, gather_rows(candidates, indices)

    def vote(self, features: BackboneOutputs, boxes: Tensor) -> Tensor:
        """Summarize the DETR detections that coincide with each box -> (B, Q + N, D + 2)."""
        iou = box_ops.compute_pairwise_iou(boxes, features.vote_boxes)
        support = iou.square().square() * (1.02 - features.vote_probabilities[:, None, :, -1])
        weights = support / (support.sum(-1, keepdim=True) + 0.05)
        classes = self.detr_classes(4 * weights @ features.vote_probabilities)
        summary = torch.stack([3 * support.amax(-1), 2 * iou.amax(-1)], dim=-1)
        return torch.cat([classes, summary], dim=-1)
