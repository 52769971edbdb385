"""FREQ, Motifs and EASG on cases with known results."""

import numpy as np
import pytest
import torch
import untrained
from hypothesis import given
from hypothesis import strategies as st

from relscene import SceneGraph
from relscene.errors import DataError, ModelError
from relscene.models.box_ops import compute_pairwise_iou
from relscene.models.detectors.base import Detections
from relscene.models.heads.config import EasgConfig, MotifsConfig
from relscene.models.heads.context import ContextHead, assign_labels
from relscene.models.heads.easg import AdaptiveReasoning
from relscene.models.heads.frequency import PriorTables, count_triplets
from relscene.models.heads.motifs import AlternatingLstm, HighwayLstm
from relscene.models.heads.regions import render_spatial_masks
from relscene.models.heads.word_vectors import read_word_vectors
from relscene.models.registry import build_model
from relscene.models.two_stage.head_losses import sample_pairs
from relscene.models.two_stage.recipe import TwoStageStage
from relscene.structures.predictions import InputObjects, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

MOTIFS, EASG = MotifsConfig(**untrained.MOTIFS), EasgConfig(**untrained.EASG)
VOCABULARY = Vocabulary(["person", "horse"], ["ride", "watch"])
# A rider on a horse, and a second person far from both.
BOXES = torch.tensor([[0.1, 0.1, 0.3, 0.5], [0.0, 0.3, 0.5, 0.8], [0.8, 0.2, 0.9, 0.6]])
GRAPH = SceneGraph(
    ["person", "horse", "person"], BOXES.tolist(), [[0, 1], [2, 1]], ["ride", "watch"]
)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def predict_freq(*, overlap):
    """Return the predicate scores of each scored pair of ``GRAPH``."""
    config = untrained.two_stage(head={"kind": "freq", "overlap": overlap})
    model = build_model(config, VOCABULARY)
    model.tables.counts = count_triplets([GRAPH] * 2, VOCABULARY, overlap=overlap)
    pairs = torch.cartesian_prod(*[torch.arange(3)] * 2)
    objects = InputObjects(BOXES[None], torch.ones(1, 3), pairs[None], torch.tensor([[0, 1, 0]]))
    output = model.predict_from_features({}, TextEmbeddings(*[torch.zeros(2)] * 4), objects)
    is_scored = output.triplet_scores > 0
    pairs, scores = output.pair_indices[is_scored], output.predicate_scores[is_scored]
    return dict(zip(map(tuple, pairs.tolist()), scores.tolist(), strict=True))


def test_freq_counts_every_pair_as_background_and_does_not_renormalize():
    scores = predict_freq(overlap=False)
    assert scores[0, 1] == scores[2, 1] == pytest.approx([2 / 9, 2 / 9])
    assert scores[1, 0] == [0, 0] and len(scores) == 6


def test_freq_with_overlap_counts_and_scores_only_overlapping_boxes():
    assert predict_freq(overlap=True) == {(0, 1): pytest.approx([2 / 5, 0]), (1, 0): [0, 0]}


def test_unknown_class_gets_the_overall_frequencies():
    tables = PriorTables(VOCABULARY, smoothing=8, word_width=None)
    tables.counts = count_triplets([GRAPH], VOCABULARY, overlap=False)
    codes = tables.encode_class_pairs(torch.tensor([-1]), torch.tensor([1]))
    np.testing.assert_allclose(tables.compute_frequencies(codes), [[1 / 9, 1 / 9, 7 / 9]], 1e-6)


@pytest.mark.parametrize("counts", [[[2, 0, 0, 1]], [[0, 0, 3, 1]], [[0, 0, 0, -1]], [[0, 0, 0]]])
def test_counts_outside_the_vocabulary_are_refused(counts):
    with pytest.raises(ModelError, match="outside the model's vocabulary"):
        PriorTables(VOCABULARY, 0, None).load_state_dict({"counts": torch.tensor(counts)})


@pytest.mark.parametrize(
    ("order", "expected"), [("centre", [2, 1, 0]), ("area", [1, 0, 2]), ("confidence", [0, 2, 1])]
)
def test_motifs_reads_objects_in_the_papers_orders(order, expected):
    head = ContextHead(MOTIFS.model_copy(update={"order": order}), 4, 2, 2)
    scores = torch.tensor([[0.9, 0.1, 0.5]])
    detections = Detections(BOXES[None], torch.ones(1, 3, 1), scores, scores)
    assert head.encode_objects(None, detections, torch.zeros(1, 3, 384)).order.tolist() == [
        expected
    ]


@given(st.integers(0, 2**32))
def test_label_assignment_avoids_overlap_within_a_class_and_ignores_padding(seed):
    generator = torch.Generator().manual_seed(seed)
    boxes = torch.rand(1, 6, 2, 2, generator=generator).sort(2).values.flatten(2)
    probabilities, valid = torch.rand(1, 6, 7, generator=generator), torch.arange(6)[None] < 5
    labels = assign_labels(probabilities, boxes[:, :, None], valid, 0.3)[0, :5]
    unpadded = assign_labels(probabilities[:, :5], boxes[:, :5, None], valid[:, :5], 0.3)[0]
    conflicts = (compute_pairwise_iou(boxes[0, :5], boxes[0, :5]) >= 0.3) & (
        labels[:, None] == labels
    )
    assert torch.equal(labels, unpadded) and conflicts.sum() == 5
    assert probabilities[0, range(5), labels].max() == probabilities[0, :5].max()


