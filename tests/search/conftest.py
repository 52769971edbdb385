import numpy as np
import pytest

from relscene import SceneGraph, SearchIndex, write_graphs
from relscene.search import pattern_join, postings, retrieval


@pytest.fixture(autouse=True)
def fake_encoder(monkeypatch):
    """Make unknown terms similar to no name, without loading a network."""
    monkeypatch.setattr(
        "relscene.search.query_engine._embed_terms", lambda t: np.zeros((len(t), 2))
    )


@pytest.fixture
def small_segments(monkeypatch):
    """Make a few dozen graphs span many segments, chunks, rounds and batches."""
    monkeypatch.setattr(postings, "SEGMENT_SIZE", 16)
    monkeypatch.setattr(postings, "_MAX_CHUNK_SIZE", 3)
    monkeypatch.setattr(retrieval, "_INITIAL_DEPTH", 1)
    monkeypatch.setattr(pattern_join, "_BATCH_SIZE", 8)


@pytest.fixture
def make_graph():
    """Return a function that builds a graph from lines such as "person.1 ride horse 0.8"."""

    def parse_graph(image, *lines):
        rows = [line.split() for line in lines]
        nodes = list(dict.fromkeys(name for row in rows for name in (row[0], row[2])))
        return SceneGraph(
            [node.partition(".")[0] for node in nodes],
            [[10 * index, 5, 10 * index + 30, 45] for index in range(len(nodes))],
            [[nodes.index(row[0]), nodes.index(row[2])] for row in rows],
            [row[1] for row in rows],
            relation_scores=[float(row[3]) for row in rows] if rows and rows[0][3:] else None,
            image=image,
        )

    return parse_graph


@pytest.fixture
def graph_file(tmp_path, make_graph):
    graphs = [
        make_graph("both.jpg", "person.1 ride horse 0.6", "person.1 wear hat 0.7"),
        make_graph("apart.jpg", "person.1 ride horse 0.9", "person.2 wear hat 0.8"),
        make_graph("cup.jpg", "cup on table 0.5"),
        make_graph("empty.jpg"),
    ]
    write_graphs(tmp_path / "graphs.jsonl", graphs)
    return tmp_path / "graphs.jsonl"


@pytest.fixture
def index(tmp_path):
    with SearchIndex(tmp_path / "index.db") as search_index:
        yield search_index
