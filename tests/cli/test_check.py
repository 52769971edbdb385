import json
import shutil

import pytest
from PIL import Image

from relscene.formats.graph_file import to_line, write_graphs
from relscene.structures.graph import SceneGraph


def build_graph(image, *, box=(20, 10, 60, 40), width=64, predicates=("on", "on", "near")):
    pairs = [[0, 1]] * len(predicates)
    boxes = [[0, 0, 1, 1], box]
    return SceneGraph(["cat", "mat"], boxes, pairs, predicates, image=image, width=width, height=48)


def write_image(path, gray_level=0):
    path.parent.mkdir(exist_ok=True)
    Image.new("L", (64, 48), gray_level).save(path)


def list_issues(result):
    return sorted((issue["kind"], issue["item"]) for issue in json.loads(result.stdout)["problems"])


def test_valid_dataset_prints_counts_and_charts(cli, tmp_path):
    write_image(tmp_path / "a.jpg")
    write_graphs(tmp_path / "a.jsonl", [build_graph("a.jpg").replace(attributes=[["black"], []])])
    result = cli("check", tmp_path / "a.jsonl")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert ["3", "relations"] in lines
    assert ["1", "attributes"] in lines
    assert ["1", "black", "1", "█" * 36] in lines
    assert ["1", "repeated", "relations"] in lines
    assert ["1", "on", "2", "█" * 36] in lines
    assert ["2", "near", "1", "█" * 18] in lines
    assert lines[-1] == ["No", "problems."]


def test_every_issue_is_listed_by_file_and_item(cli, tmp_path):
    for name in ("size", "empty", "outside", "units"):
        write_image(tmp_path / f"{name}.jpg")
    (tmp_path / "damaged.jpg").write_text("not an image")
    graphs = [
        build_graph("size.jpg", width=640),
        build_graph("empty.jpg", box=(5, 5, 5, 9)),
        build_graph("outside.jpg", box=(5, 5, 90, 9)),
        build_graph("units.jpg", box=(0.1, 0.1, 0.5, 0.5)),
        *map(build_graph, ["missing.jpg", "damaged.jpg", "size.jpg", None]),
    ]
    path = tmp_path / "a.jsonl"
    bad_id = to_line(build_graph("b.jpg")).replace('"object":1', '"object":7')
    path.write_text("".join(map(to_line, graphs)) + bad_id)
    result = cli("check", path, "--json")
    assert result.returncode == 1
    assert list_issues(result) == [
        ("box outside photo", "outside.jpg, object 1 (mat)"),
        ("box units", "units.jpg"),
        ("damaged photo", "damaged.jpg"),
        ("empty box", "empty.jpg, object 1 (mat)"),
        ("malformed", "line 9"),
        ("missing photo", "missing.jpg"),
        ("no name", "graph 8"),
        ("repeated image", "size.jpg"),
        ("wrong size", "size.jpg"),
    ]
    text = cli("check", path).stdout
    assert f"{path}, size.jpg: recorded as 640 x 48, but the image is 64 x 48" in text


def test_split_overlap_is_detected_by_content_or_name(cli, tmp_path):
    for gray_level, name in enumerate(["x/1.png", "y/1.png", "x/2.png"]):
        write_image(tmp_path / name, gray_level)
    shutil.copy(tmp_path / "x/2.png", tmp_path / "y/copy.png")
    write_graphs(tmp_path / "train.jsonl", map(build_graph, ["x/1.png", "x/2.png", "lost.jpg"]))
    write_graphs(tmp_path / "val.jsonl", map(build_graph, ["y/1.png", "y/copy.png", "lost.jpg"]))
    for paths in ([tmp_path], [tmp_path / "train.jsonl", tmp_path / "val.jsonl"]):
        issues = list_issues(cli("check", *paths, "--json"))
        assert [item for kind, item in issues if kind == "split overlap"] == [
            "lost.jpg",
            "y/copy.png",
        ]
    assert cli("check", tmp_path, "--split", "val", "--no-photos").returncode == 0


def test_all_images_missing_is_one_issue(cli, tmp_path):
    write_graphs(tmp_path / "a.jsonl", [build_graph(f"{number}.jpg") for number in range(30)])
    [problem] = json.loads(cli("check", tmp_path, "--json").stdout)["problems"]
    assert "none of its 30 images" in problem["cause"]


def test_decode_option_detects_a_truncated_image(cli, tmp_path):
    path = tmp_path / "a.jpg"
    Image.radial_gradient("L").resize((64, 48)).save(path, quality=100)
    path.write_bytes(path.read_bytes()[:-200])
    write_graphs(tmp_path / "a.jsonl", [build_graph("a.jpg")])
    assert list_issues(cli("check", tmp_path, "--json")) == []
    assert list_issues(cli("check", tmp_path, "--json", "--decode")) == [("damaged photo", "a.jpg")]


def test_chart_includes_the_rarest_name_and_escapes_names(cli, tmp_path):
    names = ["\x1b[2J[red]"] * 2 + [f"p{number:03}" for number in range(99)]
    write_graphs(tmp_path / "a.jsonl", [build_graph("a.jpg", predicates=names)])
    text = cli("check", tmp_path, "--no-photos").stdout
    assert "\x1b" not in text
    assert "\\x1b[2J[red]" in text
    assert "100  p098" in text
    assert text.count("  p0") == 19


def test_analysis_is_printed_per_split_unless_disabled(cli, tmp_path):
    write_graphs(
        tmp_path / "train.jsonl", [build_graph("a.jpg"), build_graph("b.jpg", predicates=["has"])]
    )
    write_graphs(tmp_path / "val.jsonl", [build_graph("c.jpg", predicates=["riding"])])
    check = ("check", tmp_path, "--no-photos")
    lines = [line.split() for line in cli(*check).stdout.splitlines()]
    assert ["75.0%", "geometric", "on,", "near"] in lines
    assert ["100.0%", "semantic", "riding"] in lines
    train, val = (split["analysis"] for split in json.loads(cli(*check, "--json").stdout)["splits"])
    assert train["kinds"]["possessive"] == {"relations": 1, "share": 0.25, "predicates": ["has"]}
    assert (len(train["guessing"]["scores"]), len(val["guessing"]["scores"])) == (12, 0)
    assert "Predicate types" not in cli(*check, "--no-analysis").stdout
    assert "analysis" not in json.loads(cli(*check, "--no-analysis", "--json").stdout)["splits"][0]


@pytest.mark.parametrize("options", [("--split", "val"), ("--images", "nowhere")])
def test_invalid_options_exit_2(cli, tmp_path, options):
    write_graphs(tmp_path / "a.jsonl", [build_graph("a.jpg")])
    assert cli("check", tmp_path, *options).returncode == 2


def test_correction_is_named_by_its_original_name(cli, tmp_path):
    record = {"image": "images/0a1b.jpg", "objects": [], "original_name": "IMG_7.jpg"}
    (path := tmp_path / "graphs.jsonl").write_text(json.dumps(record))
    assert "images/0a1b.jpg (uploaded as IMG_7.jpg)" in cli("check", path).stdout
