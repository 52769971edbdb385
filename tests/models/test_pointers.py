"""RRM and SGTR over a frozen detector: anchors, pointer losses and simulated detections."""

import pytest
import torch
import untrained
from torch.testing import assert_close

from relscene.models.box_ops import compute_pairwise_iou
from relscene.models.losses import EntityTargets
from relscene.models.one_stage.decoder import TripletTargets
from relscene.models.one_stage.denoising import compute_denoising_loss, sample_queries
from relscene.models.one_stage.node_merging import Nodes
from relscene.models.one_stage.pointers import (
    PointerMatchingConfig,
    PointerPredictions,
    QueryAnchors,
    compute_pointer_losses,
    find_target_entities,
)
from relscene.models.one_stage.simulation import simulate_detections
from relscene.models.registry import build_model
from relscene.structures.predictions import Targets, TextEmbeddings

BOXES = torch.tensor([[[0.1, 0.1, 0.4, 0.5], [0.3, 0.4, 0.9, 0.9], [0.6, 0.1, 0.8, 0.3]]])
LABELS, SCORES = torch.tensor([[0, 1, 2]]), torch.tensor([[0.9, 0.8, 0.5]])
NODES = Nodes(BOXES, LABELS, SCORES, SCORES, None)


def create_targets(triplets, labels=LABELS):
    targets = Targets(BOXES, labels, None, torch.tensor([triplets]), None, None, {})
    return TripletTargets.from_targets(targets)


def create_output(pairs):
    """Return queries that point at ``pairs``, with probability 0.25 for each of 3 predicates."""
    pairs = torch.tensor([pairs])
    logits = (2 * torch.eye(3)[pairs.permute(2, 0, 1)]).requires_grad_()
    scores = torch.full((1, pairs.shape[1], 3), 0.25, requires_grad=True)
    return PointerPredictions(logits, pairs, scores, None)


def backpropagate_losses(outputs, targets, nodes=NODES):
    config = PointerMatchingConfig()
    is_target = find_target_entities(nodes, targets, config.min_iou)
    losses = compute_pointer_losses(
        outputs, nodes, is_target, targets.predicates, config.no_object_weight
    )
    sum(losses.values()).backward()
    return losses


def test_anchors_are_distinct_and_a_later_stage_reads_the_previous_pointers():
    anchors = QueryAnchors(6, 3, 4)
    initial = anchors.select_pairs(NODES, None)[0][:, 0].T.tolist()
    assert sorted(initial) == [[i, j] for i in range(3) for j in range(3) if i != j]
    later = anchors.select_pairs(NODES, create_output([[2, 1]]).pair_indices)[0][:, 0].T.tolist()
    assert later == [[2, 1], *initial[1:]]


def test_one_query_learns_to_point_at_a_pair_and_all_that_select_it_learn_its_predicates():
    output = create_output([[0, 1], [0, 1], [1, 2]])
    backpropagate_losses([output], create_targets([[0, 1, 0], [0, 1, 2]]))
    is_matched = output.pointer_logits.grad.abs().sum((0, 1, 3)) > 0
    assert is_matched.tolist() in ([True, False, False], [False, True, False])
    is_positive = output.predicate_scores.grad[0] < 0
    assert is_positive.tolist() == [[True, False, True], [True, False, True], [False] * 3]


def test_undetected_and_padded_triplets_are_not_matched():
    output = create_output([[0, 1], [1, 2]])
    targets = create_targets([[0, 1, 0], [-1, -1, -1]], torch.tensor([[3, 1, 2]]))
    assert backpropagate_losses([output], targets)["pointers"] == 0
    assert (output.predicate_scores.grad > 0).all()


