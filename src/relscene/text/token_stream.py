"""The tokens of a query, with a cursor and word-class lookups."""

import re
from collections.abc import Container
from functools import cache, lru_cache

from relscene.structures.vocabulary import Vocabulary, normalize_name
from relscene.text import word_classes as classes
from relscene.text.inflection import find_noun, singularize_noun
from relscene.text.lexicon import load_lexicon
from relscene.text.verbs import find_verb_form

MAX_NAME_WORDS = 5
_TOKEN = re.compile(
    r"\?\.\d+|'s\b|[^\W_]+(?:[-'](?!s\b)[^\W_]+)*(?:\.\d{1,6}\b)?|[?*,.\u2600-\u27bf\U0001f300-\U0001faff]"
)
_REWRITES = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[\u2018\u2019`]", "'"),
        (r"\b(?:can ?not|can't|won't)\b", "not"),
        (r"\b(is|are|was|were|does|do|did|has|have) ?n'?t\b", r"\1 not"),
        (r"\b(what|who|that|there|where|it|he|she) ?'s\b", r"\1 is"),
        (r"'re\b", " are"),
        (r"(?<=\ws)'(?= \w)", " 's"),
        (r"(?<=\w)\?+(?!\.\d)|[!;:]", " . "),
        (r"\?+", " ?"),
        (r"&|\bas well as\b", " and "),
        (r"\bw/o\b", "without"),
        (r"\bw/", "with "),
        (r"(?<=\w)/(?=\w)", " or "),
        (r"\bno[ -]one\b", "nobody"),
        (r"\bnon-", "not "),
        (r"\b(left|right)[ -](?:most)\b", r"\1most"),
        (r"\b(left|right)[ -]hand (?=side|corner)", r"\1 "),
        (r"\b(top|bottom|upper|lower)-(left|right)\b", r"\1 \2"),
        (r"\b(close|upside)[ ](up|down)\b", r"\1-\2"),
        (r"\b(middle) (aged|eastern)\b", r"\1-\2"),
        (r"\bt shirt", "t-shirt"),
        (r"\b(\w+) (haired|sleeved|skinned|shaped|eyed|handed)\b", r"\1-\2"),
        (r"\b(horse(?= drawn)|(?:knee|waist)(?= deep)) ", r"\1-"),
        (r"[ -]colou?red\b(?<!multi.colored)(?<!ly colored)", ""),
        (r"-and-", " and "),
        # An attribute in a printed graph.
        (r"(?<!\d )\blying down (?=(?:[\w-]+ ){0,3}[\w-]+\.\d)", "lying-down "),
        (r"\bneither\b([^,.]*)\bnor\b", r"no\1and no"),
        (r"\b(side|face|hand|back) (by|to|in) \1\b", r"\1-\2-\1"),
        (r"\bat least\b", ""),
        (r"\b(?<!each )others\b(?! ?')|\bother(?= (?:is|are|[,.]))", "another"),
    )
)


def tokenize_text(text: str) -> list[str]:
    """Return the lowercase words, wildcards and punctuation of ``text``. "." ends a sentence."""
    text = " . ".join(map(normalize_name, text.splitlines()))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _TOKEN.findall(text)


def split_number(token: str) -> tuple[str, int | None]:
    """Return ("person", 2) for "person.2", and (``token``, None) for any other token."""
    word, _, number = token.rpartition(".")
    return (word, int(number)) if word and number.isdecimal() else (token, None)


@lru_cache(maxsize=8192)
def get_category(name: str) -> str | None:
    """Return the lexicon's category of the object ``name``, or else of its last word."""
    objects = load_lexicon().objects
    if name in classes.PERSON_NOUNS - {"fan", "pitcher"}:
        return "person"
    if name in classes.ANIMAL_NOUNS:
        return "animal"
    if name in classes.SCENE_NOUNS:
        return "background"
    if covered_names := objects.find_covered_names(name):
        return objects.entries[covered_names[0]].category
    if " " in name:
        return get_category(name.rpartition(" ")[2])
    if name.endswith(("man", "person", "girl", "boy")):
        return "person"
    return "clothing" if name.endswith(("shirt", "suit", "wear", "coat", "gear")) else None


def is_animate(name: str) -> bool:
    """Return whether ``name`` denotes a person or an animal."""
    return get_category(name) in ("person", "animal")


def is_color(word: str) -> bool:
    """Return whether ``word`` names a color."""
    return word in _get_colors()


@cache
def _get_colors() -> frozenset[str]:
    index = load_lexicon().attributes
    names = (
        word for word, name in index.synonyms.items() if index.entries[name].category == "color"
    )
    return classes.EXTRA_COLORS.union(names)


class TokenStream:
    """A cursor over ``tokens`` that also collects the words that the parser ignores."""

    def __init__(self, tokens: list[str], vocabulary: Vocabulary, ignored_words: list[str]) -> None:
        self.tokens, self.vocabulary, self.ignored_words = tokens, vocabulary, ignored_words
        self.index = 0

    def peek_token(self, offset: int = 0) -> str:
        """Return the token ``offset`` after the cursor, or "" outside the text."""
        index = self.index + offset
        return self.tokens[index] if 0 <= index < len(self.tokens) else ""

    def peek_text(self, length: int, offset: int = 0) -> str:
        """Return at most ``length`` tokens from ``offset``, joined by spaces."""
        start = self.index + offset
        return " ".join(self.tokens[start : start + length])

    def read_text(self, length: int = 1) -> str:
        """Advance by ``length`` tokens and return them."""
        text = self.peek_text(length)
        self.index += length
        return text

    def accept_token(self, candidates: Container[str]) -> str:
        """Read and return the next token if it is in ``candidates``, else return ""."""
        return self.read_text() if self.peek_token() and self.peek_token() in candidates else ""

    def list_phrase_lengths(self) -> range:
        """Return the lengths that a multi-word name at the cursor can have, longest first."""
        return range(min(MAX_NAME_WORDS, len(self.tokens) - self.index), 1, -1)

    def ignore_text(self, text: str) -> None:
        """Record that no field represents ``text``, unless it is a filler word."""
        if text and text not in classes.FILLER_WORDS:
            self.ignored_words.append(text)

    def match_compound_name(self) -> int:
        """Return the token count of the longest multi-word object name at the cursor, or 0."""
        for length in self.list_phrase_lengths():
            text = self.peek_text(length)
            if self.is_object_name(split_number(text)[0]) or self.is_vocabulary_name(text):
                return length
        return 0

    def is_vocabulary_name(self, name: str) -> bool:
        """Return whether the vocabulary has the object ``name`` in this spelling."""
        index = self.vocabulary.find_object(name)
        return index is not None and normalize_name(self.vocabulary.objects[index]) == name

    def is_object_name(self, name: str) -> bool:
        """Return whether the lexicon or the vocabulary has ``name``, singular or plural."""
        return _is_lexicon_name(name) or find_noun(name, self.vocabulary) is not None

    def is_noun(self, word: str) -> bool:
        """Return whether ``word`` is known to have a use as a noun."""
        singular = self.singularize_name(word)
        return (
            singular in classes.EXTRA_NOUNS
            or bool(get_category(singular))
            or self.is_object_name(word)
        )

    def is_adjective(self, word: str) -> bool:
        """Return whether ``word`` has a use as an attribute, a size or a position."""
        return (
            word in load_lexicon().attributes.synonyms
            or word in _ADJECTIVES
            or (
                word.endswith(
                    ("ed", "ful", "less", "ous", "ish", "ible", "able", "-hair", "-like", "-deep")
                )
                and not (self.is_noun(word) or word.endswith("eed"))
            )
        )

    def is_adverb(self, word: str) -> bool:
        """Return whether ``word`` is an adverb and not also a known noun or adjective."""
        is_candidate = word in classes.ADVERBS or (word.endswith("ly") and len(word) > 4)
        return is_candidate and not self.is_noun(word) and not self.is_adjective(word)

    def is_content_word(self, word: str) -> bool:
        """Return whether ``word`` can be a modifier or the head of a noun phrase."""
        return not (
            word in classes.FUNCTION_WORDS or word in classes.COUNTS or self.is_adverb(word)
        )

    def is_animate_word(self, word: str) -> bool:
        """Return whether ``word``, singular or plural, denotes a person or an animal."""
        return is_animate(self.singularize_name(word))

    def is_plural_word(self, word: str) -> bool:
        """Return whether ``word`` is a plural noun, including one such as "jeans"."""
        if _singularize_name(word) != word:
            return not self.is_unambiguous_verb(word)
        return word.endswith("s") and not word.endswith(("ss", "us")) and self.is_object_name(word)

    def is_unambiguous_verb(self, word: str) -> bool:
        """Return whether ``word`` is a built-in verb with no use as a noun or an adjective."""
        return bool(find_verb_form(word)) and not self.is_noun(word) and not self.is_adjective(word)

    def singularize_name(self, name: str) -> str:
        """Return ``name`` in the singular. A name that is itself plural ("jeans") is kept."""
        return (
            name if name != "people" and self.is_vocabulary_name(name) else _singularize_name(name)
        )


_ADJECTIVES = frozenset().union(
    classes.ADJECTIVES,
    classes.SENSITIVE_ADJECTIVES,
    classes.EXTRA_COLORS,
    classes.COMPARATIVES,
    classes.SIZES,
    classes.POSITIONS.keys() - {"distance"},
)


@lru_cache(maxsize=8192)
def _is_lexicon_name(name: str) -> bool:
    return bool(load_lexicon().objects.find_covered_names(name))


@lru_cache(maxsize=8192)
def _singularize_name(name: str) -> str:
    objects = load_lexicon().objects
    prefix, separator, last_word = name.rpartition(" ")

    def is_known(word: str) -> bool:
        return word in objects.synonyms or prefix + separator + word in objects.synonyms

    singular = prefix + separator + singularize_noun(last_word, is_known)
    if name.endswith("s") and (name in objects.hyponyms or name in objects.synonyms):
        # "glasses" is not the plural of "glass", while "shoes" is the plural of "shoe".
        if name in objects.hyponyms or objects.synonyms.get(singular) != objects.synonyms[name]:
            return name
    elif prefix and _singularize_name(last_word) == last_word:
        return name
    return singular
