import numpy as np
import pytest

from relscene.inference.backends import RuntimeOptions
from relscene.inference.text_encoder import load_label_encoder
from relscene.text.label_matching import LabelMatcher

OBJECTS = "person,dog,hot dog,road,street,sofa,car,cup,sky,skis,snowboard,elephant".split(",")
PREDICATES = "on,ride,in the front of,under,hold,on the right of,look,at".split(",")


def fail_on_encode(names):
    raise AssertionError(f"the encoder was called with {names}")


def match_word(names, encode, word, **options):
    return {
        names[index]: weight
        for index, weight in LabelMatcher(names, encode, **options).find_nearest(word)
    }


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("dog", {"dog": 1}),
        ("Couches", {"sofa": 1}),
        ("skies", {"sky": 1}),
        ("street", {"street": 1, "road": 0.8}),
        ("man", {"person": 0.9}),
        ("small children", {"person": 0.9}),
        ("red car", {"car": 0.9}),
        ("cup of coffee", {"cup": 0.9}),
        (" ", {}),
    ],
)
def test_objects_match_by_rules_without_encoder(word, expected):
    assert match_word(OBJECTS, fail_on_encode, word) == expected


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("riding", {"ride": 1}),
        ("atop", {"on": 0.9}),
        ("riding on", {"ride": 0.9}),
        ("staring at", {"look": 0.9}),
        ("standing in front of", {"in the front of": 0.9}),
    ],
)
def test_predicates_match_by_rules_without_encoder(word, expected):
    assert match_word(PREDICATES, fail_on_encode, word, predicates=True) == expected


def test_precomputed_vectors_and_similarity_threshold():
    encoded_words = []

    def encode(names):
        encoded_words.extend(names)
        return np.array([[0.6, 0.0, 0.62]])

    matcher = LabelMatcher(["a", "b", "c"], encode, np.eye(3))
    assert matcher.find_nearest("word") == matcher.find_nearest("word") == [(2, 0.62), (0, 0.6)]
    assert encoded_words == ["word"]
    assert LabelMatcher([], fail_on_encode).find_nearest("word") == []


def test_matches_with_pretrained_encoder():
    options = RuntimeOptions(threads=1)
    encode = load_label_encoder(options)
    for word, names in {"puppy": ["dog"], "mug": ["cup"], "automobile": ["car"]}.items():
        assert list(match_word(OBJECTS, encode, word)) == names
    assert list(match_word(PREDICATES, encode, "underneath", predicates=True)) == ["under"]
    for word in ("dinosaur", "asdfgh", "snow"):
        assert not match_word(OBJECTS, encode, word)
    for word in ("of", "asdfgh"):
        assert not match_word(PREDICATES, encode, word, predicates=True)
