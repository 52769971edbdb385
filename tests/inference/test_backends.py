"""The backends, the shipped graphs, the cache and the base install."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from untrained import two_stage

import relscene
from relscene.checkpoints.format import find_checkpoint, list_shipped_models, read_checkpoint
from relscene.checkpoints.metadata import BackboneMetadata, SquareView
from relscene.errors import UsageError
from relscene.inference import backends
from relscene.inference.backends import RuntimeOptions, file_cache, load_backend
from relscene.inference.backends.onnx_files import SHIPPED_GRAPHS
from relscene.inference.calibration import measure_int8_ranges
from relscene.inference.graphs import Graph, flatten_fields, list_graphs
from relscene.inference.label_space import build_text_embeddings
from relscene.inference.preprocessing import resize_image
from relscene.inference.session import InferenceSession
from relscene.models.graph_spec import GraphSpec

BLOCK_TORCH_EXTRA = """
import os, sys
BLOCKED = {"torch", "torchvision", "transformers", "timm", "accelerate", "onnx", "onnx_ir"}
BLOCKED |= {"onnxscript", "onnxruntime", "huggingface_hub"}
class FilteredFinder:
    def __init__(self, finder):
        self.finder = finder
    def __getattr__(self, name):
        return getattr(self.finder, name)
    def find_spec(self, name, *arguments):
        return None if name in BLOCKED else self.finder.find_spec(name, *arguments)
sys.meta_path[:] = map(FilteredFinder, sys.meta_path)
"""
EXIT_ON_NETWORK_USE = """
import os, sys
events = ("socket.connect", "socket.getaddrinfo", "socket.sendto")
sys.addaudithook(lambda event, _: event in events and os._exit(9))
"""


def run_python(code, *arguments, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "CI"} | variables
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", list_shipped_models())
def test_every_graph_of_a_shipped_model_is_in_the_package(name):
    for graph in list_graphs(read_checkpoint(find_checkpoint(name))).values():
        assert (SHIPPED_GRAPHS / f"{graph.file_stem}.onnx").exists(), "run scripts/build_graphs.py"


def test_base_install_runs_each_kind_of_model(model, image_path, untrained, tmp_path):
    code = """
import numpy, relscene
from relscene.cli import main
image_path, checkpoint_path, directory = sys.argv[1:]
for name in ("default", "easg-dense", "rrm", "ssas"):
    model = relscene.load(name)
    assert model.refer(image_path, "mug on table", threshold=0), name
graph = relscene.load().predict(image_path)
assert relscene.draw(image_path, graph).width > 0
relscene.write_graphs(graphs_path := f"{directory}/graphs.jsonl", [graph])
for arguments in (
    ["search", f"{directory}/index.db", "mug on table", "--add", graphs_path],
    ["evaluate", "--truth", graphs_path, "--model", "easg-dense"],
    ["predict", image_path, "--model", checkpoint_path],
    ["predict", image_path, "--runtime", "torch"],
    ["predict", image_path, "--detector", "facebook/detr-resnet-50"],
    ["export", "--out", f"{directory}/export"],
    ["train", "--data", graphs_path, "--out", f"{directory}/run"],
):
    try:
        main(arguments)
    except SystemExit as exit:
        print("exit", exit.code or 0)
assert not BLOCKED & set(sys.modules)
"""
    result = run_python(BLOCK_TORCH_EXTRA + code, image_path, untrained(two_stage()), tmp_path)
    assert result.returncode == 0, result.stderr
    exit_codes = [line[5:] for line in result.stdout.splitlines() if line.startswith("exit ")]
    assert "".join(exit_codes) == "0022222", result.stderr
    assert "coffee.png" in result.stdout and result.stderr.count('pip install ".[torch]"') >= 5


def test_warm_start_is_offline_and_leaves_openvino_usable(model, image_path, tmp_path):
    code = """
import relscene, types
environment = dict(os.environ)
print(relscene.load(device="cpu").predict(sys.argv[1]))
assert not {"torch", "httpx2", "openvino_telemetry"} & set(sys.modules)
assert "relscene.inference.referring.service" not in sys.modules
assert dict(os.environ) == environment
import openvino
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="converter")
assert openvino.convert_model == "converter"
"""
    relscene.load(device="cpu")
    result = run_python(EXIT_ON_NETWORK_USE + code, image_path, HOME=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    assert "cup" in result.stdout and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        # Compiling a graph takes seconds, and other tests already compile these four.
        pytest.param(
            name, marks=[pytest.mark.slow] * (name not in ("default", "easg-dense", "rrm", "ssas"))
        )
        for name in list_shipped_models()
    ],
)
def test_shipped_head_graphs_match_the_code(name, image_path):
    checkpoint = read_checkpoint(find_checkpoint(name))
    exported = InferenceSession(checkpoint, RuntimeOptions("cpu"))
    eager = InferenceSession(checkpoint, RuntimeOptions("cpu", "torch"))
    image = Image.open(image_path).convert("RGB")
    views = tuple(resize_image(image, b.view) for b in checkpoint.metadata.backbones.values())
    task = "sgdet" if "sgdet" in eager.graphs else "attend"
    # The attention of absent classes is so small that the runtimes' rounding dominates it.
    names = checkpoint.vocabulary
    query = [names.find_object("cup"), names.find_predicate("on"), names.find_object("table")]
    inputs = exported.extract_features(task, [views]) | {"query_indices": np.array([query])}
    inputs |= flatten_fields("text", build_text_embeddings(checkpoint, 0.3))
    output_name = f"{checkpoint.stages[-1]}.triplet_scores" if task == "sgdet" else "maps"
    actual, expected = (s.run_graph(task, inputs)[output_name][0, :20] for s in (exported, eager))
    assert np.allclose(actual, expected, atol=1e-4), "run scripts/build_graphs.py"


@pytest.mark.slow
def test_shipped_backbone_graphs_agree_with_pytorch(image_path):
    exported, eager = (relscene.load("easg", device="cpu", runtime=r) for r in ("auto", "torch"))
    assert eager.runtime == "PyTorch, cpu, fp32"
    actual, expected = (each.predict(image_path) for each in (exported, eager))
    assert set(actual.labels) == set(expected.labels)
    assert np.allclose(actual.relation_scores[:2], expected.relation_scores[:2], atol=0.08)


class OutlierBackbone(torch.nn.Module):
    """Its first linear layer receives one channel that is 100 times as large as the others."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution, self.linear = torch.nn.Conv2d(3, 32, 3), torch.nn.Linear(32, 32)
        self.convolution.weight.data[0] *= 100
        self.linear.weight.data[:, 0] /= 100

    def get_int8_sites(self):
        return [self.convolution, self.linear]

    def forward(self, pixels, sizes=None):
        maps = self.convolution(pixels.permute(0, 3, 1, 2) / 128 - 1)
        return {"tokens": self.linear(maps.flatten(2).mT)}


