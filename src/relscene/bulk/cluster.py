"""A prediction job sharded across the workers of a Ray cluster. Only the driver writes.

The checkpoint is sent through Ray's object store, and the workers read the images. Results arrive
in input order, so the driver's output equals that of a single process.
"""

import logging
import pickle
import socket
import sys
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from itertools import batched
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

from relscene.bulk.job import PredictionJob, PredictionResult
from relscene.bulk.model_spec import ModelSpec
from relscene.bulk.ray_session import check_address, open_ray_session
from relscene.bulk.sources import ErrorHandler
from relscene.errors import ModelError, RelsceneError, UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.model import Model

logger = logging.getLogger(__name__)

MAX_RETRIES = 3  # per shard; an image that crashes its worker must not be retried forever
_MAX_DEFAULT_THREADS = 4
# A worker's pipeline drains at the end of each shard, so a shard holds many batches.
_CPU_SHARD_SIZE, _GPU_SHARD_SIZE, _MAX_SHARD_COUNT = 32, 256, 20_000


class ImageFailure(NamedTuple):
    path: Path
    reason: str


type _Outcome = PredictionResult | ImageFailure


class WorkerAllocation(NamedTuple):
    """The number of workers, and the resources of each."""

    worker_count: int
    thread_count: int
    gpu_count: int


