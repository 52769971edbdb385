"""The shipped RRM and SGTR, through the public interface."""

import json

import numpy as np
import pytest
from PIL import Image

import relscene
from relscene import SceneGraph
from relscene.errors import UsageError


@pytest.fixture(scope="module", params=["rrm", pytest.param("sgtr", marks=pytest.mark.slow)])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def one_stage(name):
    return relscene.load(name)


@pytest.fixture(scope="module")
def ranked(one_stage, samples):
    return one_stage.rank(samples / "coffee.png")


def test_graph_is_short_and_ranked_list_shares_nodes(one_stage, ranked, samples):
    graph = one_stage.predict(samples / "coffee.png")
    assert ("cup", "on") in [(graph.labels[r.subject], r.predicate) for r in graph.relations]
    assert len(graph.pairs) <= 15
    assert len(np.unique(ranked.pairs, axis=0)) >= 50
    assert ranked.merge_duplicates(0.72) == ranked
    assert not one_stage.predict(np.zeros((5, 5, 3), np.uint8)).labels


def test_supplied_boxes_are_refused(one_stage, samples):
    with pytest.raises(UsageError, match="SGDet"):
        one_stage.predict(samples / "coffee.png", boxes=[[0, 0, 50, 50]])


def test_rrm_gives_the_rough_and_the_refined_graph(cli, samples, tmp_path):
    image_path = samples / "coffee.png"
    graphs = relscene.load("rrm").predict_stages(image_path)
    assert list(graphs) == ["rough", "refined"]
    assert graphs["rough"] != graphs["refined"]
    options = ("--model", "rrm", "--stage", "rough", "--draw", tmp_path, "--side-by-side")
    assert cli("predict", image_path, *options).stdout == f"{graphs['rough']}\n"
    visualization = Image.open(tmp_path / "coffee.graph.png")
    assert visualization.tobytes() == relscene.draw_side_by_side(image_path, graphs).tobytes()
    assert cli("predict", image_path, *options[4:]).returncode == 2
    assert cli("predict", image_path, "--stage", "rough").returncode == 2


@pytest.mark.slow
def test_evaluate_supports_only_sgdet(cli, name, ranked, tmp_path):
    best = ranked.keep_relations([0])
    truth = SceneGraph(best.labels, best.boxes, best.pairs, best.predicates, image=best.image)
    relscene.write_graphs(tmp_path / "truth.jsonl", [truth])
    command = ("evaluate", "--truth", tmp_path / "truth.jsonl", "--model", name, "--json")
    assert json.loads(cli(*command).stdout)["metrics"]["R@20"] == 100
    assert cli(*command, "--task", "predcls").returncode == 2
