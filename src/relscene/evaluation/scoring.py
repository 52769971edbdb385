"""``evaluate``: from ground truth and predictions to a report."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from relscene.datasets import Dataset, open_dataset, stream_graphs
from relscene.errors import UsageError
from relscene.evaluation.accumulator import MatchAccumulator
from relscene.evaluation.bootstrap import resample_images
from relscene.evaluation.diagnostics import collect_warnings, count_unknown_names
from relscene.evaluation.display import compute_display_scores
from relscene.evaluation.false_negatives import collect_error_examples
from relscene.evaluation.ground_truth import Graphs, GroundTruth, TripletNames, count_triplets
from relscene.evaluation.image_matching import ImageMatcher
from relscene.evaluation.precision import AveragePrecision
from relscene.evaluation.predicate_groups import group_by_frequency, group_by_name
from relscene.evaluation.protocols import (
    DISPLAY_THRESHOLD,
    KS,
    RESAMPLES,
    build_settings,
    check_threshold,
)
from relscene.evaluation.recall import Recall, divide_or_nan
from relscene.evaluation.report import PredicateScore, Report
from relscene.formats.image import ImageHeader
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary


def _add_open_images_score[Value: (float, Floats)](metrics: dict[str, Value]) -> dict[str, Value]:
    if "wmAP_rel" not in metrics:
        return metrics
    score = 0.2 * metrics["R@50"] + 0.4 * metrics["wmAP_rel"] + 0.4 * metrics["wmAP_phr"]
    return metrics | {"score": score}


class _MetricCalculator:
    """Computes every metric, on the original images or on bootstrap resamples."""

    def __init__(self, accumulator: MatchAccumulator, recall: Recall) -> None:
        self._truth, self._recall = accumulator.truth, recall
        table, settings, results = self._truth.table, accumulator.settings, accumulator.ap_results
        self._precisions: dict[str, AveragePrecision] = {}
        ratios = {}  # numerator and denominator per true object
        if not settings.task.provides_labels:
            self._precisions["mAP"] = AveragePrecision(
                results["mAP"], table.object_images, table.labels, weighted=False
            )
            ratios["object-recall"] = np.array([accumulator.is_detected, table.labels >= 0])
        if self._truth.has_attributes:
            ratios["attribute-recall"] = accumulator.attribute_counts[[0, 1]]
            ratios["attribute-precision"] = accumulator.attribute_counts[[0, 2]]
        self._image_ratios = {
            name: np.array([np.bincount(table.object_images, row) for row in rows])
            for name, rows in ratios.items()
        }
        for name in ("wmAP_rel", "wmAP_phr") if settings.protocol.weighted_ap else ():
            self._precisions[name] = AveragePrecision(
                results[name], table.relation_images, table.predicates, weighted=True
            )

    def _compute_ratios(self, weights: Floats) -> dict[str, Floats]:
        return self._recall.compute_metrics(weights) | {
            name: 100 * divide_or_nan(*np.einsum("ki,is->ks", counts, weights))
            for name, counts in self._image_ratios.items()
        }

    def compute_metrics(self) -> dict[str, float]:
        ratios = self._compute_ratios(np.ones((len(self._truth.graphs), 1)))
        metrics = {name: float(np.nan_to_num(value[0])) for name, value in ratios.items()}
        return _add_open_images_score(metrics | {n: ap.value for n, ap in self._precisions.items()})

    def compute_resampled(self, weights: Floats) -> dict[str, Floats]:
        areas = {name: ap.compute_resampled(weights) for name, ap in self._precisions.items()}
        return _add_open_images_score(self._compute_ratios(weights) | areas)

    def compute_predicate_scores(self, groups: dict[str, Ints]) -> list[PredicateScore]:
        present = np.flatnonzero(self._truth.predicate_counts)
        columns = {name: row[present] for name, row in self._recall.compute_per_predicate().items()}
        for name, precision in self._precisions.items():
            if name.startswith("wm"):
                columns[name.removeprefix("wm")] = precision.per_class
        group_names = {i: group for group, indices in groups.items() for i in indices.tolist()}
        scores = [
            PredicateScore(
                self._truth.vocabulary.predicates[predicate],
                int(self._truth.predicate_counts[predicate]),
                group_names[predicate],
                {name: float(values[row]) for name, values in columns.items()},
            )
            for row, predicate in enumerate(present.tolist())
        ]
        return sorted(scores, key=lambda score: -score.relations)


def _open_predictions(
    source: Graphs | str | os.PathLike[str], truth: GroundTruth, *, ignore_directories: bool
) -> tuple[Iterable[SceneGraph], Callable[[], ImageMatcher]]:
    """Return the graphs, and a factory for the matcher of their images to those of ``truth``."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    path = source.path if isinstance(source, Dataset) else path
    create_matcher = partial(
        ImageMatcher,
        truth.images,
        truth.source,
        str(path or "the predictions"),
        ignore_directories=ignore_directories,
        base_directories=(truth.directory, path.parent if path else Path()),
    )
    if not isinstance(source, str | os.PathLike):
        return source.graphs if isinstance(source, Dataset) else source, create_matcher
    get_size_matcher = cache(create_matcher)  # a matcher accepts each image once

    def resolve_header(image: str, header: ImageHeader | None) -> ImageHeader | None:
        index = get_size_matcher().match_image(image)
        if index is None or index >= len(truth.graphs):
            return header
        return truth.resolve_header(index, header)

    return stream_graphs(source, resolve_header=resolve_header), create_matcher


