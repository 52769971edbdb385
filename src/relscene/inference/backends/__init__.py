"""Backends run a model's graphs: OpenVINO on a CPU, CUDA graphs on a GPU, PyTorch on any device."""

import ctypes.util
import logging
import os
import platform
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from relscene.errors import UsageError
from relscene.filesystem import get_cache_directory
from relscene.inference.graphs import Graph
from relscene.inference.preprocessing import Views

log = logging.getLogger(__name__)

type Arrays = dict[str, NDArray[Any]]
type DeviceArrays = dict[str, Any]  # a backend's own tensors

_INSTALL_HINT = 'the torch extra: pip install ".[torch]" in a clone of relscene'


class Backend(Protocol):
    """Runs graphs. Threads may share one."""

    supports_batches: bool
    default_batch_size: int
    stream_count: int  # how many concurrent calls of run_graph it takes to saturate the device
    precision: str  # of the backbones; all else runs in fp32

    def prefetch_graphs(self, graphs: Iterable[Graph]) -> None:
        """Optionally start loading ``graphs`` in the background."""

    def load_graph(self, graph: Graph) -> None:
        """Load ``graph`` now instead of on its first run."""

    def list_required_backbones(self, graph: Graph) -> list[Graph]:
        """Return the backbones whose features ``graph`` reads."""

    def run_graph(self, graph: Graph, inputs: Mapping[str, Any]) -> DeviceArrays:
        """Run ``graph`` on NumPy arrays and earlier outputs. The results stay on the device."""

    def download(self, outputs: DeviceArrays) -> Arrays:
        """Copy outputs to the host."""


@runtime_checkable
class CapturingBackend(Protocol):
    """A backend that runs some graphs together with their backbones, on images of mixed shapes."""

    def can_capture(self, graph: Graph) -> bool:
        """Return whether ``run_batch`` supports ``graph``."""

    def run_batch(
        self, graph: Graph, images: Sequence[Views], tables: Arrays
    ) -> tuple[Sequence[int], Arrays]:
        """Return each output row's index in ``images``, and the outputs on the host.

        ``tables`` are the ``text.FIELD`` inputs. They stay on the device, so they must not change.
        """


@dataclass(frozen=True)
class RuntimeOptions:
    """Where and how a model runs. "auto" selects the fastest option on this machine."""

    device: str = "auto"
    runtime: str = "auto"
    precision: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("device", self.device.partition(":")[0], ("auto", "cpu", "cuda", "mps")),
            ("runtime", self.runtime, ("auto", "openvino", "torch")),
            ("precision", self.precision, ("auto", "fp32", "bf16", "int8")),
        ):
            if value not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"threads must be at least 1, not {self.threads}")
        uses_gpu = self.device not in ("auto", "cpu")
        if self.runtime == "openvino" and uses_gpu:
            raise UsageError(f"the openvino runtime runs on the cpu, not on {self.device}")
        if self.precision == "int8" and (self.runtime == "torch" or uses_gpu):
            raise UsageError("int8 requires the openvino runtime, on the cpu")

    def resolve_device(self) -> str:
        """Return the device's PyTorch name."""
        if self.device != "auto":
            return self.device
        if self.runtime == "openvino" or self.precision == "int8":
            return "cpu"
        return _find_gpu() or "cpu"


def load_backend(options: RuntimeOptions, *, has_int8_ranges: bool = False) -> Backend:
    """Return the backend that ``options`` select."""
    device = options.resolve_device()
    if options.runtime == "torch" or device != "cpu":
        require_torch("runtime 'torch'" if device == "cpu" else f"device {device!r}")
        from relscene.inference.backends.cuda import CudaBackend
        from relscene.inference.backends.pytorch import TorchBackend

        is_optimized = options.runtime == "auto" and device.startswith("cuda")
        backend_class = CudaBackend if is_optimized else TorchBackend
        return backend_class(device, options.precision, options.threads)
    from relscene.inference.backends.openvino import OpenVinoBackend

    return OpenVinoBackend(options.precision, options.threads, has_int8_ranges=has_int8_ranges)


def has_torch() -> bool:
    """Return whether the torch extra is installed."""
    return all(map(find_spec, ("torch", "torchvision", "transformers", "timm", "onnxscript")))


def require_torch(feature: str, alternative: str = "") -> None:
    """Raise a one-line ``UsageError`` that names ``feature`` unless the extra is installed."""
    if not has_torch():
        raise UsageError(f"{feature} requires {_INSTALL_HINT}{alternative}")


def _has_gpu_driver() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    if sys.platform == "win32":
        return ctypes.util.find_library("nvcuda") is not None
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")))


def _find_gpu() -> str | None:
    """Return a usable GPU. Importing torch takes seconds, so the driver is checked first."""
    if not _has_gpu_driver():
        return None
    if not has_torch():
        _report_unused_gpu()
        return None
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else None


@cache
def _report_unused_gpu() -> None:
    """Warn once per cache directory, or once per process if that is read-only."""
    with suppress(OSError):
        marker_path = get_cache_directory("notices") / "unused-gpu"
        if marker_path.exists():
            return
        marker_path.touch()
    log.warning("Running on the CPU. This machine's GPU requires %s", _INSTALL_HINT)
