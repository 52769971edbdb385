"""The description of one exportable graph."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn


class GraphSpec(NamedTuple):
    """A function from named tensors to named tensors, for PyTorch inference and ONNX export.

    A graph that reads backbone outputs receives them under their ``Features`` names.
    """

    module: nn.Module  # owns every weight that ``function`` reads
    function: Callable[[dict[str, Tensor]], dict[str, Tensor]]
    example_inputs: dict[str, Tensor]  # excluding features; dynamic axes need a length over 1
    dynamic_axes: Mapping[str, Mapping[int, str]] = {}  # input name -> axis -> axis name
    uses_features: bool = False
