"""Name lists with closed-vocabulary models."""

import numpy as np
import pytest
from untrained import NAMES, RRM, SSAS, one_stage

import relscene
from relscene.errors import UsageError
from relscene.inference.label_space import LabelSpace
from relscene.inference.postprocessing import PostProcessConfig, PostProcessor
from relscene.inference.triplets import create_empty_predictions
from relscene.inference.vocabulary_restriction import VocabularyRestriction
from relscene.structures.vocabulary import Vocabulary

SPELLINGS = {"person": "People", "hat": "HATS", "horse": "pony", "cup": "Cups"}
BOXES = [[20 * index, 10 * index, 200 + 30 * index, 300] for index in range(5)]
ALL_TRIPLETS = {"top": 1000, "threshold": 0, "predicates_per_pair": 3}


def get_scores(graph):
    """Return each relation's score by its names and boxes."""
    nodes = [(label, *box) for label, box in zip(graph.labels, graph.boxes.tolist(), strict=True)]
    return {(nodes[s], predicate, nodes[o]): score for s, predicate, o, score in graph.relations}


@pytest.mark.parametrize("case", ["sgdet", "sgcls", "one-stage"])
def test_lists_select_and_respell_the_unrestricted_triplets(
    tiny_model, untrained, image_path, case
):
    model, options = tiny_model, ALL_TRIPLETS | ({"boxes": BOXES} if case == "sgcls" else {})
    if case == "one-stage":
        model = relscene.load(untrained(one_stage(RRM)), runtime="torch", device="cpu")
    full = model.predict(image_path, **options)
    subject_index, _, object_index, _ = full.relations[0]
    spellings = {full.labels[i]: SPELLINGS[full.labels[i]] for i in (subject_index, object_index)}
    names = {"object_names": list(spellings.values()), "predicate_names": ["Riding"]}
    expected = {
        ((spellings[s[0]], *s[1:]), "Riding", (spellings[o[0]], *o[1:])): score
        for (s, predicate, o), score in get_scores(full).items()
        if predicate == "ride" and {s[0], o[0]} <= spellings.keys()
    }
    graph = model.predict(image_path, **options, **names)
    assert expected and get_scores(graph) == pytest.approx(expected, abs=1e-4)
    assert set(graph.labels) - {"?"} == set(spellings.values())


def test_supplied_box_of_an_unlisted_class_stays_without_a_name(tiny_model, image_path):
    labels = tiny_model.rank(image_path, boxes=BOXES).labels
    names = [name for name in NAMES.objects if name != labels[0]]
    graph = tiny_model.rank(image_path, boxes=BOXES, object_names=names)
    assert list(graph.labels) == [label if label in names else "?" for label in labels]
    assert graph.boxes.tolist() == BOXES and 0 not in graph.pairs


def test_supplied_labels_stay_and_pairs_rank_by_the_listed_predicates(tiny_model, image_path):
    objects = {"boxes": BOXES, "labels": ["person", "hat", "horse", "cup", "person"]}
    full = tiny_model.predict(image_path, **objects, **ALL_TRIPLETS)
    names = {"object_names": ["hat"], "predicate_names": ["near"]}
    graph = tiny_model.predict(image_path, top=2, threshold=0, **objects, **names)
    assert list(graph.labels) == objects["labels"]
    assert graph.pairs.tolist() == full.pairs[np.array(full.predicates) == "near"][:2].tolist()


@pytest.mark.parametrize(
    ("predicate_scores", "horse_top", "expected"),
    [
        ([0.1, 0.3, 0.3], 0.4, ["Riding"]),
        ([0, 0.05, 0.6], 0.4, []),  # "near" is not renamed
        ([0.1, 0.3, 0.3], 0.0, []),  # the filter's rule for a horse applies to "pony"
    ],
)
def test_filtered_graph_needs_a_plausible_listed_predicate(predicate_scores, horse_top, expected):
    listed = Vocabulary(["People", "pony"], ["Riding"])
    restriction = VocabularyRestriction(NAMES, listed)
    postprocessor = PostProcessor(listed, restriction.create_triplet_filter())
    predictions = create_empty_predictions(3, (0, 0))._replace(
        boxes=np.array([[0.2, 0.1, 0.4, 0.6], [0, horse_top, 0.8, 1], [0.8, 0, 1, 0.2]]),
        label_indices=np.array([0, 2, 3]),
        **dict.fromkeys(("object_scores", "ranking_scores"), np.ones(3)),
        **dict.fromkeys(("attribute_scores", "object_embeddings"), np.zeros((3, 0))),
        pair_indices=np.array([[0, 1], [0, 2]]),
        predicate_scores=np.array([predicate_scores, [0, 0.9, 0]]),
        triplet_scores=np.array([max(predicate_scores), 0.9]),
        relation_embeddings=np.zeros((2, 0)),
    )
    label_space = LabelSpace(None, postprocessor, restriction, is_filtered=True)
    predictions = label_space.map_predictions(predictions)
    graph = postprocessor.build_object_graph(relscene.SceneGraph(width=9, height=9), predictions)
    graph = postprocessor.build_scene_graph(graph, predictions, PostProcessConfig()).graph
    assert list(graph.labels) == ["People", "pony"] and list(graph.predicates) == expected


def test_ssas_answers_in_the_listed_names(untrained, image_path):
    model = relscene.load(untrained(SSAS), runtime="torch", device="cpu")
    names = {"object_names": ["Cups", "pony"], "predicate_names": ["Riding"]}
    for target, listed_target in (("cup", "Cups"), ("?", "?")):
        expected = model.refer(image_path, ("horse", "ride", target), threshold=0)[0]
        match = model.refer(image_path, ("pony", "ride", target), threshold=0, **names)[0]
        assert (match.subject, match.predicate, match.object) == ("pony", "Riding", listed_target)
        np.testing.assert_array_equal(match.steps, expected.steps)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"object_names": ["cup", "woman"]}, r"object_names: .* 'woman' \(nearest: person\)"),
        ({"attribute_names": ["red"]}, "attribute_names: .* without attributes"),
    ],
)
def test_names_outside_the_vocabulary_are_rejected(tiny_model, image_path, names, message):
    with pytest.raises(UsageError, match=message):
        tiny_model.predict(image_path, **names)
