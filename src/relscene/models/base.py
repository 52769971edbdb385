"""The interface of every architecture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from relscene.checkpoints.format import Checkpoint
from relscene.checkpoints.metadata import BackboneMetadata, ModelMetadata
from relscene.models.backbones.base import PretrainedModule
from relscene.models.graph_spec import GraphSpec
from relscene.models.trainable import (
    Example,
    ModelRecipe,
    Settings,
    StageConfig,
    TargetBuilder,
    TrainingContext,
    TrainingInputs,
)
from relscene.structures.predictions import (
    ImageBatch,
    InputObjects,
    Predictions,
    Targets,
    TextEmbeddings,
)
from relscene.structures.vocabulary import Vocabulary

# Backbone outputs by name, each with a leading batch axis.
type Features = dict[str, Tensor]


class Architecture(nn.Module, ABC):
    """A model that a checkpoint can store. ``cls(config, vocabulary)`` reads no file or network.

    ``backbones`` holds one module per image view, in view order. Each maps that view's
    ``(pixels, sizes)`` to ``Features``. Only backbones run in reduced precision.

    A parameter that ``build_for_training`` leaves with ``requires_grad=False`` is never trained.
    A submodule whose parameters are all frozen in a stage stays in evaluation mode. When that holds
    for ``backbones``, ``compute_losses`` may receive cached features: those of single images,
    zero-padded at the end of every axis and stacked.
    """

    config_class: ClassVar[type[BaseModel]]
    # Validate the recipe's top-level keys, and each stage's keys, that the trainer does not know.
    options_type: ClassVar[type[BaseModel]] = Settings
    stage_type: ClassVar[type[StageConfig]] = StageConfig
    # By default, objects whose labels are outside the vocabulary are left out of the targets.
    keeps_unknown_labels: ClassVar[bool] = False
    # Whether ``build_for_training`` adapts an initial checkpoint of this architecture to the
    # data's names. If not, ``relscene.nn`` trains a checkpoint as ``load_model`` returns it.
    adapts_checkpoints: ClassVar[bool] = False
    training_only_names: ClassVar[tuple[str, ...]] = ()  # tensors that checkpoints omit
    # A submodule that is never trained. If set, ``compute_frozen_outputs``'s results are cached.
    frozen_module_name: ClassVar[str] = ""

    backbones: nn.ModuleDict

    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config, self.vocabulary = config, vocabulary

    def train(self, mode: bool = True) -> Self:  # noqa: FBT001, FBT002
        """Set the mode. Submodules whose parameters are all frozen stay in evaluation mode."""
        super().train(mode)
        for module in self.modules() if mode else ():
            if {parameter.requires_grad for parameter in module.parameters()} == {False}:
                module.eval()
        return self

    @abstractmethod
    def describe(self) -> ModelMetadata:
        """Return what inference needs to know about the model."""

    def describe_backbones(self) -> dict[str, BackboneMetadata]:
        """Return each backbone's ``metadata`` attribute."""
        backbones: dict[str, Any] = dict(self.backbones.items())
        return {name: backbone.metadata for name, backbone in backbones.items()}

    def get_pretrained_modules(self) -> dict[str, PretrainedModule]:
        """Return the submodules, by name, whose weights a checkpoint names but does not store."""
        return {
            name: module
            for name, module in self.named_modules()
            if isinstance(module, PretrainedModule)
        }

    def load_pretrained(self) -> None:
        """Load and freeze the weights of ``get_pretrained_modules``."""
        for module in self.get_pretrained_modules().values():
            module.load_pretrained()

    def build_graph(self, name: str) -> GraphSpec:
        """Return the exportable function ``name`` of ``describe().extra_graphs``."""
        raise KeyError(name)

    def extract_features(self, images: TrainingInputs) -> Features:
        """Run each backbone on its view. Cached features are returned unchanged."""
        if isinstance(images, dict):
            return images
        features: Features = {}
        for backbone, *view in zip(self.backbones.values(), *images, strict=True):
            features |= backbone(*view)
        return features

    def compute_frozen_outputs(self, features: Features, example: Example) -> Features:
        """Run the frozen submodule on one image. ``compute_losses`` may receive the result."""
        return features

    @abstractmethod
    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        """Return the weighted fp32 loss terms, if any, for images or for their cached features.

        Validation calls it in evaluation mode, without gradients.
        """

    # The trainer calls the hooks below in the order in which they are defined. It seeds torch
    # first, and a resumed run calls them all again, so they must be deterministic.

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        """Return each stage's default settings, in order. The recipe's stage tables override them,
        and its ``[stages.NAME]`` tables with other names are appended.
        """
        return {}

    @classmethod
    def get_parent_checkpoint(cls, recipe: ModelRecipe) -> Checkpoint | None:
        """Return the checkpoint whose data credits, terms and int8 ranges the model inherits."""
        return recipe.initial_checkpoint

    @classmethod
    def select_names(
        cls, recipe: ModelRecipe, vocabulary: Vocabulary, attribute_names: tuple[str, ...]
    ) -> tuple[Vocabulary, tuple[str, ...]]:
        """Return the model's names, given those of the main sources."""
        return vocabulary, attribute_names

    @classmethod
    def build_for_training(cls, context: TrainingContext) -> Self:
        """Build the model on the CPU with its initial weights: pretrained backbones, weights from
        the initial checkpoint, word vectors and statistics of ``context.examples``.
        """
        raise NotImplementedError(f"{cls.__name__} does not support training")

    def build_text_embeddings(self, context: TrainingContext) -> TextEmbeddings[Tensor]:
        """Return the ``text`` argument of ``compute_losses``, on any device."""
        empty = torch.zeros(0, 1)
        return TextEmbeddings(empty, empty, empty, torch.zeros(len(context.vocabulary.predicates)))

    def start_stage(self, context: TrainingContext, name: str, stage: Any) -> None:
        """Select the losses of a stage, an instance of ``stage_type``. ``requires_grad`` is set."""

    def select_examples(self, stage: Any, examples: Sequence[Example]) -> Sequence[Example]:
        """Filter, reweight or split the training or validation examples of a stage."""
        return [example for example in examples if example.image_path or not stage.use_images]

    def create_target_builder(self, context: TrainingContext, stage: Any) -> TargetBuilder | None:
        """Return the function that computes ``Targets.extras`` in a stage."""
        return None


class SceneGraphModel(Architecture):
    """Maps a padded image batch to padded predictions, in training, inference and export alike."""

    @abstractmethod
    def predict_from_features(
        self,
        features: Features,
        text: TextEmbeddings[Tensor],
        objects: InputObjects[Tensor] | None = None,
    ) -> Predictions[Tensor]:
        """Detect objects unless ``objects`` supplies them, then score and select their pairs."""

    def predict_stages(
        self, features: Features, text: TextEmbeddings[Tensor]
    ) -> dict[str, Predictions[Tensor]]:
        """Detect a graph for each of ``describe().stages`` in one pass."""
        return {"final": self.predict_from_features(features, text)}

    def forward(
        self,
        images: ImageBatch[Tensor],
        text: TextEmbeddings[Tensor],
        objects: InputObjects[Tensor] | None = None,
    ) -> Predictions[Tensor]:
        return self.predict_from_features(self.extract_features(images), text, objects)
