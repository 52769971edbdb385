"""Selection of the objects and relations that a hit shows."""

from collections import defaultdict
from collections.abc import Mapping
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from relscene.search.conditions import score_conditions
from relscene.search.graph_storage import Records, read_facts
from relscene.search.query_plan import QueryPlan
from relscene.structures.boxes import Ints

# Beside embeddings, a weaker fact counts for the ranking but is not shown.
_MIN_SOFT_SCORE = 0.45


class GraphMatch(NamedTuple):
    """A part of a stored graph."""

    objects: list[tuple[int, str | None]]  # object index and the query's word, in query order
    relations: Records
    predicate_words: list[str | None]  # the query's word for each relation


def select_matches(
    connection: Connection, plan: QueryPlan, assignments: Mapping[int, Ints | None]
) -> dict[int, GraphMatch]:
    """Return each graph's match. ``assignments`` has its object for each node, by graph id.

    Without an assignment, each term in turn takes its best fact that fits the earlier terms.
    """
    facts = read_facts(connection, assignments, with_embeddings=plan.is_soft)
    min_score = _MIN_SOFT_SCORE if plan.is_soft else 0
    terms = plan.constraint_terms + [node.terms[0] for node in plan.nodes]
    options = defaultdict[tuple[int, int], list[tuple[int, int, int]]](list)  # by graph and term
    for term_index, term in enumerate(terms):
        rows, scores = term.weights.score_facts(facts)
        rows = rows[np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]]
        columns = (
            facts.graph_ids[rows],
            rows,
            *(facts.records[x][rows] for x in ("subject", "object")),
        )
        for graph_id, row, subject, target in np.stack(columns, axis=1).tolist():
            options[graph_id, term_index].append((row, subject, target))
    qualified = defaultdict[tuple[int, int], list[int]](list)  # by graph and node, best first
    for node_index, (_, scores) in score_conditions(connection, facts, plan).items():
        rows = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > min_score)]
        object_columns = facts.ids[facts.object_graphs[rows]], facts.get_object_indices(rows)
        for graph_id, index in np.stack(object_columns, axis=1).tolist():
            qualified[graph_id, node_index].append(index)

    def select_match(graph_id: int, assignment: Ints | None) -> GraphMatch:
        bindings: dict[int, int] = (
            {} if assignment is None else dict(enumerate(assignment.tolist()))
        )

        def can_bind(node_index: int, index: int) -> bool:
            if node_index in bindings:
                return bindings[node_index] == index
            is_qualified = index in (qualified[graph_id, node_index] or [index])
            return is_qualified and index not in bindings.values()

        relation_rows, predicate_words = [], []
        for term_index, (_, edge, _) in enumerate(terms):
            for row, subject, target in options[graph_id, term_index]:
                ends = {edge.object: target, edge.subject: subject}  # one entry if they are equal
                if all(can_bind(*end) for end in ends.items()):
                    bindings |= ends
                    if facts.records["predicate"][row] >= 0:
                        relation_rows.append(row)
                        predicate_words.append(edge.predicate)
                    break
        objects: dict[int, str | None] = {}
        for node_index, node in enumerate(plan.nodes[: plan.named_node_count]):
            if node_index in bindings:
                others = [i for i in qualified[graph_id, node_index] if i not in bindings.values()]
                indices = [bindings[node_index], *others[: node.entity.min_count - 1]]
                objects |= dict.fromkeys(indices, node.entity.name)
        return GraphMatch(list(objects.items()), facts.records[relation_rows], predicate_words)

    return {graph_id: select_match(graph_id, nodes) for graph_id, nodes in assignments.items()}
