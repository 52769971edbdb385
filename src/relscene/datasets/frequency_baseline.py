"""The accuracy of predicting each role of a triplet from the others by label frequencies.

After Zellers et al. 2018, "Neural Motifs". Accuracy is cross-validated by image, so it needs no
second split, and no relation is predicted from its own image's counts.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relscene.structures.boxes import Ints

ROLES = ("subject", "predicate", "object")
FOLD_COUNT = 5

type Triplet = tuple[str, str, str]


class BaselineAccuracy(NamedTuple):
    """The top-1 and top-5 accuracy of predicting ``role`` from ``given_roles``."""

    role: str
    given_roles: tuple[str, ...]
    top_1: float
    top_5: float


def assign_folds(image_names: Sequence[str]) -> list[int]:
    """Return a fold per image, independent of file order. Equal names share a fold."""
    keys = [(name, 0 if name else index) for index, name in enumerate(image_names)]
    shuffled = sorted(set(keys), key=lambda key: (zlib.crc32(ascii(key).encode()), key))
    folds = {key: index % FOLD_COUNT for index, key in enumerate(shuffled)}
    return [folds[key] for key in keys]


def evaluate_baselines(
    triplets: Sequence[Triplet], images: Sequence[Sequence[int]], folds: Sequence[int]
) -> list[BaselineAccuracy]:
    """Evaluate each role given each subset of the other two. Images list ``triplets`` indices.

    The result is empty unless at least two folds contain relations.
    """
    fold_counts = np.zeros((FOLD_COUNT, len(triplets)), dtype=np.int64)
    indices = np.fromiter((index for image in images for index in image), dtype=np.int64)
    relation_folds = np.repeat(np.array(folds, dtype=np.int64), list(map(len, images)))
    np.add.at(fold_counts, (relation_folds, indices), 1)
    if np.count_nonzero(fold_counts.sum(axis=1)) < 2:
        return []
    columns = dict(zip(ROLES, map(_encode_names, zip(*triplets, strict=True)), strict=True))
    return [result for role in ROLES for result in _evaluate_role(role, columns, fold_counts)]


def _encode_names(names: Sequence[str]) -> Ints:
    ids = {name: index for index, name in enumerate(sorted(set(names)))}
    return np.array([ids[name] for name in names], dtype=np.int64)


def _evaluate_role(
    role: str, columns: Mapping[str, Ints], fold_counts: Ints
) -> Iterator[BaselineAccuracy]:
    """For T triplets, each of ``columns`` is (T,) name IDs and ``fold_counts`` is (folds, T).

    Two given roles back off to the better single one, then to the unconditional counts, then to
    alphabetical order. Without back-off, two would score far below one on a small data set.
    """
    targets = columns[role]
    a, b = (other for other in ROLES if other != role)
    pairs = columns[a] * (columns[b].max() + 1) + columns[b]
    contexts = {(): np.zeros_like(targets), (a,): columns[a], (b,): columns[b], (a, b): pairs}
    tables = {given: _ContingencyTable(context, targets) for given, context in contexts.items()}
    top_1_hits: Counter[tuple[str, ...]] = Counter()
    top_5_hits: Counter[tuple[str, ...]] = Counter()
    for test_counts in fold_counts:
        counts = fold_counts.sum(axis=0) - test_counts
        prior_ranks = tables[()].rank_targets(counts, targets)
        a_ranks, b_ranks = (tables[(other,)].rank_targets(counts, prior_ranks) for other in (a, b))
        prefers_a = counts[a_ranks == 0].sum() >= counts[b_ranks == 0].sum()
        pair_ranks = tables[a, b].rank_targets(counts, a_ranks if prefers_a else b_ranks)
        # A name that occurs only in the held-out fold cannot be predicted.
        predictable = test_counts * (np.bincount(targets, weights=counts)[targets] > 0)
        for given, ranks in zip(tables, (prior_ranks, a_ranks, b_ranks, pair_ranks), strict=True):
            top_1_hits[given] += int(predictable[ranks < 1].sum())
            top_5_hits[given] += int(predictable[ranks < 5].sum())
    total = int(fold_counts.sum())
    for given in tables:
        yield BaselineAccuracy(role, given, top_1_hits[given] / total, top_5_hits[given] / total)


class _ContingencyTable:
    """A sparse table of contexts (rows) by targets, as there may be many thousands of names."""

    def __init__(self, contexts: Ints, targets: Ints) -> None:
        self._width = int(targets.max()) + 1
        rows = np.unique(contexts, return_inverse=True)[1]
        cells, self._triplet_of_cell, self._cell_of_triplet = np.unique(
            rows * self._width + targets, return_index=True, return_inverse=True
        )
        self._rows = cells // self._width
        self._row_starts = np.searchsorted(self._rows, self._rows)
        self._row_ends = np.searchsorted(self._rows, self._rows, side="right") - 1

    def rank_targets(self, triplet_counts: Ints, backoff_ranks: Ints) -> Ints:
        """Return the zero-based rank of each triplet's target among those for its context.

        Targets are ordered by their count with the context, then by ``backoff_ranks``.
        """
        backoff_ranks = backoff_ranks[self._triplet_of_cell]
        order = np.argsort(self._rows * self._width + backoff_ranks, kind="stable")
        counts = np.bincount(self._cell_of_triplet, weights=triplet_counts).astype(np.int64)[order]
        count_ranks = np.empty_like(order)
        count_order = np.argsort(self._rows * (counts.max() + 1) - counts, kind="stable")
        count_ranks[count_order] = np.arange(len(order)) - self._row_starts
        # An unseen target has its back-off rank plus the number of seen targets that overtake it.
        seen = np.cumsum(counts > 0)
        unseen_ranks = backoff_ranks[order] + seen[self._row_ends] - seen
        ranks = np.empty_like(order)
        ranks[order] = np.where(counts > 0, count_ranks, unseen_ranks)
        return ranks[self._cell_of_triplet]
