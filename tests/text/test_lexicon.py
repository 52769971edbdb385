"""The built-in names, their synonyms and their hierarchy."""

import pytest

from relscene.structures.vocabulary import normalize_name
from relscene.text.lexicon import load_lexicon, match_objects, match_predicates


@pytest.mark.parametrize(
    ("kind", "min_count"), [("objects", 1000), ("attributes", 100), ("predicates", 200)]
)
def test_names_are_normalized_and_cover_themselves(kind, min_count):
    index = getattr(load_lexicon(), kind)
    assert len(index.entries) >= min_count
    for spelling, name in index.synonyms.items():
        assert spelling == normalize_name(spelling)
        assert index.find_name(spelling) == name == index.find_covered_names(spelling)[0]
    assert all(set(names) <= index.entries.keys() for names in index.hyponyms.values())


@pytest.mark.parametrize(
    ("kind", "word", "expected"),
    [
        ("objects", "Ladies", "woman"),
        ("objects", "TANK_TOP", "tank top"),
        ("objects", "安全帽", None),
        ("objects", "_", None),
        ("attributes", "Grey", "gray"),
        ("predicates", "rode", "riding"),
        ("predicates", "sits_on", "sitting on"),
    ],
)
def test_find_name_ignores_case_and_inflection(kind, word, expected):
    assert getattr(load_lexicon(), kind).find_name(word) == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("person", {"person": 1, "man": 1, "Girl": 1}),
        ("guy", {"man": 1, "person": 0.85}),
        ("children", {"Girl": 1}),
        ("animal", {"horse": 1}),
        ("flange", {}),
    ],
)
def test_object_query_follows_the_hierarchy(word, expected):
    names = ["person", "man", "Girl", "horse", "gasket"]
    assert {names[i]: weight for i, weight in match_objects(word, names).items()} == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("ride", ["riding", "riding on"]),
        ("on", ["riding on", "on", "sit on"]),
        ("sitting", ["sit on"]),
        ("eat", ["eating"]),
    ],
)
def test_predicate_query_matches_the_phrases_that_imply_it(word, expected):
    names = ["riding", "riding on", "on", "sit on", "eating", "eating at", "welding"]
    assert [names[index] for index in match_predicates(word, names)] == expected
