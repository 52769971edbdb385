"""Exporting a graph to weightless ONNX with ``torch.export``."""

import io
import json
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize
from torch import Tensor, nn

from relscene.checkpoints.format import Tensors
from relscene.errors import ModelError
from relscene.inference.backends.onnx_files import METADATA_KEY, find_onnx
from relscene.inference.calibration import get_int8_sites
from relscene.inference.graphs import Graph
from relscene.models.graph_spec import GraphSpec

OPSET_VERSION = 18
# Smaller tensors stay in the graph, where the optimizer can fold them.
_MIN_WEIGHT_SIZE = 16
# Larger constants are folded at compile time, which keeps the files small.
_MAX_FOLDED_SIZE = 1024


class _ExportModule(nn.Module):
    """Calls a ``GraphSpec`` with positional tensors, and marks the inputs of int8 sites."""

    def __init__(self, spec: GraphSpec, input_names: Sequence[str]) -> None:
        super().__init__()
        self.module, self._function, self._input_names = spec.module, spec.function, input_names
        self._sites = get_int8_sites(spec.module)
        self.markers = nn.ParameterList(torch.ones(1) for _ in self._sites)

    def forward(self, *inputs: Tensor) -> dict[str, Tensor]:
        with ExitStack() as hooks:
            for site, marker in zip(self._sites, self.markers, strict=True):
                hooks.enter_context(site.register_forward_pre_hook(partial(_mark_input, marker)))
            outputs = self._function(dict(zip(self._input_names, inputs, strict=True)))
        # A copy gives an output its own name even if it equals an input or another output.
        # Outputs of width 0 are omitted, because OpenVINO corrupts memory on them.
        return {name: x.clone() for name, x in outputs.items() if not _has_zero_width(x)}

    def describe_sites(self) -> list[dict[str, Any]]:
        """Return each site's marker, its weights, and its channel count if it is linear."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.named_parameters()}
        return [
            {
                "marker": names[marker],
                "weights": [
                    names[layer.weight]
                    for layer in site.modules()
                    if isinstance(layer, nn.Linear | nn.Conv2d)
                ],
                "channel_count": site.in_features if isinstance(site, nn.Linear) else None,
            }
            for site, marker in zip(self._sites, self.markers, strict=True)
        ]


def export_graph(graph: Graph) -> bytes:
    """Return ``graph`` as a serialized weightless ONNX model with batch size 1."""
    spec = graph.build_spec()
    inputs, dynamic_axes = dict(spec.example_inputs), dict(spec.dynamic_axes)
    for backbone in graph.backbones if spec.uses_features else ():
        for name, (feature, axes) in _create_example_features(backbone.build_spec()).items():
            inputs[name], dynamic_axes[name] = feature, axes
    module = _ExportModule(spec, list(inputs)).eval()
    # AUTO lets a closed-vocabulary model fix its name counts.
    shapes = [dict.fromkeys(dynamic_axes.get(name, ()), torch.export.Dim.AUTO) for name in inputs]
    try:
        with _silence_exporter(), torch.no_grad():
            program = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                dynamic_shapes=(tuple(shapes),),
                opset_version=OPSET_VERSION,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"cannot export the {graph.name} graph to ONNX ({cause}); use runtime 'torch'"
        ) from error
    assert program and program.exported_program
    model, sites = program.model, module.describe_sites()
    site_names = {name for site in sites for name in (site["marker"], *site["weights"])}
    # The optimizer folds initializers, so weights pass through it as inputs.
    weights = {
        name: value.const_value
        for name, value in model.graph.initializers.items()
        if value.const_value and (value.const_value.size >= _MIN_WEIGHT_SIZE or name in site_names)
    }
    for name in weights:
        value = model.graph.initializers.pop(name)
        value.const_value = None
        model.graph.inputs.append(value)
    with _silence_exporter():
        optimize(model, output_size_limit=_MAX_FOLDED_SIZE)
    for node in [node for node in model.graph if node.op_type == "Scan"]:
        _replace_scan_with_loop(node)
    for value in [value for value in model.graph.inputs if not value.uses()]:
        if value.name in weights or str(value.name).startswith("features."):
            model.graph.inputs.remove(value)
    weights = {v.name: weights[v.name] for v in model.graph.inputs if v.name in weights}
    sources = [graph.read_weights(index) for index in range(1 + len(graph.pretrained))]
    bindings = _match_weights({k: v.numpy() for k, v in weights.items()}, sources)
    _embed_weights(model, {k: v.numpy() for k, v in weights.items() if k not in bindings})
    _shorten_names(model)
    output_names = program.exported_program.call_spec.out_spec.context
    for value, name in zip(model.graph.outputs, output_names, strict=True):
        value.name = name
    ClearMetadataAndDocStringPass()(model)
    model.metadata_props[METADATA_KEY] = json.dumps({"weights": bindings, "int8_sites": sites})
    return bytes(ir.to_proto(model).SerializeToString())


def write_standalone_graph(graph: Graph, path: Path) -> None:
    """Write ``graph`` as an ONNX file that contains its weights."""
    source = find_onnx(graph)
    model = ir.from_proto(onnx.load(io.BytesIO(source) if isinstance(source, bytes) else source))
    metadata = json.loads(model.metadata_props[METADATA_KEY])
    read_weights, bindings = cache(graph.read_weights), metadata["weights"].items()
    _embed_weights(model, {key: read_weights(index)[name] for key, (index, name) in bindings})
    model.metadata_props[METADATA_KEY] = json.dumps(metadata | {"weights": {}})
    ir.save(model, path)


def _embed_weights(model: ir.Model, weights: Tensors) -> None:
    """Turn the inputs that ``weights`` names into initializers."""
    for value in [value for value in model.graph.inputs if value.name in weights]:
        assert value.name and value.dtype
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(np.asarray(weights[value.name], value.dtype.numpy()))
        model.graph.register_initializer(value)


def _has_zero_width(tensor: Tensor) -> bool:
    return isinstance(tensor.shape[-1], int) and tensor.shape[-1] == 0


def _mark_input(marker: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Multiply by one, which gives int8 quantization a named node to replace."""
    return inputs[0] * marker, *inputs[1:]


