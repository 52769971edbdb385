"""The ordered thread pool, the batch scheduler and OpenVINO's streams."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from relscene.inference.backends import openvino, openvino_compiler
from relscene.inference.concurrency import BatchScheduler, submit_in_order
from relscene.inference.graphs import Graph

TIMEOUT_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_calls_overlap_and_results_keep_the_input_order():
    last_call_finished = threading.Event()

    def finish_in_reverse(index):
        if index == 2:
            last_call_finished.set()
        assert last_call_finished.wait(TIMEOUT_SECONDS)
        return index

    futures = submit_in_order(finish_in_reverse, range(3), 3)
    assert [future.result() for future in futures] == [0, 1, 2]


def test_closing_cancels_the_calls_that_have_not_started():
    started, unblocked, indices = [], threading.Event(), count()
    futures = submit_in_order(lambda i: started.append(i) or unblocked.wait(), indices, 1)
    first_future = next(futures)
    wait_until(lambda: started)
    futures.close()
    unblocked.set()
    assert first_future.result() and started == [0] and next(indices) == 2


def test_waiting_requests_with_one_key_share_a_batch_and_its_error():
    scheduler, batches, keys = BatchScheduler(1), [], {"a": object(), "b": object()}

    def run_batch(items):
        batches.append(items)
        if items[0].startswith("b"):
            raise ValueError("key b")
        return [item.upper() for item in items]

    with ThreadPoolExecutor(6) as executor, scheduler.slots:
        futures = {
            item: executor.submit(scheduler.run_batched, run_batch, item, keys[item[0]], 3)
            for item in ("a1", "b1", "a2", "a3", "b2", "a4")
        }
        wait_until(lambda: len(scheduler._requests) == len(futures))
    assert sorted((batch[0][0], len(batch)) for batch in batches) == [("a", 1), ("a", 3), ("b", 2)]
    assert [futures[f"a{number}"].result() for number in "1234"] == ["A1", "A2", "A3", "A4"]
    assert [str(futures[item].exception()) for item in ("b1", "b2")] == ["key b"] * 2


@pytest.mark.parametrize(
    ("thread_count", "expected_count"), [(1, 1), (2, 2), (8, 8), (12, 6), (64, 8), (192, 24)]
)
def test_stream_count_divides_the_threads(thread_count, expected_count):
    assert openvino.compute_stream_count(thread_count) == expected_count


@pytest.fixture
def backend(tmp_path, monkeypatch):
    """Has two streams. Each graph negates its input "x"."""
    if os.process_cpu_count() < 2:
        pytest.skip("streams need two cores")
    ov = openvino_compiler.ov
    parameter = ov.opset13.parameter([4], np.float32, name="x")
    (negative := ov.opset13.negative(parameter)).output(0).tensor.set_names({"y"})
    ov.save_model(ov.Model([negative], [parameter]), model_path := tmp_path / "model.xml")
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path))
    for name in "find_onnx", "find_existing_onnx":
        monkeypatch.setattr(openvino_compiler, name, lambda graph: model_path)
    monkeypatch.setattr(openvino_compiler, "_bind_weights", lambda *_, **__: None)
    monkeypatch.setattr(openvino, "WARMUP_CALL_COUNT", 4)
    return openvino.OpenVinoBackend("fp32", 2, has_int8_ranges=False)


@pytest.mark.parametrize("is_backbone", [True, False])
def test_streams_are_used_only_under_sustained_load(backend, monkeypatch, is_backbone):
    graph, pools = Graph("a", "", None, is_backbone=is_backbone), []
    run_request = openvino._RequestPool.run_request

    def record_request(pool, inputs):
        pools.append(pool)
        return run_request(pool, inputs)

    def check_output(value):
        outputs = backend.run_graph(graph, {"x": np.full(4, value, np.float32)})
        assert outputs["y"].tolist() == [-value] * 4

    monkeypatch.setattr(openvino._RequestPool, "run_request", record_request)
    for value in range(4):
        check_output(value)
    assert not backend._throughput_pools
    with backend._track_call(Graph("b", "", None), {}), ThreadPoolExecutor(4) as executor:
        list(executor.map(check_output, range(2)))
        throughput_pool = backend._throughput_pools[graph].result()
        pools.clear()
        list(executor.map(check_output, range(50)))
    check_output(1)
    assert pools == [throughput_pool] * 50 + [backend._latency_pools[graph]]
    assert throughput_pool._requests.qsize() == 2


def test_streams_that_change_the_outputs_are_rejected(backend, monkeypatch):
    backend.load_graph(graph := Graph("a", "", None))
    monkeypatch.setattr(backend, "_run_on_all_threads", lambda *_: {"y": np.full(4, -1.001)})
    assert backend._import_streams(graph, {"x": np.ones(4, np.float32)}) is None