@pytest.fixture
def outlier_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path))
    backbone = OutlierBackbone()
    pixels = np.random.default_rng(0).integers(0, 256, (1, 16, 16, 3), np.uint8)
    metadata = SimpleNamespace(backbones={"a": BackboneMetadata(view=SquareView(side=16))})
    model = SimpleNamespace(backbones={"a": backbone}, describe=lambda: metadata)
    ranges = measure_int8_ranges(model, [Image.fromarray(pixels[0])])["ranges.a"]
    spec = GraphSpec(backbone, lambda inputs: backbone(**inputs), {"pixels": torch.tensor(pixels)})
    tensors = {"stored": backbone.linear.weight.numpy(force=True)}
    graph = Graph("a", "key", lambda: spec, tensors=tensors, is_backbone=True, int8_ranges=ranges)
    return graph, {"pixels": pixels}


def run_graph(graph, inputs, **options):
    backend = load_backend(RuntimeOptions("cpu", **options), has_int8_ranges=True)
    return backend.download(backend.run_graph(graph, inputs))["tokens"]


def test_int8_stays_close_despite_an_outlier_channel(outlier_graph):
    expected = run_graph(*outlier_graph, runtime="torch")
    assert np.allclose(run_graph(*outlier_graph, precision="fp32"), expected, atol=1e-4)
    error = np.linalg.norm(run_graph(*outlier_graph, precision="int8") - expected)
    assert 1e-3 < error / np.linalg.norm(expected) < 0.05


def test_corrupt_cache_files_are_rebuilt(outlier_graph, tmp_path, caplog):
    graph, inputs = outlier_graph
    expected = run_graph(graph, inputs, precision="fp32")
    cached_only = replace(graph, build_spec=None, tensors={})
    assert np.array_equal(run_graph(cached_only, inputs, precision="fp32"), expected)
    backend = load_backend(RuntimeOptions("cpu", precision="fp32"))
    backend.prefetch_graphs([cached_only, replace(cached_only, key="not cached")])
    assert np.array_equal(backend.run_graph(cached_only, inputs)["tokens"], expected)
    for path in (tmp_path / "openvino").iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2 : len(content) // 2 + 512] = bytes(512)
        path.unlink()
        path.write_bytes(content)
    assert np.array_equal(run_graph(graph, inputs, precision="fp32"), expected)
    assert caplog.text.count("is corrupt") == 2


def test_cache_evicts_the_least_recently_used_files(tmp_path, monkeypatch):
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path))
    monkeypatch.setattr(file_cache, "MAX_CACHE_BYTES", 250)
    for timestamp, stem in enumerate("ab"):
        file_cache.store_cached_file(stem, ".blob", bytes(100))
        os.utime(file_cache.find_cached_file(stem, ".blob"), (timestamp, timestamp))
    file_cache.find_cached_file("a", ".blob")
    file_cache.store_cached_file("c", ".blob", bytes(100))
    assert [stem for stem in "abc" if file_cache.find_cached_file(stem, ".blob")] == ["a", "c"]


def test_gpu_without_the_extra_is_reported_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path))
    monkeypatch.setattr(backends, "_has_gpu_driver", lambda: True)
    monkeypatch.setattr(backends, "has_torch", lambda: False)
    for _ in range(2):
        backends._report_unused_gpu.cache_clear()
        assert RuntimeOptions().resolve_device() == "cpu"
    [(_, level, message)] = caplog.record_tuples
    assert level == logging.WARNING and '".[torch]"' in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be one of"),
        ({"device": "cuda:99"}, "cuda:99 is not available"),
        ({"device": "cuda", "runtime": "openvino"}, "runs on the cpu"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"precision": "int8", "runtime": "torch"}, "int8 requires the openvino runtime"),
        ({"threads": 0}, "at least 1"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        relscene.load(**options)


def test_int8_requires_ranges(untrained):
    with pytest.raises(UsageError, match="no int8 ranges"):
        relscene.load(untrained(two_stage()), precision="int8")
