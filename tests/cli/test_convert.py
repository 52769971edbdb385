import json

import pytest
from PIL import Image

from relscene.datasets import conversion, open_dataset
from relscene.formats.coco_file import write_coco
from relscene.formats.graph_file import read_graphs, to_line, write_graphs
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

GRAPH = SceneGraph(
    ["=cat", "mat", "tree"],
    [[1, 2, 30.5, 40], [5, 6, 50, 47], [0, 0, 9, 9]],
    [[1, 0], [1, 0]],
    ["under", "near"],
    object_scores=[0.9, 0.8, 0.7],
    relation_scores=[0.6, 0.5],
    attributes=[["black", "small"], [], []],
    image="a.jpg",
)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "set" / "train.jsonl"
    write_graphs(path, [GRAPH, SceneGraph(image="b.jpg")])
    return path


def test_round_trip_through_every_format(cli, source, tmp_path):
    path = source
    for name in ("a.csv", "a.json", "a.jsonl.gz"):
        result = cli("convert", path, path := tmp_path / name)
        assert (result.returncode, result.stdout) == (0, "")
        assert result.stderr == f"wrote {path}: 2 images, 3 objects, 2 relations, 2 attributes\n"
    assert list(read_graphs(path)) == list(read_graphs(source))


def test_image_paths_are_relative_to_the_output_and_give_the_size(cli, source, tmp_path):
    Image.new("L", (64, 48)).save(source.with_name("a.jpg"))
    for options, image in (((), "../set/a.jpg"), (("--keep-names", "--overwrite"), "a.jpg")):
        cli("convert", source, tmp_path / "out" / "a.json", *options)
        graph = open_dataset(tmp_path / "out" / "a.json").graphs[0]
        assert graph == GRAPH.replace(image=image, width=64, height=48)


def test_input_is_never_overwritten(cli, source, tmp_path):
    other, link = source.with_name("val.jsonl"), tmp_path / "link.jsonl"
    write_graphs(other, [GRAPH])
    link.symlink_to(source)
    before = source.read_bytes(), other.read_bytes()
    for path, output_path in ((source, source), (source, link), (source.parent, other)):
        result = cli("convert", path, output_path, "--split", "train", "--overwrite")
        assert (result.returncode, "part of the input" in result.stderr) == (2, True)
    assert (source.read_bytes(), other.read_bytes()) == before


def test_sibling_name_file_is_never_overwritten(cli, tmp_path):
    for name, content in {"annotations_a": {"a.jpg": []}, "objects": [], "predicates": []}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    assert cli("convert", tmp_path, tmp_path / "objects.json", "--overwrite").returncode == 2
    assert (tmp_path / "objects.json").read_text() == "[]"


def test_existing_output_requires_overwrite(cli, source, tmp_path):
    output_path = tmp_path / "a.csv"
    output_path.write_text("mine")
    assert (cli("convert", source, output_path).returncode, output_path.read_text()) == (2, "mine")
    assert cli("convert", source, output_path, "--overwrite").returncode == 0
    assert open_dataset(output_path).graphs[0] == GRAPH


def test_omitted_fields_and_names_are_logged(cli, tmp_path):
    source = tmp_path / "a.json"
    write_coco(source, [GRAPH], Vocabulary(["tree", "dog"], ["near"]))
    source.write_text(source.read_text().replace('"iscrowd"', '"segmentation"'))
    stderr = cli("convert", source, tmp_path / "a.jsonl").stderr
    assert "not written: segmentation" in stderr
    assert "no graph uses: dog" in stderr
    assert "dog" not in cli("convert", source, tmp_path / "b.json").stderr
    categories = json.loads((tmp_path / "b.json").read_text())["categories"]
    assert categories[:2] == [{"id": 1, "name": "tree"}, {"id": 2, "name": "dog"}]


def test_invalid_item_fails_unless_skipped(cli, source, tmp_path):
    source.write_text(to_line(GRAPH) + "{\n")
    output_path = tmp_path / "a.csv"
    result = cli("convert", source, output_path)
    assert (result.returncode, "line 2" in result.stderr, output_path.exists()) == (1, True, False)
    assert "malformed: 1 in total" in cli("convert", source, output_path, "--skip-broken").stderr
    assert open_dataset(output_path).graphs == [GRAPH]


@pytest.mark.parametrize(
    ("name", "format", "exit_code"),
    [("a.txt", "csv", 0), ("a.txt", None, 2), ("a.csv", "coco", 2), ("a.csv", "xml", 2)],
)
def test_format_comes_from_the_suffix_or_the_option(cli, source, tmp_path, name, format, exit_code):
    options = ("--format", format) if format else ()
    assert cli("convert", source, tmp_path / name, *options).returncode == exit_code
    assert (tmp_path / name).exists() == (exit_code == 0)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json"])
def test_output_created_during_the_run_is_not_replaced(cli, source, tmp_path, monkeypatch, name):
    output_path, find_empty_boxes = tmp_path / name, conversion.find_empty_boxes

    def write_concurrently(boxes):
        output_path.write_text("another run")
        return find_empty_boxes(boxes)

    monkeypatch.setattr(conversion, "find_empty_boxes", write_concurrently)
    assert cli("convert", source, output_path).returncode == 2
    assert output_path.read_text() == "another run"
    assert {path.name for path in tmp_path.iterdir()} == {name, "set"}
