"""An open-vocabulary model's frozen detector, with a fixed list of classes.

Shapes: B images, N boxes, C classes, E embedding width.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.checkpoints.format import Tensors
from relscene.errors import UsageError
from relscene.models.backbones import siglip
from relscene.models.base import Features
from relscene.models.detectors.base import Detections, Detector, FeatureMaps
from relscene.models.layers import disable_autocast, encode_one_hot, gather_rows
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.models.open_vocabulary.detector import BackboneOutputs, to_feature_map
from relscene.models.open_vocabulary.heads import MASKED_LOGIT
from relscene.models.open_vocabulary.region_network import (
    RegionNetwork,
    build_backbones,
    decode_box_logits,
    sum_by_index,
)
from relscene.structures.name_table import NameTable
from relscene.structures.vocabulary import Vocabulary
from relscene.text.name_tables import NameTableBuilder

# Scales a built-in name's ranking score to a native one's: annotators label about half the objects.
_ANNOTATION_RATE = 0.5


class OpenVocabularyDetector(Detector, RegionNetwork):
    """A class that the source model was trained on by name takes that native row. Any other class
    takes the built-in rows that imply it, or else a new row with its text embedding.

    The rows are the built-in ones, the native ones, and one spare row per class.
    """

    def __init__(self, config: OpenVocabularyConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        if config.heatmap_names:
            raise UsageError("a single-backbone model's detector cannot be shared; use default")
        self.config, self._class_names, width = config, vocabulary.objects, config.siglip_width
        self.add_region_modules()
        stored_count, class_count = len(config.names.get_rows("objects")), len(vocabulary.objects)
        self.names = nn.Module()  # the source model's tensors, read by NameTableBuilder
        self.names.objects_mean = nn.Buffer(torch.zeros(width))
        self.names.objects_embeddings = nn.Buffer(torch.zeros(stored_count, width))
        self.names.objects_log_priors = nn.Buffer(torch.zeros(stored_count))
        self.image_mean = nn.Buffer(torch.zeros(width))
        self.spare_embeddings = nn.Buffer(torch.zeros(class_count, width))
        self.log_priors = nn.Buffer(torch.zeros(stored_count + class_count))
        self.class_indices = nn.Buffer(torch.zeros(stored_count + class_count, dtype=torch.int32))
        self.requires_grad_(requires_grad=False)

    @torch.no_grad()
    def load_source(self, tensors: Tensors) -> None:
        """Copy an open-vocabulary model's tensors or a detector's, and assign rows to classes."""
        source = {"image_mean": tensors.get("relation_head.image_mean"), **tensors}
        for name, tensor in self.state_dict().items():
            if name in source and name not in ("spare_embeddings", "log_priors", "class_indices"):
                tensor.copy_(torch.tensor(source[name]))
        self._assign_rows()

    def _assign_rows(self) -> None:
        names, classes = self.config.names, self._class_names
        tensors = {name: tensor.numpy(force=True) for name, tensor in self.names.named_buffers()}
        builtin_count, stored_count = len(names.objects), len(names.get_rows("objects"))
        builder = NameTableBuilder(names, tensors, self.create_text_encoder())
        native = Vocabulary(names.native_objects, ())
        class_indices = np.full(len(self.class_indices), -1)
        log_priors = np.full(len(self.class_indices), MASKED_LOGIT)
        log_priors[:stored_count] = tensors["objects_log_priors"]
        for index, name in enumerate(classes):
            if (row := native.find_object(name)) is not None and class_indices[
                builtin_count + row
            ] < 0:
                class_indices[builtin_count + row] = index
        if others := [index for index in range(len(classes)) if index not in class_indices]:
            table = builder.build_objects([classes[index] for index in others])
            new_count = len(table.embeddings) - builtin_count
            rows = np.r_[:builtin_count, stored_count : stored_count + new_count]
            class_indices[rows] = np.array([*others, -1])[table.output_indices]
            log_priors[rows] = table.log_priors
            self.spare_embeddings[:new_count] = torch.from_numpy(table.embeddings[builtin_count:])
        self.class_indices.copy_(torch.from_numpy(class_indices))
        self.log_priors.copy_(torch.from_numpy(log_priors))

    def build_backbones(self) -> nn.ModuleDict:
        return build_backbones(self.config)

    @disable_autocast
    def get_feature_maps(self, features: Features) -> FeatureMaps:
        """On SigLIP's grid: its image embedding plus each cell's deviation, then DINOv2's cells."""
        config, side = self.config, self.config.siglip_grid_side
        _, values, pooled, _ = siglip.split_tokens(features["siglip_tokens"].float(), side)
        image = F.normalize(self.siglip_projection(pooled), dim=-1) - self.image_mean
        parts = image[:, None], values - values.mean(1, keepdim=True)
        image, cells = (F.layer_norm(part, (config.siglip_width,)) for part in parts)
        dino = features["dinov2_tokens"][:, 1:, -config.dino_width :].float()
        dino = F.interpolate(to_feature_map(dino, config.grid_side), (side, side), mode="bilinear")
        maps = torch.cat([(image + cells).unflatten(1, (side, side)), dino.permute(0, 2, 3, 1)], -1)
        return FeatureMaps(maps, maps.new_full((maps.shape[0], 4), side))

    @disable_autocast
    def detect_objects(self, features: Features, folds: Tensor | None = None) -> Detections:
        found, names = self.detect_views(features, None), self._build_name_table()
        is_native_class = self._find_native_classes(names)
        boxes, states, presence, _ = self.select_regions(found, is_native_class.float().mean())
        _, builtin_ranking, native_ranking = decode_box_logits(self.score_boxes(states))
        ranking = torch.where(
            is_native_class,
            native_ranking[..., None],
            _ANNOTATION_RATE * builtin_ranking[..., None],
        )
        probabilities = self._compute_probabilities(found.outputs, boxes, states, names)
        rows, labels, scores = self._select_objects(
            boxes, probabilities * ranking, (presence > 0).float()
        )
        one_hot = encode_one_hot(labels, len(self._class_names))
        confidence = (gather_rows(probabilities, rows) * one_hot).sum(-1)
        object_scores = gather_rows(presence, rows) * confidence * (scores > 0)
        return Detections(gather_rows(boxes, rows), one_hot, object_scores, scores)

    @disable_autocast
    def classify_boxes(
        self, features: Features, boxes: Tensor, folds: Tensor | None = None
    ) -> Tensor:
        found = self.detect_views(features, boxes)
        assert found.extra_states is not None
        names = self._build_name_table()
        scores = self._compute_probabilities(found.outputs, boxes, found.extra_states, names)
        return F.normalize(scores + 1e-9, p=1, dim=-1)

    def _build_name_table(self) -> NameTable[Tensor]:
        names, indices = self.config.names, self.class_indices.long()
        rows = torch.arange(len(indices), device=indices.device) - len(names.objects)
        is_native = (rows >= 0) & (rows < len(names.native_objects))
        embeddings = torch.cat([self.names.get_buffer("objects_embeddings"), self.spare_embeddings])
        learned_indices = (rows + 1) * is_native
        return NameTable(
            embeddings, self.log_priors, learned_indices, indices, indices, rows, is_native
        )

    def _find_native_classes(self, names: NameTable[Tensor]) -> Tensor:
        counts = sum_by_index(names.is_native.float(), names.output_indices)
        return counts[: len(self._class_names)] > 0

    def _compute_probabilities(
        self, outputs: BackboneOutputs, boxes: Tensor, states: Tensor, names: NameTable[Tensor]
    ) -> Tensor:
        """(B, N, C). The native classes share the probability that the other classes leave."""
        regions = self.region_head(outputs, boxes, states, self.siglip_projection)
        logits = self.region_head.score_names(regions, names)
        builtin, native = (
            sum_by_index((logits + MASKED_LOGIT * mask).softmax(-1) * ~mask, names.output_indices)
            for mask in (names.is_native, ~names.is_native)
        )
        probabilities = builtin + native * (1 - builtin.sum(-1, keepdim=True))
        return probabilities[..., : len(self._class_names)]
