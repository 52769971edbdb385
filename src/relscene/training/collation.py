"""Pads samples into batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from relscene.models.trainable import TrainingInputs
from relscene.structures.predictions import ImageBatch, Targets

type Array = NDArray[Any]


class Item(NamedTuple):
    """One sample, without batch axis or padding. ``inputs`` is ``{}`` if it has no image."""

    inputs: ImageBatch[Array] | dict[str, Array]
    targets: Targets[Array]


class Batch(NamedTuple):
    """The arguments of one ``compute_losses`` call."""

    inputs: TrainingInputs
    targets: Targets[Tensor]

    def move_to(self, device: torch.device) -> Batch:
        """Copy to ``device``; on CUDA, asynchronously from pinned memory."""
        return move_tensors(self, device)


def move_tensors[T](record: T, device: torch.device) -> T:
    """Copy nested tensors to ``device``, and cast cached float16 features to float32 there."""
    is_async = device.type == "cuda"
    moved: T = tree_map_only(
        Tensor, lambda x: _upcast_half(x.to(device, non_blocking=is_async)), record
    )
    return moved


def add_view_sizes(views: tuple[Array, ...]) -> ImageBatch[Array]:
    """Return one image's resized views with their sizes, which outlast the padding."""
    return ImageBatch(views, tuple(np.array(view.shape[:2], np.int64) for view in views))


def collate_items(items: Sequence[Item]) -> list[Batch]:
    """Return one batch of the items with images and one of those without, omitting empty ones."""
    groups = [item for item in items if item.inputs], [item for item in items if not item.inputs]
    return [
        Batch(
            stack_records([item.inputs for item in group], 0),
            stack_records([item.targets for item in group], -1),
        )
        for group in groups
        if group
    ]


def stack_records(records: Sequence[Any], integer_padding: int) -> Any:
    """Stack records of nested arrays into one record of padded tensors. None stays None."""

    def stack_field(*arrays: Any) -> Tensor | None:
        return None if arrays[0] is None else _stack_padded(arrays, integer_padding)

    return tree_map(stack_field, *records)


def _stack_padded(arrays: Sequence[Array], integer_padding: int) -> Tensor:
    """Stack arrays, padding the end of each axis. Every axis gets at least one entry."""
    shape = [max(1, *lengths) for lengths in zip(*(array.shape for array in arrays), strict=True)]
    # MPS has no float64, so the cast precedes the transfer.
    dtype = np.dtype(np.float32) if arrays[0].dtype == np.float64 else arrays[0].dtype
    stacked = np.full((len(arrays), *shape), integer_padding * (dtype.kind == "i"), dtype)
    for index, array in enumerate(arrays):
        stacked[index, ...][tuple(map(slice, array.shape))] = array
    return torch.from_numpy(stacked)


def _upcast_half(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor
