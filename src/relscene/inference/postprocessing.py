"""From one image's predictions to a ``SceneGraph``: the filtered list, or a ranked one."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from relscene.errors import UsageError
from relscene.inference.calibrated_filter import (
    CalibratedFilter,
    get_category,
    get_detail_threshold,
)
from relscene.inference.triplet_filter import DEFAULT_THRESHOLD, DEFAULT_TOP, TripletFilter
from relscene.inference.triplets import (
    ImagePredictions,
    compute_relation_scores,
    rank_triplets,
    select_pairs,
)
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary, normalize_name

BENCHMARK_TOP = 100
# The triplet filter rejects many pairs for each that it accepts.
_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_TRIPLET = 2000, 20


@dataclass(frozen=True)
class PostProcessConfig:
    """Which triplets are returned. A threshold of 0 disables the triplet filter."""

    top: int = DEFAULT_TOP
    threshold: float = DEFAULT_THRESHOLD
    predicates_per_pair: int = 1

    def __repr__(self) -> str:
        # Graph files store a hash of this text in ``made_by``, so it must never change.
        return (
            f"Display(top={self.top!r}, threshold={self.threshold!r}, "
            f"predicates_per_pair={self.predicates_per_pair!r})"
        )

    def __post_init__(self) -> None:
        require_count("top", self.top)
        require_count("predicates_per_pair", self.predicates_per_pair)
        if not isinstance(self.threshold, Real) or not 0 <= self.threshold <= 1:
            raise UsageError(f"threshold must be from 0 to 1, not {self.threshold!r}")

    @property
    def candidate_count(self) -> int:
        """How many of the best pairs postprocessing reads."""
        if self.threshold == 0:
            return self.top
        return max(_MIN_CANDIDATE_COUNT, _CANDIDATES_PER_TRIPLET * self.top)


class Features(NamedTuple):
    """A graph, with the model's embedding of each of its objects and relations, in order."""

    graph: SceneGraph
    objects: Floats  # (N, D)
    relations: Floats  # (R, D)


def require_count(name: str, value: object, maximum: float = math.inf) -> None:
    """Raise ``UsageError`` unless ``value`` is an integer from 1 to ``maximum``."""
    if not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        allowed = "1 or more" if maximum == math.inf else f"from 1 to {maximum}"
        raise UsageError(f"{name} must be a whole number, {allowed}, not {value!r}")


def get_box_scale(graph: SceneGraph) -> Floats:
    """Return the factors that turn a normalized box into pixels of the graph's image."""
    return np.array([graph.width, graph.height] * 2, dtype=np.float64)


class PostProcessor:
    """Builds graphs in one vocabulary.

    An ``object_graph`` has the image's name and size and all the predicted objects, in order.
    """

    def __init__(self, vocabulary: Vocabulary, triplet_filter: TripletFilter | None = None) -> None:
        self.vocabulary = vocabulary
        self._filter = triplet_filter or TripletFilter(vocabulary.predicates)

    def build_object_graph(
        self, empty_graph: SceneGraph, predictions: ImagePredictions
    ) -> SceneGraph:
        """Add the predicted objects to a graph that has only the image's name and size."""
        names = *self.vocabulary.objects, "?"  # index -1 is a supplied box of an unlisted class
        return empty_graph.replace(
            labels=[names[i] for i in predictions.label_indices.tolist()],
            boxes=(predictions.boxes * get_box_scale(empty_graph)).round(1),
            object_scores=predictions.object_scores.astype(np.float64).round(4),
        )

    def add_attributes(self, graph: SceneGraph, predictions: ImagePredictions) -> SceneGraph:
        """Add the predicted attributes to supplied objects. A closed vocabulary has none."""
        return graph

    def build_scene_graph(
        self,
        object_graph: SceneGraph,
        predictions: ImagePredictions,
        config: PostProcessConfig,
        *,
        keep_objects: bool = False,
    ) -> Features:
        """Return the result of ``predict`` with its embeddings."""
        labels = object_graph.labels
        object_rows: Ints = np.arange(len(labels))
        filter_objects = config.threshold > 0 and not keep_objects
        if filter_objects:
            object_rows = self._filter.select_objects(labels, predictions)
        pair_rows: Ints = np.flatnonzero(np.isin(predictions.pair_indices, object_rows).all(axis=1))
        predictions = select_pairs(predictions, pair_rows[: config.candidate_count])
        if config.threshold == 0:
            triplets = rank_triplets(predictions, config.top, config.predicates_per_pair)
        else:
            triplets = self._filter.select_triplets(
                labels, predictions, config.top, config.threshold, config.predicates_per_pair
            )
        graph, pair_rows = self._add_relations(object_graph, predictions, *triplets)
        if filter_objects:
            object_rows = self._filter.select_visible_objects(graph, object_rows)
            graph = graph.keep_objects(object_rows)
        object_embeddings = predictions.object_embeddings[object_rows]
        return Features(graph, object_embeddings, predictions.relation_embeddings[pair_rows])

    def build_ranked_graph(
        self, object_graph: SceneGraph, predictions: ImagePredictions
    ) -> SceneGraph:
        """Return the best 100 triplets with one predicate per pair, and the best 100 with any."""
        rankings = [
            np.stack(rank_triplets(predictions, BENCHMARK_TOP, predicates_per_pair))
            for predicates_per_pair in (1, len(self.vocabulary.predicates))
        ]
        return self._add_relations(
            object_graph, predictions, *np.unique(np.hstack(rankings), axis=1)
        )[0]

    def _add_relations(
        self, object_graph: SceneGraph, predictions: ImagePredictions, rows: Ints, predicates: Ints
    ) -> tuple[SceneGraph, Ints]:
        """Return the graph with its relations sorted by score, and their pair rows."""
        scores = compute_relation_scores(select_pairs(predictions, rows))
        scores = scores[np.arange(len(rows)), predicates].astype(np.float64)
        order = np.argsort(-scores, kind="stable")
        graph = object_graph.replace(
            pairs=predictions.pair_indices[rows[order]],
            predicates=[self.vocabulary.predicates[i] for i in predicates[order].tolist()],
            relation_scores=scores[order].round(5),
        )
        return graph, rows[order]


