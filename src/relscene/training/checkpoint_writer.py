"""Writes training state and checkpoints off the training thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from relscene.errors import ModelError
from relscene.filesystem import write_atomically


class BackgroundWriter:
    """Runs one write at a time. A failed write raises in the next ``submit`` or ``wait``."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "checkpoint-writer")
        self._pending: Future[None] | None = None

    def submit(self, write: Callable[[], None]) -> None:
        self.wait()
        self._pending = self._executor.submit(write)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._executor.shutdown()
        self.wait()


def copy_to_cpu[T](state: T) -> T:
    """Return a snapshot of nested tensors that later training steps cannot modify."""
    snapshot: T = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), state)
    return snapshot


def write_state(path: Path, state: object) -> None:
    """Save nested tensors atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch masks the OSError of a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_state(path: Path) -> Any:
    """Load what ``write_state`` saved, or return None if ``path`` does not exist."""
    try:
        return torch.load(path, "cpu", weights_only=True) if path.exists() else None
    except Exception as error:  # a corrupt file raises many types
        raise ModelError(f"{path} is corrupt; delete it to train that stage again") from error
