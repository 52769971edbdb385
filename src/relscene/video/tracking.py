"""Multi-object tracking, after SORT (Bewley et al. 2016).

It departs from SORT because samples are far apart and unevenly spaced: velocity is per second,
boxes are compared by generalized IoU so that they need not overlap, and labels must be compatible.
As in ByteTrack (Zhang et al. 2022), a weak detection can continue a track, but cannot start one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment

from relscene.inference.calibrated_filter import get_category
from relscene.structures.boxes import Floats, Mask, area, giou_matrix, iou_matrix
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import build_synonym_matrix

TRACK_TIMEOUT = 2.0  # seconds without a detection after which a track is dropped
WEAK_TRACK_TIMEOUT = 10.0  # seconds for which weak detections alone continue a track
MIN_WEAK_IOU = 0.3  # of a weak detection with the track's box
_WEAK_WEIGHT = 0.4
_MIN_RELABEL_IOU = 0.6  # for two labels of one category, such as cat and dog
_MIN_GIOU = -0.2  # equal boxes separated by half their width
_MAX_AREA_RATIO = 4  # between consecutive detections


def build_compatibility_matrix(
    row_labels: Sequence[str], column_labels: Sequence[str], iou: Floats
) -> Mask:
    """Return which pairs of detections, whose boxes have ``iou``, may be one object."""
    labels, row_count = [*row_labels, *column_labels], len(row_labels)
    categories = np.array(list(map(get_category, labels)), str)
    row_categories = categories[:row_count, None]
    is_same_category = (row_categories == categories[row_count:]) & (row_categories != "")
    is_relabeled = is_same_category & ((row_categories == "person") | (iou >= _MIN_RELABEL_IOU))
    is_compatible: Mask = build_synonym_matrix(labels)[:row_count, row_count:] | is_relabeled
    return is_compatible


@dataclass
class _Track:
    track_id: int
    label: str
    box: Floats
    time: float  # of the latest detection
    strong_time: float  # of the latest detection that was not weak
    velocity: Floats | None = None  # of the center, in pixels per second

    def predict_box(self, time: float) -> Floats:
        if self.velocity is None:
            return self.box
        return self.box + np.tile(self.velocity, 2) * min(time - self.time, TRACK_TIMEOUT)

    def update_state(self, box: Floats, time: float) -> None:
        velocity = (box - self.box).reshape(2, 2).mean(axis=0) / (time - self.time)
        self.velocity = velocity if self.velocity is None else (velocity + self.velocity) / 2
        self.box, self.time = box, time


class Tracker:
    """Track ids start at 1 and are never reused."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._id_counter = count(1)

    def assign_ids(self, graph: SceneGraph, time: float, weak_count: int = 0) -> tuple[int, ...]:
        """Return the track id of each object. ``time`` must increase between calls.

        The last ``weak_count`` objects are weak detections, which get id 0 if they match no track.
        """
        is_weak = np.arange(len(graph.labels))[::-1] < weak_count
        matches, track_ids = self._match_tracks(graph, time, is_weak), []
        for index, (label, box) in enumerate(zip(graph.labels, graph.boxes, strict=True)):
            if track := matches.get(index):
                track.update_state(box, time)
                if not is_weak[index]:
                    track.label, track.strong_time = label, time
            elif not is_weak[index]:
                self._tracks.append(track := _Track(next(self._id_counter), label, box, time, time))
            track_ids.append(track.track_id if track else 0)
        self._tracks = [
            track
            for track in self._tracks
            if time - track.time <= TRACK_TIMEOUT and time - track.strong_time <= WEAK_TRACK_TIMEOUT
        ]
        return tuple(track_ids)

    def move_track(self, track_id: int, box: Floats, time: float) -> bool:
        """Set the box of a track that is known to be there. Return false if it has timed out."""
        if track := next((track for track in self._tracks if track.track_id == track_id), None):
            track.box, track.time = box, time
        return track is not None

    def clear_tracks(self) -> None:
        """End every track, as at a cut."""
        self._tracks = []

    def _match_tracks(self, graph: SceneGraph, time: float, is_weak: Mask) -> dict[int, _Track]:
        tracks = self._tracks
        if not (tracks and graph.labels):
            return {}
        last_boxes = np.array([track.box for track in tracks])
        predicted_boxes = np.array([track.predict_box(time) for track in tracks])
        # The hypothesis that an object has stopped gets half the weight.
        weights = np.maximum(
            giou_matrix(predicted_boxes, graph.boxes) - _MIN_GIOU,
            (giou_matrix(last_boxes, graph.boxes) - _MIN_GIOU) / 2,
        ) * np.where(is_weak, _WEAK_WEIGHT, 1)
        iou = np.maximum(
            iou_matrix(predicted_boxes, graph.boxes), iou_matrix(last_boxes, graph.boxes)
        )
        area_ratios = (area(graph.boxes)[None] + 1) / (area(last_boxes)[:, None] + 1)
        is_feasible = build_compatibility_matrix([t.label for t in tracks], graph.labels, iou)
        is_feasible &= (weights > 0) & (~is_weak | (iou >= MIN_WEAK_IOU))
        is_feasible &= np.maximum(area_ratios, 1 / area_ratios) <= _MAX_AREA_RATIO
        ages = np.array([time - track.strong_time for track in tracks]).clip(max=TRACK_TIMEOUT)
        rows, columns = linear_sum_assignment(
            is_feasible * weights / (1 + ages[:, None]), maximize=True
        )
        pairs = zip(rows.tolist(), columns.tolist(), strict=True)
        return {column: tracks[row] for row, column in pairs if is_feasible[row, column]}
