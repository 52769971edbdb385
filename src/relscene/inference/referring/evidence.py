"""What an open-vocabulary network reports about one image, for any query.

The backbones run once. The head runs once for the graph, once with every name competing, once per
noun that those names do not cover, and once per batch of relations.

Shapes: N candidates, E embedding width, A attribute names, P predicate names.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched

import numpy as np

from relscene.inference.backends import DeviceArrays
from relscene.inference.input_image import InputImage
from relscene.inference.postprocessing import (
    CalibratedPostProcessor,
    PostProcessConfig,
)
from relscene.inference.preprocessing import Views
from relscene.inference.referring.implications import find_implying_objects
from relscene.inference.referring.terms import Noun, Predicate, TermResolver
from relscene.inference.session import InferenceSession
from relscene.inference.triplets import ImagePredictions
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints
from relscene.structures.predictions import InputObjects, TextEmbeddings

# The subject's noun, the predicate and the object's noun. None is a wildcard.
type RelationKey = tuple[Noun | None, Predicate, Noun | None]
type _NounPair = tuple[Noun | None, Noun | None]

_MAX_CANDIDATE_COUNT, _MAX_WILDCARD_COUNT = 8, 16  # besides the graph's objects
_NOUN_CACHE_SIZE, _NOUN_PAIRS_PER_PASS = 64, 24
_COSINE_SCALE = 25.0


@dataclass(frozen=True)
class Candidates:
    """The distinct objects that a noun or a wildcard may denote."""

    noun: Noun | None
    detections: ImagePredictions  # the pass that reports this noun
    boxes: Floats  # (N, 4), normalized
    labels: list[str]  # the graph's label, else the noun
    graph_indices: Ints  # (N,): the graph's object with an implying label, or -1
    graph_scores: Floats  # (N,): the calibrated score of a detection with an implying label, or 0
    embeddings: Floats  # (N, E)
    label_embeddings: Floats  # (N, E): the relation head's input
    attribute_scores: Floats  # (N, A)
    name_shares: Floats  # (N,): the noun's zero-shot probability relative to the built-in names


class _ImageSession(InferenceSession):
    """A view of a session that reuses the backbones' features of one image."""

    def __init__(self, session: InferenceSession, views: Views) -> None:
        vars(self).update(vars(session))
        self._features = session.extract_features("sgdet", [views])

    def extract_features(self, graph_name: str, images: Sequence[Views]) -> DeviceArrays:
        return self._features


