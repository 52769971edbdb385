"""A small two-step detection head on frozen DINOv2 tokens, for the classes that COCO lacks.

The first step predicts a center heatmap per class, as CenterNet does (Zhou et al. 2019), and a
box per peak. Boxes depend on the class, because a person, a jacket and a shirt share a center.
The second step refines, scores and classifies a box from its interior and its context.

Shapes: B images, N boxes, C classes, D width, G cells along a side.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models.box_ops import to_center_size, to_corners
from relscene.models.layers import (
    BOX_ENCODING_WIDTH,
    build_mlp,
    disable_autocast,
    encode_boxes,
    gather_rows,
    get_cell_centers,
    pool_boxes,
)

_SAMPLE_SIDE, _CONTEXT_SCALE, _SAMPLE_CHANNELS = 7, 1.5, 24


class DenseMaps(NamedTuple):
    """The fp32 outputs of a head's convolutions."""

    hidden: Tensor  # (B, D, G, G)
    heatmap: Tensor  # (B, C, G, G): logits


class RefinedBoxes(NamedTuple):
    """The outputs of the second step."""

    boxes: Tensor  # (B, N, 4)
    quality_logits: Tensor  # (B, N): whether an object of the given label fits the input box
    class_logits: Tensor  # (B, N, C): independent of the given label


class DenseHead(nn.Module):
    """One member of the ensemble. The last ``token_width`` channels are DINOv2's last layer."""

    def __init__(
        self,
        channels: int,
        token_width: int,
        grid_size: int,
        width: int,
        dilations: tuple[int, ...],
        class_count: int,
    ) -> None:
        super().__init__()
        self.grid_size, self.token_width = grid_size, token_width
        self.stem = nn.Linear(channels, width)
        self.global_projection = nn.Linear(token_width, width)
        self.position_projection = nn.Conv2d(2, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(),
            )
            for dilation in dilations
        )
        self.row_mixer, self.column_mixer = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.heatmap = nn.Conv2d(width, class_count, 1)
        self.class_embedding = nn.Embedding(class_count, width)
        self.box_regressor = build_mlp(2 * width, width, 4)
        self.channel_reduction = nn.Conv2d(width, _SAMPLE_CHANNELS, 1)
        roi_width = _SAMPLE_CHANNELS * _SAMPLE_SIDE**2 + width + BOX_ENCODING_WIDTH
        self.roi_projection = nn.Linear(roi_width, 2 * width)
        self.classifier = nn.Linear(2 * width, class_count)
        self.refiner = build_mlp(3 * width + _SAMPLE_SIDE**2, 2 * width, 5)
        self.dropout = nn.Dropout(0.2)
        nn.init.constant_(self.heatmap.get_parameter("bias"), -4.0)
        nn.init.normal_(self.class_embedding.weight, std=0.3)

    def forward(self, tokens: Tensor) -> DenseMaps:
        """tokens (B, 1 + G * G, channels). Only this step may run under autocast."""
        side = self.grid_size
        summary = self.global_projection(self.dropout(tokens[:, :1, -self.token_width :]))
        cells = self.stem(tokens)[:, 1:] + 0.3 * summary
        centers = get_cell_centers(side, tokens.device).T.reshape(1, 2, side, side)
        hidden = cells.mT.unflatten(2, (side, side)) + self.position_projection(4 * centers - 2)
        for index, block in enumerate(self.blocks):
            hidden = hidden + block(hidden)
            if index == 0:  # sky and street extend beyond the convolutions' receptive field
                rows, columns = hidden.mean(3, keepdim=True), hidden.mean(2, keepdim=True)
                hidden = hidden + self.row_mixer(rows) + self.column_mixer(columns)
        return DenseMaps(hidden.float(), self.heatmap(hidden).float())

    @disable_autocast
    def regress_boxes(self, maps: DenseMaps, cells: Tensor, labels: Tensor) -> Tensor:
        """Return the box (B, N, 4) of an object of each label (B, N) at each cell index (B, N)."""
        states = gather_rows(maps.hidden.flatten(2).mT, cells)
        outputs = self.box_regressor(torch.cat([states, self.class_embedding(labels)], dim=-1))
        return decode_cell_boxes(outputs, cells, self.grid_size)

    @disable_autocast
    def refine_boxes(self, maps: DenseMaps, boxes: Tensor, labels: Tensor) -> RefinedBoxes:
        """Run the second step on boxes (B, N, 4) with labels (B, N)."""
        side, (center, size) = self.grid_size, to_center_size(boxes)
        offsets = get_cell_centers(_SAMPLE_SIDE, boxes.device) - 0.5
        offsets = offsets * (_CONTEXT_SCALE * _SAMPLE_SIDE / (_SAMPLE_SIDE - 1))
        grid = 2 * (center[:, :, None] + size[:, :, None] * offsets) - 1
        context = F.grid_sample(self.channel_reduction(maps.hidden), grid, align_corners=False)
        interior = pool_boxes(maps.hidden, boxes, side)
        roi = torch.cat([context.transpose(1, 2).flatten(2), interior, encode_boxes(boxes)], -1)
        roi = self.roi_projection(self.dropout(roi)).relu()

        heatmap = maps.heatmap.detach()
        label_maps = gather_rows(heatmap, labels).sigmoid().reshape(-1, 1, side, side)
        label_samples = F.grid_sample(label_maps, grid.flatten(0, 1)[:, None], align_corners=False)
        label_samples = label_samples.reshape(*labels.shape, _SAMPLE_SIDE**2)
        outputs = self.refiner(
            torch.cat([roi, self.class_embedding(labels), 4 * label_samples], -1)
        )
        shift, log_scale = 0.2 * outputs[..., :2], 0.3 * outputs[..., 2:4].clamp(-4, 4)
        center_logits = pool_boxes(heatmap, to_corners(center, size / 3), side)
        return RefinedBoxes(
            to_corners(center + shift * size, size * log_scale.exp()),
            outputs[..., 4] - 2,
            self.classifier(self.dropout(roi)) + 1.5 * center_logits,
        )


def decode_cell_boxes(log_distances: Tensor, cells: Tensor, side: int) -> Tensor:
    """Return boxes (B, N, 4) from their edges' log distances to the centers of ``cells`` (B, N)."""
    distances = 0.1 * log_distances.clamp(max=3).exp()
    centers = F.embedding(cells, get_cell_centers(side, cells.device))
    return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)


def find_peaks(heatmap: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cell indices and labels (B, N) of the highest local maxima of (B, C, G, G)."""
    is_suppressed = F.max_pool2d(heatmap, 3, stride=1, padding=1) > heatmap
    scores = (heatmap - 100 * is_suppressed.float()).flatten(1)
    indices = scores.topk(min(count, scores.shape[1])).indices
    cell_count = heatmap.shape[2] * heatmap.shape[3]
    return indices % cell_count, indices // cell_count
