"""The settings of an open-vocabulary model."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, model_validator

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.text_embeddings import SIGLIP_TEXT, SIGLIP_VISION
from relscene.models.backbones import dinov2, siglip
from relscene.models.backbones.detr import DETR, DetrConfig
from relscene.models.coco import COCO_ID_COUNT
from relscene.models.config import Config, Count, Depth, DropoutRate, ImageSide, Probability, Width
from relscene.text.name_tables import ModelNames

# Labeling conventions. Captions mention what an image is about, region datasets such as Visual
# Genome describe layout, and action datasets label only people's verbs. "native" is the main
# dataset's convention, in its own names.
type Style = Literal["caption", "region", "action", "native"]
STYLES: tuple[Style, ...] = get_args(Style.__value__)
CAPTION_STYLE, NATIVE_STYLE = STYLES.index("caption"), STYLES.index("native")
ANCHOR_SCALES = (0.06, 0.13, 0.28, 0.6)  # relative to the image


class OpenVocabularyConfig(Config):
    """The default input sizes are those of the shipped default model."""

    kind: Literal["open-vocabulary"] = "open-vocabulary"
    names: ModelNames = ModelNames()

    detr: Pretrained = DETR
    detr_config: DetrConfig = DetrConfig()
    detr_side: ImageSide = 448
    # If set, DETR sees this many pixels at the image's aspect ratio instead of a square.
    detr_pixel_count: Annotated[int, Field(ge=32**2, le=4096**2)] | None = None
    detr_width: Width = 256
    dino: Pretrained = dinov2.DINOV2
    dino_side: ImageSide = 336
    dino_layers: tuple[Depth, ...] = (6, 9, 12)
    dino_width: Width = 384
    siglip: Pretrained = SIGLIP_VISION
    siglip_text: Pretrained = SIGLIP_TEXT
    siglip_side: ImageSide = 224
    siglip_layer_count: Depth = 12
    siglip_width: Width = 768
    flip: bool = False  # test-time augmentation: DINOv2 and SigLIP also see the flipped image
    # If set, DINOv2 is the only backbone, and boxes come from one center heatmap per name here.
    # An object takes its family's heatmap, else its lexicon category's, else the last.
    heatmap_names: Annotated[tuple[str, ...], Field(max_length=1000)] = ()

    width: Annotated[Width, Field(multiple_of=4)] = 256
    block_count: Depth = 3
    dropout: DropoutRate = 0.1

    proposal_count: Count = 100
    detr_proposal_count: NonNegativeInt = 40
    region_count: Count = 72  # boxes that are named
    object_count: Count = 40
    pair_count: Annotated[int, Field(ge=2, le=20_000)] = 512
    # The share of its family's probability at which "man" replaces "person".
    specific_name_threshold: Probability = 0.65
    # The weights of the caption, region and action styles in a predicate's score.
    style_weights: tuple[Probability, Probability, Probability] = (1.0, 0.7, 0.5)
    default_threshold: Annotated[float, Field(gt=0, le=1)] = 0.55
    # The coefficients of inference.calibrated_filter; scripts/fit_calibration.py fits them.
    # The defaults leave the network's scores unchanged.
    calibration: dict[str, float] = Field(
        default_factory=lambda: {"object_logit": 1.0, "attribute_logit": 1.0, "relation_logit": 1.0}
    )

    @model_validator(mode="after")
    def _check_single_backbone(self) -> Self:
        if self.heatmap_names and (self.flip or self.detr_proposal_count):
            raise ValueError("heatmap_names requires flip = false and detr_proposal_count = 0")
        return self

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        limits = {
            "proposal_count": self.grid_side**2 * len(self.heatmap_names or ANCHOR_SCALES),
            "detr_proposal_count": self.detr_config.query_count,
            "region_count": self.query_count,
            "object_count": self.region_count,
        }
        for name, limit in limits.items():
            if getattr(self, name) > limit:
                raise ValueError(f"{name} ({getattr(self, name)}) must be at most {limit}")
        return self

    @property
    def query_count(self) -> int:
        """The detector's own proposals and DETR's."""
        return self.proposal_count + self.detr_proposal_count

    @property
    def channels(self) -> int:
        """Channels of the feature map that a closed-vocabulary relation head reads."""
        return self.siglip_width + self.dino_width

    @property
    def dino_channel_count(self) -> int:
        """Channels of DINOv2's concatenated layers."""
        return self.dino_width * len(self.dino_layers)

    @property
    def vote_class_count(self) -> int:
        """The classes that vote on a region's name: the heatmaps', or else DETR's."""
        return len(self.heatmap_names) or COCO_ID_COUNT

    @property
    def detections(self) -> int:
        """``object_count``, under the name that the other detectors use."""
        return self.object_count

    @property
    def grid_side(self) -> int:
        """Cells along one side of the feature map."""
        return self.dino_side // dinov2.PATCH_SIZE

    @property
    def siglip_grid_side(self) -> int:
        """SigLIP's tokens along one side."""
        return self.siglip_side // siglip.PATCH_SIZE

    @property
    def region_grid_side(self) -> int:
        """The tokens along one side from which regions' embeddings are pooled."""
        return self.grid_side if self.heatmap_names else self.siglip_grid_side
