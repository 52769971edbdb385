"""The network that Motifs and EASG share; each paper supplies its contexts, decoder and scorer.

Shapes: B images, N objects, R pairs, C classes, P predicates, D width, V word vector width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from relscene.models import layers
from relscene.models.box_ops import compute_area, compute_iou
from relscene.models.detectors.base import Detections, FeatureMaps
from relscene.models.heads.config import ContextConfig, EasgConfig
from relscene.models.heads.easg import AdaptiveReasoning, LinearDecoder, Trsg
from relscene.models.heads.motifs import AlternatingLstm, LabelDecoder, ProductScorer
from relscene.models.heads.regions import RoiMlp, UnionFeatures, pool_regions
from relscene.models.layers import Tensors, argsort_descending, encode_one_hot, gather_rows

_WORD_SCALE = 8  # word vectors have unit norm, so their entries are small
_MIN_PROBABILITY = 1e-5  # keeps the logit of an excluded class finite
_MAX_OBJECT_COUNT, _ORDER_STEP_COUNT = 2048, 8192


class ObjectContext(NamedTuple):
    """The output of the object context, in the order of the detections."""

    states: Tensor  # (B, N, D)
    weights: Tensor  # (B, N): 0 for padding
    order: Tensor | None  # (B, N): the sequence order of the LSTMs; padding comes last


class PairInputs(NamedTuple):
    """Pairs from any images of a batch."""

    image_indices: Tensor  # (R,)
    subject_boxes: Tensor  # (R, 4)
    object_boxes: Tensor  # (R, 4)
    subject_states: Tensor  # (R, union_width)
    object_states: Tensor  # (R, union_width)


class ContextHead(nn.Module):
    """Computes an object context, labels, an edge context and then predicate logits."""

    def __init__(
        self, config: ContextConfig, channels: int, class_count: int, predicate_count: int
    ) -> None:
        super().__init__()
        self.config = config
        self.channel_reduction: nn.Module = nn.Identity()
        if config.use_pixels and channels != config.channels:
            # Zero initialization, so that a head trained without images starts by ignoring them.
            self.channel_reduction = nn.Linear(channels, config.channels, bias=False)
            nn.init.zeros_(self.channel_reduction.get_parameter("weight"))
        self.object_mlp, self.union = RoiMlp(config, config.object_width), UnionFeatures(config)
        self.detection_word_projection = nn.Linear(config.word_vectors.width, config.word_width)
        self.label_word_projection = nn.Linear(config.word_vectors.width, config.word_width)
        self.box_projection = nn.Sequential(
            nn.Linear(layers.BOX_ENCODING_WIDTH + 1, config.box_width),
            nn.ReLU(),
            nn.Dropout(config.dropout),
        )
        object_width = config.object_width + config.word_width + config.box_width
        edge_width = config.width + config.word_width
        self.object_context: nn.Module
        self.edge_context: nn.Module
        self.decoder: nn.Module
        if isinstance(config, EasgConfig) and config.trsg:
            self.object_context = Trsg(object_width, config.object_layers, config)
            self.edge_context = Trsg(edge_width, config.edge_layers, config)
            self.decoder = LinearDecoder(config, class_count)
        else:
            self.object_context = AlternatingLstm(object_width, config.object_layers, config)
            self.edge_context = AlternatingLstm(edge_width, config.edge_layers, config)
            self.decoder = LabelDecoder(config, class_count)
        self.scorer = (
            AdaptiveReasoning(config, predicate_count)
            if isinstance(config, EasgConfig) and config.are
            else ProductScorer(config, predicate_count)
        )
        self.frequency_bias = None
        if config.trained_bias:
            self.frequency_bias = nn.Parameter(torch.zeros(class_count**2 + 1, predicate_count + 1))
        keys = np.random.default_rng(0).random(_MAX_OBJECT_COUNT).astype(np.float32)
        self.random_order_keys = nn.Buffer(torch.from_numpy(keys), persistent=False)

    def reduce_maps(self, maps: FeatureMaps) -> FeatureMaps:
        """Project a detector's maps to ``config.channels``."""
        return maps._replace(values=self.channel_reduction(maps.values))

    def encode_objects(
        self, maps: FeatureMaps | None, detections: Detections, word_vectors: Tensor
    ) -> ObjectContext:
        """Run the object context. ``word_vectors`` (B, N, V) are expectations over the classes."""
        config, boxes, valid = self.config, detections.boxes, detections.ranking_scores > 0
        if maps is None:
            zeros = boxes.new_zeros(1, config.channels * config.pool_size**2)
            appearance = self.object_mlp(zeros).expand(*valid.shape, -1)
        else:
            images = torch.arange(boxes.shape[0], device=boxes.device)[:, None].expand_as(valid)
            pooled = pool_regions(maps, images.flatten(), boxes.flatten(0, 1), config.pool_size)
            appearance = self.object_mlp(pooled).unflatten(0, valid.shape)
        objectness = detections.objectness.clamp(min=_MIN_PROBABILITY)
        box_features = torch.cat([layers.encode_boxes(boxes), 2 - 2 * objectness[..., None]], -1)
        parts = [
            appearance.relu(),
            self.detection_word_projection(_WORD_SCALE * word_vectors),
            self.box_projection(box_features),
        ]
        weights = objectness * valid if config.weight_by_objectness else valid.float()
        order = None
        if isinstance(self.decoder, LabelDecoder):
            order = argsort_descending(torch.where(valid, self._get_order_keys(detections), -1))
        states = _run_in_order(self.object_context, order, torch.cat(parts, dim=-1), weights)
        return ObjectContext(states, weights, order)

    def _get_order_keys(self, detections: Detections) -> Tensor:
        match self.config.order:
            case "centre":
                # Quantized, so that rounding errors cannot reorder two labels of one box.
                return (_ORDER_STEP_COUNT * detections.boxes[..., ::2].sum(-1)).round()
            case "confidence":
                return detections.ranking_scores
            case "area":
                return compute_area(detections.boxes)
            case _:  # training shuffles the objects, so fixed keys give a random order
                indices = torch.arange(detections.boxes.shape[1], device=detections.boxes.device)
                return self.random_order_keys[indices % _MAX_OBJECT_COUNT]

    def decode_labels(
        self, context: ObjectContext, detections: Detections, forced_labels: Tensor | None = None
    ) -> Tensor:
        """Return fp32 class logits (B, N, C + 1); the last class is "no object"."""
        objectness = detections.objectness[..., None]
        prior = torch.cat([detections.probabilities * objectness, 1 - objectness], dim=-1)
        if forced_labels is None:
            forced_labels = torch.full_like(context.weights, -1, dtype=torch.long)
        inputs = context.states, (prior + _MIN_PROBABILITY).log(), forced_labels
        return _run_in_order(self.decoder, context.order, *inputs).float()

    def encode_edges(self, context: ObjectContext, word_vectors: Tensor) -> Tensor:
        """Given the labels' vectors (B, N, V), return each object's subject and object states."""
        words = self.label_word_projection(_WORD_SCALE * word_vectors)
        inputs = torch.cat([context.states, words], dim=-1)
        states = _run_in_order(self.edge_context, context.order, inputs, context.weights)
        roles: Tensor = self.scorer.role_projection(states)
        return roles

    def score_pairs(
        self,
        maps: FeatureMaps | None,
        pairs: PairInputs,
        frequencies: Tensor,
        pair_codes: Tensor,
        *hidden_offsets: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return fp32 logits (R, P + 1) and embeddings (R, union_width)."""
        union = self.union(maps, *pairs[:3], *hidden_offsets)
        logits, embeddings = self.scorer(*pairs[3:], union, frequencies)
        if self.frequency_bias is not None:
            logits = logits + self.frequency_bias.index_select(0, pair_codes)
        return logits.float(), embeddings.float()


def append_class_indicators(word_vectors: Tensor, class_count: int) -> Tensor:
    """(L, V) -> (L, V + C), where the first C rows are the classes'.

    A projection's weights for the one-hot columns are then a trainable embedding table.
    """
    return torch.cat([word_vectors, torch.eye(len(word_vectors), class_count) / _WORD_SCALE], dim=1)


def _run_in_order(module: nn.Module, order: Tensor | None, *inputs: Tensor) -> Tensor:
    """Apply a sequence module to (B, N, ...) inputs in ``order``, and undo the permutation."""
    if order is None:
        output: Tensor = module(*inputs)
        return output
    output = module(*(gather_rows(tensor, order) for tensor in inputs))
    return gather_rows(output, argsort_descending(-order.float()))


def gather_pair_inputs(
    boxes: Tensor, roles: Tensor, image_indices: Tensor, pairs: Tensor
) -> PairInputs:
    """Select from boxes (B, N, 4) and ``encode_edges``'s roles by image (R,) and pair (R, 2)."""
    subjects, objects = (pairs + image_indices[:, None] * boxes.shape[1]).unbind(1)
    boxes, (subject_roles, object_roles) = boxes.flatten(0, 1), roles.flatten(0, 1).chunk(2, dim=1)
    return PairInputs(
        image_indices,
        boxes.index_select(0, subjects),
        boxes.index_select(0, objects),
        subject_roles.index_select(0, subjects),
        object_roles.index_select(0, objects),
    )


def assign_labels(probabilities: Tensor, boxes: Tensor, valid: Tensor, max_iou: float) -> Tensor:
    """Greedily label (B, N) objects so that no two of a class reach ``max_iou``.

    No object is removed: one that loses its best class takes its next. ``boxes`` is (B, N, C, 4),
    or (B, N, 1, 4) if the classes share a box.
    """
    batch_size, object_count, class_count = probabilities.shape
    conflicts = (compute_iou(boxes[:, :, None], boxes[:, None]) >= max_iou).float()  # (B, N, N, C)

    def assign_best(states: Tensors, _: Tensors) -> tuple[Tensors, Tensor]:
        index = states[0].flatten(1).argmax(1, keepdim=True)
        row = index // class_count
        is_class = encode_one_hot(index - row * class_count, class_count)
        is_suppressed = gather_rows(conflicts, row)[:, 0] * is_class > 0
        remaining = torch.where(is_suppressed, states[0].clamp(max=0), states[0])
        return (torch.where(encode_one_hot(row, object_count).mT > 0, -1, remaining),), index

    # Padding (-0.5) is assigned after every valid object, and before any assigned one (-1).
    scores = torch.where(valid[..., None], probabilities, -0.5)
    indices = layers.scan_sequence(assign_best, (scores,), (scores.new_zeros(object_count, 1),))
    indices = indices.reshape(object_count, batch_size).T
    return torch.zeros_like(indices).scatter(1, indices // class_count, indices % class_count)