class ImageEvidence:
    """``graph`` is the result of ``predict`` at ``graph_threshold``."""

    def __init__(
        self,
        session: InferenceSession,
        resolver: TermResolver,
        graph_threshold: float,
        image: InputImage,
    ) -> None:
        self.resolver, self._views = resolver, image.views
        self._session = _ImageSession(session, image.views)
        space = resolver.graph_space
        postprocessor = space.postprocessor
        assert isinstance(postprocessor, CalibratedPostProcessor)
        self._filter = postprocessor.filter
        self._graph_detections = space.map_predictions(self._detect(space.text))
        self._objects = postprocessor.build_object_graph(image.empty_graph, self._graph_detections)
        config = PostProcessConfig(threshold=graph_threshold)
        self.graph = postprocessor.build_scene_graph(
            self._objects, self._graph_detections, config
        ).graph
        nodes = zip(self.graph.labels, map(tuple, self.graph.boxes), strict=True)
        indices = {node: index for index, node in enumerate(nodes)}
        nodes = zip(self._objects.labels, map(tuple, self._objects.boxes), strict=True)
        self._graph_indices = np.array([indices.pop(node, -1) for node in nodes], np.intp)
        self.detections = self._detect(resolver.text)
        assert self.detections.image_embeddings is not None
        self.image_embedding: Floats = self.detections.image_embeddings
        table = resolver.objects
        rows = table.output_indices >= 0
        self._competitors = table.embeddings[rows], table.log_priors[rows]
        self._shared_totals = self._sum_likelihoods(
            [self._graph_detections, self.detections], *self._competitors
        )
        self.get_candidates = lru_cache(_NOUN_CACHE_SIZE)(self._find_candidates)

    def score_relations(self, keys: Iterable[RelationKey]) -> dict[RelationKey, Floats]:
        """Return the predicate scores (2, subjects, objects, P) of each key's candidates.

        The first entry is from the subject to the object, and the second is the reverse.
        """
        groups: dict[int, list[RelationKey]] = defaultdict(list)
        for key in dict.fromkeys(keys):
            groups[id(key[1].text)].append(key)
        results: dict[RelationKey, Floats] = {}
        for group in groups.values():
            scores: dict[_NounPair, Floats] = {}
            noun_pairs = dict.fromkeys(key[::2] for key in group)
            for batch in batched(noun_pairs, _NOUN_PAIRS_PER_PASS, strict=False):
                scores |= self._score_noun_pairs(batch, group[0][1].text)
            results |= {key: scores[key[::2]] for key in group}
        return results

    def _score_noun_pairs(
        self, noun_pairs: Sequence[_NounPair], text: TextEmbeddings[Floats]
    ) -> dict[_NounPair, Floats]:
        candidates = {noun: self.get_candidates(noun) for pair in noun_pairs for noun in pair}
        boxes = np.vstack([each.boxes for each in candidates.values()])
        ends = np.cumsum([len(each.boxes) for each in candidates.values()])
        rows = dict(zip(candidates, np.split(np.arange(len(boxes)), ends[:-1]), strict=True))
        is_pair = np.zeros((len(boxes), len(boxes)), bool)
        for subject, target in noun_pairs:
            is_pair[np.ix_(rows[subject], rows[target])] = True
        pairs = np.argwhere((is_pair | is_pair.T) & ~np.eye(len(boxes), dtype=bool))
        objects = InputObjects(
            *(boxes, np.ones(len(boxes), np.float32), pairs, np.zeros(len(boxes), np.int64)),
            np.vstack([each.label_embeddings for each in candidates.values()]),
        )
        output = self._session.predict_objects(
            self._views, text, objects, len(pairs), with_embeddings=False
        )
        # Pairs without a prediction index a last row of zeros.
        scores, pair_rows = (
            np.pad(output.predicate_scores, [(0, 1), (0, 0)]),
            np.full(is_pair.shape, -1),
        )
        pair_rows[tuple(output.pair_indices.T)] = np.arange(len(output.pair_indices))
        directed_rows = np.stack([pair_rows, pair_rows.T])
        return {(s, o): scores[directed_rows[:, rows[s]][:, :, rows[o]]] for s, o in noun_pairs}

    def _detect(self, text: TextEmbeddings[Floats]) -> ImagePredictions:
        *_, predictions = self._session.detect([self._views], text)[0].values()
        return predictions

    @staticmethod
    def _sum_likelihoods(
        passes: Sequence[ImagePredictions], embeddings: Floats, log_priors: Floats
    ) -> Floats:
        """Return each detection's unnormalized zero-shot probability of these names."""
        cosines = np.vstack([each.object_embeddings for each in passes]) @ embeddings.T
        totals: Floats = np.exp(_COSINE_SCALE * cosines + log_priors).sum(axis=1)
        return totals

    def _find_candidates(self, noun: Noun | None) -> Candidates:
        """Rank the boxes of all passes by their evidence for ``noun``, and suppress duplicates."""
        passes, labels = [self._graph_detections, self.detections], list(self._objects.labels)
        totals = self._shared_totals
        if noun and noun.needs_detection:
            passes.append(self._detect(self.resolver.build_detection_text(noun)))
            totals = np.hstack([totals, self._sum_likelihoods(passes[2:], *self._competitors)])
        boxes, embeddings, rankings = (
            np.concatenate([getattr(each, name) for each in passes])
            for name in ("boxes", "object_embeddings", "ranking_scores")
        )
        rows: Ints = np.arange(len(labels))
        if noun:
            rows = rows[find_implying_objects(noun.word, labels)]
        graph_indices, graph_scores = np.full(len(boxes), -1), np.zeros(len(boxes))
        graph_indices[rows] = self._graph_indices[rows]
        graph_scores[rows] = np.asarray(self._objects.object_scores)[rows]
        if noun:
            shares = self._sum_likelihoods(passes, noun.embeddings, noun.log_priors) / totals
            priorities = 0.1 * shares.clip(max=1) * rankings + 1e-30
            priorities[rows] += rankings[rows]
            related_indices = noun.indices + noun.parent_indices
            priorities += 0.2 * lookup_label_scores(boxes, self.detections, related_indices)[1]
            priorities += lookup_label_scores(boxes, passes[-1], noun.detection_indices)[1]
            labels = [
                labels[i] if index >= 0 else noun.word for i, index in enumerate(graph_indices)
            ]
            kinds = [noun.word] * len(boxes)
        else:
            shares, priorities = np.ones(len(boxes)), graph_scores * rankings
            kinds = labels = labels + [""] * (len(boxes) - len(labels))
        is_stated = graph_indices >= 0
        ones = np.ones(len(boxes))  # only the priorities rank these boxes
        pool = self.detections._replace(boxes=boxes, object_scores=priorities, ranking_scores=ones)
        rows = self._filter.select_objects(kinds, pool, priorities + 9 * is_stated, 1e-31)
        rows = rows[~is_stated[rows]][: _MAX_CANDIDATE_COUNT if noun else _MAX_WILDCARD_COUNT]
        rows = np.hstack([np.flatnonzero(is_stated), rows])
        labels = [labels[row] for row in rows]
        if noun:
            logits = _COSINE_SCALE * embeddings[rows] @ noun.embeddings.T + noun.log_priors
            label_embeddings = noun.embeddings[logits.argmax(axis=1)]
        else:
            label_embeddings = self.resolver.builder.embed_labels(labels)
        # The graph's pass has the caller's attribute names, so its boxes use their nearest box's.
        start = len(self._objects.labels)
        nearest = box_ops.iou_matrix(boxes[rows], boxes[start:]).argmax(axis=1)
        attribute_scores = np.vstack([each.attribute_scores for each in passes[1:]])[nearest]
        return Candidates(
            *(noun, passes[-1], boxes[rows], labels, graph_indices[rows], graph_scores[rows]),
            *(embeddings[rows], label_embeddings, attribute_scores, shares[rows]),
        )


def lookup_label_scores(
    boxes: Floats, detections: ImagePredictions, label_indices: Sequence[int]
) -> Floats:
    """Return the object and ranking scores (2, N) of those labels' detections on each box."""
    rows = np.isin(detections.label_indices, label_indices)
    iou = box_ops.iou_matrix(boxes, detections.boxes[rows])
    scores = np.stack([detections.object_scores[rows], detections.ranking_scores[rows]])
    best_scores: Floats = (scores[:, None] * iou * (iou > 0.5)).max(axis=2, initial=0)
    return best_scores
