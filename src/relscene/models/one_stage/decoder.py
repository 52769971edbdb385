"""The interface and the modules that the RRM and SGTR decoders share.

Shapes: B images, T image tokens, N entities, Q queries, K true triplets, P predicates, D width.
A leading axis of 3 holds subject, object and predicate.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from relscene.models.attention import Memory, TransformerConfig
from relscene.models.box_ops import to_center_size
from relscene.models.config import Width
from relscene.models.layers import build_mlp, disable_autocast, encode_positions
from relscene.models.losses import (
    EntityLossWeights,
    EntityPredictions,
    EntityTargets,
    select_labels,
)
from relscene.models.one_stage.node_merging import TripletCandidates
from relscene.models.trainable import Settings
from relscene.structures.predictions import Targets

ROLES = ("subject", "object")


class DecoderConfig(TransformerConfig):
    """The settings of both decoders."""

    width: Annotated[Width, Field(multiple_of=4)] = 256
    # The entity-aware query encodes a box by its four numbers, or by a sine code of its center.
    geometry: Literal["box", "centre"] = "box"


class MatchingConfig(Settings):
    """How queries are matched to true triplets and weighted."""

    no_object_weight: float = Field(default=0.1, gt=0, le=1, alias="no_object")
    # Above 0, a query matches only if both its labels are correct and both IoUs reach this value.
    min_iou: float = Field(default=0, ge=0, lt=1)
    assembled: PositiveInt = 25  # SGTR: entity pairs tried per query
    focal: bool = True  # SGTR: False selects cross-entropy, whose probabilities are calibrated


class EncoderOutput(NamedTuple):
    """A decoder's input."""

    tokens: Tensor  # (B, T, D)
    positions: Tensor  # (B or 1, T, D)
    mask: Tensor | None  # (B, T): False for padding
    entity_states: Tensor  # (B, N, D)
    entities: EntityPredictions
    query_offsets: Tensor | None = None  # (3, B, Q, D): added to the learned queries

    def build_image_memory(self) -> Memory:
        """Return the tokens as keys, with position encodings, and as values, without."""
        return Memory(self.tokens + self.positions, self.tokens, self.mask)

    def build_entity_memory(self) -> Memory:
        """Return the entity states as keys and values."""
        return Memory(self.entity_states, self.entity_states)


class TripletPredictions(NamedTuple):
    """One supervised output of a decoder."""

    entities: tuple[EntityPredictions, ...]  # by role
    predicate_logits: Tensor  # (B, Q, P); RRM appends "no relation"
    vector_logits: Tensor | None  # (B, Q, 4): SGTR's subject and object centers
    states: Tensor  # (3, B, Q, D)

    @classmethod
    def from_logits(cls, logits: Mapping[str, Tensor], states: Tensor) -> Self:
        """``logits`` is the output of a ``TripletHead`` for ``states``."""
        entities = tuple(
            EntityPredictions.from_logits(logits[f"{role}_class"], logits[f"{role}_box"])
            for role in ROLES
        )
        return cls(entities, logits["predicate"], logits.get("vector"), states)


class TripletTargets(NamedTuple):
    """True triplets. A predicate of -1 marks padding, or a query without a match."""

    entities: tuple[EntityTargets, ...]  # by role, each with K rows
    predicates: Tensor  # (B, K)
    objects: EntityTargets  # all objects of the image

    @classmethod
    def from_targets(cls, targets: Targets[Tensor]) -> Self:
        """Gather each triplet's subject and object. Repeated triplets become padding."""
        is_equal = (targets.triplets[:, :, None] == targets.triplets[:, None]).all(-1)
        triplets = targets.triplets.masked_fill(is_equal.tril(-1).any(2, keepdim=True), -1)
        objects = EntityTargets(targets.label_indices, targets.boxes.float())
        *entity_indices, predicates = triplets.unbind(-1)
        return cls(tuple(map(objects.select, entity_indices)), predicates, objects)

    def select(self, indices: Tensor) -> TripletTargets:
        """Return the triplets ``indices`` (B, Q). An index of -1 gives padding."""
        entities = tuple(entity.select(indices) for entity in self.entities)
        return TripletTargets(entities, select_labels(self.predicates, indices), self.objects)


