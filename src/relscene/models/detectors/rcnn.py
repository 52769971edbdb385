"""Faster R-CNN (Ren et al. 2015) from torchvision's layers, on VGG16 or a ResNet with an FPN.

Departure: a relation head pools from one map, so the pyramid levels are averaged at stride 16.

Shapes: B images, K boxes, A anchors, C classes. torchvision's class 0 is the background.
"""

from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision import models
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops import roi_align

from relscene.checkpoints.metadata import BackboneMetadata, ShortSideView
from relscene.models.base import Features
from relscene.models.box_ops import compute_area, compute_nms_mask
from relscene.models.config import Config, Count, ImageSide, Probability, Width
from relscene.models.detectors.base import Detections, Detector, FeatureMaps
from relscene.models.layers import (
    Tensors,
    argsort_descending,
    disable_autocast,
    gather_rows,
    map_unpadded,
    normalize_pixels,
)

_POOL_SIZE, _SAMPLED_ROI_COUNT, _MAX_CANDIDATE_COUNT, _PADDING_LOGIT = 7, 256, 1500, -1e9

type _AnchorValues = Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=16)]


class RcnnConfig(Config):
    """A Faster R-CNN that is trained with the model and stored in its checkpoint."""

    kind: Literal["rcnn"] = "rcnn"
    backbone: Literal["vgg16", "resnet18", "resnet50", "resnext101_32x8d"] = "vgg16"
    short_side: ImageSide = 592
    long_side: ImageSide = 592
    # In pixels. VGG16 has all sizes on its one map; a pyramid has one size per level.
    anchor_sizes: _AnchorValues = (35.5, 65.9, 115.5, 201.6, 363.4)
    anchor_ratios: _AnchorValues = (0.232, 0.634, 1.285, 3.151)
    width: Width = 4096  # of the two fully connected layers
    proposals_before_nms: Annotated[int, Field(ge=2, le=20_000)] = 6000
    proposals: Count = 1000
    min_score: Probability = Field(default=0.01, alias="least_score")
    nms: Probability = 0.3
    detections: Count = 64

    @model_validator(mode="after")
    def _check_anchor_sizes(self) -> Self:
        if self.backbone != "vgg16" and len(self.anchor_sizes) != 5:
            raise ValueError(f"{self.backbone} has five levels, so it needs five anchor_sizes")
        return self

    @property
    def channels(self) -> int:
        """Channels of the feature map."""
        return 512 if self.backbone == "vgg16" else 256

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the maps that boxes are pooled from."""
        return (16,) if self.backbone == "vgg16" else (4, 8, 16, 32)


class RcnnBackbone(nn.Module):
    """Returns "rcnn_level_STRIDE", their mean "rcnn_map", and the images' "rcnn_sizes"."""

    def __init__(self, config: RcnnConfig) -> None:
        super().__init__()
        view = ShortSideView(short_side=config.short_side, long_side=config.long_side)
        self.metadata, self.strides = BackboneMetadata(view=view), config.strides
        if config.backbone == "vgg16":
            self.network = models.vgg.make_layers(models.vgg.cfgs["D"][:-1])
            for layer in self.network:
                if isinstance(layer, nn.Conv2d):
                    nn.init.kaiming_normal_(layer.weight)
        else:
            resnet = models.get_model(config.backbone, zero_init_residual=True)
            layer_names = {f"layer{index + 1}": str(index) for index in range(4)}
            widths = [resnet.fc.in_features // divisor for divisor in (8, 4, 2, 1)]
            self.network = BackboneWithFPN(resnet, layer_names, widths, config.channels)

    def train(self, mode: bool = True) -> Self:  # noqa: FBT001, FBT002
        """Stay in evaluation mode: detection batches are too small for batch statistics."""
        return super().train(mode=False)

    def forward(self, pixels: Tensor, sizes: Tensor) -> Features:
        names = "rcnn_map", *(f"rcnn_level_{stride}" for stride in self.strides)
        maps = map_unpadded(self._compute_maps, pixels, sizes)
        return dict(zip(names, maps, strict=True)) | {"rcnn_sizes": sizes.float()}

    def _compute_maps(self, pixels: Tensor) -> Tensors:
        outputs = self.network(normalize_pixels(pixels))
        levels = [outputs] if isinstance(outputs, Tensor) else list(outputs.values())[:-1]
        # Resizing every level to one shape spares the exporter from proving the shapes equal.
        shape = levels[self.strides.index(16)].shape[2:]
        resized = [
            F.interpolate(F.avg_pool2d(level, max(16 // stride, 1)), shape)
            for level, stride in zip(levels, self.strides, strict=True)
        ]
        return sum(resized[1:], resized[0]) / len(resized), *levels


class _AnchorPredictions(NamedTuple):
    """The region proposal network's fp32 outputs for one level."""

    anchors: Tensor  # (B, A, 4), in pixels
    logits: Tensor  # (B, A); _PADDING_LOGIT in the padding
    deltas: Tensor  # (B, A, 4)


class RcnnDetector(Detector):
    """The region proposal network and the box head."""

    def __init__(self, config: RcnnConfig, class_count: int) -> None:
        super().__init__()
        self.config = config
        sizes = [(size,) for size in config.anchor_sizes]
        sizes_by_level = sizes if len(config.strides) > 1 else [config.anchor_sizes]
        placeholder = nn.Module()
        placeholder.out_channels = config.channels  # type: ignore[assignment]
        network = FasterRCNN(
            placeholder,
            rpn_anchor_generator=AnchorGenerator(
                sizes_by_level, [config.anchor_ratios] * len(sizes_by_level)
            ),
            box_head=TwoMLPHead(config.channels * _POOL_SIZE**2, config.width),
            box_predictor=FastRCNNPredictor(config.width, class_count + 1),
            box_batch_size_per_image=_SAMPLED_ROI_COUNT,
        )
        self.rpn, self.roi_heads = network.rpn, network.roi_heads
        cell_anchors = torch.stack(self.rpn.anchor_generator.cell_anchors)
        self.cell_anchors = nn.Buffer(cell_anchors, persistent=False)

    def build_backbones(self) -> nn.ModuleDict:
        return nn.ModuleDict({"rcnn": RcnnBackbone(self.config)})

    def get_feature_maps(self, features: Features) -> FeatureMaps:
        values = features["rcnn_map"].float().permute(0, 2, 3, 1)
        return FeatureMaps(values, _get_box_scale(features)[:, 0] / 16)

    def classify_boxes(
        self, features: Features, boxes: Tensor, folds: Tensor | None = None
    ) -> Tensor:
        logits, _ = self._run_box_head(features, list(boxes * _get_box_scale(features)))
        probabilities = torch.unflatten(logits.softmax(-1)[:, 1:], 0, boxes.shape[:2]) + 1e-9
        return probabilities / probabilities.sum(-1, keepdim=True)

    def detect_objects(self, features: Features, folds: Tensor | None = None) -> Detections:
        """Label each proposal with its best class that survives per-class NMS."""
        config, scale = self.config, _get_box_scale(features)
        proposals, valid = self._select_proposals(self._predict_anchors(features), scale)
        logits, deltas = self._run_box_head(features, list(proposals))
        boxes = self.roi_heads.box_coder.decode_single(deltas, proposals.flatten(0, 1))
        boxes = (boxes.reshape(*valid.shape, -1, 4)[:, :, 1:] / scale[:, None]).clamp(0, 1)
        probabilities = logits.softmax(-1)[:, 1:].unflatten(0, valid.shape) * valid[..., None]

        scores, class_count = probabilities.flatten(1), probabilities.shape[2]
        indices = argsort_descending(scores, min(_MAX_CANDIDATE_COUNT, scores.shape[1]))
        scores, rows = scores.gather(1, indices), indices // class_count
        candidates = gather_rows(boxes.flatten(1, 2), indices)
        keep = compute_nms_mask(
            candidates, indices % class_count, scores > config.min_score, config.nms
        )
        ranks = torch.arange(rows.shape[1], device=rows.device)
        has_better_class = (rows[..., None] == rows[:, None]) & (ranks[:, None] > ranks)
        scores = scores * (keep & ~(has_better_class & keep[:, None]).any(-1))
        indices = argsort_descending(scores, min(config.detections, scores.shape[1]))
        scores, rows = scores.gather(1, indices), rows.gather(1, indices)
        probabilities = gather_rows(probabilities, rows)
        probabilities = probabilities * (probabilities <= scores[..., None])
        probabilities = probabilities / probabilities.sum(-1, keepdim=True).clamp(min=1e-30)
        best_boxes, class_boxes = gather_rows(candidates, indices), gather_rows(boxes, rows)
        return Detections(best_boxes, probabilities, scores, scores, class_boxes)

    def compute_losses(
        self, features: Features, boxes: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Return both steps' losses for true boxes (B, N, 4); labels (B, N) are -1 for padding."""
        rpn, scale = self.rpn, _get_box_scale(features)
        targets = [
            {"boxes": image_boxes[image_labels >= 0], "labels": image_labels[image_labels >= 0] + 1}
            for image_boxes, image_labels in zip(boxes * scale, labels, strict=True)
        ]
        levels = self._predict_anchors(features)
        all_anchors, logits, deltas = (torch.cat(x, dim=1) for x in zip(*levels, strict=True))
        is_inside = logits > _PADDING_LOGIT
        anchors = [rows[mask] for rows, mask in zip(all_anchors, is_inside, strict=True)]
        anchor_labels, matched_boxes = rpn.assign_targets_to_anchors(anchors, targets)
        anchor_targets = rpn.box_coder.encode(matched_boxes, anchors)
        rpn_losses = rpn.compute_loss(
            logits[is_inside], deltas[is_inside], anchor_labels, anchor_targets
        )
        with torch.no_grad():
            proposals = [
                x[mask] for x, mask in zip(*self._select_proposals(levels, scale), strict=True)
            ]
        proposals, _, *roi_targets = self.roi_heads.select_training_samples(proposals, targets)
        roi_losses = fastrcnn_loss(*self._run_box_head(features, proposals), *roi_targets)
        names = "objectness", "rpn_box_reg", "classifier", "box_reg"
        return dict(zip(names, (*rpn_losses, *roi_losses), strict=True))

    def _predict_anchors(self, features: Features) -> list[_AnchorPredictions]:
        sizes = features["rcnn_sizes"].float().flip(-1)[:, None, None]  # (B, 1, 1, 2), as x and y
        levels = {stride: features[f"rcnn_level_{stride}"] for stride in self.config.strides}
        if len(levels) > 1:
            levels[64] = levels[32][:, :, ::2, ::2]
        predictions = []
        for (stride, level), cell_anchors in zip(levels.items(), self.cell_anchors, strict=True):
            rows, columns = (torch.arange(n, device=sizes.device).float() for n in level.shape[2:])
            grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], dim=-1)
            cell_counts = (sizes / stride).ceil()
            is_inside = (grid < cell_counts).all(-1)
            shifts = grid * ((sizes + 0.5) / cell_counts).floor()
            anchors = torch.cat([shifts, shifts], dim=-1)[..., None, :] + cell_anchors
            hidden = self.rpn.head.conv(level.float() * is_inside[:, None]).float()
            logits = disable_autocast(self.rpn.head.cls_logits)(hidden).permute(0, 2, 3, 1)
            deltas = disable_autocast(self.rpn.head.bbox_pred)(hidden).permute(0, 2, 3, 1)
            logits = torch.where(is_inside[..., None], logits, _PADDING_LOGIT).flatten(1)
            deltas = deltas.unflatten(3, (-1, 4)).flatten(1, 3)
            predictions.append(_AnchorPredictions(anchors.flatten(1, 3), logits, deltas))
        return predictions

    def _select_proposals(
        self, levels: list[_AnchorPredictions], scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the best boxes (B, K, 4) in pixels after per-level NMS, and which are valid."""
        count, all_boxes, all_logits = self.config.proposals_before_nms, [], []
        for anchors, logits, deltas in levels:
            top = F.pad(logits, (0, count), value=_PADDING_LOGIT).topk(count)
            valid = top.values > _PADDING_LOGIT
            selected = (
                gather_rows(x, top.indices * valid).flatten(0, 1) for x in (deltas, anchors)
            )
            boxes = self.rpn.box_coder.decode_single(*selected).reshape(-1, count, 4)
            boxes = torch.minimum(boxes.clamp(min=0), scale)
            valid = valid & ((boxes[..., 2:] - boxes[..., :2]).amin(-1) >= self.rpn.min_size)
            labels = torch.zeros_like(top.indices)
            keep = compute_nms_mask(boxes / scale, labels, valid, self.rpn.nms_thresh)
            all_boxes.append(boxes)
            all_logits.append(torch.where(keep, top.values, _PADDING_LOGIT))
        top = torch.cat(all_logits, dim=1).topk(min(self.config.proposals, count * len(levels)))
        return gather_rows(torch.cat(all_boxes, dim=1), top.indices), top.values > _PADDING_LOGIT

    def _run_box_head(self, features: Features, boxes: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return fp32 class logits (K, C + 1) and deltas (K, 4C + 4) for each image's boxes."""
        pooled = [self._pool_rois(features, index, rois) for index, rois in enumerate(boxes)]
        hidden = self.roi_heads.box_head(torch.cat(pooled)).float()
        outputs: tuple[Tensor, Tensor] = disable_autocast(self.roi_heads.box_predictor)(hidden)
        return outputs

    @disable_autocast
    def _pool_rois(self, features: Features, image_index: int, boxes: Tensor) -> Tensor:
        strides = self.config.strides
        # Equation 1 of the FPN paper: a box of 224 pixels is pooled at stride 16.
        levels = 4 + (compute_area(boxes).sqrt().clamp(min=1) / 224).log2() + 1e-6
        levels = levels.floor().clamp(strides[0].bit_length() - 1, strides[-1].bit_length() - 1)
        rois, pooled = F.pad(boxes, (1, 0)), []
        for stride in strides:
            level = features[f"rcnn_level_{stride}"][image_index, None].float()
            if not torch.compiler.is_exporting():
                height, width = (features["rcnn_sizes"][image_index] // stride).long().tolist()
                level = level[..., :height, :width]
            values = roi_align(level, rois, _POOL_SIZE, 1 / stride, sampling_ratio=2)
            pooled.append(values * (levels == stride.bit_length() - 1)[:, None, None, None])
        result: Tensor = sum(pooled[1:], pooled[0])
        return result


def _get_box_scale(features: Features) -> Tensor:
    """(B, 1, 4): the factors from normalized boxes to pixels."""
    return features["rcnn_sizes"].float().flip(-1).repeat(1, 2)[:, None]
