"""``relscene predict`` resumes its output, and never loses an earlier result."""

import gc
import gzip
import json
import shutil
import stat
from pathlib import Path

import pytest
from fake_model import read_fake_checkpoint
from PIL import Image
from predict_files import IMAGE_NAMES, read_image_names, read_tree, read_widths, save_image

from relscene import SceneGraph, read_graphs, write_graphs
from relscene.bulk import sources
from relscene.bulk.model_spec import ModelSpec
from relscene.filesystem import hash_file, lock_output


def test_stored_fingerprints_are_stable(cli):
    """Version 1 graph files hold these values, and resume only if they are reproduced."""
    write_graphs("objects.jsonl", [SceneGraph(["mug"], [[0, 0, 4, 4]], image="a.png")])
    command = "predict", "images/a.png", "--model", "sgtr", "--top", 15, "--threshold", 0.2
    for options, expected in [
        ((), "sgtr-6d61f3d4"),
        (("--logit-adjust", 0.5, "--stage", "rough", "--threads", 1), "sgtr-0dcf0e6d"),
        (("--objects", "objects.jsonl"), "sgtr-aa635d7a"),
    ]:
        cli(*command, *options, "--out", "out.jsonl", "--overwrite")
        record = json.loads(Path("out.jsonl").read_text())
        assert record["made_by"] == expected
        assert record["photo_hash"] == hash_file(Path("images/a.png"))[:12]


def test_default_threshold_is_resolved_before_fingerprinting(cli, monkeypatch):
    checkpoint = read_fake_checkpoint("default")
    checkpoint.metadata.default_threshold = 0.7
    monkeypatch.setattr("relscene.bulk.model_spec.read_checkpoint", lambda _: checkpoint)
    command = "predict", "images/a.png", "--out", "out.jsonl"
    cli(*command)
    assert "done already" in cli(*command, "--threshold", 0.7).stderr
    assert cli(*command, "--threshold", 0.2).returncode != 0


def test_further_model_options_change_fingerprint():
    options = [{}, {"names": None, "threads": 2}, {"names": ("cat",)}, {"names": ("dog",)}]
    fingerprints = [ModelSpec.from_options("sgtr", **o).compute_fingerprint() for o in options]
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3


@pytest.mark.parametrize("name", ["out.jsonl", "new/out.jsonl.gz"])
def test_interrupted_run_resumes(cli, fake_model, image_directory, name, fast_drawing):
    fake_model.interrupt_after(2)
    assert cli("predict", image_directory, "--out", name).returncode == 130
    with open(name.replace(".gz", ".gz.part"), "a") as file:
        file.write('{"version":1,"image":"images/a.p')
    result = cli("predict", image_directory.absolute(), "--out", name, "--draw", "drawn")
    assert result.returncode == 0 and "2 of 4 images are done" in result.stderr
    assert cli("predict", image_directory, "--out", name).returncode == 0
    paths = [Path(name).parent.joinpath(image).resolve() for image in read_image_names(name)]
    assert paths == [Path(image).resolve() for image in IMAGE_NAMES]
    assert (fake_model.call_count, len(read_tree("drawn"))) == (4, 4)
    assert {graph.attributes for graph in read_graphs(name)} == {(("red",), ())}
    assert len(read_tree()) == 9


@pytest.mark.parametrize("is_buffered", [True, False])
def test_image_replaced_during_prediction_is_predicted_again(
    cli, fake_model, monkeypatch, is_buffered
):
    if not is_buffered:
        monkeypatch.setattr(sources, "_MAX_BUFFERED_BYTES", 10)
    fake_model.hooks[0] = lambda: save_image("images/a.png", 30)
    result = cli("predict", "images/a.png", "--out", "out.jsonl")
    assert result.returncode == (0 if is_buffered else 1)
    cli("predict", "images/a.png", "--out", "out.jsonl")
    assert read_widths("out.jsonl") == [("images/a.png", 30)]


def test_image_deleted_during_prediction_does_not_abort_run(cli, fake_model, fast_drawing):
    fake_model.hooks[1] = Path("images/a.jpg").unlink
    result = cli("predict", "images", "--out", "out.jsonl", "--draw", "drawn")
    assert read_image_names("out.jsonl") == IMAGE_NAMES
    assert "a.jpg: No such file" in result.stderr and len(read_tree("drawn")) == 3


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_resume_reflects_replaced_renamed_deleted_and_damaged_images(
    cli, fake_model, name, fast_drawing
):
    command = "predict", "images", "--out", name, "--draw", "drawn"
    cli(*command)
    Path(name).chmod(0o600)
    save_image("images/B.JPG", 30)
    Path("images/a.jpg").rename("images/renamed.jpg")
    Path("images/a.png").write_text("damaged")
    shutil.rmtree("images/nested")
    result = cli(*command)
    assert read_widths(name) == [("images/B.JPG", 30), ("images/renamed.jpg", 9)]
    assert result.returncode == 1 and fake_model.call_count == 5
    widths = {path.name: Image.open(path).width for path in read_tree("drawn")}
    assert widths == {"B.graph.png": 30, "renamed.graph.png": 9}
    assert read_image_names(f"{name}.deleted") == ["images/nested/a.jpg"]
    assert f"{name}.deleted" in result.stderr
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path().glob("out*")} == {0o600}


def test_visualization_from_before_a_change_is_redrawn(cli, fast_drawing):
    command = "predict", "images/a.png", "--out", "out.jsonl"
    cli(*command, "--draw", "drawn")
    save_image("images/a.png", 30)
    cli(*command)
    cli(*command, "--draw", "drawn")
    assert Image.open("drawn/a.graph.png").width == 30


