"""Turns a caller's names into the tables that an open-vocabulary model scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from relscene.structures.boxes import Floats
from relscene.structures.name_table import NO_PRIOR_FLOOR, Category, NameTable
from relscene.structures.vocabulary import Vocabulary, get_predicate_phrase, normalize_name
from relscene.text.inflection import PREPOSITIONS
from relscene.text.lexicon import get_verb, list_implied_predicates, load_lexicon

type Kind = Literal["objects", "attributes", "predicates", "verbs"]
type TextEncoder = Callable[[Sequence[str]], Floats]
type Table = NameTable[NDArray[Any]]
# The rows that imply each name, by its index in the list. Names precede their synonyms.
type CoveredRows = dict[int, tuple[int, ...]]

PROMPTS: dict[Kind, str] = {
    "objects": "a photo of a {}.",
    "attributes": "a photo of something {}.",
    "predicates": "something {} something.",
    "verbs": "a photo of someone {}.",
}
# A new word absorbs the nearest built-in name if their centered embeddings reach this cosine.
_SYNONYM_COSINE: dict[Kind, float] = {"objects": 0.64, "attributes": 0.7, "predicates": 0.8}
# Added per unit of an object name's log prior, so that "settee" is "couch" and not "loveseat".
_PRIOR_COSINE = 0.03
# The overlap with the native names at which a list is taken for the main dataset's.
_NATIVE_OVERLAP = 0.9
_CATEGORIES = {
    "person": Category.PERSON,
    "color": Category.COLOR,
    "body": Category.UNCOLORED,
    "background": Category.UNCOLORED,
}


@dataclass(frozen=True)
class ModelNames:
    """The names whose embeddings a checkpoint stores: the built-in ones, then the native ones."""

    objects: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    predicates: tuple[str, ...] = ()
    native_objects: tuple[str, ...] = ()
    native_predicates: tuple[str, ...] = ()

    def get_rows(self, kind: Kind) -> tuple[str, ...]:
        """Return the name of each stored row."""
        if kind == "objects":
            return self.objects + self.native_objects
        return self.attributes if kind == "attributes" else self.predicates + self.native_predicates


def compute_log_prior(counts: Any) -> Any:
    """Return the prior logit of a name that was labeled ``counts`` times."""
    return 0.7 * np.log(counts + 1.0)


# A requested name competes at least as if it had been labeled 30 times.
_REQUESTED_LOG_PRIOR, _REQUESTED_ATTRIBUTE_LOG_PRIOR = compute_log_prior(30), -4.5


def embed_names(names: Sequence[str], kind: Kind, encode: TextEncoder, mean: Floats) -> Floats:
    """Return the names' centered unit vectors; zeros for the verb of a predicate without one."""
    texts = [normalize_name(name) for name in names]
    if kind in ("predicates", "verbs"):
        texts = [get_predicate_phrase(text) for text in texts]
    if kind == "verbs":
        texts = [_find_verb(text) for text in texts]
    vectors = np.zeros((len(texts), len(mean)), np.float32)
    if rows := [index for index, text in enumerate(texts) if text]:
        centered = encode([PROMPTS[kind].format(texts[index]) for index in rows]) - mean
        vectors[rows] = centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(min=1e-6)
    return vectors


def _find_verb(phrase: str) -> str:
    """A phrase outside the lexicon may start with a verb in any tense."""
    first_word = phrase.partition(" ")[0]
    is_known = first_word in PREPOSITIONS or phrase in load_lexicon().predicates.synonyms
    return get_verb(phrase) or ("" if is_known or phrase.endswith(" than") else first_word)


