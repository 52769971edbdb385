"""Comparing exported graphs in ONNX Runtime with the PyTorch model."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relscene.errors import ModelError
from relscene.inference.backends import Arrays, Backend
from relscene.inference.graphs import GRAPH_TASKS, Graph
from relscene.inference.preprocessing import Pixels
from relscene.inference.triplets import list_all_pairs

_TOLERANCE = 1e-3
# Rounding can reorder or swap near ties in top-k and NMS, so this fraction of rows must agree.
_MIN_MATCHING_FRACTION, _COMPARED_ROW_COUNT = 0.9, 100


class ParityChecker:
    """Runs each graph on equal inputs in both runtimes. Backbones must be checked first."""

    def __init__(self, directory: Path, backend: Backend, threads: int | None) -> None:
        self._directory, self._backend, self._threads = directory, backend, threads
        self._features: dict[int, Arrays] = {}  # by image index

    def check_graph(self, graph: Graph, images: Sequence[Mapping[str, Pixels]]) -> float:
        """Return the largest difference, or raise ``ModelError`` if it exceeds the tolerance."""
        runtime = _import_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads or 0, 3
        path = self._directory / f"{graph.name}.onnx"
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        spec, max_difference = graph.build_spec(), 0.0
        for index, views in enumerate(images):
            features = self._features.setdefault(index, {})
            if graph.is_backbone:
                inputs: Arrays = {"pixels": views[graph.name][None].copy()}
            else:
                inputs = {name: tensor.numpy() for name, tensor in spec.example_inputs.items()}
                inputs = _randomize_objects(inputs, 3 + 4 * index) | features
            expected = self._backend.download(self._backend.run_graph(graph, inputs))
            feed = {entry.name: inputs[entry.name] for entry in session.get_inputs()}
            names = [name for name, array in expected.items() if array.size]  # others are omitted
            for name, actual in zip(names, session.run(names, feed), strict=True):
                is_ranked = graph.name in GRAPH_TASKS
                difference = _measure_difference(expected[name], actual, is_ranked=is_ranked)
                if not difference <= _TOLERANCE:
                    raise ModelError(
                        f"output {name!r} of the exported {graph.name} graph differs from "
                        f"PyTorch's by {difference:.2g}; the tolerance is {_TOLERANCE}"
                    )
                max_difference = max(max_difference, difference)
            if graph.is_backbone:
                features |= expected
        return max_difference


def _randomize_objects(inputs: Arrays, object_count: int) -> Arrays:
    """Replace example objects with ``object_count`` random boxes, to exercise the dynamic axes."""
    if "objects.boxes" not in inputs:
        return inputs
    objects = {
        name: array[:, :1].repeat(object_count, axis=1)
        for name, array in inputs.items()
        if name.startswith("objects.")
    }
    corners = np.random.default_rng(object_count).uniform(0, 0.5, (1, object_count, 4))
    objects["objects.boxes"] = (corners + np.repeat([0, 0.5], 2)).astype(np.float32)
    objects["objects.pair_indices"] = list_all_pairs(object_count)[None]
    return inputs | objects


def _measure_difference(expected: NDArray[Any], actual: NDArray[Any], *, is_ranked: bool) -> float:
    """Return the difference relative to the largest expected value, or to 1 if that is smaller."""
    if expected.shape != actual.shape:
        return np.inf
    expected, actual = expected.astype(np.float32), actual.astype(np.float32)
    difference = np.abs(expected - actual).max()
    if is_ranked:
        expected_rows, rows = (array.reshape(array.shape[1], -1) for array in (expected, actual))
        distances = [np.abs(rows - r).max(1).min() for r in expected_rows[:_COMPARED_ROW_COUNT]]
        difference = np.quantile(distances, _MIN_MATCHING_FRACTION, method="lower")
    return float(difference / max(np.abs(expected).max(), 1))


def _import_onnxruntime() -> Any:
    """Import ONNX Runtime without its usage reports; only the variable can stop the first one."""
    name = "ORT_DISABLE_TELEMETRY"
    with ExitStack() as stack:
        if name not in os.environ:
            os.environ[name] = "1"
            stack.callback(os.environ.pop, name)
        runtime = import_module("onnxruntime")
        runtime.disable_telemetry_events()
    return runtime
