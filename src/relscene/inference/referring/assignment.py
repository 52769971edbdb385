"""Assigns objects to the entities of a description, and scores each assignment as a whole.

The probability of a description is the product of its terms' conditional probabilities. It is pure
arithmetic over those terms; ``description_referrer`` obtains them from a network.

Shapes: N candidates of an entity; S and O those of a subject and an object; M assignments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relscene.inference.referring.geometry import score_modifier
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.description import Description

_BEAM_WIDTH = 2000
# Two entities are one object above this IoU. A coat may fill most of its wearer's box.
_SAME_KIND_IOU, _OTHER_KIND_IOU = 0.5, 0.9
_UNCOUNTED_FACTOR = 0.01  # keeps a best guess when there are too few objects


class Evidence(NamedTuple):
    """The probability of a term per candidate or pair, and where the image's graph states it."""

    probabilities: Floats
    is_stated: Mask

    def negate(self) -> Evidence:
        """Return the evidence that the term does not hold. A stated term certainly holds."""
        return Evidence((1 - self.probabilities) * ~self.is_stated, np.zeros_like(self.is_stated))

    def conjoin(self, other: Evidence) -> Evidence:
        """Return the evidence that two independent terms both hold."""
        return Evidence(self.probabilities * other.probabilities, self.is_stated & other.is_stated)

    def marginalize(self, axis: int | None) -> Evidence:
        """Return the evidence that the term holds for some candidate along ``axis``."""
        return Evidence(
            *(np.max(array, axis=axis, keepdims=True, initial=0) for array in self)  # type: ignore[arg-type]
        )


@dataclass(frozen=True)
class EntityEvidence:
    """The candidates of one entity."""

    boxes: Floats  # (N, 4)
    kinds: Sequence[str]  # overlapping objects of one kind are one object
    noun: Evidence  # (N,)
    modifiers: Evidence  # (N,): its attributes and its actions without an object, given the noun


class Assignments(NamedTuple):
    """Candidate indices per entity. An entity that need not exist has index 0."""

    indices: Ints  # (M, entities)
    scores: Floats  # (M,)

    def select(self, rows: Ints) -> Assignments:
        """Return those rows."""
        return Assignments(self.indices[rows], self.scores[rows])


def list_required_entities(description: Description) -> list[int]:
    """Return the entities that must exist: all but the negated ones and "a hat" in "no hat"."""
    constraints = description.constraints
    optional = {c.object for c in constraints if c.is_negated} - {0}
    optional -= {c.subject for c in constraints} | {
        c.object for c in constraints if not c.is_negated
    }
    return [i for i, x in enumerate(description.entities) if not x.is_negated and i not in optional]


def assign_entities(
    description: Description,
    entities: Sequence[EntityEvidence],
    relations: Sequence[Evidence],
    min_stated_score: float,
) -> Assignments:
    """Return the assignments of the required entities, best first.

    ``relations`` has an (S, O) entry for each constraint with an object: the joint probability of
    both nouns and the predicate. A description that the graph states gets ``min_stated_score``.
    """
    required = list_required_entities(description)
    factors = _list_factors(description, entities, relations, required)
    indices = np.zeros((1, len(entities)), np.intp)
    total = Evidence(np.ones(1), np.ones(1, bool))
    for step in range(len(required) + 1):  # a beam search, from the factors without an entity
        if step:
            count = len(entities[required[step - 1]].boxes)
            rows = np.argsort(-total.probabilities - total.is_stated, kind="stable")[:_BEAM_WIDTH]
            indices = indices[rows := np.repeat(rows, count)]
            indices[:, required[step - 1]] = np.arange(len(rows)) % count
            total = Evidence(total.probabilities[rows], total.is_stated[rows])
        for scope, factor in factors:
            if max((required.index(i) + 1 for i in scope), default=0) == step:
                cells = tuple(indices[:, i] for i in scope)
                total = total.conjoin(
                    Evidence(factor.probabilities[cells], factor.is_stated[cells])
                )
    # The small addend keeps the order of the stated assignments.
    floors = total.is_stated * (min_stated_score + 0.05 * total.probabilities)
    scores = np.maximum(total.probabilities, floors).clip(max=1)
    for index in reversed(required):
        entity, boxes = description.entities[index], entities[index].boxes
        for modifier in filter(None, (entity.position, entity.size)):
            marginals = _compute_marginals(indices[:, index], scores, len(boxes))
            scores = (
                scores
                * score_modifier(modifier, boxes, marginals, entity.min_count)[indices[:, index]]
            )
        if entity.min_count > 1:
            # "A man holding two cups" counts per man, and "two men holding two cups" in total.
            is_per_subject = (
                index != required[0] and description.entities[required[0]].min_count == 1
            )
            groups = indices[:, required[0]] * is_per_subject
            scores = _apply_count(groups, indices[:, index], scores, entity.min_count)
    order = np.argsort(-scores, kind="stable")
    return Assignments(indices, scores).select(order[scores[order] > 0])


