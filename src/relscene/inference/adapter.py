"""A few-shot model's adapter: logistic regressions over the outputs of its unchanged network.

The network predicts the adapter's source names. The adapter relabels those detections and rescores
their pairs in the names that it was trained on.

Shapes: N objects, R pairs, S source labels, C adapted labels, P adapted predicates.
"""

from typing import NamedTuple

import numpy as np

from relscene.checkpoints.format import ADAPTER_PREFIX, Checkpoint, Tensors
from relscene.checkpoints.metadata import AdapterMetadata
from relscene.errors import ModelError
from relscene.inference.triplets import (
    ImagePredictions,
    create_empty_predictions,
    select_objects,
    select_pairs,
)
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Mask

DUPLICATE_IOU = 0.5
_EPSILON, _MIN_CANDIDATE_SCORE = 1e-4, 0.003
# A source label of lower affinity does not share in the scores of other labels on its box.
_FULL_SUPPORT_AFFINITY = 0.1
# All weights have one prior, so a feature's scale is the prior standard deviation of its effect.
_SIZE_SCALE, _RELATION_EMBEDDING_SCALE, _LABEL_SCALE = 0.1, 0.2, 2.0


class Inputs(NamedTuple):
    """The inputs of a regression over K names, with one row per object or pair."""

    terms: Floats  # (rows, K, T): scalars whose coefficients all names share; the last is 1
    features: Floats  # (rows, D): the input of each name's own weights


class Regression(NamedTuple):
    """One binary logistic regression per name."""

    coefficients: Floats  # (T,)
    weights: Floats  # (D, K)

    def compute_logits(self, inputs: Inputs) -> Floats:
        """Return (rows, K)."""
        logits: Floats = np.tensordot(inputs.terms, self.coefficients, 1)
        return logits + inputs.features @ self.weights

    def compute_probabilities(self, inputs: Inputs) -> Floats:
        """Return (rows, K)."""
        probabilities: Floats = 1 / (1 + np.exp(-self.compute_logits(inputs).clip(min=-40)))
        return probabilities


class Adapter(NamedTuple):
    """All that few-shot training learns."""

    metadata: AdapterMetadata
    affinities: Floats  # (S, C): the rate at which each source label denotes each adapted label
    objects: Regression
    relations: Regression
    # (P, 2): whether a subject, and an object, is in at most one relation of the predicate.
    is_exclusive: Mask

    def to_tensors(self) -> Tensors:
        """Return the arrays under their names in a checkpoint."""
        arrays = self.affinities, *self.objects, *self.relations, self.is_exclusive
        return dict(zip(_TENSOR_NAMES, arrays, strict=True))


_TENSOR_NAMES = [
    ADAPTER_PREFIX + name
    for name in (
        *("affinities", "object_coefficients", "object_weights"),
        *("relation_coefficients", "relation_weights", "is_exclusive"),
    )
]


def read_adapter(checkpoint: Checkpoint) -> Adapter | None:
    """Return the checkpoint's adapter, if it has one."""
    if (metadata := checkpoint.metadata.adapter) is None:
        return None
    label_count, predicate_count = len(metadata.objects), len(metadata.predicates)
    empty = create_empty_predictions(1, checkpoint.metadata.embedding_widths or (0, 0))
    shapes: list[tuple[int, ...]] = [(len(metadata.source_objects), label_count)]
    for (terms, features), count in (
        (build_object_inputs(empty, np.ones((1, 1))), label_count),
        (build_relation_inputs(empty, np.ones((1, 1)), label_count), predicate_count),
    ):
        shapes += [terms.shape[2:], (features.shape[1], count)]
    for name, shape in zip(_TENSOR_NAMES, [*shapes, (predicate_count, 2)], strict=True):
        if name not in checkpoint.tensors or checkpoint.tensors[name].shape != shape:
            raise ModelError(f"{checkpoint.origin} has no tensor {name!r} of shape {shape}")
    affinities, *arrays, is_exclusive = (checkpoint.tensors[name] for name in _TENSOR_NAMES)
    regressions = Regression(*arrays[:2]), Regression(*arrays[2:])
    return Adapter(metadata, affinities, *regressions, is_exclusive.astype(bool))


def _compute_log(values: Floats) -> Floats:
    logs: Floats = np.log(values + _EPSILON)
    return logs


def _compute_logit(scores: Floats) -> Floats:
    return _compute_log(scores) - _compute_log(1.05 - scores.clip(max=1))


