"""Pairwise comparison of one prediction with its ground truth. Too slow for a whole test set."""

from functools import cached_property

import numpy as np

from relscene.evaluation.graph_table import TripletEncoder, build_table
from relscene.evaluation.matching import make_triplet_iou
from relscene.evaluation.protocols import MATCH_IOU
from relscene.structures.boxes import Floats, Mask, iou_matrix
from relscene.structures.graph import SceneGraph


class GraphComparison:
    """Matrices with a row per true item and a column per predicted item.

    Callers bound the size of ``truth``, since memory is the product of both graphs' sizes.
    """

    def __init__(self, truth: SceneGraph, prediction: SceneGraph, encoder: TripletEncoder) -> None:
        self.truth, self.prediction = truth, prediction
        self._true, self._predicted = (build_table([g], encoder) for g in (truth, prediction))
        self.same_label: Mask = self._true.labels[:, None] == self._predicted.labels

    @cached_property
    def same_predicate(self) -> Mask:
        """Which relations have equal predicates."""
        is_equal: Mask = self._true.predicates[:, None] == self._predicted.predicates
        return is_equal

    @cached_property
    def ious(self) -> Floats:
        """The IoU of the objects."""
        return iou_matrix(self.truth.boxes, self.prediction.boxes, inclusive=True)

    @cached_property
    def same_box(self) -> Mask:
        """Which objects reach ``MATCH_IOU``, regardless of their labels."""
        return self.ious >= MATCH_IOU

    def match_pairs(self, *, union_box: bool) -> Mask:
        """Return which relations connect matching objects, regardless of their predicates."""
        same_labels = self.same_label[self.truth.pairs[:, None], self.prediction.pairs]
        is_match: Mask = same_labels[..., 0] & same_labels[..., 1]
        targets, predictions = np.nonzero(is_match)
        compute_iou = make_triplet_iou(self._predicted, self._true, union_box=union_box)
        is_match[targets, predictions] = compute_iou(predictions, targets) >= MATCH_IOU
        return is_match
