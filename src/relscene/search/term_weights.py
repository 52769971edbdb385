"""The similarity of a query term to each name in the index."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from relscene.inference.referring import implications
from relscene.inference.text_encoder import LabelEncoder
from relscene.structures.boxes import Floats
from relscene.structures.vocabulary import canonicalize_object, canonicalize_predicate
from relscene.text.label_matching import LabelMatcher
from relscene.text.lexicon import list_implied_predicates, load_lexicon, match_objects

# Suppresses secondary matches, because a collection usually has images of the best match.
_SHARPENING_EXPONENT = 3
# Of the built-in name that covers a word ("person" for "surfer"), without and with an exact match.
_BROADER_WEIGHT, _WIDENED_WEIGHT = 0.9, 0.5
# Of names that a model confuses with the word. They count only beside embeddings.
_SIBLING_WEIGHT, _RELATED_PREDICATE_WEIGHT = 0.3, 0.6


class TermWeights(NamedTuple):
    """A weight from 0 to 1 for each name id, and the names that are the term itself."""

    weights: Floats
    exact_names: frozenset[str] = frozenset()
    substitute: str | None = None  # the best name, if no name implies the term


class TermWeighter:
    """The object or predicate names of an index. Spellings of one name get equal weights."""

    def __init__(
        self, names: Sequence[str], encode: LabelEncoder, *, predicates: bool, is_legacy: bool
    ) -> None:
        """With ``is_legacy``, words match as in a version 1 index: near synonyms but no kinds."""
        self.names, self._is_predicate, self._is_legacy = names, predicates, is_legacy
        canonicalize = canonicalize_predicate if predicates else canonicalize_object
        indices: dict[str, int] = {}
        self._canonical_indices = np.array(
            [indices.setdefault(canonicalize(name) or name, len(indices)) for name in names], int
        )
        self.canonical_names = list(indices)
        self._matcher, self._rule_matcher = (
            LabelMatcher(self.canonical_names, encoder, predicates=predicates)
            for encoder in (encode, None)
        )
        self.compute_weights = lru_cache(maxsize=1024)(self._compute_weights)

    def _compute_weights(self, term: str | None, *, is_soft: bool) -> TermWeights:
        """``None`` is the wildcard. ``is_soft`` adds confusable names and needs no word encoder."""
        if term is None:
            return TermWeights(np.ones(len(self.names), np.float32))
        weights, substitute = np.zeros(len(self.canonical_names), np.float32), None
        exact_index = self._matcher.find_index(term)
        if not self._is_legacy:
            if self._is_predicate:
                self._weigh_predicates(term, weights, is_soft=is_soft)
            else:
                self._weigh_objects(
                    term, weights, is_soft=is_soft, has_exact=exact_index is not None
                )
            if exact_index is not None:
                weights[exact_index] = 1
        matcher = self._rule_matcher if is_soft else self._matcher
        if weights.max(initial=0) < _BROADER_WEIGHT and (matches := matcher.find_nearest(term)):
            best_index, best_weight = matches[0]
            for index, weight in matches:
                weights[index] = best_weight * (weight / best_weight) ** _SHARPENING_EXPONENT
            if exact_index is None:
                substitute = self.canonical_names[best_index]
                if is_soft:  # "red panda" is a panda, which may be labeled as a bear
                    broader = self.compute_weights(substitute, is_soft=True).weights * best_weight
                    return TermWeights(broader, substitute=substitute)
        exact_ids = np.flatnonzero(self._canonical_indices == exact_index).tolist()
        exact_names = frozenset(self.names[index] for index in exact_ids)
        return TermWeights(weights[self._canonical_indices], exact_names, substitute)

    def _weigh_objects(self, term: str, weights: Floats, *, is_soft: bool, has_exact: bool) -> None:
        index = load_lexicon().objects
        families = {index.entries[name].family for name in index.find_covered_names(term)}
        relatives = [i for family in families for i in self._indices_by_family.get(family, ())]
        matches = match_objects(term, (self.canonical_names[i] for i in relatives))
        is_narrower = index.find_name(term) not in (None, term, *index.get_forms(term))
        scale = (_WIDENED_WEIGHT if has_exact else _BROADER_WEIGHT) if is_narrower else 1
        weights[relatives] = _SIBLING_WEIGHT * is_soft
        for position, weight in matches.items():
            if weight == 1 or is_soft:
                weights[relatives[position]] = weight * scale

    def _weigh_predicates(self, term: str, weights: Floats, *, is_soft: bool) -> None:
        names = self.canonical_names
        if is_soft:
            related = implications.find_listed_predicates(implications.CORRELATES, term, names)
            related += implications.find_verb_phrases(term, names)
            indices = map(self._matcher.find_index, list_implied_predicates(term))
            weights[related + [i for i in indices if i is not None]] = _RELATED_PREDICATE_WEIGHT
        weights[implications.find_implying_predicates(term, names)] = 1

    @cached_property
    def _indices_by_family(self) -> dict[str, list[int]]:
        """The object names in each family of the lexicon, so that a query examines only those."""
        index, families = load_lexicon().objects, defaultdict(list)
        for number, name in enumerate(self.canonical_names):
            for covered_name in index.find_covered_names(name)[:1]:
                families[index.entries[covered_name].family].append(number)
        return families
