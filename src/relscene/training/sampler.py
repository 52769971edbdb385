"""Assigns examples to steps and processes, as a function of the seed and the step alone."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from relscene.models.trainable import Example, StageConfig
from relscene.structures.boxes import Floats, Ints
from relscene.training.distributed import DistributedContext


class SampleKey(NamedTuple):
    """An example's index, and the entropy of the random generator that augments it."""

    example_index: int
    entropy: tuple[int, ...]


class Step(NamedTuple):
    """This process's part of one batch."""

    batch_size: int  # over all processes
    micro_batches: list[list[SampleKey]]


class StepSampler:
    """Splits each epoch into batches of nearly equal size and nearly equal image count.

    Without ``shuffle``, every example appears once, whatever its weight.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        stage: StageConfig,
        seed: int,
        distributed: DistributedContext,
        *,
        shuffle: bool = True,
    ) -> None:
        self._seed, self._distributed, self._shuffle = seed, distributed, shuffle
        self._has_image = np.array([example.image_path is not None for example in examples])
        self._weights = np.array([each.weight for each in examples], float)
        self._weights *= compute_repeat_factors(examples, stage.resample)
        epoch_length = _get_epoch_length(self._weights) if shuffle else len(examples)
        self.steps_per_epoch = math.ceil(epoch_length / stage.batch_size)
        # DDP needs the same number of backward passes in every process.
        size = distributed.process_count
        self._micro_batch_count = (
            math.ceil(min(stage.micro_batch_count, stage.batch_size) / size) * size
        )

    def iterate_steps(self, start: int, stop: int) -> Iterator[Step]:
        """Yield the steps with indices from ``start`` up to ``stop``."""
        for step in range(start, stop):
            epoch, offset = divmod(step, self.steps_per_epoch)
            if step == start or offset == 0:
                order = self._order_examples(epoch)
            indices = order[offset :: self.steps_per_epoch].tolist()
            keys = [SampleKey(index, (self._seed, step, n)) for n, index in enumerate(indices)]
            count = self._micro_batch_count
            yield Step(len(keys), [keys[n::count] for n in self._distributed.shard(range(count))])

    def _order_examples(self, epoch: int) -> Ints:
        indices: Ints = np.arange(len(self._weights))
        if self._shuffle:
            indices = draw_indices(self._weights, np.random.default_rng([self._seed, epoch]))
        return indices[np.argsort(self._has_image[indices], kind="stable")]


def compute_repeat_factors(examples: Sequence[Example], threshold: float) -> Floats:
    """Repeat factor sampling (Gupta et al. 2019): ``max(1, sqrt(threshold / f))``, where ``f`` is
    the fraction of graphs that contain the example's rarest predicate.
    """
    counts = Counter(name for example in examples for name in set(example.graph.predicates))
    rarest = [min(map(counts.__getitem__, e.graph.predicates), default=math.inf) for e in examples]
    factors: Floats = np.sqrt(threshold * len(examples) / np.array(rarest)).clip(min=1)
    return factors


def draw_indices(weights: Floats, rng: np.random.Generator) -> Ints:
    """Systematic sampling: each index appears its weight's number of times, rounded up or down."""
    order, count = rng.permutation(len(weights)), _get_epoch_length(weights)
    positions = (np.arange(count) + rng.random()) * (weights.sum() / count)
    indices = np.searchsorted(np.cumsum(weights[order]), positions, side="right")
    return rng.permutation(order[indices.clip(max=len(order) - 1)])


def _get_epoch_length(weights: Floats) -> int:
    return max(round(float(weights.sum())), 1)
