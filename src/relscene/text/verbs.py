"""Recognition of English verb forms, and their conversion to the present participle."""

import re
from functools import cache
from typing import Literal, NamedTuple

from relscene.text.inflection import build_present_participle, remove_s_suffix, split_words

type Tense = Literal["base", "third_person", "past", "present_participle"]

# These have no passive, so "walked by a car" states a location and not an agent.
INTRANSITIVE_VERBS = split_words(
    "sit stand lie lay walk run jump leap sleep rest lean kneel crouch squat swim surf ski skate "
    "skateboard snowboard dance smile laugh cry pose wait look stare gaze glance talk speak sing "
    "go come fall float fly graze grow hike jog stroll march crawl wade dive travel work relax "
    "gather bark yawn sprint trot gallop soar glide perch shop listen pass hang emerge compete "
    "participate sail race splash bend slide stop arrive wander lounge peek peer scream shout"
)
_TRANSITIVE_VERBS = split_words(
    "hold wear carry ride drive play watch climb chase catch fetch retrieve throw toss kick hit "
    "swing dribble juggle pull tug drag push lift raise reach grab wave point shake hug kiss help "
    "teach lead guide feed pet herd groom wrestle fight tackle block bite chew lick sniff smell "
    "eat drink sip cut cook pour serve stir peel wash clean brush open close read write paint "
    "photograph type repair fix examine inspect check sell buy blow smoke spray shoot spin set "
    "board load cross approach bounce bathe paddle row grind land cover contain surround face "
    "follow touch use overlook balance take make get give put try attempt prepare perform show "
    "display enjoy move turn roll flip dig pick see leave enter exit share hide stretch practice "
    "embrace attack celebrate clap punch operate tow pitch bake build draw drop fill park attach "
    "tie wrap decorate place stack mount top line dress hand offer greet steer sweep scale grip "
    "grasp stroke bring keep meet admire adjust observe view break seem appear begin start belong "
    "say stick pack cuddle slice taste wipe knit sew weld plant water support do straddle "
    "light"
)
_IRREGULAR_PAST_FORMS = {
    form: base
    for base, *forms in map(
        str.split,
        (
            "sit sat seated, stand stood, lie lain, lay laid, run ran, leap leapt, sleep slept, "
            "kneel knelt, swim swam, speak spoke, sing sang sung, go went gone, come came, "
            "fall fell, fly flew flown, grow grew grown, hang hung, bend bent, slide slid, "
            "hold held, wear wore worn, ride rode ridden, drive drove driven, catch caught, "
            "throw threw thrown, swing swung, shake shook shaken, teach taught, lead led, "
            "feed fed, fight fought, bite bit bitten, eat ate eaten, drink drank, sell sold, "
            "write wrote written, buy bought, blow blew blown, shoot shot, spin spun, dig dug, "
            "take took taken, make made, get got, give gave given, show shown, see saw seen, "
            "hide hid hidden, build built, draw drew drawn, sweep swept, bring brought, "
            "keep kept, meet met, break broke, say said, stick stuck, do done"
        ).split(","),
    )
    for form in forms
}
# Verbs whose past participle states a condition of its subject: "a car parked on the street".
STATIVE_VERBS = split_words(
    "park attach cover fill surround tie wrap decorate place stack mount top line dress load pack "
    "display paint make set build serve slice cook write draw show close see"
)
# Verbs that only introduce another: "trying to catch".
CATENATIVE_VERBS = split_words("try attempt prepare seem appear begin start get go wait")


class Verb(NamedTuple):
    """One verb form. ``base`` is empty for a participle of a verb that is not built in."""

    base: str
    tense: Tense
    participle: str


def find_verb_form(word: str) -> Verb | None:
    """Return the built-in verb that ``word`` is a form of."""
    return _build_form_table().get(word)


def infer_verb_form(word: str) -> Verb:
    """Return ``word`` as a verb: a built-in one, or one whose tense follows from its suffix."""
    if verb := find_verb_form(word):
        return verb
    if re.fullmatch(r".*[aeiouy].*ing", word):
        return Verb("", "present_participle", word)
    if re.fullmatch(r".*[aeiouy].*(?<!e)ed", word):
        return Verb("", "past", re.sub(r"i$", "y", word[:-2]) + "ing")
    if re.fullmatch(r".+[^sui]s", word):
        base = remove_s_suffix(word)
        return Verb(base, "third_person", build_present_participle(base))
    return Verb(word, "base", build_present_participle(word))


@cache
def _build_form_table() -> dict[str, Verb]:
    table = {}
    for base in sorted(INTRANSITIVE_VERBS | _TRANSITIVE_VERBS):
        participle = "beginning" if base == "begin" else build_present_participle(base)
        stem = re.sub(r"(?<=[^aeiou])y$", "i", base)
        suffix = "es" if stem != base or re.search(r"(?:[sxo]|[cs]h)$", base) else "s"
        past = f"{stem}ed" if stem != base else f"{participle[:-3]}ed"
        table[f"{base}d" if base.endswith("e") else past] = Verb(base, "past", participle)
        table[stem + suffix] = Verb(base, "third_person", participle)
        table[participle] = Verb(base, "present_participle", participle)
        table[base] = Verb(base, "base", participle)
    for form, base in _IRREGULAR_PAST_FORMS.items():
        table[form] = table[base]._replace(tense="past")
    return table
