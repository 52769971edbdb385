"""Runs backbones in OpenVINO and all else in PyTorch, so that new weights need no export."""

from collections.abc import Mapping
from typing import Any

import torch

from relscene.inference.backends import Backend, DeviceArrays
from relscene.inference.backends.pytorch import TorchBackend
from relscene.inference.graphs import Graph


class MixedBackend(TorchBackend):
    """``backbone_backend`` is an ``OpenVinoBackend``."""

    supports_batches = False

    def __init__(self, backbone_backend: Backend) -> None:
        super().__init__("cpu", "fp32", None)
        self._backbone_backend, self.precision = backbone_backend, backbone_backend.precision

    def run_graph(self, graph: Graph, inputs: Mapping[str, Any]) -> DeviceArrays:
        if not graph.is_backbone:
            return super().run_graph(graph, inputs)
        outputs = self._backbone_backend.run_graph(graph, inputs)
        return {name: torch.from_numpy(array) for name, array in outputs.items()}
