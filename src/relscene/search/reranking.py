"""Ranking of images with embeddings: nearest neighbors, scored again with their graphs."""

import re
from collections.abc import Iterator
from sqlite3 import Connection
from typing import NamedTuple

import numpy as np

from relscene.inference.calibrated_filter import get_category
from relscene.search.conditions import reduce_maximum, score_conditions
from relscene.search.graph_storage import FactTable, read_facts
from relscene.search.pattern_join import TopMatches, decode_graph_ids, decode_scores
from relscene.search.query_plan import QueryPlan, TripletWeights, list_positive_entities
from relscene.search.retrieval import Ranking, join_graphs
from relscene.search.vector_index import VectorIndex
from relscene.structures.boxes import Floats
from relscene.structures.description import Description
from relscene.text.lexicon import get_verb
from relscene.text.token_stream import is_color
from relscene.text.word_classes import SENSITIVE_ADJECTIVES

DEFAULT_THRESHOLD = 0.5
_CANDIDATE_COUNTS = 200, 100  # of images and of regions, for up to 100 hits
_MAX_JOINED_NODE_COUNT = 5
_MAX_REPHRASED_WORD_COUNT = 12
# The probability that a match of every exact word is right, whatever the embeddings say.
_EXACT_MATCH_PRECISION = 0.7
# The logit that a failed condition costs in a query of one term. A sentence has more slack.
_CONDITION_PENALTY = 8
_PHRASE_WORD_COUNT, _SENTENCE_WORD_COUNT = 3, 9


class _Coefficient(NamedTuple):
    """The logit of a feature is ``weight * (value - neutral)``."""

    phrase_weight: float
    sentence_weight: float  # an embedding says far more about a sentence
    neutral: float = 0


# Rounded from logistic regressions on Flickr and COCO training images.
_COEFFICIENTS = {
    "bias": _Coefficient(-5.6, -10.5),
    "image": _Coefficient(30, 75),  # cosine
    "region": _Coefficient(14, 9),  # cosine
    "scene": _Coefficient(100, 100, 0.1),  # the image's cosine, on its own
    "object": _Coefficient(1.7, 0.8, 0.45),
    "attribute": _Coefficient(3, 0.8, 0.7),
    "action": _Coefficient(3, 0.3, 0.4),
    "relation": _Coefficient(1.5, 0.5, 0.9),
    "role": _Coefficient(1, 0.5, 0.7),  # the subject has the predicate, with any object
    "reversed_role": _Coefficient(-3, -5),  # the object has it instead
    "reversed_pair": _Coefficient(-1, -2),  # the object is related to the subject instead
    "inanimate_actor": _Coefficient(-2, -3),  # the graph lacks the unlikely "ball catching dog"
}


def build_prompt(description: Description) -> str:
    """Return the text to embed: the query, without the syntax that the text encoder misreads."""
    text, entities = description.text.lower(), description.entities
    constraints = [c for c in description.constraints if not c.is_negated]
    indices = list_positive_entities(description)
    is_plain = (
        len(indices) == len(entities)
        and len(constraints) == len(description.constraints)
        and all(entity.name and not entity.negated_attributes for entity in entities)
        and not re.search(r"[?*]|[a-z]\.\d", text)
    )
    if is_plain or len(text.split()) > _MAX_REPHRASED_WORD_COUNT:
        # A person's color, ethnicity, religion and health are not searched.
        for word in description.ignored_words:
            if word in SENSITIVE_ADJECTIVES or is_color(word):
                text = re.sub(rf"\b{re.escape(word)} ", "", text, count=1)
        return text
    phrases = {i: [*entities[i].attributes, entities[i].name or "something"] for i in indices}
    words: list[str | None] = []
    for subject, predicate, target, _ in constraints:
        if {subject, target} <= {None, *indices}:
            words += [*phrases.pop(subject, []), predicate or "and"]
            words += phrases.pop(target, []) if target is not None else []
    words += [word for phrase in phrases.values() for word in phrase]
    return " ".join(filter(None, words)) or "a photo"


