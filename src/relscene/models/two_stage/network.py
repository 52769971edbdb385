"""Inference of a two-stage model: detection, labeling, and the scoring and selection of pairs.

Shapes: B images, N objects, R pairs, C classes, P predicates.
"""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BeforeValidator, Discriminator
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.checkpoints.hub import MINILM, Pretrained
from relscene.checkpoints.metadata import EmbeddingTable, ModelMetadata
from relscene.models.base import Features, SceneGraphModel
from relscene.models.box_ops import compute_intersection
from relscene.models.config import TEXT_EMBEDDING_WIDTH, Config
from relscene.models.detectors.base import Detections, FeatureMaps
from relscene.models.detectors.dense import DenseConfig
from relscene.models.detectors.factory import DetectorConfig, build_detector
from relscene.models.heads.config import ContextConfig, EasgConfig, FreqConfig, MotifsConfig
from relscene.models.heads.context import ContextHead, assign_labels, gather_pair_inputs
from relscene.models.heads.frequency import PriorTables
from relscene.models.layers import Tensors, argsort_descending, disable_autocast, gather_rows
from relscene.structures.predictions import (
    MIN_PREDICATE_SCORE,
    InputObjects,
    Predictions,
    TextEmbeddings,
)
from relscene.structures.vocabulary import Vocabulary

_MAX_DETECTED_PAIR_COUNT = 10_000
# Bounds on the pairs of one image that are scored at once, and on their pooled features.
_MAX_CHUNK_SIZE, _MAX_POOLED_VALUE_COUNT = 2**15, 2**24


def _default_to_kind(kind: str) -> BeforeValidator:
    return BeforeValidator(lambda x: {"kind": kind} | x if isinstance(x, dict) else x)


class TwoStageConfig(Config):
    """A detector, a relation head, and the encoder that matches supplied labels to classes."""

    kind: Literal["two-stage"] = "two-stage"
    detector: Annotated[DetectorConfig, Discriminator("kind"), _default_to_kind("dense")] = (
        DenseConfig()
    )
    head: Annotated[
        FreqConfig | MotifsConfig | EasgConfig, Discriminator("kind"), _default_to_kind("easg")
    ] = EasgConfig()
    words: Pretrained = MINILM


class _Objects(NamedTuple):
    """The final objects, with what the pair scorer needs."""

    boxes: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N); -1 for a supplied label that matches no class
    object_scores: Tensor  # (B, N)
    ranking_scores: Tensor  # (B, N)
    embeddings: Tensor  # (B, N, D)
    pooling_boxes: Tensor  # (B, N, 4): the boxes before relabeling
    roles: Tensor | None = None
    maps: FeatureMaps | None = None


