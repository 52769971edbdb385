"""Compares a few-shot model with its starting model on held-out images, in plain words."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from relscene.datasets.selection import format_name_list
from relscene.evaluation import Comparison, Report, as_html, compare, evaluate
from relscene.evaluation.report import SPARSE_LABELS_NOTE
from relscene.inference.label_space import LabelSpace
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.triplets import ImagePredictions
from relscene.structures.graph import SceneGraph
from relscene.training.few_shot.samples import Sample

log = logging.getLogger(__name__)

_METRICS = {"precision": "relation-precision", "recall": "relation-recall", "AP": "ranking-AP"}
_MIN_RELATION_COUNT, _MIN_EXAMPLE_COUNT, _MIN_OBJECT_RECALL = 20, 5, 40


def build_graphs(
    truth: SceneGraph, predictions: ImagePredictions, space: LabelSpace, config: PostProcessConfig
) -> tuple[SceneGraph, SceneGraph]:
    """Return the results of ``rank`` and ``predict`` for the image of ``truth``."""
    predictions, postprocessor = space.map_predictions(predictions), space.postprocessor
    empty_graph = SceneGraph(image=truth.image, width=truth.width, height=truth.height)
    objects = postprocessor.build_object_graph(empty_graph, predictions)
    displayed = postprocessor.build_scene_graph(objects, predictions, config).graph
    return postprocessor.build_ranked_graph(objects, predictions), displayed


def score_samples(
    samples: Sequence[Sample], spaces: Sequence[LabelSpace], threshold: float, protocol: str
) -> Report:
    """Evaluate each sample in its own label space. One without an adapter is zero-shot."""
    truths, config = (
        [sample.read_truth() for sample in samples],
        PostProcessConfig(threshold=threshold),
    )
    graphs = [
        build_graphs(
            truth, sample.read_predictions(is_zero_shot=not space.adapter_mapping), space, config
        )
        for truth, sample, space in zip(truths, samples, spaces, strict=True)
    ]
    ranked, displayed = zip(*graphs, strict=True)
    return evaluate(
        truths,
        ranked,
        protocol=protocol,
        merge_duplicates=True,
        threshold=threshold,
        displayed=displayed,
    )


@dataclass(frozen=True)
class FewShotReport:
    """``comparison`` is of the adapted model with the starting one, on the ``held_out`` samples."""

    comparison: Comparison
    training: Sequence[Sample]
    held_out: Sequence[Sample]
    method: str

    @property
    def outcome(self) -> str:
        """One of "better", "inconclusive" and "worse", by the AP of the ranking."""
        comparison = self.comparison.include_display()
        if comparison.differences["ranking-AP"] < 0:
            return "worse"
        has_data = comparison.report.relations >= _MIN_RELATION_COUNT
        return "better" if has_data and comparison.is_significant("ranking-AP") else "inconclusive"

    @property
    def verdict(self) -> str:
        """The outcome as a sentence."""
        adapted, start = (f"{r.display.metrics['ranking-AP']:.1f}" for r in self._get_reports())
        scores = f"AP {adapted} against {start} on held-out photos"
        return {
            "better": f"Better than the starting model: {scores}.",
            "inconclusive": f"Not clearly better than the starting model: {scores}.",
            "worse": f"Worse than the starting model: {scores}. "
            "The saved model is therefore the starting model with your names.",
        }[self.outcome]

    def _get_reports(self) -> tuple[Report, Report]:
        return self.comparison.report, self.comparison.baseline

    def list_warnings(self) -> list[str]:
        """Return what limits the result, with the remedy."""
        report, graphs = self.comparison.report, [sample.graph for sample in self.training]
        counts = Counter(name for graph in graphs for name in (*graph.labels, *graph.predicates))
        warnings = []
        if report.relations < _MIN_RELATION_COUNT:
            warnings.append(
                f"Too little data: the held-out photos have {report.relations} relations, and "
                f"the scores and the threshold need {_MIN_RELATION_COUNT}. Label more photos."
            )
        if rare := sorted(name for name, count in counts.items() if count < _MIN_EXAMPLE_COUNT):
            warnings.append(
                f"Too little data for names with fewer than {_MIN_EXAMPLE_COUNT} examples: "
                f"{format_name_list(map(repr, rare))}."
            )
        if all(graph.predicates for graph in graphs):
            warnings.append(
                "Every training photo has a relation, so precision will be lower on photos that "
                "have none. Add some as negatives."
            )
        if (recall := report.metrics["object-recall"]) < _MIN_OBJECT_RECALL:
            warnings.append(
                f"Only {recall:.0f}% of the objects are detected, and few-shot training cannot "
                "add boxes. Crop the photos, or train the detector: relscene train fine-tune."
            )
        return warnings

    def get_scores(self) -> dict[str, float]:
        """Return the saved model's scores, for its card."""
        metrics = self._get_reports()[self.outcome == "worse"].include_display().metrics
        names = {name: name for name in ("R@20", "R@50", "R@100")} | _METRICS
        return {name: round(metrics[key], 1) for name, key in names.items()}

    def log_summary(self) -> None:
        """Log both models' scores, the verdict and the warnings."""
        rows = [
            f"On {self.method}:",
            " " * 16 + "".join(f"{n:>11}" for n in (*_METRICS, "threshold")),
        ]
        for title, report in zip(
            ("Fine-tuned", "Starting model"), self._get_reports(), strict=True
        ):
            cells = "".join(f"{report.display.metrics[key]:11.1f}" for key in _METRICS.values())
            rows.append(f"  {title:14}{cells}{report.display.threshold:11.2f}")
        for row in (*rows, f"With sparse labels, {SPARSE_LABELS_NOTE}."):
            log.info("%s", row)
        log.log(logging.INFO if self.outcome == "better" else logging.WARNING, "%s", self.verdict)
        for warning in self.list_warnings():
            log.warning("%s", warning)

    def render_files(self) -> dict[str, str]:
        """Return the content of each report file by name."""
        # The evaluator's own warnings diagnose malformed prediction files.
        comparison = compare(
            replace(self.comparison.report, warnings=[self.verdict, *self.list_warnings()]),
            replace(self.comparison.baseline, warnings=[]),
        )
        record = comparison.to_dict() | {"outcome": self.outcome, "method": self.method}
        paths = {s.graph.image: path for s in self.held_out if (path := s.example.image_path)}
        return {
            "validation.txt": "\n".join(map(str, paths)),
            "scores.html": as_html(comparison, photo=lambda graph: paths[graph.image]),
            "scores.json": json.dumps(record, indent=1),
        }
