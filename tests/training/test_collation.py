"""Padding and data types of batches."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from relscene.structures.predictions import Targets
from relscene.training.collation import Item, collate_items


def create_item(object_count):
    targets = Targets(
        boxes=np.ones((object_count, 4)),
        label_indices=np.arange(object_count),
        attribute_indices=np.zeros((object_count, 0), int),
        triplets=np.zeros((0, 3), int),
        source_indices=np.array(0),
        object_scores=np.ones(object_count),
        extras={"mask": np.ones((object_count, object_count), bool)},
    )
    return Item({"tokens": np.ones((object_count + 1, 2), np.float16)}, targets)


def test_items_are_padded_and_no_float64_is_left_to_move_to_a_device():
    [batch] = collate_items([create_item(0), create_item(2)])
    assert torch.float64 not in {tensor.dtype for tensor in tree_leaves(batch)}
    inputs, targets = batch.move_to(torch.device("cpu"))
    assert inputs["tokens"].dtype == torch.float32
    assert inputs["tokens"][0, :, 0].tolist() == [1, 0, 0]
    assert targets.label_indices.tolist() == [[-1, -1], [0, 1]]
    assert targets.object_scores.tolist() == [[0, 0], [1, 1]]
    assert targets.triplets.tolist() == [[[-1, -1, -1]]] * 2
    assert targets.extras["mask"].sum((1, 2)).tolist() == [0, 4]