def evaluate(
    truth: Graphs | str | os.PathLike[str],
    predictions: Graphs | str | os.PathLike[str],
    *,
    task: str = "sgdet",
    protocol: str = "vg",
    merge_duplicates: bool = False,
    ignore_directories: bool = False,
    vocabulary: Vocabulary | None = None,
    seen: Graphs | None = None,
    unseen: Iterable[TripletNames] | None = None,
    groups: Mapping[str, Iterable[str]] | None = None,
    ks: Iterable[int] = KS,
    resamples: int = RESAMPLES,
    seed: int = 0,
    threshold: float = DISPLAY_THRESHOLD,
    displayed: Iterable[SceneGraph] | None = None,
) -> Report:
    """Score streamed predictions against the ground truth.

    Graphs are matched by their ``image``. A true image with no prediction scores 0.

    Args:
        truth: A data set, its path, or graphs.
        predictions: Graphs, or the path of a file in any format of ``open_dataset``.
        task: ``sgdet``, ``sgcls``, ``predcls``, or VRD's ``phrase`` or ``predicate`` detection.
        protocol: ``vg``, ``vrd`` or ``open-images``.
        merge_duplicates: Merge predicted boxes of one label at IoU 0.7 before the constraint.
        ignore_directories: Match equal file names even if their directories differ.
        vocabulary: Mean recall divides by its predicate count. Defaults to the data set's
            vocabulary, or to the predicates that occur in ``truth``.
        seen: Training graphs, for zero-shot recall and the head, body and tail groups.
        unseen: The zero-shot (subject, predicate, object) names; overrides ``seen``.
        groups: The predicates of ``head``, ``body`` and ``tail``; overrides grouping by frequency.
        ks: The values of K for recall at K.
        resamples: The number of bootstrap resamples for the intervals; 0 disables them.
        threshold: The score from which a relation counts as displayed, for precision and AP.
        displayed: A model's own output at ``threshold``, to score as displayed instead. It is
            read after ``predictions``.
    """
    check_threshold(threshold)
    settings = build_settings(task, protocol, ks, resamples, seed, merge=merge_duplicates)
    if isinstance(truth, str | os.PathLike):
        truth = open_dataset(truth)
    ground_truth = GroundTruth(truth, vocabulary)
    is_zero_shot, training_counts = np.zeros(len(ground_truth.table.predicates), bool), None
    if seen is not None:
        triplets = count_triplets(seen)
        is_zero_shot = ~ground_truth.build_triplet_mask(triplets)
        training_counts = ground_truth.count_predicates(triplets)
        if not training_counts.any():
            raise UsageError(
                "the seen graphs have none of the truth's predicates; "
                "pass the training split of the same data set"
            )
    if unseen is not None:
        is_zero_shot = ground_truth.build_triplet_mask(unseen := list(unseen))
    if groups is None:
        members, group_rule = group_by_frequency(ground_truth, training_counts)
    else:
        members, group_rule = group_by_name(ground_truth, groups)
    graphs, create_matcher = _open_predictions(
        predictions, ground_truth, ignore_directories=ignore_directories
    )
    accumulator = MatchAccumulator(ground_truth, settings, create_matcher())
    accumulator.add_predictions(graphs)
    displayed_results = None
    if displayed is not None:
        display_accumulator = MatchAccumulator(ground_truth, settings, create_matcher())
        display_accumulator.add_predictions(displayed)
        displayed_results = display_accumulator.relation_results
    recall = Recall(ground_truth, accumulator.ranks, settings, is_zero_shot, members)
    calculator = _MetricCalculator(accumulator, recall)
    group_indices = [indices.tolist() for indices in members.values()]
    return Report(
        settings=settings,
        images=len(ground_truth.graphs),
        relations=len(is_zero_shot),
        metrics=calculator.compute_metrics(),
        predicates=calculator.compute_predicate_scores(members),
        divisor=len(ground_truth.predicate_counts),
        divides_by_vocabulary=ground_truth.has_vocabulary,
        group_rule=group_rule,
        zero_shot_relations=None if seen is None and unseen is None else int(is_zero_shot.sum()),
        images_without_relations=len(ground_truth.images) - len(ground_truth.graphs),
        missing_predictions=accumulator.missing_predictions,
        unknown_names=count_unknown_names(accumulator),
        warnings=collect_warnings(accumulator, unseen or ()),
        error_examples=collect_error_examples(accumulator),
        bootstrap_samples=resample_images(
            calculator.compute_resampled, len(ground_truth.graphs), settings
        ),
        display=compute_display_scores(
            ground_truth, settings, accumulator.relation_results, displayed_results, threshold
        ),
        truth_digest=ground_truth.compute_digest(is_zero_shot.tobytes(), group_indices),
    )
