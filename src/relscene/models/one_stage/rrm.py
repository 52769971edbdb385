"""RRM, the rough-and-refine model for scene graph generation.

The paper leaves details open. Here the entity terms of its eq. 10 are the EMI outputs, each layer
has self-attention, residuals, norms and a feed-forward block, and the rough part predicts whole
triplets. The loss weights are RelTR's. docs/papers.md lists the other departures.

Shapes: B images, Q queries, D width. A leading axis of 3 holds subject, object and predicate.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models import losses
from relscene.models.attention import Attention, DecoderLayer, FeedForward, Memory
from relscene.models.config import Count, Depth
from relscene.models.losses import EntityPredictions, compute_focal_cost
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

_IGNORE_IOU = 0.7


class RrmConfig(DecoderConfig):
    """RRM. The booleans enable the paper's modules; 0 ``refine_layers`` leaves the rough part."""

    kind: Literal["rrm"] = "rrm"
    predicate_queries: Count = 150
    triplet_queries: Count = 200
    rough_layers: Depth = 6
    refine_layers: Annotated[int, Field(ge=0, le=24)] = 6
    eaq: bool = True
    tqg: bool = True
    fmi: bool = True
    emi: bool = True
    pmi: bool = True
    epr: bool = True


class RoughPart(nn.Module):
    """The entity-aware query and the predicate decoder (eq. 1 and 2)."""

    def __init__(self, config: RrmConfig) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(config.predicate_queries, config.width))
        self.eaq = EntityAwareQuery(config, Attention(config)) if config.eaq else None
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.rough_layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, encoded: EncoderOutput) -> Tensor:
        """Return F_prd (B, Q, D)."""
        states = self.queries.expand(encoded.tokens.shape[0], -1, -1)
        if encoded.query_offsets is not None:
            states = states + encoded.query_offsets[2, :, : len(self.queries)]
        if self.eaq:
            states = self.eaq(states, encoded)
        image = encoded.build_image_memory()
        for layer in self.layers:
            states = layer(states, self.queries, image)
        output: Tensor = self.norm(states)
        return output


class TripletQueryGeneration(nn.Module):
    """TQG: queries of width 3D attend to the entities and are split in three."""

    def __init__(self, config: RrmConfig) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(3, 1, config.triplet_queries, config.width))
        self.fusion = None
        if config.tqg:
            self.fusion = EntityAwareQuery(config, Attention(config, 3 * config.width))

    def forward(self, encoded: EncoderOutput) -> Tensor:
        """Return the queries (3, B, Q, D)."""
        queries: Tensor = self.queries.expand(-1, encoded.tokens.shape[0], -1, -1)
        if encoded.query_offsets is not None:
            queries = queries + encoded.query_offsets[:, :, : queries.shape[2]]
        if self.fusion is None:
            return queries
        # cat(unbind()) would be equivalent, but aborts OpenVINO 2026.5's compiler.
        fused: Tensor = self.fusion(queries.permute(1, 2, 0, 3).flatten(2), encoded)
        return torch.unflatten(fused, 2, (3, -1)).permute(2, 0, 1, 3)


class RefinePath(nn.Module):
    """One layer of one path: FMI over the image, then EMI or PMI over the rough part's states."""

    def __init__(self, config: RrmConfig, *, has_interaction: bool) -> None:
        super().__init__()
        self.self_attention, self.feed_forward = Attention(config), FeedForward(config)
        self.fmi = Attention(config) if config.fmi else None
        self.interaction = Attention(config) if has_interaction else None

    def attend_to_image(self, states: Tensor, positions: Tensor, image: Memory) -> Tensor:
        """Return M_out (eq. 3, 4 and 7)."""
        states = self.self_attention(states, positions)
        output: Tensor = self.fmi(states, positions, image) if self.fmi else states
        return output

    def attend_to_rough(self, states: Tensor, positions: Tensor, rough: Memory) -> Tensor:
        """Return E_out or P_out (eq. 5, 6 and 8)."""
        return self.interaction(states, positions, rough) if self.interaction else states


