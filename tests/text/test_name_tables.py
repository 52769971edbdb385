"""Name tables over the whole lexicon, with a fake text encoder."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.structures.name_table import Category, pack_name_table, unpack_name_table
from relscene.text.lexicon import load_lexicon
from relscene.text.name_tables import PROMPTS, ModelNames, NameTableBuilder, embed_names

WIDTH = 96
NATIVE_OBJECTS = ("person", "bike", "man", *(f"part {index}" for index in range(17)))
NAMES = ModelNames(
    *(tuple(index.entries) for index in load_lexicon()), NATIVE_OBJECTS, ("on", "ride")
)
# The fake encoder embeds these new words like built-in names.
NEAR_WORDS = {"steed": "horse", "crimson": "red", "asian": "young"}
KINDS = "objects", "attributes", "predicates"


def encode_texts(texts):
    for word, name in NEAR_WORDS.items():
        texts = [text.replace(word, name) for text in texts]
    vectors = np.array([np.random.default_rng(list(t.encode())).normal(size=WIDTH) for t in texts])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@cache
def create_tensors():
    mean = np.zeros(WIDTH)
    tensors = {f"{kind}_mean": mean for kind in PROMPTS}
    for kind in KINDS:
        rows, parts = NAMES.get_rows(kind), (kind, "verbs") if kind == "predicates" else (kind,)
        embeddings = [embed_names(rows, part, encode_texts, mean) for part in parts]
        tensors[f"{kind}_embeddings"] = np.hstack(embeddings)
        tensors[f"{kind}_log_priors"] = np.full(len(rows), -6.0)
    return tensors


def build_table(kind, names, *, encode=encode_texts, prefer_native=False, **options):
    builder = NameTableBuilder(NAMES, create_tensors(), encode, prefer_native=prefer_native)
    return getattr(builder, f"build_{kind}")(names, **options)


def map_outputs(kind, names, field="output_indices", **options):
    """Return the listed name that each built-in name counts toward, if any."""
    indices = getattr(build_table(kind, names, **options), field)
    rows = zip(getattr(NAMES, kind), indices, strict=False)
    return {row_name: names[index] for row_name, index in rows if index >= 0}


@pytest.mark.parametrize("kind", KINDS)
def test_builtin_names_map_to_themselves_without_the_encoder(kind):
    names = getattr(NAMES, kind)
    assert map_outputs(kind, names, encode=None) == dict(zip(names, names, strict=True))


@pytest.mark.parametrize("prefer_native", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@given(data=st.data())
def test_every_name_has_a_row_and_every_index_is_valid(kind, prefer_native, data):
    spellings = ["person", "Person", "skier", "man", "child", "bike", "bicycle", "steed", "安全帽"]
    spellings += ["on", "upon", "ON", "ride", "riding", "riding_on", "sit", "gray", "grey", "_"]
    words = st.sampled_from(spellings) | st.sampled_from(getattr(NAMES, kind))
    names = data.draw(st.lists(words, min_size=1, max_size=8, unique=True))
    table = build_table(kind, names, prefer_native=prefer_native)
    indices = [table.output_indices, table.group_indices][: 2 if kind == "objects" else 1]
    assert set(np.concatenate(indices)) - {-1} == set(range(len(names)))
    assert len(names) <= len(table.embeddings) > table.group_indices.max()
    assert kind != "predicates" or table.group_indices.min() >= 0
    matrix = pack_name_table(table)
    assert matrix.dtype == np.float32 and np.isfinite(matrix).all()
    for actual, expected in zip(unpack_name_table(matrix), table, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_synonym_at_once_gives_at_least_one_row_per_name(kind):
    names = list(getattr(load_lexicon(), kind).synonyms)
    table = build_table(kind, names)
    assert len(table.embeddings) >= len(names) > table.output_indices.max()


def test_unlisted_objects_are_left_out_and_not_renamed():
    outputs = map_outputs("objects", ["HORSES"], encode=None)
    assert outputs == {"horse": "HORSES", "foal": "HORSES"}
    assert map_outputs("objects", ["安全帽"]) == {}
    assert map_outputs("objects", ["steed"]) == {"horse": "steed", "foal": "steed"}
    assert map_outputs("objects", ["steed", "horse"]) == {"horse": "horse", "foal": "horse"}


def test_object_takes_its_narrowest_name_and_is_grouped_under_its_broadest():
    names = ["girl", "person", "child"]
    expected = dict.fromkeys(["person", "man", "woman"], "person")
    expected |= {"boy": "child", "baby": "child", "girl": "girl"}
    assert map_outputs("objects", names) == expected
    assert map_outputs("objects", names, "group_indices") == dict.fromkeys(expected, "person")


def test_two_names_for_one_object_get_own_rows_grouped_under_the_builtin_name():
    table = build_table("objects", ["skier", "person"])
    assert table.output_indices[table.output_indices >= 0].tolist() == [0, 1]
    assert set(table.group_indices) == {-1, 1}


@pytest.mark.parametrize("names", [["man", "guy", "skier", "Person", "bike"], NATIVE_OBJECTS])
def test_generic_person_replaces_every_name_of_a_person(names):
    indices = build_table("objects", names, generic_person=True).output_indices
    outputs = {names[index].lower() for index in indices if index >= 0}
    assert outputs & {"man", "guy", "skier", "person", "bike"} == {"person", "bike"}


def test_verb_and_preposition_cover_their_phrases():
    outputs = map_outputs("predicates", ["on", "Ride", "riding_in", "eat"], encode=None)
    assert outputs["sitting on"] == "on" and outputs["riding on"] == outputs["riding"] == "Ride"
    assert outputs["riding in"] == "riding_in" and outputs["eating"] == "eat"
    assert not {"eating at", "holding", "under"} & outputs.keys()


def test_colliding_predicates_leave_the_row_to_the_builtin_name():
    assert map_outputs("predicates", ["beneath", "under"])["under"] == "under"
    assert build_table("predicates", ["beneath", "under"]).output_indices[-1] == 0


def test_phrases_of_one_verb_share_a_group():
    groups = build_table("predicates", ["on"]).group_indices
    groups = dict(zip(NAMES.predicates, groups, strict=True))
    assert groups["running in"] == groups["running through"] != groups["sitting in"]
    assert groups["on"] != groups["in"]


def test_new_attribute_is_never_an_attribute_of_persons():
    names = ["asian", "crimson", "elderly", "old"]
    assert map_outputs("attributes", names) == {"red": "crimson", "old": "old"}
    table = build_table("attributes", names)
    assert set(table.output_indices[table.categories == Category.PERSON]) == {-1, 2, 3}


def test_new_word_absorbs_the_commoner_of_two_near_names():
    tensors = {name: tensor.copy() for name, tensor in create_tensors().items()}
    couch, loveseat = map(NAMES.objects.index, ("couch", "loveseat"))
    embeddings = tensors["objects_embeddings"]
    embeddings[[couch, loveseat]] = [[0.7], [0.75]] * embed_names(
        ["x"], "objects", encode_texts, np.zeros(WIDTH)
    )
    tensors["objects_log_priors"][[couch, loveseat]] = 4, 0
    assert (
        NameTableBuilder(NAMES, tensors, encode_texts).build_objects(["x"]).output_indices[couch]
        == 0
    )


def test_empty_attribute_list_has_no_outputs():
    assert set(build_table("attributes", [], encode=None).output_indices) == {-1}


@pytest.mark.parametrize(
    ("names", "prefer_native", "expected"),
    [
        (NATIVE_OBJECTS, False, True),
        (["Bicycle", "flange", *NATIVE_OBJECTS[2:], "person"], False, True),
        (["person", "bike"], False, False),
        (["person", "bike"], True, True),
        (["person", "horse"], True, False),
    ],
)
def test_native_rows_are_selected_by_the_list(names, prefer_native, expected):
    table = build_table("objects", names, prefer_native=prefer_native)
    assert set(table.is_native[table.output_indices >= 0]) == {expected}


def test_supplied_labels_use_stored_rows_when_they_exist():
    builder = NameTableBuilder(NAMES, create_tensors(), None)
    rows = [NAMES.get_rows("objects").index(name) for name in ("woman", "part 3", "woman")]
    expected = create_tensors()["objects_embeddings"][rows]
    np.testing.assert_allclose(builder.embed_labels(["Ladies", "PART_3", "woman"]), expected)
