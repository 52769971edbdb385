"""The detector of a single-backbone model, which also estimates what DETR and SigLIP would supply.

It proposes a box at each peak of a class's center heatmap (Zhou et al. 2019). Boxes depend on the
class, because a person, a jacket and a shirt share a center. The classes only guide the boxes;
names are scored against text, as in the other models.

Shapes: B images, G cells along a side, K heatmap classes, Q queries, N extra boxes, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models import box_ops
from relscene.models.base import Features
from relscene.models.detectors.dense_head import decode_cell_boxes, find_peaks
from relscene.models.layers import (
    build_mlp,
    encode_one_hot,
    gather_rows,
    pool_boxes,
)
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.models.open_vocabulary.detector import (
    BackboneOutputs,
    CascadeDetector,
    DetectorOutputs,
)


def build_embedding_projection(config: OpenVocabularyConfig) -> nn.Sequential:
    """Return the MLP from pooled DINOv2 tokens to SigLIP's text space."""
    width = config.siglip_width
    return build_mlp(config.dino_channel_count, width, width, dropout=config.dropout)


class HeatmapDetector(CascadeDetector):
    """Finds boxes in DINOv2's tokens alone."""

    def __init__(self, config: OpenVocabularyConfig) -> None:
        super().__init__(config, layer_count=2)
        width, class_count = config.width, len(config.heatmap_names)
        self.heatmap = build_mlp(width, width, class_count)
        self.class_embedding = nn.Embedding(class_count, width)
        self.box_regressor = build_mlp(2 * width, width, 4)
        self.heatmap_votes = nn.Linear(class_count, width)
        self.image_projection = nn.Linear(config.dino_channel_count, config.siglip_width)
        nn.init.constant_(self.heatmap.get_parameter("3.bias"), -5.0)
        nn.init.normal_(self.class_embedding.weight, std=0.3)
        nn.init.zeros_(self.image_projection.weight)

    def forward(
        self, features: Features, extra_boxes: Tensor | None, projection: nn.Module
    ) -> tuple[BackboneOutputs, DetectorOutputs]:
        """``projection`` is the result of ``build_embedding_projection``."""
        config, side, tokens = self.config, self.config.grid_side, features["dinov2_tokens"]
        feature_map = self.encode_cells(self.apply_stem(self.dino_stem, tokens))
        heatmap = self.heatmap(feature_map.permute(0, 2, 3, 1)).float().permute(0, 3, 1, 2)
        cells, classes = find_peaks(heatmap.detach(), config.proposal_count)
        peak_logits = heatmap.detach().flatten(1).gather(1, classes * side**2 + cells)[..., None]
        proposal_votes = torch.cat(
            [self.class_embedding(classes), 3 * peak_logits.sigmoid(), 1 + peak_logits / 3], dim=-1
        )
        if extra_boxes is not None:
            padding = torch.zeros_like(extra_boxes[..., :1]).expand(-1, -1, config.width + 2)
            proposal_votes = torch.cat([proposal_votes, padding], dim=1)
        probabilities = heatmap.detach().sigmoid()

        def vote(boxes: Tensor) -> Tensor:
            center, size = box_ops.to_center_size(boxes)
            pooled = pool_boxes(probabilities, box_ops.to_corners(center, size / 3), side)
            return proposal_votes + F.pad(self.heatmap_votes(4 * pooled), (0, 2))

        proposals = self.regress_boxes(feature_map, cells, classes)
        stage_boxes, boxes, states = self.refine_boxes(feature_map, proposals, extra_boxes, vote)
        # The class token gives each region the context that SigLIP's tokens have.
        values = tokens[:, 1:] + 0.5 * tokens[:, :1]
        image_embedding = projection(values.mean(1)) + self.image_projection(tokens[:, 0] / 3)
        outputs = BackboneOutputs(
            dino_tokens=tokens,
            region_tokens=values,
            image_embedding=image_embedding.float(),
            colors=features["thumbnail"],
            vote_probabilities=encode_one_hot(classes, heatmap.shape[1]) * peak_logits.sigmoid(),
            vote_boxes=boxes[:, : config.proposal_count],
        )
        return outputs, DetectorOutputs(
            feature_map, heatmap.flatten(2), stage_boxes, boxes, states, query_classes=classes
        )

    def regress_boxes(self, feature_map: Tensor, cells: Tensor, classes: Tensor) -> Tensor:
        """Return the box (B, N, 4) of an object of each class (B, N) at each cell index (B, N)."""
        states = gather_rows(feature_map.flatten(2).mT, cells)
        outputs = self.box_regressor(torch.cat([states, 3 * self.class_embedding(classes)], dim=-1))
        return decode_cell_boxes(outputs.float(), cells, self.config.grid_side)
