"""A single batched pass over the predictions that retains only their match results."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from relscene.errors import DataError
from relscene.evaluation import matching
from relscene.evaluation.attributes import count_attributes
from relscene.evaluation.duplicate_merging import MAX_MERGED_BOXES, merge_duplicates
from relscene.evaluation.graph_table import GraphTable, TripletEncoder, build_table
from relscene.evaluation.ground_truth import GroundTruth, rescale_unless_rotated
from relscene.evaluation.image_matching import ImageMatcher
from relscene.evaluation.matching import UNRANKED, Matches
from relscene.evaluation.precision import DetectionResults
from relscene.evaluation.prediction_statistics import PredictionStatistics
from relscene.evaluation.protocols import AP_DEPTH, MATCH_IOU, Settings
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.graph import SceneGraph

WORST_IMAGE_COUNT = 6
_BATCH_ROWS = 30_000


def _record_results(
    results: DetectionResults,
    images: Ints,
    classes: Ints,
    scores: Floats,
    mask: Mask,
    hits: Matches,
) -> None:
    is_hit = np.zeros(len(mask), bool)
    is_hit[hits.predictions] = True
    results.add_rows(images[mask], classes[mask], scores[mask], is_hit[mask])


class MatchAccumulator:
    """The match result of every true relation and object, and the inputs of the diagnostics."""

    def __init__(self, truth: GroundTruth, settings: Settings, matcher: ImageMatcher) -> None:
        self.truth, self.settings, self.image_matcher = truth, settings, matcher
        self.encoder = TripletEncoder(truth.vocabulary)
        # The best rank that matches each true relation, with and without the graph constraint.
        self.ranks = np.full((2, len(truth.table.predicates)), UNRANKED)
        self.is_detected = np.zeros(len(truth.table.labels), bool)
        self.attribute_counts = np.zeros((3, len(truth.table.labels)), np.int32)
        self.has_prediction = np.zeros(len(truth.graphs), bool)
        self.statistics = PredictionStatistics(truth)
        self.worst_predictions: dict[int, SceneGraph] = {}
        self.ap_results: defaultdict[str, DetectionResults] = defaultdict(DetectionResults)
        # The constrained relations of every image as one class, matched one-to-one.
        self.relation_results = DetectionResults()
        self._recorded_images: set[int] = set()
        self._unscored_encoder = TripletEncoder(truth.vocabulary)  # its names reach no diagnostic

    @property
    def missing_predictions(self) -> list[str]:
        """The names of the scored images that have no prediction."""
        return [str(self.truth.images[i]) for i in np.flatnonzero(~self.has_prediction)]

    def add_predictions(self, predictions: Iterable[SceneGraph]) -> None:
        """Match all ``predictions`` to the ground truth."""
        batch: dict[int, SceneGraph] = {}
        row_count = 0
        for graph in predictions:
            image_index = self.image_matcher.match_image(graph.image)
            if image_index is None:
                continue
            if self.settings.merge_duplicates and len(graph.labels) > MAX_MERGED_BOXES:
                raise DataError(
                    f"the prediction for {graph.image} has {len(graph.labels):,} boxes; "
                    f"--merge-duplicates accepts at most {MAX_MERGED_BOXES:,}, so keep the best"
                )
            if image_index >= len(self.truth.graphs):  # it has no true relation
                table = self._build_table({image_index: graph}, self._unscored_encoder)
                self._match_relations(table, is_scored=False)
                continue
            size = self.truth.read_image_size(image_index) if graph.width else None
            batch[image_index] = rescale_unless_rotated(graph, *size) if size else graph
            self.statistics.record_graph(image_index, graph, batch[image_index], size)
            row_count += 10 + len(graph.labels) + len(graph.predicates)
            if row_count >= _BATCH_ROWS:
                self._match_batch(batch)
                batch, row_count = {}, 0
        if batch:
            self._match_batch(batch)
        self.image_matcher.check_ties()

    def _build_table(self, batch: dict[int, SceneGraph], encoder: TripletEncoder) -> GraphTable:
        """Flatten ``batch``, and discard the relation results that it replaces."""
        if replaced := self._recorded_images.intersection(batch):
            self.relation_results.remove_images(np.array(list(replaced)))
        self._recorded_images.update(batch)
        table = build_table(list(batch.values()), encoder, np.array(list(batch)))
        return merge_duplicates(table) if self.settings.merge_duplicates else table

    def _match_batch(self, batch: dict[int, SceneGraph]) -> None:
        images = np.array(list(batch))
        if len(replaced := images[self.has_prediction[images]]):  # by a longer path match
            self.ranks[:, np.isin(self.truth.table.relation_images, replaced)] = UNRANKED
            objects = np.isin(self.truth.table.object_images, replaced)
            self.is_detected[objects], self.attribute_counts[:, objects] = False, 0
            for results in self.ap_results.values():
                results.remove_images(replaced)
        self.has_prediction[images] = True
        table = self._build_table(batch, self.encoder)
        self._match_objects(table)
        self._match_relations(table)
        candidates = self.worst_predictions | batch
        worst_images = sorted(candidates, key=self._compute_sort_key)[:WORST_IMAGE_COUNT]
        self.worst_predictions = {image: candidates[image] for image in worst_images}

    def _match_objects(self, table: GraphTable) -> None:
        images, truth = table.object_images, self.truth
        order = np.argsort(-table.object_scores, kind="stable")
        keys = images * len(self.encoder.labels.names) + table.labels
        ranks = np.empty(len(order), np.int64)
        ranks[order] = matching.count_previous_occurrences(keys[order])
        mask = ranks < AP_DEPTH
        compute_iou = matching.make_object_iou(table.boxes, truth.table.boxes)
        matches = truth.object_index.find_matches(images, table.labels, mask, compute_iou)
        self.is_detected[matches.targets] = True
        self.statistics.record_box_formats(table, mask, self.is_detected)
        assigned = matching.assign_by_max_iou(matches, ranks)
        if not self.settings.task.provides_labels:
            columns = images, table.labels, table.object_scores
            _record_results(self.ap_results["mAP"], *columns, mask, assigned)
        if truth.has_attributes:
            counts = count_attributes(table, truth.table, assigned)
            self.attribute_counts[:, assigned.targets] = counts

    def _match_relations(self, table: GraphTable, *, is_scored: bool = True) -> None:
        protocol, depth = self.settings.protocol, self.settings.depth
        constrained, unconstrained = matching.rank_triplets(table, protocol)

        def find_matches(mask: Mask, *, union_box: bool) -> Matches:
            compute_iou = matching.make_triplet_iou(table, self.truth.table, union_box=union_box)
            index = self.truth.relation_index
            return index.find_matches(table.relation_images, table.triplet_ids, mask, compute_iou)

        mask = np.minimum(constrained, unconstrained) < depth
        matches = find_matches(mask, union_box=self.settings.task.union_box)
        mask = constrained < AP_DEPTH
        hits = matching.assign_greedily(matches.select_rows(mask[matches.predictions]), constrained)
        columns = table.relation_images, 0 * table.predicates, table.relation_scores
        _record_results(self.relation_results, *columns, mask, hits)
        if not is_scored:
            return
        self.statistics.record_batch(table, constrained, unconstrained)
        for best_ranks, ranks in zip(self.ranks, (constrained, unconstrained), strict=True):
            hits = matches.select_rows(ranks[matches.predictions] < depth)
            if protocol.one_to_one:
                hits = matching.assign_greedily(hits, ranks)
            np.minimum.at(best_ranks, hits.targets, ranks[hits.predictions])
        if protocol.weighted_ap:
            columns = table.relation_images, table.predicates, table.relation_scores
            by_metric = {"wmAP_rel": matches, "wmAP_phr": find_matches(mask, union_box=True)}
            for metric, hits in by_metric.items():
                hits = hits.select_rows(mask[hits.predictions] & (hits.ious > MATCH_IOU))
                assigned = matching.assign_by_max_iou(hits, constrained)
                _record_results(self.ap_results[metric], *columns, mask, assigned)

    def find_false_negatives(self, image_index: int) -> Mask:
        """Return which true relations of an image are unmatched at the largest constrained K."""
        return self.ranks[0, self.truth.get_relation_slice(image_index)] >= self.settings.ks[-1]

    def _compute_sort_key(self, image_index: int) -> tuple[int, int]:
        """Return true positives minus false negatives, so that the worst image sorts first."""
        is_missed = self.find_false_negatives(image_index)
        return len(is_missed) - 2 * int(np.count_nonzero(is_missed)), image_index
