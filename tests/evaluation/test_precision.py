"""Average precision on cases with known values."""

import numpy as np
import pytest
from evaluation.cases import (
    RIDE,
    WEAR,
    A,
    B,
    C,
    D,
    compute_metrics,
    make_prediction,
    make_truth,
    run_evaluation,
)

from relscene.evaluation.precision import AveragePrecision, DetectionResults


def test_detection_map_is_area_under_precision_envelope():
    true = make_truth(RIDE, objects=[("person", A), ("person", B), ("person", C), ("dog", D)])
    # Hit, repeat, miss, hit, hit: precisions 1, 2/4 and 3/5, and the envelope lifts the second.
    predicted = make_prediction(
        objects=[("person", box) for box in (A, A, D, B, C)] + [("zebra", D)]
    )
    actual = compute_metrics(true, predicted)
    assert actual["mAP"] == pytest.approx(100 * ((1 + 3 / 5 + 3 / 5) / 3 + 0) / 2)
    assert actual["object-recall"] == 75


def test_detections_are_ranked_across_images():
    true = [make_truth((0, "by", 0), objects=[("dog", A)], image=name) for name in ("a", "b")]
    predicted = [
        make_prediction(objects=[("dog", A)], image="a", object_scores=[0.4]),
        make_prediction(objects=[("dog", B)], image="b", object_scores=[0.9]),
    ]
    assert compute_metrics(true, predicted)["mAP"] == pytest.approx(100 * (1 / 2) / 2)


def test_tasks_with_true_labels_have_no_detection_metrics():
    tasks = ["sgdet", "sgcls", "predcls", "predicate"]
    has_map = [
        "mAP" in compute_metrics(make_truth(RIDE), make_prediction(RIDE), task=task)
        for task in tasks
    ]
    assert has_map == [True, True, False, False]


def test_open_images_score():
    true = [make_truth(RIDE, WEAR), make_truth(RIDE, image="b.jpg")]
    predicted = [
        make_prediction(WEAR, RIDE, relation_scores=[0.8, 0.7]),
        make_prediction(
            RIDE, objects=[("person", B), ("horse", A)], image="b.jpg", relation_scores=[0.9]
        ),
    ]
    result = run_evaluation(true, predicted, protocol="open-images", ks=[20])
    # "ride" is two thirds of the truth. Its top prediction matches only by the union box.
    relation = 2 / 3 * 25 + 1 / 3 * 100
    assert result.predicates[0].metrics["AP_rel"] == pytest.approx(25)
    assert result.metrics["wmAP_rel"] == pytest.approx(relation)
    assert result.metrics["wmAP_phr"] == pytest.approx(100)
    assert result.metrics["score"] == pytest.approx(0.2 * 200 / 3 + 0.4 * relation + 0.4 * 100)


def test_weighted_ap_uses_100_triplets_per_image():
    wrong = [(subject, "ride", target) for subject in range(11) for target in range(11)]
    predicted = [
        make_prediction(*wrong, objects=[("dog", D)] * 11),
        make_prediction(RIDE, image="b.jpg", relation_scores=[0.001]),
    ]
    actual = compute_metrics(
        [make_truth(RIDE), make_truth(RIDE, image="b.jpg")], predicted, protocol="open-images"
    )
    assert actual["wmAP_rel"] == pytest.approx(100 * (1 / 101) / 2)


def test_weighted_ap_requires_iou_above_half():
    half = make_prediction(RIDE, objects=[("person", [0, 10, 49, 109]), ("horse", B)])
    actual = compute_metrics(make_truth(RIDE), half, protocol="open-images")
    assert (actual["R@50"], actual["wmAP_rel"]) == (100, 0)


@pytest.mark.parametrize(("count", "tolerance"), [(100, 1e-3), (4000, 0.1)])
def test_resampled_ap_equals_ap_of_sampled_images(count, tolerance):
    rng = np.random.default_rng(0)
    scores = rng.random(count)
    hits, images = rng.random(count) < scores, np.arange(count)

    def compute_precision(rows):
        classes, results = np.zeros(count, int), DetectionResults()
        results.add_rows(images, classes, scores[rows], hits[rows])
        return AveragePrecision(results, images, classes, weighted=False)

    sampled_indices = rng.integers(count, size=count)
    weights = np.bincount(sampled_indices, minlength=count)[:, None].astype(np.float32)
    [resampled] = compute_precision(images).compute_resampled(weights)
    assert resampled == pytest.approx(compute_precision(sampled_indices).value, abs=tolerance)
