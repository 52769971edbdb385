import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relscene.errors import DataError
from relscene.structures.boxes import build_duplicate_matrix
from relscene.structures.graph import Relation, SceneGraph, SceneObject

GRAPH = SceneGraph(
    ["person", "horse", "person", "tree"],
    [[0, 0, 10, 20], [0, 10, 30, 30], [0, 0, 10, 19], [40, 0, 50, 30]],
    [(0, 1), (2, 1), (0, 2)],
    ["ride", "on", "next to"],
    object_scores=[0.6, 0.9, 0.8, 0.5],
    relation_scores=[0.82, 0.5, 0.1],
    image="a.jpg",
    width=64,
    height=48,
)


@st.composite
def generate_graphs(draw):
    count = draw(st.integers(0, 6))
    labels = [draw(st.sampled_from(["cup", "mug"])) for _ in range(count)]
    boxes = [[i / 10, 0, draw(st.integers(5, 12)), 9] for i in range(count)]  # all distinct
    indices = st.integers(0, max(0, count - 1))
    pairs = draw(st.lists(st.tuples(indices, indices), max_size=2 * count))
    graph = SceneGraph(labels, boxes, pairs, [f"p{i}" for i in range(len(pairs))])
    if draw(st.booleans()):
        return graph.replace(object_scores=range(count), relation_scores=range(len(pairs)))
    return graph


def list_triplets(graph):
    nodes = graph.objects
    return [(nodes[r.subject], r.predicate, nodes[r.object], r.score) for r in graph.relations]


def test_records():
    assert GRAPH.objects[1] == SceneObject("horse", (0, 10, 30, 30), 0.9)
    assert GRAPH.relations[1] == Relation(2, "on", 1, 0.5)
    assert GRAPH.node_names == ["person.1", "horse.1", "person.2", "tree.1"]
    assert repr(GRAPH) == "<SceneGraph of a.jpg: 4 objects, 3 relations>"


def test_str_lists_relations_then_isolated_objects():
    assert str(GRAPH).splitlines() == [
        "person.1 riding horse.1  0.82",
        "person.2 on horse.1  0.50",
        "person.1 next to person.2  0.10",
        "tree.1  0.50",
    ]


def test_str_escapes_control_characters():
    assert str(SceneGraph(["马\x1b[2J\n"], [[0, 0, 1, 1]])) == r"马\x1b[2J\n.1"


def test_empty_graph():
    empty = SceneGraph()
    assert (empty.boxes.shape, empty.pairs.shape, str(empty)) == ((0, 4), (0, 2), "")
    assert empty.merge_duplicates() == empty.keep_objects([]) == empty


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": "cats"}, "single string"),
        ({"labels": ["a", " ", "c", "d"]}, "object 1: its label"),
        ({"predicates": ["a", "b", 7]}, "relation 2: its predicate"),
        ({"boxes": np.zeros((3, 4))}, r"expected shape \(4, 4\), got \(3, 4\)"),
        ({"boxes": [[0, 0, 1, 1]] * 3 + [[0, 0, 1]]}, "box must be 4 numbers"),
        ({"boxes": [[0, 0, 1, 1]] * 3 + [[0, 0, np.nan, 1]]}, "object 3: its box"),
        ({"boxes": [[5, 0, 1, 1]] * 4}, "object 0: .* ends before it starts"),
        ({"pairs": [(0, 1), (0, 4), (0, 1)]}, "relation 1: its object is 4"),
        ({"pairs": [(-1, 1)] * 3}, "its subject is -1"),
        ({"pairs": [(0.5, 1)] * 3}, "its subject is 0.5"),
        ({"object_scores": [1]}, "object's score"),
        ({"relation_scores": [1, np.inf, 0]}, "relation 1: its score"),
        ({"width": 0}, "width must be a positive"),
        ({"height": True}, "height must be a positive"),
        ({"image": 3}, "image must be a file name"),
    ],
)
def test_validation_error_names_the_item(change, message):
    with pytest.raises(DataError, match=message):
        GRAPH.replace(**change)


def test_graph_is_immutable():
    boxes = GRAPH.boxes.copy()
    graph = GRAPH.replace(boxes=boxes)
    boxes[0] = 7
    assert graph == GRAPH
    with pytest.raises(AttributeError):
        graph.image = "b.jpg"
    for array in (graph.boxes, graph.pairs, graph.object_scores, graph.relation_scores):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize("change", [{"width": 65}, {"image": None}, {"relation_scores": None}])
def test_equality_compares_every_field(change):
    assert GRAPH.replace(**change) != GRAPH


def test_pickle_and_deepcopy():
    assert pickle.loads(pickle.dumps(GRAPH)) == copy.deepcopy(GRAPH) == GRAPH


def test_removing_an_object_reindexes_relations():
    kept = GRAPH.keep_objects([2, 1])
    assert kept.labels == ("person", "horse")
    assert kept.relations == [Relation(0, "on", 1, 0.5)]
    assert (kept.image, kept.width, kept.height) == ("a.jpg", 64, 48)


@given(generate_graphs(), st.data())
def test_keep_objects_keeps_exactly_their_triplets(graph, data):
    rows = data.draw(st.permutations(range(len(graph.labels))))[data.draw(st.integers(0, 2)) :]
    kept = graph.keep_objects(rows)
    assert kept.objects == [graph.objects[row] for row in rows]
    assert list_triplets(kept) == [
        s for s in list_triplets(graph) if {s[0], s[2]} <= set(kept.objects)
    ]
    mask = np.isin(range(len(graph.labels)), rows)
    assert graph.keep_objects(mask) == graph.keep_objects(sorted(rows))


@given(generate_graphs())
def test_keep_relations_reorders(graph):
    kept = graph.keep_relations(range(len(graph.predicates))[::-2])
    assert (kept.objects, kept.relations) == (graph.objects, graph.relations[::-2])


def test_duplicates_merge_into_best_box():
    merged = GRAPH.merge_duplicates()
    assert merged.objects == GRAPH.objects[1:]
    assert merged.pairs.tolist() == [[1, 0], [1, 0], [1, 1]]
    assert GRAPH.merge_duplicates(0.96) == GRAPH


@given(generate_graphs())
def test_merging_removes_duplicates_and_keeps_relations(graph):
    merged = graph.merge_duplicates()
    assert not np.triu(build_duplicate_matrix(merged.boxes, np.array(merged.labels), 0.7), 1).any()
    before, after = (
        [(s.label, p, o.label) for s, p, o, _ in list_triplets(g)] for g in (graph, merged)
    )
    assert before == after


def test_merging_keeps_all_attributes_with_those_of_the_best_box_first():
    graph = GRAPH.replace(attributes=[["tall", "young"], [], ["young", "smiling"], ["green"]])
    assert graph.merge_duplicates().attributes == ((), ("young", "smiling", "tall"), ("green",))


def test_rescale_requires_a_recorded_size():
    assert GRAPH.rescale(32, 96).boxes[1].tolist() == [0, 20, 15, 60]
    assert GRAPH.replace(width=None).rescale(32, 96).boxes.tolist() == GRAPH.boxes.tolist()
