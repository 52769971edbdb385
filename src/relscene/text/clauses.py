"""Parsing of clauses: which noun phrase each predicate and modifier attaches to."""

from dataclasses import replace

from relscene.structures.description import Entity
from relscene.text import word_classes as classes
from relscene.text.attachment import Clause
from relscene.text.description_builder import DescriptionBuilder, is_wearing
from relscene.text.noun_phrases import (
    NounPhrase,
    add_modifiers,
    parse_noun_phrase,
)
from relscene.text.object_phrases import is_boxless, normalize_object
from relscene.text.phrase_boundaries import (
    has_object_gap,
    is_modifier_or_noun,
    starts_noun_phrase,
    starts_second_verb,
)
from relscene.text.predicate_phrases import PredicatePhrase, match_position, parse_predicate
from relscene.text.token_stream import TokenStream

_PERSONAL_PRONOUNS = ("he", "she", "him", "her", "i", "me", "you", "we", "us")


class ClauseParser:
    """Adds the content of token streams to ``builder``. Subjects carry over between streams."""

    _stream: TokenStream

    def __init__(self, builder: DescriptionBuilder) -> None:
        self._builder = builder
        self._implicit_subject: NounPhrase | None = None  # of a predicate that starts the query
        self._gap: NounPhrase | None = None  # an object that precedes its predicate
        self._clause = Clause()

    def parse_tokens(self, stream: TokenStream, gap: NounPhrase | None = None) -> None:
        """Parse all of ``stream``. ``gap`` is the object that a question moved to the front."""
        self._stream, self._gap = stream, gap
        connector = "."
        self._builder.start_clause()
        while word := stream.peek_token():
            if word in classes.CONNECTORS:
                stream.read_text()
                self._builder.start_clause()
                if word not in ("and", "but", "plus") or not connector:
                    connector = "and" if word in ("but", "plus", "nor") else word
            elif word in classes.RELATIVE_PRONOUNS and self._is_relative_pronoun(connector):
                stream.read_text()
                connector = "that"
            elif word == "whose" and self._clause.last_phrase:
                self._parse_possessive_clause(self._clause.last_phrase)
            elif connector == "or" and not self._is_negated():
                self._skip_alternative()
                connector = ""
            elif self._parse_constituent("and" if connector == "or" else connector):
                connector = ""
            elif (word := stream.read_text()) not in classes.FUNCTION_WORDS - {"no"}:
                stream.ignore_text(word)

    def add_triplet(
        self,
        stream: TokenStream,
        subject: NounPhrase,
        predicate: PredicatePhrase,
        target: NounPhrase,
    ) -> None:
        """Add an explicit (subject, predicate, object)."""
        self._stream = stream
        self._builder.start_clause()
        subject = self._builder.add_phrase(
            self._builder.find_antecedent(subject, is_strict=False) or subject
        )
        self._clause = Clause([subject], [subject], last_phrase=subject)
        self._add_object([subject], predicate, target)

    def _parse_constituent(self, connector: str) -> bool:
        stream, clause = self._stream, self._clause
        if self._read_position(clause.select_position_targets()):
            return True
        is_noun = starts_noun_phrase(stream, connector, has_subject=bool(clause.subjects))
        if not is_noun and (predicate := parse_predicate(stream)):
            if predicate.is_wildcard and stream.peek_token() in ("", ".", ","):
                pass  # a question mark
            elif predicate.name or predicate.is_wildcard:
                self._attach_predicate(predicate, connector)
            else:
                self._parse_complement(predicate, connector)
            return True
        if not (phrase := self._read_noun_phrase(connector)):
            return False
        if phrase.is_adjectival and (last := clause.last_phrase):
            is_local = last.category == "body" and not connector  # "with its mouth open"
            self._add_complement([last] if is_local else clause.actors, phrase)
        elif clause.predicate and self._is_conjunct(phrase, connector):
            self._add_object(clause.actors, clause.predicate, phrase)
        else:
            is_relative = connector in ("", "that") and clause.last_phrase in clause.subjects
            if is_relative and phrase.is_animate and has_object_gap(stream):
                self._gap = clause.last_phrase  # "the horse that the man is riding"
            self._add_subject(phrase, connector)
        return True

    def _read_noun_phrase(self, connector: str = "") -> NounPhrase | None:
        return parse_noun_phrase(self._stream, self._clause.get_verb_context(connector))

    def _is_conjunct(self, phrase: NounPhrase, connector: str) -> bool:
        next_word = self._stream.peek_token()
        is_new = next_word in ("", *classes.CONNECTORS) or not self._builder.find_antecedent(phrase)
        return is_new and self._clause.is_conjunct(phrase, connector, next_word)

    def _is_negated(self) -> bool:
        """Return whether a negation is in scope, under which "or" means "and not"."""
        predicate, phrase = self._clause.predicate, self._clause.last_phrase
        return bool((predicate and predicate.is_negated) or (phrase and phrase.entity.is_negated))

    def _is_relative_pronoun(self, connector: str) -> bool:
        is_before_noun = is_modifier_or_noun(self._stream, 1) and self._stream.is_noun(
            self._stream.peek_token(1)
        )
        return connector != "." and bool(self._clause.last_phrase) and not is_before_noun

    def _parse_possessive_clause(self, owner: NounPhrase) -> None:
        """Make the phrase after "whose" the subject, owned by ``owner``."""
        self._stream.read_text()
        if phrase := self._read_noun_phrase():
            phrase.owner = owner
            self._add_subject(phrase, ".")

    def _skip_alternative(self) -> None:
        """Report the constituent after "or" as ignored, since a description is a conjunction."""
        stream = self._stream
        start = stream.index
        if not starts_noun_phrase(stream, "or", has_subject=True):
            parse_predicate(stream)
        self._read_noun_phrase()
        stream.ignore_text(" ".join(["or", *stream.tokens[start : stream.index]]))

    def _read_position(self, phrases: list[NounPhrase]) -> bool:
        """Apply a position at the cursor to ``phrases``, and return whether there was one."""
        positions, length = match_position(self._stream)
        if not length:
            return False
        text = self._stream.read_text(length)
        if not phrases or text.startswith("from"):  # "second from the left" is a rank
            self._stream.ignore_text(text)
            return True
        self._stream.ignore_text(" ".join(positions[:-1]))
        for phrase in phrases:
            phrase.entity = phrase.entity._replace(position=positions[-1])
        return True

    def _add_subject(self, phrase: NounPhrase, connector: str) -> None:
        clause, builder = self._clause, self._builder
        name = phrase.entity.name
        if name in classes.IMAGE_NOUNS and not builder.phrases and self._is_frame():
            return
        if name in classes.ABSTRACT_NOUNS and builder.phrases:
            self._stream.ignore_text(name)
            return
        if phrase.pronoun in ("it", "this", "these", "those") and not builder.phrases:
            return  # "this is a dog"
        antecedent = self._resolve_pronoun(phrase, []) or builder.find_antecedent(
            phrase, is_strict=connector not in (",", ".")
        )
        if (placeholder := self._implicit_subject) and phrase.entity.name and not antecedent:
            # "near a window, a boy reads"
            placeholder.entity, placeholder.is_plural = phrase.entity, phrase.is_plural
            antecedent = placeholder
        self._implicit_subject = None
        phrase = builder.add_phrase(antecedent or phrase)
        if connector in ("and", ",") and not clause.has_finite_verb and not antecedent:
            is_adjacent = (
                clause.last_phrase in clause.actors and clause.last_phrase in clause.subjects
            )
            subjects = [*clause.subjects, phrase] if is_adjacent or connector == "and" else [phrase]
            actors = [*clause.actors, phrase] if is_adjacent else [phrase]
            self._clause = Clause(subjects, actors, last_phrase=phrase)
        else:
            self._clause = Clause([phrase], [phrase], last_phrase=phrase)

    def _is_frame(self) -> bool:
        """Return whether the preceding "photo" is the image itself: "photos with dogs"."""
        stream = self._stream
        is_frame = stream.peek_token() in ("without", "where") or stream.accept_token(
            ["with", "showing", "shows", "containing", "of"]
        )
        return bool(is_frame)

    def _resolve_pronoun(self, phrase: NounPhrase, subjects: list[NounPhrase]) -> NounPhrase | None:
        """Return the antecedent of a pronoun. Without one, name ``phrase`` if possible."""
        candidates = [
            p for p in self._builder.phrases if p not in subjects and not p.entity.is_negated
        ]
        if phrase.pronoun in classes.ELLIPTICAL_PRONOUNS and self._builder.phrases:
            first = self._builder.phrases[0]
            if phrase.pronoun != "another" and first.is_plural and first not in subjects:
                return first  # "two dogs, one holding a ball"
            phrase.entity = phrase.entity._replace(name=first.entity.name)
        elif phrase.pronoun in _PERSONAL_PRONOUNS:
            phrase.entity = Entity("person")
            return next((p for p in candidates if p.is_animate), None)
        elif phrase.pronoun in ("it", "they", "them"):
            if phrase.pronoun == "it":
                things = [p for p in reversed(candidates) if p.category != "person"]
                things.sort(
                    key=lambda p: (p not in self._clause.subjects, p.category == "background")
                )
                return next(iter(things), None)
            return next(iter(candidates), None)
        return None

    def _attach_predicate(self, predicate: PredicatePhrase, connector: str) -> None:
        stream, clause = self._stream, self._clause
        target = self._read_object(predicate)
        subjects = clause.select_subjects(predicate, target, connector)
        clause.has_finite_verb |= predicate.is_finite and connector != "that"
        if target and is_boxless(stream, predicate, target):
            stream.ignore_text(
                f"{predicate.preposition} {target.entity.name or target.pronoun}".strip()
            )
            self._read_position([])
            target = None
        if not subjects:
            if target and predicate.is_negated and not predicate.verb:  # "without people"
                target.entity = target.entity._replace(is_negated=True)
                self._add_subject(target, ".")
                return
            if not (target or predicate.verb):
                return
            self._add_subject(placeholder := NounPhrase(), ".")
            subjects, self._implicit_subject = [placeholder], placeholder
        if target and not target.is_adjectival:
            self._add_object(subjects, predicate, target)
            return
        self._add_action(subjects, predicate)
        if target:
            self._add_complement(subjects, target)
        elif predicate.verb:
            self._read_position(subjects)

    def _read_object(self, predicate: PredicatePhrase) -> NounPhrase | None:
        """Read or infer the object of ``predicate``. Both may be modified to fit each other."""
        stream, clause = self._stream, self._clause
        if stream.peek_text(2) in ("each other", "one another"):
            stream.ignore_text(f"{predicate.preposition} {stream.read_text(2)}".strip())
            return None
        if (
            self._gap
            and predicate.verb in ("holding", "carrying", "wearing", "has")
            and predicate.preposition
        ):
            stream.index -= len(predicate.preposition.split())  # "what is he holding in his hand"
            predicate.preposition = ""
        if (predicate.preposition or not starts_second_verb(stream)) and (
            target := self._read_noun_phrase()
        ):
            return normalize_object(predicate, target)
        is_last = stream.peek_token() in ("", ".")
        if self._gap and (predicate.verb or is_last):
            gap, self._gap = self._gap, None
            if predicate.name == "doing":
                predicate.verb, predicate.is_wildcard = "", True
            return gap
        if (
            predicate.name == "on"
            and clause.last_phrase
            and clause.last_phrase.category == "clothing"
        ):
            return None  # "with a hat on"
        is_stranded = predicate.preposition not in ("", "outside", "inside", *classes.PARTICLES)
        if is_last and is_stranded and len(self._builder.phrases) == 1:
            return NounPhrase()  # "person sitting on"
        if predicate.name in ("lying down", "laying down"):
            predicate.verb = "lying down"
        else:
            stream.ignore_text(predicate.preposition)
        return None

    def _add_action(self, subjects: list[NounPhrase], predicate: PredicatePhrase) -> None:
        if not predicate.verb:
            return
        action = replace(predicate, preposition="", is_passive=False)
        for subject in subjects:
            self._builder.add_relation(subject, action, None)
        self._clause.record_predicate(subjects, predicate, None)

    def _add_object(
        self, subjects: list[NounPhrase], predicate: PredicatePhrase, target: NounPhrase
    ) -> None:
        builder, clause = self._builder, self._clause
        is_action = predicate.verb.endswith("ing") and not predicate.is_negated
        if is_action and predicate.preposition == "in" and target.entity.name != "ring":
            location = replace(predicate, verb="")
            if all(is_wearing(subject, location, target) for subject in subjects):
                self._add_action(subjects, predicate)  # "standing in a red coat"
                predicate = location

        if target.entity.is_negated or predicate.is_negated:
            # A scene has no box to relate to, so the object must be absent from the whole image.
            is_absent = predicate.name in ("with", "has") and subjects[-1].category == "background"
            target.entity = target.entity._replace(is_negated=is_absent)
            predicate = replace(predicate, is_negated=True)
        antecedent = self._resolve_pronoun(target, subjects)
        if target.number is not None or not is_wearing(subjects[-1], predicate, target):
            antecedent = antecedent or builder.find_antecedent(target, subjects[-1])
        target = builder.add_phrase(antecedent or target)
        # "with hills in the background" states no relation.
        is_backdrop = predicate.name == "with" and "background" in match_position(self._stream)[0]
        for subject in () if target.entity.is_negated or is_backdrop else subjects:
            builder.add_relation(subject, predicate, target)
        clause.record_predicate(subjects, predicate, target)

    def _parse_complement(self, copula: PredicatePhrase, connector: str) -> None:
        """Parse what follows a copula or "not" that has no verb or preposition: "is red"."""
        stream, clause = self._stream, self._clause
        subjects = clause.select_subjects(copula, None, connector)
        clause.has_finite_verb |= bool(subjects) and copula.is_finite and connector != "that"
        if copula.is_negated and (length := match_position(stream)[1]):
            stream.ignore_text(f"not {stream.read_text(length)}")
        elif subjects and self._read_position(subjects):
            pass
        elif not (phrase := self._read_noun_phrase()):
            stream.ignore_text("not" if copula.is_negated else "")
        elif subjects and (phrase.is_adjectival or not (phrase.entity.name or phrase.pronoun)):
            self._add_complement(subjects, phrase, is_negated=copula.is_negated)
        else:
            phrase.entity = phrase.entity._replace(
                is_negated=phrase.entity.is_negated or copula.is_negated
            )
            self._add_subject(phrase, ".")

    def _add_complement(
        self, subjects: list[NounPhrase], phrase: NounPhrase, *, is_negated: bool = False
    ) -> None:
        """Copy the modifiers of the headless ``phrase`` to ``subjects``."""
        entity, words = phrase.entity, []
        for word in filter(None, (*entity.attributes, entity.size, entity.position)):
            words += ["not", word] if is_negated else [word]
        for word in entity.negated_attributes:
            words += ["not", word]
        for subject in subjects:
            add_modifiers(self._stream, subject, words)
