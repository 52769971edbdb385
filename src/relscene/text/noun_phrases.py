"""Parsing of one noun phrase: its determiners, modifiers and head."""

from dataclasses import dataclass, field

from relscene.structures.description import Entity
from relscene.text import word_classes as classes
from relscene.text.lexicon import load_lexicon
from relscene.text.phrase_boundaries import (
    VerbContext,
    is_modifier,
    is_modifier_or_noun,
    is_postmodifier,
    starts_predicate,
)
from relscene.text.token_stream import TokenStream, get_category, is_animate, is_color, split_number
from relscene.text.verbs import find_verb_form, infer_verb_form

_STATE_PARTICIPLES = ("flying", "hanging", "burning", "moving", "floating", "falling", "matching")


@dataclass(eq=False)
class NounPhrase:
    """One mention of an entity, with the grammatical features that attachment depends on."""

    entity: Entity = field(default_factory=lambda: Entity(None))
    determiner: str = ""
    number: int | None = None  # the 2 of person.2
    pronoun: str = ""
    is_plural: bool = False
    is_adjectival: bool = False  # it has modifiers and no head: the "black" of "man in black"
    owner: NounPhrase | None = None  # the "man" of "the man's hat"

    @property
    def category(self) -> str | None:
        """The lexicon's category of the head."""
        if self.pronoun in classes.PERSON_WILDCARDS:
            return "person"
        return get_category(self.entity.name) if self.entity.name else None

    @property
    def is_animate(self) -> bool:
        """Whether the head is a person or an animal."""
        return self.category in ("person", "animal")


def parse_noun_phrase(stream: TokenStream, context: VerbContext) -> NounPhrase | None:
    """Read the noun phrase at the cursor. If there is none, return None and consume nothing.

    ``context`` decides whether a word such as "waves" is the head or the verb after it.
    """
    start, ignored_count = stream.index, len(stream.ignored_words)
    phrase = NounPhrase()
    _read_determiners(stream, phrase)
    if _read_pronoun(stream, phrase):
        return phrase
    words = [] if _is_elliptical(stream, phrase) else _read_words(stream, phrase, context)
    if not words:
        if phrase.determiner in ("", "a", "an", "the", "no", "its", "their", "his"):
            stream.index = start
            del stream.ignored_words[ignored_count:]
            return None
        phrase.pronoun = phrase.determiner  # "her", "another", "two"
        return phrase
    _assign_words(stream, phrase, words)
    while stream.accept_token(["'s"]):
        possessed = NounPhrase(determiner="the", owner=phrase)
        if words := _read_words(stream, possessed, context):
            _assign_words(stream, phrase := possessed, words)
    return phrase


def add_modifiers(stream: TokenStream, phrase: NounPhrase, words: list[str]) -> None:
    """Store each of ``words`` as an attribute, the size or the position of ``phrase``."""
    entity, is_person, is_negated = phrase.entity, phrase.category == "person", False
    for word, next_word in zip(words, [*words[1:], ""], strict=False):
        if word in classes.NEGATIONS:
            is_negated = True
            continue
        is_relative = word in classes.POSITIONS or word in classes.SIZES
        if (
            word in classes.COMPARATIVES
            or (word in classes.COLOR_SHADES and is_color(next_word))
            or (is_person and (is_color(word) or word in classes.SENSITIVE_ADJECTIVES))
            # In "left hand", the side is the owner's and not the image's.
            or (word in classes.POSITIONS and (entity.position or phrase.category == "body"))
            or (is_negated and is_relative)
        ):
            stream.ignore_text(f"not {word}" if is_negated else word)
        elif is_negated:
            entity = entity._replace(negated_attributes=(*entity.negated_attributes, word))
        elif word in classes.POSITIONS:
            entity = entity._replace(position=classes.POSITIONS[word])
        elif word in classes.SIZES and not (is_person and classes.SIZES[word] == "small"):
            entity = entity._replace(size=classes.SIZES[word])
        elif word not in entity.attributes:
            entity = entity._replace(attributes=(*entity.attributes, word))
        is_negated = False
    phrase.entity = entity


