"""Triplet ranking, and the rules that assign predictions to ground-truth targets."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from relscene.evaluation.graph_table import GraphTable
from relscene.evaluation.protocols import MATCH_IOU, Protocol
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints, Mask

# The rank of an unmatched target, and of a triplet that is excluded from a ranking.
UNRANKED = 2**30
_CHUNK_SIZE = 100_000

type IouFunction = Callable[[Ints, Ints], Floats]  # of prediction indices and target indices


class Matches(NamedTuple):
    """Index pairs with the same image and class, and an IoU of at least ``MATCH_IOU``."""

    predictions: Ints
    targets: Ints
    ious: Floats

    def select_rows(self, rows: Mask | Ints) -> Matches:
        return Matches(self.predictions[rows], self.targets[rows], self.ious[rows])


def count_previous_occurrences(keys: Ints) -> Ints:
    """Return, for each item, the number of earlier items with the same key."""
    order = np.argsort(keys, kind="stable")
    sorted_keys, indices = keys[order], np.arange(len(keys))
    starts = np.where(sorted_keys != np.roll(sorted_keys, 1), indices, 0)
    counts = np.empty(len(keys), np.int64)
    counts[order] = indices - np.maximum.accumulate(starts)
    return counts


def rank_triplets(table: GraphTable, protocol: Protocol) -> tuple[Ints, Ints]:
    """Return each triplet's zero-based rank in its image, with and without the graph constraint.

    Ties keep their input order. A duplicate of a higher-scoring triplet is ``UNRANKED``.
    """
    order = np.lexsort((-table.relation_scores, table.relation_images))
    order = order[table.relation_scores[order] > protocol.score_threshold]
    pair_ids = table.pairs[order, 0] * len(table.labels) + table.pairs[order, 1]
    relation_ids = pair_ids * (table.predicates.max(initial=0) + 1) + table.predicates[order]
    is_unique = count_previous_occurrences(relation_ids) == 0
    unconstrained = order[is_unique]
    ranks_in_pair = count_previous_occurrences(pair_ids[is_unique])
    constrained = unconstrained[ranks_in_pair < protocol.predicates_per_pair]
    ranks = np.full((2, len(table.predicates)), UNRANKED)
    for row, indices in zip(ranks, (constrained, unconstrained), strict=True):
        row[indices] = count_previous_occurrences(table.relation_images[indices])
    return ranks[0], ranks[1]


def make_object_iou(predicted_boxes: Floats, true_boxes: Floats) -> IouFunction:
    """Return the IoU function for objects."""
    return lambda a, b: box_ops.iou(predicted_boxes[a], true_boxes[b], inclusive=True)


def make_triplet_iou(predicted: GraphTable, truth: GraphTable, *, union_box: bool) -> IouFunction:
    """Return the IoU function for triplets: of the union boxes, or the minimum of both boxes'."""

    def compute_iou(predictions: Ints, targets: Ints) -> Floats:
        a, b = predicted.boxes[predicted.pairs[predictions]], truth.boxes[truth.pairs[targets]]
        if union_box:
            a, b = box_ops.union(a[:, :1], a[:, 1:]), box_ops.union(b[:, :1], b[:, 1:])
        ious: Floats = box_ops.iou(a, b, inclusive=True).min(axis=1)
        return ious

    return compute_iou


class TargetIndex:
    """Targets sorted by image and class (label or triplet id), so that only equals are compared."""

    def __init__(self, images: Ints, classes: Ints) -> None:
        self._classes, class_indices = np.unique(classes, return_inverse=True)
        keys = images * len(self._classes) + class_indices
        self._targets = np.argsort(keys, kind="stable")
        self._keys = keys[self._targets]

    def find_matches(
        self, images: Ints, classes: Ints, mask: Mask, compute_iou: IouFunction
    ) -> Matches:
        """Return all matches of the predictions in ``mask``, ordered by prediction and target."""
        class_indices = np.searchsorted(self._classes, classes).clip(max=len(self._classes) - 1)
        candidates = np.flatnonzero(mask & (self._classes[class_indices] == classes))
        keys = images[candidates] * len(self._classes) + class_indices[candidates]
        stops = np.searchsorted(self._keys, keys, "right")
        offsets = np.cumsum(stops - np.searchsorted(self._keys, keys))
        pair_count = int(offsets.max(initial=0))
        chunks = []
        for start in range(0, max(pair_count, 1), _CHUNK_SIZE):
            pair_indices = np.arange(start, min(start + _CHUNK_SIZE, pair_count))
            rows = np.searchsorted(offsets, pair_indices, "right")
            predictions = candidates[rows]
            targets = self._targets[stops[rows] - offsets[rows] + pair_indices]
            chunk = Matches(predictions, targets, compute_iou(predictions, targets))
            chunks.append(chunk.select_rows(chunk.ious >= MATCH_IOU))
        return Matches(*map(np.concatenate, zip(*chunks, strict=True)))


def assign_greedily(matches: Matches, ranks: Ints) -> Matches:
    """Lu et al. 2016: in rank order, each prediction takes the unassigned target of highest IoU."""
    matches = matches.select_rows(np.lexsort((-matches.ious, ranks[matches.predictions])))
    assigned_predictions, assigned_targets = set[int](), set[int]()
    keep = np.zeros(len(matches.targets), bool)
    pairs = zip(matches.predictions.tolist(), matches.targets.tolist(), strict=True)
    for row, (prediction, target) in enumerate(pairs):
        if prediction not in assigned_predictions and target not in assigned_targets:
            assigned_predictions.add(prediction)
            assigned_targets.add(target)
            keep[row] = True
    return matches.select_rows(keep)


def assign_by_max_iou(matches: Matches, ranks: Ints) -> Matches:
    """PASCAL VOC: each prediction tries only its target of highest IoU; the best rank wins."""
    matches = matches.select_rows(np.lexsort((-matches.ious, ranks[matches.predictions])))
    matches = matches.select_rows(count_previous_occurrences(matches.predictions) == 0)
    return matches.select_rows(count_previous_occurrences(matches.targets) == 0)