@pytest.mark.parametrize("decoder", [untrained.RRM, untrained.SGTR], ids=["rrm", "sgtr"])
def test_query_learns_a_triplet_that_no_anchor_selects(decoder):
    counts = {name: 2 for name in decoder if name.endswith("queries")}
    torch.manual_seed(0)
    model = build_model(untrained.detector_one_stage(decoder | counts), untrained.NAMES)
    names = "boxes", "labels", "ranking_scores", "object_scores"
    # Padded to 6 detections.
    entities = {k: torch.cat([x, 0 * x], dim=1) for k, x in zip(names, NODES, strict=False)}
    targets = create_targets([[0, 2, 1]])
    optimizer = torch.optim.Adam(model.parameters(), 2e-2, fused=True)
    for _ in range(15):
        nodes, outputs = model.predict_triplets(entities, torch.zeros(3))
        optimizer.zero_grad()
        backpropagate_losses(outputs, targets, nodes)
        optimizer.step()
    scores = outputs[-1].compute_triplet_scores(nodes.ranking_scores)[0]
    query_index, predicate = divmod(scores.argmax().item(), 3)
    assert (outputs[-1].pair_indices[0, query_index].tolist(), predicate) == ([0, 2], 1)


def test_simulated_detections_are_sorted_and_contain_most_true_objects():
    torch.manual_seed(0)
    labels = torch.tensor([[0, 1, -1]] * 50 + [[-1] * 3] * 2)
    objects = EntityTargets(labels, BOXES.expand(52, -1, -1))
    boxes, detected_labels, scores = simulate_detections(objects, 12)
    assert (scores.diff() <= 0).all() and not scores[-1].any()
    assert_close(boxes, boxes.clamp(0, 1))
    is_found = compute_pairwise_iou(boxes, objects.boxes) > 0.5
    is_found &= detected_labels[..., None] == labels[:, None]
    assert is_found[:50, :, :2].any(1).float().mean() > 0.95
    is_true = is_found[:50].any(2)
    assert scores[:50][is_true].mean() > 2 * scores[:50][~is_true].mean()


def test_denoising_queries_start_at_or_near_the_detected_triplets():
    torch.manual_seed(0)
    targets = create_targets([[0, 1, 2], [1, 2, 0], [-1, -1, -1]], torch.tensor([[0, 1, 3]]))
    is_target = find_target_entities(NODES, targets, 0.5)
    queries = sample_queries(is_target, targets.predicates, SCORES > 0, 400)
    assert (queries.predicates == 2).all() and queries.weights.item() * 400 == pytest.approx(1)
    assert queries.is_target[:, 0].unique(dim=1).tolist() == [[[1, 0, 0]], [[0, 1, 0]]]
    is_unchanged = (queries.pair_indices == torch.tensor([0, 1])).all(-1)
    assert 0.7 < is_unchanged.float().mean() < 0.9


def test_denoising_loss_ranks_predicates_without_raising_their_total():
    targets, output = create_targets([[0, 1, 2]]), create_output([[0, 2]])
    is_target = find_target_entities(NODES, targets, 0.5)
    queries = sample_queries(is_target, targets.predicates, SCORES > 0, 1)
    compute_denoising_loss([output], queries).backward()
    assert output.pointer_logits.grad[:, 0, 0].argmin(-1).tolist() == [0, 1]
    gradient = output.predicate_scores.grad[0, 0]
    assert gradient.argmin() == 2 and gradient.sum().item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("decoder", [untrained.RRM, untrained.SGTR], ids=["rrm", "sgtr"])
def test_denoising_adds_a_loss_and_leaves_the_others_unchanged(decoder):
    model = build_model(untrained.detector_one_stage(decoder), untrained.NAMES).eval()
    targets = Targets(BOXES, LABELS, None, torch.tensor([[[0, 1, 2]]]), None, None, {})
    text, results = TextEmbeddings(None, None, None, torch.zeros(3)), []
    for fraction in (0, 0.25):
        torch.manual_seed(0)
        model.matching = PointerMatchingConfig(denoising_fraction=fraction)
        results.append(model.compute_losses({}, text, targets))
    assert results[1].pop("denoising") > 0
    assert_close(*results)
