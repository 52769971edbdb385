"""SGTR: End-to-end Scene Graph Generation with Transformer (Li, Zhang and He 2022).

The loss weights are the authors'. docs/papers.md lists the departures from their code.

Shapes: B images, N entities, Q queries, A assembled pairs per query, K true triplets, D width.
A leading axis of 3 holds subject, object and predicate.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss

from relscene.models import losses
from relscene.models.attention import DecoderLayer, EncoderLayer, Memory
from relscene.models.box_ops import compute_iou
from relscene.models.config import Count, Depth
from relscene.models.layers import argsort_descending, encode_one_hot, gather_rows
from relscene.models.losses import EntityLossWeights, EntityPredictions, compute_giou
from relscene.models.one_stage.decoder import (
    ROLES,
    DecoderConfig,
    EncoderOutput,
    EntityAwareQuery,
    MatchingConfig,
    TripletDecoder,
    TripletHead,
    TripletPredictions,
    TripletTargets,
)
from relscene.models.one_stage.node_merging import TripletCandidates

# Distances are in thousandths of the image size, so that they do not depend on its resolution.
_DISTANCE_SCALE = 1000
_FOCAL_PRIOR_LOGIT = -4.6  # logit(0.01)
_SELF_RELATION_IOU = 0.95
_AUXILIARY_LOSS_WEIGHT = 0.5
_INDICATOR_LOSS_WEIGHTS = EntityLossWeights(0.3, 0.5, 0.5)


class SgtrConfig(DecoderConfig):
    """SGTR."""

    kind: Literal["sgtr"] = "sgtr"
    geometry: Literal["box", "centre"] = "centre"
    queries: Count = 180
    encoder_layers: Annotated[int, Field(ge=0, le=24)] = 3
    layers: Depth = 6
    predicates_kept: PositiveInt = 180  # inference: top entries of the query-by-predicate scores
    assembled: PositiveInt = 3  # inference: entity pairs per query


class StructuralLayer(nn.Module):
    """The indicators attend to the entities, the predicate to the image, and they are fused."""

    def __init__(self, config: SgtrConfig) -> None:
        super().__init__()
        self.subject, self.object, self.predicate = (DecoderLayer(config) for _ in range(3))
        self.entity_norm, self.norm = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.fusion = nn.Linear(2 * config.width, config.width)

    def forward(self, states: Tensor, positions: Tensor, image: Memory, entities: Memory) -> Tensor:
        """states (3, B, Q, D), positions (3, 1, Q, D) -> (3, B, Q, D)."""
        subjects = self.entity_norm(self.subject(states[0], positions[0], entities))
        objects = self.entity_norm(self.object(states[1], positions[1], entities))
        predicates = self.norm(self.predicate(states[2], positions[2], image))
        predicates = predicates + self.fusion(torch.cat([subjects, objects], dim=-1)).relu()
        return torch.stack([subjects, objects, predicates])


class Sgtr(TripletDecoder):
    """The predicate node generator. Each layer's output is supervised through the same head."""

    entity_loss_weights = EntityLossWeights(1, 1, 1)

    def __init__(self, config: SgtrConfig, class_count: int, predicate_count: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.stages, self.query_count = {"final": config.layers - 1}, config.queries
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.queries = nn.Parameter(torch.randn(config.queries, width))
        self.eaq = EntityAwareQuery(config, DecoderLayer(config))
        self.split = nn.Linear(width, 3 * width)
        self.positions = nn.Parameter(torch.randn(3, 1, config.queries, width))
        self.layers = nn.ModuleList(StructuralLayer(config) for _ in range(config.layers))
        head = TripletHead(width, class_count, 1, predicate=predicate_count, vector=4)
        nn.init.constant_(head.get_parameter("predicate.0.bias"), _FOCAL_PRIOR_LOGIT)
        self.heads = nn.ModuleList([head])

    def run_stage(self, encoded: EncoderOutput, previous: list[Tensor]) -> list[Tensor]:
        tokens, outputs = encoded.tokens, []
        for layer in self.encoder:
            tokens = layer(tokens, encoded.positions, encoded.mask)
        queries = self.eaq(self.queries.expand(tokens.shape[0], -1, -1), encoded)
        states = self.split(queries.relu()).unflatten(2, (3, -1)).permute(2, 0, 1, 3)
        if encoded.query_offsets is not None:
            states = states + encoded.query_offsets
        image = encoded._replace(tokens=tokens).build_image_memory()
        for layer in self.layers:
            states = layer(states, self.positions, image, encoded.build_entity_memory())
            outputs.append(states)
        return outputs

    def select_candidates(
        self, output: TripletPredictions, encoded: EncoderOutput, predicate_bias: Tensor
    ) -> TripletCandidates:
        scores = (output.predicate_logits + predicate_bias).sigmoid()
        flat = scores.flatten(1)
        top = argsort_descending(flat, min(self.config.predicates_kept, flat.shape[1]))
        scores = torch.zeros_like(flat).scatter(1, top, flat.gather(1, top)).view_as(scores)
        pairs, correspondence = assemble_pairs(output, encoded.entities, self.config.assembled)
        is_valid = (correspondence.amin(-1) > 0) & (scores.amax(-1, keepdim=True) > 0)
        scores, states = (
            values[:, :, None].expand(-1, -1, pairs.shape[2], -1).flatten(1, 2)
            for values in (scores, output.states[2])
        )
        pairs = pairs.flatten(1, 2)
        iou = compute_iou(*(gather_rows(encoded.entities.boxes, pairs[..., i]) for i in (0, 1)))
        is_valid = is_valid.flatten(1) & (iou < _SELF_RELATION_IOU)
        return TripletCandidates(
            encoded.entities, encoded.entity_states, pairs, is_valid, scores, states
        )

    def compute_cost(
        self,
        output: TripletPredictions,
        entities: EntityPredictions,
        targets: TripletTargets,
        config: MatchingConfig,
    ) -> Tensor:
        """A query has the cost of its best assembled pair, so it matches at most one triplet."""
        pairs, correspondence = assemble_pairs(output, entities, config.assembled)
        subject_terms, object_terms = (
            gather_rows(torch.stack(losses.compare_entities(entities, role_targets), -1), indices)
            for role_targets, indices in zip(
                targets.entities, pairs.flatten(1, 2).unbind(-1), strict=True
            )
        )
        # Each term is (2, B, Q * A, K).
        probability, l1, giou, iou = torch.stack([subject_terms, object_terms]).unbind(-1)
        cost = 0.5 * 32 ** -probability.sum(0) + 32 ** -giou.clamp(min=0).sum(0) + 0.6 * l1.mean(0)
        cost = cost + 0.01 * (1 - correspondence.flatten(1, 2).mean(-1, keepdim=True))
        cost = cost.masked_fill(iou.amin(0) < config.min_iou, torch.inf)
        probabilities = output.predicate_logits.softmax(-1)
        predicates = losses.gather_probabilities(probabilities, targets.predicates)
        vectors, true_vectors = _get_vectors(output, targets)
        distances = (vectors[:, :, None] - true_vectors[:, None]).abs().sum(-1)
        total: Tensor = cost.unflatten(1, pairs.shape[1:3]).amin(2) + 32**-predicates
        return total + 0.6 * distances

    def compute_losses(
        self, output: TripletPredictions, matched: TripletTargets, config: MatchingConfig
    ) -> dict[str, Tensor]:
        terms, weights = {}, (_INDICATOR_LOSS_WEIGHTS, config.no_object_weight)
        for role, entities, targets in zip(ROLES, output.entities, matched.entities, strict=True):
            terms[role] = losses.compute_entity_loss(entities, targets, *weights)
        labels, (vectors, true_vectors) = matched.predicates, _get_vectors(output, matched)
        _, query_count, predicate_count = output.predicate_logits.shape
        terms["vector"] = losses.average_losses((vectors - true_vectors).abs().sum(-1), labels >= 0)
        criterion = sigmoid_focal_loss if config.focal else F.binary_cross_entropy_with_logits
        one_hot = encode_one_hot(labels, predicate_count)
        loss = criterion(output.predicate_logits, one_hot, reduction="sum")
        terms["predicate"] = loss / (labels >= 0).sum().clamp(min=1) * query_count / predicate_count
        return terms

    def weight_auxiliary_losses(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        weighted = {name: _AUXILIARY_LOSS_WEIGHT * value for name, value in losses.items()}
        return weighted | {"predicate": losses["predicate"]}


def _get_vectors(output: TripletPredictions, targets: TripletTargets) -> tuple[Tensor, Tensor]:
    """Return the predicted (B, Q, 4) and true (B, K, 4) relation vectors."""
    assert output.vector_logits is not None
    centers = [compute_centers(entities.boxes) for entities in targets.entities]
    return output.vector_logits.sigmoid(), torch.cat(centers, dim=-1)


def compute_centers(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_correspondence(
    indicators: EntityPredictions, points: Tensor, entities: EntityPredictions
) -> Tensor:
    """Score (B, Q, N) each entity against an indicator and its relation vector's end (B, Q, 2)."""
    probabilities = entities.compute_probabilities()
    directions = F.normalize(indicators.compute_probabilities(), dim=-1)
    cosine = directions @ F.normalize(probabilities, dim=-1).mT
    giou = compute_giou(indicators.boxes[:, :, None], entities.boxes[:, None]).clamp(min=0)
    distance = (points[:, :, None] - compute_centers(entities.boxes)[:, None]).abs().sum(-1)
    semantic = (cosine * probabilities.amax(-1)[:, None]) ** 0.6
    return semantic * giou / (1 + _DISTANCE_SCALE * distance)


def assemble_pairs(
    output: TripletPredictions, entities: EntityPredictions, pair_count: int
) -> tuple[Tensor, Tensor]:
    """Pair each query's k-th best subject with its k-th best object, for k up to ``pair_count``.

    Returns entity indices and their correspondence scores, both (B, Q, A, 2).
    """
    assert output.vector_logits is not None
    points = output.vector_logits.sigmoid().chunk(2, dim=-1)
    roles = zip(output.entities, points, strict=True)
    scores = torch.stack([compute_correspondence(*role, entities) for role in roles])
    indices = argsort_descending(scores, min(pair_count, scores.shape[3]))
    return indices.permute(1, 2, 3, 0), scores.gather(3, indices).permute(1, 2, 3, 0)
