"""Disambiguation of words that can be a noun or a verb, which decides where a noun phrase ends."""

from itertools import pairwise
from typing import Literal

from relscene.text import word_classes as classes
from relscene.text.token_stream import TokenStream, get_category, is_color, split_number
from relscene.text.verbs import INTRANSITIVE_VERBS, Verb, find_verb_form, infer_verb_form

# The number of the finite verb that the clause still lacks.
type VerbContext = Literal["none", "singular", "plural"]


def is_modifier(stream: TokenStream, word: str) -> bool:
    """Return whether ``word`` is expected to precede the head of its noun phrase."""
    is_participle = infer_verb_form(word).tense == "present_participle" and not stream.is_noun(word)
    return word == "not" or is_participle or (stream.is_adjective(word) and word != "top")


def is_modifier_or_noun(stream: TokenStream, offset: int) -> bool:
    """Return whether the token at ``offset`` is a content word and not a built-in verb."""
    word = stream.peek_token(offset)
    return stream.is_content_word(word) and not find_verb_form(word)


def is_postmodifier(stream: TokenStream) -> bool:
    """Return whether the cursor is at an adjective that follows the head: "a dog asleep"."""
    word = stream.peek_token()
    return (
        not is_modifier_or_noun(stream, 1)
        and stream.is_adjective(word)
        and not stream.is_noun(word)
    )


def is_participle_modifier(stream: TokenStream) -> bool:
    """Return whether the participle at the cursor starts a noun phrase, as in "sleeping cat"."""
    word, next_word = stream.peek_token(), stream.peek_token(1)
    verb = infer_verb_form(word)
    if not stream.is_content_word(next_word):
        return False
    if verb.tense == "present_participle":
        return (
            bool(stream.match_compound_name()) or verb.base in INTRANSITIVE_VERBS or not verb.base
        )
    return verb.tense == "past"


def starts_noun_phrase(stream: TokenStream, connector: str, *, has_subject: bool) -> bool:
    """Return whether the token after ``connector`` starts a noun phrase and not a predicate."""
    word, next_word = stream.peek_token(), stream.peek_token(1)
    if word in ("?", "*"):
        return bool(connector)
    if not connector or connector == "that":
        return False
    if stream.match_compound_name() and not (has_subject and word.endswith("ing")):
        return True
    if word == "not":
        return not has_subject and stream.is_adjective(next_word)
    if not stream.is_content_word(word) or next_word in classes.DETERMINERS:
        return False
    tense = infer_verb_form(word).tense
    if tense in ("past", "present_participle") and is_participle_modifier(stream):
        return connector == "." or tense == "past"
    if tense == "present_participle":
        return stream.is_noun(word) and (
            not find_verb_form(word) or not is_modifier_or_noun(stream, 1)
        )
    if connector == "." or stream.is_object_name(word):
        return not stream.is_unambiguous_verb(word) or not next_word
    return not find_verb_form(word) and tense != "past"


def starts_second_verb(stream: TokenStream) -> bool:
    """Return whether a verb, and not an object, follows a verb: "stands holding a cup"."""
    word = stream.peek_token()
    verb = find_verb_form(word)
    if not verb or stream.is_object_name(word) or stream.match_compound_name():
        return False
    if verb.tense == "present_participle":
        return not is_participle_modifier(stream)
    if verb.tense == "past":
        return not is_modifier_or_noun(stream, 1) and not stream.is_noun(word)
    return verb.tense == "third_person" and stream.is_unambiguous_verb(word)


def has_object_gap(stream: TokenStream) -> bool:
    """Return whether a predicate after the cursor lacks its object: "the man is sitting on"."""
    words = [token for token in stream.tokens[stream.index :] if token != "."]
    if words and words[-1] in classes.SIMPLE_PREPOSITIONS:
        return True
    for word, next_word in pairwise([*words, ""]):
        verb = infer_verb_form(word)
        is_verb = word == "have" or find_verb_form(word) or verb.tense == "present_participle"
        if is_verb and verb.base not in INTRANSITIVE_VERBS and not stream.is_object_name(word):
            return not next_word or next_word in classes.SIMPLE_PREPOSITIONS
    return False


