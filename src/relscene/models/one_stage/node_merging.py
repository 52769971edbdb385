"""Merges independently predicted triplets into a graph with shared nodes.

Shapes: B images, N entities, R triplets, C classes, P predicates, D width.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from relscene.models.box_ops import assign_nms_clusters
from relscene.models.layers import argsort_descending, encode_one_hot, gather_rows
from relscene.models.losses import EntityPredictions
from relscene.structures.predictions import Predictions

_MERGE_IOU = 0.7


class TripletCandidates(NamedTuple):
    """Triplets whose entities and pairs may repeat."""

    entities: EntityPredictions
    entity_states: Tensor  # (B, N, D)
    pair_indices: Tensor  # (B, R, 2)
    is_valid: Tensor  # (B, R)
    predicate_scores: Tensor  # (B, R, P)
    pair_states: Tensor  # (B, R, D)


class Nodes(NamedTuple):
    """Distinct entities. Padding has the score 0."""

    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N)
    ranking_scores: Tensor  # (B, N)
    object_scores: Tensor  # (B, N)
    states: Tensor  # (B, N, D)


def merge_nodes(candidates: TripletCandidates, *, is_joint: bool = False) -> Predictions[Tensor]:
    """Merge duplicate entities, then duplicate pairs, keeping each predicate's best score.

    A triplet's score is the product of its subject's, predicate's and object's scores. With
    ``is_joint``, ``candidates.predicate_scores`` already are those of whole triplets.
    """
    entities, entity_states, pairs, is_valid, scores, pair_states = candidates
    probabilities, boxes = entities.compute_probabilities(), entities.boxes.clamp(0, 1)
    entity_scores, labels = probabilities.amax(-1), probabilities.argmax(-1)
    references = encode_one_hot(pairs, boxes.shape[1]) * is_valid[..., None, None]
    entity_scores = entity_scores * references.amax((1, 2))
    if not is_joint:
        scores = scores * multiply_pair_scores(entity_scores, pairs)[..., None]

    entity_indices, node_scores, node_indices = _cluster_entities(boxes, labels, entity_scores)
    pairs = gather_rows(node_indices, pairs.flatten(1)).view_as(pairs)
    scores = scores * (is_valid & (pairs[..., 0] != pairs[..., 1]))[..., None]
    boxes, labels, states = (gather_rows(x, entity_indices) for x in (boxes, labels, entity_states))
    nodes = Nodes(boxes, labels, node_scores, node_scores, states)
    return merge_pairs(nodes, pairs, scores, pair_states)


def merge_pairs(nodes: Nodes, pairs: Tensor, scores: Tensor, states: Tensor) -> Predictions[Tensor]:
    """Merge the equal ``pairs`` (B, R, 2), given triplet scores (B, R, P) and states (B, R, D)."""
    rows, scores = _merge_rows(pairs[..., 0] * nodes.boxes.shape[1] + pairs[..., 1], scores)
    pairs = gather_rows(pairs, rows)
    pair_scores = multiply_pair_scores(nodes.ranking_scores, pairs)
    return Predictions(
        boxes=nodes.boxes,
        label_indices=nodes.labels,
        object_scores=nodes.object_scores,
        ranking_scores=nodes.ranking_scores,
        attribute_scores=nodes.boxes.new_zeros(*nodes.boxes.shape[:2], 0),
        pair_indices=pairs,
        predicate_scores=scores / pair_scores.clamp(min=1e-30)[..., None],
        triplet_scores=scores.amax(-1),
        object_embeddings=nodes.states.float(),
        relation_embeddings=gather_rows(states, rows).float(),
    )


def multiply_pair_scores(scores: Tensor, pairs: Tensor) -> Tensor:
    """Entity scores (B, N) and pairs (B, R, 2) -> (B, R)."""
    return scores.gather(1, pairs[..., 0]) * scores.gather(1, pairs[..., 1])


def _cluster_entities(boxes: Tensor, labels: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
    """Run NMS on the entities whose score is positive.

    Returns each node's entity index and score, best first, and each entity's node index.
    """
    order = argsort_descending(scores)
    boxes, labels, scores = (gather_rows(values, order) for values in (boxes, labels, scores))
    clusters = assign_nms_clusters(boxes, labels, scores > 0, _MERGE_IOU).float()
    node_scores = scores * clusters.amax(2)
    node_order = argsort_descending(node_scores)
    node_indices = gather_rows(clusters, node_order).argmax(1)
    return (
        order.gather(1, node_order),
        node_scores.gather(1, node_order),
        torch.zeros_like(order).scatter(1, order, node_indices),
    )


def _merge_rows(pair_keys: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Take the maximum of scores (B, R, P) over the rows with equal keys (B, R).

    Returns the best row of each key (B, R) and the merged scores, best first and zero-padded.
    """
    has_same_key = pair_keys[:, :, None] == pair_keys[:, None]
    best_rows = torch.where(has_same_key, scores.amax(-1)[:, None], -1).argmax(2)
    indices = best_rows[..., None].expand_as(scores)
    merged = torch.zeros_like(scores).scatter_reduce(1, indices, scores, "amax")
    order = argsort_descending(merged.amax(-1))
    return order, gather_rows(merged, order)
