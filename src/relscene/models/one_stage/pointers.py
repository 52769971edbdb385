"""Queries that select their subject and object by attention over a fixed list of entities.

Each query has a learned anchor: logits over the entities' ranks, for each role. A stage reads the
pair that the anchors or the previous stage select, and its head points again and classifies.

Shapes: B images, N entities, Q queries, K true triplets, P predicates, D width.
A leading axis of 2 holds subject and object.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models import losses
from relscene.models.box_ops import compute_pairwise_iou
from relscene.models.layers import (
    PAIR_ENCODING_WIDTH,
    Tensors,
    build_mlp,
    disable_autocast,
    encode_box_pairs,
    encode_one_hot,
    gather_rows,
)
from relscene.models.one_stage.decoder import TripletTargets
from relscene.models.one_stage.node_merging import Nodes, multiply_pair_scores
from relscene.models.trainable import Settings

_ANCHOR_LOGIT = 4.0
_ATTENTION_SCALE = 0.25
_PREDICATE_PRIOR_LOGIT = -6.0
POINTER_LOSS_WEIGHT = 0.3
_EPSILON = 1e-6


class PointerMatchingConfig(Settings):
    """How pointers are compared with true triplets."""

    # An entity represents a true object if it has its label and an IoU above this value.
    min_iou: float = Field(default=0.5, ge=0, lt=1)
    no_object_weight: float = Field(default=1, gt=0, le=1, alias="no_object")
    # The fraction of each batch's images that get a second pass with denoising queries.
    denoising_fraction: float = Field(default=0, ge=0, le=1)


class PointerPredictions(NamedTuple):
    """One supervised output of a decoder."""

    pointer_logits: Tensor  # (2, B, Q, N)
    pair_indices: Tensor  # (B, Q, 2): the pointers' argmax
    predicate_scores: Tensor  # (B, Q, P): probabilities, given both entities
    states: Tensor  # (B, Q, D): of the predicate path

    def compute_triplet_scores(self, entity_scores: Tensor) -> Tensor:
        """entity_scores (B, N) -> (B, Q, P), which is 0 where both pointers select one entity."""
        pairs = self.pair_indices
        weights = multiply_pair_scores(entity_scores, pairs) * (pairs[..., 0] != pairs[..., 1])
        return weights[..., None] * self.predicate_scores


class QueryAnchors(nn.Module):
    """The anchors, and the encoding of the pair that a query reads."""

    def __init__(self, query_count: int, entity_count: int, width: int) -> None:
        super().__init__()
        # Distinct initial anchors, best ranks first, spare the queries from learning to differ.
        pairs = [pair for pair in product(range(entity_count), repeat=2) if pair[0] != pair[1]]
        pairs.sort(key=lambda pair: (pair[0] + 2) * (pair[1] + 2))
        ranks = torch.tensor([pairs[index % len(pairs)] for index in range(query_count)])
        self.logits = nn.Parameter(_ANCHOR_LOGIT * encode_one_hot(ranks.T, entity_count)[:, None])
        self.role_projections = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.geometry = build_mlp(PAIR_ENCODING_WIDTH, width, width)

    def select_pairs(
        self, nodes: Nodes, pair_indices: Tensor | None, *, allow_duplicates: bool = False
    ) -> Tensors:
        """Return the entities (2, B, Q) that a stage reads, and its prior logits (2, B, Q, N).

        ``pair_indices`` (B, at most Q, 2) replaces the first queries' anchors.
        """
        batch_size, count = nodes.labels.shape
        priors = self.logits.expand(-1, batch_size, -1, -1)
        if pair_indices is not None:
            selected = encode_one_hot(pair_indices.permute(2, 0, 1), count)
            priors = torch.cat([_ANCHOR_LOGIT * selected, priors[:, :, selected.shape[2] :]], dim=2)
        indices = priors.argmax(-1)
        # A pointer that moves to another query's pair, or to a self-relation, adds no triplet.
        selected = encode_one_hot(indices, count)
        subjects, objects = selected.unbind()
        counts = torch.eye(count, device=indices.device)
        if not allow_duplicates:
            counts = subjects.mT @ objects + counts
        is_redundant = torch.stack([objects @ counts.mT, subjects @ counts]) * (1 - selected) > 0
        is_padding = (nodes.ranking_scores <= 0)[:, None]
        return indices, priors - _ANCHOR_LOGIT * (is_redundant | is_padding).float()

    def encode_pairs(self, nodes: Nodes, geometry: Tensor, indices: Tensor) -> Tensor:
        """geometry (B, N, N, any), entity indices (2, B, Q) -> query offsets (3, B, Q, D)."""
        subjects, objects = (
            gather_rows(projection(nodes.states), indices[role])
            for role, projection in enumerate(self.role_projections)
        )
        rows = gather_rows(geometry.flatten(1, 2), indices[0] * geometry.shape[1] + indices[1])
        return torch.stack([subjects, objects, subjects + objects + self.geometry(rows)])


class PointerHead(nn.Module):
    """Points at a subject and an object, and classifies the predicate."""

    def __init__(self, width: int, predicate_count: int, *, use_softmax: bool) -> None:
        super().__init__()
        self.use_softmax, self.keys = use_softmax, build_mlp(width, width, width)
        self.pointers = nn.ModuleList(
            build_mlp(2 * width, width, width + PAIR_ENCODING_WIDTH) for _ in range(2)
        )
        self.predicate = build_mlp(width, 2 * width, predicate_count)
        nn.init.constant_(self.predicate.get_parameter("3.bias"), _PREDICATE_PRIOR_LOGIT)

    @disable_autocast
    def forward(
        self,
        states: Tensor,
        nodes: Nodes,
        priors: Tensor,
        geometry: Tensors,
        predicate_bias: Tensor,
    ) -> PointerPredictions:
        """states (3, B, Q, D) and priors (2, B, Q, N). ``geometry`` has, for each role, the
        encoding (B, Q, N, PAIR_ENCODING_WIDTH) of every entity with the query's other entity.
        """
        states, keys, pointer_logits = states.float(), self.keys(nodes.states.float()), []
        query_count, width = states.shape[2:]
        for role, mlp in enumerate(self.pointers):
            queries = mlp(torch.cat([states[role], states[2]], dim=-1))
            content = queries[..., :width] @ keys.mT
            spatial = queries[..., None, width:] @ geometry[role][:, :query_count].mT
            attention = (content + spatial[:, :, 0]) * _ATTENTION_SCALE
            pointer_logits.append(priors[role, :, :query_count] + attention)
        logits = self.predicate(states[2]) + predicate_bias
        if self.use_softmax:  # "no relation" has the constant logit 0
            scores = F.pad(logits, (0, 1)).softmax(-1)[..., :-1]
        else:
            scores = logits.sigmoid()
        pair_indices = torch.stack([each.argmax(-1) for each in pointer_logits], dim=-1)
        return PointerPredictions(torch.stack(pointer_logits), pair_indices, scores, states[2])


@disable_autocast
def encode_entity_pairs(boxes: Tensor) -> Tensor:
    """(B, N, 4) -> (B, N, N, PAIR_ENCODING_WIDTH), indexed by subject and then by object."""
    return encode_box_pairs(*torch.broadcast_tensors(boxes[:, :, None], boxes[:, None]))


@disable_autocast
def find_target_entities(nodes: Nodes, targets: TripletTargets, min_iou: float) -> Tensor:
    """(2, B, N, K): 1 where an entity represents a true triplet's subject or object."""
    return torch.stack(
        [
            (compute_pairwise_iou(nodes.boxes, role.boxes) > min_iou)
            & (nodes.labels[..., None] == role.labels[:, None])
            & (nodes.ranking_scores > 0)[..., None]
            for role in targets.entities
        ]
    ).float()


