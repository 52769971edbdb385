"""Whole descriptions, scored from synthetic probabilities of their terms."""

import numpy as np
import pytest

from relscene.inference.referring.assignment import EntityEvidence, Evidence, assign_entities
from relscene.inference.referring.geometry import score_spatial_predicate
from relscene.text.description_parser import parse_description

THRESHOLD = 0.4
BOXES = np.array([[0.0, 0.2, 0.2, 0.8], [0.3, 0.1, 0.7, 0.9], [0.85, 0.4, 0.95, 0.6]])


def build_evidence(probabilities, is_stated=False):
    probabilities = np.array(probabilities, float)
    return Evidence(probabilities, np.broadcast_to(is_stated, probabilities.shape).astype(bool))


def build_entity(probabilities, modifiers=1.0, *, kind="person", is_stated=False):
    """Persons take the rows of BOXES, and other kinds the upper parts of those boxes."""
    count = len(probabilities)
    return EntityEvidence(
        BOXES[:count] * [1, 1, 1, {"person": 1, "hat": 0.4}.get(kind, 0.7)],
        [kind] * count,
        build_evidence(probabilities, is_stated),
        build_evidence(np.broadcast_to(modifiers, count), is_stated),
    )


def find_accepted(query, entities, relations=()):
    """Return the score of each accepted assignment, by its candidate indices."""
    indices, scores = assign_entities(parse_description(query), entities, relations, THRESHOLD)
    assert list(scores) == sorted(scores, reverse=True)
    return {
        tuple(row): round(score, 3)
        for row, score in zip(indices.tolist(), scores.tolist(), strict=True)
        if score >= THRESHOLD
    }


def test_attribute_multiplies_the_noun_probability():
    assert find_accepted("smiling man", [build_entity([0.9, 0.9], [0.1, 0.8])]) == {(1,): 0.72}


def test_subject_of_two_relations_is_counted_once():
    entities = [build_entity([0.8]), build_entity([1], kind="horse"), build_entity([1], kind="hat")]
    relations = [build_evidence([[0.8]]), build_evidence([[0.6]])]
    assert find_accepted("man riding horse, man wearing hat", entities, relations) == {
        (0, 0, 0): 0.6
    }


def test_relations_of_different_subjects_do_not_combine():
    entities = [
        build_entity([1, 1]),
        build_entity([1], kind="horse"),
        build_entity([1], kind="hat"),
    ]
    relations = [build_evidence([[0.9], [0.1]]), build_evidence([[0.1], [0.9]])]
    assert not find_accepted("man riding horse, man wearing hat", entities, relations)


@pytest.mark.parametrize(("probabilities", "count"), [([0.9], 0), ([0.9, 0.9], 2)])
def test_two_entities_are_never_one_object(probabilities, count):
    assert len(find_accepted("a man and a person", [build_entity(probabilities)] * 2)) == count


@pytest.mark.parametrize(
    ("query", "probabilities", "expected"),
    [
        ("the man on the left", [0.8, 0.9, 0.9], [0]),
        ("the man on the left", [0.1, 0.9, 0.9], [1]),
        ("the man on the left", [0.1, 0.1, 0.9], []),
        ("the man on the right", [0.9, 0.9, 0.8], [2]),
        ("the man in the middle", [0.9, 0.8, 0.9], [1]),
        ("the largest man", [0.9, 0.8, 0.9], [1]),
        ("the smallest man", [0.9, 0.9, 0.1], [0]),
        ("two men", [0.9, 0.1, 0.1], []),
        ("two men", [0.9, 0.1, 0.7], [0, 2]),
        ("four men", [0.9, 0.9, 0.9], []),
        ("the two men on the right", [0.9, 0.9, 0.9], [1, 2]),
    ],
)
def test_position_size_and_count_select_objects(query, probabilities, expected):
    accepted = find_accepted(query, [build_entity(probabilities)])
    assert sorted(index for (index,) in accepted) == expected


def test_objects_are_counted_per_subject():
    entities = [build_entity([1, 1]), build_entity([1, 1, 1], kind="cup")]
    relation = build_evidence([[0.9, 0, 0], [0, 0.9, 0.7]])
    assert set(find_accepted("man holding two cups", entities, [relation])) == {(1, 1), (1, 2)}


def test_negated_relation_selects_the_subject_without_it():
    entities = [build_entity([0.9, 0.9]), build_entity([0.9, 0.1], kind="helmet")]
    relation = build_evidence([[0.81, 0], [0.09, 0]])
    assert find_accepted("worker without a helmet", entities, [relation]) == {(1, 0): 0.81}


def test_negation_covers_the_attributes_of_its_object():
    entities = [build_entity([1]), build_entity([1], 0.1, kind="hat")]
    assert find_accepted("man without a red hat", entities, [build_evidence([[1]])]) == {
        (0, 0): 0.9
    }


@pytest.mark.parametrize(("probability", "expected"), [(0.9, {}), (0.1, {(0, 0): 0.9})])
def test_negated_entity_must_be_absent(probability, expected):
    entities = [build_entity([1], kind="street"), build_entity([probability], kind="car")]
    assert find_accepted("a street with no cars", entities) == expected


def test_stated_relation_is_accepted_and_its_negation_is_not():
    entities = [
        build_entity([0.9], is_stated=True),
        build_entity([0.3], kind="horse", is_stated=True),
    ]
    relations = [build_evidence([[0.05]], is_stated=True)]
    assert list(find_accepted("man riding a horse", entities, relations)) == [(0, 0)]
    assert not find_accepted("man not riding a horse", entities, relations)


def test_spatial_predicates_follow_the_boxes():
    left, right = (score_spatial_predicate(x, BOXES[0], BOXES[2]) for x in ("left of", "right of"))
    near, far = (score_spatial_predicate("next to", BOXES[0], box) for box in BOXES[1:])
    assert min(left, near) > 0.7 and max(right, far) < 0.1
    assert score_spatial_predicate("riding", *BOXES[:2]) is None
