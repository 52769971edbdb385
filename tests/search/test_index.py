import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from relscene import SceneGraph, SearchIndex, read_graphs, write_graphs
from relscene.errors import DataError, UsageError
from relscene.search import Changes


def search_names(index, query, **options):
    return [Path(hit.image).name for hit in index.search(query, **options)]


def test_triplets_share_nodes(index, graph_file):
    assert index.update(graph_file) == Changes(added=4)
    assert search_names(index, "a man riding a horse") == ["apart.jpg", "both.jpg"]
    assert search_names(index, "person riding horse", threshold=0.9) == ["apart.jpg"]
    assert search_names(index, "person.1 riding horse, person.2 wearing hat") == ["apart.jpg"]
    assert search_names(index, ("?", "on", "table")) == ["cup.jpg"]
    [hit] = index.search("person riding horse, person wearing hat")
    assert (hit.score, hit.image, hit.source) == (
        0.6,
        str(graph_file.parent / "both.jpg"),
        graph_file,
    )
    assert str(hit.graph) == "person.1 riding horse.1  0.60\nperson.1 wearing hat.1  0.70"
    assert hit.graph.boxes[2].tolist() == [20, 5, 50, 45]
    with ThreadPoolExecutor(3) as pool:
        assert set(map(len, pool.map(index.search, ["? riding horse"] * 9))) == {2}


def test_empty_index_has_no_hits(index):
    assert index.search("dog on sofa") == []
    assert len(index) == 0


def test_spellings_of_one_name_match(index, tmp_path, make_graph):
    graphs = [make_graph("a", "Person riding bicycle"), make_graph("b", "person ride bike")]
    write_graphs(tmp_path / "graphs.jsonl.gz", graphs)
    index.update(tmp_path / "graphs.jsonl.gz")
    hits = index.search("people ride bikes")
    assert [(hit.score, hit.graph.labels[1]) for hit in hits] == [(1, "bicycle"), (1, "bike")]


def test_special_characters_stay_text(index, tmp_path, make_graph):
    label = "x'or'1'='1--%"
    write_graphs(
        tmp_path / "o'clock?.jsonl",
        [make_graph("\udce9\x1b.jpg", f"{label} on 桌子"), make_graph("b", "a on b")],
    )
    index.update(tmp_path / "o'clock?.jsonl")
    [hit] = index.search((label, "on", "桌子"))
    assert hit.image.endswith("\udce9\x1b.jpg")
    assert str(hit).isprintable()
    assert index.search(("'; DROP TABLE photos; --", "on", "%")) == []
    assert len(index) == 2


