"""Label normalization, so that spacing or letter case does not split one class in two."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=1 << 14)
def clean_name(name: str) -> str:
    """Remove invisible differences: whitespace and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", name).split())


@lru_cache(maxsize=1 << 14)
def fold_name(name: str) -> str:
    """Return a comparison key that ignores case, full-width forms and a trailing period."""
    return clean_name(unicodedata.normalize("NFKC", name).casefold()).removesuffix(".")


def find_spelling_variants(names: Iterable[str]) -> dict[str, str]:
    """Map each variant spelling in ``names`` to the most frequent spelling of the same name."""
    counts = Counter(names)
    preferred: dict[str, str] = {}
    # Ties prefer lower case, then the shorter name, so the result is independent of row order.
    for name in sorted(counts, key=lambda n: (-counts[n], not n.islower(), len(n), n)):
        preferred.setdefault(fold_name(name), clean_name(name))
    return {name: spelling for name in counts if name != (spelling := preferred[fold_name(name)])}
