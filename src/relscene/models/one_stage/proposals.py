"""Inference for the RRM and SGTR checkpoints of format version 1 that contain a two-stage model.

Their queries are initialized from that model's best pairs, and their heads predict residuals.

Shapes: B images, N detections, Q queries, C classes, P predicates, D width.
"""

from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.errors import UsageError
from relscene.models import layers
from relscene.models.base import Features
from relscene.models.box_ops import compute_pairwise_iou, to_center_size
from relscene.models.config import TEXT_EMBEDDING_WIDTH, Config
from relscene.models.layers import build_mlp, gather_rows
from relscene.models.losses import EntityPredictions
from relscene.models.one_stage.base import AnyDecoderConfig, TripletQueryModel
from relscene.models.one_stage.decoder import ROLES, EncoderOutput, TripletPredictions
from relscene.models.trainable import (
    ModelRecipe,
    TrainingInputs,
)
from relscene.models.two_stage import TwoStageConfig, TwoStageModel
from relscene.structures.predictions import Predictions, Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

_MIN_PROBABILITY, _BOX_EPSILON = 1e-6, 1e-3
_MIN_NO_RELATION_PROBABILITY = 0.05
_DETECTION_IOU = 0.5
_TRAINING_ERROR = "proposal-one-stage cannot be trained; set model.kind to detector-one-stage"


class ProposalOneStageConfig(Config):
    """A triplet decoder over a two-stage model with the dense detector."""

    kind: Literal["proposal-one-stage"] = "proposal-one-stage"
    proposal_model: TwoStageConfig
    decoder: AnyDecoderConfig

    @model_validator(mode="after")
    def _check_detector(self) -> Self:
        if self.proposal_model.detector.kind != "dense":
            raise ValueError("proposals require a two-stage model with the dense detector")
        return self


class Proposals(NamedTuple):
    """A two-stage model's detections and best pairs. Padding is zero."""

    words: Tensor  # (B, N, TEXT_EMBEDDING_WIDTH)
    probabilities: Tensor  # (B, N, C + 1); the last class is "no object"
    boxes: Tensor  # (B, N, 4)
    pair_indices: Tensor  # (B, Q, 2)
    triplet_scores: Tensor  # (B, Q, P)


class ProposalEncoder(nn.Module):
    """Encodes DINOv2's last layer as image tokens, detections as entities and pairs as queries."""

    def __init__(self, token_width: int, width: int, predicate_count: int) -> None:
        super().__init__()
        self.token_width, self.width = token_width, width
        # The stored tensor names have the index 1.
        self.image = nn.Sequential(nn.Identity(), nn.Linear(token_width, width))
        self.appearance = nn.Sequential(nn.Identity(), nn.Linear(width, width))
        self.entity = build_mlp(TEXT_EMBEDDING_WIDTH + layers.BOX_ENCODING_WIDTH + 2, width, width)
        self.role_projection = nn.Linear(2 * width, width)
        self.pair = build_mlp(layers.PAIR_ENCODING_WIDTH + predicate_count + 1, width, width)

    def forward(self, patch_map: Tensor, proposals: Proposals) -> EncoderOutput:
        """``patch_map`` (B, side, side, channels) ends with the last layer's channels."""
        words, probabilities, boxes, pair_indices, scores = proposals
        cells = F.avg_pool2d(patch_map[..., -self.token_width :].permute(0, 3, 1, 2), 2)
        tokens, side = self.image(cells.flatten(2).mT), cells.shape[2]
        appearance = self.appearance(layers.pool_boxes(tokens.mT, boxes, side))
        confidence = 1 - probabilities[..., -1:]
        inputs = [8 * words, layers.encode_boxes(boxes), 2 * confidence, _encode_score(confidence)]
        states = self.entity(torch.cat(inputs, dim=-1)) + 0.3 * appearance

        role_states = [gather_rows(states, indices) for indices in pair_indices.unbind(-1)]
        role_boxes = [gather_rows(boxes, indices) for indices in pair_indices.unbind(-1)]
        total = scores.sum(-1, keepdim=True)
        geometry = layers.encode_box_pairs(*role_boxes)
        inputs = [geometry, 4 * scores / (total + 1e-6), _encode_score(total)]
        predicates = self.pair(torch.cat(inputs, dim=-1))
        predicates = predicates + self.role_projection(torch.cat(role_states, dim=-1))
        positions = layers.encode_positions(layers.get_cell_centers(side, boxes.device), self.width)
        entities = EntityPredictions((probabilities + _MIN_PROBABILITY).log(), boxes)
        query_offsets = torch.stack([*role_states, predicates])
        return EncoderOutput(tokens, positions[None], None, states, entities, query_offsets)