class RefineLayer(nn.Module):
    """The subject, object and predicate paths."""

    def __init__(self, config: RrmConfig) -> None:
        super().__init__()
        self.has_epr = config.epr
        self.subject = RefinePath(config, has_interaction=config.emi)
        self.object = RefinePath(config, has_interaction=config.emi)
        self.predicate = RefinePath(config, has_interaction=config.pmi)

    def forward(
        self, states: Tensor, positions: Tensor, image: Memory, memories: list[Memory]
    ) -> Tensor:
        """states (3, B, Q, D), positions (3, 1, Q, D), a memory per path -> (3, B, Q, D)."""
        paths = list(enumerate((self.subject, self.object, self.predicate)))
        outputs = [path.attend_to_image(states[i], positions[i], image) for i, path in paths]
        outputs = self._apply_epr(*outputs)
        outputs = [path.attend_to_rough(outputs[i], positions[i], memories[i]) for i, path in paths]
        outputs = self._apply_epr(*outputs)
        return torch.stack([path.feed_forward(outputs[i]) for i, path in paths])

    def _apply_epr(self, subjects: Tensor, objects: Tensor, predicates: Tensor) -> list[Tensor]:
        """Add the entity paths to the predicate path (eq. 9 and 10)."""
        return [subjects, objects, predicates + subjects + objects if self.has_epr else predicates]


class RefinePart(nn.Module):
    """TQG and the refine layers."""

    def __init__(self, config: RrmConfig) -> None:
        super().__init__()
        self.tqg = TripletQueryGeneration(config)
        self.layers = nn.ModuleList(RefineLayer(config) for _ in range(config.refine_layers))
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(3))

    def forward(self, encoded: EncoderOutput, rough: Tensor) -> list[Tensor]:
        """F_prd (B, Q, D) -> each layer's states (3, B, Q, D)."""
        states, image, outputs = self.tqg(encoded), encoded.build_image_memory(), []
        memories = [encoded.build_entity_memory()] * 2 + [Memory(rough, rough)]
        for layer in self.layers:
            states = layer(states, self.tqg.queries, image, memories)
            outputs.append(torch.stack([norm(states[i]) for i, norm in enumerate(self.norms)]))
        return outputs


class Rrm(TripletDecoder):
    """The supervised outputs are the rough part's, then each refine layer's."""

    def __init__(self, config: RrmConfig, class_count: int, predicate_count: int) -> None:
        super().__init__()
        self.query_count = max(config.predicate_queries, config.triplet_queries)
        self.stages = {"rough": 0}
        self.rough, self.refine = RoughPart(config), None
        if config.refine_layers:
            self.stages["refined"], self.refine = config.refine_layers, RefinePart(config)
        self.heads = nn.ModuleList(
            TripletHead(config.width, class_count, 3, predicate=predicate_count + 1)
            for _ in self.stages
        )

    def run_stage(self, encoded: EncoderOutput, previous: list[Tensor]) -> list[Tensor]:
        if not (previous and self.refine):
            return [self.rough(encoded).expand(3, -1, -1, -1)]
        outputs: list[Tensor] = self.refine(encoded, previous[0][2])
        return outputs

    def select_candidates(
        self, output: TripletPredictions, encoded: EncoderOutput, predicate_bias: Tensor
    ) -> TripletCandidates:
        scores = (output.predicate_logits + F.pad(predicate_bias, (0, 1))).softmax(-1)[..., :-1]
        batch_size, query_count, _ = scores.shape
        pairs = torch.arange(2 * query_count, device=scores.device).view(2, -1).T
        return TripletCandidates(
            EntityPredictions(*(torch.cat(x, dim=1) for x in zip(*output.entities, strict=True))),
            output.states[:2].transpose(0, 1).flatten(1, 2),
            pairs.repeat(batch_size, 1, 1),
            torch.ones_like(scores[..., 0], dtype=torch.bool),
            scores,
            output.states[2],
        )

    def compute_cost(
        self,
        output: TripletPredictions,
        entities: EntityPredictions,
        targets: TripletTargets,
        config: MatchingConfig,
    ) -> Tensor:
        probabilities = output.predicate_logits.softmax(-1)
        probability = losses.gather_probabilities(probabilities, targets.predicates)
        cost = compute_focal_cost(probability) / 2
        for role in zip(output.entities, targets.entities, strict=True):
            probability, l1, giou, iou = losses.compare_entities(*role)
            cost = cost + compute_focal_cost(probability) + 5 * l1 - 2 * giou
            cost = cost.masked_fill(iou < config.min_iou, torch.inf)
        return cost

    def compute_losses(
        self, output: TripletPredictions, matched: TripletTargets, config: MatchingConfig
    ) -> dict[str, Tensor]:
        terms, weights = {}, losses.EntityLossWeights()
        for role, entities, targets in zip(ROLES, output.entities, matched.entities, strict=True):
            # Relations are annotated sparsely, so an unmatched query may detect a true object.
            iou = losses.compare_entities(entities, matched.objects).iou
            is_ignored = (iou >= _IGNORE_IOU).any(2)
            no_object_weight = config.no_object_weight * ~is_ignored
            terms[role] = losses.compute_entity_loss(entities, targets, weights, no_object_weight)
        terms["predicate"] = losses.compute_class_loss(
            output.predicate_logits, matched.predicates, config.no_object_weight
        )
        return terms
