"""Recall on cases with known values."""

import pytest
from evaluation.cases import (
    NEAR,
    OBJECTS,
    RIDE,
    WEAR,
    A,
    B,
    compute_metrics,
    make_prediction,
    make_truth,
    run_evaluation,
    shift_box,
)

from relscene.errors import DataError, UsageError
from relscene.structures.vocabulary import Vocabulary

# One hit of one in the first image, and one of three in the second.
TRUTH = [make_truth(RIDE), make_truth(RIDE, WEAR, NEAR, image="b.jpg")]
PREDICTED = [make_prediction(RIDE), make_prediction(WEAR, image="b.jpg")]


@pytest.mark.parametrize(
    ("protocol", "expected"), [("vg", (1 + 1 / 3) / 2), ("vrd", 2 / 4), ("open-images", 2 / 4)]
)
def test_recall_is_averaged_or_pooled(protocol, expected):
    assert compute_metrics(TRUTH, PREDICTED, protocol=protocol)["R@50"] == pytest.approx(
        100 * expected
    )


def test_mean_recall_f_and_per_predicate_recall():
    result = run_evaluation(TRUTH, PREDICTED)
    rows = [(row.name, row.relations, row.metrics["R@50"]) for row in result.predicates]
    assert rows == [("ride", 2, 50), ("near", 1, 0), ("wear", 1, 100)]
    assert result.metrics["mR@50"] == pytest.approx(50)
    assert result.metrics["F@50"] == pytest.approx(100 * 2 * (2 / 3) * (1 / 2) / (2 / 3 + 1 / 2))
    assert (result.divisor, result.divides_by_vocabulary) == (3, False)


def test_mean_recall_divides_by_vocabulary_size():
    vocabulary = Vocabulary([], ["on", "wear", "under", "ride", "near"])
    result = run_evaluation(TRUTH, PREDICTED, vocabulary=vocabulary)
    assert result.metrics["mR@50"] == pytest.approx(150 / 5)
    assert (result.divisor, result.divides_by_vocabulary) == (5, True)


def test_vocabulary_without_a_true_predicate_is_rejected():
    with pytest.raises(DataError, match=r"b\.jpg has the predicate 'near'"):
        run_evaluation(TRUTH, PREDICTED, vocabulary=Vocabulary([], ["ride", "wear"]))


def test_all_predicates_share_one_top_k():
    assert (
        compute_metrics(make_truth(RIDE, WEAR), make_prediction(RIDE, WEAR), ks=[1])["mR@1"] == 50
    )


def test_constraint_keeps_best_predicate_per_ordered_pair():
    reverse = (1, "carry", 0)
    actual = compute_metrics(
        make_truth(RIDE, reverse), make_prediction((0, "on", 1), RIDE, reverse), ks=[2, 3]
    )
    assert [actual[name] for name in ("R@2", "R@3", "ng-R@2", "ng-R@3")] == [50, 50, 50, 100]


def test_open_images_keeps_two_predicates_and_applies_threshold():
    true = make_truth(RIDE, (0, "on", 1), (0, "near", 1), WEAR)
    predicted = make_prediction(
        *(r[:3] for r in true.relations), relation_scores=[0.9, 0.8, 0.7, 1e-5]
    )
    actual = compute_metrics(true, predicted, protocol="open-images")
    assert (actual["R@50"], actual["ng-R@50"]) == (50, 75)


def test_ranking_is_by_score_then_input_order():
    def compute_recall_at_1(scores):
        return compute_metrics(
            make_truth(RIDE), make_prediction(WEAR, RIDE, relation_scores=scores), ks=[1]
        )["R@1"]

    assert [
        compute_recall_at_1([0.1, 0.9]),
        compute_recall_at_1([0.5, 0.5]),
        compute_recall_at_1(None),
        compute_recall_at_1([-3, -1]),
    ] == [100, 0, 0, 100]


def test_k_may_exceed_100():
    others = [(0, f"other {index}", 2) for index in range(120)]
    actual = compute_metrics(make_truth(RIDE), make_prediction(*others, RIDE), ks=[120, 121])
    assert (actual["ng-R@120"], actual["ng-R@121"]) == (0, 100)


