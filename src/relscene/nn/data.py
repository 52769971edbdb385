"""A map-style ``Dataset`` and its ``collate_fn``, for a plain ``DataLoader``."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Dataset

from relscene.models.trainable import TrainingInputs
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import Targets
from relscene.training.collation import Item, collate_items
from relscene.training.dataset import SceneGraphDataset
from relscene.training.sampler import SampleKey

type Sample = tuple[Item, SceneGraph | None]


class Batch(NamedTuple):
    """Padded samples. A module's methods move the tensors to its device."""

    inputs: TrainingInputs
    targets: Targets[Tensor] | None = None
    # Each image's ground truth in pixels, with its name and size. Augmented samples have none.
    graphs: Sequence[SceneGraph] = ()


class GraphDataset(Dataset[Sample]):
    """Augmented training samples, or else evaluation samples with their ``graphs``.

    Augmentation draws from torch's generator, which a ``DataLoader`` seeds in each worker.
    """

    def __init__(self, dataset: SceneGraphDataset, graphs: Sequence[SceneGraph] = ()) -> None:
        self._dataset, self.graphs = dataset, graphs

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        if self.graphs:
            return self._dataset[SampleKey(index, (0, index))], self.graphs[index]
        seed = int(torch.randint(2**62, ()))
        return self._dataset[SampleKey(index, (seed, index))], None


def collate_samples(samples: Sequence[Sample]) -> Batch:
    """Pad the samples of a ``GraphDataset`` into a batch."""
    [batch] = collate_items([item for item, _ in samples])
    return Batch(*batch, [graph for _, graph in samples if graph is not None])
