"""Visual features of boxes and box pairs: RoIAlign, spatial masks and a two-layer MLP.

Shapes: K boxes, R pairs, M channels, S bins along a side.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from relscene.models.box_ops import compute_union_boxes, to_center_size
from relscene.models.detectors.base import FeatureMaps
from relscene.models.heads.config import ContextConfig
from relscene.models.layers import (
    PAIR_ENCODING_WIDTH,
    compute_cell_coverage,
    disable_autocast,
    encode_box_pairs,
)


@disable_autocast
def pool_regions(maps: FeatureMaps, image_indices: Tensor, boxes: Tensor, size: int) -> Tensor:
    """image_indices (K,) and normalized boxes (K, 4) -> (K, M, S, S)."""
    scaled = boxes * maps.extents.index_select(0, image_indices)
    rois = torch.cat([image_indices[:, None].float(), scaled], dim=1)
    values = maps.values.float().permute(0, 3, 1, 2)
    pooled: Tensor = roi_align(values, rois, size, sampling_ratio=2, aligned=True)
    return pooled


class RoiMlp(nn.Module):
    """The layers after RoIAlign, named like the R-CNN's, from which they can be initialized."""

    def __init__(self, config: ContextConfig, width: int) -> None:
        super().__init__()
        self.fc6 = nn.Linear(config.channels * config.pool_size**2, width)
        self.fc7, self.dropout = nn.Linear(width, width), nn.Dropout(config.dropout)

    def forward(self, pooled: Tensor, *hidden_offsets: Tensor) -> Tensor:
        hidden = sum(hidden_offsets, self.fc6(pooled.flatten(1)))
        output: Tensor = self.fc7(self.dropout(hidden.relu()))
        return output


def render_spatial_masks(subject_boxes: Tensor, object_boxes: Tensor, side: int) -> Tensor:
    """(R, 4) twice -> (R, 2, side, side): both boxes' masks in the frame of their union box."""
    union = compute_union_boxes(subject_boxes, object_boxes)
    origin, size = union[:, None, :2], to_center_size(union)[1][:, None]
    boxes = torch.stack([subject_boxes, object_boxes], dim=1) - torch.cat([origin, origin], dim=2)
    coverage = compute_cell_coverage(boxes / torch.cat([size, size], dim=2), side)
    return coverage[:, :, 1, :, None] * coverage[:, :, 0, None, :] - 0.5


class UnionFeatures(nn.Module):
    """The pooled union box plus the encoded spatial masks."""

    def __init__(self, config: ContextConfig) -> None:
        super().__init__()
        self.pool_size, channels = config.pool_size, config.channels
        self.mask_encoder = nn.Sequential(
            nn.Conv2d(2, channels // 2, 7, stride=2, padding=3),
            nn.ReLU(),
            nn.BatchNorm2d(channels // 2),
            nn.MaxPool2d(3, stride=2, padding=1),
            nn.Conv2d(channels // 2, channels, 3, padding=1),
            nn.ReLU(),
            nn.BatchNorm2d(channels),
        )
        self.mlp = RoiMlp(config, config.union_width)
        self.geometry = None
        if config.geometry:
            self.geometry = nn.Linear(PAIR_ENCODING_WIDTH, config.union_width)

    def forward(
        self,
        maps: FeatureMaps | None,
        image_indices: Tensor,
        subject_boxes: Tensor,
        object_boxes: Tensor,
        *hidden_offsets: Tensor,
    ) -> Tensor:
        """image_indices (R,) and boxes (R, 4) -> (R, union_width)."""
        masks = render_spatial_masks(subject_boxes, object_boxes, 4 * self.pool_size - 1)
        pooled = self.mask_encoder(masks.contiguous(memory_format=torch.channels_last))
        if maps is not None:
            union = compute_union_boxes(subject_boxes, object_boxes)
            pooled = pooled + pool_regions(maps, image_indices, union, self.pool_size)
        if self.geometry is not None:
            hidden_offsets += (self.geometry(encode_box_pairs(subject_boxes, object_boxes)),)
        output: Tensor = self.mlp(pooled, *hidden_offsets)
        return output
