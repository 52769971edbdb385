import json
import subprocess
import sys

import numpy as np
import pytest

from relscene.errors import DataError
from relscene.formats.graph_file import from_record, read_graphs, to_line, to_record, write_graphs
from relscene.structures.graph import SceneGraph

RECORD = {
    "version": 1,
    "image": "a.jpg",
    "width": 64,
    "height": 48,
    "objects": [
        {"label": "cat", "box": [1, 2, 30, 40], "score": 0.9, "attributes": ["black", "small"]},
        {"label": "mat", "box": [5, 6, 50, 47.5], "score": 0.8},
    ],
    "relations": [{"subject": 0, "predicate": "on", "object": 1, "score": 0.7}],
}
LINE = json.dumps(RECORD)


def test_record_round_trips_and_notes_are_ignored():
    graph = from_record(RECORD)
    assert graph.attributes == (("black", "small"), ())
    assert json.loads(json.dumps(to_record(graph))) == RECORD
    assert from_record(json.loads(to_line(graph, model="default"))) == graph


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2 .* upgrade relscene"),
        ('"relations"', '"relationship"', 'must be spelled "relations"'),
        ('"relations"', '"links"', 'must be spelled "relations"'),
        ('"width"', '"Width"', 'must be spelled "width"'),
        ('"height"', '"heigth"', 'must be spelled "height"'),
        ('"attributes"', '"atributes"', 'object 0: .* must be spelled "attributes"'),
        ('"score": 0.7', '"scores": 0.7', 'relation 0: .* must be spelled "score"'),
        ("}]}", '}], "relations": []}', "the key 'relations' appears twice"),
        ('"mat"', '"mat", "label": "a:b"', "the key 'label' appears twice"),
        ('"objects"', '"things"', '"objects" is missing'),
        ('"label": "mat", ', "", 'object 1: "label" is missing'),
        ('"mat"', "null", "object 1: its label must be"),
        ('"small"', "7", "object 0: its attributes must be"),
        ('"on"', '" "', "relation 0: its predicate must be"),
        (", 47.5", "", r"object 1: its box must be \[x1, y1, x2, y2\]"),
        ("47.5", "NaN", "object 1: its box must be"),
        ("47.5", "3", "object 1: box"),
        ('"object": 1', '"object": 2', "relation 0: its object is 2"),
        ('"object": 1', '"object": -1', "relation 0: its object is -1"),
        ('"object": 1', '"object": 0.5', "relation 0: its object is 0.5"),
        ('"object": 1', '"object": "mat"', "relation 0: its object must be an object index"),
        ('"object": 1', f'"object": {2**63}', "relation 0: its object is 9"),
        (', "score": 0.8', "", "object 1 has no score"),
        ("64", "0", "width must be a positive"),
        ("64", '"1.024"', "width must be a positive"),
        ("}]}", "}]", "not valid JSON at column"),
        ("64", "[" * 1_000_000, "nested deeper than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_line_is_rejected_with_line_number_and_cause(tmp_path, old, new, message):
    path = tmp_path / "a.jsonl"
    path.write_text(f"{LINE}\n\n{LINE.replace(old, new)}\n")
    graphs = read_graphs(path)
    assert next(graphs) == from_record(RECORD)  # lines are parsed lazily
    with pytest.raises(DataError, match=rf"a\.jsonl, line 3: .*{message}"):
        next(graphs)


def test_unrelated_keys_are_not_treated_as_misspellings():
    item = {"label": "cat", "box": [0, 0, 5, 5], "names": ["cat"], "attributes": {"occluded": True}}
    record = {"objects": [item], "weight": 2, "location": "indoors", "captions": ["A cat."]}
    assert from_record(record) == SceneGraph(["cat"], [[0, 0, 5, 5]])


@pytest.mark.parametrize("number_type", [float, str])
def test_integers_may_be_floats_or_strings(number_type):
    assert from_record(json.loads(LINE, parse_int=number_type)) == from_record(RECORD)


def test_concatenated_files_with_byte_order_marks(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_bytes(f"{LINE}\n".encode("utf-8-sig") * 2 + "".encode("utf-8-sig"))
    assert list(read_graphs(path)) == [from_record(RECORD)] * 2


def test_graph_copies_the_pair_array():
    pairs = np.array([[0, 0]])
    graph = SceneGraph(["cat"], [[0, 0, 1, 1]], pairs, ["on"])
    pairs[0, 0] = 5
    assert graph.pairs.tolist() == [[0, 0]]
    assert not graph.pairs.flags.writeable


def test_non_unicode_file_name_round_trips(tmp_path):
    graphs = [SceneGraph(image="caf\udce9.jpg")]
    write_graphs(tmp_path / "a.jsonl", graphs)
    assert list(read_graphs(tmp_path / "a.jsonl")) == graphs


def test_failed_write_keeps_the_existing_file(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text("old")
    with pytest.raises(DataError):
        write_graphs(path, map(from_record, [RECORD, {}]))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_import_loads_no_heavy_dependencies():
    code = "import sys, relscene.formats.graph_file; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    assert not {"h5py", "pydantic", "scipy", "rich", "torch"} & set(result.stdout.split())
