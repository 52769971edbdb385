"""The processes of a run: this one alone, or all that ``torchrun`` started."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from relscene.errors import UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.backends.pytorch import get_device


class DistributedContext:
    """Collective operations. All processes must call them in the same order; none needs the
    main process's disk.
    """

    def __init__(self, options: RuntimeOptions, process_count: int | None = None) -> None:
        self.process_count = process_count or int(os.environ.get("WORLD_SIZE", "1"))
        device = options.resolve_device()
        self.rank, self._node_shard = 0, slice(None)
        if self.process_count > 1:
            if ":" in device:
                raise UsageError(f"each process selects its own GPU; use cuda instead of {device}")
            accelerate = import_module("accelerate")
            # A micro-batch without images or relations uses only some of the parameters.
            ddp = accelerate.DistributedDataParallelKwargs(find_unused_parameters=True)
            self._accelerator = accelerate.Accelerator(cpu=device == "cpu", kwargs_handlers=[ddp])
            self.rank = self._accelerator.process_index
            device = "cpu" if device == "cpu" else str(self._accelerator.device)
            local_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            self._node_shard = slice(self._accelerator.local_process_index, None, local_count)
        self.device, self.is_main = get_device(device), self.rank == 0

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's items. Each item belongs to exactly one process."""
        return items[self.rank :: self.process_count]

    def shard_within_node[T](self, items: Sequence[T]) -> Sequence[T]:
        """Like ``shard``, among the processes that share this node's disk."""
        return items[self._node_shard]

    def gather[T](self, items: list[T]) -> list[T]:
        """Concatenate the small, picklable items of all processes. This is also a barrier."""
        if self.process_count == 1:
            return items
        gathered: list[T] = import_module("accelerate.utils").gather_object(items)
        return gathered

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        """Call ``function`` in the main process and return its result in all.

        Tensors are sent one at a time, so the transfer needs device memory only for the largest.
        """
        if self.process_count == 1:
            return function()
        result = function() if self.is_main else None
        structure = self.gather([tree_map_only(Tensor, lambda x: x.to("meta"), result)])[0]

        def broadcast(tensor: Tensor) -> Tensor:
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
            self.broadcast_in_place([buffer.copy_(tensor) if self.is_main else buffer])
            return buffer.cpu()

        received: T = tree_map_only(Tensor, broadcast, result if self.is_main else structure)
        return received

    def broadcast_in_place(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite device tensors with the main process's values."""
        for tensor in tensors if self.process_count > 1 else ():
            torch.distributed.broadcast(tensor, 0)

    @contextmanager
    def parallelize(self, module: nn.Module) -> Iterator[Any]:
        """Wrap ``module`` in DistributedDataParallel if there are several processes."""
        if self.process_count == 1:
            yield module
            return
        yield self._accelerator.prepare_model(module, device_placement=False)
        self._accelerator.free_memory()
