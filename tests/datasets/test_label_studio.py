"""Label Studio's export and pre-annotations."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from relscene import SceneGraph, write_graphs, write_label_studio
from relscene.datasets import open_dataset
from relscene.errors import DataError
from relscene.formats.label_studio_file import DOCUMENT_ROOT_VARIABLE

GRAPH = SceneGraph(
    ["person", "horse <&>", "$price"],
    [[10, 20, 50, 120], [0, 100, 100, 200], [15.5, 20, 30, 33.3]],
    [[0, 1], [0, 1], [1, 0], [0, 2]],
    ["ride", "on", "carry", "wear"],
    attributes=[["young", "tall"], [], []],
    image="my photos/é #1.jpg",
)


def build_region(region_id, x=10, result_type="rectanglelabels", names=("person",), **changes):
    value = {"x": x, "y": 20, "width": 10, "height": 40, "rotation": 0, result_type: names}
    header = {"id": region_id, "type": result_type, "from_name": "label", "to_name": "image"}
    size = {"original_width": 200, "original_height": 100, "image_rotation": 0}
    return header | size | {"value": value | changes}


def build_task(*results, image="a.jpg", annotations=None):
    annotations = [{"result": results}] if annotations is None else annotations
    return {"id": 7, "data": {"image": image}, "annotations": annotations, "predictions": [3]}


@pytest.fixture
def read_tasks(tmp_path):
    def write_and_read(*tasks, **options):
        (tmp_path / "export.json").write_text(json.dumps(tasks))
        return open_dataset(tmp_path / "export.json", **options)

    return write_and_read


def save_image(path, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.new("L", (200, 100) if orientation > 4 else (100, 200)).save(path, exif=exif)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_round_trip_keeps_boxes_relations_and_attributes(orientation, tmp_path, cli):
    save_image(tmp_path / GRAPH.image, orientation)
    write_graphs(tmp_path / "graphs.jsonl", [GRAPH])
    path = tmp_path / "tasks.json"
    assert (
        cli("convert", tmp_path / "graphs.jsonl", path, "--format", "label-studio").returncode == 0
    )
    expected = GRAPH.replace(image=str(tmp_path / GRAPH.image), width=100, height=200)
    assert open_dataset(path).graphs == [expected]
    path.write_text(path.read_text().replace('"predictions"', '"annotations"'))
    assert open_dataset(path).graphs == [expected]


@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.integers(0, 4999)] * 4), max_size=4), st.data())
def test_round_trip_of_random_graphs(tmp_path_factory, rows, data):
    boxes = [[x / 10, y / 10, (x + w + 1) / 10, (y + h + 1) / 10] for x, y, w, h in rows]
    index = st.integers(0, max(len(rows) - 1, 0))
    pairs = sorted(data.draw(st.lists(st.tuples(index, index), max_size=2 * len(rows))))
    graph = SceneGraph(["a"] * len(rows), boxes, pairs, ["on"] * len(pairs), image="a.jpg")
    path = tmp_path_factory.getbasetemp() / "random_tasks.json"
    write_label_studio(path, [graph.replace(width=1001, height=1333)])
    assert open_dataset(path).graphs[0].replace(width=None, height=None) == graph


def test_config_lists_every_name_and_each_pair_has_one_relation(tmp_path):
    write_label_studio(tmp_path / "tasks.json", [GRAPH.replace(width=100, height=200)])
    config = ElementTree.parse(tmp_path / "tasks.config.xml")
    for tag, names in ("Label", GRAPH.labels), ("Relation", GRAPH.predicates):
        assert {e.get("alias", e.get("value")) for e in config.iter(tag)} == set(names)
    [task] = json.loads((tmp_path / "tasks.json").read_text())
    relations = [r["labels"] for r in task["predictions"][0]["result"] if r["type"] == "relation"]
    assert relations == [["ride", "on"], ["carry"], ["wear"]]


def test_label_studio_sdk_accepts_config_and_predictions(tmp_path):
    module = pytest.importorskip("label_studio_sdk.label_interface")
    write_label_studio(tmp_path / "tasks.json", [GRAPH.replace(width=90, height=200)])
    interface = module.LabelInterface((tmp_path / "tasks.config.xml").read_text())
    interface.validate()
    [task] = json.loads((tmp_path / "tasks.json").read_text())
    assert interface.validate_prediction(task["predictions"][0], return_errors=True) == []


def test_image_url_is_relative_to_document_root(tmp_path, monkeypatch):
    save_image(image_path := tmp_path / GRAPH.image)
    graph, path = GRAPH.replace(image=str(image_path)), tmp_path / "tasks.json"
    monkeypatch.setenv(DOCUMENT_ROOT_VARIABLE, str(tmp_path))
    write_label_studio(path, [graph])
    assert '"/data/local-files/?d=my%20photos/%C3%A9%20%231.jpg"' in path.read_text()
    monkeypatch.setenv(DOCUMENT_ROOT_VARIABLE, str(tmp_path / "other"))
    with pytest.raises(DataError, match="is outside LABEL_STUDIO"):
        write_label_studio(path, [graph])


@pytest.mark.parametrize(
    ("direction", "expected"), [("right", [[0, 1]]), ("left", [[1, 0]]), ("bi", [[0, 1], [1, 0]])]
)
def test_relation_direction(read_tasks, direction, expected):
    relation = {"type": "relation", "from_id": "a", "to_id": "b", "direction": direction}
    results = relation | {"labels": ["near"]}, relation, build_region("a"), build_region("b", 50)
    dataset = read_tasks(build_task(*results))
    assert dataset.graphs[0].pairs.tolist() == expected
    assert [issue.cause for issue in dataset.problems] == ["has no predicate; dropped"]


def test_rectangle_rotates_about_its_corner_and_view_rotation_is_ignored(read_tasks):
    regions = build_region("a", 50, rotation=90), build_region("b") | {"image_rotation": 90}
    boxes = read_tasks(build_task(*regions)).graphs[0].boxes
    np.testing.assert_allclose(boxes, [[60, 20, 100, 40], [20, 20, 40, 60]])


def test_results_of_one_region_are_merged(read_tasks):
    results = [
        build_region("a", result_type="choices", names=["red"]),
        build_region("a", result_type="choices", names=["Yes"]) | {"from_name": "damaged"},
        build_region("a", result_type="choices", names=["No"]) | {"from_name": "parked"},
        build_region("a")
        | {"type": "rectangle", "value": {"x": 0, "y": 0, "width": 5, "height": 5}},
        build_region("a", result_type="labels", names=["car"]),
        build_region("b", result_type="keypointlabels"),
        {"id": "c", "type": "choices", "from_name": "weather", "value": {"choices": ["rain"]}},
    ]
    dataset = read_tasks(build_task(*results))
    assert dataset.graphs[0].objects == [("car", (0, 0, 10, 5), None)]
    assert dataset.graphs[0].attributes == (("red", "damaged"),)
    assert [issue.kind for issue in dataset.problems] == ["shape"]
    assert "weather" in dataset.ignored_fields


def test_annotation_selection(read_tasks):
    def build_annotation(label, day, **flags):
        return {
            "result": [build_region("a", names=[label])],
            "updated_at": f"2026-01-{day}",
        } | flags

    old, new = build_annotation("old", 10), build_annotation("new", 11)
    cancelled = build_annotation("cancelled", 12, was_cancelled=True)
    annotation_lists = [[new, old, cancelled], [old | {"ground_truth": True}, new], [cancelled], []]
    tasks = [build_task(image=f"{i}.jpg", annotations=a) for i, a in enumerate(annotation_lists)]
    dataset = read_tasks(*tasks, build_task(image="negative.jpg"))
    assert [graph.labels for graph in dataset.graphs] == [("new",), ("old",), ()]
    assert [(issue.kind, issue.image) for issue in dataset.problems] == [
        ("several annotations", "0.jpg")
    ]
    assert dataset.notes == ["tasks without a submitted annotation are left out: 2"]


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/0a1b2c3d-my_photo_1.jpg",
        "/data/local-files/?d=server/set/my%20photo%20%281%29.jpg",
        "http://localhost:8080/data/local-files/?d=set%5Cmy%20photo%20(1).jpg",
        "https://example.com/set/my%20photo%20(1).jpg?signature=a/b.png",
        "s3://bucket/set/my photo (1).jpg",
        "C:\\set\\my photo (1).jpg",
    ],
)
def test_image_url_resolves_to_local_file(read_tasks, tmp_path, url):
    save_image(path := tmp_path / "photos" / "my photo (1).jpg")
    dataset = read_tasks(build_task(image=url), images=path.parent)
    assert (dataset.graphs[0].image, dataset.photo(dataset.graphs[0])) == (path.name, path)


def test_distinct_urls_never_share_a_file(read_tasks, tmp_path):
    save_image(tmp_path / "1.jpg")
    urls = ["/data/upload/3/0a1b2c3d-1.jpg", "/data/upload/3/ffffffff-1.jpg"]
    urls += ["s3://bucket/left/1.jpg", "s3://bucket/right/1.jpg"]
    dataset = read_tasks(*(build_task(image=url) for url in urls))
    assert not any(map(Path.exists, map(dataset.photo, dataset.graphs)))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (build_task({"type": "relation", "from_id": "a", "to_id": "b"}), "subject a is not among"),
        (build_task(build_region("a"), build_region("a", 50)), "two regions have this id"),
        (build_task(build_region("a", "left")), "value.x should be a valid number"),
        (build_task(build_region("a") | {"original_width": None}), "give --images"),
        (build_task(build_region("a"), build_region("b") | {"item_index": 1}), "several images"),
        (build_task(annotations=[]), "none of its 1 tasks has a submitted annotation"),
        ({"image": "a.jpg", "annotator": 1, "annotation_id": 1}, "JSON-MIN"),
    ],
)
def test_invalid_export_is_rejected(read_tasks, task, message):
    with pytest.raises(DataError, match=message):
        read_tasks(task)
