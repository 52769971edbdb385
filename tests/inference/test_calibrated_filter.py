"""The invariants of an open-vocabulary model's default output, on random predictions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene import SceneGraph
from relscene.inference.calibrated_filter import CalibratedFilter
from relscene.inference.postprocessing import CalibratedPostProcessor, PostProcessConfig
from relscene.inference.triplets import list_all_pairs
from relscene.structures.boxes import iou_matrix
from relscene.structures.predictions import Predictions
from relscene.structures.vocabulary import Vocabulary

PERSONS = "man", "person", "construction worker"
VOCABULARY = Vocabulary(
    [*PERSONS, "horse", "cup", "shirt", "sky"], ["riding", "holding", "on", "wearing", "above"]
)
ATTRIBUTES = "black", "wooden", "smiling", "asian"
# Scores pass through unchanged.
COEFFICIENTS = {"object_logit": 1.0, "attribute_logit": 1.0, "relation_logit": 1.0}
POSTPROCESSOR = CalibratedPostProcessor(
    VOCABULARY, CalibratedFilter(VOCABULARY.predicates, ATTRIBUTES, COEFFICIENTS)
)
SEEDS = st.integers(0, 2**32)


def create_predictions(seed):
    """Return up to 12 objects on 8 boxes. An object's embedding is its index."""
    rng = np.random.default_rng(seed)
    count = rng.integers(13)
    corners = rng.uniform(0, 0.5, (8, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.1, 0.5, (8, 2))])
    pairs, scores = list_all_pairs(count), rng.uniform(0.1, 0.98, count)
    predicate_scores = 0.98 * rng.random((len(pairs), len(VOCABULARY.predicates))) ** 6
    triplet_scores = scores[pairs].prod(axis=1) * predicate_scores.max(axis=1)
    order = np.argsort(-triplet_scores)
    return Predictions(
        boxes[rng.integers(8, size=count)],
        rng.integers(len(VOCABULARY.objects), size=count),
        *(scores, scores, rng.random((count, len(ATTRIBUTES)))),
        *(pairs[order], predicate_scores[order], triplet_scores[order]),
        *(np.arange(count)[:, None], pairs[order]),
    )


def build_features(predictions, *, keep_objects=False, **settings):
    graph = POSTPROCESSOR.build_object_graph(SceneGraph(width=1000, height=1000), predictions)
    config = PostProcessConfig(**{"top": 100, "threshold": 0.6} | settings)
    return POSTPROCESSOR.build_scene_graph(graph, predictions, config, keep_objects=keep_objects)


@given(SEEDS)
def test_one_node_per_object_and_one_triplet_per_pair(seed):
    graph, objects, relations = build_features(create_predictions(seed))
    assert (np.triu(iou_matrix(graph.boxes, graph.boxes), 1) < 0.91).all()
    assert len({frozenset(pair) for pair in graph.pairs.tolist()}) == len(graph.pairs)
    np.testing.assert_array_equal(objects[graph.pairs, 0], relations)
    if len(graph.pairs):
        assert graph.relation_scores.min() >= 0.6
    for index in set(range(len(graph.labels))) - set(graph.pairs.flat):
        assert graph.object_scores[index] >= 0.6


@pytest.mark.parametrize(("score", "expected_count"), [(0.4, 1), (0.9, 2)])
def test_overlapping_person_is_a_duplicate_only_if_its_score_is_far_lower(score, expected_count):
    boxes, scores = (
        np.array([[0.4, 0.3, 0.5, 0.7], [0.33, 0.2, 0.48, 0.6]]),
        np.array([0.95, score]),
    )
    predictions = create_predictions(0)._replace(
        boxes=boxes, object_scores=scores, ranking_scores=scores
    )
    rows = POSTPROCESSOR.filter.select_objects(["man", "person"], predictions, scores, 0.3)
    assert rows.tolist() == [0, 1][:expected_count]


@given(SEEDS)
def test_actions_lead_and_clothes_and_scenery_come_last(seed):
    graph, tiers = build_features(create_predictions(seed)).graph, []
    for pair, predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True):
        labels = [graph.labels[index] for index in pair]
        is_minor = "shirt" in labels or "sky" in labels
        tiers.append(2 if is_minor else int(predicate not in ("riding", "holding")))
    assert tiers == sorted(tiers)


@pytest.mark.parametrize("predicates_per_pair", [1, 3])
@given(seed=SEEDS, top=st.integers(1, 4))
def test_top_keeps_the_first_relations_and_counts_the_rest(predicates_per_pair, seed, top):
    predictions, settings = create_predictions(seed), {"predicates_per_pair": predicates_per_pair}
    full, cut = (build_features(predictions, top=count, **settings) for count in (1000, top))
    np.testing.assert_array_equal(cut.relations, full.relations[:top])
    assert list(cut.graph.predicates) == list(full.graph.predicates[:top])
    assert cut.graph.omitted_relation_count == len(full.relations[top:])


@given(SEEDS)
def test_supplied_objects_stay_in_order_and_persons_get_only_their_attributes(seed):
    predictions = create_predictions(seed)
    graph = build_features(predictions, keep_objects=True).graph
    assert list(graph.labels) == [VOCABULARY.objects[i] for i in predictions.label_indices]
    for item, scores in zip(graph.objects, predictions.attribute_scores, strict=True):
        assert item.label not in PERSONS or set(item.attributes) <= {"smiling"}
        selected_scores = [scores[ATTRIBUTES.index(name)] for name in item.attributes]
        assert selected_scores == sorted(selected_scores, reverse=True)[:3]


def test_confident_object_is_kept_without_a_relation():
    predictions = next(p for p in map(create_predictions, range(100)) if len(p.boxes) == 1)
    graph = build_features(predictions._replace(object_scores=np.array([0.9]))).graph
    assert graph.object_scores.tolist() == [0.9] and not graph.predicates


@given(SEEDS)
def test_terms_of_selected_predicates_equal_those_of_all(seed):
    predictions, columns = create_predictions(seed), np.array([1, 4])
    labels = [VOCABULARY.objects[index] for index in predictions.label_indices]
    arguments = labels, predictions, predictions.object_scores
    all_terms = POSTPROCESSOR.filter.list_relation_terms(*arguments)
    for name, actual in POSTPROCESSOR.filter.list_relation_terms(*arguments, columns).items():
        expected = np.broadcast_to(all_terms[name], predictions.predicate_scores.shape)[:, columns]
        np.testing.assert_array_equal(np.broadcast_to(actual, expected.shape), expected, name)
