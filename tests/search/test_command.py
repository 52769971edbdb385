import json

import numpy as np
import pytest
from PIL import Image


def test_indexes_and_prints_text_or_json(cli, graph_file, tmp_path):
    path = tmp_path / "index.db"
    indexing_result = cli("search", path, "--add", graph_file)
    assert (indexing_result.returncode, indexing_result.stdout) == (0, "")
    assert "4 added" in indexing_result.stderr
    text_result = cli("search", path, "a", "man", "riding", "a", "horse", "--top", 1)
    assert text_result.stdout == f"0.81  {tmp_path / 'apart.jpg'}  person.1 riding horse.1\n"
    assert text_result.stderr == 'Read as: man riding horse; "man" as person\n'
    [hit] = json.loads(cli("search", path, "person riding ?", "person wearing ?", "--json").stdout)
    assert (hit["score"], hit["image"]) == (0.6, str(tmp_path / "both.jpg"))
    assert [relation["predicate"] for relation in hit["relations"]] == ["ride", "wear"]
    assert (hit["object_indices"], hit["report"]["unknown_words"]) == ([0, 1, 2], [])
    unknown_result = cli("search", path, "zebra", "--json-report")
    record = json.loads(unknown_result.stdout)
    assert (record["hits"], record["report"]["unknown_words"]) == ([], ["zebra"])
    assert unknown_result.stderr.endswith("cannot judge the query\n")
    empty_result = cli("search", path, "horse riding person", "--json")
    assert (empty_result.returncode, empty_result.stdout, empty_result.stderr) == (
        0,
        "[]\n",
        "Read as: horse riding person\nno image matches\n",
    )


def test_contact_sheet_tolerates_missing_image(cli, graph_file, tmp_path):
    Image.new("RGB", (80, 60), (200, 0, 0)).save(tmp_path / "both.jpg", "PNG")
    command = "search", tmp_path / "index.db", "? riding horse", "--draw", tmp_path / "sheet.png"
    result = cli(*command, "--add", graph_file)
    assert result.returncode == 0
    assert "apart.jpg" in result.stderr
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert np.argwhere((sheet == (200, 0, 0)).all(axis=2))[:, 1].min() > sheet.shape[1] / 2
    assert "--overwrite" in cli(*command).stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["new.db"], 2, "a query or --add"),
        (["new.db", "dog on sofa"], 2, "no index at new.db"),
        (["graphs.jsonl", "--add", "graphs.jsonl"], 2, "not a relscene search index"),
        ([".", "dog on sofa"], 2, "is not a file"),
        (["new.db", "--add", "absent.jsonl"], 1, "absent.jsonl: No such file"),
        (["new.db", "--add", "graphs.jsonl", " "], 2, "is empty"),
        (["new.db", "--upgrade"], 2, "no index at new.db"),
        (["new.db", "dog on sofa", "--draw", "new.db"], 2, "ends in .png"),
    ],
)
def test_invalid_arguments_are_reported(
    cli, graph_file, monkeypatch, arguments, exit_code, message
):
    monkeypatch.chdir(graph_file.parent)
    result = cli("search", *arguments)
    assert result.returncode == exit_code
    assert message in result.stderr
