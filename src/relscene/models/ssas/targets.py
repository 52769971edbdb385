"""SSAS's training settings, and the queries and masks that it learns from.

Shapes: Q queries, N objects, C classes, G grid side. The index after the last class or predicate
means "unknown".
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat

from relscene.models.trainable import Example, Sample, Settings
from relscene.structures.boxes import Floats, Ints, Mask, containment_matrix, grid_masks
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary, flip_predicate

_MAX_QUERIES_PER_IMAGE, _MIN_VISIBLE_FRACTION = 16, 0.25


class SsasOptions(Settings):
    """The top-level keys of an SSAS recipe."""

    backbone_weights: str = ""  # the ResNet's hub name; random weights if empty
    use_word_vectors: bool = Field(default=True, alias="words")  # to initialize class embeddings
    positive_weight: PositiveFloat = Field(default=2.5, alias="positive")  # of a cell in a true box
    iou_weight: NonNegativeFloat = Field(default=3.0, alias="overlap")
    presence_weight: NonNegativeFloat = 20.0  # of the mean cross-entropy over the classes
    batch_queries: bool = False  # an example is one query, instead of an image with its queries
    # Flips and crops the frozen backbone's token grid, which needs no further cached view. It is
    # the minimum relative side of a crop; 0 disables both.
    token_crop_scale: float = Field(default=0, ge=0, le=1)
    # Probabilities that a query has an unknown subject (and as often an unknown object), an unknown
    # predicate, or a class that is absent from the image.
    unknown_entity_rate: float = Field(default=0.06, ge=0, le=0.4, alias="unknown")
    unknown_predicate_rate: float = Field(default=0.03, ge=0, le=1, alias="unknown_predicate")
    absent_rate: float = Field(default=0.08, ge=0, le=0.2, alias="absent")


@dataclass(frozen=True)
class QuerySampler:
    """Builds ``Targets.extras``: "queries" (Q, 3), "masks" (Q, 2, G, G), "role_weights" (Q, 2),
    and perhaps "window" (4,). A stage with images adds "is_present" and "presence_weights" (C,),
    and one without adds "attention" (Q, 2, G, G).
    """

    vocabulary: Vocabulary
    grid_size: int
    options: SsasOptions
    use_images: bool

    def __call__(self, sample: Sample) -> dict[str, NDArray[Any]]:
        graph, rng, vocabulary = sample.graph, sample.rng, self.vocabulary
        extras: dict[str, NDArray[Any]] = {}
        if (scale := self.options.token_crop_scale) and not sample.example.is_validation:
            graph, extras["window"] = _sample_window(graph, scale, rng)
        labels = np.array([vocabulary.find_object(label) for label in graph.labels], np.int64)
        cells = grid_masks(graph.boxes, self.grid_size)
        pairs, predicates = _select_relations(graph, vocabulary)
        triplets = np.stack([labels[pairs[:, 0]], predicates, labels[pairs[:, 1]]], axis=1)
        queries, query_indices = np.unique(triplets, axis=0, return_inverse=True)
        masks = np.zeros((len(queries), 2, self.grid_size, self.grid_size), bool)
        np.logical_or.at(masks, query_indices, cells[pairs])
        rows = rng.permutation(len(queries))[:_MAX_QUERIES_PER_IMAGE]
        queries, masks, weights = queries[rows], masks[rows], np.ones((len(rows), 2), np.float32)
        is_unknown = rng.random(len(rows)) < self.options.unknown_predicate_rate
        queries[is_unknown, 1] = len(vocabulary.predicates)
        extras |= {"queries": queries, "masks": masks, "role_weights": weights}
        if not self.use_images:
            is_queried = queries[:, ::2, None] == labels
            attention = _simulate_attention(is_queried, graph.boxes, self.grid_size, rng)
            return extras | {"attention": attention}
        is_present = np.isin(np.arange(len(vocabulary.objects)), labels)
        # An auxiliary source may have another name for a class, so it gives no negatives.
        is_labeled = is_present | (not sample.example.is_auxiliary)
        extras["is_present"] = is_present.astype(np.float32)
        extras["presence_weights"] = self.options.presence_weight * is_labeled
        for row, draw in enumerate(rng.random(len(rows))):
            role, label = rng.integers(2), rng.integers(len(vocabulary.objects))
            if draw < 2 * self.options.unknown_entity_rate:
                queries[row, 2 * role] = len(vocabulary.objects)
            elif (
                1 - draw < self.options.absent_rate
                and vocabulary.objects[label] not in sample.example.graph.labels
            ):
                queries[row, 2 * role], masks[row, role], weights[row, 1 - role] = label, False, 0
        return extras


def split_by_query(example: Example) -> list[Example]:
    """Return one example per distinct triplet of names. Each keeps all the objects."""
    graph, rows = example.graph, defaultdict(list)
    for row, (subject, predicate, target, _) in enumerate(graph.relations):
        rows[graph.labels[subject], predicate, graph.labels[target]].append(row)
    return [replace(example, graph=graph.keep_relations(each)) for each in rows.values()]


def _sample_window(
    graph: SceneGraph, min_scale: float, rng: np.random.Generator
) -> tuple[SceneGraph, Floats]:
    """Return the graph within a random window, and that window. x1 > x2 means a flip."""
    size = rng.uniform(min_scale, 2 - min_scale, 2).clip(max=1)
    origin = rng.uniform(0, 1 - size)
    window = np.concatenate([origin, origin + size])
    is_visible = containment_matrix(graph.boxes, window[None])[:, 0] >= _MIN_VISIBLE_FRACTION
    if rng.random() < 0.5:
        window = window[[2, 1, 0, 3]]
        graph = graph.replace(predicates=map(flip_predicate, graph.predicates))
    corners = (graph.boxes.reshape(-1, 2, 2) - window[:2]) / (window[2:] - window[:2])
    boxes = np.sort(corners, axis=1).reshape(-1, 4).clip(0, 1)
    return graph.replace(boxes=boxes).keep_objects(is_visible), window


def compute_mean_offsets(graphs: Iterable[SceneGraph], vocabulary: Vocabulary) -> Floats:
    """(P, 2): each predicate's mean offset from the subject's center to the object's."""
    sums, counts = (np.zeros((len(vocabulary.predicates), width), np.float32) for width in (2, 1))
    for graph in graphs:
        pairs, predicates = _select_relations(graph, vocabulary)
        centers = graph.boxes.reshape(-1, 2, 2).mean(1)
        np.add.at(sums, predicates, centers[pairs[:, 1]] - centers[pairs[:, 0]])
        np.add.at(counts, predicates, 1)
    sums /= counts.clip(min=1)
    return sums


