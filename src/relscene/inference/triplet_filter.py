"""Selecting the few triplets that a person would use to describe an image.

A benchmark rewards every phrasing of one fact; a reader expects its most specific form, once.
Names that are not in these tables are left as the model predicts them.
"""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence

import numpy as np

from relscene.inference.triplets import ImagePredictions, compute_relation_scores
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import (
    build_synonym_matrix,
    canonicalize_object,
    canonicalize_predicate,
)

DEFAULT_TOP = 15
DEFAULT_THRESHOLD = 0.2

# Annotators seldom label small objects, so true actions on them score low. A threshold applies as
# given to an action between two confident objects, and is otherwise raised by half, up to this.
_MAX_RAISED_THRESHOLD, _CONFIDENT_SCORE = 0.3, 0.75
_MIN_OBJECT_SCORE, _MIN_ISOLATED_SCORE, _MAX_ISOLATED_COUNT = 0.5, 0.9, 5
_MAX_SPATIAL_COUNT, _MAX_SPATIAL_PER_OBJECT, _MAX_REPEAT_COUNT = 4, 2, 3


def _parse_names(text: str) -> frozenset[str]:
    return frozenset(name.strip() for name in text.split(","))


# An image has one instance of each, however many boxes cover it.
_STUFF = _parse_names("sky, street, road, grass, sand")
# The vocabulary lacks "court" and "field", so the model gives any ground these names.
_GROUND = _parse_names("street, road")
# Frequent false positives: hair is detected as a hat or glasses, and any top as a shirt.
_FALSE_POSITIVE_PRONE = _parse_names("hat, glasses, shirt")
_RIDEABLE = _parse_names("horse, elephant, bike, motorcycle, skateboard, surfboard")
_TRAFFIC = _parse_names(
    "car, bus, truck, van, motorcycle, bike, traffic light, parking meter, hydrant"
)
# Clothing and parts, whose only informative relation is to their owner.
_PARTS = _parse_names(
    "shirt, jacket, coat, pants, jeans, shorts, hat, helmet, glasses, sunglasses, shoe, shoes, "
    "tie, watch, hand, face, wheel, engine, roof"
)
# Except for these, a person has one object per class or per body part.
_REPEATABLE = _parse_names("shoe, hand, bag, suitcase, skis")
_BODY_PARTS = {
    **dict.fromkeys(("pants", "jeans", "shorts"), "legs"),
    **dict.fromkeys(("hat", "helmet"), "head"),
    **dict.fromkeys(("glasses", "sunglasses"), "eyes"),
}

# Generic predicates, more specific ones, and the probability ratio at which the latter win.
_SPECIALIZATIONS = (
    ("on, above, over, on the top of, in, has", "ride, sit on, lying on, stand on, sleep on", 0.3),
    ("has, with, in, on", "wear", 0.3),
    ("has, with, next to, near, look, touch, under", "hold, carry, use, talk, eat, fly", 0.3),
    ("has, with, next to, near, look", "kick, hit, play with, pull, feed", 0.4),
    ("next to, near, by, beside, behind", "at", 0.4),
    ("sit on", "ride", 0.7),
)
_SPATIAL = _parse_names(
    "next to, near, by, beside, adjacent to, above, over, under, below, beneath, behind, across, "
    "in the front of, on the left of, on the right of, taller than, outside of"
)
# The inverses of "on", "wear" and "hold".
_INVERSE = _parse_names("under, below, beneath, with")
# With the first the object has one subject; with the second the subject has one object.
_POSSESSIVE = _parse_names("wear, has, hold, carry, talk, fly")
_SUPPORT = _parse_names(
    "on, on the top of, ride, sit on, stand on, lying on, sleep on, park on, drive on, rest on, "
    "in, inside, with"
)
# The object serves one subject at a time, unless it is in _MULTI_SEAT.
_EXCLUSIVE_USE = _parse_names("use, ride, eat, kick, hit, hold, carry, talk")
_MULTI_SEAT = _parse_names("boat, bus, train, car, truck, airplane, elephant, horse, motorcycle")
_CONTACT = (_SUPPORT | _POSSESSIVE) - {"fly", "with"} | _parse_names(
    "use, eat, touch, attach to, at"
)


