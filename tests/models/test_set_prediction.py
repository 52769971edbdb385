"""Matching, losses, graph assembling and node merging, on small worked examples."""

from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.ops import generalized_box_iou

from relscene.models.losses import (
    EntityPredictions,
    EntityTargets,
    compute_class_loss,
    compute_giou,
    match_queries,
)
from relscene.models.one_stage.decoder import (
    EncoderOutput,
    MatchingConfig,
    TripletPredictions,
    TripletTargets,
)
from relscene.models.one_stage.node_merging import TripletCandidates, merge_nodes
from relscene.models.one_stage.rrm import Rrm, RrmConfig
from relscene.models.one_stage.sgtr import Sgtr, SgtrConfig, assemble_pairs, compute_correspondence

SIZES = {"width": 4, "heads": 1, "feed_forward": 4}
LEFT, RIGHT, UPPER_LEFT = [0, 0, 0.4, 0.4], [0.5, 0.5, 0.9, 0.9], [0, 0, 0.4, 0.2]


def create_entities(probabilities, boxes):
    probabilities = torch.tensor([probabilities], dtype=torch.float32)
    no_object = 1 - probabilities.sum(-1, keepdim=True)
    logits = torch.cat([probabilities, no_object], dim=-1).clamp(min=1e-30).log()
    return EntityPredictions(logits, torch.tensor([boxes]))


def create_query(predicate_logits):
    """One query whose subject is class 0 at LEFT and whose object is class 1 at RIGHT."""
    entities = create_entities([[1, 0]], [LEFT]), create_entities([[0, 1]], [RIGHT])
    vector_logits = torch.tensor([[[0.2, 0.2, 0.7, 0.7]]]).logit()
    return TripletPredictions(
        entities, torch.tensor([[predicate_logits]]), vector_logits, torch.zeros(3, 1, 1, 4)
    )


ENTITIES = create_entities([[0.9, 0], [0, 0.5], [0.4, 0]], [LEFT, RIGHT, UPPER_LEFT])
ENCODED = EncoderOutput(None, None, None, torch.zeros(1, 3, 4), ENTITIES)


def test_correspondence_is_the_product_in_the_paper():
    scores = compute_correspondence(
        create_query([0.0]).entities[0], torch.tensor([[[0.2, 0.2]]]), ENTITIES
    )
    assert_close(scores, torch.tensor([[[0.9**0.6, 0, 0.5 * 0.4**0.6 / 101]]]))


def test_assembling_pairs_equal_ranks_and_drops_pairs_without_correspondence():
    query = create_query([0.0, 9, -1])
    pairs, scores = assemble_pairs(query, ENTITIES, 2)
    assert pairs[0, 0, :, 0].tolist() == [0, 2]
    assert (pairs[0, 0, 0, 1], scores[0, 0, 1, 1]) == (1, 0)
    decoder = Sgtr(SgtrConfig(**SIZES, predicates_kept=2, assembled=2), 2, 3)
    graph = merge_nodes(decoder.select_candidates(query, ENCODED, torch.zeros(3)))
    assert graph.label_indices[0, graph.pair_indices[0, 0]].tolist() == [0, 1]
    assert_close(graph.ranking_scores[0], torch.tensor([0.9, 0.5, 0]))
    assert_close(
        graph.predicate_scores[0], torch.tensor([[0.5, 1, 0], [0, 0, 0]]), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("bias", "expected_predicate"), [([0.0, 0], 0), ([0.0, 2], 1)])
def test_logit_adjustment_selects_the_rare_predicate(bias, expected_predicate):
    decoder = Rrm(RrmConfig(**SIZES), 2, 2)
    candidates = decoder.select_candidates(create_query([1.0, 0, 0]), ENCODED, torch.tensor(bias))
    assert merge_nodes(candidates).predicate_scores[0, 0].argmax() == expected_predicate


def test_duplicate_entities_become_one_node_with_the_best_score_of_each_predicate():
    boxes = [LEFT, RIGHT, [x + 0.01 for x in LEFT], RIGHT]
    graph = merge_nodes(
        TripletCandidates(
            entities=create_entities([[0.5, 0], [0, 1], [1, 0], [0, 0.5]], boxes),
            entity_states=torch.arange(4.0).view(1, 4, 1),
            pair_indices=torch.tensor([[[2, 3], [0, 1], [0, 2]]]),
            is_valid=torch.ones(1, 3, dtype=torch.bool),
            predicate_scores=torch.tensor([[[0.2, 0.6], [0.8, 0.2], [1, 1]]]),
            pair_states=torch.arange(3.0).view(1, 3, 1),
        )
    )
    assert graph.ranking_scores.tolist() == [[1, 1, 0, 0]]
    assert graph.object_embeddings[0, :2, 0].tolist() == [1, 2]
    assert graph.label_indices[0, graph.pair_indices[0, 0]].tolist() == [0, 1]
    assert_close(graph.predicate_scores[0], torch.tensor([[0.4, 0.3], [0, 0], [0, 0]]))
    assert graph.relation_embeddings[0, 0, 0] == 1


@given(st.integers(0, 2**32))
def test_matching_minimizes_the_cost_and_skips_forbidden_pairs(seed):
    costs = torch.randn(1, 5, 3, generator=torch.Generator().manual_seed(seed))
    restricted = costs[:, :4].masked_fill(costs[:, :4] < 0.5, torch.inf)
    totals = [
        sum(cost[0, query, target] for query, target in enumerate(indices[0]) if target >= 0)
        for cost, indices in zip(
            [costs, restricted], match_queries([costs, restricted]), strict=True
        )
    ]
    optimum = min(costs[0, list(rows), [0, 1, 2]].sum() for rows in permutations(range(5), 3))
    assert_close(totals[0], optimum)
    assert totals[1] < torch.inf


def test_giou_equals_torchvision():
    corners = torch.rand(30, 2, 2, generator=torch.Generator().manual_seed(0))
    boxes = corners.sort(1).values.flatten(1)
    assert_close(compute_giou(boxes[:, None], boxes), generalized_box_iou(boxes, boxes))


def test_class_loss_equals_weighted_cross_entropy():
    logits = torch.linspace(-1, 2, 12).view(4, 3).sin()
    expected = F.cross_entropy(logits, torch.tensor([2, 0, 2, 1]), torch.tensor([1, 1, 0.1]))
    assert_close(compute_class_loss(logits[None], torch.tensor([[-1, 0, -1, 1]]), 0.1), expected)


def test_unmatched_query_is_ignored_only_for_a_role_that_detects_a_true_object():
    logits, boxes = 20 * torch.eye(3), torch.tensor([[LEFT, LEFT], [RIGHT, LEFT]])
    entities = [EntityPredictions(logits[None, [i, i]], boxes[None, i]) for i in (0, 1)]
    output = TripletPredictions(entities, logits[None, [0, 2]], None, None)
    objects = EntityTargets(torch.tensor([[0, 1]]), torch.tensor([[LEFT, RIGHT]]))
    roles = [objects.select(torch.tensor([[index, -1]])) for index in (0, 1)]
    matched = TripletTargets(roles, torch.tensor([[0, -1]]), objects)
    losses = Rrm(RrmConfig(**SIZES), 2, 2).compute_losses(output, matched, MatchingConfig())
    expected = {"subject": 0, "object": 2 / 1.1, "predicate": 0}
    assert {name: loss.item() for name, loss in losses.items()} == pytest.approx(expected, abs=1e-3)
