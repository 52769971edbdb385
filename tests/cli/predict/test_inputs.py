"""The arguments, images and supplied objects of ``relscene predict``."""

import shutil
from pathlib import Path

import pytest
from predict_files import IMAGE_NAMES, read_image_names, read_tree, read_widths

from relscene import SceneGraph, read_graphs, write_graphs


@pytest.mark.parametrize("name", ["objects.jsonl", "objects.csv", "objects.json"])
def test_objects_are_read_from_any_prediction_format(cli, name):
    cli("predict", "images/a.jpg", "images/nested", "--out", name)
    result = cli("predict", "images", "--objects", name, "--out", "out.jsonl")
    assert read_widths("out.jsonl") == [("images/a.jpg", 9), ("images/nested/a.jpg", 11)]
    assert next(read_graphs("out.jsonl")).attributes == (("red",), ())
    assert result.returncode == 1 and f"a.png: {name} has no graph" in result.stderr


def test_objects_of_another_directory_or_size_are_rejected(cli):
    graph = SceneGraph(["mug"], [[0, 0, 4, 4]], image="other/a.png")
    write_graphs("objects.jsonl", [graph, graph.replace(image="B.JPG", width=80, height=60)])
    command = "predict", "images/a.png", "images/B.JPG", "--objects", "objects.jsonl"
    result = cli(*command)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--ignore-directories" in result.stderr and "records 80 x 60" in result.stderr
    assert "mug" in cli(*command, "--ignore-directories").stdout


def test_damaged_images_are_reported_and_other_files_counted(cli, image_directory):
    (image_directory / "notes.txt").write_text("not an image")
    (image_directory / "a-truncated.jpg").write_bytes((image_directory / "a.jpg").read_bytes()[:90])
    result = cli("predict", image_directory, "missing.jpg", "--out", "out.jsonl")
    assert result.returncode == 1 and read_image_names("out.jsonl") == IMAGE_NAMES
    assert "images/a-truncated.jpg: damaged" in result.stderr and "missing.jpg" in result.stderr
    assert "1 skipped" in result.stderr


def test_inputs_and_outputs_are_disjoint(cli, fake_model, fast_drawing):
    original = read_tree()
    result = cli("predict", "images", "--out", "images/a.jpg", "--format", "jsonl", "--overwrite")
    assert result.returncode == 2 and "is an input" in result.stderr
    for _ in range(2):
        assert cli("predict", "images", "--draw", "images").returncode == 0
    assert read_tree().items() > original.items()
    assert (len(read_tree()), fake_model.call_count) == (8, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "large.ppm"], "limit of 128 megapixels"),
        (["search", "index.db", "--add", "large.ppm"], "limit of 128 megapixels"),
        (["refer", "large.ppm", "cup on table"], "limit of 128 megapixels"),
        (["predict", "invalid.mp4"], "not a video"),
    ],
)
def test_invalid_input_is_rejected_before_the_model_loads(cli, monkeypatch, arguments, message):
    Path("large.ppm").write_bytes(b"P6 12000 12000 255\n")
    Path("invalid.mp4").write_text("text")
    for target in ("relscene.load", "relscene.bulk.model_spec.ModelSpec.load_model"):
        monkeypatch.setattr(target, lambda *_, **__: pytest.fail("the model was loaded"))
    result = cli(*arguments)
    assert result.returncode == 1 and message in result.stderr


def test_format_limits_are_checked_before_prediction(cli, fake_model):
    for index in range(200):
        Path(f"images/{index}.jpg").touch()
    for format in ("svg", "html"):
        result = cli("predict", "images", "--format", format)
        assert result.returncode == 2 and "images, not 204" in result.stderr
    shutil.copy("images/a.jpg", " a.jpg")
    result = cli("predict", " a.jpg", "images/a.png", "--out", "out.csv")
    assert result.returncode == 1 and "cannot hold this name" in result.stderr
    assert fake_model.call_count == 1 and "a.png" in Path("out.csv").read_text()


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--out", "graph.png"], 2, "ends in .jsonl"),
        (["--out", "images"], 2, "is a directory"),
        (["--threshold", "5"], 2, "from 0 to 1"),
        (["--model", "nothing"], 2, "nothing"),
        (["empty"], 1, "empty: no images"),
    ],
)
def test_invalid_arguments_are_reported(cli, arguments, exit_code, message):
    Path("empty").mkdir()
    result = cli("predict", "images", *arguments)
    assert result.returncode == exit_code and message in result.stderr
