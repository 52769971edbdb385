"""Objects of a predicate that are not plain entities: colors, activities and abstract nouns."""

from relscene.text import word_classes as classes
from relscene.text.noun_phrases import NounPhrase
from relscene.text.predicate_phrases import PredicatePhrase
from relscene.text.token_stream import TokenStream, is_color

_ACTIVITY_VERBS = ("playing", "doing", "performing", "practicing", "taking", "making")


def normalize_object(predicate: PredicatePhrase, target: NounPhrase) -> NounPhrase | None:
    """Name the head that "in black" omits, or merge an activity into ``predicate``."""
    name = target.entity.name
    if target.is_adjectival:
        is_worn = predicate.name == "wearing" or (
            predicate.preposition == "in" and any(map(is_color, target.entity.attributes))
        )
        if is_worn or target.determiner:
            target.entity = target.entity._replace(name="clothing" if is_worn else None)
            target.is_adjectival = False
    elif name and predicate.name in _ACTIVITY_VERBS and _is_activity(predicate, target, name):
        predicate.verb = " ".join([predicate.verb, *target.entity.attributes, name])
        return None
    return target


def is_boxless(stream: TokenStream, predicate: PredicatePhrase, target: NounPhrase) -> bool:
    """Return whether ``target`` is not visible: "in the air", "smiling at the camera"."""
    name, preposition = target.entity.name or "", predicate.preposition
    is_definite = target.determiner in ("the", "this")
    if name == "camera":
        return is_definite and preposition in ("at", "for", "toward", "towards", "into")
    if name in classes.IMAGE_NOUNS:
        return (is_definite and preposition == "in") or preposition == "for"
    is_abstract = name.rpartition(" ")[2] in classes.ABSTRACT_NOUNS and not stream.is_object_name(
        name
    )
    return is_abstract or preposition == "during" or target.pronoun.endswith(("self", "selves"))


def _is_activity(predicate: PredicatePhrase, target: NounPhrase, name: str) -> bool:
    if target.number is not None or target.entity.is_negated:
        return False
    if predicate.verb == "taking" and name in classes.IMAGE_NOUNS:
        return True
    is_game = predicate.verb == "playing" and name in classes.BALL_GAMES
    return is_game or name.rpartition(" ")[2] in classes.ACTIVITY_NOUNS
