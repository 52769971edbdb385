"""A description whose words are resolved for an open-vocabulary model, and its report."""

from dataclasses import dataclass

from relscene.inference.referring.evidence import RelationKey
from relscene.inference.referring.terms import Attribute, Noun, Predicate, TermResolver
from relscene.structures.description import Description, QueryReport
from relscene.text.description_format import format_description
from relscene.text.lexicon import get_verb, load_lexicon
from relscene.text.token_stream import is_color
from relscene.text.word_classes import SENSITIVE_ADJECTIVES

_COLOR_QUESTIONS = "what color", "what colour"


@dataclass(frozen=True)
class ResolvedQuery:
    """The terms of ``description`` that can be judged."""

    description: Description
    nouns: list[Noun | None]  # per entity; None is a wildcard
    # Per entity: its attributes and its actions without an object, and whether each is negated.
    modifiers: list[list[tuple[Attribute | Predicate, bool]]]
    relations: list[RelationKey]  # per constraint with an object
    asks_for_color: bool
    is_answerable: bool  # whether every noun and every relation can be judged
    report: QueryReport


def resolve_query(resolver: TermResolver, description: Description) -> ResolvedQuery:
    """Resolve each word of ``description``, and report those that are replaced or unknown."""
    nouns = [
        None if x.name is None else resolver.resolve_noun(x.name) for x in description.entities
    ]
    pairs = list(zip(description.entities, nouns, strict=True))
    unknown_terms = [entity.name for entity, noun in pairs if entity.name and not noun]
    substitutions = {e.name: n.substitutes for e, n in pairs if e.name and n and n.substitutes}
    # The parser ignores the ethnicity or color of a person. Answering would seem to confirm it.
    unknown_modifiers = [
        text
        for text in description.ignored_words
        if any(word in SENSITIVE_ADJECTIVES or is_color(word) for word in text.split())
    ]
    modifiers: list[list[tuple[Attribute | Predicate, bool]]] = []
    for entity, noun in pairs:
        modifiers.append([])
        is_person = noun is not None and noun.category == "person"
        sizes = [entity.size] if entity.size in ("large", "small") and not is_person else []
        for word in (*sizes, *entity.attributes, *entity.negated_attributes):
            modifier: Attribute | Predicate | None
            if get_verb(word) and not load_lexicon().attributes.find_name(word):
                modifier = resolver.resolve_predicate(word)  # "a yawning cat" is an action
            else:
                modifier = resolver.resolve_attribute(word, noun)
            if modifier:
                modifiers[-1].append((modifier, word in entity.negated_attributes))
                if modifier.word != word:
                    substitutions[word] = [str(modifier.word)]
            else:
                unknown_modifiers.append(word)
    relations = []
    for subject, name, target, is_negated in description.constraints:
        if (predicate := resolver.resolve_predicate(name)) is None:
            (unknown_modifiers if target is None else unknown_terms).append(str(name))
        elif target is not None:
            relations.append((nouns[subject], predicate, nouns[target]))
        elif name:
            modifiers[subject].append((predicate, is_negated))
    unknown_words = tuple(dict.fromkeys(unknown_terms + unknown_modifiers))
    handled_words = *unknown_words, *_COLOR_QUESTIONS
    ignored_words = tuple(text for text in description.ignored_words if text not in handled_words)
    return ResolvedQuery(
        *(description, nouns, modifiers, relations),
        asks_for_color=any(text in _COLOR_QUESTIONS for text in description.ignored_words),
        is_answerable=not unknown_terms,
        report=QueryReport(
            format_description(description), substitutions, unknown_words, ignored_words
        ),
    )
