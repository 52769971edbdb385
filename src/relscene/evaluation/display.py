"""Precision, recall and AP of the relations that a user is shown."""

import numpy as np

from relscene.evaluation.bootstrap import resample_images
from relscene.evaluation.ground_truth import GroundTruth
from relscene.evaluation.precision import AveragePrecision, DetectionResults
from relscene.evaluation.protocols import Settings
from relscene.evaluation.recall import divide_or_nan
from relscene.evaluation.report import DisplayScores
from relscene.structures.boxes import Floats


def compute_display_scores(
    truth: GroundTruth,
    settings: Settings,
    ranked: DetectionResults,
    displayed: DetectionResults | None,
    threshold: float,
) -> DisplayScores:
    """Without ``displayed``, the ``ranked`` relations that reach ``threshold`` are displayed.

    Both hold one class. Images without a true relation count, unlike in the other metrics.
    """
    true_images, image_count = truth.table.relation_images, len(truth.images)
    shown = displayed or ranked.select_scores(threshold)
    images, is_hit = shown.sort_class(0)
    hit_counts, counts, true_counts = (
        np.bincount(each, minlength=image_count) for each in (images[is_hit], images, true_images)
    )
    curves = {
        name: AveragePrecision(
            results, true_images, 0 * true_images, weighted=True, image_count=image_count
        )
        for name, results in (("relation-AP", shown), ("ranking-AP", ranked))
    }

    def compute_ratios(weights: Floats) -> dict[str, Floats]:
        return {
            name: 100 * divide_or_nan(hit_counts @ weights, divisors @ weights)
            for name, divisors in (("relation-precision", counts), ("relation-recall", true_counts))
        }

    def compute_resampled(weights: Floats) -> dict[str, Floats]:
        with np.errstate(invalid="ignore"):  # a resample may have no true relation
            areas = {name: curve.compute_resampled(weights) for name, curve in curves.items()}
        return compute_ratios(weights) | areas

    ratios = compute_ratios(np.ones((image_count, 1)))
    metrics = {name: float(np.nan_to_num(values[0])) for name, values in ratios.items()}
    return DisplayScores(
        threshold=threshold,
        is_model_output=displayed is not None,
        relation_count=len(images),
        metrics=metrics | {name: curve.value for name, curve in curves.items()},
        bootstrap_samples=resample_images(compute_resampled, image_count, settings),
    )
