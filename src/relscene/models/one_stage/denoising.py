"""Denoising queries (DN-DETR, Li et al. 2022) for pointer decoders.

A denoising query starts at a true pair, either end of which may be replaced by a random entity, and
learns that triplet without matching. They run as a pass of their own, so the anchored queries
cannot attend to them.

Shapes: B images, N entities, Q queries, K true triplets. A leading axis of 2 holds subject and
object.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relscene.models.layers import disable_autocast, gather_rows
from relscene.models.one_stage.pointers import (
    POINTER_LOSS_WEIGHT,
    PointerPredictions,
    find_detected_triplets,
)

_REPLACEMENT_RATE = 0.15  # of each role
_LOSS_WEIGHT = 0.5
_EPSILON = 1e-6


class DenoisingQueries(NamedTuple):
    """The queries' noised inputs, and their targets."""

    pair_indices: Tensor  # (B, Q, 2)
    is_target: Tensor  # (2, B, Q, N)
    predicates: Tensor  # (B, Q)
    weights: Tensor  # (B, 1): an image's weights sum to its number of detected triplets


def sample_queries(
    is_target: Tensor, predicates: Tensor, is_entity: Tensor, query_count: int
) -> DenoisingQueries:
    """Draw from the triplets whose ends are both detected.

    ``is_target`` is (2, B, N, K), ``predicates`` (B, K) and ``is_entity`` (B, N).
    """
    is_detected = find_detected_triplets(is_target)
    indices = torch.multinomial(is_detected + 1e-9, query_count, replacement=True)
    expected = torch.stack([gather_rows(role.mT, indices) for role in is_target])
    is_replaced = torch.rand_like(expected[..., :1]) < _REPLACEMENT_RATE
    candidates = torch.where(is_replaced, is_entity[:, None], expected)
    pair_indices = (candidates * (1 + torch.rand_like(expected))).argmax(-1).permute(1, 2, 0)
    weights = is_detected.sum(1, keepdim=True) / query_count
    return DenoisingQueries(
        pair_indices, expected, predicates.gather(1, indices).clamp(min=0), weights
    )


@disable_autocast
def compute_denoising_loss(
    outputs: Sequence[PointerPredictions], queries: DenoisingQueries
) -> Tensor:
    """Return the loss per image, summed over ``outputs``.

    Every query has a relation, so the predicate term is conditional on that, and leaves the
    probability of "no relation" to the anchored queries.
    """
    count, total = queries.predicates.shape[1], torch.zeros_like(queries.weights)
    for output in outputs:
        pointers = (output.pointer_logits[:, :, :count].softmax(-1) * queries.is_target).sum(-1)
        scores = output.predicate_scores[:, :count] + _EPSILON**2
        predicates = scores.gather(-1, queries.predicates[..., None])[..., 0] / scores.sum(-1)
        total = total - POINTER_LOSS_WEIGHT * (pointers + _EPSILON).log().sum(0) - predicates.log()
    return _LOSS_WEIGHT * (total * queries.weights).sum(1).mean()