class TripletFilter:
    """Selects objects and triplets for a model with these predicates.

    ``model_labels`` gives the model's name for each label that a user has respelled.
    """

    def __init__(
        self, predicates: Sequence[str], model_labels: Mapping[str, str] | None = None
    ) -> None:
        self._model_labels = model_labels or {}
        self._predicates = names = [canonicalize_predicate(name) for name in predicates]
        self._min_ratios = np.full((len(names), len(names)), np.inf)  # [generic, specific]
        for generic, specific, ratio in _SPECIALIZATIONS:
            masks = (_mask_names(names, _parse_names(text)) for text in (generic, specific))
            self._min_ratios[np.ix_(*masks)] = ratio
        self._is_contact, self._is_wear, self._is_support, self._is_possessive = (
            _mask_names(names, group) for group in (_CONTACT, {"wear"}, _SUPPORT, _POSSESSIVE)
        )
        is_specific = np.isfinite(self._min_ratios).any(axis=0)
        self._is_action = is_specific & ~self._is_wear
        self._weights = 1 + 0.4 * is_specific - 0.2 * _mask_names(names, _SPATIAL)
        self._weights -= 0.2 * _mask_names(names, _INVERSE)

    def select_objects(self, labels: Sequence[str], predictions: ImagePredictions) -> Ints:
        """Return one detection for each object that is probably present."""
        names, scores = self._canonicalize_labels(labels), predictions.object_scores
        has_traffic = (_mask_names(names, _TRAFFIC) & (scores >= _MIN_OBJECT_SCORE)).any()
        margins = _mask_names(names, _GROUND) * (0.1 if has_traffic else 0.3)
        margins += 0.07 * _mask_names(names, _FALSE_POSITIVE_PRONE)
        rows = np.flatnonzero(scores >= _MIN_OBJECT_SCORE + margins)
        names, boxes = [names[row] for row in rows.tolist()], predictions.boxes[rows]
        iou = box_ops.iou_matrix(boxes, boxes)
        containment = box_ops.containment_matrix(boxes, boxes)
        is_part, is_person = _mask_names(names, _PARTS), _mask_names(names, {"person"})
        is_nested = np.maximum(containment, containment.T) > 0.7
        is_nested &= is_part | ((iou > 0.3) & ~is_person)  # a carried child is a second person
        duplicates = (iou > 0.5) | _mask_names(names, _STUFF) | is_nested
        duplicates &= build_synonym_matrix(names)
        has_person = is_person[:, None] | is_person  # a shirt may fill its wearer's box
        duplicates |= np.where(is_part[:, None] != is_part, (iou > 0.7) & ~has_person, iou > 0.8)
        priorities = scores[rows] * np.sqrt(predictions.ranking_scores[rows])
        keep_indices: Ints = rows[box_ops.select_nms_indices(duplicates, priorities)]
        return keep_indices

    def select_triplets(
        self,
        labels: Sequence[str],
        predictions: ImagePredictions,
        top: int,
        threshold: float,
        predicates_per_pair: int,
    ) -> tuple[Ints, Ints]:
        """Return the pair rows and predicate indices of the triplets to show."""
        pairs, scores = predictions.pair_indices, compute_relation_scores(predictions)
        names, rows = self._canonicalize_labels(labels), np.arange(len(pairs))
        is_confident = predictions.object_scores[pairs].min(axis=1) >= _CONFIDENT_SCORE
        raised_threshold = max(threshold, min(1.5 * threshold, _MAX_RAISED_THRESHOLD))
        thresholds = np.where(is_confident[:, None] & self._is_action, threshold, raised_threshold)
        is_allowed = (scores >= thresholds) & self._mask_feasible(names, predictions.boxes, pairs)
        probabilities = predictions.predicate_scores * is_allowed
        best = self._select_specific_predicates(probabilities)
        priorities = scores[rows, best] * self._weights[best] * (probabilities[rows, best] > 0)
        constraints, selected = _RedundancyConstraints(names), []
        for row in np.argsort(-priorities, kind="stable")[: np.count_nonzero(priorities)].tolist():
            subject_index, object_index = pairs[row].tolist()
            if constraints.try_add(subject_index, self._predicates[best[row]], object_index):
                order = np.argsort(-probabilities[row])
                others = [i for i in order if i != best[row] and probabilities[row, i]]
                selected += [(row, i) for i in [best[row], *others][:predicates_per_pair]]
                if len(selected) >= top:
                    break
        triplets = np.array(selected[:top], dtype=np.int64).reshape(-1, 2)
        return triplets[:, 0], triplets[:, 1]

    def select_visible_objects(self, graph: SceneGraph, rows: Ints) -> Ints:
        """Return the rows that are in a relation, and a few confident ones of other classes."""
        is_related = np.isin(rows, graph.pairs)
        names = self._canonicalize_labels(graph.labels[row] for row in rows.tolist())
        related_names = {name for name, used in zip(names, is_related, strict=True) if used}
        is_isolated = np.asarray(graph.object_scores)[rows] >= _MIN_ISOLATED_SCORE
        is_isolated &= ~_mask_names(names, _PARTS | _STUFF | related_names)
        is_isolated &= is_isolated.cumsum() <= _MAX_ISOLATED_COUNT
        keep_indices: Ints = rows[is_related | is_isolated]
        return keep_indices

    def _canonicalize_labels(self, labels: Iterable[str]) -> list[str]:
        return [canonicalize_object(self._model_labels.get(label, label)) for label in labels]

    def _mask_feasible(self, names: list[str], boxes: Floats, pairs: Ints) -> Mask:
        """Return which predicates (R, P) the geometry of each pair allows."""
        subjects, objects = boxes[pairs[:, 0]], boxes[pairs[:, 1]]
        is_rideable, is_person, is_ball = (
            _mask_names(names, group)[pairs] for group in (_RIDEABLE, {"person"}, {"ball"})
        )
        margin = np.array([-0.01, -0.01, 0.01, 0.01])
        is_disjoint = box_ops.intersection(subjects + margin, objects) == 0
        is_mostly_outside = box_ops.intersection(subjects, objects) < 0.5 * box_ops.area(objects)
        is_dismounted = is_rideable[:, 1] & (subjects[:, 1] > objects[:, 1])
        is_at_feet = objects[:, 1] > 0.25 * subjects[:, 1] + 0.75 * subjects[:, 3]
        # "horse carrying person" is expressed as "person riding horse".
        is_unowned = is_at_feet & is_ball[:, 1] | is_rideable[:, 0] & is_person[:, 1]
        infeasible: Mask = is_disjoint[:, None] & self._is_contact
        infeasible |= is_mostly_outside[:, None] & self._is_wear
        infeasible |= is_dismounted[:, None] & self._is_support
        infeasible |= is_unowned[:, None] & self._is_possessive
        return ~infeasible

    def _select_specific_predicates(self, probabilities: Floats) -> Ints:
        """Return each pair's most probable predicate (R,), or a specialization of it."""
        rows = np.arange(len(probabilities))
        best: Ints = probabilities.argmax(axis=1)
        for _ in range(2):
            best_probabilities = np.maximum(probabilities[rows, best, None], 1e-9)
            is_preferred = probabilities > self._min_ratios[best] * best_probabilities
            candidates = probabilities * is_preferred
            best = np.where(candidates.any(axis=1), candidates.argmax(axis=1), best)
        return best


