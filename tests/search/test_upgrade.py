"""Older index formats. The dump is of the ``graph_file`` fixture's index. Do not regenerate it."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from relscene import SearchIndex, write_graphs
from relscene.errors import UsageError
from relscene.search import Changes, postings

QUERIES = "person riding horse, person wearing hat", "man riding ?", "cup", "two people"


def execute_script(old_index_path, script):
    with closing(sqlite3.connect(old_index_path)) as connection:
        connection.executescript(script)
        return connection.execute("PRAGMA user_version").fetchone()[0]


@pytest.fixture
def old_index_path(tmp_path):
    execute_script(tmp_path / "old.db", Path(__file__).with_name("version_1.sql").read_text())
    return tmp_path / "old.db"


def test_version_1_answers_without_modification(old_index_path):
    content = old_index_path.read_bytes()
    with SearchIndex(old_index_path, create=False) as index:
        scores = [[hit.score for hit in index.search(query)] for query in QUERIES]
        assert index.search(QUERIES[0])[0].graph.boxes[1].tolist() == [10, 5, 40, 45]
    assert scores == [[0.6], [0.81, 0.54], [0.5], [0.8]]
    assert old_index_path.read_bytes() == content


def test_update_keeps_version_1(old_index_path, graph_file, make_graph, tmp_path):
    graph = make_graph("new.jpg", "person wear helmet 0.4")
    write_graphs(tmp_path / "new.jsonl", [graph])
    write_graphs(tmp_path / "red.jsonl", [graph.replace(attributes=[[], ["red"]])])
    with SearchIndex(old_index_path) as index:
        assert index.update(graph_file, tmp_path / "new.jsonl") == Changes(added=1, unchanged=4)
        hits = index.search("person wearing helmet")
        assert (len(hits), hits.report.substitutions) == (3, {"helmet": ["hat"]})
        for source in (tmp_path / "red.jsonl", tmp_path):  # attributes, and embeddings
            with pytest.raises(UsageError, match=r"version 1 index.*--upgrade"):
                index.update(source)
        assert execute_script(old_index_path, "") == 1
        index.upgrade()
        index.update(tmp_path / "red.jsonl")
        assert index.search("red helmet")[0].statements == ["red helmet.1"]
        assert len(index.search("person wearing helmet")) == 2


def test_upgrade_keeps_every_entry_even_if_interrupted(
    old_index_path, graph_file, cli, monkeypatch
):
    def interrupt_build(*_, **__):
        raise KeyboardInterrupt

    with SearchIndex(old_index_path) as index:
        expected = list(map(index.search, QUERIES))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(postings, "build_postings", interrupt_build)
            index.upgrade()
        assert list(map(index.search, QUERIES)) == expected
        assert "holds 4" in cli("search", old_index_path, "--upgrade").stderr
        assert list(map(index.search, QUERIES)) == expected
        assert index.update(graph_file) == Changes(unchanged=4)
    assert execute_script(old_index_path, "") == 3


def test_upgrade_keeps_the_attributes_of_version_2(old_index_path):
    script = """ALTER TABLE photos ADD COLUMN attributes TEXT; PRAGMA user_version = 2;
        UPDATE photos SET attributes = '[["red", "small"], []]' WHERE id = 3"""
    execute_script(old_index_path, script)
    with SearchIndex(old_index_path) as index:
        index.upgrade()
        assert index.search("red cup on table")[0].statements == ["red small cup.1 on table.1"]
