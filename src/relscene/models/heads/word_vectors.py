"""Reads word vectors in GloVe's text format."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from relscene.errors import DataError
from relscene.filesystem import hash_value
from relscene.structures.boxes import Floats
from relscene.structures.vocabulary import canonicalize_object, normalize_name

log = logging.getLogger(__name__)


def read_word_vectors(path: Path, names: Sequence[str], class_count: int) -> Floats:
    """Return a unit vector per name: its own, the mean of its words', or a pseudorandom one.

    At least half of the first ``class_count`` names must be found.
    """
    spellings = [(normalize_name(name), canonicalize_object(name)) for name in names]
    words = {word for pair in spellings for name in pair for word in (name, *name.split())}
    table, width = _read_table(path, words)
    vectors, missing_names = [], []
    for index, (name, alias) in enumerate(spellings):
        exact = [table[spelling] for spelling in (name, alias) if spelling in table][:1]
        if parts := exact or [table[word] for word in name.split() if word in table]:
            vectors.append(np.mean(parts, axis=0))
        else:
            vectors.append(np.random.default_rng(int(hash_value(name), 16)).normal(size=width))
            if index < class_count:
                missing_names.append(names[index])
    if 2 * len(missing_names) > class_count:
        raise DataError(
            f"{path} has no vector for {len(missing_names)} of {class_count} classes, such as "
            f"{missing_names[0]!r}; set words to a sentence encoder, which embeds any name"
        )
    if missing_names:
        log.warning("%s has no vector for these classes: %s", path, ", ".join(missing_names))
    norms = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
    return np.asarray(vectors / norms, np.float32)


def _read_table(path: Path, words: set[str]) -> tuple[dict[str, Floats], int]:
    """Return the vectors of ``words`` and their width. A lowercase entry takes precedence."""
    table: dict[str, Floats] = {}
    width = 0
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for line_number, line in enumerate(lines, 1):
            if not width:
                fields = line.split()
                if len(fields) < 3:  # an empty line, or word2vec's header of two counts
                    continue
                width = len(fields) - 1
            word, _, values = line.strip().replace("\t", " ", 1).partition(" ")
            key = normalize_name(word)
            if key not in words or (key in table and word != word.lower()):
                continue
            fields = values.split()
            if len(fields) > width and not fields[0].lstrip("-")[:1].isdigit():
                continue  # some entries of the largest GloVe file contain spaces
            try:
                table[key] = np.asarray_chkfinite(fields, np.float32).reshape(width)
            except ValueError as error:
                message = f"{path}, line {line_number}: expected a word and {width} numbers"
                raise DataError(message) from error
    if not width:
        raise DataError(f"{path} contains no word vectors; each line is a word, then its numbers")
    return table, width
