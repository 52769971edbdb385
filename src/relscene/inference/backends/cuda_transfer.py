"""Packs several arrays into one buffer, so that each transfer is a single copy."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from relscene.inference.backends import Arrays
from relscene.inference.backends.cuda_device import CudaDevice, Tensors

_ALIGNMENT = 256  # bytes; that of cudaMalloc


def upload_stacked[Key](
    device: CudaDevice, groups: Mapping[Key, Sequence[NDArray[Any]]]
) -> dict[Key, torch.Tensor]:
    """Stack each group of arrays of one shape and dtype, and upload all groups in one copy."""
    if not groups:
        return {}
    sizes = [len(rows) * rows[0].nbytes for rows in groups.values()]
    *offsets, byte_count = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    buffer, layout = device.allocate_pinned(byte_count), {}
    for (key, rows), offset, size in zip(groups.items(), offsets, sizes, strict=True):
        span, shape = slice(offset, offset + size), (len(rows), *rows[0].shape)
        stacked = np.stack(rows, out=buffer.numpy()[span].view(rows[0].dtype).reshape(shape))
        layout[key] = span, torch.from_numpy(stacked).dtype, shape
    buffer = device.upload_buffer(buffer)
    return {k: buffer[span].view(dtype).view(shape) for k, (span, dtype, shape) in layout.items()}


def download_tensors(device: CudaDevice, tensors: Tensors) -> Arrays:
    """Download ``tensors`` in one copy. The results do not keep the pinned buffer alive."""
    # The view to bytes requires a stride of 1, which a contiguous tensor of one element may lack.
    parts = [x.flatten().contiguous().as_strided((x.numel(),), (1,)) for x in tensors.values()]
    buffer = device.download_buffer(torch.cat([part.view(torch.uint8) for part in parts]))
    arrays, offset = {}, 0
    for name, tensor in tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        arrays[name] = np.ndarray(tensor.shape, dtype, buffer, offset).copy()
        offset += tensor.nbytes
    return arrays
