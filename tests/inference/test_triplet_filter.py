"""The triplet filter, on synthetic scores."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from likeness import statements

from relscene import SceneGraph
from relscene.inference.postprocessing import PostProcessConfig, PostProcessor
from relscene.inference.triplets import list_all_pairs, select_pairs
from relscene.structures.predictions import Predictions
from relscene.structures.vocabulary import Vocabulary

NAMES = Vocabulary(
    ["person", "hat", "horse", "road", "street", "sky", "cup", "gizmo"],
    ["on", "wear", "has", "ride", "under", "hold", "next to", "above", "zaps"],
)
PERSON, HAT, HORSE = [0.3, 0.1, 0.5, 0.6], [0.35, 0.1, 0.45, 0.2], [0.1, 0.4, 0.8, 0.9]


def build_graph(objects, probabilities, **config):
    """objects: (label, box, score); probabilities: {(subject, predicate, object): value}."""
    labels, boxes, scores = map(np.array, zip(*objects, strict=True))
    table = np.zeros((len(labels), len(labels), len(NAMES.predicates)))
    for (subject, predicate, target), probability in probabilities.items():
        table[subject, target, NAMES.find_predicate(predicate)] = probability
    pairs, label_indices = list_all_pairs(len(labels)), np.array([*map(NAMES.find_object, labels)])
    triplet_scores = scores[pairs].prod(axis=1) * table[*pairs.T].max(axis=1)
    predictions = Predictions(
        *(boxes, label_indices, scores, scores, boxes[:, :0]),
        *(pairs, table[*pairs.T], triplet_scores, boxes[:, :0], pairs[:, :0]),
    )
    predictions = select_pairs(predictions, np.argsort(-triplet_scores, kind="stable"))
    postprocessor = PostProcessor(NAMES)
    graph = postprocessor.build_object_graph(SceneGraph(width=100, height=100), predictions)
    return postprocessor.build_scene_graph(graph, predictions, PostProcessConfig(**config)).graph


def test_each_fact_appears_once_with_its_most_specific_predicate():
    objects = [("person", PERSON, 1), ("hat", HAT, 1), ("horse", HORSE, 1)]
    probabilities = {
        (0, "wear", 1): 0.4,
        (0, "has", 1): 0.5,
        (1, "on", 0): 0.6,
        (1, "above", 2): 0.5,
    }
    probabilities |= {(0, "on", 2): 0.6, (0, "ride", 2): 0.3, (2, "under", 0): 0.5}
    graph = build_graph(objects, probabilities)
    assert statements(graph) == [("person", "wear", "hat"), ("person", "ride", "horse")]
    assert len(build_graph(objects, probabilities, threshold=0).predicates) == 5


def test_duplicate_and_low_score_objects_are_removed():
    ground = [0, 0.5, 1, 1]
    objects = [("person", PERSON, 1), ("road", ground, 0.7), ("street", ground, 0.9)]
    objects += [("cup", HAT, 0.3)]
    graph = build_graph(objects, {(0, "on", 1): 0.9, (0, "on", 2): 0.5, (0, "hold", 3): 1})
    assert graph.labels == ("person", "street")


def test_object_has_one_owner_whose_box_touches_it():
    beside, far = [0.4, 0.1, 0.6, 0.6], [0.8, 0.1, 0.9, 0.6]
    objects = [*(("person", box, 1) for box in (PERSON, beside, far)), ("cup", HAT, 1)]
    graph = build_graph(objects, {(0, "hold", 3): 0.4, (1, "hold", 3): 0.5, (2, "hold", 3): 0.9})
    assert len(graph.predicates) == 1 and graph.boxes[graph.pairs[0, 0]].tolist() == [
        40,
        10,
        60,
        60,
    ]


def test_second_hat_goes_to_the_next_most_probable_person():
    beside, other = [0.35, 0.05, 0.6, 0.6], [0.44, 0.1, 0.5, 0.2]
    objects = [("person", PERSON, 1), ("person", beside, 1), ("hat", HAT, 1), ("hat", other, 1)]
    graph = build_graph(objects, {(0, "wear", 2): 0.9, (0, "wear", 3): 0.8, (1, "wear", 3): 0.5})
    assert graph.pairs.tolist() == [[0, 2], [1, 3]]


def test_person_below_a_horse_is_not_on_it():
    objects = [("person", [0.3, 0.5, 0.5, 0.9], 1), ("horse", HORSE, 1)]
    graph = build_graph(objects, {(0, "on", 1): 0.6, (0, "next to", 1): 0.2})
    assert graph.predicates == ("next to",)


def test_low_threshold_applies_only_to_actions_on_confident_objects():
    for predicate, object_score, expected_count in (
        ("hold", 1, 1),
        ("hold", 0.7, 0),
        ("next to", 1, 0),
    ):
        probabilities = {(0, predicate, 1): 0.25**3 / object_score}
        assert (
            len(
                build_graph(
                    [("person", PERSON, 1), ("cup", HAT, object_score)], probabilities
                ).pairs
            )
            == expected_count
        )


def test_unknown_names_pass_and_an_isolated_object_is_listed():
    objects = [("gizmo", HAT, 1), ("horse", HORSE, 1), ("cup", [0.8, 0, 1, 0.2], 0.95)]
    assert (
        str(build_graph(objects, {(0, "zaps", 1): 0.512}))
        == "gizmo.1 zaps horse.1  0.80\ncup.1  0.95"
    )


@given(st.integers(0, 2**32), st.integers(1, 20), st.floats(0.01, 0.9))
def test_output_is_bounded_sorted_and_free_of_repeated_pairs(seed, top, threshold):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 0.5, (12, 2))
    boxes = np.hstack([corners, corners + random.uniform(0.05, 0.5, (12, 2))])
    objects = zip(random.choice(NAMES.objects, 12), boxes, random.uniform(0.4, 1, 12), strict=True)
    probabilities = {
        (s, random.choice(NAMES.predicates), o): random.random() for s, o in list_all_pairs(12)
    }
    graph = build_graph(objects, probabilities, top=top, threshold=threshold)
    assert len({frozenset(pair) for pair in graph.pairs.tolist()}) == len(graph.pairs) <= top
    assert (np.diff(graph.relation_scores) <= 0).all()
    assert (graph.relation_scores >= threshold - 1e-5).all() and (graph.object_scores >= 0.5).all()
