"""The default output of a few-shot model, whose adapter has already calibrated its own names."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from relscene.inference.adapter import Adapter
from relscene.inference.adapter_mapping import find_indices
from relscene.inference.calibrated_filter import CalibratedFilter
from relscene.inference.triplets import ImagePredictions
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.vocabulary import Vocabulary

# Its detail threshold is 0.5, from which an adapted object is shown without a relation.
_MAX_OBJECT_THRESHOLD = 0.177


class AdaptedFilter(CalibratedFilter):
    """Extends ``base``, which still handles the names that ``adapter`` lacks.

    A call's threshold is raised to one power for each kind of name, so that ``default_threshold``
    becomes the adapter's calibrated threshold for its names and ``base_threshold`` for the others.
    """

    def __init__(
        self,
        base: CalibratedFilter,
        adapter: Adapter,
        default_threshold: float,
        base_threshold: float,
    ) -> None:
        vars(self).update(vars(base))
        self._names = Vocabulary(adapter.metadata.objects, adapter.metadata.predicates)
        columns = find_indices(self.predicates, self._names.find_predicate)
        self._is_adapted_predicate, self._is_exclusive = columns >= 0, adapter.is_exclusive[columns]
        object_threshold = min(adapter.metadata.threshold, _MAX_OBJECT_THRESHOLD)
        self._exponent, self._object_exponent, self._base_exponent = (
            math.log(min(threshold, 0.999), min(default_threshold, 0.999))
            for threshold in (adapter.metadata.threshold, object_threshold, base_threshold)
        )

    def _mask_objects(self, labels: Sequence[str]) -> Mask:
        return find_indices(labels, self._names.find_object) >= 0

    def _mask_triplets(self, labels: Sequence[str], predictions: ImagePredictions) -> Mask:
        is_adapted = self._mask_objects(labels)[predictions.pair_indices].all(axis=1)
        mask: Mask = np.logical_and.outer(is_adapted, self._is_adapted_predicate)
        return mask

    def get_thresholds(self, labels: Sequence[str], threshold: float) -> Floats:
        exponents = np.where(self._mask_objects(labels), self._object_exponent, self._base_exponent)
        return threshold**exponents

    def score_objects(self, labels: Sequence[str], predictions: ImagePredictions) -> Floats:
        scores = super().score_objects(labels, predictions)
        return np.where(self._mask_objects(labels), predictions.object_scores, scores)

    def score_relations(
        self, labels: Sequence[str], predictions: ImagePredictions, object_scores: Floats
    ) -> Floats:
        mask, scores = self._mask_triplets(labels, predictions), predictions.predicate_scores
        others = predictions._replace(predicate_scores=scores * ~mask)
        return np.where(mask, scores, super().score_relations(labels, others, object_scores))

    def select_triplets(
        self,
        labels: Sequence[str],
        predictions: ImagePredictions,
        scores: Floats,
        threshold: float,
        predicates_per_pair: int,
    ) -> tuple[Ints, Ints]:
        """The adapted triplets lead, best first. Only the training data's limits apply."""
        mask, pairs = self._mask_triplets(labels, predictions), predictions.pair_indices
        candidates = np.argwhere(mask & (scores >= threshold**self._exponent))
        triplets, used_keys = [], set[Hashable]()
        pair_counts = np.zeros(len(pairs), np.intp)
        for row, predicate in candidates[
            np.argsort(-scores[*candidates.T], kind="stable")
        ].tolist():
            sides = np.flatnonzero(self._is_exclusive[predicate]).tolist()
            keys = {(predicate, side, pairs[row, side]) for side in sides}
            if pair_counts[row] < predicates_per_pair and used_keys.isdisjoint(keys):
                triplets.append((row, predicate))
                pair_counts[row] += 1
                used_keys |= keys
        pair_ids = np.sort(pairs, axis=1) @ [len(labels), 1]
        is_free = ~mask & ~np.isin(pair_ids, pair_ids[pair_counts > 0])[:, None]
        others = super().select_triplets(
            labels,
            predictions._replace(predicate_scores=predictions.predicate_scores * is_free),
            *(scores, threshold**self._base_exponent, predicates_per_pair),
        )
        rows, predicates = np.hstack([np.array(triplets, np.int64).reshape(-1, 2).T, others])
        return rows, predicates
