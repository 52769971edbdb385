"""The readers on published annotation files."""

import json
import re

import h5py
import pytest

from relscene.datasets import open_dataset, read_splits, read_vocabulary
from relscene.formats.graph_file import read_graphs


@pytest.mark.parametrize(
    ("path", "format", "counts"),
    [
        ("vrd/annotations_test.json", "vrd", (750, 5100, 5787)),
        ("vg/with_photos.jsonl", "graph file", (177, 2430, 2070)),
        ("actions/instances_vcoco_train.json", "actions", (2533, 6661, 6400)),
        ("actions/instances_hicodet_test2015.json", "actions", (9658, 56786, 29110)),
        ("formats/gqa_sceneGraphs.json", "gqa", (4, 59, 178)),
        ("formats/visual_genome_raw.json", "visual genome", (30, 1102, 960)),
        ("formats/open_images", "open images csv", (1537, 4119, 1418)),
    ],
)
def test_counts(data, path, format, counts):
    dataset = open_dataset(data / path)
    objects = sum(len(graph.labels) for graph in dataset.graphs)
    relations = sum(len(graph.predicates) for graph in dataset.graphs)
    assert (dataset.format, (len(dataset.graphs), objects, relations)) == (format, counts)
    assert not dataset.problems


def test_vrd_matches_the_reference_except_the_rotated_image(data, summarize_graphs):
    graphs = open_dataset(data / "vrd", split="test", only=data / "vrd/photos_val.txt").graphs
    truth = {graph.image: graph for graph in read_graphs(data / "evaluator/truth.jsonl")}
    assert len(graphs) == len(truth) == 150
    mismatches = [
        graph.image
        for graph in graphs
        if summarize_graphs([graph]) != summarize_graphs([truth[graph.image]])
    ]
    assert mismatches == ["194654941_052c0bd67f_o.jpg"]


def test_traffic_genome_keeps_pixel_corners(data):
    path = data / "formats/traffic_genome.h5"
    train, test = read_splits(path)
    assert (len(train.graphs), len(test.graphs)) == (700, 300)
    with h5py.File(path) as file:
        assert train.graphs[0].boxes.tolist() == file["boxes_1024"][:42].tolist()
    assert train.graphs[0].labels[:3] == ("sky", "building", "sidewalk")
    assert {issue.kind for issue in train.problems} == {"empty box"}


@pytest.mark.parametrize(
    ("path", "sizes"),
    [("vg150", (150, 50)), ("vrd/predicates.json", (100, 70)), ("formats/open_images", (57, 9))],
)
def test_vocabulary_sizes(data, path, sizes):
    names = read_vocabulary(data / path)
    assert (len(names.objects), len(names.predicates)) == sizes


@pytest.mark.parametrize("path", ["flickr/val.jsonl", "formats/gqa_sceneGraphs.json"])
def test_attribute_count_matches_the_file(data, path):
    lists = re.findall(r'"attributes":\s*(\[.*?\])', (data / path).read_text(), re.DOTALL)
    graphs = open_dataset(data / path).graphs
    attribute_count = sum(len(names) for graph in graphs for names in graph.attributes)
    assert attribute_count == sum(len(json.loads(text)) for text in lists) > 0
