"""What an index stores of an open-vocabulary model's predictions.

The default graph favors precision. Ranking also needs the weaker objects, attributes and relations.
"""

from collections.abc import Iterable, Iterator
from sqlite3 import Connection
from typing import Any

import numpy as np

from relscene.formats.image import ImageSource
from relscene.inference.model import ImageAnalysis, Model
from relscene.inference.postprocessing import CalibratedPostProcessor, PostProcessConfig
from relscene.inference.triplets import select_pairs
from relscene.search.embeddings import EmbeddingSpace
from relscene.search.graph_storage import KINDS, MIN_LISTED_ATTRIBUTE_SCORE, Entry, register_names
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph

_MAX_OBJECT_COUNT, _MAX_RELATION_COUNT, _MAX_WEAK_ATTRIBUTE_COUNT = 24, 64, 2
_MIN_SCORE, _MIN_ATTRIBUTE_SCORE = 0.1, 0.15
# The calibrated score hardly separates the predicates of one pair, so each is also weighted by
# this power of its raw score relative to the pair's best.
_PREDICATE_RATIO_EXPONENT = 0.25
_LISTED_ATTRIBUTE_SCORE = 0.8  # at least


class EvidenceExtractor:
    """Stands in for the model in a ``PredictionJob``. ``entry`` belongs to the latest graph."""

    entry: Entry

    def __init__(self, model: Model, space: EmbeddingSpace) -> None:
        self._model, self._space = model, space
        assert isinstance(model.postprocessor, CalibratedPostProcessor)
        self._postprocessor = model.postprocessor

    def register_names(self, connection: Connection) -> None:
        """Store all the model's names, so that one it never predicted counts as absent."""
        objects, predicates = self._model.vocabulary.objects, self._model.vocabulary.predicates
        for kind, names in zip(
            KINDS, (objects, predicates, self._model.attribute_names), strict=True
        ):
            register_names(connection, kind, names)

    def predict_many(
        self, sources: Iterable[ImageSource], *, batch_size: int | None, on_error: Any, **_: Any
    ) -> Iterator[SceneGraph]:
        """Yield the stored graph of each image."""
        config = PostProcessConfig(top=1, threshold=0)  # the cheapest graph: only its size is used
        for analysis in self._model.analyze_many(
            sources, config, batch_size=batch_size, on_error=on_error
        ):
            self.entry = self.build_entry(analysis)
            yield self.entry.graph

    def build_entry(self, analysis: ImageAnalysis) -> Entry:
        """Return the entry of one image. A blank image has no embeddings."""
        predictions, size = analysis.predictions, analysis.features.graph
        graph = SceneGraph(width=size.width, height=size.height)
        if predictions.image_embeddings is None:
            return Entry.from_graph(graph)
        graph = self._postprocessor.build_object_graph(graph, predictions)
        labels, object_scores = graph.labels, np.asarray(graph.object_scores)
        calibrated_filter = self._postprocessor.filter
        rows = calibrated_filter.select_objects(labels, predictions, object_scores, _MIN_SCORE)
        rows = rows[:_MAX_OBJECT_COUNT]
        is_kept = np.isin(predictions.pair_indices, rows).all(axis=1)
        pairs = select_pairs(predictions, np.flatnonzero(is_kept))
        ratios = pairs.predicate_scores / pairs.predicate_scores.max(axis=1, keepdims=True).clip(
            1e-9
        )
        scores = calibrated_filter.score_relations(labels, pairs, object_scores)
        scores = scores * ratios**_PREDICATE_RATIO_EXPONENT
        candidates = np.argwhere(scores >= _MIN_SCORE)
        order = np.argsort(-scores[*candidates.T], kind="stable")[:_MAX_RELATION_COUNT]
        pair_rows, predicates = candidates[order].T
        graph = graph.replace(
            pairs=pairs.pair_indices[pair_rows],
            predicates=[self._model.vocabulary.predicates[i] for i in predicates.tolist()],
            relation_scores=scores[pair_rows, predicates].astype(np.float64).round(4),
        ).keep_objects(rows)
        attribute_rows = zip(graph.attributes, predictions.attribute_scores[rows], strict=True)
        # One region for each label, the most salient first.
        region_rows = rows[[graph.labels.index(label) for label in dict.fromkeys(graph.labels)]]
        regions = predictions.object_embeddings[region_rows]
        return Entry(
            graph,
            [self._score_attributes(*row) for row in attribute_rows],
            self._space.encode_embeddings(predictions.image_embeddings, regions),
        )

    def _score_attributes(self, listed_names: Iterable[str], row: Floats) -> dict[str, float]:
        names = self._model.attribute_names
        scores = {
            name: max(float(row[names.index(name)]), _LISTED_ATTRIBUTE_SCORE)
            for name in listed_names
        }
        order = np.argsort(-row[: len(names)])[: len(scores) + _MAX_WEAK_ATTRIBUTE_COUNT]
        for index in order[row[order] >= _MIN_ATTRIBUTE_SCORE].tolist():
            scores.setdefault(names[index], min(row[index], MIN_LISTED_ATTRIBUTE_SCORE - 0.01))
        return scores
