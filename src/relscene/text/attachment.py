"""Heuristics for which earlier noun phrase a predicate, a position or a conjunct belongs to."""

from dataclasses import dataclass, field

from relscene.text import word_classes as classes
from relscene.text.description_builder import is_wearing
from relscene.text.noun_phrases import NounPhrase
from relscene.text.phrase_boundaries import VerbContext
from relscene.text.predicate_phrases import PredicatePhrase
from relscene.text.verbs import find_verb_form

_HOLDING_PREDICATES = ("holding", "carrying", "eating")
# After these, a participle describes the actor: "a man on a horse waving".
_POSSESSION_PREDICATES = (*_HOLDING_PREDICATES, "wearing", "has", "in", "on", "riding")
_SCENERY_CATEGORIES = ("background", "structure", "plant")


@dataclass
class Clause:
    """The phrases of the current clause that later constituents can attach to."""

    subjects: list[NounPhrase] = field(default_factory=list)  # all that are coordinated
    actors: list[NounPhrase] = field(default_factory=list)  # the subjects of the last verb
    predicate: PredicatePhrase | None = None  # the last one, if it has an object
    last_phrase: NounPhrase | None = None
    has_finite_verb: bool = False

    def record_predicate(
        self, subjects: list[NounPhrase], predicate: PredicatePhrase, target: NounPhrase | None
    ) -> None:
        """Update the state after a constraint. An inanimate object never displaces an actor."""
        is_new_action = predicate.verb and not self._has_animate_actor()
        if is_new_action or predicate.is_finite or any(phrase.is_animate for phrase in subjects):
            self.actors = subjects
        self.predicate = predicate if target else None
        self.last_phrase = target or self.last_phrase

    def get_verb_context(self, connector: str) -> VerbContext:
        """Return which finite verb may follow the noun phrase that comes after ``connector``."""
        if self.has_finite_verb:
            return "none"
        is_plural = len(self.subjects) > 1 or any(phrase.is_plural for phrase in self.subjects)
        is_coordinated = connector == "and" and self.last_phrase in self.subjects
        return "plural" if is_plural or is_coordinated else "singular"

    def select_position_targets(self) -> list[NounPhrase]:
        """Return the phrases that a following "on the left" describes."""
        last, predicate = self.last_phrase, self.predicate
        if last is None:
            return []
        if last in self.actors or not predicate or last.category == "clothing":
            return self.actors
        return self.actors if predicate.name in (*_HOLDING_PREDICATES, "riding") else [last]

    def select_subjects(
        self, predicate: PredicatePhrase, target: NounPhrase | None, connector: str
    ) -> list[NounPhrase]:
        """Return the phrases that ``predicate``, with the object ``target``, is stated of."""
        last = self.last_phrase
        if last is None:
            return []
        if connector == "that":
            return self.actors if last.category == "clothing" else [last]
        if predicate.is_finite:
            if connector and self.has_finite_verb:
                return self.actors
            return self.subjects[-1:] if predicate.is_singular else self.subjects
        if connector:
            return self.actors
        if target and (wearers := self._select_wearers(predicate, target, last)):
            return wearers
        if last in self.actors or not self.predicate:
            return self.actors
        if predicate.verb:
            is_local = self._modifies_object_by_verb(predicate, self.predicate, last)
        else:
            is_local = self._modifies_object_by_preposition(predicate, target, self.predicate, last)
        return [last] if is_local else self.actors

    def is_conjunct(self, phrase: NounPhrase, connector: str, next_word: str) -> bool:
        """Return whether ``phrase`` is another object of the last predicate and not a subject."""
        previous, predicate = self.last_phrase, self.predicate
        if connector not in (",", "and") or not predicate or not previous:
            return False
        if phrase.pronoun or phrase.number is not None or phrase.is_adjectival:
            return False
        is_both_clothing = phrase.category == previous.category == "clothing"
        if is_both_clothing or (phrase.entity.is_negated and not previous.entity.is_negated):
            return is_both_clothing
        if phrase.is_animate and not previous.is_animate:
            return False
        is_on_body = previous.category in ("clothing", "body") or predicate.name == "wearing"
        if phrase.category in ("clothing", "body") and is_on_body:
            return True
        if predicate.name != "with" and is_wearing(self.actors[-1], predicate, previous):
            return phrase.category in (None, "item", "sport", "appliance")
        if next_word in ("", ".", "of") or next_word in classes.CONNECTORS:
            return True
        if not (phrase.determiner or previous.determiner or phrase.is_plural):
            return False  # "dog on sofa and cup on table"
        verb = find_verb_form(next_word)
        is_before_finite_verb = next_word in classes.COPULAS or (
            verb is not None and verb.tense == "third_person"
        )
        return connector == "and" and not (self.has_finite_verb and is_before_finite_verb)

    def _has_animate_actor(self) -> bool:
        return any(phrase.is_animate for phrase in self.actors)

    def _select_wearers(
        self, predicate: PredicatePhrase, target: NounPhrase, last: NounPhrase
    ) -> list[NounPhrase]:
        """Return the nearest phrase that can wear ``target``, or [] if it is not worn."""
        for phrase in (last, *reversed(self.actors), *reversed(self.subjects)):
            can_wear = phrase.category == "person" or predicate.name != "wearing"
            if can_wear and is_wearing(phrase, predicate, target):
                is_shared = phrase in self.actors and predicate.verb and target.is_plural
                return self.actors if is_shared else [phrase]
        return []

    def _modifies_object_by_verb(
        self, predicate: PredicatePhrase, previous: PredicatePhrase, last: NounPhrase
    ) -> bool:
        if last.category == "clothing":
            return False
        if predicate.is_passive or predicate.verb.endswith("ed"):
            return True
        if not self._has_animate_actor():
            return last.is_animate or previous.name in ("with", "has")
        return last.is_animate and previous.name not in _POSSESSION_PREDICATES

    def _modifies_object_by_preposition(
        self,
        predicate: PredicatePhrase,
        target: NounPhrase | None,
        previous: PredicatePhrase,
        last: NounPhrase,
    ) -> bool:
        if predicate.name in ("of", "full of"):
            return True
        if target is None:
            return False
        has_animate_actor = self._has_animate_actor()
        if predicate.name != "with":
            if target.pronoun in classes.PRONOUNS or target.category == "body":
                return True  # "a table with a cup on it", "a ball in its mouth"
            if predicate.name not in ("in", "on") or last.category == "clothing":
                return False
            if last.is_animate:
                is_possessed = previous.name in _POSSESSION_PREDICATES
                return not has_animate_actor or not (
                    is_possessed or target.category == "background"
                )
            return target.category == "kitchenware" or (
                previous.name in ("with", "has") and not has_animate_actor
            )
        if last.category == "clothing":
            return target.category == "part" or (target.category is None and target.is_plural)
        if not has_animate_actor or (last.is_animate and previous.name != "riding"):
            return True
        if target.is_animate or target.category in ("body", "kitchenware"):
            return False
        return previous.name in _HOLDING_PREDICATES or target.category in (
            *_SCENERY_CATEGORIES,
            "part",
        )