def test_update_follows_graph_file_changes(index, graph_file, make_graph, tmp_path):
    index.update(graph_file)
    assert index.update(graph_file) == Changes(unchanged=4)
    both, _, cup, _ = read_graphs(graph_file)
    with SearchIndex(tmp_path / "index.db") as reader:
        assert search_names(reader, "? on table") == ["cup.jpg"]
        write_graphs(graph_file, [cup, cup, make_graph("apart.jpg", "hat on table 0.9"), both])
        assert index.update(graph_file) == Changes(added=1, changed=1, removed=1, unchanged=2)
        assert search_names(reader, "? on table") == ["apart.jpg", "cup.jpg", "cup.jpg"]
        assert search_names(reader, "person riding horse") == ["both.jpg"]
        assert index.remove(graph_file) == Changes(removed=4)
        assert search_names(reader, "? on ?") == []
    with pytest.raises(UsageError, match="has no entries from"):
        index.remove(graph_file)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"cup"', "cup", "line 3: not valid JSON"), ("0.5}", "-2}", "line 3: .* 0 to 1, not -2")],
)
def test_invalid_line_is_reported_and_removes_nothing(index, graph_file, old, new, message):
    index.update(graph_file)
    graph_file.write_text(graph_file.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        index.update(graph_file)
    assert len(index) == 4


def test_empty_file_removes_nothing(index, graph_file):
    index.update(graph_file)
    graph_file.write_text("\n")
    with pytest.raises(DataError, match="no graphs in this file"):
        index.update(graph_file)
    assert len(index) == 4


@pytest.mark.parametrize("content", [b"\n", b'{"objects": []}\n' * 99, None])
def test_other_file_format_is_rejected_unmodified(tmp_path, content):
    path = tmp_path / "other.db"
    if content:
        path.write_bytes(content)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("CREATE TABLE photos (id)")
    original = path.read_bytes()
    with pytest.raises(UsageError, match="not a relscene search index"):
        SearchIndex(path)
    assert path.read_bytes() == original


def test_newer_or_corrupt_index_is_rejected(index, graph_file, tmp_path):
    index.update(graph_file)
    (tmp_path / "cut.db").write_bytes((tmp_path / "index.db").read_bytes()[:20000])
    with pytest.raises(DataError, match="add the images again"):
        SearchIndex(tmp_path / "cut.db").search("cup on table")
    with closing(sqlite3.connect(tmp_path / "index.db")) as connection:
        connection.execute("PRAGMA user_version = 4")
    with pytest.raises(DataError, match="upgrade relscene"):
        SearchIndex(tmp_path / "index.db")


def test_index_moves_with_its_sources(graph_file, tmp_path):
    (tmp_path / "before").mkdir()
    with SearchIndex(tmp_path / "before/index.db") as index:
        index.update(shutil.move(graph_file, tmp_path / "before"))
    new_directory = (tmp_path / "before").rename(tmp_path / "after")
    with SearchIndex(new_directory / "index.db") as index:
        assert index.search("cup on table")[0].image == str(new_directory / "cup.jpg")
        assert index.update(new_directory / graph_file.name) == Changes(unchanged=4)


KILL_SCRIPT = """
import os, signal, sys
from relscene.search import SearchIndex
from relscene.search import postings
from relscene.search import writer

def build_and_kill(connection, segment_id, build=postings.build_postings, **options):
    connection.execute("PRAGMA cache_size = 1")  # spills the open transaction to the file
    build(connection, segment_id, **options)
    if segment_id == 2:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

postings.SEGMENT_SIZE, postings.build_postings, writer._BATCH_SIZE = 16, build_and_kill, 10
SearchIndex(sys.argv[1]).update(sys.argv[2])
"""


def test_killed_update_leaves_usable_index(tmp_path, make_graph, small_segments):
    path, file = tmp_path / "index.db", tmp_path / "many.jsonl"
    write_graphs(file, (make_graph(str(n), f"dog on sofa {n / 100}") for n in range(100)))
    assert subprocess.run([sys.executable, "-c", KILL_SCRIPT, path, file]).returncode not in (0, 1)
    assert (tmp_path / "index.db-journal").exists()
    with SearchIndex(path, create=False) as index:
        assert search_names(index, "dog on sofa", top=99) == [str(n) for n in range(39, -1, -1)]
        assert index.update(file) == Changes(added=60, unchanged=40)
        assert search_names(index, "dog on sofa", top=200) == [str(n) for n in range(99, -1, -1)]


def test_moved_graph_file_replaces_its_earlier_entries(index, graph_file, tmp_path):
    index.update(graph_file)
    (tmp_path / "moved").mkdir()
    index.update(shutil.move(graph_file, tmp_path / "moved"))
    assert [hit.image for hit in index.search("cup on table")] == [str(tmp_path / "moved/cup.jpg")]


@pytest.mark.parametrize("name", ["out/graphs.csv", "out/graphs.tsv", "out/graphs.json"])
def test_csv_and_coco_files_are_indexed(cli, index, graph_file, tmp_path, name):
    write_graphs(graph_file, [g.replace(width=99, height=99) for g in read_graphs(graph_file)])
    assert cli("convert", graph_file, tmp_path / name).returncode == 0
    added_count = index.update(tmp_path / name).added
    [hit] = index.search("person riding horse, person wearing hat")
    assert (hit.score, Path(hit.image).name) == (0.6, "both.jpg")
    assert index.update(tmp_path / name) == Changes(unchanged=added_count)


def test_a_word_finds_its_kinds_but_not_its_siblings(tmp_path):
    def build_graph(subject, predicate):
        boxes = [[0, 0, 50, 50], [10, 10, 90, 90]]
        return SceneGraph([subject, "horse"], boxes, [(0, 1)], [predicate], image=f"{subject}.jpg")

    graphs = [build_graph("man", "riding on"), build_graph("woman", "feeding")]
    write_graphs(tmp_path / "graphs.jsonl", graphs)
    with SearchIndex(tmp_path / "index.db") as index:
        index.update(tmp_path / "graphs.jsonl")
        assert [hit.graph.labels[0] for hit in index.search("person ? horse")] == ["man", "woman"]
        assert [hit.graph.labels[0] for hit in index.search("person ride animal")] == ["man"]
        assert not index.search("woman riding horse")