def _read_determiners(stream: TokenStream, phrase: NounPhrase) -> None:
    while word := stream.peek_token():
        is_numeral = word.isdecimal() and len(word) < 4
        count = int(word) if is_numeral else classes.COUNTS.get(word)
        if stream.match_compound_name():
            return
        if length := _match_quantifier(stream):
            *modifiers, noun, _ = stream.read_text(length).split()
            stream.ignore_text(" ".join(modifiers))
            count = classes.QUANTIFIER_NOUNS.get(stream.singularize_name(noun), 1)
            if noun == "pair" and is_animate(stream.singularize_name(stream.peek_token())):
                count = 2
            phrase.determiner = "some"
        elif count is not None or word in classes.DETERMINERS:
            if stream.read_text() in classes.COUNTS:
                stream.accept_token(["of"])
            phrase.determiner = "another" if word == "other" else word
        elif stream.peek_text(2) == "more than" and stream.peek_token(2) in classes.COUNTS:
            count = classes.COUNTS[stream.read_text(3).split()[-1]] + 1
        elif word == "couple" and stream.is_plural_word(stream.peek_token(1)):
            stream.read_text()
            count = 2
        elif word in ("which", "what", "that") and is_modifier_or_noun(stream, 1):
            stream.read_text()
            phrase.determiner = "the"
        else:
            return
        phrase.entity = phrase.entity._replace(
            min_count=max(count or 1, phrase.entity.min_count),
            is_negated=phrase.entity.is_negated or word == "no" or count == 0,
        )


def _match_quantifier(stream: TokenStream) -> int:
    """Return the token count of a prefix such as "large group of" or "photo of", or 0."""
    offset = 0
    while stream.is_adjective(stream.peek_token(offset)) or (
        offset and stream.peek_token(offset) == "and"
    ):
        offset += 1
    if stream.peek_token(offset + 1) != "of" or stream.peek_token(offset + 2) in ("", "."):
        return 0
    noun = stream.singularize_name(stream.peek_token(offset))
    is_frame = noun in classes.IMAGE_NOUNS and stream.index <= 2
    return offset + 2 if is_frame or noun in classes.QUANTIFIER_NOUNS else 0


def _read_pronoun(stream: TokenStream, phrase: NounPhrase) -> bool:
    word, number = split_number(stream.peek_token())
    if word in ("nobody", "nothing"):
        phrase.entity = Entity("person" if word == "nobody" else None, is_negated=True)
    elif phrase.determiner or not (
        word in classes.PRONOUNS or word in classes.PERSON_WILDCARDS | classes.OBJECT_WILDCARDS
    ):
        return False
    stream.read_text()
    phrase.pronoun, phrase.number = word, number
    modifiers = []
    while word.startswith(("some", "any")) and _is_plain_adjective(stream, stream.peek_token()):
        modifiers.append(stream.read_text())  # "something red"
    add_modifiers(stream, phrase, modifiers)
    return True


def _is_elliptical(stream: TokenStream, phrase: NounPhrase) -> bool:
    """Return whether a verb follows a determiner that has no head: "another holds a cup"."""
    return (
        phrase.determiner in classes.ELLIPTICAL_PRONOUNS
        and bool(find_verb_form(stream.peek_token()))
        and not stream.is_noun(stream.peek_token())
        and not stream.is_content_word(stream.peek_token(1))
    )


def _is_gradable(stream: TokenStream, word: str) -> bool:
    """Return whether an adverb can modify ``word``: "very old", "freshly caught"."""
    return stream.is_adjective(word) or infer_verb_form(word).tense == "past"


def _is_plain_adjective(stream: TokenStream, word: str) -> bool:
    return stream.is_adjective(word) and not find_verb_form(word)


