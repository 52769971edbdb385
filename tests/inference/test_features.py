"""The embedding of each object and relation of a graph."""

import numpy as np
import pytest
from untrained import DENSE, FREQ, MOTIFS, RRM, SGTR, SSAS, detector_one_stage, two_stage

import relscene
from relscene.errors import UsageError

EAGER = {"runtime": "torch", "device": "cpu"}
BOXES = np.array([[170, 17, 412, 305], [0, 0, 600, 400], [322, 65, 426, 328]])


@pytest.mark.parametrize(
    ("config", "widths"),
    [
        (two_stage(), (8, 12)),
        (detector_one_stage(RRM), (16, 16)),
        (detector_one_stage(SGTR), (16, 16)),
    ],
    ids=["easg", "rrm", "sgtr"],
)
def test_filtered_graph_has_the_embeddings_of_its_rows(untrained, image_path, config, widths):
    model = relscene.load(untrained(config), **EAGER)
    unfiltered = model.features(image_path, top=1000, threshold=0, predicates_per_pair=3)
    graph, objects, relations = model.features(image_path, threshold=1e-6)
    assert graph == model.predict(image_path, threshold=1e-6) and graph.relations
    rows = [unfiltered.graph.objects.index(each) for each in graph.objects]
    assert np.array_equal(objects, unfiltered.objects[rows])
    triplets = [each[:3] for each in unfiltered.graph.relations]
    rows = [triplets.index((rows[s], p, rows[o])) for s, p, o, _ in graph.relations]
    assert np.allclose(relations, unfiltered.relations[rows], atol=1e-5)
    assert (objects.shape[1], relations.shape[1]) == widths
    _, *empty = model.features(np.zeros((9, 9, 3), np.uint8))
    assert [array.shape for array in empty] == [(0, width) for width in widths]


def test_embeddings_follow_the_order_of_supplied_boxes(untrained, image_path):
    model = relscene.load(untrained(two_stage(DENSE, MOTIFS)), **EAGER)
    forward, backward = (
        model.features(image_path, boxes=boxes, labels=["cup", "hat", "cup"], threshold=0)
        for boxes in (BOXES, BOXES[::-1])
    )
    assert np.allclose(forward.objects, backward.objects[::-1], atol=1e-5)
    assert np.allclose(forward.relations, backward.relations, atol=1e-5)
    assert model.features(image_path, boxes=BOXES[:1]).relations.shape == (0, 12)


@pytest.mark.parametrize(
    ("config", "message"), [(two_stage(DENSE, FREQ), "no features"), (SSAS, "only answers refer")]
)
def test_model_without_embeddings_rejects_the_call(untrained, image_path, config, message):
    model = relscene.load(untrained(config), **EAGER)
    with pytest.raises(UsageError, match=message):
        model.features(image_path)
    assert not model.has_features


def test_command_saves_the_embeddings_of_each_image(cli, untrained, image_path, samples, tmp_path):
    path, output_path = untrained(two_stage()), tmp_path / "a.jsonl"
    images = image_path, tmp_path / "missing.png", samples / "chelsea.png"
    command = "predict", *images, "--model", path, "--runtime", "torch", "--out", output_path
    assert cli(*command, "--threshold", 0, "--features", tmp_path / "a.npz").returncode == 1
    saved, model = np.load(tmp_path / "a.npz"), relscene.load(path, **EAGER)
    assert len(saved["images"]) == 2
    for index, graph in enumerate(relscene.read_graphs(output_path)):
        expected = model.features(graph.image, threshold=0)
        assert saved["images"][index] == graph.image
        assert np.allclose(saved["objects"][saved["object_image"] == index], expected.objects)
        assert np.allclose(saved["relations"][saved["relation_image"] == index], expected.relations)
    for name, message in (("a.npz", "exists"), ("a.txt", ".npz"), ("b.npz", "--overwrite")):
        result = cli(*command, "--threshold", 0, "--features", tmp_path / name)
        assert result.returncode == 2 and message in result.stderr
