"""RRM or SGTR as in their papers: learned queries over a DETR that is trained with them.

Shapes: B images, T image tokens, N entities, L DETR decoder layers, D width.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import BackboneMetadata, ShortSideView
from relscene.errors import ModelError, UsageError
from relscene.models import losses
from relscene.models.attention import DecoderLayer, EncoderLayer
from relscene.models.backbones.base import copy_pretrained_weights
from relscene.models.backbones.detr import DETR, Detr, DetrConfig, DetrHeads
from relscene.models.base import Features
from relscene.models.coco import build_coco_mapping
from relscene.models.config import Config, ImageSide
from relscene.models.layers import build_mlp, disable_autocast
from relscene.models.losses import EntityPredictions
from relscene.models.one_stage.base import AnyDecoderConfig, TripletQueryModel
from relscene.models.one_stage.decoder import (
    ROLES,
    EncoderOutput,
    MatchingConfig,
    TripletPredictions,
    TripletTargets,
)
from relscene.models.one_stage.rrm import RefineLayer
from relscene.models.trainable import ModelRecipe, Settings, TrainingContext, TrainingInputs
from relscene.structures.predictions import Predictions, Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

_DETR_WIDTH = 256
_DETR_NO_OBJECT_WEIGHT = 0.1
_RESNET_BLOCKS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}
_RESNET_PREFIX = "backbones.trunk.detr.backbone."
# A trunk may have more or fewer transformer layers than its pretrained weights, but nothing else.
_REQUIRED_TENSOR = re.compile(r"backbone\.|(en|de)coder\.layers\.0\.")


class TrunkConfig(DetrConfig):
    """A DETR that is stored in the checkpoint. The key ``backbone`` names ``resnet_blocks``."""

    pretrained: Pretrained | None = Field(default=DETR, alias="start")  # a DETR or a ResNet
    short_side: ImageSide = 800
    long_side: ImageSide = 1333

    @model_validator(mode="before")
    @classmethod
    def _expand_backbone(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and "backbone" in settings:
            settings = dict(settings)
            if (name := str(settings.pop("backbone"))) not in _RESNET_BLOCKS:
                raise ValueError(f"backbone must be {' or '.join(_RESNET_BLOCKS)}, not {name!r}")
            settings.setdefault("resnet_blocks", _RESNET_BLOCKS[name])
        return settings


class OneStageConfig(Config):
    """A triplet decoder over its own DETR."""

    kind: Literal["one-stage"] = "one-stage"
    trunk: TrunkConfig = TrunkConfig()
    decoder: AnyDecoderConfig


class OneStageOptions(Settings):
    """The top-level recipe keys."""

    matching: MatchingConfig = MatchingConfig()
    freeze_trunk: bool = False  # in the stage "triplets"
    backbone_lr_multiplier: PositiveFloat = 0.1  # for the ResNet


class DetrTrunk(nn.Module):
    """A trainable DETR whose attention ignores padding."""

    def __init__(self, config: TrunkConfig) -> None:
        super().__init__()
        view = ShortSideView(short_side=config.short_side, long_side=config.long_side)
        self.detr, self.metadata = Detr(config, _DETR_WIDTH), BackboneMetadata(view=view)

    def forward(self, pixels: Tensor, sizes: Tensor) -> Features:
        # An exported graph takes one image, which has no padding.
        output = self.detr(pixels, None if torch.compiler.is_exporting() else sizes)
        ones = torch.ones_like(output.tokens[..., 0])
        return {
            "tokens": output.tokens,  # (B, T, D)
            "token_positions": output.positions,  # (B, T, D)
            "token_mask": ones if output.mask is None else ones * output.mask,  # (B, T)
            "entity_states": output.states.transpose(0, 1),  # (B, L, N, D)
        }

    def load_detr(self, source: Pretrained) -> None:
        """Copy the layers that both this trunk and ``source`` have."""
        weights = source.read_weights()
        state = {name.removeprefix("model."): torch.tensor(x) for name, x in weights.items()}
        try:
            missing_names, unexpected_names = self.detr.load_state_dict(state, strict=False)
        except RuntimeError as error:
            raise ModelError(f"{source.name} does not match the trunk's sizes: {error}") from error
        for name in filter(_REQUIRED_TENSOR.match, [*missing_names, *unexpected_names]):
            raise UsageError(f"{source.name} and trunk.backbone differ: only one has {name!r}")


class OneStageModel(TripletQueryModel):
    """The optional stage "entities" trains the detector alone, and "triplets" the whole model."""

    config_class = OneStageConfig
    options_type = OneStageOptions

    def __init__(self, config: OneStageConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.backbones = nn.ModuleDict({"trunk": DetrTrunk(config.trunk)})
        self.entity_class = build_mlp(_DETR_WIDTH, len(vocabulary.objects) + 1)
        self.entity_box = build_mlp(_DETR_WIDTH, _DETR_WIDTH, _DETR_WIDTH, 4)
        width = config.decoder.width
        self.token_projection, self.position_projection, self.entity_projection = (
            nn.Identity() if width == _DETR_WIDTH else nn.Linear(_DETR_WIDTH, width)
            for _ in range(3)
        )
        self.trains_triplets, self.matching = True, MatchingConfig()

    @disable_autocast
    def detect_entities(self, states: Tensor) -> EntityPredictions:
        """Apply the class and box heads to DETR's states (B, N, D)."""
        states = states.float()
        return EntityPredictions.from_logits(self.entity_class(states), self.entity_box(states))

    def predict_triplets(
        self, features: Features
    ) -> tuple[EncoderOutput, list[TripletPredictions]]:
        """Return the decoder's input and each of its supervised outputs."""
        decoder, entity_states = self.decoder, features["entity_states"][:, -1]
        encoded = EncoderOutput(
            self.token_projection(features["tokens"]),
            self.position_projection(features["token_positions"]),
            None if torch.compiler.is_exporting() else features["token_mask"] > 0,
            self.entity_projection(entity_states),
            self.detect_entities(entity_states),
        )
        return encoded, [
            TripletPredictions.from_logits(decoder.heads[decoder.get_head_index(i)](states), states)
            for i, states in enumerate(decoder(encoded))
        ]

    def predict_stages(
        self, features: Features, text: TextEmbeddings[Tensor]
    ) -> dict[str, Predictions[Tensor]]:
        return self.decode_stages(*self.predict_triplets(features), text.predicate_bias)

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        features = self.extract_features(inputs)
        outputs = self.predict_triplets(features)[1] if self.trains_triplets else []
        layer_states = features["entity_states"].unbind(1)
        # DETR's auxiliary losses serve only to train its decoder.
        is_frozen = not any(parameter.requires_grad for parameter in self.backbones.parameters())
        entities = list(map(self.detect_entities, layer_states[-1:] if is_frozen else layer_states))
        return self.compute_set_losses(entities[-1], outputs, targets, entities)

    @disable_autocast
    def compute_set_losses(
        self,
        entities: EntityPredictions,
        outputs: Sequence[TripletPredictions],
        targets: Targets[Tensor],
        entity_outputs: Sequence[EntityPredictions] = (),
    ) -> dict[str, Tensor]:
        """Match every supervised output separately, and return the summed loss terms."""
        decoder, config = self.decoder, self.matching
        expected = TripletTargets.from_targets(targets)
        with torch.no_grad():
            costs = [decoder.compute_cost(output, entities, expected, config) for output in outputs]
            costs = [x.masked_fill(expected.predicates[:, None] < 0, torch.inf) for x in costs]
            costs += [losses.compute_entity_cost(x, expected.objects) for x in entity_outputs]
        assignments, terms = iter(losses.match_queries(costs)), []
        for output in outputs:
            part = decoder.compute_losses(output, expected.select(next(assignments)), config)
            terms.append(part if output is outputs[-1] else decoder.weight_auxiliary_losses(part))
        weights = decoder.entity_loss_weights if outputs else losses.EntityLossWeights()
        for detected, indices in zip(entity_outputs, assignments, strict=True):
            matched = expected.objects.select(indices)
            loss = losses.compute_entity_loss(detected, matched, weights, _DETR_NO_OBJECT_WEIGHT)
            terms.append({"entities": loss})
        return losses.sum_losses(terms)

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        multipliers = {_RESNET_PREFIX: recipe.options.backbone_lr_multiplier}
        detector_prefixes = "backbones.", "entity_class.", "entity_box."
        defaults = {"batch_size": 16, "learning_rate": 1e-4, "lr_multipliers": multipliers}
        frozen = {"lr_multipliers": {"backbones.": 0}} if recipe.options.freeze_trunk else {}
        return {
            "entities": defaults | {"epochs": 0, "trainable": detector_prefixes},
            "triplets": defaults | frozen,
        }

    @classmethod
    def build_for_training(cls, context: TrainingContext) -> Self:
        if context.recipe.initial_checkpoint:
            raise UsageError("a one-stage model starts from trunk.start; remove initial_checkpoint")
        config = OneStageConfig.model_validate(context.recipe.model_settings)
        model = cls(config, context.vocabulary)
        model.matching = context.recipe.options.matching
        if source := config.trunk.pretrained:
            resnet = model.get_submodule(f"{_RESNET_PREFIX}conv_encoder.model")
            if "conv1.weight" in source.read_weights():  # an ImageNet classifier from timm
                copy_pretrained_weights(resnet, source)
            else:
                model.load_coco_detector(source)
            for name in ("conv1", "layer1"):  # as in DETR
                resnet.get_submodule(name).requires_grad_(requires_grad=False)
        return model

    @torch.no_grad()
    def load_coco_detector(self, source: Pretrained) -> None:
        """Copy DETR's trunk, box head and the classes that COCO shares."""
        trunk, heads = self.backbones["trunk"], DetrHeads(source)
        assert isinstance(trunk, DetrTrunk)
        trunk.load_detr(source)
        heads.load_pretrained()
        _copy_parameters(self.entity_box, heads.bbox_predictor)
        coco_ids, class_indices = build_coco_mapping(self.vocabulary).nonzero().T.tolist()
        for name, pretrained in heads.class_labels_classifier.named_parameters():
            parameter = self.entity_class.get_parameter(f"0.{name}")
            parameter[[*class_indices, -1]] = pretrained[[*coco_ids, -1]]  # -1 is "no object"

    def start_stage(self, context: TrainingContext, name: str, stage: Any) -> None:
        super().start_stage(context, name, stage)
        self.trains_triplets, config = name != "entities", self.config.decoder
        if name == "triplets" and config.kind == "sgtr" and config.width == _DETR_WIDTH:
            head = self.decoder.heads[0]
            for role in ROLES:  # SGTR's indicators start as the entity detector's heads
                _copy_parameters(head.get_submodule(f"{role}_class"), self.entity_class)
                _copy_parameters(head.get_submodule(f"{role}_box"), self.entity_box)
        if context.use_compile:
            for module in self.modules():
                if isinstance(module, Detr | DecoderLayer | EncoderLayer | RefineLayer):
                    module.compile(dynamic=True)


@torch.no_grad()
def _copy_parameters(target: nn.Module, source: nn.Module) -> None:
    for parameter, value in zip(target.parameters(), source.parameters(), strict=True):
        parameter.copy_(value)
