"""Resolves the words of a query to an open-vocabulary model's names and embeddings.

Shapes: K rows of a name table, E embedding width.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np

from relscene.checkpoints.format import Checkpoint
from relscene.inference.calibrated_filter import get_category
from relscene.inference.label_space import LabelSpace, LabelSpaceFactory, NameLists
from relscene.inference.referring import implications
from relscene.structures.boxes import Floats
from relscene.structures.name_table import Category, NameTable, pack_name_table, unpack_name_table
from relscene.structures.predictions import TextEmbeddings
from relscene.structures.vocabulary import normalize_name
from relscene.text.inflection import find_noun, find_verb
from relscene.text.lexicon import get_verb, list_implied_predicates, load_lexicon
from relscene.text.name_tables import Kind, compute_log_prior, embed_names
from relscene.text.word_classes import PERSON_NOUNS, SENSITIVE_ADJECTIVES

_CACHE_SIZE, _PREDICATE_CACHE_SIZE = 1024, 64  # a new predicate holds a copy of the table
_NEW_LOG_PRIOR = float(compute_log_prior(30))
# A name with a lower prior is rarely among a region's two best, so it is detected separately.
_MIN_SHARED_LOG_PRIOR = float(compute_log_prior(5))
# The text encoder maps meaningless strings near each other, and far from the built-in names.
_NONSENSE_WORDS = "xyzzy", "flurble", "zorblax", "florp", "qwxzt", "asdfgh"
_MIN_NONSENSE_COSINE = 0.3
_NOUN_MARGIN = 0.1  # one of a thousand object names is near any string by chance
# The lexicon's other spellings of persons, such as "surfer", say more than the name.
_PERSON_SYNONYMS = frozenset("human individual guy gentleman male lady female infant kid".split())
_SENSITIVE_NOUNS = SENSITIVE_ADJECTIVES | frozenset(
    "jew atheist gay lesbian homosexual transgender immigrant refugee foreigner criminal "
    "terrorist thief addict alcoholic homeless autistic".split()
)
_SKIN_NOUNS = frozenset("skin hand arm leg foot head face neck finger shoulder knee".split())


@dataclass(frozen=True, eq=False)
class Noun:
    """A noun of a query. The indices are those of the resolver's object names."""

    word: str
    category: str
    indices: list[int]  # the word and its kinds
    parent_indices: list[int]  # "person" for "man", "bike" for "mountain bike"
    family_indices: list[int]  # the parent and all its kinds
    embeddings: Floats  # (K, E): the rows that imply the word
    log_priors: Floats  # (K,)
    needs_detection: bool  # the model's own names do not suffice
    role_embedding: Floats | None = None  # (E,): of a word such as "surfer"
    substitutes: list[str] = field(default_factory=list)  # broader names that are accepted

    @property
    def detection_indices(self) -> list[int]:
        """The noun's label indices in the pass that detects it."""
        return [0] if self.needs_detection else self.indices


@dataclass(frozen=True, eq=False)
class Attribute:
    """An adjective of a query."""

    word: str
    index: int | None  # of the resolver's attribute names
    category: str
    embedding: Floats  # (E,)


@dataclass(frozen=True, eq=False)
class Predicate:
    """A predicate of a query. The indices are columns of the scores under ``text``."""

    word: str | None  # None is a wildcard
    text: TextEmbeddings[Floats]
    indices: list[int]  # the word, and the names that imply it
    verb_indices: list[int]
    converse_indices: list[int]
    correlate_indices: list[int]
    verb_embedding: Floats  # (E,); zeros for a preposition
    is_new: bool = False


