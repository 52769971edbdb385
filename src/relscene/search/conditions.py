"""The conditions that need a whole graph: negation, position, size and count.

Shapes: N objects of G graphs, as in a ``FactTable``.
"""

from collections.abc import Sequence
from sqlite3 import Connection

import numpy as np

from relscene.inference.referring.geometry import score_modifier
from relscene.search.graph_storage import (
    MIN_LISTED_ATTRIBUTE_SCORE,
    FactTable,
    read_normalized_boxes,
)
from relscene.search.query_plan import Node, QueryPlan, Term, TripletWeights
from relscene.structures.boxes import Floats, Ints

# A negated fact with this score excludes a match, and a weaker one lowers its score.
_EXCLUDING_SCORE = 0.35

# By node index, each object's score (N,) without and with the node's conditions.
type NodeScores = dict[int, tuple[Floats, Floats]]


def reduce_maximum(values: Floats, groups: Ints, group_count: int) -> Floats:
    """Return the maximum of each group's ``values``, or 0 for an empty group."""
    maxima = np.zeros(group_count, np.float32)
    np.maximum.at(maxima, groups, values.astype(np.float32, copy=False))
    return maxima


def score_conditions(connection: Connection, facts: FactTable, plan: QueryPlan) -> NodeScores:
    """Score every object as each node that has conditions."""
    return {
        index: _score_node(connection, facts, plan, index)
        for index, node in enumerate(plan.nodes)
        if node.has_conditions
    }


def _score_node(
    connection: Connection, facts: FactTable, plan: QueryPlan, node_index: int
) -> tuple[Floats, Floats]:
    node = plan.nodes[node_index]
    # A model misses too many relations to count objects by them.
    terms = node.terms[:1] if plan.is_soft else plan.terms
    scores = support = _score_terms(facts, terms, node_index)
    for exclusion in node.exclusions:
        scores = np.minimum(scores, _negate_scores(_score_role(facts, *exclusion)))
    for absent_terms in node.absent_entities:
        evidence = _score_terms(facts, absent_terms, 0)
        evidence = reduce_maximum(evidence, facts.object_graphs, len(facts.ids))
        scores = np.minimum(scores, _negate_scores(evidence)[facts.object_graphs])
    if node.entity.position or node.entity.size:
        scores = _apply_modifiers(connection, facts, node, scores)
    if node.entity.min_count > 1:
        scores = np.minimum(scores, _find_nth_scores(facts, scores, node.entity.min_count))
    return support, scores


def _score_role(
    facts: FactTable, weights: TripletWeights, role: str, other_terms: Sequence[Term] = ()
) -> Floats:
    """Return each object's best fact (N,) in ``role``, whose other end has ``other_terms``."""
    rows, scores = weights.score_facts(facts)
    ends = {x: facts.object_offsets[rows] + facts.records[x][rows] for x in ("subject", "object")}
    own_rows = ends.pop(role)
    if other_terms:
        scores = np.minimum(scores, _score_terms(facts, other_terms, 0)[*ends.values()])
    return reduce_maximum(scores, own_rows, len(facts.object_graphs))


def _score_terms(facts: FactTable, terms: Sequence[Term], node_index: int) -> Floats:
    """Return each object's weakest score (N,) among the ``terms`` that involve the node."""
    scores = np.ones(len(facts.object_graphs), np.float32)
    for _, edge, weights in terms:
        if node_index in (edge.subject, edge.object):
            role = "subject" if edge.subject == node_index else "object"
            scores = np.minimum(scores, _score_role(facts, weights, role))
    return scores


def _negate_scores(scores: Floats) -> Floats:
    return (1 - scores / _EXCLUDING_SCORE).clip(min=0)


def _apply_modifiers(
    connection: Connection, facts: FactTable, node: Node, scores: Floats
) -> Floats:
    entity, scores = node.entity, scores.copy()
    has_size = np.zeros(len(scores), bool)
    if node.size_weights:
        has_size = _score_role(facts, node.size_weights, "subject") >= MIN_LISTED_ATTRIBUTE_SCORE
    graphs = np.unique(facts.object_graphs[scores > 0])
    starts = np.searchsorted(facts.object_graphs, graphs).tolist()
    all_boxes = read_normalized_boxes(connection, facts.ids[graphs])
    for start, boxes in zip(starts, all_boxes, strict=True):
        graph_scores = scores[start : start + len(boxes)]  # a view
        for modifier in filter(None, (entity.position, entity.size)):
            is_selected = score_modifier(modifier, boxes, graph_scores, entity.min_count) == 1
            if modifier == entity.size:
                is_selected |= has_size[start : start + len(boxes)]
            graph_scores *= is_selected
    return scores


def _find_nth_scores(facts: FactTable, scores: Floats, count: int) -> Floats:
    """Return for each object (N,) the ``count``-th best score in its graph."""
    rows = np.flatnonzero(scores)
    rows = rows[np.lexsort((-scores[rows], facts.object_graphs[rows]))]
    graphs = facts.object_graphs[rows]
    is_nth = np.arange(len(rows)) - np.searchsorted(graphs, graphs) == min(count - 1, len(rows))
    return reduce_maximum(scores[rows[is_nth]], graphs[is_nth], len(facts.ids))[facts.object_graphs]