def allocate_workers(
    nodes: Sequence[Mapping[str, float]], worker_count: int | None, options: RuntimeOptions
) -> WorkerAllocation:
    """Return an allocation that fits the resources of ``nodes``; Ray would block on another."""
    has_gpu = options.runtime != "openvino" and any(node.get("GPU") for node in nodes)
    gpu_count = int(options.device == "cuda" or (options.device == "auto" and has_gpu))

    def compute_capacity(thread_count: int) -> int:
        limits = ((node.get("CPU", 0) // thread_count, node.get("GPU", 0)) for node in nodes)
        return int(sum(min(limit) if gpu_count else limit[0] for limit in limits))

    thread_counts = [options.threads] if options.threads else range(_MAX_DEFAULT_THREADS, 0, -1)
    max_capacity = compute_capacity(thread_counts[-1])
    required_count = worker_count or max(1, gpu_count * max_capacity)  # by default, every GPU
    for thread_count in thread_counts:
        if (capacity := compute_capacity(thread_count)) >= required_count:
            return WorkerAllocation(worker_count or capacity, thread_count, gpu_count)
    resources = f"{thread_count} CPU{'s' * (thread_count > 1)}{' and a GPU' * gpu_count}"
    raise UsageError(
        f"the cluster has resources for {max_capacity} workers with {resources} each, "
        f"not for {required_count}"
    )


@dataclass(frozen=True)
class Cluster:
    """A Ray cluster, and the model that each of its workers loads."""

    address: str
    worker_count: int | None
    model_spec: ModelSpec

    def __post_init__(self) -> None:
        if ":" in self.model_spec.runtime_options.device:
            raise UsageError(
                "Ray assigns each worker its own GPU; use --device cuda, with no index"
            )
        check_address(self.address)

    def run_job(self, job: PredictionJob, on_error: ErrorHandler) -> Generator[PredictionResult]:
        """Yield what ``job.run`` yields in a single process.

        Ray prints events such as a worker's death, which must not mix with piped results. So
        ``sys.stdout`` is redirected to stderr meanwhile; the caller keeps the original stream.
        """
        redirection = nullcontext() if sys.stdout.isatty() else redirect_stdout(sys.stderr)
        with redirection, open_ray_session(self.address):
            import ray

            given_paths = {path.absolute(): path for path in job.paths}
            try:
                for outcome in self._map_shards(job):
                    if isinstance(outcome, ImageFailure):
                        on_error(given_paths[outcome.path], outcome.reason)
                    else:
                        yield outcome._replace(path=given_paths[outcome.path])
            except ray.exceptions.RayError as error:
                raise ModelError(
                    "the Ray job failed; a graph file keeps the completed images. Each worker "
                    f"needs this relscene version and enough memory. Cause: {str(error).strip()}"
                ) from error

    def _map_shards(self, job: PredictionJob) -> Iterator[_Outcome]:
        import ray
        from ray import data

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        resources = [node["Resources"] for node in nodes if node["Alive"]]
        options = self.model_spec.runtime_options
        allocation = allocate_workers(resources, self.worker_count, options)
        shards = _split_job(job, allocation)
        pool_size = min(allocation.worker_count, len(shards))
        logger.info("Ray workers: %d. Threads per worker: %d.", pool_size, allocation.thread_count)

        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = True
        options = replace(options, threads=allocation.thread_count)
        spec_reference = ray.put(pickle.dumps(replace(self.model_spec, runtime_options=options)))
        rows = [{"shard": pickle.dumps(shard)} for shard in shards]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`ray_remote_args`")  # the only way to limit retries
            dataset = data.from_items(rows, override_num_blocks=len(rows)).map(
                _Worker,
                fn_constructor_args=[[spec_reference]],  # nested, so that Ray does not resolve it
                compute=data.ActorPoolStrategy(size=pool_size, max_tasks_in_flight_per_actor=2),
                num_cpus=allocation.thread_count,
                num_gpus=allocation.gpu_count,
                max_task_retries=MAX_RETRIES,
            )
        for row in dataset.iter_rows():
            outcomes = pickle.loads(row["outcomes"])
            if isinstance(outcomes, RelsceneError):
                raise outcomes
            yield from outcomes


@dataclass(frozen=True)
class Shard:
    """The part of a job that a worker runs as one task."""

    job: PredictionJob  # with absolute paths
    file_sizes: list[int | None]  # on the driver

    @classmethod
    def from_job(cls, job: PredictionJob, paths: Sequence[Path]) -> Self:
        object_file = job.object_file and job.object_file.select_images(paths)
        job = replace(job, paths=[path.absolute() for path in paths], object_file=object_file)
        return cls(job, list(map(_get_file_size, paths)))

    def run(self, model: Model) -> list[_Outcome]:
        """Return the outcomes. A file whose size differs from that on the driver fails."""
        outcomes: list[_Outcome] = []
        shared_paths = []
        for path, file_size in zip(self.job.paths, self.file_sizes, strict=True):
            if _get_file_size(path) == file_size:
                shared_paths.append(path)
            else:
                reason = (
                    f"the worker on {socket.gethostname()} does not have this image at {path}; "
                    "all nodes must see the images under the same path"
                )
                outcomes.append(ImageFailure(path, reason))
        job = replace(self.job, paths=shared_paths)
        for result in job.run(model, lambda *failure: outcomes.append(ImageFailure(*failure))):
            outcomes.append(result)
        return outcomes


class _Worker:
    def __init__(self, spec_references: list[Any]) -> None:
        [self._spec_reference] = spec_references
        self._model: Model | None = None

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        import ray

        # A RelsceneError is returned, so that the driver can raise it without Ray's wrapper.
        try:
            self._model = self._model or pickle.loads(ray.get(self._spec_reference)).load_model()
            return {"outcomes": pickle.dumps(pickle.loads(row["shard"]).run(self._model))}
        except RelsceneError as error:
            return {"outcomes": pickle.dumps(type(error)(f"on {socket.gethostname()}: {error}"))}


def _split_job(job: PredictionJob, allocation: WorkerAllocation) -> list[Shard]:
    """Return shards small enough for load balancing, and few enough for Ray's scheduler."""
    image_count = len(job.paths)
    max_size = _GPU_SHARD_SIZE if allocation.gpu_count else _CPU_SHARD_SIZE
    balanced_size = min(max_size, image_count // (4 * allocation.worker_count))
    shard_size = max(balanced_size, ceil(image_count / _MAX_SHARD_COUNT), job.batch_size or 1)
    return [Shard.from_job(job, paths) for paths in batched(job.paths, shard_size, strict=False)]


def _get_file_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
