"""Parsing of one predicate: auxiliaries, negation, a verb and a preposition."""

from dataclasses import dataclass

from relscene.structures.description import Position
from relscene.structures.vocabulary import get_predicate_phrase, normalize_name
from relscene.text import word_classes as classes
from relscene.text.lexicon import load_lexicon
from relscene.text.phrase_boundaries import is_modifier_or_noun
from relscene.text.token_stream import TokenStream, split_number
from relscene.text.verbs import (
    CATENATIVE_VERBS,
    INTRANSITIVE_VERBS,
    STATIVE_VERBS,
    Verb,
    find_verb_form,
    infer_verb_form,
)

_HAVE_FORMS = ("has", "have", "had", "having")
_POSITION_PREPOSITIONS = ("on", "in", "at", "to", "near", "toward", "towards", "from")


@dataclass
class PredicatePhrase:
    """A verb, a preposition or both. With neither, it is a copula or a wildcard."""

    verb: str = ""  # a present participle, a stative past participle, or "has"
    preposition: str = ""
    is_negated: bool = False
    is_finite: bool = False
    is_singular: bool = False  # the finite verb agrees with one subject
    is_passive: bool = False  # the object is the agent: "chased by"
    is_wildcard: bool = False

    @property
    def name(self) -> str | None:
        """The predicate of a constraint."""
        return f"{self.verb} {self.preposition}".strip() or None


def parse_predicate(stream: TokenStream) -> PredicatePhrase | None:
    """Read the predicate at the cursor. If there is none, return None and consume nothing."""
    start = stream.index
    phrase = PredicatePhrase()
    if stream.accept_token(["?", "*"]):
        return PredicatePhrase(is_finite=True, is_wildcard=True)
    if _read_vocabulary_predicate(stream, phrase):
        return phrase
    has_copula = _read_auxiliaries(stream, phrase)
    if not _read_vocabulary_predicate(stream, phrase):
        _read_verb(stream, phrase, has_copula=has_copula)
        # In "riding without a helmet", the negation does not apply to the verb.
        if not phrase.is_passive and not (phrase.verb and stream.peek_token() == "without"):
            phrase.preposition = _read_preposition(stream, has_verb=bool(phrase.verb))
    if phrase.preposition in ("without", "except"):
        phrase.preposition, phrase.is_negated = "with", not phrase.is_negated
    if phrase.verb == "dressed" and stream.peek_token() in ("as", "like"):
        phrase.preposition = stream.read_text()
    elif phrase.verb == "dressed" and phrase.preposition == "in":
        phrase.verb, phrase.preposition = "wearing", ""
    return phrase if stream.index > start else None


def match_position(stream: TokenStream) -> tuple[list[Position], int]:
    """Return the positions and the token count of a phrase such as "on the left", or ([], 0)."""
    if stream.peek_token() not in _POSITION_PREPOSITIONS:
        return [], 0
    offset = 1
    while stream.peek_token(offset) in ("the", "far", "very"):
        offset += 1
    positions = []
    while position := classes.POSITIONS.get(stream.peek_token(offset)):
        positions.append(position)
        offset += 1
    offset += stream.peek_token(offset) in ("side", "corner", "half", "edge")
    next_word = stream.peek_token(offset)
    if next_word == "of":
        offset += 2 if stream.peek_token(offset + 1) in ("the", "this") else 1
        if stream.peek_token(offset) not in classes.IMAGE_NOUNS:
            return [], 0
        offset += 1
    elif stream.is_content_word(next_word) and not find_verb_form(next_word):
        return [], 0  # "on the left table"
    return (positions, offset) if positions else ([], 0)


