"""Test-time augmentation: combines the results for an image and for its horizontal flip.

Shapes: B images, Q queries, N extra boxes, G cells along a side.
"""

from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor

from relscene.models.box_ops import flip_boxes
from relscene.models.open_vocabulary.detector import BackboneOutputs


class ViewDetections(NamedTuple):
    """What the region and relation heads read."""

    outputs: BackboneOutputs
    feature_map: Tensor  # (B, D, G, G)
    boxes: Tensor  # (B, Q, 4)
    states: Tensor  # (B, Q, D)
    box_logits: Tensor  # (B, Q, 4)
    extra_states: Tensor | None  # (B, N, D)


def merge_flipped_view(original: ViewDetections, flipped: ViewDetections) -> ViewDetections:
    """Average the features, and concatenate the queries, in the original's coordinates."""
    first, second = original.outputs, flipped.outputs
    dino_tokens = torch.cat([second.dino_tokens[:, :1], _flip_tokens(second.dino_tokens[:, 1:])], 1)
    outputs = first._replace(
        dino_tokens=(first.dino_tokens + dino_tokens) / 2,
        region_tokens=(first.region_tokens + _flip_tokens(second.region_tokens)) / 2,
        image_embedding=(first.image_embedding + second.image_embedding) / 2,
    )
    extra_states = None
    if original.extra_states is not None and flipped.extra_states is not None:
        extra_states = (original.extra_states + flipped.extra_states) / 2
    return ViewDetections(
        outputs,
        (original.feature_map + flipped.feature_map.flip(-1)) / 2,
        torch.cat([original.boxes, flip_boxes(flipped.boxes)], dim=1),
        torch.cat([original.states, flipped.states], dim=1),
        torch.cat([original.box_logits, flipped.box_logits], dim=1),
        extra_states,
    )


def _flip_tokens(tokens: Tensor) -> Tensor:
    """Flip the grid of tokens (B, G * G, channels) horizontally."""
    return torch.unflatten(tokens, 1, (isqrt(tokens.shape[1]), -1)).flip(2).flatten(1, 2)