def create_inputs(terms: list[Floats], features: list[Floats]) -> Inputs:
    """Stack ``terms``, which broadcast to (rows, K), and ``features``. Each gains a constant."""
    stacked = np.stack(np.broadcast_arrays(*terms, 1), axis=-1, dtype=np.float32)
    return Inputs(stacked, np.hstack([*features, np.ones((len(stacked), 1))], dtype=np.float32))


def build_object_inputs(predictions: ImagePredictions, affinities: Floats) -> Inputs:
    """``predictions`` has source labels. The first term is the logit of the network's score."""
    rates, boxes = affinities[predictions.label_indices], predictions.boxes
    scores = rates * predictions.object_scores[:, None]
    iou = box_ops.iou_matrix(boxes, boxes)
    # The network divides one object's probability among labels such as "hat" and "helmet".
    support = (iou * (iou > DUPLICATE_IOU)) @ scores * (rates / _FULL_SUPPORT_AFFINITY).clip(max=1)
    log_scores = _compute_log(scores)
    terms = [
        _compute_logit(scores),
        _compute_log(np.maximum(support, scores)) - log_scores,
        _compute_log(rates * predictions.ranking_scores[:, None]) - log_scores,
    ]
    size = _compute_log(box_ops.area(boxes))[:, None] + 3  # 0 for 5% of the image
    return create_inputs(terms, [predictions.object_embeddings, _SIZE_SCALE * size])


def build_relation_inputs(
    predictions: ImagePredictions, predicate_matrix: Floats, label_count: int
) -> Inputs:
    """``predictions`` has adapted labels and source predicates, which the matrix sums into P.

    The first three terms are the subject's and the object's logits, and the predicate's log score.
    """
    pairs, scores = predictions.pair_indices, predictions.predicate_scores
    scores = (scores[:, : len(predicate_matrix)] @ predicate_matrix).clip(max=1)
    subjects, objects = predictions.boxes[pairs.T]
    min_areas = box_ops.area(predictions.boxes)[pairs].min(axis=1).clip(min=1e-9)
    overlap = (box_ops.intersection(subjects, objects) / min_areas)[:, None]
    object_scores = predictions.ranking_scores[pairs]
    terms = [*_compute_logit(object_scores).T[..., None], _compute_log(scores)]
    triplet_scores = scores * object_scores.prod(axis=1, keepdims=True)
    for indices in pairs.T:  # the ratio to the best pair with this subject, and with this object
        best_scores = np.zeros((len(predictions.boxes), scores.shape[1]), triplet_scores.dtype)
        np.maximum.at(best_scores, indices, triplet_scores)
        terms.append(triplet_scores / (best_scores[indices] + 1e-12))
    labels = np.equal.outer(predictions.label_indices[pairs.T], np.arange(label_count))
    embeddings = _RELATION_EMBEDDING_SCALE * predictions.relation_embeddings
    return create_inputs(terms, [embeddings, *(_LABEL_SCALE * labels), overlap])


def add_label_logits(relations: Regression, logits: Floats) -> Regression:
    """Add ``logits`` (2, C, P) for the label of the subject and of the object."""
    weights, offsets = relations.weights.copy(), np.vstack(list(logits)) / _LABEL_SCALE
    weights[-2 - len(offsets) : -2] += offsets  # the overlap and the constant follow
    return relations._replace(weights=weights)


def relabel_objects(predictions: ImagePredictions, scores: Floats) -> ImagePredictions:
    """Give each object its best label of ``scores`` (N, C)."""
    best_scores = scores.max(axis=1)
    return predictions._replace(
        label_indices=scores.argmax(axis=1), object_scores=best_scores, ranking_scores=best_scores
    )


def merge_candidates(predictions: ImagePredictions, label_count: int) -> ImagePredictions:
    """Drop negligible objects and merge duplicates, among the first ``label_count`` labels.

    The best duplicate takes the others' pairs, because the network scores only some pairs.
    """
    is_negligible = predictions.object_scores < _MIN_CANDIDATE_SCORE
    is_adapted = predictions.label_indices < label_count
    predictions = select_objects(predictions, ~(is_negligible & is_adapted))
    labels, count = predictions.label_indices, len(predictions.boxes)
    duplicates = box_ops.build_duplicate_matrix(predictions.boxes, labels, DUPLICATE_IOU)
    duplicates &= labels < label_count
    clusters = box_ops.assign_nms_clusters(duplicates, predictions.object_scores)
    pairs = clusters[predictions.pair_indices]
    rows = np.sort(np.unique(pairs @ [count, 1], return_index=True)[1])
    rows = rows[pairs[rows, 0] != pairs[rows, 1]]
    predictions = select_pairs(predictions._replace(pair_indices=pairs), rows)
    return select_objects(predictions, clusters == np.arange(count))