def rank_images(
    connection: Connection, index: VectorIndex, plan: QueryPlan, prompt: str, top: int
) -> Ranking:
    """Return the ``top`` images by the probability that they show what the query describes."""
    query = index.space.embed_query(prompt)
    counts = [count * max(top, 100) // 100 for count in _CANDIDATE_COUNTS]
    candidates = index.find_candidates(connection, query, counts)
    facts = read_facts(connection, candidates, with_embeddings=True)
    node_scores = score_conditions(connection, facts, plan)
    matches = TopMatches(len(facts.ids) + 1, len(plan.nodes))
    if len(plan.nodes) <= _MAX_JOINED_NODE_COUNT and not plan.unknown_words:
        join_graphs(facts, plan, node_scores, matches)
    matched_ids, match_scores = decode_graph_ids(matches.table.ranks), np.zeros(len(facts.ids))
    match_scores[np.searchsorted(facts.ids, matched_ids)] = decode_scores(matches.table.ranks)

    image, region = index.space.compute_similarities(facts.embeddings, query).astype(float)
    length = np.interp(len(prompt.split()), (_PHRASE_WORD_COUNT, _SENTENCE_WORD_COUNT), (0, 1))

    def compute_logit(name: str, value: Floats | float) -> Floats:
        phrase_weight, sentence_weight, neutral = _COEFFICIENTS[name]
        weight = phrase_weight + length * (sentence_weight - phrase_weight)
        return np.asarray(weight * (value - neutral))

    logits = (
        compute_logit("image", image) + compute_logit("region", region) + compute_logit("bias", 1)
    )
    for feature in _generate_features(facts, plan):
        logits += compute_logit(*feature) / np.sqrt(len(plan.terms))
    if plan.object_words and plan.object_words.keys() <= set(plan.unknown_words):
        logits = np.maximum(logits, compute_logit("scene", image))  # a "wedding" is in no region
    for object_scores in node_scores.values():
        support, best = (reduce_maximum(x, facts.object_graphs, len(logits)) for x in object_scores)
        failures = (support - best) / support.clip(min=DEFAULT_THRESHOLD)
        logits -= failures * _CONDITION_PENALTY / len(plan.terms)
    scores = 1 / (1 + np.exp(-logits))
    words = (*plan.object_words.values(), *plan.predicate_words.values())
    if all(weights.exact_names for weights in words):
        scores += (1 - scores) * _EXACT_MATCH_PRECISION * match_scores**2
    is_shown = decode_scores(matches.table.ranks) >= DEFAULT_THRESHOLD
    assignments = dict(zip(matched_ids[is_shown].tolist(), matches.table.nodes, strict=False))
    rows = np.argsort(-scores, kind="stable")[:top]
    pairs = zip(facts.ids[rows].tolist(), scores[rows].tolist(), strict=True)
    return [(graph_id, score, assignments.get(graph_id)) for graph_id, score in pairs]


def _generate_features(facts: FactTable, plan: QueryPlan) -> Iterator[tuple[str, Floats]]:
    """Yield each graph's evidence (G,) for and against each term whose words the index knows."""
    fact_graphs = np.searchsorted(facts.ids, facts.graph_ids)

    def find_evidence(*parts: Floats) -> Floats:
        rows, scores = TripletWeights(*parts).score_facts(facts)
        return reduce_maximum(scores, fact_graphs[rows], len(facts.ids))

    categories = (get_category(node.entity.name or "person") for node in plan.nodes)
    # A new noun has no category, and may be either.
    animacies = [category in ("person", "animal") if category else None for category in categories]
    node_terms = [term for node in plan.nodes for term in node.terms]
    for kind, edge, weights in (*node_terms, *plan.constraint_terms):
        subject, predicate, target = weights
        evidence = find_evidence(*weights)
        if all(part.any() for part in weights):
            yield kind, evidence
        if kind != "relation":
            continue
        if predicate.any():
            role, other_role = (find_evidence(x, predicate, np.ones_like(x)) for x in weights[::2])
            yield "role", role
            if plan.nodes[edge.object].entity.name:
                yield "reversed_role", (other_role - role).clip(min=0)
        any_predicate = plan.build_fact_weights(1)
        reversed_pair = find_evidence(target, any_predicate, subject)
        yield (
            "reversed_pair",
            (reversed_pair - find_evidence(subject, any_predicate, target)).clip(min=0),
        )
        is_action = get_verb(edge.predicate or "") and plan.nodes[edge.object].entity.name
        if is_action and animacies[edge.subject] is False and animacies[edge.object]:
            yield "inanimate_actor", 1 - evidence