class NameTableBuilder:
    """``tensors`` holds ``KIND_embeddings``, ``KIND_mean`` and ``KIND_log_priors`` of the model.

    A list of nearly all the native names selects the native rows. With ``prefer_native``, so does
    any subset of them. A table has at least as many rows as its list has names.
    """

    def __init__(
        self,
        names: ModelNames,
        tensors: Mapping[str, NDArray[Any]],
        encode: TextEncoder,
        *,
        prefer_native: bool = False,
    ) -> None:
        self._names, self._encode, self._lexicon = names, encode, load_lexicon()
        self._tensors = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
        self._native = Vocabulary(names.native_objects, names.native_predicates)
        self._prefer_native = prefer_native

    def build_objects(self, names: Sequence[str], *, generic_person: bool = False) -> Table:
        """With ``generic_person``, every person takes the listed name that covers all persons."""
        table = self._take_rows("objects", range(len(self._names.objects)))
        if native_table := self._build_native(names, "objects"):
            table = _concatenate(table, native_table)
        else:
            table = self._assign_objects(table, names)
        if generic_person:
            index = self._lexicon.objects
            builtin_names, persons = list(map(index.find_name, names)), index.hyponyms["person"]
            if candidates := [i for i, name in enumerate(builtin_names) if name == "person"]:
                generic = min(candidates, key=lambda i: normalize_name(names[i]) != "person")
                specific = [i for i, name in enumerate(builtin_names) if name in persons]
                rows = np.isin(table.output_indices, specific)
                table.output_indices[rows] = table.group_indices[rows] = generic
        return table

    def _assign_objects(self, table: Table, names: Sequence[str]) -> Table:
        """Give each built-in row to its narrowest name, and group it under its broadest."""
        covered, new_indices = self._find_covered_rows(names, "objects")
        owners: dict[tuple[int, ...], int] = {}
        for index in sorted(covered, key=lambda index: -len(covered[index])):
            rows = np.array(covered[index])
            if (owner := owners.setdefault(covered[index], index)) == index:
                table.group_indices[rows[table.group_indices[rows] < 0]] = index
                table.output_indices[rows] = index
            else:  # two names for one thing, such as "skier" and "worker": their own rows decide
                table.output_indices[rows[table.output_indices[rows] == owner]] = -1
                new_indices |= {owner, index}
        if not self._includes_builtin_names(names, "objects"):
            first_rows, floor = [rows[0] for rows in covered.values()], _REQUESTED_LOG_PRIOR
            table.log_priors[first_rows] = table.log_priors[first_rows].clip(min=floor)
        new_rows = self._build_new_rows(names, sorted(new_indices), "objects")
        for row, index in enumerate(sorted(new_indices)):
            if index in covered:
                new_rows.group_indices[row] = table.group_indices[covered[index][0]]
        return _concatenate(table, new_rows)

    def build_attributes(self, names: Sequence[str]) -> Table:
        """The built-in colors stay as distractors."""
        table = self._take_rows("attributes", range(len(self._names.attributes)))
        covered, new_indices = self._find_covered_rows(names, "attributes")
        for index in new_indices & covered.keys():  # a new word is never an attribute of persons
            if table.categories[covered[index][0]] == Category.PERSON:
                del covered[index]
        indices = sorted(new_indices | _assign_rows(table, covered))
        if not self._includes_builtin_names(names, "attributes"):
            is_raised = (table.output_indices >= 0) & (table.categories != Category.COLOR)
            table.log_priors[is_raised] = table.log_priors[is_raised].clip(
                min=_REQUESTED_ATTRIBUTE_LOG_PRIOR
            )
        new_rows = self._build_new_rows(names, indices, "attributes")
        for row, index in enumerate(indices):
            if index in covered:
                new_rows.categories[row] = table.categories[covered[index][0]]
        return _concatenate(table, new_rows)

    def build_predicates(self, names: Sequence[str]) -> Table:
        """A verb or a preposition covers its phrases: "riding" and "on" each cover "riding on"."""
        if native_table := self._build_native(names, "predicates"):
            return native_table
        row_names, index = self._names.predicates, self._lexicon.predicates
        table = self._take_rows("predicates", range(len(row_names)))
        covered, new_indices = self._find_covered_rows(names, "predicates")
        if not self._includes_builtin_names(names, "predicates"):
            owners = {
                form: number
                for number, name in reversed(list(enumerate(names)))
                for form in index.list_forms(name)
            }
            for row, phrase in enumerate(row_names):
                found = (owners[part] for part in list_implied_predicates(phrase) if part in owners)
                table.output_indices[row] = next(found, -1)
            table.log_priors[[rows[0] for rows in covered.values()]] = _REQUESTED_LOG_PRIOR
        indices = sorted(new_indices | _assign_rows(table, covered))
        table = _concatenate(table, self._build_new_rows(names, indices, "predicates"))
        # Rows with equal verb embeddings form a group; a preposition is a group of its own.
        verb_embeddings = np.hsplit(table.embeddings, 2)[1]
        groups: dict[bytes | int, int] = {}
        table.group_indices[:] = [
            groups.setdefault(embedding.tobytes() if embedding.any() else row, row)
            for row, embedding in enumerate(verb_embeddings)
        ]
        return table

    def build_training_table(self, kind: Kind) -> Table:
        """Return every stored row."""
        return self._take_rows(kind, range(len(self._names.get_rows(kind))))

    def embed_labels(self, labels: Sequence[str]) -> Floats:
        """Return the relation head's input for supplied labels, in any words."""
        rows = {normalize_name(n): row for row, n in enumerate(self._names.get_rows("objects"))}
        vectors = {}
        for label in dict.fromkeys(labels):
            covered_names = self._lexicon.objects.find_covered_names(label)
            if known := [n for n in (normalize_name(label), *covered_names[:1]) if n in rows]:
                vectors[label] = self._tensors["objects_embeddings"][rows[known[0]]]
        new_labels = [label for label in dict.fromkeys(labels) if label not in vectors]
        vectors |= zip(new_labels, self._embed(new_labels, "objects"), strict=True)
        return np.stack([vectors[label] for label in labels])

    def _includes_builtin_names(self, names: Sequence[str], kind: Kind) -> bool:
        """Return whether ``names`` start with all built-in ones, which then keep their priors."""
        builtin_names: tuple[str, ...] = getattr(self._names, kind)
        return tuple(names[: len(builtin_names)]) == builtin_names

    def _embed(self, names: Sequence[str], kind: Kind) -> Floats:
        parts: tuple[Kind, ...] = ("predicates", "verbs") if kind == "predicates" else (kind,)
        return np.hstack(
            [
                embed_names(names, part, self._encode, self._tensors[f"{part}_mean"])
                for part in parts
            ]
        )

    def _take_rows(self, kind: Kind, rows: Sequence[int]) -> Table:
        indices, row_names = np.array(rows, np.intp), self._names.get_rows(kind)
        builtin_count = len(getattr(self._names, kind))
        entries = getattr(self._lexicon, kind).entries
        is_native = indices >= builtin_count
        categories = [
            _CATEGORIES.get(entry.category, Category.OTHER)
            if row < builtin_count and (entry := entries.get(row_names[row]))
            else Category.UNKNOWN
            for row in rows
        ]
        if kind == "predicates":
            log_priors, learned_indices = np.full(len(rows), NO_PRIOR_FLOOR), indices + 1
        else:
            log_priors = self._tensors[f"{kind}_log_priors"][indices]
            learned_indices = (indices - builtin_count + 1) * is_native
        embeddings, unassigned = (
            self._tensors[f"{kind}_embeddings"][indices],
            np.full(len(rows), -1),
        )
        return NameTable(
            embeddings,
            log_priors,
            learned_indices,
            unassigned,
            unassigned.copy(),
            np.array(categories, np.intp),
            is_native,
        )

    def _build_new_rows(self, names: Sequence[str], indices: Sequence[int], kind: Kind) -> Table:
        log_prior = _REQUESTED_ATTRIBUTE_LOG_PRIOR if kind == "attributes" else _REQUESTED_LOG_PRIOR
        zeros = partial(np.zeros, len(indices), np.intp)
        return NameTable(
            self._embed([names[index] for index in indices], kind),
            np.full(len(indices), log_prior),
            zeros(),
            np.array(indices, np.intp),
            np.array(indices, np.intp),
            zeros(),
            zeros(),
        )

    def _find_covered_rows(self, names: Sequence[str], kind: Kind) -> tuple[CoveredRows, set[int]]:
        """Return the built-in rows that imply each name, and the indices of the new words."""
        row_names, index = getattr(self._names, kind), getattr(self._lexicon, kind)
        rows = {name: row for row, name in enumerate(row_names)}

        def find_rows(word: str) -> tuple[int, ...]:
            covered_names = index.find_covered_names(word) or (word,)
            return tuple(rows[name] for name in covered_names if name in rows)

        order = sorted(range(len(names)), key=lambda i: normalize_name(names[i]) not in rows)
        covered = {number: found for number in order if (found := find_rows(names[number]))}
        new_indices = [number for number in range(len(names)) if number not in covered]
        if new_indices and row_names:
            embeddings = self._embed([names[number] for number in new_indices], kind)
            width = len(self._tensors[f"{kind}_mean"])
            stored = self._tensors[f"{kind}_embeddings"][: len(row_names), :width]
            claimed = {found[0] for found in covered.values()}
            for number, cosines in zip(new_indices, embeddings[:, :width] @ stored.T, strict=True):
                if kind == "objects":
                    # "espresso cup" is a kind of "cup", however common that name is.
                    head_row = rows.get(normalize_name(names[number]).rpartition(" ")[2], -1)
                    bonuses = _PRIOR_COSINE * self._tensors["objects_log_priors"][: len(row_names)]
                    cosines += bonuses * (np.arange(len(row_names)) != head_row)
                is_synonym = cosines.max() >= _SYNONYM_COSINE[kind]
                found = find_rows(row_names[cosines.argmax()])
                if is_synonym and found and cosines.argmax() not in claimed:
                    covered[number] = found
        return covered, set(new_indices)

    def _build_native(self, names: Sequence[str], kind: Kind) -> Table | None:
        """Return the table of the native rows, or None unless ``names`` are the main dataset's."""
        native = self._native
        rows = list(map(native.find_object if kind == "objects" else native.find_predicate, names))
        native_names, match_count = getattr(native, kind), len(set(rows) - {None})
        is_complete = match_count >= _NATIVE_OVERLAP * max(len(names), len(native_names))
        if not is_complete and not (self._prefer_native and None not in rows):
            return None
        first_row = len(getattr(self._names, kind))
        table = self._take_rows(kind, range(first_row, first_row + len(native_names)))
        order = sorted(range(len(names)), key=lambda index: names[index] not in native_names)
        _assign_rows(table, {i: (row,) for i in order if (row := rows[i]) is not None})
        new_indices = np.setdiff1d(np.arange(len(names)), table.output_indices).tolist()
        table = _concatenate(table, self._build_new_rows(names, new_indices, kind))
        groups = table.output_indices if kind == "objects" else np.arange(len(table.embeddings))
        return table._replace(group_indices=groups.copy(), is_native=np.ones(len(groups)))


def _assign_rows(table: Table, covered: CoveredRows) -> set[int]:
    """Give each row to the first name that covers it. Return the names that receive no row."""
    for index, rows in reversed(covered.items()):
        table.output_indices[list(rows)] = index
    return covered.keys() - {int(table.output_indices[r]) for rs in covered.values() for r in rs}


def _concatenate(*tables: Table) -> Table:
    return NameTable(*map(np.concatenate, zip(*tables, strict=True)))
