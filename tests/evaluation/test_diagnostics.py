"""The warnings of a report, and the causes of its false negatives."""

import tracemalloc

import numpy as np
import pytest
from evaluation.cases import (
    NEAR,
    OBJECTS,
    RIDE,
    WEAR,
    A,
    B,
    C,
    make_prediction,
    make_truth,
    run_evaluation,
    shift_box,
)

from relscene.evaluation import as_text
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

BOXES = np.array(
    [[60, 300, 160, 420], [200, 260, 330, 400], [420, 40, 520, 130], [600, 90, 800, 600]]
)
TRUTH = make_truth(RIDE, WEAR, width=800, height=600).replace(boxes=BOXES)
PREDICTION = make_prediction(RIDE, (0, "on", 1), WEAR, NEAR, width=800, height=600).replace(
    boxes=BOXES + 8
)


def collect_warnings(true=TRUTH, predicted=PREDICTION, **options):
    return "\n".join(run_evaluation(true, predicted, **{"ks": [3]} | options).warnings)


def test_valid_predictions_produce_no_warning():
    assert collect_warnings() == ""
    assert collect_warnings(predicted=PREDICTION.replace(boxes=BOXES), task="predcls") == ""


def test_unknown_predicates_zero_recall_but_not_map():
    result = run_evaluation(TRUTH, PREDICTION.replace(predicates=["1", "2", "3", "4"]), ks=[3])
    assert (result.metrics["ng-R@3"], result.metrics["mAP"]) == (0, 100)
    [warning] = result.warnings
    assert "predicates do not match: the predictions have '1', '2'" in warning
    assert "never 'ride', 'wear'" in warning


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "a.png"}, "the predictions have a.png and the truth has a.jpg"),
        ({"labels": list("1234")}, "Some labels do not match: the predictions have '1'"),
        ({"labels": ["person", "horse", "hat", "zebra"]}, "'zebra', which the truth lacks"),
        ({"labels": ["horse", "hat", "dog", "person"]}, "The boxes match but their labels do not"),
        ({"boxes": BOXES / [800, 600, 800, 600]}, "fractions of the image's size"),
        ({"boxes": BOXES[:, [1, 0, 3, 2]]}, "[y1, x1, y2, x2]"),
        ({"boxes": BOXES * 0.5}, "pixels of a resized image"),
        ({"boxes": BOXES + 5000}, "The coordinates do not match: in a sample, 0%"),
        ({"width": 400, "height": 300}, "true image size (1): a.jpg (400x300, not 800x600)"),
        ({"width": 600, "height": 800}, "EXIF rotation (1): a.jpg (600x800, not 800x600)"),
        ({"boxes": BOXES}, "The predicted boxes equal the true boxes"),
        ({"predicates": ["riding", "on", "wear", "near"]}, "'riding' as 'ride'"),
        ({"relation_scores": None}, "ranked in the order given (1 of 1 images)"),
        ({"relation_scores": [1, 2, 3, 4]}, "not listed best first"),
        ({"object_scores": None}, "tie in mAP"),
    ],
)
def test_warning_names_the_cause(changes, message):
    assert message in collect_warnings(predicted=PREDICTION.replace(**changes))


def test_xywh_boxes_are_detected():
    true = make_truth(
        RIDE, objects=[("person", [100, 100, 220, 220]), ("horse", [200, 150, 420, 330])]
    )
    predicted = make_prediction(
        RIDE, objects=[("person", [100, 100, 120, 120]), ("horse", [200, 150, 220, 180])]
    )
    assert "[x, y, width, height]" in collect_warnings(true, predicted)


def test_normalized_true_boxes_are_detected():
    assert "scores mean nothing" in collect_warnings(
        *(g.replace(boxes=BOXES / 800) for g in (TRUTH, PREDICTION))
    )


def test_missing_and_extra_images_are_counted():
    text = collect_warnings(
        [TRUTH, TRUTH.replace(image="b.jpg")], [PREDICTION, PREDICTION.replace(image="c.jpg")]
    )
    assert "count as 0 (1 of 2): b.jpg" in text
    assert "truth lacks are not scored (1)" in text


def test_predictions_inconsistent_with_task():
    with_true_boxes = PREDICTION.replace(boxes=BOXES)
    relabeled, true_pairs = (
        with_true_boxes.replace(labels=["person"] * 4),
        with_true_boxes.keep_relations([0, 1, 2]),
    )
    assert "the true boxes, but" in collect_warnings(task="sgcls")
    assert "the true labels, but" in collect_warnings(predicted=relabeled, task="predcls")
    assert "the true pairs, but" in collect_warnings(predicted=with_true_boxes, task="predicate")
    assert "too high for PredCls" in collect_warnings(predicted=true_pairs, task="predcls")
    assert collect_warnings(predicted=true_pairs, task="predicate") == ""


