"""Property tests on random data sets, against invariants and the reference implementation."""

import subprocess
import sys
import weakref
from unittest.mock import patch

import pytest
from evaluation import reference
from evaluation.cases import (
    RIDE,
    compute_metrics,
    generate_datasets,
    make_prediction,
    make_truth,
    run_evaluation,
)
from hypothesis import given
from hypothesis import strategies as st

from relscene.evaluation import accumulator, matching

KS = (1, 3, 100)
protocols = st.sampled_from(["vg", "vrd", "open-images"])


@given(generate_datasets())
def test_protocols_match_reference_implementation(data):
    for protocol, task in [
        ("vg", "sgdet"),
        ("vrd", "sgdet"),
        ("vrd", "phrase"),
        ("open-images", "sgdet"),
    ]:
        actual = compute_metrics(*data, protocol=protocol, task=task, ks=KS)
        for prefix, k in [(prefix, k) for prefix in ("", "ng-") for k in KS]:
            expected = reference.compute_recalls(
                *data, protocol, k, constrained=not prefix, union_box=task == "phrase"
            )
            assert (actual[f"{prefix}R@{k}"], actual[f"{prefix}mR@{k}"]) == pytest.approx(expected)
    assert actual["mAP"] == pytest.approx(reference.compute_detection_map(*data))
    assert actual["wmAP_rel"] == pytest.approx(
        reference.compute_weighted_map(*data, union_box=False)
    )
    assert actual["wmAP_phr"] == pytest.approx(
        reference.compute_weighted_map(*data, union_box=True)
    )


@given(generate_datasets(), protocols, st.booleans())
def test_metrics_are_percentages_and_monotonic_in_k(data, protocol, merge):
    actual = compute_metrics(*data, protocol=protocol, ks=KS, merge_duplicates=merge)
    assert all(0 <= value <= 100 + 1e-9 for value in actual.values())
    for family in {name.partition("@")[0] for name in actual if "@" in name}:
        values = [round(actual[f"{family}@{k}"], 9) for k in KS]
        assert values == sorted(values)
    assert actual["ng-R@100"] >= actual["R@100"] - 1e-9  # no ranking here exceeds 100


@given(generate_datasets(), protocols)
def test_batch_size_and_image_order_do_not_affect_metrics(data, protocol):
    true, predicted = data
    expected = run_evaluation(true, predicted, protocol=protocol)
    with patch.object(accumulator, "_BATCH_ROWS", 1), patch.object(matching, "_CHUNK_SIZE", 2):
        assert run_evaluation(true, predicted, protocol=protocol) == expected
    assert compute_metrics(true[::-1], predicted, protocol=protocol) == pytest.approx(
        expected.metrics
    )


@given(generate_datasets(), protocols)
def test_missing_prediction_equals_empty_prediction(data, protocol):
    true, predicted = data
    empty = make_prediction(objects=[], image=true[0].image)
    without_first = compute_metrics(true, predicted[1:], protocol=protocol)
    assert without_first == compute_metrics(true, [empty, *predicted[1:]], protocol=protocol)


@given(generate_datasets())
def test_truth_scores_100_against_itself(data):
    actual = compute_metrics(data[0], data[0])
    assert [actual[name] for name in ("ng-R@20", "ng-mR@20", "object-recall")] == pytest.approx(
        [100] * 3
    )


@given(generate_datasets(), protocols)
def test_duplicate_boxes_have_no_effect_after_merging(data, protocol):
    def duplicate_boxes_per_relation(graph):
        count, endpoints = len(graph.labels), graph.pairs.ravel().tolist()
        rows = [*range(count), *endpoints]
        return graph.replace(
            labels=[graph.labels[row] for row in rows],
            boxes=graph.boxes[rows],
            object_scores=graph.object_scores[rows],
            pairs=[(count + index, count + index + 1) for index in range(0, len(endpoints), 2)],
        )

    true, predicted = data
    options = {"protocol": protocol, "ks": KS, "merge_duplicates": True}
    copied = compute_metrics(true, map(duplicate_boxes_per_relation, predicted), **options)
    assert copied == compute_metrics(true, predicted, **options)


@given(generate_datasets(), protocols)
def test_table_merging_equals_graph_merging(data, protocol):
    true, predicted = data
    actual = run_evaluation(true, predicted, protocol=protocol, ks=KS, merge_duplicates=True)
    expected = run_evaluation(
        true, [g.merge_duplicates() for g in predicted], protocol=protocol, ks=KS
    )
    assert (actual.metrics, actual.error_examples) == (expected.metrics, expected.error_examples)


def test_predictions_are_not_retained():
    names = [f"{index}.jpg" for index in range(1200)]
    template, live_arrays, counts = (
        make_prediction(*[RIDE] * 100),
        weakref.WeakValueDictionary(),
        [],
    )

    def generate_predictions():
        for name in names:
            graph = template.replace(image=name)
            live_arrays[name] = graph.boxes
            counts.append(len(live_arrays))
            yield graph

    result = run_evaluation(
        [make_truth(RIDE, image=name) for name in names], generate_predictions()
    )
    assert result.metrics["R@20"] == pytest.approx(100)
    assert max(counts) < 400
    assert not live_arrays


def test_evaluator_does_not_import_torch():
    code = "import sys, relscene.cli.evaluate; print({'torch', 'openvino'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
