"""The default output of an open-vocabulary model: calibrated scores, then suppression.

Annotators label few of the facts that hold, so a network's probabilities are those of being
labeled. Logistic regressions turn them into probabilities of being true.

Shapes: N objects, A attributes, R pairs, P predicates.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from relscene.inference.triplets import ImagePredictions
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.vocabulary import normalize_name
from relscene.text.lexicon import get_verb, load_lexicon

MAX_ATTRIBUTES = 3
# Before and after calibration. Colors share one probability, so each of two has under half.
_MIN_RAW_ATTRIBUTE_SCORE, _MIN_RAW_COLOR_SCORE, _MIN_ATTRIBUTE_SCORE = 0.5, 0.3, 0.7
# The regression is fitted on predicates that were shown, and does not hold for far weaker ones.
_MIN_RAW_PREDICATE_SCORE = 0.04
# An object below the threshold is still shown if a relation that reaches the threshold needs it.
_MIN_OBJECT_SCORE = 0.3
# Triplets that differ only in their subject, such as eight people on one street.
_MAX_REPEAT_COUNT = 3


@lru_cache(maxsize=16_384)
def get_category(label: str) -> str:
    """Return the lexicon's category of a label, or "" for a new word."""
    index = load_lexicon().objects
    return next((index.entries[name].category for name in index.find_covered_names(label)), "")


@lru_cache(maxsize=16_384)
def _get_builtin_name(label: str) -> str:
    return load_lexicon().objects.find_name(label) or label


def get_detail_threshold(threshold: float | Floats) -> Floats:
    """Return the minimum score of all but actions, which say less and so must be more certain."""
    thresholds: Floats = np.asarray(threshold) ** 0.4
    return thresholds


def _mask_categories(labels: Sequence[str], *categories: str) -> Mask:
    return np.array([get_category(label) in categories for label in labels], bool)


def _compute_logit(probabilities: Floats) -> Floats:
    clipped = probabilities.clip(1e-4, 0.99)
    logits: Floats = np.log(clipped / (1 - clipped))
    return logits


def _encode_one_hot(prefix: str, names: Sequence[str]) -> dict[str, Mask]:
    """Return a term "prefix:name" for each distinct name: its own reliability."""
    array = np.array(names, str)
    return {f"{prefix}:{name}": array == name for name in dict.fromkeys(names)}