def find_detected_triplets(is_target: Tensor) -> Tensor:
    """(2, B, N, K) -> (B, K): 1 where a triplet's subject and object both have an entity."""
    return is_target.amax(2).amin(0)


@disable_autocast
def compute_pointer_losses(
    outputs: Sequence[PointerPredictions],
    nodes: Nodes,
    is_target: Tensor,
    true_predicates: Tensor,
    no_object_weight: float,
) -> dict[str, Tensor]:
    """Return the loss terms per image, summed over ``outputs``.

    ``is_target`` is the result of ``find_target_entities``, and ``true_predicates`` is (B, K).
    Hungarian matching gives each detected true pair to one query, whose pointers learn it. The
    predicate loss is one-to-many: each query learns the predicates of the pair that it selects.
    """
    is_repeated = (is_target.mT @ is_target > 0).all(0).tril(-1).any(2)
    is_excluded = (is_repeated | (find_detected_triplets(is_target) == 0))[:, None]
    pointer_losses = [
        -(output.pointer_logits.softmax(-1) @ is_target + _EPSILON).log().sum(0)
        for output in outputs
    ]
    costs = [
        loss - losses.gather_probabilities(output.predicate_scores, true_predicates)
        for loss, output in zip(pointer_losses, outputs, strict=True)
    ]
    assignments = losses.match_queries([x.masked_fill(is_excluded, torch.inf) for x in costs])
    predicates, terms = encode_one_hot(true_predicates, outputs[0].predicate_scores.shape[2]), []
    for output, pointer_loss, indices in zip(outputs, pointer_losses, assignments, strict=True):
        subjects, objects = map(gather_rows, is_target, output.pair_indices.unbind(-1), strict=True)
        expected = ((subjects * objects) @ predicates).clamp(max=1)
        scores = output.compute_triplet_scores(nodes.ranking_scores)
        log_likelihood = expected * (scores + _EPSILON**2).log()
        log_likelihood += no_object_weight * (1 - expected) * (1 + _EPSILON - scores).log()
        weights = POINTER_LOSS_WEIGHT * encode_one_hot(indices, pointer_loss.shape[2])
        terms.append(
            {"pointers": (weights * pointer_loss).sum(), "predicate": -log_likelihood.sum()}
        )
    return {name: value / len(predicates) for name, value in losses.sum_losses(terms).items()}
