"""Runs graphs with OpenVINO on a CPU, for latency or, under sustained load, for throughput.

A single request uses all threads. Concurrent requests are faster with a stream each, which is a
share of the threads, but that needs a second import of the graph and its memory.
"""

import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from queue import LifoQueue
from typing import Any

import numpy as np

from relscene.inference.backends import Arrays
from relscene.inference.backends.openvino_compiler import CompiledGraph, OpenVinoCompiler
from relscene.inference.graphs import Graph

log = logging.getLogger(__name__)

# Each stream has its own activations, so streams get more threads before they get more numerous.
_TARGET_STREAM_COUNT = _MAX_STREAM_THREADS = 8
# Streams are imported after this many calls under load, divided by the stream count. By then,
# they would have saved about the time of the import.
WARMUP_CALL_COUNT = 128


class _RequestPool:
    """One infer request per stream of each of a graph's ``imports``."""

    def __init__(self, *imports: CompiledGraph) -> None:
        self._imports, model = imports, imports[0].model
        self.input_names: list[str] = [x.node.friendly_name for x in model.inputs]
        self._stream_count = int(model.get_property("NUM_STREAMS"))
        self._requests = LifoQueue[Any]()
        for compiled in imports * self._stream_count:
            self._requests.put(compiled.model.create_infer_request())

    def run_request(self, inputs: Mapping[str, Any]) -> Arrays:
        arrays, request = [inputs[name] for name in self.input_names], self._requests.get()
        try:
            if self._stream_count == 1:
                outputs = request.infer(arrays)
            else:  # infer() binds each calling thread to one stream, even if that is busy
                request.start_async(arrays)
                request.wait()
                outputs = request.results
        finally:
            self._requests.put(request)
        return {name: array for port, array in outputs.items() for name in port.names}


class OpenVinoBackend:
    """Each graph is compiled once per machine, and imported from the cache afterwards."""

    # Streams parallelize over images. A batch would only use more memory and round differently.
    supports_batches, default_batch_size = False, 1

    def __init__(self, precision: str, threads: int | None, *, has_int8_ranges: bool) -> None:
        self._compiler = OpenVinoCompiler(precision, threads, has_int8_ranges=has_int8_ranges)
        self.precision = self._compiler.precision
        core_count = os.process_cpu_count() or 1
        thread_count = min(threads or core_count, core_count)
        self.stream_count = compute_stream_count(thread_count)
        self._stream_thread_count = thread_count // self.stream_count
        self._import_executor = ThreadPoolExecutor(thread_count)
        self._imports: dict[Graph, Future[CompiledGraph | None]] = {}
        self._latency_pools: dict[Graph, _RequestPool] = {}
        self._throughput_pools: dict[Graph, Future[_RequestPool | None]] = {}
        self._active_call_count, self._load_counts = 0, Counter[Graph]()
        self._loading_lock, self._latency_lock, self._counter_lock = (
            threading.Lock() for _ in range(3)
        )

    def __str__(self) -> str:
        return f"OpenVINO, cpu, {self.precision}"

    def prefetch_graphs(self, graphs: Iterable[Graph]) -> None:
        """Start importing the cached ``graphs`` in parallel, the largest first."""
        with self._loading_lock:
            for graph in sorted(graphs, key=self._compiler.get_blob_size, reverse=True):
                if graph not in self._latency_pools and graph not in self._imports:
                    future = self._import_executor.submit(self._compiler.import_graph, graph)
                    self._imports[graph] = future

    def load_graph(self, graph: Graph) -> None:
        if graph in self._latency_pools:  # do not wait while another graph compiles
            return
        with self._loading_lock:
            if graph not in self._latency_pools:
                future = self._imports.pop(graph, None)
                compiled = (future and future.result()) or self._compiler.load_graph(graph)
                self._latency_pools[graph] = _RequestPool(compiled)

    def list_required_backbones(self, graph: Graph) -> list[Graph]:
        self.load_graph(graph)
        input_names = self._latency_pools[graph].input_names
        names = {name.split(".")[1] for name in input_names if name.startswith("features.")}
        return [backbone for backbone in graph.backbones if backbone.name in names]

    def run_graph(self, graph: Graph, inputs: Mapping[str, Any]) -> Arrays:
        self.load_graph(graph)
        with self._track_call(graph, inputs) as is_under_load:
            future = self._throughput_pools.get(graph)
            if is_under_load and future and future.done() and (pool := future.result()):
                return pool.run_request(inputs)
            return self._run_on_all_threads(graph, inputs)

    def download(self, outputs: Arrays) -> Arrays:
        return outputs

    def _run_on_all_threads(self, graph: Graph, inputs: Mapping[str, Any]) -> Arrays:
        with self._latency_lock:
            return self._latency_pools[graph].run_request(inputs)

    @contextmanager
    def _track_call(self, graph: Graph, inputs: Mapping[str, Any]) -> Iterator[bool]:
        """Yield whether the concurrent calls fill half the streams, and import those when due."""
        with self._counter_lock:
            self._active_call_count += 1
            is_under_load = 1 < self._active_call_count >= self.stream_count / 2
            is_under_load &= self.stream_count > 1
            count = max(self._load_counts[graph] + (1 if is_under_load else -1), 0)
            self._load_counts[graph] = count
            is_due = count * self.stream_count >= WARMUP_CALL_COUNT
            if is_due and graph not in self._throughput_pools:
                future = self._import_executor.submit(self._import_streams, graph, dict(inputs))
                self._throughput_pools[graph] = future
        try:
            yield is_under_load
        finally:
            with self._counter_lock:
                self._active_call_count -= 1

    def _import_streams(self, graph: Graph, inputs: Mapping[str, Any]) -> _RequestPool | None:
        """Return None unless the blob is cached and the streams reproduce the usual outputs."""
        # The streams of one import share their weights. In OpenVINO 2026.5 that sometimes gives
        # wrong scores with the head of easg-dense, so a head is imported once per stream.
        count = self.stream_count if graph.is_backbone else 1
        properties = {
            "PERFORMANCE_HINT": "THROUGHPUT",
            "NUM_STREAMS": count,
            "INFERENCE_NUM_THREADS": count * self._stream_thread_count,
        }
        imports = [
            self._compiler.import_graph(graph, properties)
            for _ in range(self.stream_count // count)
        ]
        if not all(imports):
            return None
        pool = _RequestPool(*filter(None, imports))
        actual, expected = pool.run_request(inputs), self._run_on_all_threads(graph, inputs)
        if all(np.array_equal(actual[k], expected[k], equal_nan=True) for k in expected):
            return pool
        log.info("The %s graph stays on one stream, because more change its outputs.", graph.name)
        return None


def compute_stream_count(thread_count: int) -> int:
    """Return a number of equal streams that leaves few of ``thread_count`` threads idle."""
    stream_threads = min(math.ceil(thread_count / _TARGET_STREAM_COUNT), _MAX_STREAM_THREADS)
    return thread_count // stream_threads
