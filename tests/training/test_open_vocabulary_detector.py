"""Two-stage models over an open-vocabulary model's frozen detector."""

import numpy as np
import pytest
import torch
import untrained

import relscene
from relscene.checkpoints.format import read_checkpoint
from relscene.errors import UsageError
from relscene.models.registry import build_model
from relscene.structures.vocabulary import Vocabulary


@pytest.fixture
def checkpoint_paths(tmp_path, tiny_networks, monkeypatch):
    monkeypatch.setenv("RELSCENE_PRETRAINED", str(tiny_networks))
    configs = {"open": untrained.OPEN_VOCABULARY, "dense": untrained.two_stage()}
    configs["ensemble"] = untrained.two_stage(untrained.ENSEMBLE, untrained.FREQ)
    return {
        name: str(untrained.save_checkpoint(tmp_path / f"{name}.safetensors", config))
        for name, config in configs.items()
    }


def train_freq(data_path, directory, **settings):
    (recipe_path := directory / "freq.toml").write_text('model.head.kind = "freq"\ncoco = false')
    settings |= {"calibration_image_count": 0, "validation_fraction": 0}
    options = {"recipe": recipe_path, "settings": settings, "runtime": "torch"}
    return read_checkpoint(relscene.train(data_path, directory / "run", **options).path)


def test_each_class_takes_its_native_row_its_builtin_rows_or_a_spare_row(checkpoint_paths):
    vocabulary = Vocabulary(["pallet", "person", "gizmo"], ["on"])
    detector = build_model(untrained.two_stage(untrained.OPEN_VOCABULARY), vocabulary).detector
    detector.create_text_encoder = lambda: untrained.embed_texts
    detector.load_source(read_checkpoint(checkpoint_paths["open"]).state_dict)
    builtin, native, spare = detector.class_indices.split([7, 2, 3])
    assert builtin.tolist() == [1, 1, -1, -1, -1, -1, -1]  # "man" implies "person"
    assert (native.tolist(), spare.tolist()) == ([-1, 0], [2, -1, -1])
    assert torch.allclose(detector.spare_embeddings.norm(dim=1), torch.tensor([1.0, 0, 0]))
    assert (detector.log_priors[-2:] < -1000).all()


def test_ensemble_keeps_both_sources_tensors(checkpoint_paths, tmp_path, blocks):
    graph = relscene.SceneGraph(
        ["person", "hat"],
        [[0, 0, 30, 30], [5, 0, 20, 9]],
        [(0, 1)],
        ["on"],
        image=str(blocks / "0.png"),
    )
    relscene.write_graphs(tmp_path / "graphs.jsonl", [graph])
    trained = train_freq(
        tmp_path / "graphs.jsonl",
        tmp_path,
        detector=[checkpoint_paths["open"], checkpoint_paths["dense"]],
    )
    assert trained.vocabulary.objects == untrained.NAMES.objects
    for source, source_prefix, prefix in (
        ("dense", "detector.", "detector.dense."),
        ("open", "region_head.", "detector.open_vocabulary.region_head."),
    ):
        for name, tensor in read_checkpoint(checkpoint_paths[source]).state_dict.items():
            if name.startswith(source_prefix):
                assert np.array_equal(trained.tensors[name.replace(source_prefix, prefix)], tensor)


def test_fine_tuning_an_ensemble_trains_its_dense_member(checkpoint_paths, tmp_path, blocks):
    stages = {"dense.steps": 1, "rescorer.steps": 1, "view_count": 1}
    trained = train_freq(
        blocks / "train.jsonl", tmp_path, initial_checkpoint=checkpoint_paths["ensemble"], **stages
    )
    assert trained.config["detector"]["kind"] == "dense"
    initial = read_checkpoint(checkpoint_paths["ensemble"]).tensors[
        "detector.dense.members.0.stem.weight"
    ]
    np.testing.assert_allclose(
        trained.tensors["detector.members.0.stem.weight"], initial, atol=0.01
    )


def test_open_vocabulary_detector_takes_the_datas_classes(checkpoint_paths, tmp_path, blocks):
    trained = train_freq(blocks / "train.jsonl", tmp_path, detector=checkpoint_paths["open"])
    graph = relscene.load(tmp_path / "run", runtime="torch").rank(blocks / "0.png")
    assert graph.labels and set(graph.labels) <= set(trained.vocabulary.objects)


def test_two_detectors_of_one_kind_are_refused(checkpoint_paths, tmp_path, blocks):
    with pytest.raises(UsageError, match="one of each"):
        train_freq(
            blocks / "train.jsonl",
            tmp_path,
            detector=[checkpoint_paths["dense"], checkpoint_paths["dense"]],
        )
