"""A batched function as CUDA graphs, one for each padded batch size."""

from collections.abc import Callable, Collection
from functools import partial

import torch

from relscene.inference.backends.cuda_device import CudaDevice, Tensors
from relscene.models.capture_mode import use_capture_mode

BATCH_SIZES = (1, 2, 4, 8, 16)


class CapturedFunction:
    """Replays ``function`` on batches of any length. It is not thread-safe.

    Inputs must have the shapes of ``examples``, except for the batch axis, which those in
    ``constant_names`` lack. No output row may depend on another row of the batch.
    """

    def __init__(
        self,
        device: CudaDevice,
        function: Callable[[Tensors], Tensors],
        examples: Tensors,
        constant_names: Collection[str] = (),
    ) -> None:
        self._constants = {name: examples[name].clone() for name in constant_names}
        self._buffers = {
            name: tensor[:1].repeat_interleave(BATCH_SIZES[-1], dim=0)
            for name, tensor in examples.items()
            if name not in constant_names
        }
        self._replays = {}
        with use_capture_mode():
            for size in reversed(BATCH_SIZES):  # the smaller graphs reuse the largest one's memory
                inputs = self._constants | {k: x[:size] for k, x in self._buffers.items()}
                self._replays[size] = device.capture_graph(partial(function, inputs))

    def __call__(self, inputs: Tensors) -> Tensors:
        for name, buffer in self._constants.items():
            buffer.copy_(inputs[name])
        row_count, chunks = len(inputs[next(iter(self._buffers))]), []
        for start in range(0, row_count, BATCH_SIZES[-1]):
            count = min(row_count - start, BATCH_SIZES[-1])
            for name, buffer in self._buffers.items():  # the padding is an earlier batch's rows
                buffer[:count].copy_(inputs[name][start : start + count])
            outputs = self._replays[next(size for size in BATCH_SIZES if size >= count)]()
            chunks.append({name: tensor[:count].clone() for name, tensor in outputs.items()})
        return concatenate_batches(chunks)


def concatenate_batches(batches: list[Tensors]) -> Tensors:
    """Concatenate the tensors of each name along the batch axis."""
    if len(batches) == 1:
        return batches[0]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
