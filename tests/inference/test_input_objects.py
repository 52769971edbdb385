"""Caller-supplied boxes, with and without labels."""

import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import supervision
import torch
from untrained import two_stage

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.errors import DataError, UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.session import InferenceSession
from relscene.inference.triplets import list_all_pairs, select_plausible_pairs

CUP, TABLE, SPOON = [170, 17, 412, 305], [0, 0, 600, 400], [322, 65, 426, 328]
RIDER, HORSE = [200, 40, 300, 300], [100, 150, 420, 450]


@pytest.fixture(scope="module")
def easg():
    return relscene.load("easg-dense")


def create_boxes(count):
    corners = np.random.default_rng(0).uniform(0, 300, (count, 2))
    return np.hstack([corners, corners + 100])


def test_boxes_without_labels_are_classified(easg, image_path):
    graph = easg.predict(image_path, boxes=torch.tensor([CUP, SPOON]).float().requires_grad_())
    assert graph.labels == ("cup", "spoon") and graph.boxes.tolist() == [CUP, SPOON]


@pytest.mark.parametrize(
    ("labels", "boxes", "expected"),
    [
        (["Person", "horse"], [RIDER, HORSE], {"ride"}),
        (["woman", "pony"], [RIDER, HORSE], {"ride", "on"}),
        (["zebra", "grass"], [[100, 150, 400, 420], [0, 250, 512, 512]], {"on", "stand on", "in"}),
    ],
)
def test_labels_are_kept_and_related_by_meaning(easg, samples, labels, boxes, expected):
    graph = easg.predict(samples / "astronaut.png", boxes=np.array(boxes), labels=labels)
    assert graph.labels == tuple(labels)
    assert graph.pairs.tolist() == [[0, 1]] and graph.predicates[0] in expected


@pytest.mark.parametrize("count", [0, 1])
def test_fewer_than_two_objects_give_no_relations(tiny_model, image_path, count):
    graph = tiny_model.predict(image_path, boxes=iter([CUP] * count), top=100, threshold=0)
    assert len(graph.labels) == count and not graph.predicates


def test_300_boxes_are_scored_in_bounded_memory(easg, image_path):
    boxes = create_boxes(300)
    tracemalloc.start()
    graph = easg.predict(image_path, boxes=boxes, labels=["cup"] * 300, top=100, threshold=0)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(graph.predicates) == 100 and (graph.boxes == boxes).all()
    assert peak_bytes < 200e6


def test_chunk_size_does_not_change_the_result(untrained, image_path):
    checkpoint = read_checkpoint(untrained(two_stage()))
    chunked = replace(
        checkpoint, metadata=checkpoint.metadata.model_copy(update={"max_pair_count": 7})
    )
    expected, actual = (
        relscene.Model(each, RuntimeOptions("cpu", "torch")).features(
            image_path, boxes=create_boxes(6), top=10, threshold=0
        )
        for each in (checkpoint, chunked)
    )
    assert actual.graph.pairs.tolist() == expected.graph.pairs.tolist()
    assert np.allclose(actual.relations, expected.relations, atol=1e-5)


def test_plausible_pairs_have_near_boxes_and_high_scores():
    boxes = np.array([[0, 0, 90, 90], [80, 80, 85, 85], [91, 0, 180, 90], [900, 900, 990, 990]])

    def select_pairs(scores, count):
        return select_plausible_pairs(list_all_pairs(4), boxes, np.array(scores), count).tolist()

    assert select_pairs([1, 1, 1, 1], 4) == [[0, 1], [0, 2], [1, 0], [2, 0]]
    assert select_pairs([1, 0.1, 1, 1], 2) == [[0, 2], [2, 0]]


@pytest.mark.parametrize("label", [None, "cup"])
def test_only_filtered_output_prunes_pairs(tiny_model, image_path, monkeypatch, label):
    monkeypatch.setattr(PostProcessConfig, "candidate_count", 3)  # 24 pairs are scored
    run_graph, scored_pairs = InferenceSession.run_graph, set()

    def record_pairs(session, name, inputs):
        scored_pairs.update((a, b) for a, b in inputs["objects.pair_indices"][0].tolist() if a != b)
        return run_graph(session, name, inputs)

    def count_scored_pairs(method, box_count, **options):
        scored_pairs.clear()
        method(
            image_path,
            boxes=create_boxes(box_count),
            labels=label and [label] * box_count,
            **options,
        )
        return len(scored_pairs)

    monkeypatch.setattr(InferenceSession, "run_graph", record_pairs)
    assert count_scored_pairs(tiny_model.predict, 5) == 5 * 4
    assert count_scored_pairs(tiny_model.predict, 9) == 24
    assert count_scored_pairs(tiny_model.predict, 9, threshold=0) == 9 * 8
    assert count_scored_pairs(tiny_model.rank, 30) == 30 * 29  # 8 * BENCHMARK_TOP is 800


def test_markup_and_control_characters_in_labels_stay_text(easg, image_path):
    labels = ['"><script>alert(1)</script>', "=SUM(A1)", "人", "\x1b[2Jcup"]
    graph = easg.predict(image_path, boxes=[CUP, TABLE] * 2, labels=labels, threshold=0)
    assert graph.labels == tuple(labels)
    assert all(label in str(graph) for label in labels[:3]) and "\x1b" not in str(graph)


def test_rank_scores_only_the_given_pairs(tiny_model, image_path):
    graph = tiny_model.rank(image_path, boxes=[CUP, TABLE], labels=["cup", "hat"], pairs=[[1, 0]])
    assert np.unique(graph.pairs, axis=0).tolist() == [[1, 0]]


def test_supervision_detections_supply_names_and_confidences(tiny_model, image_path):
    def predict(confidence, **data):
        detections = supervision.Detections(
            np.float32([CUP, TABLE]), confidence=confidence, data=data
        )
        return tiny_model.predict(image_path, boxes=detections, threshold=0)

    labels, confidence = ["cup", "hat"], np.array([0.3, 0.4])
    certain, uncertain = (predict(c, class_name=np.array(labels)) for c in (None, confidence))
    assert certain == tiny_model.predict(image_path, boxes=[CUP, TABLE], labels=labels, threshold=0)
    assert uncertain.labels == tuple(labels) and uncertain.object_scores.tolist() == [0.3, 0.4]
    assert uncertain.relation_scores[0] < 0.75 * certain.relation_scores[0]
    assert (predict(confidence).object_scores < predict(None).object_scores).all()
    assert len(predict(np.array([0.0, 1.0])).labels) == 2
    assert not tiny_model.predict(image_path, boxes=supervision.Detections.empty()).labels


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"boxes": [[0.1, 0.1, 0.5, 0.9]]}, "must be in pixels"),
        ({"boxes": [[700, 0, 800, 50]]}, "lies outside"),
        ({"boxes": [[300, 300, 50, 50]]}, "object 0"),
        ({"boxes": CUP}, "4 numbers"),
        ({"boxes": [CUP], "labels": ["a", "b"]}, "2 labels for 1 boxes"),
        ({"boxes": [CUP] * 1001}, "limit of 1,000"),
        ({"labels": ["person"]}, "labels require boxes"),
        *(
            (
                {"boxes": SimpleNamespace(xyxy=[CUP, TABLE], confidence=c, data={})},
                "confidence|score",
            )
            for c in ([0.5, 87], [0.5, np.nan], [0.5])
        ),
    ],
)
def test_invalid_boxes_are_rejected_with_the_cause(tiny_model, image_path, arguments, message):
    with pytest.raises((DataError, UsageError), match=message):
        tiny_model.predict(image_path, **arguments)
