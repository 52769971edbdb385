"""Mapping a user's names onto a closed vocabulary."""

import pytest

from relscene.errors import UsageError
from relscene.text.vocabulary_mapping import VocabularyMapper

OBJECTS = ["person", "road", "street", "bike", "motorcycle", "hat", "shoe", "shoes"]
PREDICATES = ["on", "ride", "sit on", "stand on", "next to", "beside", "look"]


def map_names(names, *, predicates=False):
    """Return the listed name of each model name that has one."""
    model_names = PREDICATES if predicates else OBJECTS
    indices = VocabularyMapper(model_names, predicates=predicates).map_names(names).listed_indices
    return {name: names[i] for name, i in zip(model_names, indices, strict=True) if i >= 0}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["People", "BICYCLES"], {"person": "People", "bike": "BICYCLES"}),
        (["motorbike", "Humans"], {"motorcycle": "motorbike", "person": "Humans"}),
        (["road"], {"road": "road", "street": "road"}),
        (["Streets", "road"], {"road": "road", "street": "Streets"}),
        (OBJECTS, dict(zip(OBJECTS, OBJECTS, strict=True))),
    ],
)
def test_objects_map_by_case_number_and_synonym(names, expected):
    assert map_names(names) == expected


def test_predicates_map_by_tense_and_synonym():
    actual = map_names(["RIDING", "sat_on", "alongside", "looking at"], predicates=True)
    expected = {"ride": "RIDING", "sit on": "sat_on", "look": "looking at"}
    assert actual == expected | dict.fromkeys(["next to", "beside"], "alongside")


@pytest.mark.parametrize(
    ("names", "predicates", "message"),
    [
        (["hat", "forklift", "woman"], False, r"lacks 'forklift', 'woman' \(nearest: person\);"),
        (["skier"], False, r"'skier' \(nearest: person\)"),
        (["beanie", "motorcylce"], False, r"\(nearest: hat\).*\(nearest: motorcycle\)"),
        (["standing"], True, r"predicate_names: .* 'standing' \(nearest: stand on"),
        (["bicycle", "bike"], False, "'bike' and 'bicycle' both denote this model's 'bike'"),
        ([f"x{index}" for index in range(12)], False, "'x9' and 2 more"),
    ],
)
def test_unmapped_names_are_reported_with_alternatives(names, predicates, message):
    with pytest.raises(UsageError, match=message):
        map_names(names, predicates=predicates)
