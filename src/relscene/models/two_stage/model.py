"""The training hooks of a two-stage model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from relscene.checkpoints.format import Checkpoint
from relscene.errors import DataError, UsageError
from relscene.models.coco import COCO_CLASSES
from relscene.models.detectors.dense import DenseDetector
from relscene.models.detectors.dense_losses import compute_dense_losses, compute_rescorer_losses
from relscene.models.detectors.ensemble import EnsembleDetector
from relscene.models.detectors.open_vocabulary import OpenVocabularyDetector
from relscene.models.detectors.rcnn import RcnnDetector
from relscene.models.heads.config import ContextConfig
from relscene.models.heads.context import append_class_indicators
from relscene.models.heads.frequency import count_triplets
from relscene.models.trainable import (
    Example,
    ModelRecipe,
    Sample,
    TargetBuilder,
    TrainingContext,
    TrainingInputs,
)
from relscene.models.two_stage import initialization
from relscene.models.two_stage.head_losses import HeadCriterion, SourceStatistics
from relscene.models.two_stage.network import TwoStageNetwork
from relscene.models.two_stage.recipe import (
    TASKS,
    TwoStageOptions,
    TwoStageStage,
    build_default_stages,
    read_detector_checkpoints,
    read_head_checkpoint,
    resolve_config,
)
from relscene.structures.predictions import Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary, canonicalize_object

log = logging.getLogger(__name__)

_MIN_IMAGE_COUNT = 4
_MAX_RESCORER_IMAGE_COUNT = 1500  # more images do not improve so small a network
_DENSE_DRAW_COUNT = 4  # draws of each image in an epoch of the dense stage
_DETECTOR_PREFIXES, _HEAD_PREFIXES = ("backbones.", "detector."), ("head.", "tables.")


class TwoStageModel(TwoStageNetwork):
    """Trains the detector, then the relation head on graphs alone and on detections."""

    options_type = TwoStageOptions
    stage_type = TwoStageStage
    adapts_checkpoints = True
    keeps_unknown_labels = True  # they reach the head through their word vectors
    training_only_names = ("source_offsets",)

    # Set in training only. Each auxiliary source learns an offset of the union feature, which
    # absorbs its annotation conventions.
    source_offsets: Tensor
    _label_vectors: Tensor
    _statistics: SourceStatistics
    _stage: TwoStageStage
    _needs_roi_weights = False

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        return build_default_stages(recipe)

    @classmethod
    def get_parent_checkpoint(cls, recipe: ModelRecipe) -> Checkpoint | None:
        sources = read_detector_checkpoints(recipe)
        return (
            sources.get("open-vocabulary")
            or sources.get("two-stage")
            or read_head_checkpoint(recipe)
        )

    @classmethod
    def select_names(
        cls, recipe: ModelRecipe, vocabulary: Vocabulary, attribute_names: tuple[str, ...]
    ) -> tuple[Vocabulary, tuple[str, ...]]:
        objects, source = vocabulary.objects, read_detector_checkpoints(recipe).get("two-stage")
        if source and recipe.options.detector:
            objects = source.vocabulary.objects
        elif recipe.options.coco and resolve_config(recipe).detector.kind != "rcnn":
            names = dict.fromkeys(map(canonicalize_object, COCO_CLASSES.values()))
            objects += tuple(name for name in names if vocabulary.find_object(name) is None)
        return Vocabulary(objects, vocabulary.predicates), ()

    @classmethod
    def build_for_training(cls, context: TrainingContext) -> Self:
        recipe, vocabulary = context.recipe, context.vocabulary
        config, label_vectors = resolve_config(recipe), torch.zeros(0)
        if isinstance(config.head, ContextConfig) and not recipe.options.head:
            inherited = config.head.word_vectors
            source, label_vectors = initialization.select_word_vectors(context, inherited)
            if config.head.trained_embeddings:
                label_vectors = append_class_indicators(label_vectors, len(vocabulary.objects))
                source = source.model_copy(update={"width": label_vectors.shape[1]})
            head = config.head.model_copy(update={"word_vectors": source})
            config = config.model_copy(update={"head": head})
        model = cls(config, vocabulary)
        model.load_pretrained()
        # Rounded to float16, as the checkpoint stores them.
        model.words.copy_(context.embed_names(config.words, vocabulary.objects).half())
        model._label_vectors = nn.Buffer(label_vectors.half().float(), persistent=False)
        model._statistics = _collect_statistics(context)
        model._initialize_detector(context)
        model._initialize_head(context)
        return model

    def _initialize_detector(self, context: TrainingContext) -> None:
        options, detector = context.recipe.options, self.detector
        source = read_detector_checkpoints(context.recipe).get("two-stage")
        if isinstance(detector, OpenVocabularyDetector | EnsembleDetector):
            initialization.load_frozen_detector(detector, context.recipe)
            return
        if source and options.detector:
            initialization.copy_tensors(self, source, _DETECTOR_PREFIXES)
            return
        examples = [each for each in context.examples if each.image_path and not each.is_auxiliary]
        if len(examples) < _MIN_IMAGE_COUNT:
            raise DataError(
                f"{len(examples)} labeled images are too few to train a detector; "
                f"it needs at least {_MIN_IMAGE_COUNT}"
            )
        if source:
            old, new = source.vocabulary, self.vocabulary
            log.info(
                "The initial checkpoint has %d of the %d classes and %d of the %d predicates",
                *(sum(old.find_object(name) is not None for name in new.objects), len(new.objects)),
                sum(old.find_predicate(name) is not None for name in new.predicates),
                len(new.predicates),
            )
            initialization.remap_tensors(self, source, _DETECTOR_PREFIXES, context)
        elif options.backbone_weights and isinstance(detector, RcnnDetector):
            initialization.load_classifier_weights(self, options.backbone_weights)
        if isinstance(detector, DenseDetector):
            labels = {label for example in examples for label in example.graph.labels}
            is_annotated = [name in labels for name in self.vocabulary.objects]
            detector.rescorer.is_annotated.copy_(torch.tensor(is_annotated))
            detector.rescorer.name_embeddings.copy_(self.words)
            if not options.coco:
                initialization.fit_coco_mapping(self, context)

    def _initialize_head(self, context: TrainingContext) -> None:
        config, source = self.config, read_head_checkpoint(context.recipe)
        source_config = source and self.config_class.model_validate(source.config)
        if source and source_config and context.recipe.options.head:
            if source.vocabulary != self.vocabulary:
                raise UsageError(f"head: {source.origin} does not have this data's names")
            if source_config.detector.channels != config.detector.channels:
                raise UsageError(f"head: {source.origin} was trained over another kind of detector")
            initialization.copy_tensors(self, source, _HEAD_PREFIXES)
            return
        graphs = (example.graph for example in context.examples if not example.is_auxiliary)
        self.tables.counts = count_triplets(graphs, self.vocabulary, overlap=config.head.overlap)
        if self.head is None:
            return
        self.tables.words.copy_(self._label_vectors[: len(self.vocabulary.objects)])
        offsets = torch.zeros(len(context.source_names), self.head.config.union_width)
        self.source_offsets = nn.Parameter(offsets)
        # The word vector width of "none" is the class count, which fine-tuning changes.
        ignored = {"word_vectors": {"width"}}
        head = config.head.model_dump(exclude=ignored)
        if source and source_config and source_config.head.model_dump(exclude=ignored) == head:
            initialization.remap_tensors(self, source, _HEAD_PREFIXES, context)
        else:
            self._needs_roi_weights = isinstance(self.detector, RcnnDetector)

    def start_stage(self, context: TrainingContext, name: str, stage: TwoStageStage) -> None:
        self._stage = stage
        self._statistics = SourceStatistics(*(x.to(context.device) for x in self._statistics))
        if stage.objective == "head" and self.head and self._needs_roi_weights:
            # As in the papers, the head's RoI layers start from the trained R-CNN's.
            self._needs_roi_weights = False
            state = self.get_submodule("detector.roi_heads.box_head").state_dict()
            for layers in (self.head.object_mlp, self.head.union.mlp):
                if layers.fc6.weight.shape == state["fc6.weight"].shape:
                    layers.load_state_dict(state)

    def select_examples(self, stage: TwoStageStage, examples: Sequence[Example]) -> list[Example]:
        with_images = [example for example in examples if example.image_path]
        without_images = [example for example in examples if not example.image_path]
        match stage.objective:
            case "head" if stage.use_images:
                replayed = (replace(x, weight=x.weight * stage.replay) for x in without_images)
                return [*with_images, *replayed]
            case "head":
                return without_images or with_images
            case "rescorer":
                main = (replace(x, weight=1) for x in with_images if not x.is_auxiliary)
                return sorted(main, key=lambda x: x.image_hash)[:_MAX_RESCORER_IMAGE_COUNT]
            case _:
                weight = _DENSE_DRAW_COUNT if stage.objective == "dense" else 1
                return [replace(example, weight=weight) for example in with_images]

    def create_target_builder(
        self, context: TrainingContext, stage: TwoStageStage
    ) -> TargetBuilder:
        return partial(_build_extras, stage, self.detector.fold_count)

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        features, detector, stage = self.extract_features(inputs), self.detector, self._stage
        if stage.objective == "head":
            tables = self._statistics, self._label_vectors, self.source_offsets
            return HeadCriterion(self, stage, *tables)(features, targets)
        class_count, boxes, folds = len(self.words), targets.boxes, targets.extras["fold"]
        labels = targets.label_indices.masked_fill(targets.label_indices >= class_count, -1)
        if isinstance(detector, RcnnDetector):
            return detector.compute_losses(features, boxes, labels)
        assert isinstance(detector, DenseDetector)
        if stage.objective == "rescorer":
            return compute_rescorer_losses(detector, features, boxes, labels, folds)
        is_annotated = self._statistics.labels[targets.source_indices, :class_count]
        return compute_dense_losses(detector, features, boxes, labels, folds, is_annotated)


def get_fold(example: Example, fold_count: int) -> int:
    """Return the cross-validation fold of a main source's image."""
    return int(example.image_hash[-8:], 16) % fold_count