def test_missing_images_outside_sources_are_kept_and_reported(cli):
    cli("predict", "images", "--out", "out.jsonl")
    Path("images/a.png").unlink()
    result = cli("predict", "images/nested", "--out", "out.jsonl")
    assert read_image_names("out.jsonl") == IMAGE_NAMES
    assert "a.png: not found" in result.stderr


def test_moved_output_keeps_graphs_under_new_paths(cli, fake_model):
    cli("predict", "images", "--out", "out.jsonl")
    Path("moved").mkdir()
    Path("out.jsonl").rename("moved/out.jsonl")
    assert cli("predict", "images", "--out", "moved/out.jsonl").returncode == 0
    assert read_image_names("moved/out.jsonl") == [f"../{name}" for name in IMAGE_NAMES]
    assert fake_model.call_count == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_output_saved_by_an_editor_resumes(cli, fake_model, encoding):
    cli("predict", *IMAGE_NAMES[:2], "--out", "out.jsonl")
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().strip(), encoding, newline="\r\n")
    assert cli("predict", "images", "--out", "out.jsonl").returncode == 0
    assert (read_image_names("out.jsonl"), fake_model.call_count) == (IMAGE_NAMES, 4)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.txt"])
@pytest.mark.parametrize(
    "existing",
    [
        ("--top", 3),
        ("--model", "sgtr"),
        b'{"version":1,"image":"a.jpg","objects":[]}\n',
        b'{"version":1,"image":"a.jpg","objects":[{"label":"cup","box":[1,2,3,4]},]}',
        b'{"version":1,"image":"a.jpg","objects":[{"label":"cup","box":[1,2,3,4]}]',
        b"notes",
    ],
)
def test_foreign_output_is_replaced_only_with_overwrite(cli, name, existing):
    if isinstance(existing, bytes):
        Path(name).write_bytes(gzip.compress(existing) if name.endswith(".gz") else existing)
    else:
        cli("predict", "images/a.jpg", "--out", name, *existing)
    Path(name).chmod(0o600)
    original = read_tree()
    result = cli("predict", "images", "--out", name)
    assert result.returncode == 2 and "--overwrite" in result.stderr
    assert read_tree() == original
    assert cli("predict", "images", "--out", name, "--overwrite").returncode == 0
    assert Path(name).read_bytes() != original[Path(name)]
    assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600


def test_malformed_last_line_is_not_taken_for_an_interrupted_write(cli):
    cli("predict", "images/a.jpg", "--out", "out.jsonl")
    with open("out.jsonl", "a") as file:
        file.write('{"version":1,"image":"b.jpg","objects":[{"label":"cup","box":[1,2,3,4]},]}')
    result = cli("predict", "images", "--out", "out.jsonl")
    assert result.returncode == 2 and "line 2" in result.stderr


@pytest.mark.parametrize(
    ("option", "name"),
    [("--out", "o.jsonl"), ("--out", "o.jsonl.gz"), ("--out", "o.csv"), ("--features", "o.npz")],
)
def test_file_created_during_run_is_not_replaced(cli, fake_model, option, name):
    fake_model.hooks[0] = lambda: Path(name).write_text("concurrent result")
    result = cli("predict", "images", option, name)
    assert result.returncode == 2 and f"{name} exists" in result.stderr
    assert Path(name).read_text() == "concurrent result"


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.txt"])
def test_run_without_results_does_not_modify_output(cli, name):
    Path("empty.jpg").touch()
    command = "predict", "missing", "empty.jpg", "--out", name
    assert cli(*command).returncode == 1 and not list(Path().glob("*out*"))
    Path(name).write_text("earlier result")
    assert cli(*command, "--overwrite").returncode == 1
    assert Path(name).read_text() == "earlier result"


def test_stale_part_file_is_merged_with_compressed_output(cli, fake_model):
    cli("predict", "images/a.png", "--out", "partial.jsonl")
    save_image("images/a.png", 30)
    cli("predict", "images", "--out", "out.jsonl.gz")
    expected = read_widths("out.jsonl.gz")
    Path("partial.jsonl").rename("out.jsonl.gz.part")
    assert cli("predict", "images/a.png", "--out", "out.jsonl.gz").returncode == 0
    assert (read_widths("out.jsonl.gz"), fake_model.call_count) == (expected, 5)


def test_visualization_keeps_its_name_across_runs(cli, fast_drawing):
    Path("drawn").mkdir()
    Path("drawn/B.graph.png").write_text("a user's file")
    save_image(f"images/{'long' * 62}.png", 2)
    cli("predict", "images/nested", "--draw", "drawn")
    original = read_tree("drawn")
    for _ in range(2):
        assert cli("predict", "images", "--draw", "drawn").returncode == 0
    assert read_tree("drawn").items() > original.items() and len(read_tree("drawn")) == 6


def test_concurrent_run_is_rejected(cli):
    with lock_output(Path("out.jsonl")):
        result = cli("predict", "images", "--out", "out.jsonl")
    assert result.returncode == 2 and "another run" in result.stderr


def test_results_are_streamed_and_not_retained(cli, fake_model):
    for index in range(100):
        shutil.copy("images/a.png", f"images/{index}.png")

    def count_graphs():
        return sum(type(item) is SceneGraph for item in gc.get_objects())

    initial_count, samples = count_graphs(), []
    fake_model.hooks[99] = lambda: samples.extend([count_graphs(), Path("out.jsonl").read_text()])
    assert cli("predict", "images", "--out", "out.jsonl").returncode == 0
    assert samples[0] - initial_count < 5 and samples[1].count("\n") == 99
