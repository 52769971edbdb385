import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.errors import DataError
from relscene.structures.vocabulary import (
    _OBJECT_ALIASES,
    _PHRASES,
    _PREDICATE_ALIASES,
    Vocabulary,
    build_synonym_matrix,
    canonicalize_object,
    canonicalize_predicate,
    flip_predicate,
    get_predicate_phrase,
)

PREDICATES = sorted({*_PHRASES, *_PREDICATE_ALIASES})
names = st.sampled_from([*PREDICATES, *_OBJECT_ALIASES]) | st.text("abAB_ 马").filter(str.strip)


def test_spelling_variants_have_one_canonical_name():
    assert canonicalize_object(" Cell_Phone") == "phone"
    assert canonicalize_object("Zebra") == "zebra"
    assert {canonicalize_predicate(name) for name in ("ride", "rid", "Riding")} == {"ride"}


def test_display_phrases():
    phrases = [get_predicate_phrase(name) for name in ("ride", "rid", "on the top of", "骑")]
    assert phrases == ["riding", "riding", "on top of", "骑"]


def test_every_phrase_canonicalizes_to_its_predicate():
    for name in PREDICATES:
        assert canonicalize_predicate(get_predicate_phrase(name)) == canonicalize_predicate(name)


def test_aliases_do_not_chain():
    for aliases in (_OBJECT_ALIASES, _PREDICATE_ALIASES):
        assert all(aliases.get(name, name) == name for name in aliases.values())


@pytest.mark.parametrize(
    ("name", "flipped"),
    [
        ("on the left of", "on the right of"),
        ("left_of", "right_of"),
        ("Left Of", "Right Of"),
        ("leftOf", "rightOf"),
        ("isToTheLeftOf", "isToTheRightOf"),
        ("LEFT-OF", "RIGHT-OF"),
        ("totheleftof", "totherightof"),
        ("leftmost in", "rightmost in"),
        ("leftover on", "leftover on"),
        ("brighterThan", "brighterThan"),
        ("upright on", "upright on"),
    ],
)
def test_flip_swaps_left_and_right(name, flipped):
    assert (flip_predicate(name), flip_predicate(flipped)) == (flipped, name)


def test_near_synonyms_are_not_transitive():
    matrix = build_synonym_matrix(["tree", "bush", "Potted Plant", "zebra"])
    assert matrix.tolist() == [[1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 0], [0, 0, 0, 1]]
    assert build_synonym_matrix([]).shape == (0, 0)


def test_lookup_accepts_any_spelling():
    vocabulary = Vocabulary(["bicycle", "sofa", "Traffic_Light"], ["riding", "wear"])
    actual = [vocabulary.find_object(name) for name in ("bike", "couch", "traffic light", "zebra")]
    assert actual == [0, 1, 2, None]
    assert [vocabulary.find_predicate(name) for name in ("rid", "WEARS", "sofa")] == [0, 1, None]


def test_exact_name_takes_precedence_over_alias():
    vocabulary = Vocabulary([], ["wearing", "wears"])
    assert [vocabulary.find_predicate(name) for name in ("wearing", "Wears", "wear")] == [0, 1, 0]


@given(st.lists(names, unique=True, max_size=12))
def test_every_name_finds_its_own_index(entries):
    vocabulary = Vocabulary(iter(entries), entries)
    for index, name in enumerate(entries):
        assert vocabulary.find_object(name) == vocabulary.find_predicate(name) == index
        actual = entries[vocabulary.find_predicate(canonicalize_predicate(name))]
        assert canonicalize_predicate(actual) == canonicalize_predicate(name)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (["cup", "cup"], "'cup' is listed twice"),
        (["cup", " "], "must be names"),
        ([3], "not 3"),
        ("cup", "must be a list"),
    ],
)
def test_malformed_vocabulary_is_rejected(objects, message):
    with pytest.raises(DataError, match=message):
        Vocabulary(objects, ["on"])