def _build_extras(stage: TwoStageStage, fold_count: int, sample: Sample) -> dict[str, NDArray[Any]]:
    example, task, fold = sample.example, "predcls", -1
    # Every member trains on auxiliary images, whose labels need not be the detector's classes.
    if example.image_path and stage.use_images and not example.is_auxiliary:
        task = stage.tasks[sample.rng.integers(len(stage.tasks))]
        fold = get_fold(example, fold_count)
    is_counted = not (example.is_auxiliary or example.is_validation)
    values = {"task": TASKS.index(task), "fold": fold, "is_counted": is_counted}
    return {name: np.array(value) for name, value in values.items()}


def _collect_statistics(context: TrainingContext) -> SourceStatistics:
    source_count, predicate_names = len(context.source_names), context.vocabulary.predicates
    labels, subjects, predicates = ([set[str]() for _ in range(source_count)] for _ in range(3))
    auxiliary_sources = {each.source_index for each in context.examples if each.is_auxiliary}
    for example in context.examples:
        graph, source = example.graph, example.source_index
        labels[source].update(graph.labels if example.image_path else ())
        subjects[source].update(graph.labels[index] for index in graph.pairs[:, 0].tolist())
        predicates[source].update(graph.predicates)

    def encode_sets(sets: list[set[str]], names: Sequence[str]) -> Tensor:
        return torch.tensor([[name in found for name in names] for found in sets])

    is_auxiliary = torch.tensor([source in auxiliary_sources for source in range(source_count)])
    has_predicate = encode_sets(predicates, predicate_names) | ~is_auxiliary[:, None]
    return SourceStatistics(
        encode_sets(labels, context.label_names),
        encode_sets(subjects, context.label_names),
        nn.functional.pad(has_predicate, (0, 1), value=True),
        is_auxiliary,
    )
