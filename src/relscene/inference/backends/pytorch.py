"""Runs graphs in eager PyTorch, on a CPU, CUDA or MPS."""

import shutil
import threading
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from relscene.errors import UsageError
from relscene.inference.backends import Arrays, DeviceArrays
from relscene.inference.graphs import Graph
from relscene.models.graph_spec import GraphSpec

_CUDA_BATCH_SIZE = 8


class TorchBackend:
    """Runs eagerly, in fp32 unless ``precision`` is "bf16"."""

    supports_batches = True

    def __init__(self, device: str, precision: str, threads: int | None) -> None:
        self._device = get_device(device)
        self.precision = "fp32" if precision == "auto" else precision
        self.default_batch_size = _CUDA_BATCH_SIZE if self._device.type == "cuda" else 1
        # On CUDA, one batch's transfers and host work overlap another's kernels.
        self.stream_count = 2 if self._device.type == "cuda" else 1
        self._specs: dict[Graph, GraphSpec] = {}
        self._lock = threading.RLock()
        if threads:
            torch.set_num_threads(threads)

    def __str__(self) -> str:
        return f"PyTorch, {self._device}, {self.precision}"

    def prefetch_graphs(self, graphs: Iterable[Graph]) -> None:
        """Do nothing: building a module holds the GIL."""

    def load_graph(self, graph: Graph) -> None:
        with self._lock:
            if graph not in self._specs:
                spec = graph.build_spec()
                spec.module.to(self._device).eval()
                self._specs[graph] = spec

    def list_required_backbones(self, graph: Graph) -> list[Graph]:
        return list(graph.backbones)

    def run_graph(self, graph: Graph, inputs: Mapping[str, Any]) -> DeviceArrays:
        with self._lock:
            self.load_graph(graph)
            tensors = {k: torch.as_tensor(v, device=self._device) for k, v in inputs.items()}
            return self._run_eager(graph, tensors)

    def download(self, outputs: DeviceArrays) -> Arrays:
        return {name: tensor.numpy(force=True) for name, tensor in outputs.items()}

    def _run_eager(self, graph: Graph, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        use_bf16 = graph.is_backbone and self.precision == "bf16"
        # A CUDA graph must not refer to autocast's cache, which is freed on exit.
        autocast = torch.autocast(self._device.type, torch.bfloat16, use_bf16, cache_enabled=False)
        with torch.no_grad(), autocast:
            outputs = self._specs[graph].function(inputs)
            return {k: v.float() if v.is_floating_point() else v for k, v in outputs.items()}


def has_bf16(device: torch.device) -> bool:
    """Return whether ``device`` is a GPU with hardware bf16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def can_compile(device: torch.device) -> bool:
    """Return whether ``torch.compile`` supports ``device``; it needs Triton and a C compiler."""
    return has_bf16(device) and bool(find_spec("triton") and shutil.which("gcc"))


def get_device(name: str) -> torch.device:
    """Return the named device, or raise ``UsageError`` if this machine lacks it."""
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"device {name} is not available here: {cause}") from error