class _RedundancyConstraints:
    """Rejects triplets that repeat or contradict the accepted ones."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._owned_indices: set[int] = set()
        self._counts: Counter[Hashable] = Counter()

    def try_add(self, subject_index: int, predicate: str, object_index: int) -> bool:
        """Accept the triplet and return True, unless it exceeds a limit."""
        limits = self._get_limits(subject_index, predicate, object_index)
        if any(self._counts[key] >= limit for key, limit in limits.items()):
            return False
        self._counts.update(limits.keys())
        if predicate in _POSSESSIVE:
            self._owned_indices.add(object_index)
        return True

    def _get_limits(
        self, subject_index: int, predicate: str, object_index: int
    ) -> dict[Hashable, int]:
        """Return the counters that the triplet increments, each with its maximum."""
        subject_name, object_name = self._names[subject_index], self._names[object_index]
        limits: dict[Hashable, int] = {
            frozenset((subject_index, object_index)): 1,
            (subject_name, predicate, object_index): _MAX_REPEAT_COUNT,
        }
        if subject_name in _PARTS:
            limits["parent", subject_index] = (
                object_name not in _PARTS and predicate not in _SPATIAL
            )
        elif predicate in _SPATIAL:
            limits["spatial"] = _MAX_SPATIAL_COUNT * (object_name not in _PARTS)
            for index in (subject_index, object_index):
                limit = 1 if self._names[index] in _STUFF else _MAX_SPATIAL_PER_OBJECT
                limits["spatial", index] = 0 if index in self._owned_indices else limit
            if subject_name in _STUFF and predicate in _INVERSE:
                limits["parent", object_index] = 1
        elif object_name in _PARTS or predicate in _POSSESSIVE:
            limits["parent", object_index] = subject_name != object_name
            if subject_name == "person" and object_name not in _REPEATABLE:
                limits["slot", subject_index, _BODY_PARTS.get(object_name, object_name)] = 1
        elif predicate in _SUPPORT:
            limits["parent", subject_index] = subject_name not in _STUFF
        is_use = predicate in _EXCLUSIVE_USE or (predicate in _SUPPORT and object_name in _RIDEABLE)
        if is_use and object_name not in _MULTI_SEAT:
            limits["user", object_index] = 1
        return limits


def _mask_names(names: Iterable[str], group: Container[str]) -> Mask:
    return np.array([name in group for name in names], dtype=bool)
