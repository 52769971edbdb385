"""Reduces a description to one triplet in a fixed vocabulary.

Shapes: C object names, P predicate names.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relscene.inference.text_encoder import LabelEncoder
from relscene.structures.boxes import Floats
from relscene.structures.description import Constraint, Description, Entity, QueryReport
from relscene.structures.vocabulary import Vocabulary
from relscene.text.description_format import format_description
from relscene.text.inflection import find_noun, find_verb
from relscene.text.label_matching import LabelMatcher
from relscene.text.lexicon import match_objects, match_predicates


class TripletQuery(NamedTuple):
    """The weight of each vocabulary name for each part of a query. None is a wildcard."""

    subject: Floats | None  # (C,)
    predicate: Floats | None  # (P,)
    object: Floats | None  # (C,)
    has_relation: bool  # false for a single noun


class TripletEncoder:
    """Encodes descriptions. With ``use_lexicon``, "person" also matches "man"."""

    def __init__(
        self, vocabulary: Vocabulary, encode_labels: LabelEncoder, *, use_lexicon: bool = False
    ) -> None:
        self._vocabulary, self._use_lexicon = vocabulary, use_lexicon
        self._objects = LabelMatcher(vocabulary.objects, encode_labels)
        self._predicates = LabelMatcher(vocabulary.predicates, encode_labels, predicates=True)

    def encode(self, description: Description) -> tuple[TripletQuery | None, QueryReport]:
        """Return the query, or None if the description cannot be judged, and the report.

        Modifiers such as colors are reported as unknown words and dropped. A negation or a second
        clause is not dropped, because the remainder would have another meaning.
        """
        description = self._restore_predicate(description)
        entities = description.entities
        first, *others = description.constraints or [Constraint(0, None, None)]
        indices = [first.subject] if first.object is None else [first.subject, first.object]
        blocking = [e.name for i, e in enumerate(entities) if i not in indices]
        blocking += [c.predicate for c in (*others, *[first] * (first.object is None))]
        is_negated = any(c.is_negated for c in description.constraints) or any(
            entity.is_negated or entity.negated_attributes for entity in entities
        )
        blocking += ["not"] * is_negated
        terms = [entities[first.subject].name, None, None]
        if first.object is not None:
            terms[1:] = first.predicate, entities[first.object].name
        substitutions: dict[str, list[str]] = {}
        subject, predicate, target = parts = [
            None if term is None else self._encode_term(term, substitutions, is_predicate=role == 1)
            for role, term in enumerate(terms)
        ]
        blocking += [t for t, x in zip(terms, parts, strict=True) if x is not None and not x.any()]
        modifiers = [word for entity in entities for word in _list_modifiers(entity)]
        unknown_words = tuple(dict.fromkeys(filter(None, modifiers + blocking)))
        report = QueryReport(
            format_description(description), substitutions, unknown_words, description.ignored_words
        )
        query = TripletQuery(subject, predicate, target, first.object is not None)
        return None if any(blocking) else query, report

    def _restore_predicate(self, description: Description) -> Description:
        """Undo the reading of "has shirt" as "wearing shirt" if "has" is a name of its own."""
        predicates = [each.predicate for each in description.constraints]
        if predicates == ["wearing"] and "wear" not in description.text:
            for word in ("has", "in", "with"):
                if word in description.text.split() and word in self._vocabulary.predicates:
                    constraint = description.constraints[0]._replace(predicate=word)
                    return description._replace(constraints=(constraint,))
        return description

    def _encode_term(
        self, term: str, substitutions: dict[str, list[str]], *, is_predicate: bool
    ) -> Floats:
        """Return the weights of ``term``. Add its inexact matches to ``substitutions``."""
        vocabulary = self._vocabulary
        names = vocabulary.predicates if is_predicate else vocabulary.objects
        if is_predicate and term not in names and f"{term} of" in names:
            term += " of"  # the parser shortens "outside of"
        weights = np.zeros(len(names), np.float32)
        matches = (self._predicates if is_predicate else self._objects).find_nearest(term)
        if self._use_lexicon:
            matches += (match_predicates if is_predicate else match_objects)(term, names).items()
        for index, weight in matches:
            weights[index] = max(weights[index], weight)
        exact_index = (find_verb if is_predicate else find_noun)(term, vocabulary)
        if inexact := [names[i] for i in np.flatnonzero((weights > 0) & (weights < 1))]:
            substitutions[term] = inexact if exact_index is None else [names[exact_index], *inexact]
        return weights


def _list_modifiers(entity: Entity) -> Sequence[str | None]:
    count = str(entity.min_count) if entity.min_count > 1 else None
    return count, entity.size, *entity.attributes, entity.position