@torch.no_grad()
def _create_example_features(spec: GraphSpec) -> dict[str, tuple[Tensor, dict[int, str]]]:
    """Return a backbone's example outputs, each with the axes that depend on the image size."""
    features = larger_features = spec.function(spec.example_inputs)
    if spec.dynamic_axes:
        pixels = nn.functional.pad(spec.example_inputs["pixels"], (0, 0, 0, 64, 0, 64))
        larger_features = spec.function({"pixels": pixels})
    return {
        name: (
            feature.contiguous().clone(),
            {i: "" for i, n in enumerate(larger_features[name].shape) if n != feature.shape[i]},
        )
        for name, feature in features.items()
    }


def _match_weights(weights: Tensors, sources: Sequence[Tensors]) -> dict[str, tuple[int, str]]:
    """Map weight names to the source index and name of an equal tensor.

    Matching by value is independent of how transformers renames tensors on loading.
    """

    def get_signature(tensor: NDArray[Any]) -> tuple[object, ...]:
        return tensor.shape, *tensor.flat[:_MIN_WEIGHT_SIZE].tolist()

    candidates = defaultdict(list)
    for index, tensors in enumerate(sources):
        for name, tensor in tensors.items():
            candidates[get_signature(tensor)].append((index, name))
    return {
        name: (index, source_name)
        for name, weight in weights.items()
        for index, source_name in candidates[get_signature(weight)]
        if weight.size >= _MIN_WEIGHT_SIZE and np.array_equal(weight, sources[index][source_name])
    }


def _replace_scan_with_loop(scan: ir.Node) -> None:
    """Rewrite a forward scan over axis 0; OpenVINO lets only a Loop read outer tensors."""
    assert scan.graph
    body = scan.attributes["body"].as_graph()
    state_count = len(scan.inputs) - scan.attributes["num_scan_inputs"].as_int()
    iteration, condition = (
        ir.val(f"{body.name}.{dtype.name}", dtype, ())
        for dtype in (ir.DataType.INT64, ir.DataType.BOOL)
    )
    for sequence in reversed(scan.inputs[state_count:]):
        body.insert_before(body[0], gather := ir.node("Gather", [sequence, iteration]))
        body.inputs.pop().replace_all_uses_with(gather.outputs[0], replace_graph_outputs=True)
    body.append(next_condition := ir.node("Identity", [condition]))
    body.inputs.insert(0, condition)
    body.inputs.insert(0, iteration)
    body.outputs.insert(0, next_condition.outputs[0])
    length = ir.node("Shape", [scan.inputs[-1]], {"end": 1})
    trip_count = ir.node("Squeeze", length.outputs)
    true = ir.node("Constant", [], {"value": ir.tensor(np.array(object=True))})
    inputs = *trip_count.outputs, *true.outputs, *scan.inputs[:state_count]
    loop = ir.node("Loop", inputs, {"body": body}, num_outputs=len(scan.outputs))
    ir.convenience.replace_nodes_and_values(
        scan.graph, scan, [scan], [length, trip_count, true, loop], scan.outputs, loop.outputs
    )


def _shorten_names(model: ir.Model) -> None:
    """Number the nodes and drop inferred shapes, which make up most of a weightless file."""
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = None
        for position, value in enumerate(node.outputs):
            value.name = f"v{index}_{position}"
            value.metadata_props.clear()
            if not value.is_graph_output():
                value.shape = value.type = None
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()


@contextmanager
def _silence_exporter() -> Iterator[None]:
    loggers = map(logging.getLogger, ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"))
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in loggers:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
