"""Applies an adapter under one call's names, which may also include names that it lacks.

Those keep the network's own labels and scores. Shapes are as in ``adapter``.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from relscene.checkpoints.metadata import AdapterMetadata
from relscene.inference.adapter import (
    DUPLICATE_IOU,
    Adapter,
    build_object_inputs,
    build_relation_inputs,
    merge_candidates,
    relabel_objects,
)
from relscene.inference.triplets import ImagePredictions, compute_pair_confidences, select_pairs
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.predictions import MIN_PREDICATE_SCORE
from relscene.structures.vocabulary import Vocabulary
from relscene.text.lexicon import match_predicates

# An adapted label replaces another requested one from this probability, or if it is related.
_MIN_REPLACING_SCORE = 0.5
# Relative to an object's score: weaker detections on its box are other things, such as a coat.
_MIN_DUPLICATE_RATIO = 0.3


def find_indices(names: Iterable[str], find_index: Callable[[str], int | None]) -> Ints:
    """Return each name's index, or -1 if ``find_index`` has none."""
    return np.array([-1 if (i := find_index(name)) is None else i for name in names], np.intp)


def list_source_names(metadata: AdapterMetadata, requested: Vocabulary) -> Vocabulary:
    """Return the names for the network: the adapter's source names, then the other requested."""
    adapted = Vocabulary(metadata.objects, metadata.predicates)
    objects = (name for name in requested.objects if adapted.find_object(name) is None)
    predicates = (name for name in requested.predicates if adapted.find_predicate(name) is None)
    return Vocabulary(
        dict.fromkeys([*metadata.source_objects, *objects]),
        dict.fromkeys([*metadata.source_predicates, *predicates]),
    )


def build_predicate_matrix(metadata: AdapterMetadata) -> Floats:
    """Return the matrix (source predicates, P) that sums the scores of each adapted predicate."""
    source = Vocabulary((), metadata.source_predicates)
    matrix = np.zeros((len(source.predicates), len(metadata.predicates)), np.float32)
    for column, name in enumerate(metadata.predicates):
        if metadata.source_predicates != metadata.predicates:
            matrix[list(match_predicates(name, source.predicates)), column] = 1
        if (row := source.find_predicate(name)) is not None:
            matrix[row, column] = 1
    return matrix


