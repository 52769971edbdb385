"""The built-in names of the open-vocabulary models, with their synonyms and hierarchy."""

import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from relscene.structures.vocabulary import normalize_name
from relscene.text.inflection import generate_noun_forms, generate_verb_forms

# A model says "person" when it is unsure of "man", so a query for a man may mean that object.
_PARENT_WEIGHT = 0.85


class Entry(NamedTuple):
    """One built-in name. ``family`` is its parent's name, or its own if it has no parent."""

    name: str
    category: str
    family: str


@dataclass(frozen=True)
class NameIndex:
    """The built-in names of one kind: objects, attributes or predicates."""

    entries: Mapping[str, Entry]
    synonyms: Mapping[str, str]  # any spelling -> name
    hyponyms: Mapping[str, tuple[str, ...]]  # name or group -> every name that it covers
    get_forms: Callable[[str], Iterable[str]]

    def find_name(self, word: str) -> str | None:
        """Return the built-in name that ``word`` is a spelling or synonym of."""
        return next(filter(None, map(self.synonyms.get, self._get_spellings(word))), None)

    def find_covered_names(self, word: str) -> tuple[str, ...]:
        """Return the built-in names that imply ``word``, such as "man" and "girl" for "person"."""
        for spelling in self._get_spellings(word):
            if covered_names := self.hyponyms.get(self.synonyms.get(spelling, spelling)):
                return covered_names
        return ()

    def list_forms(self, word: str) -> set[str]:
        """Return the inflections of ``word``, and its built-in name."""
        return {*self._get_spellings(word), self.find_name(word) or word}

    def _get_spellings(self, word: str) -> Iterator[str]:
        yield (normalized := normalize_name(word))
        yield from self.get_forms(normalized)


class Lexicon(NamedTuple):
    """All built-in names."""

    objects: NameIndex
    attributes: NameIndex
    predicates: NameIndex


def get_verb(predicate: str) -> str:
    """Return the present participle that ``predicate`` starts with, or "" if it has none."""
    first_word = predicate.partition(" ")[0]
    return first_word if first_word.endswith("ing") else ""


def list_implied_predicates(name: str) -> tuple[str, ...]:
    """Return the verb and the preposition that a built-in name such as "sitting on" implies."""
    verb = get_verb(name)
    preposition = name.removeprefix(f"{verb} ")
    # "eating at" a table and "cutting with" a knife do not imply those verbs of their objects.
    is_oblique = verb in load_lexicon().predicates.entries and name.endswith((" at", " with"))
    return (preposition,) if is_oblique or not verb else (verb, preposition)


def match_objects(word: str, names: Iterable[str]) -> dict[int, float]:
    """Return the weight, by index, of each of ``names`` that may denote the object ``word``."""
    index, weights = load_lexicon().objects, {}
    covered_names = set(index.find_covered_names(word))
    entry = index.entries.get(index.find_name(word) or "")
    for number, name in enumerate(names):
        if (found := index.find_covered_names(name)) and covered_names.issuperset(found):
            weights[number] = 1.0
        elif entry and normalize_name(name) == entry.family:
            weights[number] = _PARENT_WEIGHT
    return weights


def match_predicates(word: str, names: Iterable[str]) -> dict[int, float]:
    """Return weight 1, by index, for each of ``names`` that implies the predicate ``word``."""
    index = load_lexicon().predicates
    forms = index.list_forms(word)
    return {
        number: 1.0
        for number, name in enumerate(map(index.find_name, names))
        if name and forms & {name, *list_implied_predicates(name)}
    }


@cache
def load_lexicon() -> Lexicon:
    """Read the lexicon that ships in the package."""
    tables = tomllib.loads(files("relscene.text").joinpath("lexicon.toml").read_text("utf-8"))
    entries, synonyms, hyponyms = _parse_table(tables["objects"])
    for category in tables["objects"]:
        members = tuple(entry.name for entry in entries.values() if entry.category == category)
        hyponyms.setdefault(category, members)
    for spellings, names in tables["groups"].items():
        members = tuple(member for name in names for member in hyponyms[name])
        hyponyms |= dict.fromkeys(spellings.split("|"), members)
    return Lexicon(
        NameIndex(entries, synonyms, hyponyms, generate_noun_forms),
        NameIndex(*_parse_table(tables["attributes"]), lambda _: ()),
        NameIndex(*_parse_table(tables["predicates"]), generate_verb_forms),
    )


def _parse_table(
    table: Mapping[str, list[str]],
) -> tuple[dict[str, Entry], dict[str, str], dict[str, tuple[str, ...]]]:
    entries: dict[str, Entry] = {}
    synonyms: dict[str, str] = {}
    hyponyms: dict[str, tuple[str, ...]] = {}
    for category, lines in table.items():
        for line in lines:
            members = [member.split("|") for member in line.replace(" > ", ", ").split(", ")]
            family = members[0][0]
            for name, *spellings in members:
                entries[name], hyponyms[name] = Entry(name, category, family), (name,)
                synonyms |= dict.fromkeys([name, *spellings], name)
            hyponyms[family] = tuple(member[0] for member in members)
    return entries, synonyms | {name: name for name in entries}, hyponyms