class TermResolver:
    """Each ``resolve_*`` method returns None for a word that cannot be judged.

    Words are resolved in the model's own names, unless ``graph_names`` select the native rows.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        factory: LabelSpaceFactory,
        graph_names: NameLists,
        *,
        generic_person: bool,
    ) -> None:
        assert factory.table_builder
        self._tensors, self._factory, self.builder = (
            checkpoint.tensors,
            factory,
            factory.table_builder,
        )
        self._generic_person = generic_person
        self._listed_words = {normalize_name(name) for names in graph_names for name in names}
        self.graph_space: LabelSpace = factory.get_label_space(graph_names)
        self.has_native_objects, self.has_native_predicates = (
            bool(unpack_name_table(table).is_native.any())
            for table in (self.graph_space.text.objects, self.graph_space.text.predicates)
        )
        self.names = factory.default_names.override(
            graph_names.object_names if self.has_native_objects else None,
            graph_names.predicate_names if self.has_native_predicates else None,
            None,
        )
        space = factory.build_network_space(self.names)
        text, self._vocabulary = space.text, space.postprocessor.vocabulary
        self.objects, self._attributes, self._predicates = map(unpack_name_table, text[:3])
        # The network withholds attributes by the region's category; here the query's noun decides.
        categories = self._attributes.categories
        attributes = self._attributes._replace(
            categories=categories * (categories == Category.COLOR)
        )
        self.text = text._replace(
            objects=_pack_ungrouped(self.objects), attributes=pack_name_table(attributes)
        )
        self.verb_embeddings: Floats = np.hsplit(self._predicates.embeddings, 2)[1]
        self.resolve_noun = lru_cache(_CACHE_SIZE)(self._resolve_noun)
        self.resolve_attribute = lru_cache(_CACHE_SIZE)(self._resolve_attribute)
        self.resolve_predicate = lru_cache(_PREDICATE_CACHE_SIZE)(self._resolve_predicate)
        all_indices, no_verb = range(len(self.names.predicate_names)), 0 * self.verb_embeddings[0]
        self.wildcard = Predicate(None, self.text, list(all_indices), [], [], [], no_verb)

    def build_detection_text(self, noun: Noun) -> TextEmbeddings[Floats]:
        """Return the text input that detects only ``noun``."""
        return self.text._replace(objects=_pack_ungrouped(self.builder.build_objects([noun.word])))

    def _resolve_noun(self, word: str) -> Noun | None:
        lexicon, names, table = load_lexicon().objects, self.names.object_names, self.objects
        covered_names = lexicon.find_covered_names(word)
        if not covered_names and not self._is_judgeable_noun(word):
            return None
        head = word if covered_names else word.rpartition(" ")[2]
        name = lexicon.find_name(head)
        category = get_category(head) or "person" * (head in PERSON_NOUNS)
        is_person = category == "person" and name != "crowd"
        if self._generic_person and is_person and word != "person":
            generic = self.resolve_noun("person")
            assert generic
            return replace(generic, substitutes=["person"])
        indices = implications.find_implying_objects(word, names)
        exact_index = find_noun(word, self._vocabulary)
        if self.has_native_objects and exact_index is not None:
            indices = [exact_index]
        rows = np.flatnonzero(np.isin(table.output_indices, indices))
        needs_detection = not len(rows) or (
            not self.has_native_objects and table.log_priors[rows].max() < _MIN_SHARED_LOG_PRIOR
        )
        substitutes = []
        if needs_detection:
            table = self.builder.build_objects([word])
            rows = np.flatnonzero(table.output_indices == 0)
        if not covered_names and exact_index is None:
            cosines = self.objects.embeddings @ table.embeddings[rows[-1]]
            nearest = names[max(int(self.objects.output_indices[cosines.argmax()]), 0)]
            category = category or "person" * (get_category(nearest) == "person")
            if needs_detection and len(rows) > 1:  # the table builder took it for a synonym
                substitutes = [nearest]
        role_embedding = None
        if is_person and name and name != word and word not in _PERSON_SYNONYMS:
            role_embedding, substitutes = self._embed([word], "objects")[0], [name]
        family = "person" if category == "person" else name and lexicon.entries[name].family
        family_indices = implications.find_implying_objects(family, names) if family else []
        parents = [i for i in family_indices if lexicon.find_name(names[i]) in (family, name)]
        return Noun(
            word,
            category,
            indices,
            parent_indices=sorted(set(parents) - set(indices)),
            family_indices=sorted(set(family_indices) - set(indices)),
            embeddings=table.embeddings[rows],
            log_priors=table.log_priors[rows],
            needs_detection=bool(needs_detection),
            role_embedding=role_embedding,
            substitutes=substitutes,
        )

    def _is_judgeable_noun(self, word: str) -> bool:
        *modifiers, head = word.split()
        is_person = head in PERSON_NOUNS or get_category(head) == "person"
        if _SENSITIVE_NOUNS.intersection([head, head.removesuffix("s"), *modifiers * is_person]):
            return False
        return not self._is_nonsense(word, "objects", self.objects.embeddings)

    def _resolve_attribute(self, word: str, noun: Noun | None) -> Attribute | None:
        lexicon, table = load_lexicon().attributes, self._attributes
        is_person = noun is not None and noun.category == "person"
        name = "young" if is_person and word == "small" else lexicon.find_name(word)
        category = lexicon.entries[name].category if name else ""
        is_skin = noun is not None and noun.word in _SKIN_NOUNS
        if (is_person and category != "person") or (
            is_skin and (category == "color" or word in SENSITIVE_ADJECTIVES)
        ):
            return None
        if (name := name or word) in self.names.attribute_names:
            index = self.names.attribute_names.index(name)
            embedding = table.embeddings[(table.output_indices == index).argmax()]
            return Attribute(name, index, category, embedding)
        if self._is_nonsense(word, "attributes", table.embeddings):
            return None
        return Attribute(name, None, category, self._embed([word], "attributes")[0])

    def _resolve_predicate(self, word: str | None) -> Predicate | None:
        names, table, text = self.names.predicate_names, self._predicates, self.text
        if word is None:
            return self.wildcard
        indices = implications.find_implying_predicates(word, names)
        verb_indices = implications.find_verb_phrases(word, names)
        converses, correlates = (
            implications.find_listed_predicates(each, word, names)
            for each in (implications.CONVERSES, implications.CORRELATES)
        )
        if self.has_native_predicates and (index := find_verb(word, self._vocabulary)) is not None:
            indices, correlates = [index], sorted({*correlates, *indices} - {index})
        if indices or (verb_indices and word == get_verb(word)):
            is_verb_row = np.isin(table.output_indices, verb_indices)
            verb = self.verb_embeddings[is_verb_row.argmax()] * is_verb_row.any()
            return Predicate(
                word, text, indices or verb_indices, verb_indices, converses, correlates, verb
            )
        verb = self._embed([word], "verbs")[0]
        if (
            verb.any()
            and not verb_indices
            and self._is_nonsense(word, "verbs", self.verb_embeddings)
        ):
            return None
        embedding = np.hstack([self._embed([word], "predicates")[0], verb])
        row = NameTable[Any](
            *(embedding[None], [_NEW_LOG_PRIOR], [0], [len(names)], [len(text.predicates)], [0]),
            [self.has_native_predicates],
        )
        text = text._replace(
            predicates=np.vstack([text.predicates, pack_name_table(row)]),
            predicate_bias=np.pad(text.predicate_bias, (0, 1)),
        )
        correlates = implications.find_implying_predicates(list_implied_predicates(word)[-1], names)
        return Predicate(word, text, [len(names)], verb_indices, [], correlates, verb, is_new=True)

    def _is_nonsense(self, word: str, kind: Kind, builtin_embeddings: Floats) -> bool:
        if word in self._listed_words:
            return False
        embedding, *references = self._embed([word, *_NONSENSE_WORDS], kind)
        centroid = np.mean(references, axis=0)
        cosine = embedding @ centroid / np.linalg.norm(centroid)
        nearest = (builtin_embeddings @ embedding).max(initial=0) - _NOUN_MARGIN * (
            kind == "objects"
        )
        return bool(cosine > max(nearest, _MIN_NONSENSE_COSINE))

    def _embed(self, words: Sequence[str], kind: Kind) -> Floats:
        mean = self._tensors[f"names.{kind}_mean"].astype(np.float32)
        return embed_names(words, kind, self._factory.embed_texts, mean)


def _pack_ungrouped(table: NameTable[Floats]) -> Floats:
    """Pack an object table so that "man" competes with "woman" and no category masks attributes."""
    categories = np.full_like(table.categories, Category.OTHER)
    return pack_name_table(
        table._replace(group_indices=table.output_indices, categories=categories)
    )
