"""Compiles ONNX graphs for this processor with OpenVINO, and caches the results as blobs."""

import hashlib
import io
import json
import logging
import os
import platform
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relscene.errors import ModelError, UsageError
from relscene.filesystem import hash_value
from relscene.inference.backends.file_cache import (
    find_cached_file,
    get_cached_size,
    store_cached_file,
)
from relscene.inference.backends.onnx_files import METADATA_KEY, find_existing_onnx, find_onnx
from relscene.inference.graphs import Graph

log = logging.getLogger(__name__)

# Increment this when this module changes what a compiled graph computes.
_BLOB_VERSION = 7
# An ONNX file starts with its nodes. Graph.key identifies the weights that follow.
_ONNX_PREFIX_BYTES = 1 << 20
# The fraction of a channel's range that moves into the weights (SmoothQuant, Xiao et al. 2023).
_SMOOTHING = 0.6
# Seven bits: without VNNI, pairs of products are summed in 16 bits, and eight would overflow.
_MAX_WEIGHT = 63
_EPSILON = 1e-5
_MAX_STABLE_SORT_LENGTH = 1000


def _import_openvino() -> Any:
    """Import OpenVINO, deferring its converter, whose import sends a usage event, until used."""
    converter_name = "openvino.tools.ovc"
    if "openvino" in sys.modules:
        return import_module("openvino")
    sys.modules[converter_name] = None  # type: ignore[assignment]
    try:
        module = import_module("openvino")
    finally:
        del sys.modules[converter_name]

    def get_attribute(name: str) -> Any:
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return import_module(converter_name).convert_model

    vars(module)["__getattr__"] = get_attribute
    return module


ov = _import_openvino()
# One per process: each Core's CPU plugin installs a signal stack, and freeing two Cores in creation
# order leaves a freed stack installed, so that the next SIGINT or SIGCHLD crashes the process.
_core = ov.Core()


class CompiledGraph(NamedTuple):
    """An ``ov.CompiledModel``, and the memory-mapped blob that it reads its constants from."""

    model: Any
    blob: NDArray[np.uint8] | None = None


