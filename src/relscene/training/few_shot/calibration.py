"""Calibrates relation scores and the threshold on predictions for held-out images."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from relscene.evaluation.matching import Matches, assign_greedily
from relscene.evaluation.protocols import MATCH_IOU
from relscene.inference.adapter import Adapter, Regression, create_inputs
from relscene.structures.boxes import Mask
from relscene.structures.graph import SceneGraph
from relscene.training.few_shot.fitting import compute_end_ious
from relscene.training.few_shot.regression import Prior, fit_regression

# A relation is still true if one of its two boxes is loose, as those of small objects often are.
_LOOSE_IOU = 0.1
_MIN_THRESHOLD, _MAX_THRESHOLD = 0.15, 0.9
_LOW_QUANTILE, _LOGIT_MARGIN = 0.05, 1.5
_MIN_SLOPE = 0.2


class Calibration(NamedTuple):
    """An increasing affine map of relation logits (Platt scaling), and the threshold after it."""

    slope: float
    intercept: float
    threshold: float

    def apply_to_adapter(self, adapter: Adapter) -> Adapter:
        """Return ``adapter`` with the map folded into its relation regression."""
        coefficients, weights = (self.slope * array for array in adapter.relations)
        coefficients[-1] += self.intercept
        return adapter._replace(
            metadata=adapter.metadata.model_copy(update={"threshold": self.threshold}),
            relations=Regression(coefficients, weights),
        )


def fit_calibration(
    graphs: Iterable[tuple[SceneGraph, SceneGraph]], recall_weight: float
) -> Calibration:
    """``graphs`` pairs each true graph with the output at a very low threshold.

    The threshold maximizes the expected F-beta, which varies less than the observed one.
    """
    scores, is_true, true_count = list[float](), list[bool](), 0
    for truth, prediction in graphs:
        scores += (
            np.asarray(prediction.relation_scores, float).tolist() if prediction.predicates else []
        )
        is_true += _match_loosely(truth, prediction).tolist()
        true_count += len(truth.predicates)
    if not scores:
        return Calibration(1, 0, 0.5)
    logits = logit(np.clip(scores, 1e-5, 1 - 1e-5))[:, None]
    batch = create_inputs([logits], []), np.array(is_true)[:, None]
    regression = fit_regression([batch], 1, Prior((1, 0), (0.3, 2), 1e-6), seed=0)
    slope, intercept = regression.coefficients.tolist()
    calibrated_logits = regression.compute_logits(batch[0])[:, 0]
    probabilities = np.sort(expit(calibrated_logits))[::-1]
    counts = np.arange(1, len(scores) + 1)
    f_scores = probabilities.cumsum() / (recall_weight**2 * true_count + counts)
    # At the optimum, a further relation helps exactly if its probability exceeds this ratio.
    threshold = f_scores.max()
    if any(is_true):  # far below the true relations' scores, the calibration is an extrapolation
        lowest_logit = np.quantile(calibrated_logits[is_true], _LOW_QUANTILE)
        threshold = max(threshold, expit(lowest_logit - _LOGIT_MARGIN))
    threshold = np.clip(threshold, _MIN_THRESHOLD, _MAX_THRESHOLD)
    return Calibration(max(slope, _MIN_SLOPE), intercept, round(float(threshold), 2))


def _match_loosely(truth: SceneGraph, prediction: SceneGraph) -> Mask:
    """Return which predicted relations take a true one. They are in order of score."""
    ious = compute_end_ious(truth, prediction.boxes, prediction.labels, prediction.pairs)
    predicates = (np.array(graph.predicates, str) for graph in (prediction, truth))
    is_match = (ious.min(axis=0) >= _LOOSE_IOU) & (ious.max(axis=0) >= MATCH_IOU)
    rows, targets = np.nonzero(is_match & np.equal.outer(*predicates))
    ranks = np.arange(len(prediction.predicates))
    matches = assign_greedily(Matches(rows, targets, ious.min(axis=0)[rows, targets]), ranks)
    return np.isin(ranks, matches.predictions)
