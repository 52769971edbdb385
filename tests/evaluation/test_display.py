"""Precision, recall and AP of the displayed relations."""

import json

import pytest
from evaluation.cases import (
    NEAR,
    RIDE,
    WEAR,
    generate_datasets,
    make_prediction,
    make_truth,
    run_evaluation,
)
from hypothesis import given

from relscene.errors import UsageError
from relscene.evaluation import as_html, as_text, compare

TRUTH = make_truth(RIDE, WEAR)
PREDICTION = make_prediction(NEAR, RIDE, WEAR, relation_scores=[0.9, 0.5, 0.1])


@pytest.mark.parametrize(
    ("threshold", "precision", "recall", "area"),
    [(0.95, 0, 0, 0), (0.5, 50, 50, 25), (0, 200 / 3, 100, 200 / 3)],
)
def test_threshold_selects_the_displayed_relations(threshold, precision, recall, area):
    metrics = run_evaluation(TRUTH, PREDICTION, threshold=threshold).display.metrics
    assert list(metrics.values()) == pytest.approx([precision, recall, area, 200 / 3])


def test_relations_in_an_image_without_true_relations_are_false_positives():
    truth = [make_truth(objects=[], image="b.jpg"), TRUTH]
    predictions = [make_prediction(RIDE, WEAR), make_prediction(RIDE, RIDE, image="b.jpg")]
    report = run_evaluation(truth, predictions, resamples=100)
    assert report.display.metrics["relation-precision"] == pytest.approx(200 / 3)
    assert report.display.intervals["relation-precision"] == (0, 100)
    assert (report.metrics["R@50"], report.images) == (100, 1)


def test_a_models_own_output_replaces_the_threshold():
    display = run_evaluation(TRUTH, PREDICTION, displayed=[make_prediction(WEAR)]).display
    assert list(display.metrics.values()) == pytest.approx([100, 50, 50, 200 / 3])


def test_a_longer_path_match_replaces_the_relations():
    truth = TRUTH.replace(image="val/a.jpg")
    predictions = [PREDICTION, make_prediction(RIDE, image="val/a.jpg")]
    assert run_evaluation(truth, predictions).display.metrics["relation-precision"] == 100


@given(generate_datasets())
def test_recall_without_a_threshold_is_that_of_the_vrd_protocol(dataset):
    report = run_evaluation(*dataset, protocol="vrd", threshold=0)
    metrics = report.display.metrics
    assert metrics["relation-recall"] == pytest.approx(report.metrics["R@100"])
    assert metrics["relation-AP"] == metrics["ranking-AP"] <= metrics["relation-recall"] + 1e-9


def test_every_report_has_precision_and_the_sparse_labels_note():
    report = run_evaluation(TRUTH, PREDICTION, resamples=100)
    for result in (report, compare(report, report)):
        for text in (as_text(result), as_html(result), json.dumps(result.to_dict())):
            assert "relation-precision" in text and "unlabeled relation counts as false" in text


def test_a_threshold_must_be_finite():
    with pytest.raises(UsageError, match="threshold"):
        run_evaluation(TRUTH, PREDICTION, threshold=float("nan"))
