"""Accumulation of the entities and constraints of a query, with coreference by name."""

from relscene.structures.description import Constraint, Description, Entity
from relscene.text.noun_phrases import NounPhrase
from relscene.text.predicate_phrases import PredicatePhrase
from relscene.text.word_classes import CONTAINER_NOUNS

_DEFINITE_DETERMINERS = ("", "the", "this", "these", "those")


class DescriptionBuilder:
    """Collects noun phrases and the relations between them."""

    def __init__(self) -> None:
        self.phrases: list[NounPhrase] = []
        self.ignored_words: list[str] = []
        self._relations: list[tuple[NounPhrase, str | None, NounPhrase | None, bool]] = []
        self._clause_start = 0  # phrases before this index can be mentioned again

    def start_clause(self) -> None:
        """Allow later mentions to refer to the phrases added so far."""
        self._clause_start = len(self.phrases)

    def find_antecedent(
        self, phrase: NounPhrase, subject: NounPhrase | None = None, *, is_strict: bool = True
    ) -> NounPhrase | None:
        """Return the earlier phrase, other than ``subject``, that ``phrase`` mentions again.

        With ``is_strict``, an indefinite phrase such as "a dog" always introduces a new entity.
        """
        entity = phrase.entity
        if phrase.number is not None:
            candidates = [p for p in self.phrases if (p.number or 1) == phrase.number]
            candidates = [p for p in candidates if p.number or (entity.name and p is not subject)]
        elif entity.name and (
            phrase.determiner in _DEFINITE_DETERMINERS
            or (not is_strict and phrase.determiner in ("a", "an"))
        ):
            candidates = [
                p
                for p in self.phrases[: self._clause_start]
                if p is not subject
                and p.number in (None, 1)
                and (p.entity == entity or _is_abbreviation(phrase, p))
            ]
        else:
            return None
        return next((p for p in candidates if p.entity.name == entity.name), None)

    def add_phrase(self, phrase: NounPhrase) -> NounPhrase:
        """Add ``phrase`` as an entity, then the chain of its owners, and return it."""
        if phrase not in self.phrases:
            self.phrases.append(phrase)
            if phrase.owner:
                owner = self.add_phrase(self.find_antecedent(phrase.owner) or phrase.owner)
                self.add_relation(owner, PredicatePhrase("has"), phrase)
        return phrase

    def add_relation(
        self, subject: NounPhrase, predicate: PredicatePhrase, target: NounPhrase | None
    ) -> None:
        """Add a constraint between phrases that were added before."""
        name = "wearing" if target and is_wearing(subject, predicate, target) else predicate.name
        if name == "with" and target and target.category == "body" and subject.is_animate:
            name = "has"
        elif name == "of" and _is_container(subject) and subject.number is None:
            name = "with"  # "a plate of food"
        if predicate.is_passive and target:
            subject, target = target, subject
        if subject is not target:
            self._relations.append((subject, name, target, predicate.is_negated))

    def build_description(self, text: str) -> Description:
        """Return the description of ``text``, without duplicate constraints or ignored words."""
        get_index = self.phrases.index
        constraints = (
            Constraint(get_index(subject), name, get_index(target) if target else None, is_negated)
            for subject, name, target, is_negated in self._relations
        )
        return Description(
            text,
            tuple(phrase.entity for phrase in self.phrases),
            tuple(dict.fromkeys(constraints)),
            tuple(dict.fromkeys(self.ignored_words)),
        )


def is_wearing(subject: NounPhrase, predicate: PredicatePhrase, target: NounPhrase) -> bool:
    """Return whether the relation means "wearing", as "in", "with" and "has" do for clothing."""
    if predicate.name == "wearing":
        return True
    # A numbered phrase comes from a printed graph, whose predicates are exact.
    if target.category != "clothing" or target.number is not None:
        return False
    if subject.category == "animal":
        is_tack = target.entity.name in ("collar", "harness", "muzzle")
        return predicate.name == "in" or (is_tack and predicate.name in ("with", "has"))
    return subject.category == "person" and predicate.name in ("in", "with", "has")


def _is_container(phrase: NounPhrase) -> bool:
    return phrase.category == "kitchenware" or phrase.entity.name in CONTAINER_NOUNS


def _is_abbreviation(phrase: NounPhrase, antecedent: NounPhrase) -> bool:
    """Return whether ``phrase`` is "the dog" after an ``antecedent`` such as "a brown dog"."""
    is_unmodified = phrase.entity == Entity(phrase.entity.name)
    return phrase.determiner == "the" and is_unmodified and not antecedent.entity.is_negated
