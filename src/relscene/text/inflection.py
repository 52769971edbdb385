"""Rule-based English inflection for queries: plurals, verb forms and function words."""

import re
from collections.abc import Callable, Iterable, Iterator

from relscene.structures.vocabulary import Vocabulary, normalize_name


def split_words(text: str) -> frozenset[str]:
    """Return the set of whitespace-separated words in ``text``."""
    return frozenset(text.split())


ARTICLES = split_words(
    "a an the some any this these those his her its their my our your another which "
    "one two three several many"
)
LINKING_WORDS = split_words("is are was were am be being that who which")
PREPOSITIONS = split_words(
    "about above across against along alongside among around at atop before behind below beneath "
    "beside between by down for from in inside into near next of off on onto opposite out outside "
    "over past than through to toward towards under underneath up upon with within"
)

_IRREGULAR_FORMS = {
    "ate": "eat",
    "children": "child",
    "driven": "drive",
    "drove": "drive",
    "fed": "feed",
    "feet": "foot",
    "flew": "fly",
    "had": "has",
    "held": "hold",
    "hung": "hang",
    "lays": "lie",
    "mice": "mouse",
    "people": "person",
    "rode": "ride",
    "sat": "sit",
    "seated": "sit",
    "slept": "sleep",
    "stood": "stand",
    "wore": "wear",
}
# Pairs of an inflected suffix and its possible replacement in the base form.
_PLURAL_SUFFIXES = (
    ("s", ""),
    ("ies", "y"),
    ("es", ""),
    ("ves", "f"),
    ("ves", "fe"),
    ("men", "man"),
)
_VERB_SUFFIXES = (("ing", ""), ("ing", "e"), ("ying", "ie"), ("ed", ""), ("ed", "e"), ("ied", "y"))
_IRREGULAR_PLURALS = {
    "children": "child",
    "feet": "foot",
    "geese": "goose",
    "mice": "mouse",
    "loaves": "loaf",
    "oxen": "ox",
    "people": "person",
    "teeth": "tooth",
}
_SINGULAR_SUFFIXES = ("ss", "us", "is", "ics", "christmas", "canvas", "gas", "lens", "series")


def singularize_noun(word: str, is_known: Callable[[str], bool]) -> str:
    """Return the singular of ``word``, preferring a candidate that satisfies ``is_known``."""
    if word in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[word]
    if word.endswith("men") and word not in ("ramen", "abdomen", "specimen"):
        return f"{word[:-3]}man"
    if not word.endswith("s") or word.endswith("ss"):
        return word
    if stem := next(filter(is_known, _list_stems(word, _PLURAL_SUFFIXES)), None):
        return stem
    return word if len(word) < 4 or word.endswith(_SINGULAR_SUFFIXES) else remove_s_suffix(word)


def remove_s_suffix(word: str) -> str:
    """Return the base of a regular plural or third-person form: "carry" for "carries"."""
    if len(word) > 4 and word.endswith("ies") and word not in ("movies", "selfies", "collies"):
        return f"{word[:-3]}y"
    return word[:-2] if word.endswith(("ches", "shes", "sses", "xes", "zzes")) else word[:-1]


def build_present_participle(base: str) -> str:
    """Return the -ing form of the verb ``base``."""
    if base.endswith("ie"):
        return f"{base[:-2]}ying"
    if re.fullmatch(r"(?:[^aeiou]|qu)*[aeiou][^aeiouwxy]", base):
        return f"{base}{base[-1]}ing"
    return re.sub(r"(?<=[^eo])e$", "", base) + "ing"


def generate_noun_forms(name: str) -> Iterator[str]:
    """Yield ``name``, then candidate singular and plural forms. Most are not real words."""
    *first, last = normalize_name(name).split() or [""]
    yield name
    plural = [] if last.endswith("s") else [f"{last}s"]
    for form in (*_list_stems(last, _PLURAL_SUFFIXES), *plural):
        yield " ".join([*first, form])


def generate_verb_forms(name: str) -> Iterator[str]:
    """Yield ``name``, then candidates with its first word in other tenses."""
    first, *rest = normalize_name(name).split() or [""]
    yield name
    stems = [first, *_list_stems(first, _PLURAL_SUFFIXES + _VERB_SUFFIXES)]
    stems += [stem[:-1] for stem in stems[1:] if stem[-2:] == stem[-1] * 2]  # sitting
    participles = [f"{start}ing" for s in stems for start in (s, s.removesuffix("e"), s + s[-1:])]
    past = [f"{stem.removesuffix('e')}ed" for stem in stems]
    for form in (*stems, *participles, *past):
        yield " ".join([form, *rest])


def find_noun(name: str, vocabulary: Vocabulary) -> int | None:
    """Return the index of the object ``name``, in the singular or the plural."""
    return _find_first(generate_noun_forms(name), vocabulary.find_object)


def find_verb(name: str, vocabulary: Vocabulary) -> int | None:
    """Return the index of the predicate ``name``, in any tense."""
    return _find_first(generate_verb_forms(name), vocabulary.find_predicate)


def _list_stems(word: str, suffixes: Iterable[tuple[str, str]]) -> list[str]:
    if word in _IRREGULAR_FORMS:
        return [_IRREGULAR_FORMS[word]]
    stems = (
        word.removesuffix(suffix) + replacement
        for suffix, replacement in suffixes
        if word.endswith(suffix)
    )
    return [stem for stem in stems if len(stem) > 1]


def _find_first(forms: Iterable[str], find_index: Callable[[str], int | None]) -> int | None:
    return next((index for index in map(find_index, forms) if index is not None), None)
