"""Query validation, and the parser for queries that are only triplets over a closed vocabulary.

Every split of the text into subject, predicate and object is scored, and the best split is used.
``description_parser`` builds on this module for queries in any other form.
"""

import re
import reprlib
from collections.abc import Iterator, Sequence
from itertools import chain, combinations, dropwhile, pairwise
from typing import NamedTuple

from relscene.errors import UsageError
from relscene.structures.vocabulary import Vocabulary, get_predicate_phrase, normalize_name
from relscene.text.inflection import ARTICLES, LINKING_WORDS, PREPOSITIONS, find_noun, find_verb

MAX_LENGTH = 500  # characters in a query
MAX_WORDS = 24  # in one triplet
MAX_TRIPLETS = 5

# A triplet as text or as three terms, and one or more such triplets.
Query = str | Sequence[str | None]
Queries = Query | Sequence[Query]

WILDCARDS = frozenset("? * what who whom something someone somebody anything anyone".split())
_FUNCTION_WORDS = ARTICLES | LINKING_WORDS | WILDCARDS | PREPOSITIONS - {"of"}
_QUERY_PREFIX = re.compile(
    r"^(?:(?:find|show me|where is|where are|is there|are there|there is|there are) )?"
    r"(?:(?:an? )?(?:photo|picture|image)s? of )?"
)
_PUNCTUATION = "\"'`\u2018\u2019\u201c\u201d()[]<>.,;:!"
# Ignoring one of these words would change or negate the query.
_LOGICAL_OPERATOR = re.compile(r"\b(?:not|no|never|without|except|or|nor|\w+n['\u2019]t)(?![\w-])")
_KNOWN_SCORE, _PLAUSIBLE_SCORE = 3.0, 1.5  # of a known name; the minimum for one like "red car"


class Triplet(NamedTuple):
    """A parsed query. None is a wildcard."""

    subject: str | None
    predicate: str | None
    object: str | None

    def __str__(self) -> str:
        terms = self.subject, self.predicate and get_predicate_phrase(self.predicate), self.object
        return " ".join(term or "?" for term in terms)


class Edge(NamedTuple):
    """One triplet of a pattern. ``subject`` and ``object`` index the pattern's nodes."""

    subject: int
    predicate: str | None
    object: int


class Pattern(NamedTuple):
    """Triplets that may share nodes. Distinct nodes match distinct objects."""

    nodes: tuple[str | None, ...]
    edges: tuple[Edge, ...]

    @property
    def triplets(self) -> list[Triplet]:
        """The edges, with their nodes' names."""
        return [Triplet(self.nodes[s], predicate, self.nodes[o]) for s, predicate, o in self.edges]


class _Term(NamedTuple):
    name: str | None
    score: float  # how plausible the words are in this role
    number: int | None = None  # the 2 of person.2
    is_known: bool = False  # whether the vocabulary has the name


_Terms = tuple[_Term, _Term, _Term]


def parse_triplet(query: Query, vocabulary: Vocabulary) -> Triplet:
    """Parse one triplet from text of at most ``MAX_LENGTH`` characters, or from three terms.

    Names use the vocabulary's spelling if it has them, and the query's spelling otherwise.
    """
    triplets = parse_pattern(query, vocabulary).triplets
    if len(triplets) > 1:
        raise UsageError(f"expected one triplet, but {query!r} holds {len(triplets)}")
    return triplets[0]


def parse_pattern(query: Queries, vocabulary: Vocabulary) -> Pattern:
    """Parse triplets from text ("person riding horse, person wearing hat") or from a list.

    Equal names denote one node, and person.1 and person.2 denote two. Each unnumbered "?" is a
    separate node.
    """
    triplets = _Parser(vocabulary).parse_query(query)
    for term in chain.from_iterable(triplets):
        if term.name and not term.is_known and (word := _LOGICAL_OPERATOR.search(term.name)):
            raise UsageError(
                f'a query cannot use "{word[0]}": negation and alternatives are not supported, '
                "and every triplet must match"
            )
    if len(triplets) > MAX_TRIPLETS:
        raise UsageError(f"the query has {len(triplets)} triplets; the limit is {MAX_TRIPLETS}")
    nodes: dict[tuple[str | None, int], int] = {}

    def get_node_index(term: _Term, default_number: int) -> int:
        unnumbered = default_number if term.name else -len(nodes) - 1
        key = term.name, unnumbered if term.number is None else term.number
        return nodes.setdefault(key, len(nodes))

    edges = []
    for subject, predicate, target in triplets:
        if not (subject.name or predicate.name or target.name):
            raise UsageError("a triplet must name its subject, its predicate or its object")
        # "person next to person" denotes two nodes.
        is_same_name = subject.name == target.name
        start = get_node_index(subject, 2 if is_same_name and target.number == 1 else 1)
        end = get_node_index(
            target, 2 if is_same_name and nodes.get((subject.name, 1)) == start else 1
        )
        if start == end:
            raise UsageError(f"{subject.name or '?'}.{subject.number} cannot be related to itself")
        edges.append(Edge(start, predicate.name, end))
    return Pattern(tuple(name for name, _ in nodes), tuple(dict.fromkeys(edges)))


