"""Restricts a closed-vocabulary model's predictions to a user's names."""

from collections.abc import Sequence

import numpy as np

from relscene.inference.triplet_filter import TripletFilter
from relscene.inference.triplets import (
    ImagePredictions,
    compute_pair_confidences,
    select_objects,
    select_pairs,
)
from relscene.structures.predictions import MIN_PREDICATE_SCORE
from relscene.structures.vocabulary import Vocabulary
from relscene.text.vocabulary_mapping import VocabularyMapper

# In a filtered graph, a listed predicate needs this fraction of the probability of its pair's best
# unlisted one. Otherwise a person next to a horse would be riding it if only "riding" is listed.
_MIN_PROBABILITY_RATIO = 0.3


class VocabularyRestriction:
    """Raises ``UsageError`` for a name in ``listed`` that ``model`` lacks."""

    def __init__(self, model: Vocabulary, listed: Vocabulary) -> None:
        self._model, self._listed = model, listed
        self._objects = VocabularyMapper(model.objects, predicates=False).map_names(listed.objects)
        mapper = VocabularyMapper(model.predicates, predicates=True)
        self._predicates = mapper.map_names(listed.predicates)

    def create_triplet_filter(self) -> TripletFilter:
        """Return a filter whose rules read the model's names, whatever their listed spellings."""
        labels = [self._model.objects[index] for index in self._objects.model_indices]
        predicates = [self._model.predicates[index] for index in self._predicates.model_indices]
        return TripletFilter(predicates, dict(zip(self._listed.objects, labels, strict=True)))

    def map_query(self, query: Sequence[int]) -> list[int]:
        """Map a triplet of listed indices to the model's. The index past the end is a wildcard."""
        mappings = self._objects, self._predicates, self._objects
        return [
            [*mapping.model_indices, len(mapping.listed_indices)][index]
            for mapping, index in zip(mappings, query, strict=True)
        ]

    def map_objects(self, predictions: ImagePredictions, *, keep_rows: bool) -> ImagePredictions:
        """Drop the unlisted objects. With ``keep_rows`` they get label index -1 and no pairs."""
        labels = self._objects.listed_indices[predictions.label_indices]
        predictions, is_listed = predictions._replace(label_indices=labels), labels >= 0
        if not keep_rows:
            return select_objects(predictions, is_listed)
        predictions = predictions._replace(object_scores=predictions.object_scores * is_listed)
        rows = np.flatnonzero(is_listed[predictions.pair_indices].all(axis=1))
        return select_pairs(predictions, rows)

    def map_predicates(
        self, predictions: ImagePredictions, *, is_filtered: bool
    ) -> ImagePredictions:
        """Give each listed predicate the best score of its model predicates; sort the pairs."""
        indices, model_scores = self._predicates.listed_indices, predictions.predicate_scores
        columns = [model_scores[:, indices == i].max(axis=1) for i in range(indices.max() + 1)]
        scores = np.stack(columns, axis=1)
        if is_filtered:
            unlisted_scores = model_scores[:, indices < 0].max(axis=1, initial=0, keepdims=True)
            scores *= scores >= _MIN_PROBABILITY_RATIO * unlisted_scores
        best_scores = scores.max(axis=1, initial=MIN_PREDICATE_SCORE)
        triplet_scores = compute_pair_confidences(predictions) * best_scores
        predictions = predictions._replace(predicate_scores=scores, triplet_scores=triplet_scores)
        return select_pairs(predictions, np.argsort(-triplet_scores, kind="stable"))
