import csv
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.datasets import open_dataset, stream_graphs
from relscene.errors import DataError
from relscene.formats.coco_file import write_coco
from relscene.formats.csv_file import write_csv
from relscene.formats.graph_file import write_graphs
from relscene.structures.graph import SceneGraph

NAMES = ["cat", "=SUM(A1)", "'=x", "-1", "@a", "'", 'a "b", c; d', "<script>", "猫", "1.234", "0"]
NAMES += ["a;=1;b", "a,'-b", "[x]", "a|@b"]
names = st.sampled_from(NAMES)
numbers = st.floats(0, 4000) | st.integers(0, 4_000_000).map(lambda n: n / 1000)
sides = st.none() | st.integers(1, 5000)


@st.composite
def generate_graph(draw, image):
    def draw_list(strategy, count):
        return draw(st.lists(strategy, min_size=count, max_size=count))

    def draw_scores(count):
        return draw_list(st.floats(-2, 2), count) if count and draw(st.booleans()) else None

    count = draw(st.integers(0, 4))
    relation_count = draw(st.integers(0, 4)) if count else 0
    starts = np.reshape(draw_list(numbers, 2 * count), (-1, 2)) - draw(st.integers(0, 1))
    return SceneGraph(
        draw_list(names, count),
        np.hstack([starts, starts + np.reshape(draw_list(numbers, 2 * count), (-1, 2)) + 1]),
        np.reshape(draw_list(st.integers(0, max(count - 1, 0)), 2 * relation_count), (-1, 2)),
        draw_list(names, relation_count),
        object_scores=draw_scores(count),
        relation_scores=draw_scores(relation_count),
        attributes=draw_list(st.lists(names, max_size=2, unique=True), count),
        image=image if "\n" in image else f"{draw(names)}{image}",
        width=draw(sides),
        height=draw(sides),
    )


datasets = st.tuples(generate_graph("a.jpg"), generate_graph("a\nb/c.png")).map(list)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trips")


@given(datasets, st.sampled_from(["a.jsonl", "a.jsonl.gz"]))
def test_graph_file_round_trip(directory, expected, name):
    write_graphs(directory / name, expected)
    assert (
        list(stream_graphs(directory / name)) == open_dataset(directory / name).graphs == expected
    )


@given(datasets, st.sampled_from(["a.csv", "a.tsv", "a.csv.gz"]))
def test_csv_round_trip(directory, expected, name):
    write_csv(directory / name, expected)
    assert list(stream_graphs(directory / name)) == expected


@given(datasets)
def test_coco_round_trip(directory, expected):
    write_coco(directory / "a.json", expected)
    for actual, graph in zip(stream_graphs(directory / "a.json"), expected, strict=True):
        assert actual.boxes == pytest.approx(graph.boxes, abs=1e-8)  # COCO stores the size
        assert actual.replace(boxes=graph.boxes) == graph


def test_formula_cells_are_escaped(tmp_path):
    graph = SceneGraph(["=1+1", "+x"], [[0, 0, 1, 1]] * 2, [[0, 1]], ["@on"], image="-a.jpg")
    write_csv(tmp_path / "a.csv", [graph])
    _, row = csv.reader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines())
    assert row[:4] == ["'-a.jpg", "'=1+1", "'@on", "'+x"]


@pytest.mark.parametrize(
    ("write", "images", "message"),
    [
        (write_csv, ["a.jpg", "a.jpg"], "graph 2 .* listed twice"),
        (write_csv, ["a\n,b.jpg"], "line break and the delimiter"),
        (write_csv, [None], "has no name"),
        (write_csv, ["a"], "no object, no size"),
        (write_csv, ["caf\udce9.jpg"], "not Unicode"),
        (write_coco, [None], "has no image name"),
    ],
)
def test_graph_that_cannot_round_trip_is_rejected(tmp_path, write, images, message):
    with pytest.raises(DataError, match=message):
        write(tmp_path / "a", [SceneGraph(image=image) for image in images])
    assert not list(tmp_path.iterdir())


@given(st.text(" \t;,\"'=+-@a", min_size=1, max_size=8).filter(str.strip))
def test_no_delimiter_choice_exposes_a_formula(directory, name):
    graph = SceneGraph([name], [[0, 0, 9, 9]], attributes=[[name, name]], image="a.jpg")
    write_csv(directory / "a.csv", [graph])
    cells = re.split(r"[,;\t\n]", (directory / "a.csv").read_text("utf-8-sig"))
    assert not [cell for cell in cells if cell.lstrip(' "').startswith(tuple("=+-@"))]
