"""The open-vocabulary model's proposal NMS, name loss and view merging."""

import pytest
import torch

from relscene.models import box_ops
from relscene.models.open_vocabulary.detector import BackboneOutputs
from relscene.models.open_vocabulary.losses import compute_name_losses
from relscene.models.open_vocabulary.view_merging import ViewDetections, merge_flipped_view
from relscene.structures.name_table import Category, NameTable


@pytest.mark.parametrize("seed", range(5))
def test_approximate_nms_converges_to_greedy_nms_from_above(seed):
    corners = torch.rand(2, 40, 2, generator=torch.Generator().manual_seed(seed)) / 2
    boxes, labels = torch.cat([corners, corners + 0.4], dim=-1), torch.zeros(2, 40).long()
    expected = box_ops.compute_nms_mask(boxes, labels, labels == 0, 0.5)
    assert 0 < expected.sum() < 40
    assert torch.equal(box_ops.approximate_nms_mask(boxes, 0.5, 40), expected)
    assert (box_ops.approximate_nms_mask(boxes, 0.5) >= expected).all()


def test_unlabeled_hyponym_does_not_absorb_other_labels():
    # The rows are van, minivan and truck; minivan is never labeled.
    zeros = torch.zeros(3)
    categories = torch.full((3,), Category.OTHER)
    names = NameTable(zeros, torch.tensor([3.0, 0, 3]), zeros, zeros, zeros, categories, zeros)
    covered = torch.tensor([[[True, True, False], [False, False, True]]])
    rows, logits = torch.tensor([[[0, -1], [2, -1]]]), torch.zeros(1, 2, 3, requires_grad=True)
    compute_name_losses(logits, names, covered, rows, torch.ones(1, 2))["names"].backward()
    (van, minivan, truck), gradients_of_truck = logits.grad[0]
    assert van < minivan < truck
    assert gradients_of_truck[1] > 0


def test_merging_an_exact_flip_restores_the_original():
    torch.manual_seed(0)
    class_token, cells, boxes = torch.rand(1, 1, 5), torch.rand(1, 3, 3, 5), torch.rand(1, 2, 4)

    def create_view(cells, boxes):
        tokens = cells.flatten(1, 2)
        fields = torch.cat([class_token, tokens], 1), tokens, class_token[0], *[None] * 3
        feature_map, states = cells.permute(0, 3, 1, 2), torch.ones(1, 2, 5)
        return ViewDetections(BackboneOutputs(*fields), feature_map, boxes, states, states, states)

    original = create_view(cells, boxes)
    merged = merge_flipped_view(original, create_view(cells.flip(2), box_ops.flip_boxes(boxes)))
    torch.testing.assert_close(merged.outputs, original.outputs)
    torch.testing.assert_close(merged.feature_map, original.feature_map)
    torch.testing.assert_close(merged.boxes, boxes.tile(1, 2, 1))
    torch.testing.assert_close(merged.extra_states, original.extra_states)
