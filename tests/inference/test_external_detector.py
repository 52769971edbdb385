"""Relations over a transformers detector."""

import json
import shutil

import numpy as np
import pytest
import supervision
from likeness import statements
from untrained import RRM, one_stage, save_external_detector, two_stage

import relscene
from relscene.errors import ModelError, UsageError

EAGER = {"runtime": "torch", "device": "cpu"}


@pytest.fixture(scope="module")
def detector_directory(tmp_path_factory):
    return save_external_detector(tmp_path_factory.mktemp("detector"))


@pytest.mark.slow
def test_hub_detector_names_reach_the_graph(image_path):
    model = relscene.load("easg-dense", detector="facebook/detr-resnet-50")
    triplets = statements(model.predict(image_path))
    assert any(triplet[::2] == ("cup", "dining table") for triplet in triplets)
    with pytest.raises(UsageError, match="omit the detector"):
        model.predict(image_path, boxes=[[0, 0, 50, 50]])


def test_local_detector_equals_its_boxes_supplied(
    cli, untrained, detector_directory, image_path, tmp_path
):
    path = untrained(two_stage())
    model = relscene.load(path, detector=detector_directory, **EAGER)
    graph, objects, _ = model.features(image_path, threshold=0)
    assert set(graph.labels) <= {"Pony", "<b>sombrero</b>"} and len(objects) == 5
    assert model.refer(image_path, (graph.labels[0], "?", "?"))[0].subject == graph.labels[0]
    detections = supervision.Detections(graph.boxes, confidence=graph.object_scores)
    expected = relscene.load(path, **EAGER).predict(
        image_path, boxes=detections, labels=graph.labels, threshold=0
    )
    assert np.allclose(expected.relation_scores, graph.relation_scores, atol=0.01)

    output_path, options = tmp_path / "a.jsonl", ("--model", path, "--runtime", "torch")
    command = "predict", image_path, *options, "--threshold", 0, "--out", output_path
    assert cli(*command, "--detector", detector_directory).returncode == 0
    assert list(relscene.read_graphs(output_path)) == [graph]
    assert "--overwrite" in cli(*command).stderr
    options += "--detector", detector_directory, "--json"
    result = cli("evaluate", "--truth", output_path, *options)
    assert json.loads(result.stdout)["metrics"]["R@50"] == 100


def test_invalid_detector_is_named(untrained, detector_directory, tmp_path):
    path = untrained(two_stage())
    shutil.copytree(detector_directory, tmp_path / "bare", ignore=shutil.ignore_patterns("pre*"))
    (tmp_path / "empty").mkdir()
    for detector, message in (
        ("./missing", "neither a directory nor a hub name"),
        (tmp_path / "empty", "cannot load .*empty"),
        (tmp_path / "bare", "preprocessor_config.json"),
    ):
        with pytest.raises((ModelError, UsageError), match=message):
            relscene.load(path, detector=detector, **EAGER)
    with pytest.raises(UsageError, match="use a two-stage model"):
        relscene.load(untrained(one_stage(RRM)), detector=detector_directory)
