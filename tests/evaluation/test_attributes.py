"""Attribute recall and precision on cases with known values."""

import pytest
from evaluation.cases import (
    OBJECTS,
    RIDE,
    A,
    C,
    compute_metrics,
    make_prediction,
    make_truth,
    run_evaluation,
)

from relscene.evaluation import as_html, as_text

TRUTH = make_truth(RIDE, attributes=[["young", "smiling"], ["grey"], [], ["wet"]])
# The hat is unannotated and the dog is not detected, so neither counts.
PREDICTION = make_prediction(
    RIDE,
    objects=[*OBJECTS[:3], ("dog", C)],
    attributes=[["Young", "tall", "standing"], ["gray", "large"], ["red"], ["wet"]],
)


def test_attributes_are_scored_on_matched_annotated_objects():
    result = run_evaluation(TRUTH, PREDICTION, resamples=100)
    assert result.metrics["attribute-recall"] == pytest.approx(100 * 2 / 3)
    assert result.to_dict()["intervals"]["attribute-precision"] == pytest.approx([40, 40])
    assert all("attribute-precision" in render(result) for render in (as_text, as_html))


def test_metrics_are_absent_without_true_attributes():
    assert "attribute" not in as_text(run_evaluation(make_truth(RIDE), PREDICTION)).lower()


def test_prediction_without_attributes_scores_zero():
    metrics = compute_metrics(TRUTH, make_prediction(RIDE), resamples=100)
    assert (metrics["attribute-recall"], metrics["attribute-precision"]) == (0, 0)


@pytest.mark.parametrize(("merge", "expected"), [(False, 25), (True, 50)])
def test_only_the_best_duplicate_counts_unless_merged(merge, expected):
    attributes = [["young"], [], [], [], ["smiling"]]
    predicted = make_prediction(RIDE, objects=[*OBJECTS, ("person", A)], attributes=attributes)
    assert compute_metrics(TRUTH, predicted, merge_duplicates=merge)["attribute-recall"] == expected
