"""Translation of a description into weights over an index's names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from relscene.search.graph_storage import PRESENCE, FactTable
from relscene.search.term_weights import TermWeighter, TermWeights
from relscene.structures.boxes import Floats, Ints
from relscene.structures.description import Constraint, Description, Entity
from relscene.structures.vocabulary import normalize_name
from relscene.text.lexicon import load_lexicon
from relscene.text.query_parser import Edge

# The time of a join can grow exponentially with the node count.
MAX_NODE_COUNT = 10
_UNKNOWN_ATTRIBUTE_WEIGHT = 0.9
# The parser reads these as "wearing" before clothes, but a graph may use them literally.
_WEARING_SPELLINGS = "in", "with", "has"


class TripletWeights(NamedTuple):
    """For each part of a fact, a weight from 0 to 1 for each name id.

    The weights of properties end ``predicate``, where their negative ids index them.
    """

    subject: Floats
    predicate: Floats
    object: Floats

    def weigh_triplets(self, *id_columns: Ints) -> tuple[Ints, Floats]:
        """Return the indices and weights of the triplets whose weight is positive."""
        parts = list(zip(self, id_columns, strict=True))
        (weights, ids), *other_parts = sorted(parts, key=lambda part: np.count_nonzero(part[0]))
        rows = np.flatnonzero((weights > 0).take(ids))
        for weights, ids in other_parts:
            rows = rows[weights.take(ids[rows]) > 0]
        subject, predicate, target = (weights.take(ids[rows]) for weights, ids in parts)
        return rows, subject * predicate * target

    def score_facts(self, facts: FactTable) -> tuple[Ints, Floats]:
        """Return the rows of the matching ``facts``, and their weighted scores."""
        columns = facts.subject_labels, facts.records["predicate"], facts.object_labels
        rows, weights = self.weigh_triplets(*columns)
        return rows, weights * facts.records["score"][rows]


class Term(NamedTuple):
    """A fact that a match must have. Only a relation has two different nodes in ``edge``."""

    kind: Literal["object", "attribute", "action", "relation"]
    edge: Edge
    weights: TripletWeights


class Exclusion(NamedTuple):
    """A fact that an object must not have in ``role``, if its other end has ``other_terms``."""

    weights: TripletWeights
    role: Literal["subject", "object"] = "subject"
    other_terms: Sequence[Term] = ()


@dataclass
class Node:
    """An entity, with the conditions that depend on a whole graph and so have no postings."""

    entity: Entity
    terms: list[Term]  # its presence, then its attributes
    size_weights: TripletWeights | None = None  # of the attribute "small" or "large"
    exclusions: list[Exclusion] = field(default_factory=list)
    absent_entities: list[list[Term]] = field(default_factory=list)  # the terms of each

    @property
    def has_conditions(self) -> bool:
        """Whether a match depends on more than ``terms``."""
        entity = self.entity
        modifiers = entity.position, entity.size, entity.min_count > 1
        return any((*modifiers, self.exclusions, self.absent_entities))


class QueryPlan:
    """A description's terms and conditions.

    A soft plan ranks images with embeddings, which judge the words that no name matches.
    """

    def __init__(
        self,
        description: Description,
        weighters: tuple[TermWeighter, TermWeighter],
        attribute_names: Sequence[str],
        *,
        is_soft: bool,
    ) -> None:
        self.is_soft, self._attribute_names = is_soft, attribute_names
        self._objects, self._predicates = weighters
        self._words = set(re.findall(r"\w+", description.text.lower()))
        self.object_words: dict[str, TermWeights] = {}
        self.predicate_words: dict[str, TermWeights] = {}
        self.unknown_words: list[str] = []
        self.ignored_words: list[str] = []
        self.nodes: list[Node] = []
        self.constraint_terms: list[Term] = []
        self._node_indices: dict[int, int] = {}  # by entity index
        entities, positive_indices = description.entities, list_positive_entities(description)
        for index in positive_indices:
            if is_soft or len(self.nodes) < MAX_NODE_COUNT:
                self._node_indices[index] = len(self.nodes)
                self._add_node(entities[index])
            else:
                self.ignored_words.append(entities[index].name or "?")
        self.named_node_count = len(self.nodes)
        if not self.nodes:
            self._add_node(Entity(None))
        for constraint in description.constraints:
            self._add_constraint(constraint, entities)
        related = {index for c in description.constraints for index in (c.subject, c.object)}
        for index, entity in enumerate(entities):
            if entity.is_negated and index not in related:
                self.nodes[0].absent_entities.append(self._build_entity_terms(entity, 0))
        related = {node for t in self.constraint_terms for node in (t.edge.subject, t.edge.object)}
        # A relation's score already includes the presence of its objects.
        self.terms = self.constraint_terms + [
            term for index, node in enumerate(self.nodes) for term in node.terms[index in related :]
        ]

    def build_fact_weights(
        self, predicates: Floats | float = 0, properties: Mapping[int, float] = {}
    ) -> Floats:
        """Return the ``predicate`` part of ``TripletWeights``."""
        count = len(self._predicates.names)
        weights = np.zeros(count + len(self._attribute_names) + 1, np.float32)
        weights[:count], weights[list(properties)] = predicates, list(properties.values())
        return weights

    def _add_node(self, entity: Entity) -> None:
        node = Node(entity, self._build_entity_terms(entity, len(self.nodes)))
        presence = node.terms[0].weights
        if entity.size:
            properties = self._find_attributes(entity.size)
            node.size_weights = presence._replace(predicate=self.build_fact_weights(0, properties))
        for word in entity.negated_attributes:
            if (weights := self._weigh_attribute(word)) is not None:
                node.exclusions.append(Exclusion(presence._replace(predicate=weights)))
        self.nodes.append(node)

    def _build_entity_terms(self, entity: Entity, node_index: int) -> list[Term]:
        attributes = [w for w in map(self._weigh_attribute, entity.attributes) if w is not None]
        labels = self._weigh_word(entity.name, self._objects, self.object_words)
        if len(attributes) < len(entity.attributes) and not self.is_soft:
            labels = labels * _UNKNOWN_ATTRIBUTE_WEIGHT
        edge = Edge(node_index, None, node_index)
        presence = TripletWeights(
            labels, self.build_fact_weights(0, {PRESENCE: 1}), np.ones_like(labels)
        )
        return [
            Term("object", edge, presence),
            *(Term("attribute", edge, presence._replace(predicate=w)) for w in attributes),
        ]

    def _add_constraint(self, constraint: Constraint, entities: Sequence[Entity]) -> None:
        ends = [index for index in (constraint.subject, constraint.object) if index is not None]
        is_negated = constraint.is_negated or any(entities[index].is_negated for index in ends)
        nodes = [self._node_indices[index] for index in ends if index in self._node_indices]
        end_terms = [self._build_entity_terms(entities[index], 0) for index in ends]
        subject = end_terms[0][0].weights
        weights = subject._replace(predicate=self._weigh_predicate(constraint))
        if len(ends) == 2:
            weights = weights._replace(object=end_terms[1][0].weights.subject)
        if not is_negated:
            if len(nodes) == len(ends):
                edge = Edge(nodes[0], constraint.predicate, nodes[-1])
                kind: Literal["relation", "action"] = "relation" if ends[1:] else "action"
                self.constraint_terms.append(Term(kind, edge, weights))
        elif constraint.subject in self._node_indices:
            attribute_terms = end_terms[1][1:] if ends[1:] else []
            self.nodes[nodes[0]].exclusions.append(Exclusion(weights, "subject", attribute_terms))
        elif nodes:
            self.nodes[nodes[0]].exclusions.append(Exclusion(weights, "object", end_terms[0][1:]))
        else:  # "nobody is riding a horse"
            self.nodes[0].absent_entities.append([Term("action", Edge(0, None, 0), weights)])

    def _weigh_predicate(self, constraint: Constraint) -> Floats:
        word, predicates = constraint.predicate, self._predicates
        # An action such as "smiling" may be stored as an attribute.
        properties = self._find_attributes(word) if word and constraint.object is None else {}
        is_literal = np.zeros(len(predicates.names), bool)
        for spelling in _WEARING_SPELLINGS if word == "wearing" else ():
            if constraint.is_negated or spelling in self._words:
                names = predicates.compute_weights(spelling, is_soft=True).exact_names
                is_literal[list(map(predicates.names.index, names))] = True
        is_known = bool(properties or is_literal.any())
        weights = self._weigh_word(word, predicates, self.predicate_words, is_known=is_known)
        return self.build_fact_weights(np.maximum(weights, is_literal), properties)

    def _weigh_word(
        self,
        word: str | None,
        weighter: TermWeighter,
        words: dict[str, TermWeights],
        *,
        is_known: bool = False,
    ) -> Floats:
        result = weighter.compute_weights(word, is_soft=self.is_soft)
        if word is not None:
            words[word] = result
            if not (is_known or result.weights.any()):
                self.unknown_words.append(word)
        return result.weights

    def _weigh_attribute(self, word: str) -> Floats | None:
        """Return None if the index cannot judge ``word``. With one color, it judges all colors."""
        properties, entries = self._find_attributes(word), load_lexicon().attributes.entries
        entry = entries.get(_canonicalize_attribute(word))
        known_entries = (entries.get(_canonicalize_attribute(x)) for x in self._attribute_names)
        if properties or (entry and any(x and x.category == entry.category for x in known_entries)):
            return self.build_fact_weights(0, properties)
        self.unknown_words.append(word)
        return None

    def _find_attributes(self, word: str) -> dict[int, float]:
        name, names = (
            _canonicalize_attribute(word),
            map(_canonicalize_attribute, self._attribute_names),
        )
        return {PRESENCE - 1 - index: 1 for index, other in enumerate(names) if other == name}


def list_positive_entities(description: Description) -> list[int]:
    """Return the indices of the entities that a matching image has."""
    constraints, entities = description.constraints, description.entities
    required = {0, *(c.subject for c in constraints)}
    required.update(c.object for c in constraints if not c.is_negated and c.object is not None)
    optional = {c.object for c in constraints if c.is_negated} - required
    return [i for i, entity in enumerate(entities) if not entity.is_negated and i not in optional]


@lru_cache(maxsize=65_536)
def _canonicalize_attribute(name: str) -> str:
    return load_lexicon().attributes.find_name(name) or normalize_name(name)
