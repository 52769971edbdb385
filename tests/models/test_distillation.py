"""A student's targets: its teacher's stored outputs, and its heatmap classes."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from relscene import SceneGraph
from relscene.errors import DataError
from relscene.models.backbones.dinov2 import DINOV2, Dinov2Backbone
from relscene.models.backbones.dinov2_thumbnail import Dinov2ThumbnailBackbone
from relscene.models.open_vocabulary.distillation import get_teacher_path, read_teacher_targets
from relscene.models.open_vocabulary.targets import LabelMapper
from relscene.models.trainable import Example, Sample
from relscene.text.name_tables import ModelNames


def create_sample(labels, boxes):
    graph = SceneGraph(labels, boxes)
    return Sample(Example(graph, 0, image_hash="a"), graph, np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(5))
def test_teacher_outputs_follow_their_boxes(seed, tmp_path):
    rng = np.random.default_rng(seed)
    boxes = np.arange(7)[:, None] / 8 + [0, 0, 0.1, 0.1]
    rows, pairs = np.arange(6.0)[:, None], rng.integers(6, size=(9, 2))
    outputs = dict.fromkeys(["embeddings", "name_logits", "attribute_logits"], rows)
    save_file(outputs | {"boxes": boxes[:6], "pairs": pairs}, get_teacher_path(tmp_path, "a"))
    order, selected = rng.permutation(7), rng.permutation(7)[:5]

    targets = read_teacher_targets(tmp_path, create_sample(["cup"] * 7, boxes[order]), selected)

    expected_rows = order[selected]
    is_known = expected_rows < 6
    assert np.array_equal(targets["teacher_weights"], is_known)
    assert np.array_equal(targets["teacher_embeddings"][is_known, 0], expected_rows[is_known])
    slots = targets["teacher_pairs"]
    assert np.array_equal(slots >= 0, np.isin(pairs, expected_rows))
    assert np.array_equal(expected_rows[slots[slots >= 0]], pairs[slots >= 0])


def test_missing_teacher_file_is_named(tmp_path):
    with pytest.raises(DataError, match=r"teacher_outputs has no file .*a\.safetensors"):
        read_teacher_targets(tmp_path, create_sample([], []), np.arange(0))


def test_thumbnail_backbone_does_not_share_the_plain_backbones_graph():
    arguments = 28, (1,), DINOV2, 64
    assert Dinov2ThumbnailBackbone(*arguments).metadata != Dinov2Backbone(*arguments).metadata


def test_label_takes_the_heatmap_of_its_family_or_category():
    labels = ["woman", "child", "dog", "zebra", "flux capacitor"]
    sample = create_sample(labels, [[0, 0, 1, 1]] * 5)
    heatmap_names = ["person", "dog", "animal", "item"]
    mapper = LabelMapper(ModelNames(), ["region"], [sample.example], heatmap_names)
    assert mapper(sample)["heatmap_classes"].tolist() == [0, 0, 1, 2, 3]
