"""The recipe schema: the data and settings that produce a model."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from relscene.models.trainable import Settings

type Fraction = Annotated[float, Field(ge=0, le=1)]


class Source(Settings):
    """One data set. Paths are relative to the data directory."""

    name: str = ""
    path: str = "."
    split: str | None = None
    images: str | None = None
    only: str | None = None
    box_frame: Literal["stored", "upright"] | None = None  # for images with an EXIF rotation
    use_images: bool = True
    # An auxiliary source has other labeling conventions, and adds no names to the vocabulary.
    auxiliary: bool = False
    sampling_weight: PositiveFloat = Field(default=1.0, le=1000)  # draws per graph and epoch
    rename: dict[str, str] = Field(default_factory=dict)
    rename_predicates: dict[str, str] = Field(default_factory=dict)
    credit: str = ""
    terms: str = ""


class Recipe(Settings):
    """The settings that all architectures share. Other keys are the architecture's to validate."""

    model_config = ConfigDict(extra="allow")

    description: str = ""
    terms: str = ""
    seed: int = Field(default=0, ge=-(2**63), lt=2**63)
    model: dict[str, Any] = Field(default_factory=dict)
    stages: dict[str, Settings] = Field(default_factory=dict)  # declares additional stage names
    initial_checkpoint: str | None = None  # a shipped name, a checkpoint or a run directory
    # The recipe that replaces this shipped one on a user's data set, starting from its model.
    fine_tune_recipe: str | None = None

    sources: tuple[Source, ...] = Field(default=(Source(),), min_length=1)
    validation: Source | None = None
    validation_fraction: float = Field(default=0, ge=0, le=0.5)  # used without ``validation``
    protocol: Literal["vrd", "vg", "open-images"] = "vrd"
    merge_iou: Fraction = 0.7  # merges true boxes of one label; 0 keeps them all

    view_count: int = Field(default=4, ge=0, le=1000)  # 0 augments each draw at random
    horizontal_flip: bool = True
    crop_probability: Fraction = 0  # used if view_count is 0
    crop_scale: tuple[Fraction, Fraction] = (0.6, 0.9)  # range of a crop's relative side lengths
    short_sides: tuple[Annotated[int, Field(ge=32)], ...] = ()  # for multi-scale training

    # A JPEG keeps at least this short side when decoded. Equal sizes share cached features.
    min_decode_size: NonNegativeInt = 0
    feature_cache: bool = True
    image_cache: bool = False  # keeps decoded images in memory
    worker_count: NonNegativeInt | None = None
    calibration_image_count: NonNegativeInt = 24  # for int8 ranges; 0 disables int8
    int8_ranges: str | None = None  # a model with the same backbones at any input size

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        name = self.validation and self.validation.name
        if name and all(source.name != name for source in self.sources):
            raise ValueError(f"validation.name {name!r} is not the name of any source")
        if not 0.05 <= self.crop_scale[0] <= self.crop_scale[1]:
            raise ValueError(f"crop_scale {self.crop_scale} must satisfy 0.05 <= min <= max")
        return self