def starts_predicate(
    stream: TokenStream, previous_word: str, determiner: str, context: VerbContext
) -> bool:
    """Return whether the content word at the cursor, after ``previous_word``, is not a noun."""
    word, next_word = stream.peek_token(), stream.peek_token(1)
    if split_number(word)[1] is not None:
        return False
    if word == "can" and stream.is_animate_word(previous_word) and find_verb_form(next_word):
        return True
    if next_word == "than" or stream.peek_text(2) in classes.COMPOUND_PREPOSITIONS:
        return True
    if word in ("about", "ready") and next_word == "to":
        return True
    verb = infer_verb_form(word)
    if is_modifier(stream, previous_word) and not stream.is_animate_word(previous_word):
        return _is_verb_after_modifier(stream, verb, previous_word, determiner)
    if verb.tense in ("present_participle", "past"):
        return _is_participle_after_noun(stream, verb, previous_word)
    return _is_finite_verb_after_noun(stream, verb, previous_word, determiner, context)


def _is_known_verb(stream: TokenStream) -> bool:
    word = stream.peek_token()
    return bool(find_verb_form(word)) or stream.vocabulary.find_predicate(word) is not None


def _precedes_object(stream: TokenStream) -> bool:
    next_word = stream.peek_token(1)
    return next_word in classes.DETERMINERS or next_word in ("?", "*", "something")


def _is_verb_after_modifier(
    stream: TokenStream, verb: Verb, modifier: str, determiner: str
) -> bool:
    """The modifier is the head in "a man in black holds a cup" and "an orange sits there"."""
    if not (stream.is_noun(modifier) or (is_color(modifier) and not determiner)):
        return False
    if not _is_known_verb(stream) or (verb.tense == "base" and not stream.peek_token(1)):
        return False
    precedes_word = stream.is_content_word(stream.peek_token(1))
    if stream.is_noun(stream.peek_token()):
        is_object = stream.is_object_name(stream.peek_token())
        return _precedes_object(stream) or not (is_object or determiner or precedes_word)
    if verb.tense == "past" or verb.base in INTRANSITIVE_VERBS:
        return not precedes_word
    return not (determiner and precedes_word)


def _is_participle_after_noun(stream: TokenStream, verb: Verb, noun: str) -> bool:
    next_word = stream.peek_token(1)
    if stream.is_noun(stream.peek_token()):
        is_actor = stream.is_animate_word(noun) or get_category(noun) in ("clothing", "vehicle")
        is_plausible = is_actor or stream.is_object_name(next_word)
        return _precedes_object(stream) or (_is_known_verb(stream) and is_plausible)
    if stream.is_animate_word(noun) or stream.is_plural_word(noun):
        return True
    if verb.tense == "past":
        return not is_modifier_or_noun(stream, 1)  # "snow covered hill"
    is_before_thing = stream.is_object_name(next_word) and not stream.is_animate_word(next_word)
    return not (verb.base in INTRANSITIVE_VERBS and is_before_thing)  # "roller skating rink"


def _is_finite_verb_after_noun(
    stream: TokenStream, verb: Verb, noun: str, determiner: str, context: VerbContext
) -> bool:
    word, next_word = stream.peek_token(), stream.peek_token(1)
    follows_animate, precedes_word = stream.is_animate_word(noun), stream.is_content_word(next_word)
    is_third_person = verb.tense == "third_person"
    if not _is_known_verb(stream):
        if is_third_person and not stream.is_object_name(word):
            return _precedes_object(stream) or (follows_animate and precedes_word)
        is_plural_subject = stream.is_plural_word(noun) and follows_animate and context != "none"
        return is_plural_subject and not (stream.is_noun(word) or stream.is_adjective(word))
    if _precedes_object(stream) or stream.is_plural_word(noun) or stream.is_unambiguous_verb(word):
        return True
    follows_clothing = get_category(noun) == "clothing"
    if is_third_person:
        is_singular = determiner in classes.INDEFINITE_DETERMINERS
        is_plausible = (
            follows_clothing
            or precedes_word
            or (verb.base in INTRANSITIVE_VERBS and next_word in classes.SIMPLE_PREPOSITIONS)
        )
        return is_singular or follows_animate or (context != "none" and is_plausible)
    if follows_animate and is_modifier_or_noun(stream, 1):
        return True  # "person watch tv"
    lengths = [*stream.list_phrase_lengths(), *[1] * precedes_word]
    indices = [stream.vocabulary.find_predicate(stream.peek_text(length)) for length in lengths]
    if not determiner and any(index is not None for index in indices):
        return True  # a triplet in the vocabulary's spelling: "car drive on road"
    if context == "plural":
        return follows_animate or follows_clothing or not stream.is_object_name(word)
    is_objectless = next_word in classes.SIMPLE_PREPOSITIONS or not next_word
    is_actor = get_category(noun) == "person" or (
        follows_animate and verb.base in INTRANSITIVE_VERBS
    )
    return context != "none" and is_objectless and is_actor