class ProposalOneStageModel(TripletQueryModel):
    """It has the vocabulary of its ``proposal_model``, which detects and proposes."""

    config_class = ProposalOneStageConfig

    def __init__(self, config: ProposalOneStageConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        model = TwoStageModel(config.proposal_model, vocabulary).requires_grad_(requires_grad=False)
        self.backbones, model.backbones = model.backbones, nn.ModuleDict()
        assert model.config.detector.kind == "dense"
        self.proposal_model, self.frozen_config = model, model.config.detector.frozen
        widths = self.frozen_config.dino_width, config.decoder.width
        self.encoder = ProposalEncoder(*widths, len(vocabulary.predicates))
        self.prior_gains = nn.ModuleList(
            nn.ParameterDict({name: torch.ones(1) for name, _ in head.named_children()})
            for head in self.decoder.heads
        )

    def build_proposals(self, detected: Predictions[Tensor]) -> Proposals:
        """Convert the proposal model's predictions."""
        is_object = (detected.ranking_scores > 0)[..., None]
        one_hot = layers.encode_one_hot(detected.label_indices, len(self.vocabulary.objects))
        confidence = detected.ranking_scores[..., None]
        query_count = self.decoder.query_count
        is_pair = (detected.triplet_scores > 0)[..., None]
        pair_indices, scores = (
            F.pad(values[:, :query_count], (0, 0, 0, max(query_count - values.shape[1], 0)))
            for values in (detected.pair_indices * is_pair, detected.predicate_scores)
        )
        subjects, objects = (gather_rows(confidence, rows) for rows in pair_indices.unbind(-1))
        return Proposals(
            self.proposal_model.words[detected.label_indices] * is_object,
            torch.cat([one_hot * confidence, 1 - confidence], dim=-1),
            detected.boxes * is_object,
            pair_indices,
            scores * subjects * objects,
        )

    def predict_triplets(
        self, features: Features, detected: Predictions[Tensor]
    ) -> tuple[EncoderOutput, list[TripletPredictions]]:
        """Return the decoder's input and each of its supervised outputs."""
        proposals, outputs = self.build_proposals(detected), []
        side = self.frozen_config.grid_size
        patch_map = features["dinov2_tokens"][:, 1:].float().unflatten(1, (side, side))
        encoded = self.encoder(patch_map, proposals)
        priors = self._compute_priors(proposals, encoded.entities)
        for index, states in enumerate(self.decoder(encoded)):
            head_index = self.decoder.get_head_index(index)
            gains = dict(self.prior_gains[head_index].named_parameters())
            logits = {
                name: residual + gains[name] * priors[name][:, : states.shape[2]]
                for name, residual in self.decoder.heads[head_index](states).items()
            }
            outputs.append(TripletPredictions.from_logits(logits, states))
        return encoded, outputs

    def _compute_priors(
        self, proposals: Proposals, entities: EntityPredictions
    ) -> dict[str, Tensor]:
        """Return the proposals as the logits of a ``TripletHead``."""
        priors, scores = {}, proposals.triplet_scores
        box_logits = _compute_logit(torch.cat(to_center_size(entities.boxes), dim=-1), _BOX_EPSILON)
        for role, indices in zip(ROLES, proposals.pair_indices.unbind(-1), strict=True):
            priors[f"{role}_class"] = gather_rows(entities.logits, indices)
            priors[f"{role}_box"] = gather_rows(box_logits, indices)
        if self.config.decoder.kind == "sgtr":
            priors["vector"] = torch.cat([priors[f"{role}_box"][..., :2] for role in ROLES], dim=-1)
            return priors | {"predicate": _compute_logit(scores, _MIN_PROBABILITY)}
        no_relation = (1 - scores.sum(-1, keepdim=True)).clamp(min=_MIN_NO_RELATION_PROBABILITY)
        probabilities = torch.cat([scores, no_relation], dim=-1)
        return priors | {"predicate": (probabilities + _MIN_PROBABILITY).log()}

    def predict_stages(
        self, features: Features, text: TextEmbeddings[Tensor]
    ) -> dict[str, Predictions[Tensor]]:
        unbiased = text._replace(predicate_bias=torch.zeros_like(text.predicate_bias))
        detected = self.proposal_model.predict_from_features(features, unbiased)
        encoded, outputs = self.predict_triplets(features, detected)
        stages = self.decode_stages(encoded, outputs, text.predicate_bias, is_joint=True)
        return {name: _copy_object_scores(graph, detected) for name, graph in stages.items()}

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        raise UsageError(_TRAINING_ERROR)

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        raise UsageError(_TRAINING_ERROR)


def _copy_object_scores(
    graph: Predictions[Tensor], detected: Predictions[Tensor]
) -> Predictions[Tensor]:
    """Give each node the object score of the detection that it refines."""
    is_same = compute_pairwise_iou(graph.boxes, detected.boxes) > _DETECTION_IOU
    is_same = is_same & (graph.label_indices[..., None] == detected.label_indices[:, None])
    scores = (is_same * detected.object_scores[:, None]).amax(2)
    return graph._replace(object_scores=scores * (graph.ranking_scores > 0))


def _encode_score(scores: Tensor) -> Tensor:
    return (scores + 1e-4).log() / 2 + 1


def _compute_logit(probabilities: Tensor, epsilon: float) -> Tensor:
    probabilities = probabilities.clamp(epsilon, 1 - epsilon)
    return probabilities.log() - (1 - probabilities).log()