def _read_vocabulary_predicate(stream: TokenStream, phrase: PredicatePhrase) -> bool:
    """Read a predicate of the vocabulary that the grammar would not produce: "taller than"."""
    for length in (*stream.list_phrase_lengths(), 1):
        text = stream.peek_text(length)
        index = stream.vocabulary.find_predicate(text)
        if index is None or normalize_name(stream.vocabulary.predicates[index]) != text:
            continue
        first_word, *other_words = text.split()
        is_verb = find_verb_form(first_word) or first_word in _HAVE_FORMS
        is_regular = (is_verb or first_word in classes.SIMPLE_PREPOSITIONS) and all(
            word in classes.FUNCTION_WORDS for word in other_words
        )
        if is_regular or text in classes.COMPOUND_PREPOSITIONS or first_word.endswith("ing"):
            return False
        phrase.verb, phrase.is_finite = get_predicate_phrase(stream.read_text(length)), True
        return True
    return False


def _read_auxiliaries(stream: TokenStream, phrase: PredicatePhrase) -> bool:
    """Read the words before the main verb, and return whether a copula is among them."""
    has_copula = False
    while word := stream.peek_token():
        next_word = stream.peek_token(1)
        next_verb = find_verb_form(next_word)
        is_base_next = next_word == "be" or (next_verb is not None and next_verb.tense == "base")
        if word in classes.NEGATIONS:
            phrase.is_negated = True
        elif (
            word in classes.COPULAS
            or (word in classes.MODALS and (word != "can" or is_base_next))
            or (word in classes.DO_FORMS and next_word in classes.NEGATIONS)
            or (word in _HAVE_FORMS and _is_perfect(stream))
            or (word in ("get", "gets", "getting") and next_word.endswith("ed"))
        ):
            has_copula |= word in classes.COPULAS or word.startswith("get")
            phrase.is_finite |= not word.endswith("ing")
            phrase.is_singular |= word in ("is", "was", "does", "has")
        elif word == "to" and is_base_next and _is_infinitive(stream):
            pass
        elif stream.is_adverb(word) and (has_copula or next_verb):
            stream.ignore_text(word)
        elif (length := _match_catenative(stream)) > 0:
            stream.ignore_text(stream.read_text(length - 1))
            phrase.is_finite |= not word.endswith("ing")
        else:
            break
        stream.read_text()
    return has_copula


def _is_perfect(stream: TokenStream) -> bool:
    next_word = stream.peek_token(1)
    verb = find_verb_form(next_word)
    is_past = verb is not None and verb.tense == "past"
    return next_word in ("been", "not") or (
        is_past and not stream.is_content_word(stream.peek_token(2))
    )


def _is_infinitive(stream: TokenStream, offset: int = 0) -> bool:
    """Return whether "to" at ``offset`` precedes a verb and not a noun, as in "to shore"."""
    word = stream.peek_token(offset + 1)
    verb = find_verb_form(word)
    if stream.peek_token(offset) != "to" or not (word == "be" or (verb and verb.tense == "base")):
        return False
    follows_catenative = offset > 0 and not stream.peek_token().startswith(("go", "get"))
    precedes_object = stream.peek_token(offset + 2) in classes.DETERMINERS
    return follows_catenative or precedes_object or not stream.is_object_name(word)


def _match_catenative(stream: TokenStream) -> int:
    """Return the token count of a prefix such as "trying to" or "getting ready to", or 0."""
    word = stream.peek_token()
    verb = find_verb_form(word)
    if word in ("about", "ready") or (verb and verb.base in CATENATIVE_VERBS):
        offset = 2 if stream.peek_token(1) == "ready" else 1
        if _is_infinitive(stream, offset):
            return offset + 1
    return 0


