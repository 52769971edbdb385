"""Statistics of the streamed predictions, from which ``diagnostics`` derives its warnings."""

from collections import Counter

import numpy as np

from relscene.evaluation.graph_table import GraphTable
from relscene.evaluation.ground_truth import GroundTruth
from relscene.evaluation.matching import UNRANKED, make_object_iou
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.graph import SceneGraph

_SAMPLE_SIZE = 48
# Sampled graphs are compared pairwise, so their size is bounded.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_BOX_PAIRS = 1_000, 100_000
_MAX_NORMALIZED_COORDINATE = 1.5  # a normalized box may extend slightly past the image


def has_normalized_boxes(graph: SceneGraph) -> bool:
    """Return whether the boxes are fractions of the image size although pixels are required."""
    return graph.width != 1 and 0 < float(graph.boxes.max(initial=0)) <= _MAX_NORMALIZED_COORDINATE


def _compute_extents(table: GraphTable, image_count: int) -> Floats:
    """Return the (image_count, 2) maximum x and y of each image's boxes, at least 1."""
    extents = np.ones((2, image_count))
    for row, coordinates in zip(extents, table.boxes.T[2:], strict=True):
        np.maximum.at(row, table.object_images, coordinates)
    return extents.T


class PredictionStatistics:
    """Counts over all predictions, and a sample of whole graphs. Keys are image indices."""

    def __init__(self, truth: GroundTruth) -> None:
        self._truth = truth
        sizes = np.array([(graph.width or 0, graph.height or 0) for graph in truth.graphs])
        self._sizes = np.where(sizes, sizes, _compute_extents(truth.table, len(sizes)))
        self.sample: dict[int, SceneGraph] = {}
        self.label_counts: Counter[int] = Counter()
        self.predicate_counts: Counter[int] = Counter()
        self.rescaled: dict[int, str] = {}  # both sizes, formatted
        self.rotated: dict[int, str] = {}
        self.box_formats: dict[int, str] = {}  # the suspected wrong format
        self.normalized: set[int] = set()
        self.unscored_objects: set[int] = set()
        self.unscored_relations: set[int] = set()
        self.unsorted: set[int] = set()
        self.max_relation_count = 0
        self.constraint_has_effect = False

    def record_graph(
        self, image: int, original: SceneGraph, graph: SceneGraph, true_size: tuple[int, int] | None
    ) -> None:
        """Record a prediction. ``graph`` is ``original`` after rescaling to ``true_size``."""
        if len(self.sample) < _SAMPLE_SIZE or image in self.sample:
            true_graph = self._truth.graphs[image]
            if (
                0 < len(graph.labels) * len(true_graph.labels) <= _MAX_SAMPLE_BOX_PAIRS
                and max(len(graph.labels), len(true_graph.predicates)) <= _MAX_SAMPLE_ROWS
            ):
                self.sample[image] = graph.keep_relations(
                    range(min(len(graph.predicates), _MAX_SAMPLE_ROWS))
                )
        if true_size and original.height and (original.width, original.height) != true_size:
            sizes = "{}x{}, not {}x{}".format(original.width, original.height, *true_size)
            (self.rotated if graph is original else self.rescaled)[image] = sizes
        if has_normalized_boxes(original):
            self.normalized.add(image)
        if graph.object_scores is None and graph.labels:
            self.unscored_objects.add(image)
        if graph.relation_scores is None and graph.predicates:
            self.unscored_relations.add(image)

    def record_batch(self, table: GraphTable, constrained: Ints, unconstrained: Ints) -> None:
        """Record a batch, given its ranks with and without the graph constraint."""
        for counter, indices in (
            (self.label_counts, table.labels),
            (self.predicate_counts, table.predicates),
        ):
            counts = np.bincount(indices)
            used = np.flatnonzero(counts)
            counter.update(dict(zip(used.tolist(), counts[used].tolist(), strict=True)))
        images = table.relation_images
        is_ascending = (np.diff(table.relation_scores) > 0) & (np.diff(images) == 0)
        self.unsorted.update(images[1:][is_ascending].tolist())
        max_rank = int(unconstrained[unconstrained < UNRANKED].max(initial=-1))
        self.max_relation_count = max(self.max_relation_count, max_rank + 1)
        self.constraint_has_effect |= bool((constrained != unconstrained).any())

    def record_box_formats(self, table: GraphTable, mask: Mask, is_detected: Mask) -> None:
        """Record the images in which another box format would detect far more true objects."""
        truth, images, boxes = self._truth.table, table.object_images, table.boxes
        image_count = len(self._sizes)
        detected = np.bincount(truth.object_images, is_detected)
        # Far more is at least two objects, and at least half of the image's objects.
        required = detected + np.maximum(np.bincount(truth.object_images) / 2, 2)
        mask = mask & (required <= np.bincount(truth.object_images))[images]
        scales = np.tile((self._sizes / _compute_extents(table, image_count))[images], 2)
        conversions = {
            "[y1, x1, y2, x2]": boxes[:, [1, 0, 3, 2]],
            "[x, y, width, height]": boxes + boxes[:, [0, 1, 0, 1]] * [0, 0, 1, 1],
            "in pixels of a resized image": boxes * scales,
        }
        for box_format, converted in conversions.items():
            compute_iou = make_object_iou(converted, truth.boxes)
            matches = self._truth.object_index.find_matches(images, table.labels, mask, compute_iou)
            matched_images = truth.object_images[np.unique(matches.targets)]
            counts = np.bincount(matched_images, minlength=image_count)
            for image in set(np.flatnonzero(counts >= required).tolist()) - self.normalized:
                self.box_formats[image], required[image] = box_format, counts[image] + 1
