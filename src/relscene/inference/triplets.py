"""Scoring and ranking the triplets of one image's predictions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relscene.structures.boxes import Floats, Ints, Mask, containment_matrix, giou_matrix
from relscene.structures.predictions import MIN_PREDICATE_SCORE, Predictions

# One image's predictions, without the batch axis or padding. Pairs are sorted best first.
type ImagePredictions = Predictions[NDArray[Any]]

PAIR_FIELDS = ("pair_indices", "predicate_scores", "triplet_scores", "relation_embeddings")
# The fields with one row per object or per pair.
ROW_FIELDS = tuple(name for name in Predictions._fields if name != "image_embeddings")


def create_empty_predictions(predicate_count: int, widths: tuple[int, int]) -> ImagePredictions:
    """Return predictions without objects, with embeddings of ``widths``."""
    shapes = (4,), (), (), (), (0,), (2,), (predicate_count,), (), widths[:1], widths[1:]
    fields = {
        name: np.zeros((0, *shape), np.int64 if name.endswith("indices") else np.float32)
        for name, shape in zip(ROW_FIELDS, shapes, strict=True)
    }
    return Predictions(**fields)


def list_all_pairs(object_count: int) -> Ints:
    """Return every ordered pair of two different objects."""
    return np.argwhere(~np.eye(object_count, dtype=bool))


def select_plausible_pairs(pairs: Ints, boxes: Floats, scores: Floats, count: int) -> Ints:
    """Return, in order, the ``count`` pairs with the highest product of scores and proximity.

    GIoU favors adjacent boxes of similar size, and containment a small box inside a large one.
    """
    containment = containment_matrix(boxes, boxes)
    proximity = 1 + giou_matrix(boxes, boxes) + np.maximum(containment, containment.T)
    priorities = (proximity * np.outer(scores, scores))[pairs[:, 0], pairs[:, 1]]
    return pairs[np.sort(np.argsort(-priorities, kind="stable")[:count])]


def select_pairs(predictions: ImagePredictions, rows: Ints) -> ImagePredictions:
    """Return ``predictions`` with only these rows of pairs."""
    return predictions._replace(**{name: getattr(predictions, name)[rows] for name in PAIR_FIELDS})


def select_objects(predictions: ImagePredictions, mask: Mask) -> ImagePredictions:
    """Return ``predictions`` with only these objects, and the pairs among them."""
    rows = np.flatnonzero(mask[predictions.pair_indices].all(axis=1))
    predictions = select_pairs(predictions, rows)
    fields = {k: getattr(predictions, k)[mask] for k in ROW_FIELDS if k not in PAIR_FIELDS}
    pair_indices = (mask.cumsum() - 1)[predictions.pair_indices]
    return predictions._replace(**fields, pair_indices=pair_indices)


def compute_pair_confidences(predictions: ImagePredictions) -> Floats:
    """Return the probability (R,) of both objects of each pair."""
    best_scores = predictions.predicate_scores.max(axis=1, initial=MIN_PREDICATE_SCORE)
    confidences: Floats = predictions.triplet_scores / best_scores
    return confidences


def compute_relation_scores(predictions: ImagePredictions) -> Floats:
    """Return the geometric means (R, P) over subject, predicate and object that users see."""
    confidences = compute_pair_confidences(predictions)
    scores: Floats = np.cbrt(confidences[:, None] * predictions.predicate_scores)
    return scores


def rank_triplets(
    predictions: ImagePredictions, top: int, predicates_per_pair: int
) -> tuple[Ints, Ints]:
    """Return the pair rows and predicate indices of the ``top`` triplets."""
    predictions = select_pairs(predictions, np.arange(min(top, len(predictions.pair_indices))))
    choices = np.argsort(-predictions.predicate_scores, axis=1, kind="stable")
    choices = choices[:, :predicates_per_pair]
    rows, predicates = np.repeat(np.arange(len(choices)), choices.shape[1]), choices.ravel()
    scores = compute_relation_scores(predictions)[rows, predicates]
    best = np.argsort(-scores, kind="stable")[:top]
    best = best[scores[best] > 0]
    return rows[best], predicates[best]
