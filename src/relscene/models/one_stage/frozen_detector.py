"""RRM or SGTR over a two-stage model's frozen detector: the form of the shipped models.

Shapes: B images, N entities, D width.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Discriminator, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.errors import UsageError
from relscene.models import layers
from relscene.models.base import Features
from relscene.models.box_ops import to_corners
from relscene.models.config import TEXT_EMBEDDING_WIDTH, Config
from relscene.models.detectors.dense import DenseConfig
from relscene.models.detectors.ensemble import EnsembleConfig
from relscene.models.detectors.factory import build_detector
from relscene.models.losses import EntityPredictions
from relscene.models.one_stage import denoising, pointers
from relscene.models.one_stage.base import AnyDecoderConfig, TripletQueryModel
from relscene.models.one_stage.decoder import EncoderOutput, TripletTargets
from relscene.models.one_stage.node_merging import Nodes, merge_pairs
from relscene.models.one_stage.pointers import PointerMatchingConfig, PointerPredictions
from relscene.models.one_stage.simulation import simulate_detections
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.models.trainable import (
    Example,
    ModelRecipe,
    Sample,
    Settings,
    StageConfig,
    TargetBuilder,
    TrainingContext,
    TrainingInputs,
)
from relscene.models.two_stage import get_fold
from relscene.models.two_stage.recipe import require_two_stage
from relscene.structures.predictions import Predictions, Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

_TOKEN_GRID_SIZE = 6
_QUERY_SCALE = 0.02  # small, so that what one query learns transfers to the others
_ENTITY_FIELDS = ("boxes", "labels", "ranking_scores", "object_scores")


class DetectorOneStageConfig(Config):
    """A triplet decoder over a frozen detector."""

    kind: Literal["detector-one-stage"] = "detector-one-stage"
    detector: Annotated[DenseConfig | EnsembleConfig | OpenVocabularyConfig, Discriminator("kind")]
    decoder: AnyDecoderConfig


class DetectorOneStageOptions(Settings):
    """The top-level recipe keys."""

    matching: PointerMatchingConfig = PointerMatchingConfig()


class DetectorOneStageStage(StageConfig):
    """With ``use_images``, ``replay`` multiplies the sampling weight of graphs without images."""

    replay: NonNegativeFloat = 0


def pool_features(maps: Tensor, boxes: Tensor) -> Tensor:
    """Average maps (B, side, side, channels) in boxes (B, N, 4), then in the token grid's cells."""
    centers = layers.get_cell_centers(_TOKEN_GRID_SIZE, boxes.device)
    cells = to_corners(centers, torch.ones_like(centers) / _TOKEN_GRID_SIZE)
    regions = torch.cat([boxes, cells.expand(boxes.shape[0], -1, -1)], dim=1)
    return layers.pool_boxes(maps.permute(0, 3, 1, 2), regions, maps.shape[1])


class EntityEncoder(nn.Module):
    """Encodes detections as entity states, and the detector's feature map as a few image tokens."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.label = nn.Linear(TEXT_EMBEDDING_WIDTH, width)
        self.box = layers.build_mlp(layers.BOX_ENCODING_WIDTH + 2, width, width)
        # Zero weights make the first step on images equal to a step without.
        self.image, self.appearance = (nn.Linear(channels, width, bias=False) for _ in range(2))
        nn.init.zeros_(self.image.weight)
        nn.init.zeros_(self.appearance.weight)
        self.dropout = nn.Dropout(0.3)

    def forward(
        self, boxes: Tensor, labels: Tensor, scores: Tensor, words: Tensor, pooled: Tensor | None
    ) -> EncoderOutput:
        """``words`` has a row per class. ``pooled`` is ``pool_features``'s, or None for graphs."""
        scores = scores[..., None]
        inputs = [layers.encode_boxes(boxes), 2 * scores, (scores + 1e-3).log() / 2 + 1]
        states = F.embedding(labels, self.label(16 * (words - words.mean(0))))
        states = states + self.box(torch.cat(inputs, dim=-1))
        tokens = positions = torch.zeros_like(states[:, :1])
        if pooled is not None:
            pooled = self.dropout(0.1 * pooled.float())
            centers = layers.get_cell_centers(_TOKEN_GRID_SIZE, boxes.device)
            states = states + self.appearance(pooled[:, : boxes.shape[1]])
            tokens = self.image(pooled[:, boxes.shape[1] :])
            positions = layers.encode_positions(centers, self.width)[None]
        entities = EntityPredictions(boxes[..., :0], boxes)  # pointers need no class logits
        return EncoderOutput(tokens, positions, None, states, entities)