@pytest.mark.parametrize(("right", "expected"), [(49, 100), (48, 0)])
def test_match_requires_inclusive_iou_of_half(right, expected):
    predicted = make_prediction(RIDE, objects=[("person", [0, 10, right, 109]), ("horse", B)])
    assert compute_metrics(make_truth(RIDE), predicted)["R@50"] == expected


def test_match_requires_all_names_and_direction():
    wrong = [
        make_prediction((0, "on", 1)),
        make_prediction((1, "ride", 0)),
        make_prediction(RIDE, objects=[("dog", A), ("horse", B)]),
        make_prediction(RIDE, objects=[("person", A), ("zebra", B)]),
    ]
    assert [compute_metrics(make_truth(RIDE), predicted)["ng-R@50"] for predicted in wrong] == [
        0
    ] * 4


def test_aliases_match_unless_vocabulary_has_both():
    true = make_truth(RIDE, objects=[("person", A), ("bike", B)])
    predicted = make_prediction((0, "riding", 1), objects=[("Person", A), ("bicycle", B)])
    assert compute_metrics(true, predicted)["R@50"] == 100
    distinct = Vocabulary([], ["wearing", "wears"])
    assert (
        compute_metrics(
            make_truth((0, "wearing", 2)), make_prediction((0, "wears", 2)), vocabulary=distinct
        )["R@50"]
        == 0
    )


@pytest.mark.parametrize(("protocol", "expected"), [("vg", 100), ("vrd", 50)])
def test_duplicate_targets_depend_on_protocol(protocol, expected):
    assert (
        compute_metrics(make_truth(RIDE, RIDE), make_prediction(RIDE), protocol=protocol)["R@50"]
        == expected
    )


def test_vrd_assigns_unmatched_target_of_highest_iou():
    def make_riders(make_graph, *shifts):
        objects = [("horse", B), *(("person", shift_box(A, shift)) for shift in shifts)]
        return make_graph((1, "ride", 0), (2, "ride", 0), objects=objects)

    # The first prediction matches both riders and takes the one at 30, the second's only match.
    assert (
        compute_metrics(
            make_riders(make_truth, 0, 30), make_riders(make_prediction, 20, 50), protocol="vrd"
        )["R@50"]
        == 50
    )
    assert (
        compute_metrics(
            make_riders(make_truth, 0, 30), make_riders(make_prediction, 50, 20), protocol="vrd"
        )["R@50"]
        == 100
    )


def test_phrase_detection_compares_union_boxes():
    swapped = make_prediction(RIDE, objects=[("person", B), ("horse", A)])
    actual = [
        compute_metrics(make_truth(RIDE), swapped, protocol="vrd", task=t)
        for t in ("phrase", "sgdet")
    ]
    assert [result["R@50"] for result in actual] == [100, 0]


def test_zero_shot_recall_counts_unseen_triplets():
    seen = [
        make_truth(RIDE, (1, "near", 3))
    ]  # "horse near dog" does not make "dog near horse" seen
    result = run_evaluation(TRUTH, PREDICTED, seen=seen)
    assert (result.zero_shot_relations, result.metrics["zR@50"]) == (2, 50)
    assert compute_metrics(TRUTH, PREDICTED, unseen=[("person", "wear", "hat")])["zR@50"] == 100
    assert "zR@50" not in compute_metrics(TRUTH, PREDICTED)
    assert "zR@50" not in compute_metrics(TRUTH, PREDICTED, seen=TRUTH)


def test_zero_shot_does_not_filter_predictions():
    assert (
        compute_metrics(
            make_truth(RIDE, WEAR), make_prediction(RIDE, WEAR), seen=[make_truth(RIDE)], ks=[1]
        )["zR@1"]
        == 0
    )


def test_groups_follow_training_counts():
    actual = compute_metrics(TRUTH, PREDICTED, seen=[make_truth(*[RIDE] * 989, *[WEAR] * 10, NEAR)])
    assert [actual[f"{group}-mR@50"] for group in ("head", "body", "tail")] == [50, 100, 0]