def _read_verb(stream: TokenStream, phrase: PredicatePhrase, *, has_copula: bool) -> None:
    word = stream.peek_token()
    if stream.accept_token(_HAVE_FORMS):
        phrase.verb, phrase.is_finite = "has", word != "having"
        return
    verb = infer_verb_form(word)
    if not _is_verb(stream, verb, has_copula=has_copula):
        return
    stream.read_text()
    phrase.verb = verb.participle
    if verb.tense in ("base", "third_person"):
        phrase.is_finite, phrase.is_singular = True, verb.tense == "third_person"
    is_participle = verb.tense == "past" or (verb.tense == "base" and has_copula)
    is_before_agent = stream.peek_token() == "by" and word not in ("parked", "surrounded")
    if verb.base in INTRANSITIVE_VERBS and not (has_copula and word in ("walked", "flown")):
        return
    if is_before_agent and (is_participle or word in ("hit", "cut", "read")):
        stream.read_text()
        phrase.is_passive = True
    elif is_participle and (has_copula or verb.base in STATIVE_VERBS or not verb.base):
        is_active = stream.peek_token() in classes.DETERMINERS or stream.is_content_word(
            stream.peek_token()
        )
        phrase.verb = verb.participle if is_active else word
    elif verb.base == "park" and stream.peek_token() in classes.SIMPLE_PREPOSITIONS:
        phrase.verb = "parked"
    elif verb.base == "attach" and stream.peek_token() == "to":
        phrase.verb = "attached"
    if stream.peek_text(2) == "hands with":
        phrase.verb += f" {stream.read_text()}"


def _is_verb(stream: TokenStream, verb: Verb, *, has_copula: bool) -> bool:
    word, next_word = stream.peek_token(), stream.peek_token(1)
    if word in classes.DO_FORMS:
        return True
    if not stream.is_content_word(word) or split_number(word)[1] is not None:
        return False
    if stream.peek_text(2) in classes.COMPOUND_PREPOSITIONS:
        return False
    if verb.tense == "present_participle":
        return bool(verb.base) or not stream.is_noun(word)
    precedes_function_word = next_word in classes.SIMPLE_PREPOSITIONS | classes.DETERMINERS
    if word in load_lexicon().attributes.synonyms and not precedes_function_word:
        return False  # "the door is open"
    if verb.tense == "past":
        return bool(verb.base) or not stream.is_noun(word)
    if has_copula:
        return word in ("hit", "cut", "set", "put", "read")
    has_agreement = verb.tense == "third_person" or stream.is_plural_word(stream.peek_token(-1))
    is_unknown = not (stream.is_noun(word) or stream.is_adjective(word))
    return bool(find_verb_form(word)) or (has_agreement and is_unknown)


def _match_preposition(stream: TokenStream) -> tuple[str, int]:
    if match_position(stream)[1] or _is_infinitive(stream) or _match_catenative(stream):
        return "", 0
    for length in (*stream.list_phrase_lengths(), 1):
        if preposition := classes.COMPOUND_PREPOSITIONS.get(stream.peek_text(length)):
            return preposition, length
    word = stream.peek_token()
    if stream.peek_token(1) == "than":
        return stream.peek_text(2), 2
    return (word, 1) if word in classes.SIMPLE_PREPOSITIONS else ("", 0)


def _read_preposition(stream: TokenStream, *, has_verb: bool) -> str:
    """Read a preposition. Adverbs and particles before it are ignored: "sitting down on"."""
    while True:
        preposition, length = _match_preposition(stream)
        word, next_word = stream.peek_token(), stream.peek_token(1)
        is_adverb = stream.is_adverb(word) or word in ("high", "low", "back", "close", "alone")
        is_particle = word in classes.PARTICLES or word in ("outside", "inside")
        if length > 1 or not (is_particle or (has_verb and is_adverb)):
            break
        is_before_adverb = stream.is_adverb(next_word) and not is_modifier_or_noun(stream, 2)
        if next_word not in classes.SIMPLE_PREPOSITIONS and not is_before_adverb:
            break
        stream.ignore_text(stream.read_text())
    stream.read_text(length)
    # "in the middle of the street" is read as "in the street".
    offset = int(stream.peek_token() in ("the", "a", "one", "both", "either", "each"))
    is_region = stream.peek_token(offset).removesuffix("s") in classes.REGION_NOUNS
    if preposition and is_region and stream.peek_token(offset + 1) == "of":
        stream.ignore_text(stream.read_text(offset + 2).split()[offset])
    return preposition
