"""Retrieval compared with a brute-force search over all assignments of objects to nodes."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from relscene import SceneGraph, write_graphs
from relscene.search import postings, retrieval
from relscene.structures.vocabulary import Vocabulary
from relscene.text.query_parser import parse_pattern

VOCABULARY = Vocabulary(["dog", "road", "tree", "cat"], ["on", "behind", "has"])


def make_random_graph(rng, number, score_levels):
    object_count, relation_count = rng.integers(1, 6), rng.integers(0, 14)
    scores = (
        rng.integers(0, score_levels + 1, relation_count) / score_levels if score_levels else None
    )
    return SceneGraph(
        rng.choice(VOCABULARY.objects, object_count, p=[0.5, 0.2, 0.2, 0.1]).tolist(),
        np.tile([0, 0, 9, 9], (object_count, 1)),
        rng.integers(0, object_count, (relation_count, 2)),
        rng.choice(VOCABULARY.predicates, relation_count, p=[0.6, 0.3, 0.1]).tolist(),
        relation_scores=scores,
        image=str(number),
    )


def make_random_query(rng):
    nodes = [f"{rng.choice([*VOCABULARY.objects, 'dog', '?', '?'])}.{n}" for n in range(4)]
    triplets = []
    for _ in range(rng.integers(1, 4)):
        subject, target = rng.choice(nodes, 2, replace=False)
        has_two_wildcards = subject[0] == target[0] == "?"
        triplets.append(
            (subject, rng.choice([*VOCABULARY.predicates, "?"][: 4 - has_two_wildcards]), target)
        )
    return triplets


def score_by_brute_force(graph, pattern):
    """Return the score of the best match, or -1."""
    tables = [{} for _ in pattern.edges]
    for table, (subject, predicate, target) in zip(tables, pattern.triplets, strict=True):
        for s, p, o, score in graph.relations:
            names = zip(
                (subject, predicate, target), (graph.labels[s], p, graph.labels[o]), strict=True
            )
            if all(term in (None, name) for term, name in names):
                table[s, o] = max(table.get((s, o), 0), 1 if score is None else score)
    scores = (
        min(
            t.get((assignment[s], assignment[o]), -1)
            for t, (s, _, o) in zip(tables, pattern.edges, strict=True)
        )
        for assignment in permutations(range(len(graph.labels)), len(pattern.nodes))
    )
    return max(scores, default=-1) if all(tables) else -1


@pytest.mark.parametrize(("seed", "score_levels"), [(0, 1000), (1, 3), (2, 0)])
@pytest.mark.parametrize("graph_cost", [0, 10**9], ids=["from graphs", "from postings"])
def test_top_hits_equal_brute_force(
    seed, score_levels, graph_cost, index, tmp_path, small_segments, monkeypatch
):
    monkeypatch.setattr(retrieval, "_GRAPH_COST", graph_cost)
    rng = np.random.default_rng([seed, graph_cost])
    graphs = [make_random_graph(rng, number, score_levels) for number in range(90)]
    write_graphs(tmp_path / "graphs.jsonl", graphs)
    index.update(tmp_path / "graphs.jsonl")
    del graphs[20:70:3]
    write_graphs(tmp_path / "graphs.jsonl", graphs)
    index.update(tmp_path / "graphs.jsonl")
    with index._database.open_transaction(write=True) as connection:
        postings.invalidate_segments(connection, [40])  # as an interrupted update leaves it

    answered_count = 0
    for _ in range(40):
        query, top = make_random_query(rng), int(rng.choice([1, 3, 10, 200]))
        pattern = parse_pattern(query, VOCABULARY)
        scored = [(graph.image, round(score_by_brute_force(graph, pattern), 7)) for graph in graphs]
        expected = sorted((row for row in scored if row[1] >= 0), key=lambda row: -row[1])[:top]
        hits = index.search(query, top=top)
        assert [Path(hit.image).name for hit in hits] == [name for name, _ in expected], query
        assert [hit.score for hit in hits] == pytest.approx([s for _, s in expected], abs=1e-6)
        for hit in hits[:3]:
            assert hit.graph.pairs.tolist() == [[s, o] for s, _, o in pattern.edges]
            assert score_by_brute_force(hit.graph, pattern) == pytest.approx(hit.score, abs=1e-6)
        answered_count += bool(hits)
    assert answered_count > 20


def test_conditions_give_the_same_hits_through_postings_as_through_a_scan(
    index, tmp_path, small_segments
):
    rng = np.random.default_rng(0)
    write_graphs(tmp_path / "graphs.jsonl", [make_random_graph(rng, n, 1000) for n in range(90)])
    index.update(tmp_path / "graphs.jsonl")
    queries = "three dogs", "two dogs on ?", "dog on ?, no cats", "cat not behind a dog", "tree"

    def list_best_hits(top):
        return [[(x.image, x.score) for x in index.search(query, top=top)[:3]] for query in queries]

    expected = list_best_hits(3)
    with index._database.open_transaction(write=True) as connection:
        postings.invalidate_segments(connection, range(91))
    assert list_best_hits(90) == expected
    assert all(len(hits) == 3 for hits in expected)