def _list_factors(
    description: Description,
    entities: Sequence[EntityEvidence],
    relations: Sequence[Evidence],
    required: Sequence[int],
) -> list[tuple[tuple[int, ...], Evidence]]:
    """Return each factor of the probability, with the entities that index its axes."""
    factors: list[tuple[tuple[int, ...], Evidence]] = []
    constraints = [c for c in description.constraints if c.object is not None]
    related = {index for c in constraints for index in (c.subject, c.object)}
    for index, entity in enumerate(entities):
        if index in required:
            factors.append(((index,), entity.modifiers))
        elif index not in related:
            absence = entity.noun.conjoin(entity.modifiers).marginalize(None).negate()
            factors.append(((), _reshape(absence, ())))
    for first, second in ((i, j) for i in required for j in required if i < j):
        is_distinct = _find_distinct(entities[first], entities[second])
        factors.append(((first, second), Evidence(is_distinct.astype(float), is_distinct)))
    included: set[int] = set()  # the entities whose noun is part of a factor
    for constraint, relation in zip(constraints, relations, strict=True):
        assert constraint.object is not None
        ends = constraint.subject, constraint.object
        is_negated = constraint.is_negated or not set(ends) <= set(required)
        is_distinct = _find_distinct(*(entities[index] for index in ends))
        factor = relation.conjoin(Evidence(is_distinct.astype(float), is_distinct))
        for index, shape in zip(ends, [(-1, 1), (1, -1)], strict=True):
            if index not in required:
                factor = factor.conjoin(_reshape(entities[index].modifiers, shape))
            elif is_negated or index in included:  # condition on the noun
                noun = entities[index].noun.probabilities.reshape(shape).clip(min=1e-9)
                factor = factor._replace(probabilities=(factor.probabilities / noun).clip(max=1))
        for axis in (axis for axis, index in enumerate(ends) if index not in required):
            factor = factor.marginalize(axis)
        scope = tuple(index for index in ends if index in required)
        factor = _reshape(factor, tuple(len(entities[index].boxes) for index in scope))
        factors.append((scope, factor.negate() if is_negated else factor))
        included.update(() if is_negated else ends)
    return factors + [((i,), entities[i].noun) for i in required if i not in included]


def _reshape(evidence: Evidence, shape: tuple[int, ...]) -> Evidence:
    return Evidence(evidence.probabilities.reshape(shape), evidence.is_stated.reshape(shape))


def _find_distinct(first: EntityEvidence, second: EntityEvidence) -> Mask:
    is_same_kind = np.equal.outer(np.array(first.kinds, str), np.array(second.kinds, str))
    max_iou = np.where(is_same_kind, _SAME_KIND_IOU, _OTHER_KIND_IOU)
    return box_ops.iou_matrix(first.boxes, second.boxes) <= max_iou


def _compute_marginals(candidates: Ints, scores: Floats, count: int) -> Floats:
    """Return the best score (count,) of the assignments that have each candidate."""
    marginals = np.zeros(count)
    np.maximum.at(marginals, candidates, scores)
    return marginals


def _apply_count(groups: Ints, candidates: Ints, scores: Floats, min_count: int) -> Floats:
    """Limit the scores of each group to that of its ``min_count``-th best candidate."""
    limits = scores * _UNCOUNTED_FACTOR
    for group in np.unique(groups):
        rows = groups == group
        marginals = _compute_marginals(candidates[rows], scores[rows], candidates.max() + 1)
        if len(marginals) >= min_count:
            limits[rows] += np.sort(marginals)[-min_count]
    limited_scores: Floats = np.minimum(scores, limits)
    return limited_scores
