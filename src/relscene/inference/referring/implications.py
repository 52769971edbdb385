"""Which names imply a query's word, so that "man" answers "person" and "wearing" answers "with"."""

from collections.abc import Mapping, Sequence

from relscene.structures.vocabulary import canonicalize_object, canonicalize_predicate
from relscene.text.label_matching import parse_word_table
from relscene.text.lexicon import (
    get_verb,
    load_lexicon,
    match_objects,
    match_predicates,
)

type PredicateTable = Mapping[str, Sequence[str]]


# Beyond the lexicon's verbs and prepositions, these imply the key.
_KINDS = parse_word_table(
    with_="wearing, holding, carrying, has",
    has="wearing, holding, carrying, with",
    in_="wearing, inside",
    on="on top of, riding, parked on",
    near="next to, by",
    next_to="by",
    under="below",
    above="over",
    holding="carrying",
)
# These hold from the object to the subject.
CONVERSES = parse_word_table(
    on="under, wearing, has",
    under="on, on top of, above, over",
    above="under, below",
    below="on, above, over",
    behind="in front of",
    in_front_of="behind",
    left_of="right of",
    right_of="left of",
    near="near, next to",
    next_to="next to",
    of="has",
    has="of, on",
    wearing="on",
)
# These often accompany the key, without implying it.
CORRELATES = parse_word_table(
    holding="swinging, talking on, hitting with, cutting with, eating with, drinking from, "
    "reading, eating, using, playing",
    carrying="holding, wearing, pulling",
    sitting_on="riding, sitting in, sitting at",
    riding="sitting on, driving, surfing, skateboarding on, skiing on, snowboarding on",
    standing_on="riding, surfing, skateboarding on, skiing on, snowboarding on",
    lying_on="lying in, sleeping on",
    wearing="in, has",
    using="holding, working on, typing on, talking on",
    looking_at="watching, reading",
)


def find_implying_objects(noun: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the ``names`` that are ``noun`` or one of its kinds."""
    forms = set(map(canonicalize_object, load_lexicon().objects.list_forms(noun)))
    indices = {index for index, weight in match_objects(noun, names).items() if weight == 1}
    return sorted(indices | {i for i, x in enumerate(names) if canonicalize_object(x) in forms})


def find_implying_predicates(word: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the ``names`` that imply the predicate ``word``."""
    forms = set(map(canonicalize_predicate, load_lexicon().predicates.list_forms(word)))
    indices = {i for i, name in enumerate(names) if canonicalize_predicate(name) in forms}
    indices.update(match_predicates(word, names), find_listed_predicates(_KINDS, word, names))
    return sorted(indices)


def find_listed_predicates(table: PredicateTable, word: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the ``names`` that imply a predicate of ``table[word]``."""
    listed = table.get(load_lexicon().predicates.find_name(word) or word, ())
    return sorted({index for each in listed for index in match_predicates(each, names)})


def find_verb_phrases(word: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the ``names`` with the verb of ``word``, under any preposition."""
    index = load_lexicon().predicates
    verb = get_verb(index.find_name(word) or word)
    return [i for i, x in enumerate(names) if verb and get_verb(index.find_name(x) or x) == verb]
