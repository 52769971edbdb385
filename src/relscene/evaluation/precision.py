"""Average precision: detection mAP, and the weighted mAP of Open Images."""

from collections import defaultdict

import numpy as np

from relscene.evaluation.sparse import SparseMatrix
from relscene.structures.boxes import Floats, Ints, Mask

# Resampling uses at most this many bins per curve, instead of a pass over every true positive.
_MAX_BINS = 64
_RESULT_DTYPE = np.dtype([("image", np.int32), ("score", np.float64), ("is_hit", bool)])


class DetectionResults:
    """The image, score and match result of each prediction, in 13 bytes, grouped by class."""

    def __init__(self) -> None:
        self._buffers: defaultdict[int, bytearray] = defaultdict(bytearray)

    def add_rows(self, images: Ints, classes: Ints, scores: Floats, is_hit: Mask) -> None:
        """Append predictions. Ties in score are ranked in insertion order."""
        rows = np.empty(len(classes), _RESULT_DTYPE)
        rows["image"], rows["score"], rows["is_hit"] = images, scores, is_hit
        order = np.argsort(classes, kind="stable")
        class_ids, starts = np.unique(classes[order], return_index=True)
        for class_id, indices in zip(class_ids.tolist(), np.split(order, starts)[1:], strict=True):
            self._buffers[class_id] += rows.take(indices).tobytes()

    def remove_images(self, images: Ints) -> None:
        """Remove the predictions for ``images``."""
        for class_id, buffer in self._buffers.items():
            rows = np.frombuffer(buffer, _RESULT_DTYPE)
            self._buffers[class_id] = bytearray(rows[~np.isin(rows["image"], images)].tobytes())

    def select_scores(self, threshold: float) -> DetectionResults:
        """Return a copy with the predictions whose score is at least ``threshold``."""
        results = DetectionResults()
        for class_id, buffer in self._buffers.items():
            rows = np.frombuffer(buffer, _RESULT_DTYPE)
            results._buffers[class_id] += rows[rows["score"] >= threshold].tobytes()
        return results

    def sort_class(self, class_id: int, *, remove: bool = False) -> tuple[Ints, Mask]:
        """Return a class's images and match results by descending score."""
        get_buffer = self._buffers.pop if remove else self._buffers.get
        rows = np.frombuffer(get_buffer(class_id, b""), _RESULT_DTYPE)
        order = np.argsort(-rows["score"], kind="stable")
        return rows["image"][order], rows["is_hit"][order]


def _integrate_precision(hit_counts: Floats, prediction_counts: Floats) -> Floats:
    """Return the area under the precision envelope, multiplied by the target count.

    Axis 0 of both arguments runs over consecutive bins of the ranking.
    """
    precision = np.cumsum(hit_counts, axis=0) / np.maximum(np.cumsum(prediction_counts, axis=0), 1)
    area: Floats = (np.maximum.accumulate(precision[::-1], axis=0)[::-1] * hit_counts).sum(axis=0)
    return area


def _bin_ranking(images: Ints, is_hit: Mask) -> tuple[SparseMatrix, SparseMatrix]:
    """Return the (bins, images) counts of hits and of predictions. Each bin ends on a hit."""
    hits = np.flatnonzero(is_hit)
    stops = hits[::-1][:: -(-len(hits) // _MAX_BINS)][::-1] + 1

    def build_matrix(columns: Ints, row_stops: Ints) -> SparseMatrix:
        rows = np.repeat(np.arange(len(row_stops)), np.diff(row_stops, prepend=0))
        return SparseMatrix(rows, columns, len(row_stops))

    hit_counts = build_matrix(images[hits], np.searchsorted(hits, stops))
    return hit_counts, build_matrix(images[: stops[-1]], stops)


class AveragePrecision:
    """Mean AP over the ground truth's classes, optionally ``weighted`` by their frequency."""

    def __init__(
        self,
        results: DetectionResults,
        true_images: Ints,
        true_classes: Ints,
        *,
        weighted: bool,
        image_count: int | None = None,
    ) -> None:
        self._weighted = weighted
        self.classes, rows = np.unique(true_classes, return_inverse=True)
        image_count = image_count or int(true_images.max()) + 1
        self._target_counts = SparseMatrix(rows, true_images, len(self.classes))
        self._curves: dict[int, tuple[SparseMatrix, SparseMatrix]] = {}
        areas = np.zeros(len(self.classes))
        for row, class_id in enumerate(self.classes.tolist()):
            images, is_hit = results.sort_class(class_id, remove=True)
            if is_hit.any():
                areas[row] = _integrate_precision(is_hit.astype(float), np.ones(len(is_hit)))
                self._curves[row] = _bin_ranking(images, is_hit)
        totals = np.bincount(rows).astype(float)
        self.per_class = 100 * areas / totals
        self.value = float(self._average_classes(areas[:, None], totals[:, None])[0])
        self._bias = self._compute_binned(np.ones((image_count, 1), np.float32))[0] - self.value

    def _average_classes(self, areas: Floats, totals: Floats) -> Floats:
        weights = totals if self._weighted else totals > 0
        mean: Floats = 100 * (areas / np.maximum(totals, 1) * weights).sum(0) / weights.sum(0)
        return mean

    def _compute_binned(self, weights: Floats) -> Floats:
        areas = np.zeros((len(self.classes), weights.shape[1]))
        for row, (hit_counts, prediction_counts) in self._curves.items():
            areas[row] = _integrate_precision(hit_counts @ weights, prediction_counts @ weights)
        return self._average_classes(areas, self._target_counts @ weights)

    def compute_resampled(self, weights: Floats) -> Floats:
        """Return the metric for each column of image ``weights``, corrected for binning bias."""
        values: Floats = (self._compute_binned(weights) - self._bias).clip(0, 100)
        return values