def split_segments(query: Queries) -> Sequence[Query | None]:
    """Return the items of a list, or the parts of text between commas, semicolons and newlines."""
    if isinstance(query, str):
        parts = re.split(r"[,;\n]", remove_scores(check_length(query)))
        segments: Sequence[Query | None] = [part for part in parts if _tokenize(part)]
    elif isinstance(query, Sequence) and not isinstance(query, bytes):
        segments = query
    else:
        raise _build_parse_error(query)
    if not segments or len(segments) > MAX_LENGTH:
        raise _build_parse_error(query)
    return segments


def remove_scores(text: str) -> str:
    """Remove the score that ends each line of a printed graph."""
    return re.sub(r"(?m)[ \t]\d\.\d+\s*$", "", text)


class _Parser:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def parse_query(self, query: Queries) -> list[_Terms]:
        segments = split_segments(query)
        texts = [check_length(p or "?") for p in segments if isinstance(p, str | None)]
        # In text, only the first must be complete: "man riding horse, wearing hat, holding cup".
        required = texts[:1] if isinstance(query, str) else texts
        parses = map(self._parse_sentence, map(_tokenize, required))
        if len(texts) == len(segments) == 3 and not all(parses):
            if "" in segments:
                raise _build_parse_error(query)
            return [self._parse_terms(texts)]
        triplets: list[_Terms] = []
        for segment in segments:
            if isinstance(segment, str):
                triplets += self._parse_clauses(segment, triplets[-1] if triplets else None)
            elif isinstance(segment, Sequence) and all(isinstance(p, str | None) for p in segment):
                triplets.append(
                    self._parse_terms([check_length("?" if p is None else p) for p in segment])
                )
            else:
                raise _build_parse_error(query)
        return triplets

    def _parse_terms(self, texts: list[str]) -> _Terms:
        """Parse an explicit (subject, predicate, object), in which any words are accepted."""
        words = [_tokenize(text) for text in texts]
        if len(words) != 3 or not all(words):
            raise _build_parse_error(tuple(texts))
        parsers = self._parse_noun, self._parse_verb, self._parse_noun
        subject, predicate, target = (
            parse_term(tokens) or _Term(" ".join(tokens), 0)
            for parse_term, tokens in zip(parsers, words, strict=True)
        )
        return subject, predicate, target

    def _parse_clauses(self, text: str, preceding: _Terms | None) -> list[_Terms]:
        """Parse "man riding horse and wearing hat" as two, "black and white cat on bed" as one."""
        for clauses in (re.split(r"(?i)(?:^|\s)(?:and|while|&)\s", text), [text]):
            triplets: list[_Terms] = []
            for words in filter(None, map(_tokenize, clauses)):
                previous = triplets[-1] if triplets else preceding
                terms = self._parse_sentence(words, previous and previous[0])
                if not (terms := terms or self._parse_extra_object(words, previous)):
                    break
                triplets.append(terms)
            else:
                if triplets:
                    return triplets
        raise _build_parse_error(text.strip())

    def _parse_extra_object(self, words: list[str], previous: _Terms | None) -> _Terms | None:
        """Parse another object for the previous triplet: "hat" in "man wearing shirt and hat"."""
        target = self._parse_noun(words)
        if previous and target and min(previous[2].score, target.score) > _PLAUSIBLE_SCORE:
            return previous[0], previous[1], target
        return None

    def _parse_sentence(
        self, words: list[str], previous_subject: _Term | None = None
    ) -> _Terms | None:
        """Return the best split. Words that start with a predicate use ``previous_subject``."""
        if len(words) > MAX_WORDS:
            raise UsageError(f"a triplet has {len(words)} words; the limit is {MAX_WORDS}")
        words = _QUERY_PREFIX.sub("", " ".join(words)).split()
        variants = [words]
        if words[-1:] == ["?"]:
            variants.append(words := words[:-1])
        if len(words) > 2 and words[0] in WILDCARDS and words[1] in LINKING_WORDS | {"does", "do"}:
            variants.append([*words[2:], "?"])  # what is the man riding
        splits = [terms for variant in variants for terms in self._generate_splits(variant)]
        for index in range(1, len(words)) if previous_subject else ():
            predicate, target = self._parse_verb(words[:index]), self._parse_noun(words[index:])
            if previous_subject and predicate and target and predicate.name and predicate.score > 1:
                splits.append((previous_subject._replace(score=1), predicate, target))
        return max(splits, key=lambda terms: sum(term.score for term in terms), default=None)

    def _generate_splits(self, words: list[str]) -> Iterator[_Terms]:
        for start, end in combinations(range(1, len(words)), 2):
            if (
                (subject := self._parse_noun(words[:start]))
                and (target := self._parse_noun(words[end:]))
                and (predicate := self._parse_verb(words[start:end]))
            ):
                yield subject, predicate, target

    def _parse_noun(self, words: list[str]) -> _Term | None:
        """Parse ``words`` as an object name, or return None."""
        number = None
        if numbered := re.fullmatch(r"(.+)\.(\d{1,6})", words[-1]):
            if (index := self._vocabulary.find_object(" ".join(words))) is not None:
                return _Term(self._vocabulary.objects[index], _KNOWN_SCORE, is_known=True)
            words, number = [*words[:-1], numbered[1]], int(numbered[2])
        tokens = list(dropwhile(ARTICLES.__contains__, words))
        for candidate in (words, tokens):
            if (index := find_noun(" ".join(candidate), self._vocabulary)) is not None:
                return _Term(self._vocabulary.objects[index], _KNOWN_SCORE, number, is_known=True)
        if len(tokens) == 1 and tokens[0] in WILDCARDS:
            return _Term(None, _KNOWN_SCORE, number)
        if not tokens or not _FUNCTION_WORDS.isdisjoint(tokens):
            return None
        if "of" in (tokens[0], tokens[-1]) or any(map(self._is_action, tokens[1:])):
            return None
        if any(word == "and" and self._is_object(before) for before, word in pairwise(tokens)):
            return None  # "dog and cat" is two objects
        if self._is_object(tokens[-1]):
            score = 2.0 - self._is_action(tokens[0])
        else:
            score = 1.0 - (len(tokens) > 1 and tokens[-1].endswith(("ing", "ed")))
        score += "of" in tokens and self._is_object(tokens[0])
        return _Term(" ".join(tokens), score - 0.1 * len(tokens), number)

    def _parse_verb(self, words: list[str]) -> _Term | None:
        """Parse ``words`` as a predicate, or return None."""
        tokens = list(dropwhile(LINKING_WORDS.__contains__, words))
        for candidate in (words, tokens, [word for word in tokens if word != "the"]):
            if (index := find_verb(" ".join(candidate), self._vocabulary)) is not None:
                # Between "on" and "on a", prefer to leave the article to the noun.
                score = _KNOWN_SCORE + 0.01 * len(candidate) - 0.1 * (candidate[-1] in ARTICLES)
                return _Term(self._vocabulary.predicates[index], score, is_known=True)
        if tokens in (["?"], ["*"]):
            return _Term(None, _KNOWN_SCORE)
        if (
            not tokens
            or not ARTICLES.isdisjoint((tokens[0], tokens[-1]))
            or WILDCARDS.intersection(tokens)
        ):
            return None
        if any(map(self._is_object, tokens)) and not tokens[0].endswith("ing"):
            return None
        if any(map(self._is_object, tokens[1:])) or any(map(self._is_action, tokens[1:])):
            return None
        valid_start = tokens[0] in PREPOSITIONS or tokens[0].endswith(("ing", "ed", "s"))
        valid_start &= tokens[0] != "of" or len(tokens) == 1
        valid_end = len(tokens) == 1 or tokens[-1] in PREPOSITIONS
        return _Term(" ".join(tokens), 2 * valid_start + 1.5 * valid_end - 1.2 - 0.1 * len(tokens))

    def _is_object(self, word: str) -> bool:
        return find_noun(word, self._vocabulary) is not None

    def _is_action(self, word: str) -> bool:
        """Return whether ``word`` is a participle of a known predicate: "riding", not "watch"."""
        if not word.endswith(("ing", "ed")) or self._is_object(word):
            return False
        return any(
            find_verb(candidate, self._vocabulary) is not None for candidate in (word, f"{word} on")
        )


def _tokenize(text: str) -> list[str]:
    spaced = re.sub(r"[?\uff1f]+", " ?", normalize_name(text))
    spaced = re.sub(r"\b(what|who|that|there|where)['\u2019]s\b", r"\1 is", spaced)
    return [word for word in (word.strip(_PUNCTUATION) for word in spaced.split()) if word]


def check_length(text: str) -> str:
    """Return ``text``, or raise UsageError if it is longer than ``MAX_LENGTH``."""
    if len(text) > MAX_LENGTH:
        raise UsageError(f"the query has {len(text):,} characters; the limit is {MAX_LENGTH}")
    return text


def _build_parse_error(query: object) -> UsageError:
    formatted = repr(query) if isinstance(query, str) else reprlib.repr(query)
    return UsageError(
        f"cannot read {formatted} as a subject, a predicate and an object. Write it like "
        '"person riding horse", with ? as a wildcard'
    )
