"""What the trainer passes to the training hooks of an ``Architecture``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from relscene.checkpoints.format import Checkpoint
from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import View
from relscene.models.config import Config
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import ImageBatch
from relscene.structures.vocabulary import Vocabulary

type OpenFraction = Annotated[float, Field(gt=0, lt=1)]
# Images, or their cached backbone features; ``{}`` for graphs without images.
type TrainingInputs = ImageBatch[Tensor] | dict[str, Tensor]


class Settings(Config):
    """An immutable recipe table that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(allow_inf_nan=False)


class StageConfig(Settings):
    """One training stage. An architecture adds its loss and sampling settings in a subclass."""

    epochs: NonNegativeInt = 1  # 0 skips the stage
    steps: PositiveInt | None = None  # overrides epochs
    batch_size: PositiveInt  # examples per step, over all processes
    micro_batch_count: PositiveInt = 1  # gradient accumulation, over all processes
    optimizer: Literal["adamw", "sgd", "rmsprop"] = "adamw"
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat = 0
    beta2: OpenFraction = 0.98
    max_grad_norm: PositiveFloat = 2.0
    # Fractions of the stage after which the learning rate is multiplied by lr_gamma.
    # None selects linear warmup and linear decay.
    lr_milestones: tuple[OpenFraction, ...] | None = None
    lr_gamma: OpenFraction = 0.1
    # Epochs without a lower validation loss before lr_gamma applies, and before the stage stops.
    plateau: PositiveInt | None = None
    patience: PositiveInt | None = None
    restore_best: bool = False  # end with the best epoch's weights; implied by the two above
    ema_decay: OpenFraction | None = None
    resample: float = Field(default=0, ge=0, le=1)  # repeat factor sampling threshold
    trainable: tuple[str, ...] = ("",)  # parameter name prefixes
    # By parameter name prefix; 0 freezes.
    lr_multipliers: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    use_images: bool = True  # False trains on labels and boxes alone

    def get_lr_multiplier(self, parameter_name: str) -> float:
        """Return the multiplier of the longest matching prefix, or 0 for a frozen parameter."""
        if not parameter_name.startswith(self.trainable):
            return 0
        prefixes = filter(parameter_name.startswith, self.lr_multipliers)
        return self.lr_multipliers.get(max(prefixes, key=len, default=""), 1)


@dataclass(frozen=True, slots=True)
class Example:
    """One ground-truth graph. Boxes are in 0..1, and known names have the model's spelling."""

    graph: SceneGraph
    source_index: int
    is_auxiliary: bool = False
    is_validation: bool = False
    image_path: Path | None = None
    image_hash: str = ""  # hex digest of the file
    weight: float = 1.0  # expected draws per epoch


class Sample(NamedTuple):
    """One draw of an example, after augmentation."""

    example: Example
    graph: SceneGraph  # its objects are the rows of ``Targets``, in order
    rng: np.random.Generator


# Runs in data loader workers, so it must not use the model or a device. Its arrays reach
# ``Targets.extras`` stacked and padded along every axis: integers with -1, others with 0.
type TargetBuilder = Callable[[Sample], Mapping[str, NDArray[Any]]]


@dataclass(frozen=True)
class ModelRecipe:
    """The part of a recipe that the architecture interprets."""

    model_settings: Mapping[str, Any]  # the [model] table as written, for the architecture to check
    options: Any  # an instance of the architecture's ``options_type``
    initial_checkpoint: Checkpoint | None
    data_directory: Path  # base of relative paths in the recipe


@dataclass(frozen=True)
class TrainingContext:
    """The data and environment of a run."""

    recipe: ModelRecipe
    vocabulary: Vocabulary
    attribute_names: tuple[str, ...]
    # What ``Targets.label_indices`` index: ``vocabulary.objects``, followed by the data's other
    # labels if the model sets ``keeps_unknown_labels``.
    label_names: tuple[str, ...]
    source_names: tuple[str, ...]  # each source's ``name``, by source index
    examples: Sequence[Example]
    validation_examples: Sequence[Example]
    device: torch.device
    embed_names: Callable[[Pretrained, Sequence[str]], Tensor]  # unit vectors of an encoder
    load_pixels: Callable[[Example, View], Tensor]  # (H, W, 3) uint8, without augmentation
    use_compile: bool = False  # whether ``start_stage`` may apply ``torch.compile``