class CalibratedFilter:
    """``coefficients`` weigh the terms that the ``list_*_terms`` methods return.

    ``label_embeddings`` are the text embeddings of the names that ``label_indices`` index.
    """

    def __init__(
        self,
        predicates: Sequence[str],
        attribute_names: Sequence[str],
        coefficients: Mapping[str, float],
        label_embeddings: Floats | None = None,
    ) -> None:
        _, attributes, index = load_lexicon()
        entries = [attributes.entries.get(attributes.find_name(n) or "") for n in attribute_names]
        categories = np.array([entry.category if entry else "" for entry in entries], str)
        self._is_color, self._is_personal = categories == "color", categories == "person"
        self.predicates, self.attribute_names = predicates, attribute_names
        names = [index.find_name(name) or normalize_name(name) for name in predicates]
        self._verbs = [get_verb(name) or name for name in names]
        self._is_action = np.array([get_verb(name) not in ("", "wearing") for name in names], bool)
        self._has_preposition = [" " in name for name in names]
        self.coefficients, self._label_embeddings = coefficients, label_embeddings
        self._attribute_terms = _encode_one_hot("attribute", attribute_names)

    def _apply_regression(self, terms: Mapping[str, Any]) -> Floats:
        weights = self.coefficients
        logits = sum(np.float32(weights[k]) * value for k, value in terms.items() if k in weights)
        probabilities: Floats = 0.5 + 0.5 * np.tanh(logits / 2)
        return probabilities

    def list_object_terms(
        self, labels: Sequence[str], predictions: ImagePredictions
    ) -> dict[str, Any]:
        """Return the inputs (N,) of the objects' regression."""
        cosines: Any = 0
        if self._label_embeddings is not None and predictions.object_embeddings.shape[1]:
            texts = self._label_embeddings[predictions.label_indices]
            cosines = np.vecdot(predictions.object_embeddings, texts)
        return {
            **_encode_one_hot("object", list(map(_get_builtin_name, labels))),
            "object_bias": 1,
            "object_logit": _compute_logit(predictions.object_scores),
            "object_cosine": 5 * cosines,  # scaled to the range of the other terms
            "object_ranking": _compute_logit(predictions.ranking_scores),
            "object_is_person": _mask_categories(labels, "person"),
            "object_is_part": _mask_categories(labels, "body", "clothing"),
            "object_is_background": _mask_categories(labels, "background"),
        }

    def list_attribute_terms(
        self, labels: Sequence[str], predictions: ImagePredictions, object_scores: Floats
    ) -> dict[str, Any]:
        """Return the inputs of the attributes' regression, which broadcast to (N, A)."""
        scores = predictions.attribute_scores[:, : len(self.attribute_names)]
        return {
            **self._attribute_terms,
            "attribute_bias": 1,
            "attribute_logit": _compute_logit(scores),
            "attribute_is_color": self._is_color,
            "attribute_of_clothing": _mask_categories(labels, "clothing")[:, None],
            "attribute_object": np.log(object_scores + 1e-6)[:, None],
            "attribute_ranking": _compute_logit(predictions.ranking_scores)[:, None],
            "attribute_color_logit": self._is_color * _compute_logit(scores),
        }

    def list_relation_terms(
        self,
        labels: Sequence[str],
        predictions: ImagePredictions,
        object_scores: Floats,
        columns: Ints | None = None,
    ) -> dict[str, Any]:
        """Return the inputs of the relations' regression, which broadcast to (R, P).

        ``columns`` selects predicates, and P is then their count.
        """
        columns = np.arange(len(self.predicates)) if columns is None else columns
        pairs, boxes = predictions.pair_indices, predictions.boxes
        subjects, objects = boxes[pairs[:, 0]], boxes[pairs[:, 1]]
        min_area = np.minimum(box_ops.area(subjects), box_ops.area(objects)).clip(min=1e-9)
        overlap = (box_ops.intersection(subjects, objects) / min_area)[:, None]
        is_part = _mask_categories(labels, "body", "clothing")[pairs].any(axis=1, keepdims=True)
        is_background = _mask_categories(labels, "background")[pairs[:, 1:]]
        all_scores, ends = predictions.predicate_scores, np.array(labels, str)[pairs]
        scores, is_action = all_scores[:, columns], self._is_action[columns]
        logits = _compute_logit(scores)
        subject_scores, target_scores = np.hsplit(predictions.object_scores[pairs], 2)
        # Of several subjects with one predicate and object, the strongest is the likeliest.
        claims = scores * subject_scores
        best_claims = np.zeros((len(labels), claims.shape[1]), claims.dtype)
        np.maximum.at(best_claims, pairs[:, 1], claims)
        best_actions = (all_scores * self._is_action).max(axis=1, keepdims=True, initial=0)
        main_action = (best_actions * subject_scores * target_scores).max(initial=1e-9)
        return {
            **_encode_one_hot("relation", [self._verbs[index] for index in columns.tolist()]),
            "relation_bias": 1,
            "relation_is_main_action": claims * target_scores * is_action >= main_action,
            "relation_logit": logits,
            "relation_action_logit": is_action * logits,
            "relation_share": scores / (all_scores.sum(axis=1, keepdims=True) + 1e-9),
            "relation_has_equal_labels": ends[:, :1] == ends[:, 1:],
            "relation_claim_ratio": claims / (best_claims[pairs[:, 1]] + 1e-9),
            "relation_to_background": is_background,
            "relation_is_action": is_action,
            "relation_has_part": is_part,
            "relation_part_overlap": is_part * overlap,
            "relation_action_is_apart": is_action * (overlap == 0),
            "relation_objects": np.log(object_scores[pairs].prod(axis=1, keepdims=True) + 1e-6),
        }

    def get_thresholds(self, labels: Sequence[str], threshold: float) -> Floats:
        """Return what a call's ``threshold`` means (N,) for objects of these labels."""
        return np.full(len(labels), threshold)

    def score_objects(self, labels: Sequence[str], predictions: ImagePredictions) -> Floats:
        """Return the probability (N,) that each box holds an object of its label."""
        return self._apply_regression(self.list_object_terms(labels, predictions))

    def score_relations(
        self, labels: Sequence[str], predictions: ImagePredictions, object_scores: Floats
    ) -> Floats:
        """Return the probability (R, P) that each triplet is true, its objects included."""
        is_candidate = predictions.predicate_scores > _MIN_RAW_PREDICATE_SCORE
        columns = np.flatnonzero(is_candidate.any(axis=0))
        terms = self.list_relation_terms(labels, predictions, object_scores, columns)
        candidate_scores = self._apply_regression(terms) * is_candidate[:, columns]
        scores = np.zeros(is_candidate.shape, candidate_scores.dtype)
        scores[:, columns] = candidate_scores
        return scores

    def select_attributes(
        self, labels: Sequence[str], predictions: ImagePredictions
    ) -> list[list[str]]:
        """Return each object's likely attributes, best first."""
        if not labels:
            return []
        names = self.attribute_names
        raw_scores = predictions.attribute_scores[:, : len(names)]
        scores = self._apply_regression(
            self.list_attribute_terms(labels, predictions, self.score_objects(labels, predictions))
        )
        is_selected = (scores >= _MIN_ATTRIBUTE_SCORE) & (
            raw_scores >= np.where(self._is_color, _MIN_RAW_COLOR_SCORE, _MIN_RAW_ATTRIBUTE_SCORE)
        )
        # The network may have taken a supplied "man" for his jacket.
        is_selected &= self._is_personal | ~_mask_categories(labels, "person")[:, None]
        attributes: list[list[str]] = [[] for _ in labels]
        for row in np.flatnonzero(is_selected.any(axis=1)).tolist():
            (indices,), label = is_selected[row].nonzero(), labels[row]
            order = indices[(-raw_scores[row, indices]).argsort()].tolist()
            # No "grassy grass".
            selected = [
                names[i] for i in order if label not in (names[i], names[i].removesuffix("y"))
            ]
            attributes[row] = selected[:MAX_ATTRIBUTES]
        return attributes

    def select_objects(
        self, labels: Sequence[str], predictions: ImagePredictions, scores: Floats, threshold: float
    ) -> Ints:
        """Return one detection of each real object, the most salient first."""
        rows = np.flatnonzero(
            scores >= self.get_thresholds(labels, threshold).clip(max=_MIN_OBJECT_SCORE)
        )
        names, boxes = [labels[row] for row in rows.tolist()], predictions.boxes[rows]
        iou = box_ops.iou_matrix(boxes, boxes)
        containment = box_ops.containment_matrix(boxes, boxes)
        containment = np.maximum(containment, containment.T)
        is_nested, raw_scores = containment > 0.8, predictions.object_scores[rows]
        # A loose box around an object has a far lower score than the tight one, unlike a neighbor.
        is_weaker = raw_scores[:, None] < 0.6 * raw_scores
        is_person, is_part, is_background = (
            _mask_categories(names, *categories)
            for categories in (["person"], ["body", "clothing"], ["background"])
        )
        is_same_kind = np.equal.outer(names, names) | (is_person[:, None] & is_person)
        # A carried child lies inside another person's box, and a coat may fill its wearer's.
        is_repeat = (
            (iou > 0.5)
            | ((containment > 0.5) & (is_weaker | is_weaker.T))
            | is_background
            | (is_nested & (is_part | (iou > np.where(is_person, 0.4, 0.15))))
        )
        is_other_role = (is_part[:, None] != is_part) | (is_person[:, None] != is_person)
        duplicates = (is_same_kind & is_repeat) | (iou > np.where(is_other_role, 0.9, 0.7))
        priorities = scores[rows] * np.sqrt(predictions.ranking_scores[rows])
        keep_indices: Ints = rows[box_ops.select_nms_indices(duplicates, priorities)]
        return keep_indices

    def select_triplets(
        self,
        labels: Sequence[str],
        predictions: ImagePredictions,
        scores: Floats,
        threshold: float,
        predicates_per_pair: int,
    ) -> tuple[Ints, Ints]:
        """Return the pair rows and predicates that reach ``threshold``, in reading order.

        Actions lead, then other relations among things, then clothes, body parts and scenery.
        """
        pairs = predictions.pair_indices
        is_part = _mask_categories(labels, "body", "clothing")
        is_background = _mask_categories(labels, "background")
        # An action says more than the preposition that it implies.
        is_shown = scores >= np.where(self._is_action, threshold, get_detail_threshold(threshold))
        rows = np.flatnonzero(is_shown.any(axis=1))
        preferences = (
            predictions.predicate_scores[rows] * (1 + 2 * self._is_action) * is_shown[rows]
        )
        has_preference = preferences.any(axis=1)
        rows, preferences = rows[has_preference], preferences[has_preference]
        choices = np.argsort(-preferences, axis=1, kind="stable")[:, :predicates_per_pair]
        best, ends = choices[:, 0], pairs[rows]
        strength = preferences.max(axis=1, initial=0) * scores[rows, best]
        counts: Counter[Hashable] = Counter()
        accepted = []
        for index in np.argsort(-strength * predictions.object_scores[ends].prod(axis=1)).tolist():
            (subject, target), verb = ends[index].tolist(), self._verbs[best[index]]
            limits: dict[Hashable, int] = {
                frozenset((subject, target)): 1,
                (labels[subject], verb, target): _MAX_REPEAT_COUNT,
            }
            if self._is_action[best[index]]:  # one may hold two things, but sits on only one
                limits[subject, verb] = 1 if self._has_preposition[best[index]] else 2
            # A part has one owner, but a hand may also hold something.
            owned = [target] if self._is_action[best[index]] else [subject, target]
            limits |= {("owner", end): 1 for end in owned if is_part[end]}
            is_part_only = is_part[subject] and (is_part[target] or is_background[target])
            if not is_part_only and all(counts[key] < limit for key, limit in limits.items()):
                counts.update(limits.keys())
                accepted.append(index)
        is_sky = np.array([label == "sky" for label in labels], bool)
        is_minor = (is_part | is_sky)[ends].any(axis=1) | is_background[ends[:, 0]]
        tiers = np.where(is_minor, 2, ~self._is_action[best])
        salience = strength * predictions.ranking_scores[ends].prod(axis=1)
        accepted.sort(key=lambda index: (tiers[index], -salience[index]))
        triplets = [
            (rows[index], predicate)
            for index in accepted
            for predicate in choices[index]
            if preferences[index, predicate] > 0
        ]
        pair_rows, predicates = np.array(triplets, np.int64).reshape(-1, 2).T
        return pair_rows, predicates