def _select_relations(graph: SceneGraph, vocabulary: Vocabulary) -> tuple[Ints, Ints]:
    """Return the pairs and predicate indices of the relations whose predicate is known."""
    indices = list(map(vocabulary.find_predicate, graph.predicates))
    rows = [row for row, index in enumerate(indices) if index is not None]
    return graph.pairs[rows], np.array([indices[row] for row in rows], np.int64)


def _simulate_attention(
    is_queried: Mask, boxes: Floats, grid_size: int, rng: np.random.Generator
) -> Floats:
    """Return noisy attention (Q, 2, G, G) to the objects ``is_queried`` (Q, 2, N).

    Like a trained neck's, it has displaced edges and holes, misses some objects, and responds to
    other classes and to unlabeled instances.
    """
    sizes = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    unlabeled = boxes + np.tile(rng.normal(0, [0.3, 0.07], (len(boxes), 2)), 2)
    unlabeled += rng.uniform(0, 0.25, (len(boxes), 1)) * sizes * [1, 1, -1, -1]
    boxes = np.concatenate([boxes + rng.normal(0, 0.1, boxes.shape) * sizes, unlabeled])
    edges, centers = grid_size * boxes[..., None], np.arange(grid_size) + 0.5
    depths = np.minimum(centers - edges[:, :2], edges[:, 2:] - centers)  # in cells, (2N, 2, G)
    profiles = 0.5 + 0.5 * np.tanh(1.2 * (depths + 0.6))
    blobs = profiles[:, 1, :, None] * profiles[:, 0, None]
    blobs /= blobs.max(axis=(1, 2), keepdims=True).clip(min=0.5)
    shape = is_queried.shape
    labeled_peaks = np.where(is_queried, rng.normal(7.5, 3, shape), rng.normal(-1, 4, shape))
    peaks = np.concatenate([labeled_peaks, is_queried * rng.normal(2, 5, shape)], axis=2)
    logits = (peaks[..., None, None] * blobs).max(axis=2, initial=0) - 5
    smoothing = np.exp(-(((centers[:, None] - centers) / 1.5) ** 2))
    logits += 0.6 * smoothing @ rng.normal(size=logits.shape) @ smoothing
    return np.asarray(np.logaddexp(0, logits), np.float32)
