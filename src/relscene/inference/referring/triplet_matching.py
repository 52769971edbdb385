"""Matches a noun or a triplet against the predictions of a model with a fixed vocabulary."""

import numpy as np

from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.referring.triplet_query import TripletQuery
from relscene.inference.triplets import ImagePredictions, compute_pair_confidences
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.matches import Match, scale_box
from relscene.structures.vocabulary import Vocabulary

_DUPLICATE_IOU, _MIN_OBJECT_SCORE, _MIN_RELATIVE_SCORE = 0.5, 0.25, 0.5
_SYNONYM_EXPONENT, _FALLBACK_WEIGHT, _MIN_PROBABILITY = 6, 3e-4, 1e-7


def match_predictions(
    empty_graph: SceneGraph,
    predictions: ImagePredictions,
    vocabulary: Vocabulary,
    query: TripletQuery,
    config: PostProcessConfig,
) -> list[Match]:
    """Return the predicted objects, or pairs of objects, that match ``query`` best."""
    if query.has_relation:
        return _match_pairs(empty_graph, predictions, vocabulary, query, config)
    boxes, labels = predictions.boxes, predictions.label_indices
    scores = predictions.object_scores * _weigh_objects(predictions, query.subject, config)
    scores *= scores >= config.threshold
    return [
        Match(
            vocabulary.objects[labels[row]],
            *(None, None, scale_box(boxes[row], empty_graph), None),
            round(float(scores[row]), 5),
        )
        for row in _suppress_duplicates(boxes, np.arange(len(boxes))[:, None], scores, config.top)
    ]


def _match_pairs(
    empty_graph: SceneGraph,
    predictions: ImagePredictions,
    vocabulary: Vocabulary,
    query: TripletQuery,
    config: PostProcessConfig,
) -> list[Match]:
    """Return the predicted pairs that match ``query`` best.

    With a threshold, both objects must be probable and the pair must score near the best one.
    Without, any object may substitute for an undetected class, so the other is still located.
    """
    labels, pairs = predictions.label_indices, predictions.pair_indices
    confidences = compute_pair_confidences(predictions)
    for name_weights, indices in zip((query.subject, query.object), pairs.T, strict=True):
        confidences = confidences * _weigh_objects(predictions, name_weights, config)[indices]
    predicate_weights = 1 if query.predicate is None else query.predicate
    probabilities = predictions.predicate_scores * predicate_weights
    best_probabilities = probabilities.max(axis=1)
    # The query asserts the relation, so its probability counts less than the objects'.
    scores = np.cbrt(confidences * np.sqrt(best_probabilities + _MIN_PROBABILITY))
    if config.threshold:
        scores *= np.cbrt(confidences * best_probabilities) >= config.threshold
        scores *= scores >= _MIN_RELATIVE_SCORE * scores.max(initial=0)
    return [
        Match(
            vocabulary.objects[labels[subject_index]],
            vocabulary.predicates[probabilities[row].argmax()],
            vocabulary.objects[labels[object_index]],
            scale_box(predictions.boxes[subject_index], empty_graph),
            scale_box(predictions.boxes[object_index], empty_graph),
            round(float(scores[row]), 5),
        )
        for row in _suppress_duplicates(predictions.boxes, pairs, scores, config.top)
        for subject_index, object_index in [pairs[row]]
    ]


def _weigh_objects(
    predictions: ImagePredictions, name_weights: Floats | None, config: PostProcessConfig
) -> Floats:
    """Return how well each object's label matches a term."""
    weights: Floats = np.ones(len(predictions.boxes))
    if name_weights is not None:  # a near synonym counts far less than the name itself
        weights = name_weights[predictions.label_indices]
        weights = weights * (weights / name_weights.max()) ** _SYNONYM_EXPONENT
    if config.threshold:
        return weights * (predictions.object_scores >= _MIN_OBJECT_SCORE)
    return weights + _FALLBACK_WEIGHT


def _suppress_duplicates(boxes: Floats, indices: Ints, scores: Floats, top: int) -> list[int]:
    """Return the best rows, without those whose boxes all overlap a better row's."""
    duplicates, scores = box_ops.iou_matrix(boxes, boxes) > _DUPLICATE_IOU, scores.copy()
    rows: list[int] = []
    while len(rows) < top and scores.max(initial=0) > 0:
        rows.append(row := int(scores.argmax()))
        scores[duplicates[indices, indices[row]].all(axis=1)] = scores[row] = 0
    return rows