def test_short_or_constrained_rankings():
    text = collect_warnings(predicted=PREDICTION.keep_relations([0, 2]), ks=[50])
    assert "has 2 of the 50 relations" in text
    assert "ng- metrics equal" in text


def test_duplicate_boxes_warn_unless_merged():
    predicted = make_prediction(
        (0, "on", 1), (4, "ride", 1), objects=[*OBJECTS, ("person", shift_box(A, 2))]
    )
    assert "50% of the predicted pairs repeat" in collect_warnings(make_truth(RIDE), predicted)
    assert "duplicate" not in collect_warnings(make_truth(RIDE), predicted, merge_duplicates=True)


@pytest.mark.parametrize(
    ("predicted", "cause"),
    [
        (make_prediction(WEAR, NEAR, RIDE), "correct, but ranked 3"),
        (make_prediction((0, "sit on", 1), RIDE), 'predicted as "sitting on"'),
        (make_prediction(WEAR), "both objects detected, but not related"),
        (make_prediction(RIDE, objects=[("person", A), ("horse", C)]), "no box on horse.1"),
        (make_prediction(RIDE, objects=[("person", A), ("cow", B)]), 'horse.1 labeled "cow"'),
        (make_prediction(objects=[]), "no box on person.1"),
    ],
)
def test_false_negative_cause(predicted, cause):
    [example] = run_evaluation(make_truth(RIDE), predicted, ks=[2]).error_examples
    assert example.causes == {0: cause}


def test_false_negative_due_to_one_to_one_assignment():
    [example] = run_evaluation(
        make_truth(RIDE, RIDE), make_prediction(RIDE), protocol="vrd"
    ).error_examples
    assert example.causes == {1: "its match was assigned to another true relation"}


def test_error_examples_are_the_six_worst_images():
    true = [make_truth(RIDE, *[WEAR] * count, image=str(count)) for count in range(9)]
    predicted = [make_prediction(RIDE, image=graph.image) for graph in true]
    assert [
        example.truth.image for example in run_evaluation(true, predicted).error_examples
    ] == list("876543")
    assert run_evaluation(true[0], predicted[0]).error_examples == []


@pytest.mark.parametrize(
    ("boxes", "box_format"),
    [(BOXES / [800, 600, 800, 600], "fractions"), (BOXES[:, [1, 0, 3, 2]], "[y1, x1, y2, x2]")],
)
def test_box_format_is_checked_in_every_image(boxes, box_format):
    names = [f"{index}.jpg" for index in range(100)]
    predicted = [PREDICTION.replace(image=name) for name in names]
    predicted[97:] = [graph.replace(boxes=boxes) for graph in predicted[97:]]
    text = collect_warnings([TRUTH.replace(image=name) for name in names], predicted)
    assert box_format in text and "in 3 of 100 images (97.jpg, 98.jpg" in text


def test_one_respelled_predicate_is_reported():
    true = TRUTH.keep_relations([0] * 9 + [1])
    result = run_evaluation(true, PREDICTION.replace(predicates=["ride", "ride", "has on", "ride"]))
    assert "have 'has on', which the truth lacks, and never 'wear'" in result.warnings[0]
    assert result.to_dict()["unknown_names"] == {"labels": {}, "predicates": {"has on": 1}}


def test_unknown_predicates_are_listed_and_warn_against_a_declared_vocabulary():
    assert "2 predicted but not in the truth: 'on'" in as_text(run_evaluation(TRUTH, PREDICTION))
    vocabulary = Vocabulary([], ["ride", "wear", "near"])
    assert "have 'on', which the truth lacks. " in collect_warnings(vocabulary=vocabulary)


def test_memory_is_linear_in_the_size_of_one_image():
    count = 3000
    corners = np.random.default_rng(0).uniform(0, 5000, (count, 2))
    boxes, pairs = np.hstack([corners, corners + 50]), np.arange(2 * count).reshape(-1, 2) % count
    true = SceneGraph(["cup"] * count, boxes, pairs, ["on"] * count, image="a.jpg")
    tracemalloc.start()
    result = run_evaluation(true, true)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.error_examples[0].false_negative_count == count - 200
    assert peak_bytes < 30e6  # one count x count matrix of float64 takes 72e6


def test_unknown_names_in_the_unseen_list_are_reported():
    unseen = [("person", "wear", "hat."), ("Person", "riding", "horse")]
    assert collect_warnings(unseen=iter(unseen)).endswith("that the truth lacks: 'hat.'.")
