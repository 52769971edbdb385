"""SSAS and its baselines at a tiny size, against the paper's equations."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from relscene import SceneGraph
from relscene.models.registry import build_model
from relscene.models.ssas.layers import resample_windows
from relscene.models.ssas.shifts import MeanShifts, ShiftInputs
from relscene.models.ssas.targets import (
    QuerySampler,
    SsasOptions,
    compute_mean_offsets,
    split_by_query,
)
from relscene.models.trainable import Example, Sample, StageConfig
from relscene.structures.vocabulary import Vocabulary
from relscene.training.recipe_loader import read_recipe

VOCABULARY = Vocabulary(["person", "hat", "horse"], ["on", "ride"])
CONFIG = {"kind": "ssas", "width": 8, "embedding": 4, "soft": False, "layers": 2, "channels": 2}
CONFIG |= {"gamma": 2, "iterations": 2, "frozen": {"dino_width": 4, "dino_layers": [1]}}
APPEARANCE = {"shared_shifts": True, "appearance_channels": 4}
QUERIES = torch.tensor([[0, 1, 2], [0, 0, 2], [3, 2, 1]])
GRAPH = SceneGraph(
    ["person", "person", "horse"],
    [[0, 0, 0.2, 0.2], [0.8, 0, 1, 0.2], [0.3, 0.8, 0.45, 1]],
    [[0, 2], [1, 2], [0, 1]],
    ["ride", "ride", "unknown predicate"],
)


def compute_maps(method):
    torch.manual_seed(0)
    model, feature_map = (
        build_model(CONFIG | {"method": method}, VOCABULARY),
        torch.randn(8, 14, 14),
    )
    initial = model.compute_attention(feature_map[None], QUERIES[None])[0]
    return model, feature_map, model.iterate_shifts(ShiftInputs(QUERIES, initial))[0]


def test_iterations_follow_the_paper_with_the_shifts_of_the_queried_predicate():
    model, mu, maps = compute_maps("ssas")

    def attend(features, role, label):
        key = model.roles[role](model.classes.weight[label]).relu()
        return torch.einsum("mhw,m->hw", features, key).relu()

    def shift(attention, predicate, direction):
        shifted = attention[None]
        for kernels in model.shifts.kernels:
            shifted = F.conv2d(shifted, kernels[predicate, direction], padding="same").relu()
        return shifted[0].tanh()

    for (s, p, o), actual in zip(QUERIES.tolist(), maps, strict=True):
        x, y = attend(mu, 0, s), attend(mu, 1, o)
        total = torch.stack([x, y])
        for weight in (2, 4):
            x, y = attend(shift(y, p, 1) * mu, 0, s), attend(shift(x, p, 0) * mu, 1, o)
            total = total + weight * torch.stack([x, y])
        assert torch.allclose(actual, total / 7 / 3, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "uses_predicate"), [("co-occurrence", False), ("joint-embedding", True)]
)
def test_only_the_joint_embedding_baseline_uses_the_predicate(method, uses_predicate):
    maps = compute_maps(method)[2]
    assert torch.equal(maps[0], maps[1]) != uses_predicate


def test_spatial_shift_translates_by_the_mean_offset_and_its_inverse():
    offsets = compute_mean_offsets([GRAPH], VOCABULARY)
    np.testing.assert_allclose(offsets, [[0, 0], [-0.125, 0.8]], atol=1e-6)
    shifts, maps = MeanShifts(1), torch.zeros(1, 2, 4, 4)
    shifts.offsets[0], maps[:, :, 1, 1] = torch.tensor([0.25, 0]), 9
    shifted = shifts(maps, ShiftInputs(torch.tensor([[0, 0, 0]]), maps))[0]
    assert (shifted > 0.5).nonzero().tolist() == [[0, 1, 2], [1, 1, 0]]


@pytest.mark.parametrize("use_images", [True, False])
def test_query_mask_covers_every_object_that_the_query_refers_to(use_images):
    options = SsasOptions(unknown=0, unknown_predicate=0, absent=0)
    sampler = QuerySampler(VOCABULARY, 4, options, use_images)
    extras, empty_extras = (
        sampler(Sample(Example(graph, 0), graph, np.random.default_rng(0)))
        for graph in (GRAPH, SceneGraph())
    )
    assert extras["queries"].tolist() == [[0, 1, 2]]
    assert np.argwhere(extras["masks"][0]).tolist() == [[0, 0, 0], [0, 0, 3], [1, 3, 1]]
    assert empty_extras["masks"].shape == (0, 2, 4, 4)


def test_paper_recipe_batches_distinct_queries():
    graph = GRAPH.replace(predicates=["ride", "ride", "on"])
    parts = split_by_query(Example(graph, 0))
    assert [part.graph.pairs.tolist() for part in parts] == [[[0, 2], [1, 2]], [[0, 1]]]
    model = build_model(CONFIG, VOCABULARY)
    model.options = SsasOptions(batch_queries=read_recipe("ssas-vrd").model_extra["batch_queries"])
    stage = StageConfig(batch_size=1, learning_rate=1, use_images=False)
    assert len(model.select_examples(stage, [Example(graph, 0)])) == 2


@pytest.mark.parametrize("seed", range(4))
def test_token_crop_moves_features_masks_and_predicates_together(seed):
    vocabulary = Vocabulary(["hat", "horse"], ["left of", "right of"])
    boxes = [[0.25, 0.25, 0.5, 0.5], [0.625, 0.25, 0.75, 0.75]]
    graph = SceneGraph(["hat", "horse"], boxes, [[0, 1]], ["left of"])
    options = SsasOptions(unknown=0, unknown_predicate=0, absent=0, token_crop_scale=0.7)
    sampler = QuerySampler(vocabulary, 16, options, use_images=True)
    extras = sampler(Sample(Example(graph, 0), graph, np.random.default_rng(seed)))
    patches, window = torch.zeros(1, 32, 32, 1), torch.tensor(extras["window"]).float()
    patches[0, 8:16, 8:16] = 1  # the hat
    is_hat = resample_windows(patches, window[None], 16)[0, ..., 0].numpy() > 0.5
    assert (
        0.4 * extras["masks"][0, 0].sum() < is_hat.sum() == (is_hat & extras["masks"][0, 0]).sum()
    )
    assert extras["queries"].tolist() == [[0, int(window[0] > window[2]), 1]]


@pytest.mark.parametrize(("is_auxiliary", "expected"), [(False, [2, 2, 2]), (True, [2, 0, 2])])
def test_only_a_main_source_labels_a_class_as_absent(is_auxiliary, expected):
    sampler = QuerySampler(VOCABULARY, 4, SsasOptions(presence_weight=2), use_images=True)
    extras = sampler(Sample(Example(GRAPH, 0, is_auxiliary), GRAPH, np.random.default_rng(0)))
    assert extras["is_present"].tolist() == [1, 0, 1]
    assert extras["presence_weights"].tolist() == expected


def test_shifts_read_the_appearance_of_their_own_image():
    torch.manual_seed(0)
    model = build_model(CONFIG | APPEARANCE, VOCABULARY).eval()
    for parameter in model.shifts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    initial = torch.rand(3, 2, 14, 14)
    appearance = F.normalize(torch.randn(3, 4, 14, 14), dim=1)
    expected = model.iterate_shifts(ShiftInputs(QUERIES, initial, appearance))[0]
    appearance[1] = appearance[1].flip(-1)
    actual = model.iterate_shifts(ShiftInputs(QUERIES, initial, appearance))[0]
    assert [torch.allclose(*pair) for pair in zip(actual, expected, strict=True)] == [1, 0, 1]


def test_untrained_appearance_terms_leave_pretrained_shifts_unchanged():
    model = build_model(CONFIG | APPEARANCE, VOCABULARY)
    torch.nn.init.normal_(model.shifts.output.weight)
    inputs = ShiftInputs(QUERIES, torch.rand(3, 2, 14, 14))
    actual = model.iterate_shifts(inputs._replace(appearance=torch.randn(3, 4, 14, 14)))[0]
    assert torch.equal(actual, model.iterate_shifts(inputs)[0])
