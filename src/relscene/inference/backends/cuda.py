"""Runs graphs on CUDA: packed transfers, bf16 backbones and, where possible, CUDA graphs."""

import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from relscene.checkpoints.metadata import View
from relscene.inference.backends import Arrays, DeviceArrays
from relscene.inference.backends.cuda_device import CudaDevice, Tensors
from relscene.inference.backends.cuda_graphs import (
    BATCH_SIZES,
    CapturedFunction,
    concatenate_batches,
)
from relscene.inference.backends.cuda_transfer import download_tensors, upload_stacked
from relscene.inference.backends.pytorch import TorchBackend, has_bf16
from relscene.inference.graphs import Graph
from relscene.inference.preprocessing import Views, resize_image

# Their detection has no host synchronization in capture mode, and features of fixed shapes.
_CAPTURABLE_KINDS = ("open-vocabulary",)
# Larger name tables run eagerly, because a graph keeps the memory of its largest batch.
_MAX_CAPTURED_TABLE_BYTES = 16 * 2**20
_HEAD_CACHE_SIZE = 8

type _Shape = tuple[int, ...]


class CudaBackend(TorchBackend):
    """Captures backbones on loading, and a head on the first use of its name tables' shapes."""

    def __init__(self, device: str, precision: str, threads: int | None) -> None:
        super().__init__(device, precision, threads)
        if precision == "auto" and has_bf16(self._device):
            self.precision = "bf16"
        self._cuda = CudaDevice(self._device)
        self._backbones: dict[Graph, dict[_Shape, CapturedFunction]] = {}
        self._heads: OrderedDict[Hashable, CapturedFunction] = OrderedDict()
        self._tables: dict[int, Tensor] = {}  # by the id of the host array, while that is alive

    def __str__(self) -> str:
        uses_graphs = bool(self._backbones) and not self._cuda.has_capture_failed
        return super().__str__() + ", CUDA graphs" * uses_graphs

    def can_capture(self, graph: Graph) -> bool:
        return graph.name == "sgdet" and graph.architecture_kind in _CAPTURABLE_KINDS

    def load_graph(self, graph: Graph) -> None:
        with self._lock, self._cuda.use_stream():
            super().load_graph(graph)
            for backbone in graph.backbones if self.can_capture(graph) else ():
                if backbone not in self._backbones:
                    self._backbones[backbone] = self._capture_backbone(backbone)
                    self.default_batch_size = BATCH_SIZES[-1]

    def run_graph(self, graph: Graph, inputs: Mapping[str, Any]) -> DeviceArrays:
        with self._cuda.use_stream():
            tensors = self._upload_inputs(inputs)
            with self._lock:
                return self._run_uploaded(graph, tensors)

    def run_batch(
        self, graph: Graph, images: Sequence[Views], tables: Arrays
    ) -> tuple[Sequence[int], Arrays]:
        shapes = [[view.shape for view in views] for views in images]
        order = sorted(range(len(images)), key=shapes.__getitem__)
        groups = {}
        for view_index, backbone in enumerate(graph.backbones):
            views = (images[index][view_index] for index in order)
            for group_index, (_, group) in enumerate(groupby(views, np.shape)):
                groups[backbone, group_index] = list(group)
        with self._cuda.use_stream():
            inputs, pixels = self._upload_inputs(tables), upload_stacked(self._cuda, groups)
            with self._lock:
                self.load_graph(graph)
                for backbone in graph.backbones:
                    batches = (batch for key, batch in pixels.items() if key[0] is backbone)
                    inputs |= concatenate_batches(
                        [self._run_uploaded(backbone, {"pixels": batch}) for batch in batches]
                    )
                outputs = self._run_head(graph, inputs, tables)
        return order, self.download(outputs)

    def download(self, outputs: DeviceArrays) -> Arrays:
        with self._cuda.use_stream():
            return download_tensors(self._cuda, outputs)

    def _capture_backbone(self, graph: Graph) -> dict[_Shape, CapturedFunction]:
        assert graph.view is not None
        self.load_graph(graph)
        if self.precision == "bf16":
            # Otherwise each replay would repeat autocast's conversion of the weights.
            for module in self._specs[graph].module.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    module.to(dtype=torch.bfloat16, memory_format=torch.channels_last)  # type: ignore[call-overload]
        functions = {}
        for shape in _list_view_shapes(graph.view):
            inputs = {"pixels": torch.zeros(1, *shape, dtype=torch.uint8, device=self._device)}
            functions[shape] = CapturedFunction(self._cuda, partial(self._run_eager, graph), inputs)
        return functions

    def _run_uploaded(self, graph: Graph, inputs: Tensors) -> Tensors:
        functions = self._backbones.get(graph)
        if functions and (function := functions.get(inputs["pixels"].shape[1:])):
            return function(inputs)
        if graph not in self._specs:
            super().load_graph(graph)
        return self._run_eager(graph, inputs)

    def _run_head(self, graph: Graph, inputs: Tensors, tables: Arrays) -> Tensors:
        run_eager = partial(self._run_eager, graph)
        if sum(table.nbytes for table in tables.values()) > _MAX_CAPTURED_TABLE_BYTES:
            return run_eager(inputs)
        key = graph, *(table.shape for table in tables.values())
        if key not in self._heads:
            if len(self._heads) == _HEAD_CACHE_SIZE:
                self._heads.popitem(last=False)
            self._heads[key] = CapturedFunction(self._cuda, run_eager, inputs, tables)
        self._heads.move_to_end(key)
        return self._heads[key](inputs)

    def _upload_inputs(self, inputs: Mapping[str, Any]) -> Tensors:
        """Upload the arrays of ``inputs`` in one copy, except name tables that were uploaded."""
        tensors = {name: self._tables.get(id(value), value) for name, value in inputs.items()}
        arrays = {k: [np.asarray(x)] for k, x in tensors.items() if not isinstance(x, Tensor)}
        for name, stacked in upload_stacked(self._cuda, arrays).items():
            tensors[name] = stacked[0]
            if name.startswith("text."):
                self._tables[id(inputs[name])] = stacked[0]
                weakref.finalize(inputs[name], self._tables.pop, id(inputs[name]), None)
        return tensors


def _list_view_shapes(view: View) -> list[_Shape]:
    """Return the shapes that ``view`` gives images of aspect ratios from 1:2 to 2:1."""
    images = (Image.new("RGB", (width, 12)) for width in range(6, 25))
    return sorted({resize_image(image, view).shape for image in images})
