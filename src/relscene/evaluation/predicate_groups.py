"""Predicates grouped by frequency into head, body and tail."""

from collections.abc import Iterable, Mapping

import numpy as np

from relscene.errors import UsageError
from relscene.evaluation.ground_truth import GroundTruth
from relscene.structures.boxes import Ints
from relscene.structures.vocabulary import Vocabulary

GROUPS = ("head", "body", "tail")

# The usual thresholds on VG150 are 10,000 and 500 training relations. As fractions of 400,000
# they apply to a data set of any size.
_HEAD_FRACTION, _TAIL_FRACTION = 0.025, 0.00125

type Grouping = tuple[dict[str, Ints], str]  # each group's predicate indices, and a description


def group_by_frequency(truth: GroundTruth, training_counts: Ints | None) -> Grouping:
    """Group by fraction of the training relations, or of the true ones if that is None."""
    counts = truth.predicate_counts if training_counts is None else training_counts
    fractions = counts / counts.sum()
    head, tail = fractions > _HEAD_FRACTION, fractions < _TAIL_FRACTION
    masks = zip(GROUPS, (head, ~head & ~tail, tail), strict=True)
    source = "the truth's" if training_counts is None else "the training"
    rule = f"head over {_HEAD_FRACTION:.1%} and tail under {_TAIL_FRACTION:.3%}"
    return {group: np.flatnonzero(mask) for group, mask in masks}, f"{rule} of {source} relations"


def group_by_name(truth: GroundTruth, lists: Mapping[str, Iterable[str]]) -> Grouping:
    """Group by ``lists``, which must contain every predicate of the ground truth."""
    group_by_predicate: dict[str, str] = {}
    for group, names in lists.items():
        if group not in GROUPS:
            raise UsageError(f"unknown group {group!r}; the groups are {', '.join(GROUPS)}")
        for name in names:
            if group_by_predicate.setdefault(name, group) != group:
                raise UsageError(
                    f"the groups have {name!r} in {group_by_predicate[name]} and in {group}"
                )
    # The truth's names are looked up in the lists, so that two listed spellings of one predicate
    # cannot put it in two groups.
    listed_names = Vocabulary((), group_by_predicate)
    members: dict[str, list[int]] = {group: [] for group in GROUPS}
    for index, name in enumerate(truth.vocabulary.predicates):
        if (listed_index := listed_names.find_predicate(name)) is None:
            raise UsageError(f"the groups lack the predicate {name!r}; add it to one of them")
        members[group_by_predicate[listed_names.predicates[listed_index]]].append(index)
    return {group: np.array(indices, np.int64) for group, indices in members.items()}, "as listed"
