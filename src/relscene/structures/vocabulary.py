"""Object and predicate names, and their canonical spellings across data sets."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from relscene.errors import DataError

# Alias to canonical name. VRD's spelling is canonical.
_OBJECT_ALIASES = {
    "bicycle": "bike",
    "cell phone": "phone",
    "couch": "sofa",
    "dining table": "table",
    "fire hydrant": "hydrant",
    "handbag": "bag",
    "jean": "jeans",
    "pant": "pants",
    "potted plant": "plant",
    "racket": "tennis racket",
    "short": "shorts",
    "ski": "skis",
    "sports ball": "ball",
}

# The display phrase of each predicate whose name is ungrammatical between two nouns.
_PHRASES = {
    "attach to": "attached to",
    "belong to": "belonging to",
    "carry": "carrying",
    "contain": "containing",
    "cover": "covering",
    "drive": "driving",
    "drive on": "driving on",
    "eat": "eating",
    "face": "facing",
    "feed": "feeding",
    "fly": "flying",
    "follow": "following",
    "hang from": "hanging from",
    "hang on": "hanging on",
    "hit": "hitting",
    "hold": "holding",
    "in the front of": "in front of",
    "kick": "kicking",
    "lean on": "leaning on",
    "look": "looking at",
    "on the left of": "left of",
    "on the right of": "right of",
    "on the top of": "on top of",
    "park behind": "parked behind",
    "park next": "parked next to",
    "park on": "parked on",
    "play": "playing",
    "play with": "playing with",
    "pull": "pulling",
    "rest on": "resting on",
    "ride": "riding",
    "sit behind": "sitting behind",
    "sit in": "sitting in",
    "sit next to": "sitting next to",
    "sit on": "sitting on",
    "sit under": "sitting under",
    "skate on": "skating on",
    "sleep next to": "sleeping next to",
    "sleep on": "sleeping on",
    "stand behind": "standing behind",
    "stand in": "standing in",
    "stand next to": "standing next to",
    "stand on": "standing on",
    "stand under": "standing under",
    "talk": "talking on",
    "touch": "touching",
    "use": "using",
    "walk": "walking",
    "walk beside": "walking beside",
    "walk next to": "walking next to",
    "walk on": "walking on",
    "walk past": "walking past",
    "walk to": "walking to",
    "watch": "watching",
    "wear": "wearing",
}

_PREDICATE_ALIASES = {phrase: name for name, phrase in _PHRASES.items()} | {
    "be in": "in",
    "be on": "on",
    "have": "has",
    "have a": "has",
    "holds": "hold",
    "in a": "in",
    "inside of": "inside",
    "lay on": "lying on",
    "laying on": "lying on",
    "lie on": "lying on",
    "look at": "look",
    "of a": "of",
    "on a": "on",
    "rid": "ride",
    "talk on": "talk",
    "to the left of": "on the left of",
    "to the right of": "on the right of",
    "wear a": "wear",
    "wears": "wear",
}

# Labels that annotators use for the same object. Duplicate suppression treats a group as one class.
_NEAR_SYNONYMS = (
    ("road", "street"),
    ("tree", "trees", "bush"),
    ("plant", "bush"),
    ("plane", "airplane"),
    ("shirt", "jacket", "coat"),
    ("pants", "jeans", "shorts"),
    ("glasses", "sunglasses"),
    ("hat", "helmet"),
    ("shoe", "shoes"),
    ("table", "desk", "counter"),
    ("tv", "monitor", "computer"),
    ("laptop", "computer"),
    ("car", "van", "truck"),
    ("bag", "backpack"),
    ("bag", "luggage", "suitcase"),
    ("stove", "oven"),
    ("bear", "teddy bear"),
    ("cup", "wine glass"),
    ("pot", "vase"),
    ("building", "tower"),
    ("cabinet", "shelf"),
    ("bike", "motorcycle"),
)

# One word of a name in any convention: spaced, snake_case, kebab-case or camelCase.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# "left" or "right" in a compound such as "leftmost" or "totheleftof", but not in "upright".
_SIDE_WORD = re.compile(
    r"((?:is|to|on|at|in|the|top|bottom|upper|lower|front|back|far)*)(left|right)"
    r"((?:most|wards?|hand(?:ed)?|side|of)*)",
    re.IGNORECASE,
)
_OPPOSITE_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT"}
_OPPOSITE_SIDES |= {right: left for left, right in _OPPOSITE_SIDES.items()}


def normalize_name(name: str) -> str:
    """Remove differences of case, character width, spacing and underscores from ``name``."""
    return " ".join(normalize("NFKC", name).replace("_", " ").casefold().split())


def canonicalize_object(name: str) -> str:
    """Return the spelling by which an object name is matched across data sets."""
    name = normalize_name(name)
    return _OBJECT_ALIASES.get(name, name)


def canonicalize_predicate(name: str) -> str:
    """Return the spelling by which a predicate or its phrase is matched across data sets."""
    name = normalize_name(name)
    return _PREDICATE_ALIASES.get(name, name)


def get_predicate_phrase(predicate: str) -> str:
    """Return the display form of ``predicate``: "riding" for "ride"."""
    return _PHRASES.get(predicate, "riding" if predicate == "rid" else predicate)


def flip_predicate(predicate: str) -> str:
    """Return the predicate that holds in the horizontally flipped image."""

    def flip_word(word: re.Match[str]) -> str:
        parts = _SIDE_WORD.fullmatch(word[0])
        return parts[1] + _OPPOSITE_SIDES[parts[2]] + parts[3] if parts else word[0]

    return _WORD.sub(flip_word, predicate)


def build_synonym_matrix(names: Iterable[str]) -> NDArray[np.bool_]:
    """Return an (N, N) mask of the pairs of ``names`` that may denote the same object."""
    canonical_names = np.array([canonicalize_object(name) for name in names], dtype=str)
    groups = np.array([np.isin(canonical_names, group) for group in _NEAR_SYNONYMS])
    matrix: NDArray[np.bool_] = (groups.T @ groups) | (canonical_names[:, None] == canonical_names)
    return matrix


def _build_lookup(names: tuple[str, ...], aliases: dict[str, str]) -> dict[str, int]:
    """Map exact, then normalized, then canonical spellings to indices. The first entry is kept."""
    lookup: dict[str, int] = {}
    normalized = [normalize_name(name) for name in names]
    for spellings in (names, normalized, [aliases.get(name, name) for name in normalized]):
        for index, spelling in enumerate(spellings):
            lookup.setdefault(spelling, index)
    return lookup


def _find_index(lookup: dict[str, int], aliases: dict[str, str], name: str) -> int | None:
    if name in lookup:
        return lookup[name]
    name = normalize_name(name)
    return lookup.get(name, lookup.get(aliases.get(name, name)))


@dataclass(frozen=True, init=False)
class Vocabulary:
    """Object and predicate names. There is no background entry.

    Lookups prefer an exact match to an alias, so "wearing" and "wears" can be separate entries.
    """

    objects: tuple[str, ...]
    predicates: tuple[str, ...]

    def __init__(self, objects: Iterable[str], predicates: Iterable[str]) -> None:
        for field, values in (("objects", objects), ("predicates", predicates)):
            if isinstance(values, str):
                raise DataError(f"vocabulary: {field} must be a list, not the string {values!r}")
            names = tuple(values)
            for name in names:
                if not isinstance(name, str) or not name.strip():
                    raise DataError(f"vocabulary: {field} must be names, not {name!r}")
            if duplicates := [name for name, count in Counter(names).items() if count > 1]:
                raise DataError(f"vocabulary: {duplicates[0]!r} is listed twice among the {field}")
            object.__setattr__(self, field, names)

    @cached_property
    def _object_lookup(self) -> dict[str, int]:
        return _build_lookup(self.objects, _OBJECT_ALIASES)

    @cached_property
    def _predicate_lookup(self) -> dict[str, int]:
        return _build_lookup(self.predicates, _PREDICATE_ALIASES)

    def find_object(self, name: str) -> int | None:
        """Return the index of an object name under any of its spellings, or None."""
        return _find_index(self._object_lookup, _OBJECT_ALIASES, name)

    def find_predicate(self, name: str) -> int | None:
        """Return the index of a predicate under any of its spellings, or None."""
        return _find_index(self._predicate_lookup, _PREDICATE_ALIASES, name)
