"""``relscene export``, and its directory without torch or a network."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from likeness import assert_alike

import relscene
from relscene.errors import ModelError
from relscene.export.parity import ParityChecker
from relscene.inference.backends import RuntimeOptions, load_backend
from relscene.inference.backends.onnx_export import write_standalone_graph
from relscene.inference.graphs import Graph
from relscene.models.graph_spec import GraphSpec

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "onnx_predict.py"
BOXES = [[170, 17, 412, 305], [0, 0, 600, 400]]


@pytest.mark.slow
def test_export_loads_without_torch_network_or_shipped_graphs(cli, samples, tmp_path, monkeypatch):
    image_path, directory = samples / "coffee.png", tmp_path / "export"
    result = cli("export", "--model", "easg-dense", "--out", directory)
    assert result.returncode == 0 and "dino.onnx" in result.stdout, result.stderr
    manifest = json.loads((directory / "model.json").read_text())
    assert manifest["backbones"]["dino"]["view"] == {"kind": "square", "side": 336}
    onnx.checker.check_model(head := onnx.load(directory / "sgdet.onnx"))
    assert {"text.objects", "text.predicate_bias"} <= {value.name for value in head.graph.input}

    shipped = relscene.load("easg-dense", device="cpu")
    calls = [{}, {"boxes": BOXES, "labels": ["teacup", "table"]}]
    expected = [shipped.rank(image_path, **arguments) for arguments in calls]
    monkeypatch.setattr("relscene.inference.backends.has_torch", lambda: False)
    monkeypatch.setattr("relscene.inference.backends.onnx_files.SHIPPED_GRAPHS", tmp_path)
    for name in ("HF_HUB_CACHE", "RELSCENE_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    exported = relscene.load(directory, device="cpu")
    assert exported.runtime == shipped.runtime
    for graph, arguments in zip(expected, calls, strict=True):
        assert_alike(graph, exported.rank(image_path, **arguments))

    command = [sys.executable, "-I", EXAMPLE_PATH, directory, image_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "cup\ton\ttable" in result.stdout, result.stderr

    (directory / "sgdet.onnx").unlink()
    with pytest.raises(ModelError, match=r"sgdet\.onnx is missing"):
        relscene.load(directory, device="cpu")


def test_graph_that_differs_from_pytorch_is_rejected(tmp_path):
    def scale_pixels(inputs):
        return {"output": inputs["pixels"] * (2.0 if torch.compiler.is_exporting() else 1.0)}

    pixels = np.ones((2, 2, 3), np.uint8)
    spec = GraphSpec(torch.nn.Identity(), scale_pixels, {"pixels": torch.tensor(pixels[None])})
    graph = Graph("divergent", "key", lambda: spec, is_backbone=True)
    write_standalone_graph(graph, tmp_path / "divergent.onnx")
    checker = ParityChecker(tmp_path, load_backend(RuntimeOptions("cpu", "torch")), 1)
    with pytest.raises(ModelError, match="divergent graph differs from PyTorch"):
        checker.check_graph(graph, [{"divergent": pixels}])


def test_misuse_is_named_and_nothing_is_written(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("notes")
    for arguments, exit_code, message in (
        (("--out", tmp_path), 2, "not an empty directory"),
        (("--out", tmp_path / "a", "--model", "nothing"), 2, "neither a checkpoint"),
        (("--out", tmp_path / "a", "--photo", tmp_path / "notes.txt"), 1, "notes.txt"),
    ):
        result = cli("export", *arguments)
        assert result.returncode == exit_code and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