def test_highway_lstm_with_open_highway_gate_equals_torch_lstm():
    highway, reference = HighwayLstm(3, MOTIFS).eval(), torch.nn.LSTM(3, 8)
    with torch.no_grad():
        highway.projection.bias[24:32] = 50
        rows = np.r_[0:16, 32:40, 16:24]
        reference.weight_ih_l0.copy_(highway.projection.weight[rows])
        reference.weight_hh_l0.copy_(highway.recurrence[rows])
        reference.bias_ih_l0.copy_(highway.projection.bias[rows])
        reference.bias_hh_l0.zero_()
    inputs = torch.randn(4, 2, 3)
    assert torch.allclose(highway(inputs, torch.ones(4, 2, 1)), reference(inputs)[0], atol=1e-5)


@pytest.mark.parametrize(("layer_count", "depends_on_later_inputs"), [(1, False), (2, True)])
def test_second_lstm_layer_runs_backward(layer_count, depends_on_later_inputs):
    inputs = torch.randn(1, 3, 4, requires_grad=True)
    AlternatingLstm(4, layer_count, MOTIFS)(inputs, torch.ones(1, 3))[0, 0].sum().backward()
    assert inputs.grad[0, 2].any() == depends_on_later_inputs


def test_spatial_masks_are_in_the_frame_of_the_union_box():
    boxes = torch.tensor([[[0.2, 0.2, 0.35, 0.4]], [[0.4, 0.4, 0.6, 0.6]]])
    masks = render_spatial_masks(*boxes, 2) + 0.5
    np.testing.assert_allclose(masks[0], [[[0.75, 0], [0, 0]], [[0, 0], [0, 1]]], atol=1e-5)


@pytest.mark.parametrize(("gate_bias", "expected"), [(50, [1, -1, 0]), (-50, [0, 0, 0])])
@torch.no_grad()
def test_adaptive_reasoning_gates_the_prior(gate_bias, expected):
    scorer, features = AdaptiveReasoning(EASG, 2), torch.randn(3, 1, 12)
    scorer.gate.bias.fill_(gate_bias)
    first, second = (scorer(*features, prior[None])[0] for prior in torch.eye(3)[:2])
    np.testing.assert_allclose(first - second, [expected], atol=1e-5)


@pytest.mark.parametrize(("settings", "expected"), [({}, 1), ({"log_counts": True}, 0)])
@torch.no_grad()
def test_only_log_counts_let_the_prior_change_the_ranking(settings, expected):
    scorer = AdaptiveReasoning(EasgConfig(**untrained.EASG, **settings), 2)
    scorer.classifier.weight.zero_()
    scorer.classifier.bias.copy_(torch.tensor([0, 1.0, 0]))  # the features favor predicate 1
    frequencies = torch.tensor([[1 / 3] * 3, [0.5, 0.001, 0.499]])
    logits = scorer(*torch.zeros(3, 2, 12), frequencies)[0]
    assert logits[:, :2].argmax(1).tolist() == [1, expected]


def test_one_pair_is_sampled_per_true_relation_and_weights_restore_the_negative_count():
    matches = torch.tensor([[0, 0, 1, 2]])  # two detections of true object 0
    is_allowed = matches[..., None] != matches[:, None]
    stage = TwoStageStage(batch_size=1, learning_rate=1, unrelated=2)
    triplets = torch.tensor([[[0, 1, 0], [-1, -1, -1]]])
    rows, weights = sample_pairs(is_allowed, matches, torch.ones(1, 4), triplets, 3, stage)
    true_pairs = matches[0, rows[:, 1:]].tolist()
    assert true_pairs[0] == [0, 1] and [0, 1] not in true_pairs[1:]
    assert weights.tolist() == [1, 4, 4]


def test_scoring_pairs_in_chunks_changes_nothing():
    model = untrained.build_random_model(untrained.two_stage())
    features = {"detr_states": torch.randn(2, 5, 16), "dinov2_tokens": torch.randn(2, 37, 16)}
    text = TextEmbeddings(*[torch.zeros(3)] * 4)
    expected, model.chunk_size = model.predict_from_features(features, text), 7
    torch.testing.assert_close(model.predict_from_features(features, text), expected)


@pytest.mark.parametrize(
    "text",
    [
        "traffic 3 0\nlight 0 3\ndog 0 1\n",
        "\ufeff3 2\r\n\r\nTraffic\t3\t0\r\nlight 0 3 \r\nDog 5 5\r\ndog 0 1\r\ndog . 1 1",
    ],
)
def test_name_of_two_words_gets_the_mean_of_their_vectors(tmp_path, text):
    (tmp_path / "vectors.txt").write_text(text, encoding="utf-8", newline="")
    vectors = read_word_vectors(tmp_path / "vectors.txt", ["Traffic light", "dog"], 2)
    assert np.allclose(vectors, [[0.5**0.5] * 2, [0, 1]])


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no word vectors"), ("a 1 2\ndog 1 x", "line 2"), ("a 1 2", "no vector for 1 of 1")],
)
def test_invalid_word_vector_file_is_refused(tmp_path, text, message):
    (tmp_path / "vectors.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        read_word_vectors(tmp_path / "vectors.txt", ["dog"], 1)