class TripletHead(nn.ModuleDict):
    """One MLP per output. ``output_widths`` names those that read the predicate states."""

    def __init__(self, width: int, class_count: int, depth: int, **output_widths: int) -> None:
        super().__init__()
        for role in ROLES:
            self[f"{role}_class"] = build_mlp(*[width] * depth, class_count + 1)
            self[f"{role}_box"] = build_mlp(width, width, width, 4)
        for name, output_width in output_widths.items():
            self[name] = build_mlp(*[width] * depth, output_width)

    @disable_autocast
    def forward(self, states: Tensor) -> dict[str, Tensor]:
        """states (3, B, Q, D) -> each MLP's fp32 logits."""
        states = states.float()
        inputs = {"subject": states[0], "object": states[1]}
        return {name: mlp(inputs.get(name.split("_")[0], states[2])) for name, mlp in self.items()}


class EntityAwareQuery(nn.Module):
    """Queries attend to entity states plus box encodings (RRM's eq. 1; SGTR's eq. 1 and 2)."""

    def __init__(self, config: DecoderConfig, attention: nn.Module) -> None:
        super().__init__()
        self.encodes_box, self.width = config.geometry == "box", config.width
        self.box_projection = nn.Linear(4 if self.encodes_box else config.width, config.width)
        self.attention = attention

    def forward(self, queries: Tensor, encoded: EncoderOutput) -> Tensor:
        """queries (B, Q, any width) -> the same shape."""
        center, size = to_center_size(encoded.entities.boxes.detach())
        if self.encodes_box:
            geometry = self.box_projection(torch.cat([center, size], dim=-1)).relu()
        else:
            geometry = self.box_projection(encode_positions(center, self.width))
        keys = encoded.entity_states + geometry
        output: Tensor = self.attention(queries, None, Memory(keys, keys))
        return output


class TripletDecoder(nn.Module, ABC):
    """Maps an ``EncoderOutput`` to the states of each supervised output, stage by stage."""

    heads: nn.ModuleList  # one per stage
    stages: dict[str, int]  # the supervised output that each graph is decoded from
    query_count: int  # the largest Q
    entity_loss_weights = EntityLossWeights()  # for the entity detector

    def forward(self, encoded: EncoderOutput) -> list[Tensor]:
        """Return the states (3, B, Q, D) of each supervised output."""
        outputs: list[Tensor] = []
        for _ in self.stages:
            outputs += self.run_stage(encoded, outputs)
        return outputs

    @abstractmethod
    def run_stage(self, encoded: EncoderOutput, previous: list[Tensor]) -> list[Tensor]:
        """Return the outputs of the stage that follows the outputs ``previous``."""

    def get_head_index(self, output_index: int) -> int:
        """Return the index in ``heads`` for a supervised output."""
        return min(output_index, len(self.heads) - 1)

    @abstractmethod
    def select_candidates(
        self, output: TripletPredictions, encoded: EncoderOutput, predicate_bias: Tensor
    ) -> TripletCandidates:
        """Return the triplets of one output, with ``predicate_bias`` (P,) added to its logits."""

    @abstractmethod
    def compute_cost(
        self,
        output: TripletPredictions,
        entities: EntityPredictions,
        targets: TripletTargets,
        config: MatchingConfig,
    ) -> Tensor:
        """Return the matching cost (B, Q, K), which is infinite for a forbidden match."""

    @abstractmethod
    def compute_losses(
        self, output: TripletPredictions, matched: TripletTargets, config: MatchingConfig
    ) -> dict[str, Tensor]:
        """Return one output's loss terms. ``matched`` has one row per query."""

    def weight_auxiliary_losses(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weight the loss terms of a supervised output other than the last."""
        return losses
