"""The evidence of one sampled frame: where each track is, and how each relation is scored."""

from collections.abc import Iterable

import numpy as np

from relscene.structures.boxes import Floats, iou_matrix, select_nms_indices
from relscene.structures.graph import SceneGraph, SceneObject
from relscene.video.samples import Sample
from relscene.video.tracking import MIN_WEAK_IOU, TRACK_TIMEOUT, Tracker, build_compatibility_matrix

_MIN_DUPLICATE_IOU = 0.3
_MIN_WEAK_SCORE = 0.1

type RelationKey = tuple[int, str, int]  # subject track id, predicate, object track id


class Observation:
    """A track is located by a strong detection, else by its static pixels, else by a weak one.

    Strong detections are the objects of the sample's graph, and weak ones its other candidates.
    """

    def __init__(self, sample: Sample, tracker: Tracker, previous: Observation | None) -> None:
        self.number, self.time, self.motion, (self.graph, self._candidates) = sample
        strong_objects = self.graph.objects
        self._weak_objects = _select_weak_objects(self.graph, self._candidates)
        objects = strong_objects + self._weak_objects
        detections = SceneGraph([item.label for item in objects], _stack_boxes(objects))
        track_ids = tracker.assign_ids(detections, self.time, len(self._weak_objects))
        self.strong_ids = track_ids[: len(strong_objects)]
        self.objects = {i: item for i, item in zip(track_ids, objects, strict=True) if i}
        self.static_ids: set[int] = set()  # unchanged since the previous sample
        for track_id, item in previous.objects.items() if previous else ():
            if self.motion.is_static(box := item.box + self.motion.shift):
                self.static_ids.add(track_id)
                if track_id not in self.strong_ids and tracker.move_track(track_id, box, self.time):
                    self.objects[track_id] = _replace_box(item, box)
        self.detected_scores: dict[RelationKey, float] = {
            (track_ids[subject], predicate, track_ids[target]): score or 0
            for subject, predicate, target, score in self.graph.relations
        }
        self._predicates = np.array(self._candidates.predicates, object)
        self._candidate_scores: dict[RelationKey, float] = {}

    def compute_candidate_score(self, key: RelationKey) -> float:
        """Return the best score of the candidates with the predicate and boxes of ``key``."""
        candidates = self._candidates
        if candidates.relation_scores is None or not self.objects.keys() >= set(key[::2]):
            return 0
        if key not in self._candidate_scores:
            boxes = _stack_boxes(self.objects[track_id] for track_id in key[::2])
            is_duplicate = iou_matrix(boxes, candidates.boxes) >= _MIN_DUPLICATE_IOU
            rows = np.flatnonzero(is_duplicate[[0, 1], candidates.pairs].all(axis=1))
            scores = candidates.relation_scores[rows[self._predicates[rows] == key[1]]]
            self._candidate_scores[key] = float(scores.max(initial=0))
        return self._candidate_scores[key]

    def extend_track_backward(self, track_id: int, earlier: Iterable[Observation]) -> None:
        """Locate a track that starts here in the ``earlier`` observations, latest first."""
        later, item, time = self, self.objects[track_id], self.time
        for observation in earlier:
            is_static = track_id in later.objects and later.motion.is_static(np.array(item.box))
            item = _replace_box(item, item.box - later.motion.shift)
            if is_static:
                later.static_ids.add(track_id)
            if found := item if is_static else observation._find_weak_object(item):
                observation.objects[track_id] = item = found
                time = observation.time
            elif time - observation.time > TRACK_TIMEOUT:
                return
            later = observation

    def _find_weak_object(self, target: SceneObject) -> SceneObject | None:
        """Return the weak detection without a track that overlaps ``target`` most."""
        objects = [item for item in self._weak_objects if item not in self.objects.values()]
        iou = iou_matrix(_stack_boxes([target]), _stack_boxes(objects))
        iou *= build_compatibility_matrix([target.label], [item.label for item in objects], iou)
        return objects[iou.argmax()] if iou.max(initial=0) >= MIN_WEAK_IOU else None


def _select_weak_objects(graph: SceneGraph, candidates: SceneGraph) -> list[SceneObject]:
    """Return the ``candidates`` that duplicate neither an object of ``graph`` nor a better one."""
    objects = graph.objects + [c for c in candidates.objects if (c.score or 0) >= _MIN_WEAK_SCORE]
    labels, boxes = [item.label for item in objects], _stack_boxes(objects)
    iou, is_strong = iou_matrix(boxes, boxes), np.arange(len(objects)) < len(graph.labels)
    is_duplicate = build_compatibility_matrix(labels, labels, iou) & (iou >= _MIN_DUPLICATE_IOU)
    is_duplicate[np.ix_(is_strong, is_strong)] = False
    rows = select_nms_indices(is_duplicate, is_strong + [item.score or 0.0 for item in objects])
    return [objects[row] for row in rows if not is_strong[row]]


def _stack_boxes(objects: Iterable[SceneObject]) -> Floats:
    return np.array([item.box for item in objects], np.float64).reshape(-1, 4)


def _replace_box(item: SceneObject, box: Floats) -> SceneObject:
    return SceneObject(item.label, tuple(box.tolist()), item.score, attributes=item.attributes)
