"""Answers queries over one revision of an index."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from sqlite3 import Connection

from relscene.errors import UsageError
from relscene.inference.backends import RuntimeOptions
from relscene.inference.text_encoder import LabelEncoder, load_label_encoder
from relscene.search import reranking
from relscene.search.database import VERSION, Database, decode_text
from relscene.search.embeddings import read_space
from relscene.search.graph_storage import (
    ATTRIBUTE,
    KINDS,
    OBJECT,
    PREDICATE,
    decode_subgraph,
    read_columns,
    read_names,
)
from relscene.search.hits import Hit
from relscene.search.match_selection import GraphMatch, select_matches
from relscene.search.postings import read_directory
from relscene.search.query_plan import QueryPlan
from relscene.search.retrieval import Ranking, rank_graphs
from relscene.search.term_weights import TermWeighter
from relscene.search.vector_index import VectorIndex
from relscene.structures.boxes import Floats
from relscene.structures.description import (
    Constraint,
    Description,
    Entity,
    QueryReport,
    QueryResults,
)
from relscene.structures.vocabulary import Vocabulary
from relscene.text.description_parser import format_description, parse_description
from relscene.text.query_parser import Queries, parse_pattern


class QueryEngine:
    """What every search needs, loaded in a transaction. It is valid until ``revision`` changes."""

    def __init__(
        self, database: Database, connection: Connection, previous: QueryEngine | None
    ) -> None:
        self._database, self._connection = database, connection
        self.revision, self._version = database.get_revision(), database.get_version()
        self._names = {kind: read_names(connection, kind) for kind in KINDS}
        objects, predicates = (
            TermWeighter(
                self._names[kind],
                _embed_terms,
                predicates=kind == PREDICATE,
                is_legacy=self._version == 1,
            )
            for kind in (OBJECT, PREDICATE)
        )
        self._weighters = objects, predicates
        self._vocabulary = Vocabulary(objects.canonical_names, predicates.canonical_names)
        self._directory = read_directory(connection)
        settings = dict(connection.execute("SELECT name, value FROM settings"))
        self._model_threshold = float(settings.get("threshold", 0))
        self._vectors: VectorIndex | None = previous._vectors if previous else None
        if not self._vectors and self._version == VERSION and (space := read_space(connection)):
            self._vectors = VectorIndex(space)
        self._has_plain_graphs = True
        if self._vectors:
            self._vectors.load_cells(connection)
            query = "SELECT 1 FROM graphs WHERE embeddings IS NULL AND length(labels) LIMIT 1"
            self._has_plain_graphs = bool(connection.execute(query).fetchall())

    def search_images(self, query: Queries, top: int, threshold: float | None) -> QueryResults[Hit]:
        """Rank the entries with and without embeddings, and merge the two lists by score."""
        description = self._parse_query(query)
        ignored_words, attributes = description.ignored_words, self._names[ATTRIBUTE]
        rankings: list[tuple[QueryPlan, Ranking]] = []
        if self._has_plain_graphs:
            plan = QueryPlan(description, self._weighters, attributes, is_soft=False)
            has_properties = self._version == VERSION
            ranking = rank_graphs(
                self._connection, self._directory, plan, top, has_properties=has_properties
            )
            rankings.append((plan, ranking))
            ignored_words += tuple(plan.ignored_words)
        if self._vectors:
            plan = QueryPlan(description, self._weighters, attributes, is_soft=True)
            prompt = reranking.build_prompt(description)
            ranking = reranking.rank_images(self._connection, self._vectors, plan, prompt, top)
            rankings.append((plan, ranking))
            if not self._has_plain_graphs:
                ignored_words = tuple(
                    word
                    for word in ignored_words
                    if prompt.count(word) < max(description.text.lower().count(word), 1)
                )
        scored_hits = [row for pair in rankings for row in self._build_hits(*pair, threshold)]
        scored_hits = sorted(scored_hits, key=lambda row: (-row[0].score, row[1]))[:top]
        substitutions = defaultdict[str, dict[str, None]](dict)
        for plan, _ in rankings:
            for word, weights in (plan.object_words | plan.predicate_words).items():
                if weights.substitute:
                    substitutions[word][weights.substitute] = None
        for word, name in (pair for *_, pairs in scored_hits for pair in pairs):
            substitutions[word][name] = None
        unknown_words = () if self._vectors else tuple(dict.fromkeys(plan.unknown_words))
        report = QueryReport(
            format_description(description),
            {word: list(names) for word, names in substitutions.items()},
            unknown_words,
            ignored_words,
        )
        return QueryResults((hit for hit, *_ in scored_hits), report)

    def _parse_query(self, query: Queries) -> Description:
        """Explicit triplets of the index's own names are literal, as all are in version 1."""
        literal = None
        if self._version == 1 or not isinstance(query, str):
            with suppress(UsageError):
                pattern = parse_pattern(query, self._vocabulary)
                literal = Description(
                    ", ".join(map(str, pattern.triplets)),
                    tuple(map(Entity, pattern.nodes)),
                    tuple(Constraint(*edge) for edge in pattern.edges),
                )
        if not literal:
            return parse_description(query, self._vocabulary)
        with suppress(UsageError):
            description = parse_description(query, self._vocabulary)
            if (
                {*pattern.nodes} - {None, *self._vocabulary.objects}
                or {edge.predicate for edge in pattern.edges} - {None, *self._vocabulary.predicates}
                or any(entity.min_count > 1 for entity in description.entities)
            ):
                return description
        return literal

    def _build_hits(
        self, plan: QueryPlan, ranking: Ranking, threshold: float | None
    ) -> list[tuple[Hit, int, list[tuple[str, str]]]]:
        """Return each hit that reaches its threshold, with its graph id and substitutions."""
        if threshold is None and plan.is_soft:
            threshold = reranking.DEFAULT_THRESHOLD
        ranking = [row for row in ranking if row[1] >= (threshold or 0)]
        matches = select_matches(self._connection, plan, {row[0]: row[2] for row in ranking})
        hits = []
        for graph_id, score, _ in ranking:
            columns, match = read_columns(self._connection, graph_id), matches[graph_id]
            if threshold is None and columns["maker"] and score < self._model_threshold:
                continue
            indices = [index for index, _ in match.objects] + match.relations["object"].tolist()
            source = self._database.decode_path(columns["source"])
            image = str(source) if columns["maker"] else None
            if columns["image"]:
                image = os.path.normpath(source.parent / decode_text(columns["image"]))
            graph = decode_subgraph(
                columns, self._names, list(dict.fromkeys(indices)), match.relations, image
            )
            hit = Hit(score, graph, source, tuple(range(len(match.objects))))
            hits.append((hit, graph_id, _list_substitutions(plan, match, hit)))
        return hits


def _list_substitutions(plan: QueryPlan, match: GraphMatch, hit: Hit) -> list[tuple[str, str]]:
    """Return each word of the query that ``hit`` matches by another name, with that name."""
    parts = (
        (plan.object_words, [word for _, word in match.objects], hit.graph.labels),
        (plan.predicate_words, match.predicate_words, hit.graph.predicates),
    )
    return [
        (word, name)
        for weights, words, names in parts
        for word, name in zip(words, names, strict=False)
        if word and name not in weights[word].exact_names
    ]


def _embed_terms(terms: Sequence[str]) -> Floats:
    return _load_encoder()(terms)


@cache
def _load_encoder() -> LabelEncoder:
    return load_label_encoder(RuntimeOptions(device="cpu", threads=1))
