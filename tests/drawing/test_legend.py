import numpy as np

from relscene.drawing.legend import PALETTE, make_legend, make_matching_legends
from relscene.structures.graph import SceneGraph


def make_cups(count, pairs=(), **scores):
    boxes = [[10 * i, 0, 10 * i + 9, 9] for i in range(count)]
    return SceneGraph(["cup"] * count, boxes, pairs, ["on"] * len(pairs), **scores)


def test_phrases_are_unique_and_keep_the_graph_order():
    graph = SceneGraph(
        ["tree", "horse", "person"],
        np.zeros((3, 4)),
        [(2, 1)] * 3,
        ["on", "ride", "rid"],
        relation_scores=[0.2, 0.9, 0.5],
    )
    legend = make_legend(graph)
    assert legend.names == ["person.1", "horse.1", "tree.1"]
    assert legend.phrases == {(0, 1): ["on", "riding"]}
    assert legend.notes == []


def test_first_relations_are_kept_regardless_of_score():
    graph = make_cups(120, [(0, i) for i in range(1, 101)], relation_scores=np.arange(100))
    legend = make_legend(graph)
    assert legend.names == [f"cup.{i}" for i in range(1, 32)]
    assert legend.notes == ["30 of 100 relations", "31 of 120 objects"]
    without_diagram = make_legend(graph, boxes_only=True)
    assert without_diagram.names[31:] == [f"cup.{i}" for i in range(32, 41)]
    assert without_diagram.colors[:31] == legend.colors


def test_objects_are_truncated_by_score():
    graph = make_cups(300, object_scores=np.arange(300))
    legend = make_legend(graph)
    assert legend.names[0] == "cup.300"
    assert legend.boxes[0].tolist() == graph.boxes[299].tolist()
    assert legend.notes == ["40 of 300 objects"]


def test_displayed_relations_keep_their_objects():
    assert len(make_legend(make_cups(70, [(2 * i, 2 * i + 1) for i in range(30)])).names) == 60


def test_colors_are_reused_away_from_overlapping_boxes():
    graph = make_cups(len(PALETTE) + 1)
    colors = make_legend(graph.replace(boxes=[*graph.boxes[:-1], graph.boxes[0]])).colors
    assert colors == [*PALETTE, PALETTE[1]]


def test_name_has_one_color_across_legends():
    boxes = [[0, 0, 5, 5], [4, 4, 9, 9]]
    first, second = make_matching_legends(
        SceneGraph(labels, boxes) for labels in (["a", "b"], ["c", "a"])
    )
    assert second.colors[1] == first.colors[0] and second.colors[0] not in first.colors


def test_note_counts_relations_cut_by_top():
    graph = make_cups(2, [(0, 1)], omitted_relation_count=4)
    assert make_legend(graph).notes == ["1 of 5 relations"]
