"""Regularity statistics of a split: predicate types, frequency baselines and motifs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from relscene.datasets.frequency_baseline import (
    BaselineAccuracy,
    Triplet,
    assign_folds,
    evaluate_baselines,
)
from relscene.datasets.motifs import MotifStatistics, mine_motifs
from relscene.datasets.predicate_types import group_by_type
from relscene.structures.graph import SceneGraph


@dataclass(frozen=True)
class Analysis:
    """The statistics of one split."""

    predicate_types: dict[str, Counter[str]]
    distinct_relation_count: int
    baselines: list[BaselineAccuracy]
    motifs: MotifStatistics


class Analyzer:
    """Accumulates graphs one at a time, storing one triplet index per relation."""

    def __init__(self) -> None:
        self._triplet_indices: dict[Triplet, int] = {}
        self._images: list[list[int]] = []
        self._image_names: list[str] = []

    def add_graph(self, graph: SceneGraph, image_name: str) -> None:
        """Add a graph. A relation that is repeated between the same two boxes counts once."""
        subjects, objects = graph.pairs.T.tolist()
        if relations := dict.fromkeys(zip(subjects, graph.predicates, objects, strict=True)):
            labels, indices = graph.labels, self._triplet_indices
            triplets = [(labels[s], predicate, labels[o]) for s, predicate, o in relations]
            self._images.append([indices.setdefault(triplet, len(indices)) for triplet in triplets])
            self._image_names.append(image_name)

    def compute_analysis(self, predicate_counts: Mapping[str, int]) -> Analysis:
        """Analyze the added graphs. ``predicate_counts`` is partitioned by predicate type."""
        triplets = list(self._triplet_indices)
        return Analysis(
            group_by_type(predicate_counts),
            sum(map(len, self._images)),
            evaluate_baselines(triplets, self._images, assign_folds(self._image_names)),
            mine_motifs(triplets, self._images),
        )
