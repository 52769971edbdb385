"""The heads that score regions and pairs of regions against text.

Shapes: B images, N objects, R pairs, C object names, A attributes, P predicates, S label styles,
D width, E embedding width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models import box_ops
from relscene.models.layers import (
    BOX_ENCODING_WIDTH,
    PAIR_ENCODING_WIDTH,
    build_mlp,
    encode_box_pairs,
    encode_boxes,
    gather_rows,
    pool_boxes,
)
from relscene.models.open_vocabulary.config import NATIVE_STYLE, STYLES, OpenVocabularyConfig
from relscene.models.open_vocabulary.detector import (
    BackboneOutputs,
    get_sample_width,
    sample_boxes,
    to_feature_map,
)
from relscene.structures.name_table import NameTable

# Cosines of centered SigLIP embeddings rarely exceed 0.3.
_COSINE_SCALE = 25.0
MASKED_LOGIT = -1e4
RESIDUAL_SCALE = 0.03  # about the size of one entry of a unit embedding


class Regions(NamedTuple):
    """What the heads know of each box."""

    boxes: Tensor  # (B, N, 4)
    states: Tensor  # (B, N, D)
    hidden: Tensor  # (B, N, 2 D)
    embeddings: Tensor  # (B, N, E): an estimate of SigLIP's centered embedding of the crop
    vote_scores: Tensor  # (B, N, classes): the probability of each voting class at this box

    def select(self, indices: Tensor) -> Regions:
        """Return the regions at ``indices`` (B, M)."""
        return Regions(*(gather_rows(field, indices) for field in self))


class TextQuery(nn.Module):
    """Adds a learned query to a zero-shot cosine. Both are products with the names' embeddings."""

    def __init__(self, input_width: int, embedding_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(input_width, embedding_width)
        self.log_scale = nn.Parameter(torch.zeros(1))
        nn.init.zeros_(self.query.weight)
        nn.init.zeros_(self.query.bias)

    def forward(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        """(..., input_width) and (..., E) -> (..., E), whose products with text are logits."""
        scale = _COSINE_SCALE * self.log_scale.exp()
        query: Tensor = self.query(hidden) + scale * embeddings.detach()
        return query


class RegionHead(nn.Module):
    """Embeds each box, and scores its names and attributes."""

    def __init__(self, config: OpenVocabularyConfig, native_count: int) -> None:
        super().__init__()
        self.config, width, embedding_width = config, 2 * config.width, config.siglip_width
        self.encoder = nn.Sequential(
            nn.Dropout(config.dropout),
            nn.Linear(config.width + config.dino_width + embedding_width, width),
            nn.GELU(),
            nn.Dropout(config.dropout),
        )
        self.residual = nn.Linear(width, embedding_width)
        self.names = TextQuery(width, embedding_width)
        self.native_names = nn.Linear(width, native_count + 1)
        # Initialized to the voting classes' text embeddings, so a vote also reaches their synonyms.
        self.detr_names = nn.Parameter(torch.zeros(config.vote_class_count, embedding_width))
        self.color_encoder = build_mlp(get_sample_width(3), 64, 64)
        self.attributes = TextQuery(width + 64, embedding_width)
        for parameter in (*self.residual.parameters(), *self.native_names.parameters()):
            nn.init.zeros_(parameter)

    def forward(
        self, features: BackboneOutputs, boxes: Tensor, states: Tensor, project: nn.Module
    ) -> Regions:
        """``project`` maps pooled ``region_tokens`` to the text space."""
        config = self.config
        values = to_feature_map(features.region_tokens, config.region_grid_side)
        pooled = pool_boxes(values, boxes, config.region_grid_side)
        zero_shot = F.normalize(project(pooled).float(), dim=-1)
        dino_map = to_feature_map(
            features.dino_tokens[:, 1:, -config.dino_width :], config.grid_side
        )
        inputs = [states, pool_boxes(dino_map, boxes, config.grid_side), 20 * zero_shot]
        hidden = self.encoder(torch.cat(inputs, dim=-1))
        embeddings = F.normalize(zero_shot + RESIDUAL_SCALE * self.residual(hidden).float(), dim=-1)
        agreement = (box_ops.compute_pairwise_iou(boxes, features.vote_boxes) - 0.5) / 0.3
        vote_scores = (agreement.clamp(0, 1) @ features.vote_probabilities).clamp(max=1)
        return Regions(boxes, states, hidden, embeddings, vote_scores)

    def score_names(self, regions: Regions, names: NameTable[Tensor]) -> Tensor:
        """Return logits (B, N, C)."""
        query = self.names(regions.hidden, regions.embeddings)
        logits = ((query + regions.vote_scores @ self.detr_names) @ names.embeddings.T).float()
        native_logits = self.native_names(regions.hidden).float()
        native_indices = names.learned_indices.long()
        corrections = native_logits.index_select(-1, native_indices) * (native_indices > 0)
        scored: Tensor = logits + corrections + names.log_priors
        return scored

    def score_attributes(
        self, features: BackboneOutputs, regions: Regions, names: NameTable[Tensor]
    ) -> Tensor:
        """Return logits (B, N, A) that an annotator mentions each attribute."""
        colors = self.color_encoder(sample_boxes(features.colors, regions.boxes, 0.8))
        hidden = torch.cat([regions.hidden, colors], dim=-1)
        logits: Tensor = self.attributes(hidden, regions.embeddings) @ names.embeddings.T
        return logits.float() + names.log_priors


class RelationHead(nn.Module):
    """Scores pairs from their labels and geometry, plus their pixels if there is an image."""

    def __init__(self, config: OpenVocabularyConfig, learned_count: int) -> None:
        super().__init__()
        width, embedding_width = config.width, config.siglip_width
        self.label_encoder = build_mlp(embedding_width, width, width, dropout=config.dropout)
        self.roles = nn.Linear(width + BOX_ENCODING_WIDTH, 2 * width)
        self.visual_roles = nn.Sequential(
            nn.Dropout(0.3), nn.Linear(width + embedding_width, 2 * width)
        )
        self.visual_union = nn.Sequential(nn.Dropout(0.3), nn.Linear(width, width))
        self.geometry = build_mlp(PAIR_ENCODING_WIDTH, width, width)
        self.product = nn.Linear(width, width)
        self.mlp = build_mlp(width, 2 * width, width, dropout=config.dropout)
        self.norm = nn.LayerNorm(width)
        self.relatedness = nn.Linear(width, len(STYLES))
        self.style_offsets = nn.Parameter(torch.zeros(len(STYLES), width))
        self.style_mlp = build_mlp(width, width, width, dropout=config.dropout)
        self.text_projection = nn.Linear(2 * embedding_width, width, bias=False)
        self.learned_predicates = nn.Parameter(torch.zeros(learned_count + 1, width))
        self.log_priors = nn.Buffer(torch.zeros(learned_count + 1, len(STYLES)))
        # The weights of the subject's, the object's and the image's embeddings in the verb query.
        self.verb_weights = nn.Parameter(torch.tensor([0.5, 0.1, 0.8]))
        self.verb_gates = nn.Parameter(torch.tensor([1.0, 0.6, 1.0, 0.4]))  # by style
        self.verb_adapter = nn.Sequential(
            nn.Dropout(0.3),
            nn.Linear(2 * embedding_width, 96, bias=False),
            nn.Dropout(0.2),
            nn.Linear(96, embedding_width, bias=False),
        )
        self.image_mean = nn.Parameter(torch.zeros(embedding_width))
        for layer in (self.visual_roles[1], self.visual_union[1], self.verb_adapter[3]):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def encode_pairs(
        self,
        boxes: Tensor,
        label_embeddings: Tensor,
        pair_indices: Tensor,
        visual: tuple[Regions, Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Return hidden states (B, R, D).

        ``visual`` holds the regions, the feature map and a weight (B, 1, 1) for both.
        """
        labels = self.label_encoder(10 * label_embeddings)
        roles = self.roles(torch.cat([labels, encode_boxes(boxes)], dim=-1))
        ends = [gather_rows(boxes, indices) for indices in pair_indices.unbind(-1)]
        hidden = self.geometry(encode_box_pairs(*ends))
        if visual is not None:
            regions, feature_map, weight = visual
            appearance = torch.cat([regions.states, 10 * regions.embeddings.detach()], dim=-1)
            roles = roles + 0.3 * weight * self.visual_roles(appearance)
            # The inner edges bound the boxes' overlap, or the gap between them.
            low = torch.maximum(ends[0][..., :2], ends[1][..., :2])
            high = torch.minimum(ends[0][..., 2:], ends[1][..., 2:])
            contact = box_ops.to_corners((low + high) / 2, (high - low).abs() + 0.05)
            pooled = pool_boxes(feature_map, contact, feature_map.shape[-1])
            hidden = hidden + 0.3 * weight * self.visual_union(pooled)
        subjects, objects = (
            gather_rows(role, indices)
            for role, indices in zip(roles.chunk(2, dim=-1), pair_indices.unbind(-1), strict=True)
        )
        hidden = hidden + subjects + objects + self.product(subjects * objects)
        normalized: Tensor = self.norm(hidden + self.mlp(hidden.relu()))
        return normalized

    def score_pairs(
        self,
        regions: Regions,
        label_embeddings: Tensor,
        pair_indices: Tensor,
        feature_map: Tensor,
        image_embeddings: Tensor,
        names: NameTable[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states (B, R, D) and the logits (B, R, S, P) of an image's pairs."""
        visual = regions, feature_map, torch.ones_like(regions.boxes[:, :1, :1])
        hidden = self.encode_pairs(regions.boxes, label_embeddings, pair_indices, visual)
        styles = torch.arange(len(STYLES), device=hidden.device).expand(hidden.shape[0], -1)
        verb_logits = self.score_verbs(regions, image_embeddings, pair_indices, names)
        return hidden, self.score_predicates(hidden, verb_logits, names, styles)

    def score_verbs(
        self,
        regions: Regions,
        image_embeddings: Tensor,
        pair_indices: Tensor,
        names: NameTable[Tensor],
    ) -> Tensor:
        """Compare the subject, the object and the image directly with each verb -> (B, R, P)."""
        embeddings = regions.embeddings.detach()
        image = F.normalize(F.normalize(image_embeddings, dim=-1) - self.image_mean, dim=-1)
        image = image[:, None].expand_as(embeddings)
        subject_weight, object_weight, image_weight = (_COSINE_SCALE * self.verb_weights).unbind()
        adapted = self.verb_adapter(5 * torch.cat([embeddings, image], dim=-1))
        queries = (
            subject_weight * embeddings + image_weight * image + adapted,
            object_weight * embeddings,
        )
        verbs = names.embeddings.chunk(2, dim=-1)[1]
        subjects, objects = (
            gather_rows((query @ verbs.T).float(), indices)
            for query, indices in zip(queries, pair_indices.unbind(-1), strict=True)
        )
        return subjects + objects

    def score_predicates(
        self,
        hidden: Tensor,
        verb_logits: Tensor | None,
        names: NameTable[Tensor],
        style_indices: Tensor,
    ) -> Tensor:
        """Return logits (B, R, K, P) in the K styles that ``style_indices`` (B, K) selects."""
        learned_indices = names.learned_indices.long()
        learned = self.learned_predicates[learned_indices] * (learned_indices > 0)[:, None]
        weights = self.text_projection(names.embeddings) + 0.3 * learned
        styled = hidden[:, :, None] + self.style_offsets[style_indices][:, None]
        logits = ((styled + self.style_mlp(styled)) @ weights.T).float()
        if verb_logits is not None:
            gates = self.verb_gates[style_indices][:, None, :, None]
            logits = logits + gates * verb_logits[:, :, None]
        log_priors = torch.maximum(self.log_priors[learned_indices].T, names.log_priors)
        # The native style scores only the native names, and the others only the rest.
        is_foreign = (style_indices[..., None] == NATIVE_STYLE) != (names.is_native > 0)
        scored: Tensor = logits + (log_priors[style_indices] + MASKED_LOGIT * is_foreign)[:, None]
        return scored
