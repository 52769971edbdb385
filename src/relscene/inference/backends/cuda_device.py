"""The CUDA calls that inference makes: pinned transfers and graph capture."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

log = logging.getLogger(__name__)

type Tensors = dict[str, Tensor]

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time in a process


class CudaDevice:
    """One GPU. All work runs on its default stream, so it is ordered across threads."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_capture_failed = device, False
        self._stream = torch.cuda.default_stream(device)
        self._capture_stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()

    def use_stream(self) -> AbstractContextManager[Any]:
        """Select this device and its default stream. The other methods require this context."""
        return torch.cuda.stream(self._stream)

    def allocate_pinned(self, byte_count: int) -> Tensor:
        """Return a host buffer. PyTorch reuses it only after its pending copies have finished."""
        return torch.empty(byte_count, dtype=torch.uint8, pin_memory=True)

    def upload_buffer(self, buffer: Tensor) -> Tensor:
        """Start copying a pinned ``buffer`` to the device."""
        return buffer.to(self.device, non_blocking=True)

    def download_buffer(self, buffer: Tensor) -> NDArray[np.uint8]:
        """Copy ``buffer`` to pinned memory, without waiting for work that is enqueued later."""
        host_buffer = buffer.to("cpu", non_blocking=True)
        self._stream.record_event().synchronize()
        return host_buffer.numpy()

    def capture_graph(self, function: Callable[[], Tensors]) -> Callable[[], Tensors]:
        """Record the kernels of ``function``, and return a function that replays them.

        The graphs share one memory pool, so any replay may overwrite the outputs of another.
        Once a capture has failed, this returns ``function`` itself.
        """
        if self.has_capture_failed:
            return function
        graph = torch.cuda.CUDAGraph()
        try:
            with _capture_lock, self._use_capture_stream():
                function()  # cuDNN and cuBLAS initialize outside the capture
                # Unlike torch.cuda.graph, this neither empties the allocator's cache nor fails when
                # another thread or the garbage collector calls CUDA.
                graph.capture_begin(self._memory_pool, capture_error_mode="relaxed")
                try:
                    outputs = function()
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            log.warning("CUDA graph capture failed on %s; running eagerly: %s", self.device, error)
            self.has_capture_failed = True
            return function

        def replay_graph() -> Tensors:
            graph.replay()
            return outputs

        return replay_graph

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Select a stream that is ordered with the default one, which cannot be captured."""
        self._capture_stream.wait_stream(self._stream)
        try:
            with torch.cuda.stream(self._capture_stream):
                yield
        finally:
            self._stream.wait_stream(self._capture_stream)