class AdapterMapping:
    """Maps predictions in ``source`` names to ``vocabulary``.

    ``score_objects`` returns the starting model's calibrated scores of source predictions.
    Internally, label C + i is the name i of ``vocabulary``, if that is not adapted.
    """

    def __init__(
        self,
        adapter: Adapter,
        source: Vocabulary,
        vocabulary: Vocabulary,
        score_objects: Callable[[Sequence[str], ImagePredictions], Floats],
    ) -> None:
        metadata = adapter.metadata
        self._adapter, self._source, self._score_objects = adapter, source, score_objects
        self._adapted = adapted = Vocabulary(metadata.objects, metadata.predicates)
        self._vocabulary = vocabulary
        extra_count = len(source.objects) - len(adapter.affinities)
        self._affinities = np.pad(adapter.affinities, [(0, extra_count), (0, 0)])
        self._output_labels = np.hstack(
            [find_indices(adapted.objects, vocabulary.find_object), range(len(vocabulary.objects))]
        )
        unadapted = [name for name in vocabulary.objects if adapted.find_object(name) is None]
        indices = {name: len(adapted.objects) + i for i, name in enumerate(vocabulary.objects)}
        self._kept_labels = find_indices(source.objects, {n: indices[n] for n in unadapted}.get)
        self._predicate_matrix = build_predicate_matrix(metadata)
        self._source_columns = find_indices(vocabulary.predicates, source.find_predicate)
        self._adapted_columns = find_indices(vocabulary.predicates, adapted.find_predicate)
        # Between adapted objects, a default predicate may not restate an adapted one.
        replaced_columns = np.flatnonzero(self._predicate_matrix.any(axis=1))
        self._is_replaced = np.isin(self._source_columns, replaced_columns)

    def map_predictions(
        self, predictions: ImagePredictions, *, has_boxes: bool, labels: Sequence[str] | None
    ) -> ImagePredictions:
        """Supplied boxes keep their rows. Supplied ``labels`` keep their scores too."""
        label_count = len(self._adapted.objects)
        if labels is not None:
            indices = find_indices(labels, self._adapted.find_object) % (label_count + 1)
            adapted = self._score_relations(predictions._replace(label_indices=indices))
            return adapted._replace(
                label_indices=find_indices(labels, self._vocabulary.find_object)
            )
        inputs = build_object_inputs(predictions, self._affinities)
        scores = self._adapter.objects.compute_probabilities(inputs)
        adapted = relabel_objects(predictions, scores * (self._output_labels[:label_count] >= 0))
        if (self._kept_labels >= 0).any():
            adapted = self._restore_other_labels(predictions, adapted)
        if not has_boxes:
            adapted = merge_candidates(adapted, label_count)
        adapted = self._score_relations(adapted, raises_object_scores=True)
        return adapted._replace(label_indices=self._output_labels[adapted.label_indices])

    def _restore_other_labels(
        self, source: ImagePredictions, adapted: ImagePredictions
    ) -> ImagePredictions:
        """Restore each requested source label, unless the adapter would display that object."""
        nodes = merge_candidates(adapted, len(self._adapted.objects))
        is_displayed = nodes.object_scores >= _MIN_REPLACING_SCORE
        is_related = self._compute_probabilities(nodes) >= self._adapter.metadata.threshold
        is_displayed[nodes.pair_indices[is_related.any(axis=1)]] = True
        is_duplicate = (
            (box_ops.iou_matrix(adapted.boxes, nodes.boxes) >= DUPLICATE_IOU)
            & np.equal.outer(adapted.label_indices, nodes.label_indices)
            & (adapted.object_scores[:, None] >= _MIN_DUPLICATE_RATIO * nodes.object_scores)
        )
        kept_labels = self._kept_labels[source.label_indices]
        is_restored: Mask = (kept_labels >= 0) & ~(is_duplicate & is_displayed).any(axis=1)
        # A "man" that becomes a "worker" keeps his score, and with it his other relations.
        names = [self._source.objects[index] for index in source.label_indices.tolist()]
        scores = self._score_objects(names, source) * (kept_labels >= 0)
        scores = np.maximum(scores, adapted.object_scores)
        return source._replace(
            label_indices=np.where(is_restored, kept_labels, adapted.label_indices),
            object_scores=np.where(is_restored, source.object_scores, scores),
            ranking_scores=np.where(is_restored, source.ranking_scores, adapted.ranking_scores),
        )

    def _compute_probabilities(self, predictions: ImagePredictions) -> Floats:
        """Return (R, P) for pairs of adapted objects."""
        label_count = len(self._adapted.objects)
        inputs = build_relation_inputs(predictions, self._predicate_matrix, label_count)
        return self._adapter.relations.compute_probabilities(inputs)

    def _score_relations(
        self, predictions: ImagePredictions, *, raises_object_scores: bool = False
    ) -> ImagePredictions:
        """Between adapted objects, an adapted predicate's score becomes the whole triplet's."""
        pairs, columns = predictions.pair_indices, self._adapted_columns
        is_adapted = predictions.label_indices < len(self._adapted.objects)
        rows = np.flatnonzero(is_adapted[pairs].all(axis=1))
        probabilities = self._compute_probabilities(select_pairs(predictions, rows))
        probabilities = probabilities[:, columns] * (columns >= 0)
        scores = predictions.predicate_scores[:, self._source_columns] * (self._source_columns >= 0)
        scores[rows] = np.where(columns >= 0, probabilities, scores[rows] * ~self._is_replaced)
        confidences = compute_pair_confidences(predictions)
        confidences[rows] = 1
        triplet_scores = confidences * scores.max(axis=1, initial=MIN_PREDICATE_SCORE)
        object_scores = predictions.object_scores.copy()
        if raises_object_scores:  # an object is at least as likely as a relation that has it
            np.maximum.at(object_scores, pairs[rows], probabilities.max(axis=1, keepdims=True))
        predictions = predictions._replace(
            object_scores=object_scores, predicate_scores=scores, triplet_scores=triplet_scores
        )
        return select_pairs(predictions, np.argsort(-triplet_scores, kind="stable"))
