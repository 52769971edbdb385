"""``--object-names`` and its siblings, from the argument to the model."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
from fake_model import FakeModel, install_model
from PIL import Image

from relscene import SceneGraph, SearchIndex, write_graphs
from relscene.bulk.model_spec import ModelSpec
from relscene.errors import UsageError
from relscene.formats.name_list import read_name_list
from relscene.structures.description import QueryReport, QueryResults

NAMES = ("Worker", "hard hat", "tv/monitor")
ARGUMENTS = ("--object-names", ",".join(NAMES), "--attribute-names", "red", "--generic-person")
EXPECTED_OPTIONS = {"object_names": NAMES, "attribute_names": ("red",), "generic_person": True}


@pytest.fixture(autouse=True)
def fake_model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (8, 8)).save("a.png")
    return install_model(monkeypatch, FakeModel())


@pytest.mark.parametrize(
    "text",
    [
        "Worker, hard hat,tv/monitor,",
        json.dumps(NAMES, indent=1),
        repr(NAMES)[1:-1],
        '# classes\r\nWorker,\r\n\r\n"hard hat",\r\n tv/monitor',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_are_read_inline_and_from_files(text, encoding):
    Path("names").write_bytes(text.encode(encoding))
    assert read_name_list("names") == read_name_list(text) == NAMES


def test_directory_named_after_a_class_is_a_name():
    Path("dog").mkdir()
    assert read_name_list("dog") == ("dog",)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("nmaes.txt", "no such file: nmaes.txt"),
        ("lists/names", "no such file"),
        ("a.txt,b.txt", "no such file"),
        ("", "the list is empty"),
        ("[]", "the list is empty"),
        ("dog,cat,Dog", "name 3 ('Dog') duplicates name 1"),
        ("dog;cat", "not semicolons"),
        ("[dog]", "not valid JSON"),
        ('["dog", 1]', "name 2 (1) must be a non-empty string"),
        ('{"0": "dog"}', "expected a JSON list"),
        ("0\tdog", "contains a tab"),
        ("table.csv", "may have a header"),
        pytest.param("a" * 201, "limit of 200 characters", id="length"),
        pytest.param(",".join(map(str, range(10_001))), "limit of 10,000", id="count"),
    ],
)
def test_invalid_names_are_usage_errors(cli, argument, message):
    Path("table.csv").write_text("id,name\n0,dog\n")
    result = cli("predict", "a.png", "--predicate-names", argument)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--predicate-names: " in result.stderr and message in result.stderr


@pytest.mark.parametrize("command", [("predict", "a.png"), ("search", "a.db", "--add", "a.png")])
def test_names_reach_the_model(cli, fake_model, command):
    assert cli(*command, *ARGUMENTS).returncode == 0
    assert fake_model.spec.model_options == EXPECTED_OPTIONS
    assert fake_model.spec.vocabulary.objects == NAMES  # COCO's categories with --ray


def test_names_reach_refer(cli, monkeypatch):
    monkeypatch.setattr("relscene.inference.model.load", load := Mock())
    load.return_value.refer_many.return_value = [QueryResults([], QueryReport("cup on table"))]
    assert cli("refer", "a.png", "cup on table", *ARGUMENTS).returncode == 0
    assert load.call_args.kwargs == EXPECTED_OPTIONS


def test_search_rejects_names_without_add(cli):
    result = cli("search", "a.db", "cup on table", "--object-names", "cup")
    assert (result.returncode, "requires --add" in result.stderr) == (2, True)


def test_equivalent_options_have_equal_fingerprints():
    def compute_fingerprint(**options):
        return ModelSpec.from_options("default", **options).compute_fingerprint()

    assert compute_fingerprint() == compute_fingerprint(object_names=None, generic_person=False)
    assert compute_fingerprint(object_names=["a"]) == compute_fingerprint(object_names=("a",))
    assert compute_fingerprint() != compute_fingerprint(generic_person=True)


def test_index_rejects_another_detector(monkeypatch):
    monkeypatch.setattr("relscene.bulk.model_spec.get_detector_fingerprint", str)
    with SearchIndex("a.db") as index:
        index.update("a.png", detector="first")
        assert index.update("a.png", detector="first").unchanged == 1
        with pytest.raises(UsageError, match="another model"):
            index.update("a.png", detector="second")


def test_full_width_names_match_ascii_queries():
    graph = SceneGraph(["ｃｕｐ", "table"], [[0, 0, 1, 1], [0, 0, 8, 8]], [[0, 1]], ["on"])
    write_graphs("graphs.jsonl", [graph])
    with SearchIndex("a.db") as index:
        index.update("graphs.jsonl")
        assert len(index.search("cup on ｔａｂｌｅ")) == len(index.search("ｃｕｐ on ？")) == 1
