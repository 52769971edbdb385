"""Matching of query words to the names of a vocabulary."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from relscene.structures.boxes import Floats
from relscene.structures.vocabulary import (
    Vocabulary,
    build_synonym_matrix,
    get_predicate_phrase,
    normalize_name,
)
from relscene.text.inflection import (
    PREPOSITIONS,
    find_noun,
    find_verb,
    generate_noun_forms,
    generate_verb_forms,
)

_HYPERNYM_WEIGHT, _SYNONYM_WEIGHT = 0.9, 0.8
# Cosine similarities under MiniLM: cap-hat is 0.59 and ship-boat 0.60, while dinosaur-elephant is
# 0.56. A name more than the margin below the best match is unrelated ("hot dog" for "puppy").
_MIN_SIMILARITY, _SIMILARITY_MARGIN, _MAX_MATCHES = 0.585, 0.07, 3
_CHUNK_SIZE = 256


def parse_word_table(**rows: str) -> dict[str, list[str]]:
    """Return each row's comma-separated words. An underscore in a key stands for a space."""
    return {key.replace("_", " ").strip(): words.split(", ") for key, words in rows.items()}


def _build_hypernym_table(**hyponyms: str) -> dict[str, str]:
    return {word: name for name, words in parse_word_table(**hyponyms).items() for word in words}


# Hypernyms that the encoder misses: "man" is no more similar to "person" than random text is.
_OBJECT_HYPERNYMS = _build_hypernym_table(
    person="man, woman, boy, girl, child, kid, baby, toddler, teenager, adult, guy, lady, "
    "gentleman, human, he, she, mother, father, player, rider, skier, surfer, skater, "
    "skateboarder, snowboarder, cyclist, biker, driver, pedestrian, passenger, worker, student",
    car="taxi, cab, suv, jeep",
    building="house, church",
    chair="stool",
    post="pole",
    grass="field",
)
_PREDICATE_HYPERNYMS = _build_hypernym_table(
    on="atop, upon, onto, mounted on",
    next_to="alongside",
    look="stare at, gaze at",
    wear="dress in",
    touch="pet, stroke",
    hold="grip, grasp",
    attach_to="hang from, hang on",
)


class LabelMatcher:
    """Matches words to ``names``, which are object labels unless ``predicates`` is true.

    ``encode`` maps words to unit vectors, and is called only if spelling and inflection rules find
    no match; None disables it. ``vectors`` are optional precomputed embeddings of ``names``.
    """

    def __init__(
        self,
        names: Sequence[str],
        encode: Callable[[Sequence[str]], Floats] | None,
        vectors: Floats | None = None,
        *,
        predicates: bool = False,
    ) -> None:
        self._names, self._encode, self._precomputed_vectors = tuple(names), encode, vectors
        self._is_predicate = predicates
        self._vocabulary = Vocabulary((), names) if predicates else Vocabulary(names, ())
        self._cached_match = lru_cache(maxsize=4096)(self._match_word)

    def find_nearest(self, word: str) -> list[tuple[int, float]]:
        """Return (index into ``names``, weight in [0, 1]) for each match, best first."""
        return list(self._cached_match(word))

    def _match_word(self, word: str) -> list[tuple[int, float]]:
        if not self._names or not normalize_name(word):
            return []
        if (index := self.find_index(word)) is not None:
            return self._add_synonyms(index, 1.0)
        for hypernym in self._generate_hypernyms(normalize_name(word)):
            if (index := self.find_index(hypernym)) is not None:
                return self._add_synonyms(index, _HYPERNYM_WEIGHT)
        return self._match_by_embedding(normalize_name(word))

    def find_index(self, word: str) -> int | None:
        """Return the index of the name that ``word`` spells or inflects."""
        return (find_verb if self._is_predicate else find_noun)(word, self._vocabulary)

    def _generate_hypernyms(self, text: str) -> Iterator[str]:
        """Yield increasingly general phrases: "car" for "red car", "on" for "standing on"."""
        if self._is_predicate:
            words, generate_forms, hypernyms = (
                text.split(),
                generate_verb_forms,
                _PREDICATE_HYPERNYMS,
            )
        else:
            words, generate_forms, hypernyms = (
                text.partition(" of ")[0].split(),
                generate_noun_forms,
                _OBJECT_HYPERNYMS,
            )
        phrases = [" ".join(words[start:]) for start in range(len(words))]
        if self._is_predicate and len(words) == 2 and words[0] not in PREPOSITIONS:
            phrases.insert(1, words[0])  # for "riding on", prefer "riding" to "on"
        for phrase in phrases:
            yield phrase
            yield from (hypernyms[form] for form in generate_forms(phrase) if form in hypernyms)

    def _add_synonyms(self, index: int, weight: float) -> list[tuple[int, float]]:
        if self._is_predicate:
            return [(index, weight)]
        # Chunked, because a matrix over all names of a raw data set would not fit in memory.
        chunks = (
            self._names[start : start + _CHUNK_SIZE]
            for start in range(0, len(self._names), _CHUNK_SIZE)
        )
        rows = [build_synonym_matrix([self._names[index], *chunk])[0, 1:] for chunk in chunks]
        synonyms = np.flatnonzero(np.concatenate(rows)).tolist()
        return [
            (index, weight),
            *((synonym, weight * _SYNONYM_WEIGHT) for synonym in synonyms if synonym != index),
        ]

    def _match_by_embedding(self, word: str) -> list[tuple[int, float]]:
        if self._encode is None:
            return []
        similarities = self._vectors @ self._encode([word])[0]
        # Exclude matches that only share a substring: "of" and "right of", "snow" and "snowboard".
        names = map(normalize_name, self._names)
        similarities[
            [n.endswith(f" {word}") if self._is_predicate else n.startswith(word) for n in names]
        ] = 0
        top_indices = np.argsort(-similarities, kind="stable")[:_MAX_MATCHES].tolist()
        threshold = max(_MIN_SIMILARITY, similarities[top_indices[0]] - _SIMILARITY_MARGIN)
        return [
            (index, min(float(similarities[index]), _HYPERNYM_WEIGHT))
            for index in top_indices
            if similarities[index] >= threshold
        ]

    @cached_property
    def _vectors(self) -> Floats:
        if self._precomputed_vectors is not None:
            return np.asarray(self._precomputed_vectors, dtype=np.float32)
        assert self._encode is not None
        return self._encode(
            [get_predicate_phrase(name) if self._is_predicate else name for name in self._names]
        )
