"""Classification of predicates as geometric, possessive or semantic.

The types are those of Zellers et al. 2018, "Neural Motifs". The rules are ours and use only the
name: "wheel on bike" is geometric, although it describes a part.
"""

import re
from collections import Counter
from collections.abc import Mapping

from relscene.structures.vocabulary import canonicalize_predicate

PREDICATE_TYPES = ("geometric", "possessive", "semantic", "other", "unclassed")

# Articles, forms of "be", and the role suffixes of V-COCO's verbs.
_STOP_WORDS = frozenset("a an the is are be obj instr".split())
_CONNECTIVES = frozenset("of to from for with".split())
_SPATIAL_WORDS = frozenset(
    """aboard above across adjacent against ahead along alongside amid among amongst around at atop
    away back before behind below beneath beside between beyond bottom by center centre close corner
    down edge end far front in inside into left middle near nearby next off on onto opposite out
    outside over past rear right side through top toward towards under underneath up upon within
    """.split()
)
# Nouns that are part of a verb's name, as in "talk on phone".
_VERB_NOUNS = frozenset("computer hands phone".split())
_ACTION_VERBS = """adjust approach assemble attach balance bite block blow board break brush buy
    carry catch chain chase check clean climb coat connect control cook cover cross cut dance
    decorate direct display dock drag drape draw dribble drink drive dry eat enter exit fall feed
    fill fix flip float flush fly follow give go grab graze greet grind grip groom grow guide hand
    handshake hang help herd hide highfive hit hold hop hose hug hunt inspect install interact jump
    kick kiss kneel lasso launch lay lead lean leave lick lie lift light line load look lose make
    milk mix mount move observe open operate pack paint park pass pay peel perch pet photograph pick
    pile place play plug point pose pour prepare print prop pull push race reach read reflect
    release repair rest ride row run sail say scratch see sell serve set shear show sign sip sit
    skate skateboard ski sleep slice slide smell smile sniff snowboard spin squeeze stab stack stand
    stare stick stir stop straddle support surf swim swing tag take talk tape teach text throw tie
    toast top touch tow train travel turn type use wait walk wash watch wave wield work wrap write
    zip drawn driven eaten grown held hidden hung lying ridden sat seen stuck thrown tying
    written"""
_TYPES_BY_VERB = (
    dict.fromkeys(_ACTION_VERBS.split(), "semantic")
    | dict.fromkeys("belong dress has have own wear wore worn".split(), "possessive")
    | dict.fromkeys("border contain enclose face occlude overlap surround".split(), "geometric")
)
_TYPES_BY_NAME = dict.fromkeys(("of", "with", "part of"), "possessive") | dict.fromkeys(
    ("and", "for", "from", "to", "like", "same as", "made of", "made from"), "other"
)


def classify_predicate(name: str) -> str:
    """Return one of ``PREDICATE_TYPES``. A name with an unknown word is "unclassed"."""
    text = canonicalize_predicate(name).removeprefix("about to ")
    words = [word for word in re.split(r"[ /-]+", text) if word and word not in _STOP_WORDS]
    if not words:
        return "unclassed"
    if predicate_type := _TYPES_BY_NAME.get(" ".join(words)):
        return predicate_type
    if len(words) == 2 and words[1] == "than":
        return "other"
    content_words = set(words) - _CONNECTIVES
    if content_words and content_words <= _SPATIAL_WORDS:
        return "geometric"
    if set(words[1:]) <= _SPATIAL_WORDS | _CONNECTIVES | _VERB_NOUNS:
        return next(filter(None, map(_TYPES_BY_VERB.get, _list_stems(words[0]))), "unclassed")
    return "unclassed"


def group_by_type(predicate_counts: Mapping[str, int]) -> dict[str, Counter[str]]:
    """Partition the nonzero predicate counts by predicate type."""
    groups: dict[str, Counter[str]] = {name: Counter() for name in PREDICATE_TYPES}
    for name, count in predicate_counts.items():
        if count:
            groups[classify_predicate(name)][name] = count
    return groups


def _list_stems(word: str) -> list[str]:
    """Return ``word`` and the base forms that it could be a regular inflection of."""
    stems = [word, re.sub(r"ie[sd]$", "y", word), word.removesuffix("s")]
    if (stem := re.sub(r"(ing|ed|es)$", "", word)) != word:
        stems += [stem, f"{stem}e", re.sub(r"(.)\1$", r"\1", stem)]
    return stems
