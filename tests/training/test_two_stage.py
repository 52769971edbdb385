"""Training two-stage models: fine-tuning, reused parts, and mixed sources."""

import numpy as np
import pytest
import untrained

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.errors import DataError, UsageError
from relscene.training.metric_logger import read_log

STAGE_NAMES = "dense", "rescorer", "rcnn", "pairs", "photos"


@pytest.fixture
def train(blocks, tiny_networks, tmp_path, monkeypatch):
    """Return a function that runs two steps of every stage and reads the checkpoint."""
    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
    monkeypatch.setattr("relscene.training.stage_runner._embed_names", untrained.embed_names)
    (recipe := tmp_path / "recipe.toml").write_text("calibration_image_count = 0\nview_count = 2")

    def run_training(settings, data=blocks / "train.jsonl", learning_rate=1e-3, **options):
        stage = {"steps": 2, "batch_size": 4, "learning_rate": learning_rate}
        settings = dict.fromkeys(STAGE_NAMES, stage) | {"validation_fraction": 0} | settings
        options |= {"recipe": recipe, "settings": settings, "runtime": "torch"}
        return read_checkpoint(relscene.train(data, tmp_path / "run", **options).path)

    return run_training


def write_renamed_graphs(blocks, path, labels, predicates):
    graphs = relscene.read_graphs(blocks / "train.jsonl")
    renamed = [
        graph.replace(image=str(blocks / graph.image), labels=labels, predicates=[predicate])
        for graph, predicate in zip(graphs, predicates * 2, strict=False)
    ]
    relscene.write_graphs(path, renamed)
    return path


@pytest.mark.parametrize(
    ("config", "class_tensors"),
    [
        (
            untrained.two_stage(),
            ["detector.members.1.heatmap.weight", "head.decoder.classifier.weight"],
        ),
        (untrained.two_stage(untrained.RCNN, untrained.MOTIFS), ["head.decoder.label_embedding"]),
    ],
    ids=["dense-easg", "rcnn-motifs"],
)
def test_fine_tuning_maps_rows_by_name(train, blocks, tmp_path, config, class_tensors):
    initial_path = untrained.save_checkpoint(tmp_path / "initial.safetensors", config)
    data = write_renamed_graphs(blocks, tmp_path / "data.jsonl", ["cup", "gizmo"], ["near", "lift"])
    settings = {"initial_checkpoint": initial_path, "coco": False}
    tuned, initial = train(settings, data, 1e-9), read_checkpoint(initial_path)
    assert set(tuned.vocabulary.objects) == {"cup", "gizmo"}
    assert set(tuned.vocabulary.predicates) == {"near", "lift"}
    cup, near = tuned.vocabulary.find_object("cup"), tuned.vocabulary.find_predicate("near")
    expected_rows = dict.fromkeys(class_tensors, (cup, 3))
    expected_rows["head.scorer.classifier.weight"] = [near, -1], [2, -1]
    expected_rows["head.union.mlp.fc6.weight"] = ..., ...
    if config["detector"]["kind"] == "rcnn":
        rows = np.arange(4) + 4 * (cup + 1), np.arange(16, 20)
        expected_rows["detector.roi_heads.box_predictor.bbox_pred.weight"] = rows
    for name, (new, old) in expected_rows.items():
        np.testing.assert_allclose(tuned.tensors[name][new], initial.tensors[name][old], atol=1e-6)


def test_head_trains_over_a_reused_detector_with_a_word_vector_file(train, blocks, tmp_path):
    path = untrained.save_checkpoint(tmp_path / "detector.safetensors", untrained.two_stage())
    data = write_renamed_graphs(blocks, tmp_path / "data.jsonl", ["hat", "robot"], ["on", "lift"])
    (tmp_path / "glove.txt").write_text("person 1 0 0\nhat 0 2 0\nhorse 1 1 1\nrobot 0 0 1\n")
    settings = {"detector": path, "words": tmp_path / "glove.txt", "model.head": untrained.MOTIFS}
    trained, source = train(settings, data), read_checkpoint(path)
    assert trained.vocabulary.objects == source.vocabulary.objects
    assert trained.card.terms == source.card.terms
    assert trained.tensors["tables.words"][:2].tolist() == [[1, 0, 0], [0, 1, 0]]
    for name in filter(lambda name: name.startswith("detector."), source.tensors):
        assert np.array_equal(trained.tensors[name], source.tensors[name])


def test_trained_embeddings_give_each_class_its_own_projection_column(train):
    head = untrained.MOTIFS | {"trained_embeddings": True}
    trained = train({"model": untrained.two_stage(head=head)})
    class_count = len(trained.vocabulary.objects)
    indicators = trained.tensors["tables.words"][:, 384:]
    np.testing.assert_array_equal(indicators > 0, np.eye(class_count))
    assert trained.tensors["head.label_word_projection.weight"].shape[1] == 384 + class_count
    assert trained.metadata.input_table.encoder is None  # its vectors would lack those columns


def test_auxiliary_graphs_without_images_train_the_head_but_add_no_names(train, blocks, tmp_path):
    path = write_renamed_graphs(
        blocks, tmp_path / "extra.jsonl", ["robot", "crate"], ["under", "x"]
    )
    sources = [{"path": "train.jsonl"}, {"path": str(path), "use_images": False, "auxiliary": True}]
    settings = {"model": untrained.two_stage(), "sources": sources, "photos.replay": 1}
    trained = train(settings, blocks, precision="bf16")
    assert "robot" not in trained.vocabulary.objects and "zebra" in trained.vocabulary.objects
    assert trained.tensors["tables.counts"][:, 3].sum() == 16 * 3  # two pairs and one relation
    assert {row["stage"] for row in read_log(tmp_path / "run")} == set(STAGE_NAMES) - {"rcnn"}
    for name in ("model", "last"):
        assert relscene.load(tmp_path / f"run/{name}.safetensors", runtime="torch").tasks


def test_a_restored_stage_keeps_its_rcnn_backbone(train, tmp_path):
    settings = {"model": untrained.two_stage(untrained.RCNN, untrained.MOTIFS)}
    expected = train(settings).content_hash
    (tmp_path / "run/model.safetensors").unlink()
    assert train(settings).content_hash == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"words": "missing.txt"}, "is not a file"),
        ({"words": "no name"}, "is not a file"),
        ({"detector": "rrm"}, "not a two-stage model"),
        ({"detector": "easg", "start": "easg"}, "both determine the detector"),
        ({"model": untrained.two_stage(), "head": "freq"}, "this data's names"),
        ({"model.head.heads": 7}, "divisible by heads"),
        ({"model.detector": {"kind": "rcnn", "backbone": "resnet18", "anchor_sizes": [8]}}, "five"),
    ],
)
def test_invalid_recipe_is_refused(train, settings, message):
    with pytest.raises(UsageError, match=message):
        train(settings)


def test_too_few_images_are_refused(train, blocks, tmp_path):
    data = write_renamed_graphs(blocks, tmp_path / "data.jsonl", ["hat", "cup"], ["on"])
    with pytest.raises(DataError, match="2 labeled images are too few"):
        train({"model": untrained.two_stage()}, data)
