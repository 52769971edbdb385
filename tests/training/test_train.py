"""``relscene train``, from a recipe to a model that predicts."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training.toy import ToyModel

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.errors import UsageError
from relscene.filesystem import lock_output
from relscene.training.metric_logger import read_log

pytestmark = pytest.mark.usefixtures("train_toy")


def test_a_run_learns_every_predicate_and_writes_its_report(cli, blocks, tmp_path):
    arguments = "train", blocks / "toy.toml", "--out", tmp_path, "--set", "photos.rate=0.25"
    result, path = cli(*arguments), tmp_path / "model.safetensors"
    assert result.stdout.startswith(f"{path}\nR@20 100.0") and "will take" in result.stderr
    checkpoint, content = read_checkpoint(path), path.read_bytes()
    assert checkpoint.card.data[0].photos == 16 and str(blocks).encode() not in content
    assert checkpoint.attribute_names == ("red", "wooden")
    model = relscene.load(tmp_path, runtime="torch")
    predicates = [model.rank(blocks / f"{index}.png").predicates[0] for index in range(16, 20)]
    assert predicates == ["stacked on", "under", "left of", "right of"]

    rows = read_log(tmp_path)
    assert [row["stage"] for row in rows if "held_out" in row] == ["boxes"] * 4 + ["photos"] * 4
    events = EventAccumulator(str(tmp_path / "tensorboard/photos")).Reload()
    assert events.Scalars("losses/predicates")[-1].value == pytest.approx(
        rows[-1]["losses"]["predicates"]
    )
    assert {"boxes", "photos"} < set(
        ElementTree.parse(tmp_path / "curves.svg").getroot().itertext()
    )
    assert json.loads((tmp_path / "scores.json").read_text())["images"] == 4
    assert (tmp_path / "validation.txt").read_text().split() == [f"{n}.png" for n in range(16, 20)]
    assert (tmp_path / "scores.html").exists()

    assert "already holds a model" in cli(*arguments).stderr
    path.unlink()
    assert "photos: restored" in cli(*arguments).stderr and path.read_bytes() == content


def rewrite_graphs(change):
    def corrupt(directory):
        graphs = list(relscene.read_graphs(directory / "train.jsonl"))
        relscene.write_graphs(directory / "train.jsonl", map(change, graphs))

    return corrupt


def truncate_image(directory):
    path = directory / "3.png"
    relscene.formats.image.load_image(path).pixels.save(path, "JPEG", quality=100)
    path.write_bytes(path.read_bytes()[:-300])


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (rewrite_graphs(lambda g: g.replace(width=192, height=168)), "0.png is 96 x 84, not 192"),
        (rewrite_graphs(lambda g: g.replace(boxes=g.boxes / 96)), "must be in pixels"),
        (rewrite_graphs(lambda g: g.replace(boxes=g.boxes * 3)), "mostly outside their images"),
        (rewrite_graphs(lambda g: g.keep_relations([])), "no relations to learn from"),
        (lambda directory: (directory / "3.png").unlink(), "3.png"),
        (truncate_image, "3.png"),
        (lambda d: shutil.copy(d / "train.jsonl", d / "validation.jsonl"), "also trained on"),
        (lambda directory: (directory / "train.jsonl").write_text(""), "train.jsonl"),
    ],
)
def test_unusable_data_is_refused_before_anything_is_written(cli, blocks, tmp_path, corrupt, cause):
    corrupt(shutil.copytree(blocks, tmp_path / "data"))
    result = cli("train", tmp_path / "data/toy.toml", "--out", tmp_path / "run")
    assert result.returncode == 1 and cause in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_small_disk_is_refused_before_training(train_toy, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UsageError, match="disk space"):
        train_toy()
    assert not (tmp_path / "run").exists()


def test_two_runs_cannot_share_a_directory(train_toy, tmp_path):
    (tmp_path / "run").mkdir()
    with (
        lock_output(tmp_path / "run/model.safetensors"),
        pytest.raises(UsageError, match="another run"),
    ):
        train_toy()


def test_sources_are_weighted_and_graphs_without_images_have_no_inputs(train_toy):
    sources = [
        {"path": "train.jsonl", "sampling_weight": 2},
        {"path": "train.jsonl", "use_images": False, "sampling_weight": 0.5},
    ]
    stage = {"epochs": 1, "batch_size": 10}
    train_toy(settings={"sources": sources, "validation": None, "boxes.epochs": 0, "photos": stage})
    batches = [
        (bool(inputs), targets.source_indices.tolist()) for *_, inputs, targets in ToyModel.calls
    ]
    assert batches == [(True, [0] * 8), (False, [1] * 2)] * 4
    targets = ToyModel.calls[0][-1]
    assert targets.attribute_indices[0].tolist() == [[0, 1], [-1, -1]]
    assert targets.extras["object_count"].shape == (8,) and targets.object_scores.eq(1).all()