def test_explicit_groups():
    actual = compute_metrics(
        TRUTH, PREDICTED, groups={"head": ["ride", "wearing"], "tail": ["near", "on"]}
    )
    assert (actual["head-mR@50"], actual["tail-mR@50"]) == (75, 0)
    assert "body-mR@50" not in actual


@pytest.mark.parametrize("protocol", ["vg", "vrd", "open-images"])
def test_missing_prediction_counts_as_zero(protocol):
    true = [make_truth(RIDE), make_truth(RIDE, image="b.jpg")]
    result = run_evaluation(
        true, make_prediction(RIDE), protocol=protocol, unseen=[("person", "ride", "horse")]
    )
    assert result.metrics == pytest.approx(dict.fromkeys(result.metrics, 50))
    assert (result.images, result.missing_predictions) == (2, ["b.jpg"])


@pytest.mark.parametrize("objects", [[], OBJECTS[:1]])
def test_prediction_without_relations_is_scored(objects):
    actual = compute_metrics(
        make_truth(RIDE),
        make_prediction(objects=objects),
        protocol="open-images",
        merge_duplicates=True,
    )
    assert (actual["score"], actual["object-recall"]) == (0, 25 * len(objects))


def test_images_without_true_relations_are_not_scored():
    result = run_evaluation(
        [make_truth(image="b.jpg"), make_truth(RIDE)],
        [make_prediction(RIDE, image="b.jpg"), make_prediction(RIDE)],
    )
    assert (result.images, result.images_without_relations, result.metrics["R@50"]) == (1, 1, 100)
    with pytest.raises(DataError, match="no image has a relation"):
        run_evaluation(make_truth(), make_prediction(RIDE))


@pytest.mark.parametrize(
    ("label", "shift", "merged"), [("person", 17, 0), ("Person", 0, 0), ("person", 18, 100)]
)
def test_merging_prevents_bypassing_the_constraint(label, shift, merged):
    predicted = make_prediction(
        (0, "on", 1), (4, "ride", 1), objects=[*OBJECTS, (label, shift_box(A, shift))]
    )
    assert compute_metrics(make_truth(RIDE), predicted)["R@50"] == 100
    actual = compute_metrics(make_truth(RIDE), predicted, merge_duplicates=True)
    assert (actual["R@50"], actual["ng-R@50"]) == (merged, 100)


def test_merging_rejects_too_many_boxes():
    with pytest.raises(DataError, match=r"a\.jpg has 3,004 boxes.*at most 3,000"):
        run_evaluation(
            make_truth(RIDE), make_prediction(objects=OBJECTS * 751), merge_duplicates=True
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "detect"}, "unknown task 'detect'; choose from sgdet"),
        ({"protocol": "coco"}, "unknown protocol 'coco'; choose from vg"),
        ({"protocol": "open-images", "task": "phrase"}, "wmAP_phr"),
        ({"ks": []}, "each K"),
        ({"ks": [0]}, "each K"),
        ({"resamples": 5}, "resamples must be from 100"),
        ({"seed": -1}, "seed"),
        ({"seen": [make_truth((0, "on", 1))]}, "none of the truth's predicates"),
        ({"groups": {"middle": []}}, "unknown group 'middle'"),
        ({"groups": {"head": ["ride", "wear"]}}, "lack the predicate 'near'"),
        ({"groups": {"head": ["ride"], "tail": ["ride"]}}, "'ride' in head and in tail"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        run_evaluation(TRUTH, PREDICTED, **options)


def test_predictions_are_rescaled_to_the_true_size():
    true = make_truth(RIDE, width=800, height=200)
    resized = make_prediction(RIDE, width=400, height=400)
    resized = resized.replace(boxes=resized.boxes * [0.5, 2, 0.5, 2])
    assert compute_metrics(true, resized) == compute_metrics(true, make_prediction(RIDE))
    assert compute_metrics(true, make_prediction(RIDE, width=200, height=800))["R@50"] == 100