def _read_words(stream: TokenStream, phrase: NounPhrase, context: VerbContext) -> list[str]:
    """Read the modifiers and the head. A known multi-word name is one item."""
    words: list[str] = []
    while phrase.number is None and (token := stream.peek_token()):
        has_head = bool(words) and not is_modifier(stream, words[-1])
        length = stream.match_compound_name()
        if length and not (
            has_head and token.endswith("ing") and stream.is_animate_word(words[-1])
        ):
            token = stream.read_text(length)
        elif words and not has_head and _continues_modifiers(stream, phrase, words[-1]):
            if stream.read_text() == "or":
                stream.ignore_text(f"or {stream.read_text()}")
            continue
        elif (
            not has_head and stream.is_adverb(token) and _is_gradable(stream, stream.peek_token(1))
        ):
            stream.ignore_text(stream.read_text())
            continue
        elif not has_head and (
            (token == "not" and _is_plain_adjective(stream, stream.peek_token(1)))
            or (words and token == "one")
        ):
            stream.read_text()
        elif (
            not stream.is_content_word(token)
            or (words and starts_predicate(stream, words[-1], phrase.determiner, context))
            or (has_head and is_postmodifier(stream))
        ):
            break
        else:
            stream.read_text()
        if not stream.is_vocabulary_name(token):
            token, phrase.number = split_number(token)
        words.append(token)
    return words


def _continues_modifiers(stream: TokenStream, phrase: NounPhrase, previous_word: str) -> bool:
    """Return whether the cursor is at a conjunction between adjectives: "black and white"."""
    if stream.peek_token() not in (",", "and", "or"):
        return False
    next_word = stream.peek_token(2 if stream.peek_text(2) == ", and" else 1)
    if is_color(previous_word) and not phrase.determiner:
        return is_color(next_word) or next_word in classes.COLOR_SHADES
    return stream.is_adjective(next_word)


def _assign_words(stream: TokenStream, phrase: NounPhrase, words: list[str]) -> None:
    """Split ``words`` into the name and the modifiers of ``phrase``."""
    *modifiers, head = words
    if head in ("one", "ones", "thing", "things", "object", "objects"):
        add_modifiers(stream, phrase, modifiers)
        return
    follows_in = stream.peek_token(-len(words) - 1) in ("in", "wearing", "wears")
    if stream.is_adjective(head) and head not in classes.POSITIONS:
        phrase.is_adjectival = not stream.is_noun(head) or (is_color(head) and follows_in)
    if phrase.is_adjectival:
        add_modifiers(stream, phrase, words)
        return
    singular = stream.singularize_name(head)
    phrase.is_plural = singular != head
    name_words: list[str] = []
    attributes = []
    for word in modifiers:
        if word in ("covered", "filled", "capped", "lined") and name_words:
            attributes.append(f"{name_words.pop()}-{word}")  # "snow covered"
        elif word == "lying-down":
            attributes.append("lying down")
        elif _is_attribute(stream, word, singular) or (
            phrase.number is not None and word in load_lexicon().attributes.entries
        ):
            attributes.append(word)
        else:
            name_words.append(word)
    phrase.entity = phrase.entity._replace(name=" ".join([*name_words, singular]))
    add_modifiers(stream, phrase, attributes)


def _is_attribute(stream: TokenStream, word: str, head: str) -> bool:
    """Return whether ``word`` describes ``head`` and is not part of a compound name."""
    if infer_verb_form(word).tense == "present_participle":
        is_state = word in _STATE_PARTICIPLES or word in load_lexicon().attributes.entries
        return is_animate(head) or (
            is_state and get_category(head) not in ("clothing", "background")
        )
    # The "back" of "back door" is not a position in the image.
    is_part_name = word in ("front", "back") and not is_animate(head)
    return word == "not" or (stream.is_adjective(word) and not is_part_name)