class CalibratedPostProcessor(PostProcessor):
    """Builds an open-vocabulary model's graphs, whose scores are probabilities of being true."""

    def __init__(self, vocabulary: Vocabulary, calibrated_filter: CalibratedFilter) -> None:
        self.vocabulary, self.filter = vocabulary, calibrated_filter

    def build_object_graph(
        self, empty_graph: SceneGraph, predictions: ImagePredictions
    ) -> SceneGraph:
        graph = super().build_object_graph(empty_graph, predictions)
        scores = self.filter.score_objects(graph.labels, predictions).astype(np.float64).round(4)
        return self.add_attributes(graph.replace(object_scores=scores), predictions)

    def add_attributes(self, graph: SceneGraph, predictions: ImagePredictions) -> SceneGraph:
        # The last word of "construction worker" marks it as a person, who gets no color.
        nouns = [
            label if get_category(label) else normalize_name(label).rpartition(" ")[2]
            for label in graph.labels
        ]
        return graph.replace(attributes=self.filter.select_attributes(nouns, predictions))

    def build_scene_graph(
        self,
        object_graph: SceneGraph,
        predictions: ImagePredictions,
        config: PostProcessConfig,
        *,
        keep_objects: bool = False,
    ) -> Features:
        if config.threshold == 0:
            return super().build_scene_graph(object_graph, predictions, config)
        labels, object_scores = object_graph.labels, np.asarray(object_graph.object_scores)
        rows: Ints = np.arange(len(labels))
        if not keep_objects:
            rows = self.filter.select_objects(labels, predictions, object_scores, config.threshold)
        pair_rows: Ints = np.flatnonzero(np.isin(predictions.pair_indices, rows).all(axis=1))
        predictions = select_pairs(predictions, pair_rows[: config.candidate_count])
        scores = self.filter.score_relations(labels, predictions, object_scores)
        pair_rows, predicates = self.filter.select_triplets(
            labels, predictions, scores, config.threshold, config.predicates_per_pair
        )
        omitted_count = max(len(pair_rows) - config.top, 0)
        pair_rows, predicates = pair_rows[: config.top], predicates[: config.top]
        graph = object_graph.replace(
            pairs=predictions.pair_indices[pair_rows],
            predicates=[self.vocabulary.predicates[i] for i in predicates.tolist()],
            relation_scores=scores[pair_rows, predicates].astype(np.float64).round(5),
            omitted_relation_count=omitted_count,
        )
        if not keep_objects:
            thresholds = self.filter.get_thresholds(labels, config.threshold)
            is_confident = object_scores >= get_detail_threshold(thresholds)
            rows = rows[np.isin(rows, graph.pairs) | is_confident[rows]]
            graph = graph.keep_objects(rows)
        embeddings = predictions.object_embeddings[rows], predictions.relation_embeddings[pair_rows]
        return Features(graph, *embeddings)
