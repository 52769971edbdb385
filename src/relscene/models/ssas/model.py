"""Referring Relationships (Krishna, Chami, Bernstein and Fei-Fei 2018): SSAS and its baselines.

docs/papers.md lists the departures from the paper.

Shapes: B images, Q queries, C classes, G grid side, M channels, T iterations. A query is a subject
class, a predicate and an object class; the index after the last name means "unknown".
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.checkpoints.hub import MINILM, Pretrained
from relscene.checkpoints.metadata import ModelMetadata
from relscene.errors import DataError, UsageError
from relscene.models.backbones.base import copy_pretrained_weights
from relscene.models.base import Architecture, Features
from relscene.models.graph_spec import GraphSpec
from relscene.models.layers import disable_autocast, get_cell_centers
from relscene.models.ssas.layers import (
    Dinov2Neck,
    FeatureMaps,
    PresenceHead,
    ResNetBackbone,
    SsasConfig,
)
from relscene.models.ssas.shifts import LearnedShifts, MeanShifts, SharedShifts, ShiftInputs
from relscene.models.ssas.targets import (
    QuerySampler,
    SsasOptions,
    compute_mean_offsets,
    split_by_query,
)
from relscene.models.trainable import Example, ModelRecipe, TrainingContext, TrainingInputs
from relscene.structures.predictions import ImageBatch, Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

_EPSILON, _WORD_SCALE = 1e-7, 10


class AttentionMaps(NamedTuple):
    """The subject's and the object's attention, in 0..1, for one query per image."""

    maps: Tensor  # (B, 2, G, G)
    steps: Tensor  # (B, T + 1, 2, G, G): before the first iteration and after each
    shifts: Tensor  # (B, 2, G, G): the predicate's shifts applied to the central cells
    presence: Tensor | None  # (B, 2): the probability that the image has each role's class


class SsasModel(Architecture):
    """The stage "shifts" trains on graphs without images, and "photos" trains the whole model."""

    config_class = SsasConfig
    options_type = SsasOptions
    neck: Dinov2Neck | None

    def __init__(self, config: SsasConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        predicate_count = len(vocabulary.predicates)
        if config.backbone == "dinov2":
            self.neck, width = Dinov2Neck(config), config.width
            self.backbones = nn.ModuleDict({"dino": config.frozen.build_dinov2()})
        else:
            self.neck, width = None, ResNetBackbone.channel_count
            self.backbones = nn.ModuleDict({"resnet": ResNetBackbone(config.grid)})
        self.classes = nn.Embedding(len(vocabulary.objects) + 1, config.embedding)
        self.predicates = None
        if config.method == "joint-embedding":
            self.predicates = nn.Embedding(predicate_count + 1, config.embedding)
        embedding_count = {"co-occurrence": 2, "joint-embedding": 3}.get(config.method, 1)
        self.roles = nn.ModuleList(
            nn.Linear(embedding_count * config.embedding, width) for _ in range(2)
        )
        self.presence = PresenceHead(len(vocabulary.objects)) if config.predicts_presence else None
        self.shifts: LearnedShifts | SharedShifts | MeanShifts | None = None
        if config.method == "ssas" and config.shared_shifts:
            self.shifts = SharedShifts(config, vocabulary)
        elif config.method == "ssas":
            self.shifts = LearnedShifts(config, predicate_count)
        elif config.method == "spatial-shift":
            self.shifts = MeanShifts(predicate_count)
        self.step_count = 1 if self.shifts is None else config.iterations + 1
        self.options = SsasOptions()

    def describe(self) -> ModelMetadata:
        backbones = self.describe_backbones()
        return ModelMetadata(tasks=("refer",), backbones=backbones, extra_graphs={"attend": ()})

    def build_graph(self, name: str) -> GraphSpec:
        def attend(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            outputs = self.predict_from_features(inputs, inputs["query_indices"])._asdict()
            return {name: output for name, output in outputs.items() if output is not None}

        example_inputs = {"query_indices": torch.zeros(1, 3, dtype=torch.int64)}
        return GraphSpec(self, attend, example_inputs, uses_features=True)

    def forward(self, images: ImageBatch[Tensor], queries: Tensor) -> AttentionMaps:
        return self.predict_from_features(self.extract_features(images), queries)

    def predict_from_features(self, features: Features, queries: Tensor) -> AttentionMaps:
        """Answer one query (B, 3) per image."""
        (feature_map, appearance), presence = self.compute_feature_maps(features), None
        initial = self.compute_attention(feature_map, queries[:, None])[:, 0]
        combined, steps = self.iterate_shifts(ShiftInputs(queries, initial, appearance))
        side = self.config.grid
        is_central = (get_cell_centers(side, queries.device) - 0.5).abs().amax(1) < 1 / side
        shifts = is_central.float().view(side, side).expand_as(initial).contiguous()
        if self.shifts is not None:
            shifts = self.shifts(shifts, ShiftInputs(queries, torch.ones_like(initial)))
            shifts = shifts / shifts.amax((2, 3), keepdim=True).clamp(min=1)
        if self.presence is not None:
            probabilities = self.compute_presence_logits(feature_map).sigmoid()
            presence = F.pad(probabilities, (0, 1), value=1).gather(1, queries[:, ::2])
        return AttentionMaps(combined.tanh(), (steps / self.step_count).tanh(), shifts, presence)

    def compute_feature_maps(
        self, features: Features, windows: Tensor | None = None
    ) -> FeatureMaps:
        """Return the maps of the images or of their ``windows`` (B, 4)."""
        if self.neck is None:
            return FeatureMaps(features["feature_map"])
        feature_maps: FeatureMaps = self.neck(features["dinov2_tokens"].float(), windows)
        return feature_maps

    def compute_keys(self, queries: Tensor) -> Tensor:
        """(..., 3) -> the vectors (..., 2, M) that each role's attention compares with μ."""
        embeddings = [self.classes(queries[..., 0]), self.classes(queries[..., 2])]
        if self.shifts is None:
            predicates = [] if self.predicates is None else [self.predicates(queries[..., 1])]
            embeddings = [torch.cat(embeddings + predicates, dim=-1)] * 2
        keys = [role(each).relu() for role, each in zip(self.roles, embeddings, strict=True)]
        return torch.stack(keys, dim=-2)

    @disable_autocast
    def compute_presence_logits(self, feature_map: Tensor) -> Tensor:
        """μ -> (B, C), from the attention to each class in a query without other names."""
        assert self.presence is not None
        classes = torch.arange(len(self.vocabulary.objects), device=feature_map.device)
        unknown_predicate = torch.full_like(classes, len(self.vocabulary.predicates))
        queries = torch.stack(
            [classes, unknown_predicate, torch.full_like(classes, len(classes))], 1
        )
        keys = self.compute_keys(queries)[:, 0], self.compute_keys(queries.flip(1))[:, 1]
        logits = torch.einsum("crm,bmhw->bcrhw", torch.stack(keys, dim=1), feature_map.float())
        presence_logits: Tensor = self.presence(logits)
        return presence_logits

    @disable_autocast
    def compute_attention(self, feature_map: Tensor, queries: Tensor) -> Tensor:
        """μ and queries (B, Q, 3) -> the attention (B, Q, 2, G, G) before any shift."""
        logits = torch.einsum("bqrm,bmhw->bqrhw", self.compute_keys(queries), feature_map.float())
        if not self.config.use_softplus:
            return logits.relu()
        # Softplus lets inactive cells learn. The factor cancels the mean over the steps.
        return self.step_count * F.softplus(logits - 2)

    @disable_autocast
    def iterate_shifts(self, inputs: ShiftInputs) -> tuple[Tensor, Tensor]:
        """Return the weighted mean (Q, 2, G, G) of the steps, and the steps (Q, T + 1, 2, G, G)."""
        steps, offset = [inputs.initial], self.step_count * self.config.attention_offset
        while self.shifts is not None and len(steps) < self.step_count:
            steps.append(self.shifts(steps[-1], inputs).flip(1) * (inputs.initial + offset))
        weights = [self.config.gamma**index for index in range(len(steps))]
        combined = torch.stack([w * step for w, step in zip(weights, steps, strict=True)]).mean(0)
        return combined / sum(weights), torch.stack(steps, dim=1)

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        """``targets.extras`` must come from ``create_target_builder``."""
        extras, terms = targets.extras, dict[str, Tensor]()
        image_indices, query_indices = (extras["queries"][..., 0] >= 0).nonzero().unbind(1)
        if not len(image_indices):
            return {}
        if "attention" in extras:
            initial, appearance = self.step_count * extras["attention"], None
        else:
            feature_map, appearance = self.compute_feature_maps(
                self.extract_features(inputs), extras.get("window")
            )
            initial = self.compute_attention(feature_map, extras["queries"].clamp(min=0))
            if self.presence is not None:
                terms["presence"] = F.binary_cross_entropy_with_logits(
                    self.compute_presence_logits(feature_map),
                    extras["is_present"],
                    extras["presence_weights"],
                )
        initial, queries, masks, role_weights = (
            values[image_indices, query_indices]
            for values in (initial, extras["queries"], extras["masks"] > 0, extras["role_weights"])
        )
        if appearance is not None:
            appearance = appearance[image_indices]
        combined = self.iterate_shifts(ShiftInputs(queries, initial, appearance))[0]
        maps = combined.tanh()
        # This form of log(1 - tanh) keeps a gradient where the attention saturates.
        negative = math.log(2) - F.softplus(2 * combined)
        positive = self.options.positive_weight * (maps + _EPSILON).log()
        cross_entropy = -torch.where(masks, positive, negative).mean((2, 3))
        # Soft IoU weights small objects like large ones, which the mean over cells does not.
        intersection = (maps * masks).sum((2, 3))
        iou = intersection / ((maps + masks).sum((2, 3)) - intersection + _EPSILON)
        losses = ((cross_entropy + self.options.iou_weight * (1 - iou)) * role_weights).mean(0)
        return terms | {"subject": losses[0], "object": losses[1]}

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        shifts = {"batch_size": 16, "learning_rate": 3e-3, "trainable": ("shifts.",)}
        photos = {"epochs": 10, "batch_size": 8, "learning_rate": 2e-3, "weight_decay": 0.05}
        has_learned_shifts = recipe.model_settings.get("method", "ssas") == "ssas"
        shifts |= {"use_images": False, "epochs": 2 * has_learned_shifts}
        return {"shifts": shifts, "photos": photos}

    @classmethod
    @torch.no_grad()
    def build_for_training(cls, context: TrainingContext) -> Self:
        vocabulary, options = context.vocabulary, context.recipe.options
        if context.recipe.initial_checkpoint:
            raise UsageError("SSAS does not support initial_checkpoint")
        if not any(example.image_path and example.graph.predicates for example in context.examples):
            raise DataError("no training image has a relation")
        model = cls(SsasConfig.model_validate(context.recipe.model_settings), vocabulary)
        if model.neck is None:  # a ResNet has no token grid to crop
            options = options.model_copy(update={"token_crop_scale": 0})
        model.options = options
        model.load_pretrained()
        if model.neck is None and options.backbone_weights:
            source = Pretrained.resolve_name(options.backbone_weights)
            copy_pretrained_weights(model.backbones.get_submodule("resnet.body"), source)
        if options.use_word_vectors:
            words = context.embed_names(MINILM, vocabulary.objects)[:, : model.config.embedding]
            model.classes.weight.zero_()[:-1, : words.shape[1]] = _WORD_SCALE * words
        if isinstance(model.shifts, MeanShifts):
            graphs = (example.graph for example in context.examples if not example.is_auxiliary)
            model.shifts.offsets[:-1] = torch.from_numpy(compute_mean_offsets(graphs, vocabulary))
        return model

    def select_examples(self, stage: Any, examples: Sequence[Example]) -> Sequence[Example]:
        if stage.use_images:
            examples = super().select_examples(stage, examples)
        else:
            examples = [example for example in examples if not example.is_auxiliary]
        if self.options.batch_queries:
            return [part for example in examples for part in split_by_query(example)]
        return examples

    def create_target_builder(self, context: TrainingContext, stage: Any) -> QuerySampler:
        return QuerySampler(self.vocabulary, self.config.grid, self.options, stage.use_images)
