import pytest

from relscene.text.inflection import build_present_participle, singularize_noun


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("widgets", "widget"),
        ("churches", "church"),
        ("puppies", "puppy"),
        ("firemen", "fireman"),
        ("children", "child"),
        ("knives", "knife"),
        ("cactus", "cactus"),
        ("grass", "grass"),
    ],
)
def test_singularizes_noun(word, expected):
    assert singularize_noun(word, {"knife"}.__contains__) == expected


@pytest.mark.parametrize(
    ("base", "expected"),
    [
        ("ride", "riding"),
        ("sit", "sitting"),
        ("squat", "squatting"),
        ("lie", "lying"),
        ("see", "seeing"),
        ("throw", "throwing"),
        ("open", "opening"),
    ],
)
def test_builds_present_participle(base, expected):
    assert build_present_participle(base) == expected