class OpenVinoCompiler:
    """Compiles backbones in int8 if they have ranges and in bf16 if the processor supports it."""

    def __init__(self, precision: str, threads: int | None, *, has_int8_ranges: bool) -> None:
        self._threads = threads
        capabilities = _core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        # oneDNN's kernels obey this limit on the instruction set, but the capabilities ignore it.
        if isa := os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper():
            has_bf16 = isa in ("ALL", "DEFAULT") or any(x in isa for x in ("BF16", "FP16", "AMX"))
            capabilities = [isa, *(name for name in capabilities if has_bf16 or name != "BF16")]
        if precision == "bf16" and "BF16" not in capabilities:
            raise UsageError("this processor has no bf16; use precision 'auto'")
        self._use_bf16 = precision != "fp32" and "BF16" in capabilities
        # Without VNNI, int8 convolutions are twice as fast as matrix products. bf16 implies VNNI.
        self._use_convolutions = "BF16" not in capabilities
        self.precision = "bf16" if self._use_bf16 else "fp32"
        # On ARM, OpenVINO emulates most integer layers in floating point, which is slower.
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        if has_int8_ranges and (precision == "int8" or (precision == "auto" and is_x86)):
            self.precision = "int8"
        processor = _core.get_property("CPU", "FULL_DEVICE_NAME")
        self._platform = ov.__version__, platform.machine(), processor, capabilities
        self._has_compiled = False

    def get_blob_size(self, graph: Graph) -> int:
        """Return the size in bytes of the graph's cached blob, or 0 if it has none."""
        source = find_existing_onnx(graph)
        return get_cached_size(self._get_blob_stem(graph, source), ".blob") if source else 0

    def import_graph(
        self, graph: Graph, overrides: Mapping[str, Any] | None = None
    ) -> CompiledGraph | None:
        """Load the graph's cached blob, if it is intact. This mostly runs without the GIL.

        ``overrides`` are OpenVINO properties.
        """
        source = find_existing_onnx(graph)
        config = {**self._create_config(graph), **(overrides or {})}
        return self._import_blob(graph, source, config) if source else None

    def load_graph(self, graph: Graph) -> CompiledGraph:
        """Import the graph, or compile it, which may export it and download its weights."""
        source = find_onnx(graph)
        compiled = self._import_blob(graph, source, self._create_config(graph))
        return compiled or self._compile_graph(graph, source)

    def _import_blob(
        self, graph: Graph, source: Path | bytes, config: Mapping[str, Any]
    ) -> CompiledGraph | None:
        if path := find_cached_file(self._get_blob_stem(graph, source), ".blob"):
            with suppress(OSError, RuntimeError):  # evicted meanwhile, or rejected by OpenVINO
                blob = np.memmap(path, mode="c")
                model = _core.import_model(ov.Tensor(blob, shared_memory=True), "CPU", config)
                return CompiledGraph(model, blob)
        return None

    def _compile_graph(self, graph: Graph, source: Path | bytes) -> CompiledGraph:
        if not self._has_compiled:
            log.info("Compiling the model for this processor. Later runs skip this.")
        self._has_compiled = True
        try:
            model = _core.read_model(source)
        except RuntimeError as error:
            location = source if isinstance(source, Path) else f"the {graph.name} graph"
            raise ModelError(f"OpenVINO cannot read {location}: {error}") from error
        _stabilize_object_sorts(model)
        ranges = self._get_int8_ranges(graph)
        _bind_weights(model, graph, ranges, use_convolutions=self._use_convolutions)
        compiled = _core.compile_model(model, "CPU", self._create_config(graph))
        compiled.export_model(blob := io.BytesIO())
        store_cached_file(self._get_blob_stem(graph, source), ".blob", blob.getbuffer())
        return CompiledGraph(compiled)

    def _get_int8_ranges(self, graph: Graph) -> NDArray[Any] | None:
        return graph.int8_ranges if self.precision == "int8" else None

    def _get_float_precision(self, graph: Graph) -> str:
        return "bf16" if graph.is_backbone and self._use_bf16 else "f32"

    def _create_config(self, graph: Graph) -> dict[str, Any]:
        return {
            "INFERENCE_PRECISION_HINT": self._get_float_precision(graph),
            "PERFORMANCE_HINT": "LATENCY",
            # Pinned threads of two processes would compete for the same cores.
            "ENABLE_CPU_PINNING": False,
            "INFERENCE_NUM_THREADS": self._threads or 0,
            # Fused kernels ("snippets") are generated on each import, which doubles its time.
            # They speed up the attention of backbones only.
            "SNIPPETS_MODE": "ENABLE" if graph.is_backbone else "DISABLE",
        }

    def _get_blob_stem(self, graph: Graph, source: Path | bytes) -> str:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            onnx_key = zlib.crc32(file.read(_ONNX_PREFIX_BYTES)), file.seek(0, os.SEEK_END)
        ranges = self._get_int8_ranges(graph)
        ranges_key = None if ranges is None else hashlib.sha256(ranges.tobytes()).digest()
        precision = self._get_float_precision(graph)
        key = hash_value((_BLOB_VERSION, onnx_key, ranges_key, precision, self._platform))
        return f"{graph.file_stem}-{key[:16]}"


def _stabilize_object_sorts(model: Any) -> None:
    """Keep ties in order when sorting objects, as ONNX specifies and OpenVINO by default does not.

    Its stable sort takes quadratic time, so sorts of anchors and of pairs are left unstable.
    """
    pair_nodes = {
        node.name for node in model.get_parameters() if "pair_indices" in node.friendly_name
    }
    for node in model.get_ordered_ops():
        if any(value.node.name in pair_nodes for value in node.input_values()):
            pair_nodes.add(node.name)
        elif node.get_type_name() == "TopK" and node.input(0).get_partial_shape().rank.is_static:
            length = node.input(0).get_partial_shape()[node.get_attributes()["axis"]]
            # With supplied objects, a dynamic length that is not the pair count is their count.
            if length.max_length <= _MAX_STABLE_SORT_LENGTH if length.is_static else pair_nodes:
                node.set_attribute("stable", True)  # noqa: FBT003


