"""The base class of a user's relation head over the frozen detector of a two-stage model.

Shapes: B images, N objects, R pairs, C classes, P predicates.
"""

from abc import abstractmethod
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from relscene.checkpoints.metadata import ModelMetadata, Task
from relscene.errors import ModelError
from relscene.models.base import Features, SceneGraphModel
from relscene.models.config import Config
from relscene.models.detectors.base import FeatureMaps
from relscene.models.heads.regions import pool_regions
from relscene.models.layers import argsort_descending, disable_autocast, gather_rows
from relscene.models.losses import build_pair_targets, compute_predicate_loss
from relscene.models.trainable import ModelRecipe, TrainingContext, TrainingInputs
from relscene.models.two_stage.initialization import copy_tensors
from relscene.models.two_stage.model import TwoStageModel
from relscene.models.two_stage.network import TwoStageConfig
from relscene.models.two_stage.recipe import require_two_stage
from relscene.structures.predictions import (
    MIN_PREDICATE_SCORE,
    InputObjects,
    Predictions,
    Targets,
    TextEmbeddings,
)
from relscene.structures.vocabulary import Vocabulary


class RelationHeadConfig(Config):
    """A subclass adds the head's settings, which a recipe's [model] table sets."""

    kind: str
    base: TwoStageConfig  # has the detector of the initial checkpoint


class RelationHeadModel(SceneGraphModel):
    """A subclass adds its layers and ``score_pairs``, and gets PredCls, SGCls and SGDet.

    The head trains on true boxes and labels. Its classes are the detector's, and its predicates
    are the data's.
    """

    config_class = RelationHeadConfig

    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        base = TwoStageModel(config.base, vocabulary).requires_grad_(requires_grad=False)
        self.backbones, self.detector = base.backbones, base.detector
        self.channel_count: int = config.base.detector.channels

    @abstractmethod
    def score_pairs(self, maps: FeatureMaps, objects: InputObjects[Tensor]) -> Tensor:
        """Return the logits (B, R, P + 1) of ``objects.pair_indices``; the last is "no relation".

        ``objects.label_indices`` are in ``range(C + 1)``, where C is a label outside the classes.
        """

    def compute_pair_losses(self, logits: Tensor, is_true: Tensor) -> dict[str, Tensor]:
        """Return the loss terms of the batch's pairs. Both arguments are (pairs, P + 1)."""
        return {"predicates": compute_predicate_loss(logits, is_true)}

    @staticmethod
    def pool_features(maps: FeatureMaps, boxes: Tensor, size: int = 2) -> Tensor:
        """Apply RoIAlign: boxes (B, N, 4) -> (B, N, ``channel_count``, size, size)."""
        image_indices = torch.arange(boxes.shape[0], device=boxes.device)[:, None]
        image_indices = image_indices.expand(boxes.shape[:2]).flatten()
        pooled = pool_regions(maps, image_indices, boxes.flatten(0, 1), size)
        return pooled.reshape(*boxes.shape[:2], *pooled.shape[1:])

    def describe(self) -> ModelMetadata:
        tasks: tuple[Task, ...] = "sgdet", "sgcls", "predcls", "refer"
        return ModelMetadata(tasks=tasks, backbones=self.describe_backbones())

    @disable_autocast
    def predict_from_features(
        self,
        features: Features,
        text: TextEmbeddings[Tensor],
        objects: InputObjects[Tensor] | None = None,
    ) -> Predictions[Tensor]:
        if objects is None:
            boxes, probabilities, object_scores, scores, _ = self.detector.detect_objects(features)
            objects = InputObjects(boxes, scores, _list_pairs(scores), probabilities.argmax(-1))
        else:
            if objects.label_indices is None:
                best = self.detector.classify_boxes(features, objects.boxes).max(-1)
                scores = objects.scores * best.values
                objects = objects._replace(scores=scores, label_indices=best.indices)
            object_scores = objects.scores
        assert objects.label_indices is not None
        logits = self._compute_logits(features, objects)
        predicate_scores = (logits + F.pad(text.predicate_bias, (0, 1))).softmax(-1)[..., :-1]
        confidences = _compute_pair_confidences(objects)
        triplet_scores = confidences * predicate_scores.amax(-1).clamp(min=MIN_PREDICATE_SCORE)
        order = argsort_descending(triplet_scores)
        return Predictions(
            boxes=objects.boxes,
            label_indices=objects.label_indices.clamp(min=0),
            object_scores=object_scores,
            ranking_scores=objects.scores,
            attribute_scores=objects.boxes[..., :0],
            pair_indices=gather_rows(objects.pair_indices, order),
            predicate_scores=gather_rows(predicate_scores, order),
            triplet_scores=gather_rows(triplet_scores, order),
            object_embeddings=objects.boxes[..., :0],
            relation_embeddings=predicate_scores[..., :0],
        )

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        scores = (targets.label_indices >= 0).float()
        objects = InputObjects(targets.boxes, scores, _list_pairs(scores), targets.label_indices)
        logits = self._compute_logits(self.extract_features(inputs), objects)
        is_true = build_pair_targets(targets, len(self.vocabulary.predicates)).flatten(1, 2)
        is_pair = _compute_pair_confidences(objects) > 0
        return self.compute_pair_losses(logits[is_pair], is_true[is_pair])

    def _compute_logits(self, features: Features, objects: InputObjects[Tensor]) -> Tensor:
        assert objects.label_indices is not None
        labels = objects.label_indices
        labels = labels.masked_fill(labels < 0, len(self.vocabulary.objects))
        maps = self.detector.get_feature_maps(features)
        logits = self.score_pairs(maps, objects._replace(label_indices=labels))
        expected_shape = (*objects.pair_indices.shape[:2], len(self.vocabulary.predicates) + 1)
        if not torch.compiler.is_exporting() and logits.shape != expected_shape:
            raise ModelError(
                f"{type(self).__name__}.score_pairs returned shape {tuple(logits.shape)}; "
                f"expected (B, R, P + 1) = {expected_shape}"
            )
        return logits.float()

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        return {"head": {"epochs": 10, "batch_size": 8, "learning_rate": 1e-3}}

    @classmethod
    def select_names(
        cls, recipe: ModelRecipe, vocabulary: Vocabulary, attribute_names: tuple[str, ...]
    ) -> tuple[Vocabulary, tuple[str, ...]]:
        checkpoint = require_two_stage(recipe.initial_checkpoint)
        return Vocabulary(checkpoint.vocabulary.objects, vocabulary.predicates), ()

    @classmethod
    def build_for_training(cls, context: TrainingContext) -> Self:
        checkpoint = require_two_stage(context.recipe.initial_checkpoint)
        base = {"detector": checkpoint.config["detector"], "head": {"kind": "freq"}}
        config = cls.config_class.model_validate({**context.recipe.model_settings, "base": base})
        model = cls(config, context.vocabulary)
        copy_tensors(model, checkpoint, ("backbones.", "detector."))
        model.load_pretrained()
        return model


def _list_pairs(scores: Tensor) -> Tensor:
    """(B, N) -> (B, N * N, 2): every ordered pair in row order. Equal indices mark padding."""
    count = scores.shape[1]
    indices = torch.arange(count * count, device=scores.device)
    return torch.stack([indices // count, indices % count], dim=-1).expand(scores.shape[0], -1, -1)


def _compute_pair_confidences(objects: InputObjects[Tensor]) -> Tensor:
    """(B, R): the product of each pair's object scores, or 0 for padding."""
    first, second = objects.pair_indices.unbind(-1)
    return objects.scores.gather(1, first) * objects.scores.gather(1, second) * (first != second)
