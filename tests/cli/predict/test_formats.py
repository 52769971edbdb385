"""The output formats of ``relscene predict``."""

import csv
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from predict_files import IMAGE_NAMES, read_image_names

from relscene import read_graphs
from relscene.cli import main
from relscene.markup import escape_control_characters

FORMATS = {
    "prompt": "out.prompt",
    "csv": "out.csv",
    "coco": "out.json",
    "graphml": "out.graphml",
    "dot": "out.gv",
    "svg": "out.svg",
    "html": "out.html",
}


def test_single_image_as_text_json_and_visualization(cli, fake_model):
    path = Path("images/a.png")
    result = cli("predict", path, "--draw", "drawn")
    expected = f"{fake_model.predict(path)}\n"
    assert (result.returncode, result.stdout, result.stderr) == (0, expected, "")
    assert Image.open("drawn/a.graph.png").width > 100
    record = json.loads(cli("predict", path, "--format", "jsonl").stdout)
    assert (record["image"], record["objects"][0]["attributes"]) == (str(path.resolve()), ["red"])


def test_features_are_indexed_by_image(cli):
    assert cli("predict", "images", "--features", "out.npz").returncode == 0
    with np.load("out.npz") as arrays:
        assert arrays["images"].tolist() == IMAGE_NAMES
        assert arrays["object_image"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
        assert arrays["relations"].shape == (4, 3)


def test_stdout_with_legacy_code_page_escapes_other_characters(monkeypatch):
    shutil.copy("images/a.jpg", "images/猫é.jpg")
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit) as raised:
        main(["predict", "images"])
    assert not raised.value.code
    assert b"images/\\u732b\xe9.jpg" in stdout.buffer.getvalue()


@pytest.mark.parametrize(("format", "name"), FORMATS.items())
def test_format_is_explicit_or_inferred_from_suffix(cli, fake_model, image_directory, format, name):
    for source in (image_directory.resolve() / "a.jpg", image_directory.resolve()):
        printed = cli("predict", source, "--format", format)
        assert cli("predict", source, "--out", name, "--overwrite").returncode == 0
        assert printed.returncode == 0 and "table" in printed.stdout
        assert Path(name).read_bytes().decode("utf-8-sig") == printed.stdout
    assert "B.JPG" in printed.stdout and "a.png" in printed.stdout
    assert cli("predict", image_directory, "--out", name).returncode == 2
    fake_model.interrupt_after(2)
    assert cli("predict", image_directory, "--out", name, "--overwrite").returncode == 130
    assert Path(name).read_bytes().decode("utf-8-sig") == printed.stdout


@pytest.mark.parametrize("format", ["prompt", "graphml", "dot", "svg", "html"])
def test_shareable_formats_keep_paths_as_given(cli, tmp_path, format):
    output = cli("predict", *IMAGE_NAMES[:2], "--format", format).stdout
    assert "a.jpg" in output and tmp_path.name not in output


@pytest.mark.parametrize("name", ["new/out.csv", "new/out.tsv", "new/out.json.gz"])
def test_csv_and_coco_round_trip(cli, name):
    assert cli("predict", "images", "--out", name).returncode == 0
    assert cli("convert", name, "converted.jsonl").returncode == 0
    assert read_image_names("converted.jsonl") == IMAGE_NAMES
    assert all(graph.predicates == ("on",) for graph in read_graphs("converted.jsonl"))


@pytest.mark.parametrize(
    ("format", "name"), [*FORMATS.items(), ("text", "out.txt"), ("jsonl", "out.jsonl")]
)
def test_special_characters_in_file_names_stay_text(cli, format, name):
    names = ['"q" <script>x.jpg', "=SUM(A1).jpg", "照片.jpg", "\x1b[2J\n.jpg"]
    for image_name in names:
        shutil.copy("images/a.jpg", image_name)
    assert cli("predict", *names, "--out", name).returncode == 0
    text = Path(name).read_text("utf-8-sig")
    if format == "csv":
        cells = [row[0] for row in csv.reader(io.StringIO(text))]
        assert cells[1:] == [names[0], f"'{names[1]}", *names[2:]]
    elif format == "coco":
        assert [image["file_name"] for image in json.loads(text)["images"]] == names
    elif format == "jsonl":
        assert read_image_names(name) == names
    elif format in ("graphml", "svg"):
        texts = set(ElementTree.fromstring(text).itertext())
        assert set(map(escape_control_characters, names)) <= texts
    else:
        assert "\x1b" not in text and "=SUM(A1).jpg" in text
        assert format != "html" or "<script>x" not in text


def test_csv_on_terminal_escapes_control_characters(cli, monkeypatch):
    shutil.copy("images/a.jpg", "\x1b[2J.jpg")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "\\x1b[2J.jpg" in cli("predict", "\x1b[2J.jpg", "--format", "csv").stdout
