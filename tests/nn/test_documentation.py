"""Runs the code of docs/research.md, with a tiny two-stage model instead of easg-dense."""

import pickle
import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from untrained import two_stage

import relscene
from relscene import nn
from relscene.errors import ModelError
from relscene.models import registry

PAGE = (Path(__file__).parents[2] / "docs" / "research.md").read_text(encoding="utf-8")


@pytest.fixture
def code_blocks(working_directory, untrained, monkeypatch):
    """The page's blocks after the first, which becomes the importable module pair_head."""
    page = PAGE.replace('"easg-dense"', repr(str(untrained(two_stage()))))
    head, *others = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    (working_directory / "pair_head.py").write_text(head)
    monkeypatch.syspath_prepend(working_directory)
    yield others
    sys.modules.pop("pair_head", None)


def test_the_head_learns_in_the_loop_and_its_checkpoint_needs_the_registration(code_blocks):
    exec(code_blocks[0], variables := {})
    model = relscene.load("pair-head.safetensors", device="cpu", runtime="torch")
    for truth, graph in zip(variables["truth"].graphs, variables["graphs"], strict=True):
        loaded = model.rank(truth.image, boxes=truth.boxes, labels=truth.labels)
        assert loaded.relations[0][:3] == graph.relations[0][:3] == truth.relations[0][:3]
    assert variables["report"].metrics["R@50"] == 100
    assert pickle.loads(pickle.dumps(variables["loader"].dataset))[0][0].inputs  # cached features
    assert model.rank("photo.jpg").predicates
    assert model.rank("photo.jpg", boxes=truth.boxes).predicates
    assert model.rank("photo.jpg", boxes=truth.boxes, labels=["zebra", "hat"]).predicates

    continued = nn.prepare_training("pair-head.safetensors", data="train.jsonl")
    expected = variables["module"].network.labels.weight.half().float()
    assert continued.network.labels.weight.equal(expected)

    registry._registered_classes.clear()
    with pytest.raises(ModelError, match=r"unknown model kind 'pair-head'.*register_architecture"):
        relscene.load("pair-head.safetensors", device="cpu")


@pytest.mark.parametrize("runtime", ["torch", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_commands_find_an_installed_head(code_blocks, working_directory, cli, runtime):
    entry_points, recipe, commands = code_blocks[1:4]
    [(group, entries)] = tomllib.loads(entry_points)["project"]["entry-points"].items()
    (metadata := working_directory / "pair_head-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: pair-head\nVersion: 1\n")
    lines = [f"[{group}]", *(f"{kind} = {target}" for kind, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    (working_directory / "recipe.toml").write_text(
        "view_count = 1\n" + recipe.replace("= 30", "= 2")
    )
    for command in commands.splitlines():
        registry._registered_classes.clear()
        result = cli(*shlex.split(command)[1:], "--runtime", runtime, "--device", "cpu")
        assert result.returncode == 0, result.stderr
        assert result.stdout.startswith("PredCls") or "evaluate" not in command


def test_the_inference_example_gives_a_graph_and_gradients(code_blocks):
    exec(code_blocks[4], variables := {})
    assert variables["graph"].predicates and variables["graph"].width == 96
    assert variables["predictions"].predicate_scores.requires_grad


def test_the_listed_functions_exist():
    rows = re.findall(r"^\| `(losses|box_ops|layers)`.*?\|(.*)\|$", PAGE, re.MULTILINE)
    assert len(rows) == 4
    for module_name, cell in rows:
        assert set(re.findall(r"`(\w+)`", cell)) <= set(dir(getattr(nn, module_name)))
