"""The mode in which a model runs while a CUDA graph records it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import local

import torch
from torch import Tensor


class _ThreadState(local):
    is_enabled = False


_state = _ThreadState()


@contextmanager
def use_capture_mode() -> Iterator[None]:
    """Make this thread's layers avoid host synchronization and host-to-device copies.

    Images must have no padding. Like CUDA capture itself, this context does not nest.
    """
    _state.is_enabled = True
    try:
        yield
    finally:
        _state.is_enabled = False


def is_capture_mode() -> bool:
    """Return whether this thread is inside ``use_capture_mode``."""
    return not torch.compiler.is_compiling() and _state.is_enabled


def create_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Return ``values`` as a read-only tensor. In capture mode it is uploaded once per device."""
    if is_capture_mode():
        return _upload_constant(values, device)
    return torch.tensor(values, device=device)


@cache
def _upload_constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device)