class TwoStageNetwork(SceneGraphModel):
    """Inference for SGDet, SGCls and PredCls. ``TwoStageModel`` adds training."""

    config_class = TwoStageConfig
    config: TwoStageConfig

    def __init__(self, config: TwoStageConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        class_count, head = len(vocabulary.objects), config.head
        self.detector = build_detector(config.detector, vocabulary)
        self.backbones = self.detector.build_backbones()
        self.words = nn.Buffer(torch.zeros(class_count, TEXT_EMBEDDING_WIDTH))
        self.head, self.chunk_size, word_width = None, _MAX_CHUNK_SIZE, None
        if isinstance(head, ContextConfig):
            sizes = config.detector.channels, class_count, len(vocabulary.predicates)
            self.head, word_width = ContextHead(head, *sizes), head.word_vectors.width
            pooled_size = head.channels * head.pool_size**2
            self.chunk_size = min(_MAX_CHUNK_SIZE, _MAX_POOLED_VALUE_COUNT // pooled_size)
        self.tables = PriorTables(vocabulary, head.smoothing, word_width)

    def describe(self) -> ModelMetadata:
        head, options = self.config.head, dict[str, Any]()
        if isinstance(head, ContextConfig):
            embeds_any_label = head.word_vectors.kind == "encoder" and not head.trained_embeddings
            encoder = head.word_vectors.encoder if embeds_any_label else None
            options["embedding_widths"] = head.width, head.union_width
            options["input_table"] = EmbeddingTable(tensor_name="tables.words", encoder=encoder)
        return ModelMetadata(
            tasks=("sgdet", "sgcls", "predcls", "refer"),
            backbones=self.describe_backbones(),
            matching_table=EmbeddingTable(tensor_name="words", encoder=self.config.words),
            max_pair_count=self.chunk_size,
            **options,
        )

    @disable_autocast
    def predict_from_features(
        self,
        features: Features,
        text: TextEmbeddings[Tensor],
        objects: InputObjects[Tensor] | None = None,
        folds: Tensor | None = None,
    ) -> Predictions[Tensor]:
        detections = self.get_detections(features, objects, folds)
        labeled = self._label_objects(features, detections, objects)
        if objects is None:
            pairs = _list_all_pairs(detections.boxes)
            chunks = pairs.split(self.chunk_size, dim=1)
        else:
            chunks = (objects.pair_indices,)
        is_allowed = self._build_pair_mask(labeled, is_supplied=objects is not None)
        best: Tensors = ()
        for chunk in chunks:
            scored = self._score_pairs(labeled, chunk, is_allowed, text.predicate_bias)
            if best:
                scored = tuple(torch.cat(x, dim=1) for x in zip(best, scored, strict=True))
            count = min(_MAX_DETECTED_PAIR_COUNT, scored[0].shape[1]) if objects is None else None
            order = argsort_descending(scored[0], count)
            best = tuple(gather_rows(field, order) for field in scored)
        triplet_scores, pairs, predicate_scores, *embeddings = best
        return Predictions(
            boxes=labeled.boxes,
            label_indices=labeled.labels.clamp(min=0),
            object_scores=labeled.object_scores,
            ranking_scores=labeled.ranking_scores,
            attribute_scores=_create_empty_features(labeled.boxes),
            pair_indices=pairs,
            predicate_scores=predicate_scores,
            triplet_scores=triplet_scores,
            object_embeddings=labeled.embeddings,
            relation_embeddings=embeddings[0] if embeddings else _create_empty_features(pairs),
        )

    def get_detections(
        self, features: Features, objects: InputObjects[Tensor] | None, folds: Tensor | None = None
    ) -> Detections:
        """Detect objects (SGDet), classify supplied boxes (SGCls) or wrap them (PredCls)."""
        if objects is None:
            return self.detector.detect_objects(features, folds)
        if objects.label_indices is None:
            probabilities = self.detector.classify_boxes(features, objects.boxes, folds)
        else:
            probabilities = torch.ones_like(objects.scores)[..., None]
        scores = probabilities.amax(-1) * objects.scores
        return Detections(objects.boxes, probabilities, scores, scores)

    def _label_objects(
        self, features: Features, detections: Detections, objects: InputObjects[Tensor] | None
    ) -> _Objects:
        boxes, probabilities, object_scores, ranking_scores, class_boxes = detections
        supplied_labels = None if objects is None else objects.label_indices
        labels = probabilities.argmax(-1) if supplied_labels is None else supplied_labels
        if (head := self.head) is None:
            embeddings = _create_empty_features(boxes)
            return _Objects(boxes, labels, object_scores, ranking_scores, embeddings, boxes)
        maps = None
        if head.config.use_pixels:
            maps = head.reduce_maps(self.detector.get_feature_maps(features))
        if objects is not None and supplied_labels is not None:
            words = objects.label_embeddings
            if words is None:
                words = F.embedding(labels.clamp(min=0), self.tables.words)
            context = head.encode_objects(maps, detections, words)
        else:
            context = head.encode_objects(maps, detections, probabilities @ self.tables.words)
            valid = ranking_scores > 0
            probabilities = head.decode_labels(context, detections).softmax(-1)[..., :-1]
            if objects is None:
                candidates = boxes[:, :, None] if class_boxes is None else class_boxes
                new_labels = assign_labels(probabilities, candidates, valid, head.config.label_nms)
            else:
                new_labels = probabilities.argmax(-1)
            ranking_scores = probabilities.gather(2, new_labels[..., None])[..., 0] * valid
            if objects is None:
                object_scores = torch.where(new_labels == labels, object_scores, ranking_scores)
            else:
                object_scores = ranking_scores
            labels, words = new_labels, F.embedding(new_labels, self.tables.words)
            if class_boxes is not None:
                boxes = class_boxes.gather(2, labels[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
        roles = head.encode_edges(context, words)
        scores = object_scores, ranking_scores
        return _Objects(boxes, labels, *scores, context.states, detections.boxes, roles, maps)

    def _build_pair_mask(self, objects: _Objects, *, is_supplied: bool) -> Tensor:
        """(B, N, N): the pairs to score. The overlap filter applies only if some pair passes it."""
        valid, boxes = objects.ranking_scores > 0, objects.boxes
        indices = torch.arange(valid.shape[1], device=valid.device)
        mask = valid[..., None] & valid[:, None] & (indices[:, None] != indices)
        if self.config.head.overlap and (self.head is None or not is_supplied):
            overlapping = mask & (compute_intersection(boxes[:, :, None], boxes[:, None]) > 0)
            mask = overlapping | (mask & ~overlapping.flatten(1).any(1)[:, None, None])
        return mask

    def _score_pairs(
        self, objects: _Objects, pairs: Tensor, is_allowed: Tensor, predicate_bias: Tensor
    ) -> Tensors:
        """Return the triplet scores, the pairs, their predicate scores and any embeddings."""
        subjects, targets = pairs.unbind(-1)
        labels, shape = objects.labels, subjects.shape
        classes = labels.gather(1, subjects), labels.gather(1, targets)
        codes = self.tables.encode_class_pairs(*classes).flatten()
        frequencies = self.tables.compute_frequencies(codes)
        if self.head is None or objects.roles is None:
            # "No relation" keeps its probability, so that rarely related classes rank low.
            logits, embeddings = frequencies.log(), list[Tensor]()
        else:
            images = torch.arange(shape[0], device=pairs.device)[:, None].expand(shape).flatten()
            inputs = gather_pair_inputs(
                objects.pooling_boxes, objects.roles, images, pairs.flatten(0, 1)
            )
            logits, *embeddings = self.head.score_pairs(objects.maps, inputs, frequencies, codes)
        scores = (logits + F.pad(predicate_bias, (0, 1))).softmax(-1)[:, :-1].unflatten(0, shape)
        mask = is_allowed.float().flatten(1).gather(1, subjects * labels.shape[1] + targets)
        ranking_scores = objects.ranking_scores
        confidence = mask * ranking_scores.gather(1, subjects) * ranking_scores.gather(1, targets)
        triplet_scores = confidence * scores.amax(-1).clamp(min=MIN_PREDICATE_SCORE)
        embeddings = [each.unflatten(0, shape) for each in embeddings]
        return triplet_scores, pairs, scores * mask[..., None], *embeddings


def _create_empty_features(rows: Tensor) -> Tensor:
    """(B, N, ...) -> (B, N, 0)."""
    return torch.zeros(*rows.shape[:2], 0, device=rows.device)


def _list_all_pairs(boxes: Tensor) -> Tensor:
    """(B, N * (N - 1), 2): every ordered pair of different objects."""
    batch_size, count = boxes.shape[:2]
    indices = torch.arange(count * (count - 1), device=boxes.device)
    subjects, objects = indices // (count - 1), indices % (count - 1)
    pairs = torch.stack([subjects, objects + (objects >= subjects).long()], dim=-1)
    return pairs.expand(batch_size, -1, -1)
