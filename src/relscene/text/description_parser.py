"""The parser for free-form queries: noun phrases, sentences, questions and triplets."""

import re
import reprlib
from collections.abc import Sequence

from relscene.errors import UsageError
from relscene.structures.description import Constraint, Description, Entity
from relscene.structures.vocabulary import Vocabulary, normalize_name
from relscene.text import word_classes as classes
from relscene.text.clauses import ClauseParser
from relscene.text.description_builder import DescriptionBuilder
from relscene.text.description_format import format_description
from relscene.text.noun_phrases import NounPhrase, parse_noun_phrase
from relscene.text.phrase_boundaries import has_object_gap
from relscene.text.predicate_phrases import PredicatePhrase, parse_predicate
from relscene.text.query_parser import (
    Queries,
    check_length,
    parse_pattern,
    remove_scores,
    split_segments,
)
from relscene.text.token_stream import TokenStream, tokenize_text
from relscene.text.verbs import find_verb_form

__all__ = ["format_description", "parse_description"]

_EMPTY_VOCABULARY = Vocabulary((), ())
_REQUEST_PREFIX = re.compile(
    r"(?:please )?(?:(?:can|could|do) you |i (?:want|need) (?:to )?|i am (?=looking for))?"
    r"(?:(?:find|show|give|get) me |(?:find|locate|see|search for|looking for|point to) "
    r"|show (?=the |all |an? ))?"
    r"(?:where (?:is|are|was|were) |(?:is|are) there |there (?:is|are) )?"
)
_ATTRIBUTE_QUESTION = re.compile(r"(how many|what (?:colou?r|kind of|type of))(?: is| are)? ")


def parse_description(query: Queries, vocabulary: Vocabulary | None = None) -> Description:
    """Parse text, a (subject, predicate, object) or a list of those.

    ``vocabulary`` has names to recognize besides the built-in ones. Raises UsageError only for a
    query that is empty, of another type, or longer than ``MAX_LENGTH`` characters.
    """
    if isinstance(query, str) and not set(tokenize_text(check_length(query))) - {",", "."}:
        raise UsageError(f"the query {query!r} is empty; describe an object, such as 'a red car'")
    return _QueryParser(vocabulary or _EMPTY_VOCABULARY).parse_query(query)


class _QueryParser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._builder = DescriptionBuilder()
        self._clause_parser = ClauseParser(self._builder)

    def parse_query(self, query: Queries) -> Description:
        segments = split_segments(query)
        if self._is_triplet(segments, is_text=isinstance(query, str)):
            items: Sequence[object] = [segments]
        else:
            items = [query] if isinstance(query, str) else segments
        texts = [self._parse_item(item) for item in items]
        text = query if isinstance(query, str) else check_length(", ".join(texts))
        if not self._builder.phrases:
            # "at night" has no object with a box, but an image can still be compared with it.
            name = " ".join(self._builder.ignored_words).rpartition("at ")[2]
            return Description(text, (Entity(name or None),))
        description = self._builder.build_description(text)
        if (
            not description.constraints
            and len(text.split()) == 3
            and not re.search("[a-zA-Z]", text)
        ):
            return self._parse_by_word_order(description)
        return description

    def _parse_by_word_order(self, description: Description) -> Description:
        """Read three words of another script as a triplet, if they form one."""
        try:
            pattern = parse_pattern(description.text, self._vocabulary)
        except UsageError:
            return description
        constraints = tuple(Constraint(*edge) for edge in pattern.edges)
        return Description(description.text, tuple(map(Entity, pattern.nodes)), constraints)

    def _create_stream(self, text: str) -> TokenStream:
        return TokenStream(tokenize_text(text), self._vocabulary, self._builder.ignored_words)

    def _is_triplet(self, segments: Sequence[object], *, is_text: bool) -> bool:
        """Return whether ``segments`` are the three terms of one triplet and not three queries."""
        if len(segments) != 3 or not all(isinstance(term, str | None) for term in segments):
            return False
        first, middle, last = (str(term or "?") for term in segments)
        stream = TokenStream(tokenize_text(middle), self._vocabulary, [])
        if is_text:
            is_short = max(len(first.split()), len(last.split())) <= 3
            return is_short and parse_predicate(stream) is not None and not stream.peek_token()
        if parse_predicate(stream):
            return not stream.peek_token() or len(first.split()) < 3
        return len(stream.tokens) < 3 and not any(map(stream.is_object_name, stream.tokens))

    def _parse_item(self, item: object) -> str:
        """Parse one text or one triplet, and return it as text."""
        if isinstance(item, str) and item.strip():
            self._parse_text(check_length(item))
            return item
        if isinstance(item, Sequence) and not isinstance(item, str) and len(item) == 3:
            terms = ["?" if term is None else term for term in item]
            if all(isinstance(term, str) and tokenize_text(check_length(term)) for term in terms):
                self._parse_terms(*terms)
                return " ".join(terms)
        raise UsageError(
            f"cannot read {reprlib.repr(item)}: expected non-empty text, or a (subject, predicate, "
            "object) of non-empty strings with ? or None as a wildcard"
        )

    def _parse_text(self, text: str) -> None:
        text = re.sub(r"(?m)^\(\d+ more relations?;.*$", "", remove_scores(text))
        stream = self._create_stream(text)
        if prefix := _REQUEST_PREFIX.match(" ".join(stream.tokens)):
            del stream.tokens[: len(prefix[0].split())]
        if question := _ATTRIBUTE_QUESTION.match(" ".join(stream.tokens)):
            stream.ignore_text(question[1])
            del stream.tokens[: len(question[0].split())]
        self._clause_parser.parse_tokens(stream, self._read_question_prefix(stream))

    def _read_question_prefix(self, stream: TokenStream) -> NounPhrase | None:
        """Undo the inversion of a question. Return the object that it asks for, if any."""
        auxiliaries = classes.COPULAS | classes.DO_FORMS
        first_word = stream.peek_token()
        if first_word not in classes.QUESTION_WORDS | auxiliaries:
            return None
        if len(stream.tokens) > 1 and stream.tokens[-1] == "?":
            stream.tokens.pop()
        if stream.accept_token(auxiliaries):
            return None
        gap = parse_noun_phrase(stream, "singular")
        if gap and stream.accept_token(auxiliaries):
            word = stream.peek_token()
            is_subject = word in classes.DETERMINERS | classes.PRONOUNS or (
                stream.is_noun(word) and not find_verb_form(word)
            )
            if is_subject and has_object_gap(stream):
                return self._builder.add_phrase(gap)
            if is_subject and not gap.entity.name:
                return None  # "who is the man on the left?"
        stream.index = 0
        return None

    def _parse_terms(self, subject: str, predicate: str, target: str) -> None:
        stream = self._create_stream(predicate)
        phrase = parse_predicate(stream)
        if phrase is None or stream.peek_token() or not (phrase.name or phrase.is_wildcard):
            phrase = PredicatePhrase(normalize_name(predicate))
        self._clause_parser.add_triplet(
            stream, self._parse_noun(subject), phrase, self._parse_noun(target)
        )

    def _parse_noun(self, term: str) -> NounPhrase:
        """Parse a subject or an object. A term that is not one noun phrase is kept as a name."""
        stream = self._create_stream(term)
        phrase = parse_noun_phrase(stream, "none")
        if phrase is None or stream.peek_token():
            return NounPhrase(Entity(normalize_name(term)))
        return phrase
