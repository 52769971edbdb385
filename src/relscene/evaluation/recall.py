"""The recall metrics, as functions of image weights."""

from collections.abc import Mapping

import numpy as np

from relscene.evaluation.ground_truth import GroundTruth
from relscene.evaluation.protocols import Settings
from relscene.evaluation.sparse import SparseMatrix
from relscene.structures.boxes import Floats, Ints, Mask

_PREFIXES = ("", "ng-")  # of metric names: with and without the graph constraint
_ALL_ROW, _ZERO_SHOT_ROW = -2, -1  # these follow the rows of the predicates


def divide_or_nan(numerator: Floats, denominator: Floats) -> Floats:
    """Divide elementwise, with NaN where ``denominator`` is 0."""
    quotient = np.full(numerator.shape, np.nan)
    np.divide(numerator, denominator, out=quotient, where=denominator > 0)
    return quotient


class Recall:
    """Recall of each predicate, of all relations, and of the zero-shot relations.

    Each is a weighted count of hits over a weighted count of targets. A target has weight 1 when
    pooling; in a mean over images, the weights of an image's targets sum to 1.
    """

    def __init__(
        self,
        truth: GroundTruth,
        ranks: Ints,
        settings: Settings,
        is_zero_shot: Mask,
        groups: Mapping[str, Ints],
    ) -> None:
        table, predicate_count = truth.table, len(truth.predicate_counts)
        self._is_present, self._has_zero_shot = truth.predicate_counts > 0, bool(is_zero_shot.any())
        self._groups = {"": np.arange(predicate_count)} | {f"{g}-": i for g, i in groups.items()}
        relations, zero_shot = np.arange(len(is_zero_shot)), np.flatnonzero(is_zero_shot)
        targets = np.concatenate([relations, relations, zero_shot])
        shape = predicate_count + 2, len(truth.graphs)
        total_rows = np.repeat([_ALL_ROW, _ZERO_SHOT_ROW], [len(relations), len(zero_shot)])
        rows = np.append(table.predicates, shape[0] + total_rows)
        images, weights = table.relation_images[targets], np.ones(len(targets))
        if not settings.protocol.pooled:
            cells = rows * shape[1] + images
            _, cell_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
            weights /= counts[cell_indices]

        def sum_weights(mask: Mask | slice) -> SparseMatrix:
            return SparseMatrix(rows[mask], images[mask], shape[0], weights[mask])

        self._image_count = len(truth.graphs)
        self._targets = sum_weights(slice(None))
        self._hits = {
            (prefix, k): sum_weights(best_ranks[targets] < k)
            for prefix, best_ranks in zip(_PREFIXES, ranks, strict=True)
            for k in settings.ks
        }

    def _compute_recalls(self, weights: Floats) -> dict[tuple[str, int], Floats]:
        weights = weights.astype(np.float64)
        total = self._targets @ weights
        return {key: 100 * divide_or_nan(hits @ weights, total) for key, hits in self._hits.items()}

    def compute_per_predicate(self) -> dict[str, Floats]:
        """Return each predicate's recall by metric name, with NaN for absent predicates."""
        recalls = self._compute_recalls(np.ones((self._image_count, 1)))
        return {f"{prefix}R@{k}": value[:_ALL_ROW, 0] for (prefix, k), value in recalls.items()}

    def _average_predicates(self, recalls: Floats, indices: Ints) -> Floats:
        # A predicate that is absent from the ground truth counts as 0. One that is absent only
        # from a resample must not, or every interval would lie below its estimate.
        sampled_counts = (~np.isnan(recalls[indices])).sum(axis=0)
        mean = divide_or_nan(np.nansum(recalls[indices], axis=0), sampled_counts)
        return mean * float(self._is_present[indices].mean())

    def compute_metrics(self, weights: Floats) -> dict[str, Floats]:
        """Return each metric in percent, for each column of the (images, samples) ``weights``."""
        families: dict[str, dict[int, Floats]] = {}
        for (prefix, k), recalls in self._compute_recalls(weights).items():
            group_means = {
                f"{group}mR": self._average_predicates(recalls, indices)
                for group, indices in self._groups.items()
                if self._is_present[indices].any()
            }
            recall, mean_recall = recalls[_ALL_ROW], group_means.pop("mR")
            harmonic_mean = 2 * recall * mean_recall / np.maximum(recall + mean_recall, 1e-12)
            metrics = {"R": recall, "mR": mean_recall, "F": harmonic_mean}
            if self._has_zero_shot:
                metrics["zR"] = recalls[_ZERO_SHOT_ROW]
            for name, values in (metrics | group_means).items():
                families.setdefault(prefix + name, {})[k] = values
        return {
            f"{name}@{k}": values for name, by_k in families.items() for k, values in by_k.items()
        }
