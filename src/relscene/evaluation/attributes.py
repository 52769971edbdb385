"""Attribute recall and precision on matched objects."""

from collections.abc import Iterable

import numpy as np

from relscene.evaluation.graph_table import GraphTable
from relscene.evaluation.matching import Matches
from relscene.structures.boxes import Ints
from relscene.structures.vocabulary import normalize_name


def _normalize_attributes(names: Iterable[str]) -> set[str]:
    return {normalize_name(name).replace("grey", "gray") for name in names}


def count_attributes(predicted: GraphTable, truth: GraphTable, matches: Matches) -> Ints:
    """Return the (3, M) counts of correct, true and predicted attributes of M matched objects.

    A target without attributes is unannotated, so its prediction's attributes are not counted.
    """
    counts = np.zeros((3, len(matches.targets)), np.int64)
    pairs = zip(matches.predictions.tolist(), matches.targets.tolist(), strict=True)
    for column, (prediction, target) in enumerate(pairs):
        if expected := _normalize_attributes(truth.attributes[target]):
            actual = _normalize_attributes(predicted.attributes[prediction])
            counts[:, column] = len(expected & actual), len(expected), len(actual)
    return counts
