"""The result of an evaluation, and the paired comparison of two results."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from relscene.errors import UsageError
from relscene.evaluation.protocols import MERGE_IOU, Settings
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph

CONFIDENCE = 95
SPARSE_LABELS_NOTE = "a true but unlabeled relation counts as false, which lowers precision and AP"
Interval = tuple[float, float]


class PredicateScore(NamedTuple):
    """The true relation count, group and metrics (in percent) of one predicate."""

    name: str
    relations: int
    group: str
    metrics: dict[str, float]


class ErrorExample(NamedTuple):
    """A low-scoring image. ``causes`` explains its first false negatives, by relation index."""

    truth: SceneGraph
    prediction: SceneGraph  # only the relations kept by the graph constraint, best first
    false_negative_count: int
    causes: dict[int, str]


def _compute_intervals(bootstrap_samples: Mapping[str, Floats]) -> dict[str, Interval]:
    tail_percent = (100 - CONFIDENCE) / 2
    intervals = {}
    for name, values in bootstrap_samples.items():
        # A metric is NaN in a resample that lacks its targets, such as zero-shot relations.
        if len(defined := values[~np.isnan(values)]):
            low, high = np.percentile(defined, [tail_percent, 100 - tail_percent]).tolist()
            intervals[name] = (low, high)
    return intervals


def _serialize_intervals(intervals: Mapping[str, Interval]) -> dict[str, list[float]]:
    return {name: list(bounds) for name, bounds in intervals.items()}


@dataclass(frozen=True)
class DisplayScores:
    """Precision, recall and AP in percent of the displayed relations, and the ranking's AP."""

    threshold: float
    is_model_output: bool  # else the ranked relations were cut at ``threshold``
    relation_count: int
    metrics: dict[str, float]
    bootstrap_samples: dict[str, Floats] = field(repr=False, compare=False)

    @property
    def intervals(self) -> dict[str, Interval]:
        """Each metric's 95% bootstrap interval."""
        return _compute_intervals(self.bootstrap_samples)

    @property
    def rule(self) -> str:
        """A description of the relations that count as displayed."""
        if self.is_model_output:
            return f"in the model's output at threshold {self.threshold:g}"
        return f"with a score of at least {self.threshold:g}"

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as JSON-serializable values."""
        return {
            "threshold": self.threshold,
            "rule": self.rule,
            "relations": self.relation_count,
            "metrics": self.metrics,
            "intervals": _serialize_intervals(self.intervals),
            "note": SPARSE_LABELS_NOTE,
        }


@dataclass(frozen=True)
class Report:
    """Metrics in percent, with the settings and counts needed to interpret them."""

    settings: Settings
    images: int  # the number of scored images: those with a true relation
    relations: int
    metrics: dict[str, float]
    predicates: list[PredicateScore]  # those in the ground truth, most frequent first
    divisor: int  # of mean recall
    divides_by_vocabulary: bool
    group_rule: str
    zero_shot_relations: int | None
    images_without_relations: int
    missing_predictions: list[str]
    unknown_names: dict[str, dict[str, int]]  # counts of predicted names that the truth lacks
    warnings: list[str]
    error_examples: list[ErrorExample] = field(repr=False)
    bootstrap_samples: dict[str, Floats] = field(repr=False, compare=False)
    display: DisplayScores
    truth_digest: str = field(repr=False)

    @property
    def task(self) -> str:
        return self.settings.task.name

    @property
    def protocol(self) -> str:
        return self.settings.protocol.name

    @property
    def intervals(self) -> dict[str, Interval]:
        """Each metric's 95% bootstrap interval. Empty if there were no resamples."""
        return _compute_intervals(self.bootstrap_samples)

    @property
    def constraint(self) -> str:
        """A description of the graph constraint."""
        count = self.settings.protocol.predicates_per_pair
        rule = "one predicate per pair" if count == 1 else f"{count} predicates per pair"
        merge_note = f", after merging boxes of one label at IoU {MERGE_IOU}"
        return rule + merge_note * self.settings.merge_duplicates

    def include_display(self) -> Report:
        """Return a copy whose metrics and intervals include those of ``display``."""
        samples = self.bootstrap_samples | self.display.bootstrap_samples
        return replace(self, metrics=self.metrics | self.display.metrics, bootstrap_samples=samples)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-serializable values."""
        return {
            "protocol": self.protocol,
            "task": self.task,
            "images": self.images,
            "metrics": self.metrics,
            "intervals": _serialize_intervals(self.intervals),
            "display": self.display.to_dict(),
            "bootstrap": {
                "confidence": CONFIDENCE,
                "resamples": self.settings.resamples,
                "seed": self.settings.seed,
            },
            "constraint": self.constraint,
            "merge_duplicates": self.settings.merge_duplicates,
            "mean_recall": {
                "divides_by": "vocabulary" if self.divides_by_vocabulary else "present",
                "predicates": self.divisor,
            },
            "groups": self.group_rule,
            "relations": self.relations,
            "zero_shot_relations": self.zero_shot_relations,
            "images_without_relations": self.images_without_relations,
            "missing_predictions": self.missing_predictions,
            "unknown_names": self.unknown_names,
            "per_predicate": {
                row.name: {"relations": row.relations, "group": row.group} | row.metrics
                for row in self.predicates
            },
            "warnings": self.warnings,
        }


@dataclass(frozen=True)
class Comparison:
    """A report minus a baseline, in percentage points, with paired bootstrap intervals."""

    report: Report
    baseline: Report
    differences: dict[str, float]
    intervals: dict[str, Interval]

    def is_significant(self, metric: str) -> bool:
        """Return whether the interval of the difference in ``metric`` excludes zero."""
        low, high = self.intervals.get(metric, (0, 0))
        # Rounded as displayed, so that a floating-point error around 0 is not significant.
        return round(low, 2) > 0 or round(high, 2) < 0

    def to_dict(self) -> dict[str, Any]:
        """Return the report's values, with the baseline's and the differences added."""
        merged = self.include_display()
        return self.report.to_dict() | {
            "baseline": self.baseline.to_dict(),
            "difference": {
                "metrics": merged.differences,
                "intervals": _serialize_intervals(merged.intervals),
            },
        }

    def include_display(self) -> Comparison:
        """Return the comparison of both reports with their ``display`` metrics."""
        return compare(self.report.include_display(), self.baseline.include_display())


def compare(report: Report, baseline: Report) -> Comparison:
    """Compare two reports that were computed with the same ground truth and settings."""
    if report.settings != baseline.settings:
        raise UsageError("to compare two reports, make both with the same settings and seed")
    if report.truth_digest != baseline.truth_digest:
        raise UsageError(
            "to compare two reports, make both from the same truth, vocabulary and seen triplets"
        )
    # The same seed resamples the same images, so the samples can be subtracted pairwise.
    differences = {name: value - baseline.metrics[name] for name, value in report.metrics.items()}
    samples = {k: v - baseline.bootstrap_samples[k] for k, v in report.bootstrap_samples.items()}
    return Comparison(report, baseline, differences, _compute_intervals(samples))
