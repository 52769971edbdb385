"""SSAS's config, feature maps and presence head.

Shapes: B images, C classes, G grid side, M channels, A appearance channels.
"""

from collections import OrderedDict
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet50

from relscene.checkpoints.metadata import BackboneMetadata, SquareView
from relscene.models.base import Features
from relscene.models.config import (
    TEXT_EMBEDDING_WIDTH,
    Config,
    Depth,
    DropoutRate,
    Probability,
    Width,
)
from relscene.models.detectors.dense import FrozenConfig
from relscene.models.layers import normalize_pixels

# Both limit how far one optimizer step moves the attention.
_TOKEN_SCALE, _FEATURE_NORM = 0.3, 3


class SsasConfig(Config):
    """SSAS, or one of its baselines."""

    kind: Literal["ssas"] = "ssas"
    method: Literal["ssas", "co-occurrence", "joint-embedding", "spatial-shift"] = "ssas"
    backbone: Literal["dinov2", "resnet50"] = "dinov2"
    grid: Annotated[int, Field(ge=2, le=64)] = 14
    embedding: Width = TEXT_EMBEDDING_WIDTH
    use_softplus: bool = Field(default=True, alias="soft")  # in place of ReLU
    iterations: Depth = 3
    gamma: PositiveFloat = 1.0  # each iteration's weight relative to the previous one
    # Added to the attention that a shift multiplies, so that it can restore what the class missed.
    attention_offset: Probability = 0.0
    predicts_presence: bool = Field(default=False, alias="presence")  # of each class in the image
    # Of the cell embeddings that shared shifts compare, to tell which cells belong together.
    appearance_channels: Annotated[int, Field(ge=0, le=256)] = 0
    # The convolutions of one shift. Shared ones are 3 x 3, and serve every predicate.
    shared_shifts: bool = False
    layers: Depth = 3
    kernel: Literal[3, 5, 7, 9] = 7
    channels: Annotated[int, Field(ge=1, le=64)] = 4
    # DINOv2 and its neck.
    frozen: FrozenConfig = FrozenConfig()
    width: Width = 128
    dilations: tuple[PositiveInt, ...] = (1, 2)
    channel_dropout: DropoutRate = Field(default=0.2, alias="hide_channels")

    @property
    def uses_appearance(self) -> bool:
        """Only shared shifts over DINOv2 read the ``appearance_channels``."""
        is_supported = self.method == "ssas" and self.shared_shifts and self.backbone == "dinov2"
        return is_supported and self.appearance_channels > 0


class FeatureMaps(NamedTuple):
    mu: Tensor  # (B, M, G, G)
    appearance: Tensor | None = None  # (B, A, G, G)


class ResNetBackbone(nn.Module):
    """The paper's feature map μ (B, M, G, G): ResNet-50 up to a stride of 16."""

    channel_count = 1024

    def __init__(self, grid_size: int) -> None:
        super().__init__()
        self.metadata = BackboneMetadata(view=SquareView(side=16 * grid_size))
        self.body = nn.Sequential(OrderedDict(list(resnet50().named_children())[:-3]))

    def forward(self, pixels: Tensor, sizes: Tensor) -> Features:
        return {"feature_map": self.body(normalize_pixels(pixels))}


class Dinov2Neck(nn.Module):
    """Residual convolutions that turn frozen DINOv2 tokens into the feature map μ."""

    def __init__(self, config: SsasConfig) -> None:
        super().__init__()
        width, self.patch_grid_size = config.width, config.frozen.grid_size
        self.grid_size, self.dropout = config.grid, nn.Dropout2d(config.channel_dropout)
        self.projection = nn.Linear(config.frozen.channels, width)
        self.appearance = None
        if config.uses_appearance:
            self.appearance = nn.Linear(config.frozen.channels, config.appearance_channels)
        self.positions = nn.Parameter(torch.zeros(width, config.grid, config.grid))
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(1, width),
                nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation),
                nn.ReLU(),
                nn.Conv2d(width, width, 1),
            )
            for dilation in config.dilations
        )

    def forward(self, tokens: Tensor, windows: Tensor | None = None) -> FeatureMaps:
        """Encode (B, 1 + patches, channels), in the whole images or their ``windows`` (B, 4)."""
        patches, size = tokens[:, 1:].unflatten(1, (self.patch_grid_size, -1)), self.grid_size
        if windows is None:
            cells = F.interpolate(patches.permute(0, 3, 1, 2), (size, size), mode="bilinear")
        else:
            cells = resample_windows(patches, windows, size).permute(0, 3, 1, 2)
        cells = _TOKEN_SCALE * self.dropout(cells).permute(0, 2, 3, 1)
        maps, appearance = self.projection(cells).permute(0, 3, 1, 2) + self.positions, None
        for block in self.blocks:
            maps = maps + block(maps)
        if self.appearance is not None:
            appearance = F.normalize(self.appearance(cells).float(), dim=-1).permute(0, 3, 1, 2)
        return FeatureMaps(F.normalize(maps, dim=1) * _FEATURE_NORM, appearance)


def resample_windows(patches: Tensor, windows: Tensor, size: int) -> Tensor:
    """Bilinearly resample (B, S, S, D) in normalized xyxy windows (B, 4) to (B, size, size, D).

    A window with x1 > x2 flips the map.
    """
    side, device = patches.shape[1], patches.device
    fractions = (torch.arange(size, device=device) + 0.5) / size
    centers = torch.lerp(windows[:, :2, None], windows[:, 2:, None], fractions)
    positions = (side * centers - 0.5).clamp(0, side - 1)
    weights = (1 - (positions[..., None] - torch.arange(side, device=device)).abs()).relu()
    rows = (weights[:, 1] @ patches.flatten(2)).unflatten(2, (side, -1))
    resampled: Tensor = weights[:, :1] @ rows
    return resampled


class PresenceHead(nn.Module):
    """Pools each class's attention logits into the logit that the image has that class."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.bias = nn.Parameter(torch.full((class_count,), -7.0))

    def forward(self, logits: Tensor) -> Tensor:
        """(B, C, 2, G, G) -> (B, C)."""
        return self.scale * logits.flatten(2).logsumexp(2) + self.bias
