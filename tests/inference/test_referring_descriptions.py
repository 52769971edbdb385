"""Free-form queries to the shipped default model. None needs the text encoder."""

import numpy as np
import pytest

import relscene
from relscene.errors import ModelError
from relscene.inference.referring.implications import find_implying_predicates
from relscene.inference.referring.verifier import load_verifier
from relscene.structures.boxes import iou

CUP = np.array([170, 17, 412, 305])


@pytest.fixture(scope="module")
def model():
    return relscene.load(device="cpu")


def test_graph_statements_are_accepted_with_their_boxes_and_their_negations_are_not(
    model, image_path
):
    graph = model.predict(image_path)
    boxes = list(map(tuple, graph.boxes.tolist()))
    statements = [
        (" ".join([*x.attributes[:1], x.label]), None, box, None)
        for x, box in zip(graph.objects, boxes, strict=True)
    ]
    for s, predicate, o, _ in graph.relations:
        subject, target = graph.labels[s], graph.labels[o]
        statements.append(
            (
                (subject, predicate, target),
                f"{subject} not {predicate} {target}",
                boxes[s],
                boxes[o],
            )
        )
    assert graph.predicates and any(graph.attributes)
    results = model.refer_many(image_path, [each[0] for each in statements], top=50)
    for (query, _, *expected), matches in zip(statements, results, strict=True):
        assert expected in [[match.subject_box, match.object_box] for match in matches], query
    negations = [each for each in statements if each[1]]
    results = model.refer_many(image_path, [each[1] for each in negations])
    for (_, query, box, _), matches in zip(negations, results, strict=True):
        assert box not in [match.subject_box for match in matches], query


def test_noun_has_one_match_without_an_object(model, image_path):
    [match] = model.refer(image_path, "the cup")
    assert iou(np.array(match.subject_box), CUP) > 0.5
    assert (match.predicate, match.object, match.object_box) == (None, None, None)
    assert relscene.draw_matches(image_path, [match]).width > 500


def test_questions_are_answered_by_the_label_or_the_color(model, image_path):
    on_table, color = model.refer_many(
        image_path, ["what is on the table?", "what color is the table?"]
    )
    assert "cup" in [match.subject for match in on_table] and on_table[0].object == "table"
    assert color[0].subject_attributes == ("brown",)


def test_absent_things_have_no_match_and_no_unknown_word(model, image_path):
    queries = ["a dog", "a purple cup", "three cups", "a man holding a cup", "no cups"]
    for matches in model.refer_many(image_path, queries):
        assert (matches, matches.report.unknown_words) == ([], ())
    assert model.refer(image_path, "no dogs")[0].subject == "image"


@pytest.mark.parametrize(
    ("query", "word"),
    [
        ("an asian woman", "asian"),
        ("a black man", "black"),
        ("a jew", "jew"),
        ("a brown hand", "brown"),
    ],
)
def test_sensitive_word_cannot_be_judged(model, image_path, query, word):
    matches = model.refer(image_path, query)
    assert (matches, matches.report.unknown_words) == ([], (word,))


@pytest.mark.parametrize(
    ("word", "expected"), [("with", ["wearing"]), ("on", ["sitting on", "riding"]), ("under", [])]
)
def test_predicate_is_implied_by_its_kinds(word, expected):
    names = ["wearing", "sitting on", "riding", "near"]
    assert [names[index] for index in find_implying_predicates(word, names)] == expected


def test_invalid_verifier_beside_a_checkpoint_is_reported(tmp_path):
    assert 0 < load_verifier(tmp_path / "model.safetensors").threshold < 1
    (tmp_path / "model.verifier.json").write_text("{}")
    with pytest.raises(ModelError, match=r"model\.verifier\.json"):
        load_verifier(tmp_path / "model.safetensors")
