import numpy as np
import pytest

from relscene import SceneGraph
from relscene.viewer.view_model import build_view_models

BOXES = [[0, 0, 20, 30], [10, 10, 40, 50], [100, 100, 120, 130], [200, 0, 220, 30]]


def get_unique_relations(*graphs):
    return [scene["uniqueRelations"] for scene in build_view_models(graphs)]


def test_relation_is_shared_if_its_names_and_boxes_match():
    first = SceneGraph(["person", "horse", "person"], BOXES[:3], [[0, 1], [2, 1]], ["ride"] * 2)
    second = SceneGraph(["horse", "person"], BOXES[1::-1], [[1, 0], [1, 0]], ["on", "ride"])
    assert get_unique_relations(first, second) == [[1], [0]]
    assert get_unique_relations(first, SceneGraph()) == [[0, 1], []]
    assert get_unique_relations(first) == [[]]


def test_compared_graphs_give_an_object_one_name_and_color():
    rough = SceneGraph(["person"] * 3, np.array(BOXES)[[3, 2, 0]] + 1, [[0, 1]], ["near"])
    refined = SceneGraph(["person"] * 3, BOXES[:3], [[0, 1]], ["near"])
    left, right = build_view_models([rough, refined])
    assert left["names"] == ["person.4", "person.3", "person.1"]
    assert right["names"] == refined.node_names
    assert left["colors"][1:] == [right["colors"][2], right["colors"][0]]
    assert len({*left["colors"], *right["colors"]}) == 4


@pytest.mark.parametrize(("object_count", "relation_count"), [(1, 2), (2, 30), (9, 12), (60, 100)])
def test_diagram_indices_refer_to_the_graph(object_count, relation_count):
    rng = np.random.default_rng(0)
    pairs = rng.integers(0, object_count, (relation_count, 2))
    predicates = [f"p{number}" for number in rng.integers(0, 9, relation_count)]
    graph = SceneGraph(["thing"] * object_count, [BOXES[0]] * object_count, pairs, predicates)
    [scene] = build_view_models([graph])
    object_indices = {node["object"] for node in scene["diagram"]["nodes"]}
    assert len(scene["colors"]) == object_count
    assert scene["diagram"]["edges"]
    for edge in scene["diagram"]["edges"]:
        [pair] = {tuple(pairs[index]) for index in edge["relations"]}
        assert object_indices >= set(pair)
    assert ("30 of" in scene["diagram"]["note"]) == (relation_count == 100)