class DetectorOneStageModel(TripletQueryModel):
    """The optional stage "graphs" trains on simulated detections, and "triplets" on real ones."""

    config_class = DetectorOneStageConfig
    options_type = DetectorOneStageOptions
    stage_type = DetectorOneStageStage
    frozen_module_name = "detector"

    def __init__(self, config: DetectorOneStageConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        detector, decoder, width = config.detector, self.decoder, config.decoder.width
        self.detector = build_detector(detector, vocabulary).requires_grad_(requires_grad=False)
        self.backbones = self.detector.build_backbones()
        self.words = nn.Buffer(torch.zeros(len(vocabulary.objects), TEXT_EMBEDDING_WIDTH))
        self.encoder = EntityEncoder(detector.channels, width)
        self.anchors = pointers.QueryAnchors(decoder.query_count, detector.detections, width)
        use_softmax = config.decoder.kind == "rrm"
        decoder.heads = nn.ModuleList(
            pointers.PointerHead(width, len(vocabulary.predicates), use_softmax=use_softmax)
            for _ in decoder.stages
        )
        for name, parameter in decoder.named_parameters():
            if name.endswith(("queries", "positions")):
                nn.init.normal_(parameter, std=_QUERY_SCALE)
        self.matching = PointerMatchingConfig()

    def detect_entities(self, features: Features, folds: Tensor | None = None) -> Features:
        """Return the entities' ``_ENTITY_FIELDS``, and their "pooled" features."""
        found = self.detector.detect_objects(features, folds)
        fields = (
            found.boxes,
            found.probabilities.argmax(-1),
            found.ranking_scores,
            found.object_scores,
        )
        pooled = pool_features(self.detector.get_feature_maps(features).values, found.boxes)
        return dict(zip(_ENTITY_FIELDS, fields, strict=True), pooled=pooled)

    def compute_frozen_outputs(self, features: Features, example: Example) -> Features:
        fold = get_fold(example, self.detector.fold_count)
        return self.detect_entities(features, torch.tensor([fold], device=self.words.device))

    def predict_triplets(
        self, entities: Features, predicate_bias: Tensor, noised_pairs: Tensor | None = None
    ) -> tuple[Nodes, list[PointerPredictions]]:
        """Return the encoded entities and each supervised output.

        ``noised_pairs`` (B, Q, 2) replaces the anchors with denoising queries.
        """
        boxes, labels, scores, object_scores = (entities[name] for name in _ENTITY_FIELDS)
        encoded = self.encoder(boxes, labels, scores, self.words, entities.get("pooled"))
        nodes = Nodes(boxes, labels, scores, object_scores, encoded.entity_states)
        geometry = pointers.encode_entity_pairs(boxes)
        states: list[Tensor] = []
        outputs: list[PointerPredictions] = []
        for head in self.decoder.heads:
            indices, priors = self.anchors.select_pairs(
                nodes,
                outputs[-1].pair_indices if outputs else noised_pairs,
                allow_duplicates=noised_pairs is not None,
            )
            offsets = self.anchors.encode_pairs(nodes, geometry, indices)
            states = self.decoder.run_stage(encoded._replace(query_offsets=offsets), states)
            partners = tuple(layers.gather_rows(geometry, indices[role]) for role in (1, 0))
            outputs += [head(each, nodes, priors, partners, predicate_bias) for each in states]
        return nodes, outputs

    def predict_stages(
        self, features: Features, text: TextEmbeddings[Tensor]
    ) -> dict[str, Predictions[Tensor]]:
        nodes, outputs = self.predict_triplets(self.detect_entities(features), text.predicate_bias)
        graphs = {}
        for name, index in self.decoder.stages.items():
            output = outputs[index]
            scores = output.compute_triplet_scores(nodes.ranking_scores)
            graphs[name] = merge_pairs(nodes, output.pair_indices, scores, output.states)
        return graphs

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        features, expected = self.extract_features(inputs), TripletTargets.from_targets(targets)
        if not features:
            simulated = simulate_detections(expected.objects, self.config.detector.detections)
            features = dict(zip(_ENTITY_FIELDS, simulated + simulated[-1:], strict=True))
        elif "boxes" not in features:  # else the cache held compute_frozen_outputs's
            features = self.detect_entities(features, targets.extras["fold"])
        nodes, outputs = self.predict_triplets(features, text.predicate_bias)
        is_target = pointers.find_target_entities(nodes, expected, self.matching.min_iou)
        losses = pointers.compute_pointer_losses(
            outputs, nodes, is_target, expected.predicates, self.matching.no_object_weight
        )
        if count := math.ceil(self.matching.denoising_fraction * len(nodes.boxes)):
            queries = denoising.sample_queries(
                is_target[:, :count],
                expected.predicates[:count],
                nodes.ranking_scores[:count] > 0,
                outputs[0].pair_indices.shape[1],
            )
            subset = {name: values[:count] for name, values in features.items()}
            _, outputs = self.predict_triplets(subset, text.predicate_bias, queries.pair_indices)
            losses["denoising"] = denoising.compute_denoising_loss(outputs, queries)
        return losses

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        defaults = {"batch_size": 16, "learning_rate": 1e-3}
        return {"graphs": defaults | {"epochs": 0, "use_images": False}, "triplets": defaults}

    @classmethod
    def select_names(
        cls, recipe: ModelRecipe, vocabulary: Vocabulary, attribute_names: tuple[str, ...]
    ) -> tuple[Vocabulary, tuple[str, ...]]:
        return require_two_stage(recipe.initial_checkpoint).vocabulary, ()

    @classmethod
    def build_for_training(cls, context: TrainingContext) -> Self:
        checkpoint = require_two_stage(context.recipe.initial_checkpoint)
        if checkpoint.config["detector"]["kind"] == "rcnn":
            raise UsageError("initial_checkpoint must name a model without a Faster R-CNN")
        settings = {**context.recipe.model_settings, "detector": checkpoint.config["detector"]}
        model = cls(DetectorOneStageConfig.model_validate(settings), context.vocabulary)
        tensors = checkpoint.state_dict.items()
        state = {
            name: torch.tensor(x) for name, x in tensors if name.startswith(("detector.", "words"))
        }
        model.load_state_dict(state, strict=False)
        model.load_pretrained()
        model.matching = context.recipe.options.matching
        return model

    def select_examples(
        self, stage: DetectorOneStageStage, examples: Sequence[Example]
    ) -> list[Example]:
        with_images = [example for example in examples if example.image_path]
        graphs = [example for example in examples if not example.image_path]
        if not stage.use_images:
            return graphs or with_images
        return with_images + [replace(each, weight=each.weight * stage.replay) for each in graphs]

    def create_target_builder(self, context: TrainingContext, stage: Any) -> TargetBuilder:
        """Select the dense head that never trained on the image, whose errors are realistic."""
        return partial(_select_fold, self.detector.fold_count)


def _select_fold(fold_count: int, sample: Sample) -> dict[str, NDArray[Any]]:
    example = sample.example
    return {"fold": np.array(get_fold(example, fold_count) if example.image_path else -1)}
