from unittest.mock import patch

import pytest
from evaluation.cases import (
    NEAR,
    RIDE,
    WEAR,
    compute_metrics,
    make_prediction,
    make_truth,
    run_evaluation,
)

from relscene.errors import DataError
from relscene.evaluation import accumulator
from relscene.evaluation.image_matching import ImageMatcher


@pytest.mark.parametrize(
    ("true", "predicted"),
    [
        ("a.jpg", "/photos/a.jpg"),
        ("../val/a.jpg", "a.jpg"),
        ("val/a.jpg", "C:\\data\\val\\a.jpg"),
        ("/home/ann/val/a.jpg", "/mnt/copy/val/a.jpg"),
        ("data/val/a.jpg", "../backup/val/a.jpg"),
        ("caf\u00e9.jpg", "cafe\u0301.jpg"),
    ],
)
def test_suffixes_and_moved_trees_match(true, predicted):
    assert (
        compute_metrics(make_truth(RIDE, image=true), make_prediction(RIDE, image=predicted))[
            "R@50"
        ]
        == 100
    )


def test_repeated_file_names_match_by_directory():
    true = [make_truth(RIDE, image="day/a.jpg"), make_truth(WEAR, image="night/a.jpg")]
    predicted = [
        make_prediction(WEAR, image="/x/night/a.jpg"),
        make_prediction(NEAR, image="/x/dusk/a.jpg"),
        make_prediction(RIDE, image="/x/day/a.jpg"),
    ]
    assert compute_metrics(true, predicted)["R@50"] == 100


@pytest.mark.parametrize("batch_rows", [1, 1000])
@pytest.mark.parametrize("step", [1, -1])
def test_longest_match_wins_in_any_order(batch_rows, step):
    true, longest_match = (
        make_truth(RIDE, WEAR, image="day/a.jpg"),
        make_prediction(WEAR, image="day/a.jpg"),
    )
    predicted = [make_prediction(RIDE, image="a.jpg"), longest_match][::step]
    with patch.object(accumulator, "_BATCH_ROWS", batch_rows):
        actual = run_evaluation(true, predicted, protocol="open-images")
    expected = run_evaluation(true, longest_match, protocol="open-images")
    assert (actual.metrics, actual.error_examples) == (expected.metrics, expected.error_examples)


@pytest.mark.parametrize(
    ("true", "predicted", "message"),
    [
        (["a.jpg", "./a.jpg"], [], "listed twice"),
        (["a.jpg"], ["a.jpg", "a.jpg"], r"entry 2: a\.jpg is listed twice"),
        (["x/a.jpg", "y/a.jpg"], ["a.jpg"], "several images.*add its directory"),
        (["a.jpg"], ["x/a.jpg", "y/a.jpg"], r"x/a\.jpg and y/a\.jpg both match"),
        ([None], [], "graph 1 has no image name"),
        (["a.jpg"], [None], "entry 1 has no image name"),
    ],
)
def test_ambiguous_names_are_rejected(true, predicted, message):
    with pytest.raises(DataError, match=message):
        run_evaluation(
            [make_truth(RIDE, image=n) for n in true],
            [make_prediction(RIDE, image=n) for n in predicted],
        )


@pytest.mark.parametrize(
    ("true", "predicted"),
    [
        ("test/a.jpg", "train/a.jpg"),
        ("cam1/a.jpg", "/data/cam2/a.jpg"),
        ("/data/test/images/a.jpg", "/data/train/images/a.jpg"),
        ("cam1/rgb/a.jpg", "/data/cam2/rgb/a.jpg"),
        ("day/images/a.jpg", "night/images/a.jpg"),
    ],
)
def test_conflicting_directories_match_only_on_request(true, predicted):
    graphs = make_truth(RIDE, image=true), make_prediction(RIDE, image=predicted)
    result = run_evaluation(*graphs)
    assert (result.metrics["R@50"], result.missing_predictions) == (0, [true])
    assert all(text in result.warnings[0] for text in (true, predicted, "--ignore-directories"))
    assert compute_metrics(*graphs, ignore_directories=True)["R@50"] == 100


def test_moved_tree_with_relative_paths_matches_and_is_reported():
    true = [make_truth(RIDE, image=f"old/{name}") for name in ("day/a.jpg", "night/a.jpg")]
    result = run_evaluation(true, [g.replace(image=g.image.replace("old", "new")) for g in true])
    assert result.metrics["R@50"] == 100
    assert "moved directory tree (2), such as new/day/a.jpg" in result.warnings[0]


def test_another_reference_directory_is_not_a_moved_tree():
    matcher = ImageMatcher(["/left/rgb/a.jpg", "/right/rgb/b.jpg"], "truth", "predictions")
    assert matcher.match_image("/right/rgb/a.jpg") is None


@pytest.mark.parametrize(("content", "expected"), [("first", 0), ("second", None)])
def test_existing_files_are_compared_by_content(tmp_path, content, expected):
    for root, text in (("left", "first"), ("right", content)):
        (tmp_path / root / "rgb").mkdir(parents=True)
        (tmp_path / root / "rgb/a.jpg").write_text(text)
    matcher = ImageMatcher(["left/rgb/a.jpg"], "a", "b", base_directories=(tmp_path, tmp_path))
    assert matcher.match_image(str(tmp_path / "right/rgb/a.jpg")) == expected
