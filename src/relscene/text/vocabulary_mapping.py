"""Maps a user's list of names onto a closed vocabulary by spelling, inflection and synonymy."""

from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from relscene.errors import UsageError
from relscene.structures.boxes import Ints
from relscene.structures.vocabulary import get_predicate_phrase, normalize_name
from relscene.text.inflection import PREPOSITIONS
from relscene.text.label_matching import LabelMatcher
from relscene.text.lexicon import load_lexicon

_MAX_REPORTED_COUNT, _MAX_ALTERNATIVE_COUNT, _MIN_SPELLING_SIMILARITY = 10, 3, 0.75
# The lexicon's other synonyms of "person" are roles, such as "skier", which would rename everyone.
_PERSON_SYNONYMS = {"person", "human", "individual"}


class NameMapping(NamedTuple):
    """The correspondence between a model's names and a list. Synonyms share a listed name."""

    listed_indices: Ints  # by model name; -1 if it is unlisted
    model_indices: list[int]  # by listed name: its best match


class VocabularyMapper:
    """Maps names onto ``model_names``, which are object names unless ``predicates`` is true."""

    def __init__(self, model_names: Sequence[str], *, predicates: bool) -> None:
        self._model_names = model_names
        self._keyword = "predicate_names" if predicates else "object_names"
        self._matcher = LabelMatcher(model_names, None, predicates=predicates)
        self._lexicon = load_lexicon().predicates if predicates else load_lexicon().objects
        self._synonym_indices: dict[str | None, list[int]] = {}  # by lexicon name
        for index, name in enumerate(model_names):
            if entry_name := self._lexicon.find_name(name):
                self._synonym_indices.setdefault(entry_name, []).append(index)

    def map_names(self, names: Sequence[str]) -> NameMapping:
        """Assign each model name to the one of ``names`` that denotes it best, if any.

        An exact name takes precedence over a respelled or inflected one, and that over a synonym.
        Raises ``UsageError`` if one of ``names`` gets no model name.
        """
        indices = [-1] * len(self._model_names)
        matches = sorted(
            (priority, index, model_index)
            for index, name in enumerate(names)
            for priority, model_index in self._find_matches(name)
        )
        for _, index, model_index in reversed(matches):
            indices[model_index] = index
        matched = {index for _, index, _ in matches}
        if missing := [name for index, name in enumerate(names) if index not in matched]:
            listing = ", ".join(map(self._describe_missing, missing[:_MAX_REPORTED_COUNT]))
            if (omitted_count := len(missing) - _MAX_REPORTED_COUNT) > 0:
                listing += f" and {omitted_count:,} more"
            raise UsageError(
                f"{self._keyword}: this model's closed vocabulary lacks {listing}; choose from the "
                "names that `relscene models` lists for it, or use a model such as default"
            )
        best = {index: row for _, index, row in reversed(matches) if indices[row] == index}
        for _, index, model_index in matches:
            if index not in best:
                raise UsageError(
                    f"{self._keyword}: {names[indices[model_index]]!r} and {names[index]!r} both "
                    f"denote this model's {self._model_names[model_index]!r}; list only one"
                )
        return NameMapping(np.array(indices), [best[index] for index in range(len(names))])

    def _find_matches(self, name: str) -> list[tuple[int, int]]:
        """Return the priority (0 is highest) and the index of each model name equal to ``name``."""
        matches = []
        if (index := self._matcher.find_index(name)) is not None:
            matches.append((0 if name == self._model_names[index] else 1, index))
        entry_name, forms = self._lexicon.find_name(name), self._lexicon.get_forms(name.casefold())
        if entry_name == "person" and _PERSON_SYNONYMS.isdisjoint(forms):
            return matches
        return matches + [(2, index) for index in self._synonym_indices.get(entry_name, ())]

    def _describe_missing(self, name: str) -> str:
        """Return ``name`` with its hypernyms, lexicon relatives, and similar spellings."""
        names, normalized = self._model_names, normalize_name(name)
        nearest = [names[index] for index, _ in self._matcher.find_nearest(name)]
        related = [*self._lexicon.find_covered_names(name)]
        if entry := self._lexicon.entries.get(self._lexicon.find_name(name) or ""):
            related += self._lexicon.hyponyms[entry.family]
        nearest += [names[i] for each in related for i in self._synonym_indices.get(each, ())]
        nearest += get_close_matches(normalized, names, cutoff=_MIN_SPELLING_SIMILARITY)
        words = {*normalized.split()} - PREPOSITIONS
        nearest += [x for x in names if words & {*x.split(), *get_predicate_phrase(x).split()}]
        alternatives = [*dict.fromkeys(nearest)][:_MAX_ALTERNATIVE_COUNT]
        return f"{name!r} (nearest: {', '.join(alternatives)})" if alternatives else repr(name)