def _bind_weights(
    model: Any, graph: Graph, ranges: NDArray[Any] | None, *, use_convolutions: bool
) -> None:
    """Replace the model's weight inputs with constants, and quantize it if ``ranges`` is given."""
    metadata = json.loads(model.get_rt_info(["framework", METADATA_KEY]).astype(str))
    nodes = {node.friendly_name: node for node in model.get_ops()}
    read_weights = cache(graph.read_weights)
    sites = [] if ranges is None else metadata["int8_sites"]
    quantized_names = {name for site in sites for name in site["weights"]}
    for name, (index, tensor_name) in metadata["weights"].items():
        parameter, tensor = nodes[name], read_weights(index).get(tensor_name)
        if tensor is None or tensor.shape != tuple(parameter.shape):
            origin = graph.pretrained[index - 1].fetch_weights() if index else "the checkpoint"
            raise ModelError(f"{origin} has no tensor {tensor_name!r} of shape {parameter.shape}")
        # A weight that quantization replaces needs no copy.
        values = np.asarray(tensor, parameter.element_type.to_dtype())
        nodes[name] = ov.op.Constant(values, shared_memory=name in quantized_names)
        parameter.output(0).replace(nodes[name].output(0))
        model.remove_parameter(parameter)
    for node in nodes.values():
        # Folding a resized position embedding takes seconds; the CPU kernel runs it once instead.
        if node.get_type_name() == "Interpolate":
            node.rt_info["DisableConstantFolding_0"] = True
    if ranges is not None:
        _quantize_sites(nodes, sites, ranges.astype(np.float32), use_convolutions=use_convolutions)
    model.validate_nodes_and_infer_types()


def _quantize_sites(
    nodes: Mapping[str, Any],
    sites: list[dict[str, Any]],
    ranges: NDArray[np.float32],
    *,
    use_convolutions: bool,
) -> None:
    """Quantize each site's input to uint8 per tensor and its weights to int8 per channel."""
    ops = ov.opset13
    boundaries = np.cumsum([0, *(site["channel_count"] or 1 for site in sites)])
    if ranges.shape != (2, boundaries[-1]):
        raise ModelError(f"int8 ranges have shape {ranges.shape}; expected (2, {boundaries[-1]})")
    weights = {name: nodes[name].data for site in sites for name in site["weights"]}
    factors: dict[str, NDArray[np.float32]] = {}
    for site, site_range in zip(sites, np.split(ranges, boundaries[1:-1], axis=1), strict=False):
        (marker_input,) = nodes[site["marker"]].output(0).get_target_inputs()
        marker = marker_input.get_node()
        activation = marker.input_value(1 - marker_input.get_index())
        if site["channel_count"]:
            (name,) = site["weights"]
            weight_max, input_max = (
                np.abs(x).max(axis=0).clip(min=_EPSILON) for x in (weights[name], site_range)
            )
            factor = weight_max ** (1 - _SMOOTHING) / input_max**_SMOOTHING
            factors[name], site_range = factor, site_range * factor
            activation = ops.multiply(activation, factor)
        low, high = min(float(site_range.min()), 0), max(float(site_range.max()), _EPSILON)
        step = (high - low) / 255
        zero_point = round(-low / step)
        limits = np.float32(-zero_point * step), np.float32((255 - zero_point) * step)
        product = next(iter(marker.output(0).get_target_inputs())).get_node()
        is_linear = site["channel_count"] and product.get_type_name() == "MatMul"
        if use_convolutions and is_linear and len(marker.get_output_partial_shape(0)) == 3:
            weight = nodes[site["weights"][0]]
            product.output(0).replace(_build_pointwise_convolution(activation, limits, weight))
        else:
            marker.output(0).replace(ops.fake_quantize(activation, *limits, *limits, 256).output(0))
    for name, original in weights.items():
        weight = original / factors.get(name, 1)
        axes = tuple(range(1, weight.ndim))
        steps = np.abs(weight).max(axis=axes, keepdims=True).clip(min=1e-12) / _MAX_WEIGHT
        integers = ov.op.Constant(np.rint(weight / steps).astype(np.int8))
        nodes[name].output(0).replace(ops.multiply(ops.convert(integers, "f32"), steps).output(0))


def _build_pointwise_convolution(tokens: Any, limits: tuple[Any, Any], weight: Any) -> Any:
    """Return a linear layer over quantized ``tokens`` (B, T, C), as a 1 x 1 convolution."""
    ops = ov.opset13
    # Quantizing before the reshape lets OpenVINO fuse it with the preceding elementwise nodes.
    quantized = ops.fake_quantize(tokens, *limits, *limits, 256)
    feature_map = ops.transpose(ops.unsqueeze(quantized, 1), [0, 3, 1, 2])
    kernel = ops.unsqueeze(weight, [2, 3])
    output = ops.convolution(feature_map, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
    return ops.squeeze(ops.transpose(output, [0, 2, 3, 1]), 1).output(0)
