"""Temporal smoothing of labels and relations along tracks, by hysteresis.

A relation is *detected* in a frame whose graph has it. It is also *supported* in a nearby frame
whose unfiltered candidates score it comparably, and for as long as the pixels of both objects stay
as in a detection. A *run* is a sequence of supported frames with gaps of at most ``MAX_GAP``. A
relation is reported throughout a run in which it is detected often enough.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, islice
from math import ceil
from statistics import fmean, mode

import numpy as np

from relscene.inference.postprocessing import PostProcessConfig
from relscene.structures.graph import SceneGraph
from relscene.video.observations import Observation, RelationKey
from relscene.video.samples import Sample, TrackedSample
from relscene.video.spans import MAX_GAP
from relscene.video.tracking import Tracker

_WINDOW_DURATION, _MAX_WINDOW_SIZE = 10.0, 60  # seconds and samples, on each side of a frame
_MIN_SUPPORT_RATIO = 0.5  # of a candidate's score to its mean in the frames with a detection
_MAX_CANDIDATE_DISTANCE = 1.05  # seconds from a detection; allows for jitter in frame times
_START_FRACTION, _CONTINUE_FRACTION = 0.5, 0.2  # of a run's frames that have a detection
_MIN_DETECTED_DURATION = 0.6  # seconds


def track_samples(
    samples: Iterable[Sample], config: PostProcessConfig, *, smooth: bool, is_causal: bool
) -> Iterator[TrackedSample]:
    """Yield each sample with its track ids and final graph. No track continues across a cut.

    Unless ``is_causal``, smoothing reads one window ahead of the sample that it yields. The ranked
    list of ``threshold=0`` is never smoothed.
    """
    tracker = Tracker()
    smoother = _ShotSmoother(tracker, config)
    for sample in samples:
        if sample.motion.is_cut:
            yield from smoother.flush_samples()
            tracker.clear_tracks()
            smoother = _ShotSmoother(tracker, config)
        if smooth and config.threshold > 0:
            smoother.add_sample(sample)
            yield from smoother.flush_samples(keep_window=not is_causal)
        else:
            graph = sample.prediction.graph
            track_ids = tracker.assign_ids(graph, sample.time)
            yield TrackedSample(sample.number, sample.time, graph, track_ids)
    yield from smoother.flush_samples()


class _ShotSmoother:
    def __init__(self, tracker: Tracker, config: PostProcessConfig) -> None:
        self._tracker, self._config = tracker, config
        self._history, self._pending = deque[Observation](), deque[Observation]()
        self._latest: Observation | None = None
        self._max_track_id = 0
        self._active_keys: list[RelationKey] = []

    def add_sample(self, sample: Sample) -> None:
        self._latest = observation = Observation(sample, self._tracker, self._latest)
        for track_id in sorted(observation.strong_ids):
            if track_id > self._max_track_id:
                earlier = reversed(self._history + self._pending)
                observation.extend_track_backward(track_id, earlier)
                self._max_track_id = track_id
        self._pending.append(observation)

    def flush_samples(self, *, keep_window: bool = False) -> Iterator[TrackedSample]:
        while self._pending and (not keep_window or _is_window_full(self._pending)):
            self._history.append(current := self._pending.popleft())
            window = [*self._history, *self._pending]
            scores = self._select_relations(window, current.time)
            self._active_keys = list(islice(scores, self._config.top))
            relations = {
                key: scores[key]
                for key in sorted(self._active_keys, key=partial(_compute_mean_rank, window))
                if current.objects.keys() >= set(key[::2])
            }
            yield _build_sample(current, window, relations, len(scores) - len(self._active_keys))
            while _is_window_full(self._history):
                self._history.popleft()

    def _select_relations(
        self, window: Sequence[Observation], time: float
    ) -> dict[RelationKey, float]:
        """Return the mean score of each relation that holds at ``time``, the most stable first."""
        votes, min_count = {}, _get_min_detection_count(window)
        for key in dict.fromkeys(key for item in window for key in item.detected_scores):
            run = _find_run(key, window, time)
            scores = [item.detected_scores[key] for item in run if key in item.detected_scores]
            if key in self._active_keys:
                required_count = max(_CONTINUE_FRACTION * len(run), 1)
            else:
                required_count = max(_START_FRACTION * len(run), min_count)
            if len(scores) >= required_count:
                votes[key] = scores
        pair_counts, selected = Counter[tuple[int, int]](), {}
        for key in sorted(votes, key=lambda key: (key not in self._active_keys, -len(votes[key]))):
            pair_counts[key[::2]] += 1
            if pair_counts[key[::2]] <= self._config.predicates_per_pair:
                selected[key] = round(fmean(votes[key]), 5)
        return selected


def _is_window_full(observations: deque[Observation]) -> bool:
    duration = observations[-1].time - observations[0].time
    return duration >= _WINDOW_DURATION or len(observations) > _MAX_WINDOW_SIZE


def _compute_mean_rank(window: Sequence[Observation], key: RelationKey) -> float:
    """Return the mean index of ``key`` in its graphs, which list relations by importance."""
    rankings = (list(item.detected_scores) for item in window if key in item.detected_scores)
    return fmean(ranking.index(key) for ranking in rankings)


def _get_min_detection_count(window: Sequence[Observation]) -> int:
    if len(window) == 1:
        return 1
    interval = (window[-1].time - window[0].time) / (len(window) - 1)
    return min(ceil(_MIN_DETECTED_DURATION / interval), ceil(len(window) / 2))


def _find_run(key: RelationKey, window: Sequence[Observation], time: float) -> list[Observation]:
    """Return the supported observations of the run that covers ``time``, or an empty list."""
    detections = [item for item in window if key in item.detected_scores]
    min_score = _MIN_SUPPORT_RATIO * fmean(item.compute_candidate_score(key) for item in detections)
    # Observations between which both objects are static form one group.
    is_changed = [not item.static_ids.issuperset(key[::2]) for item in window]
    groups = dict(zip(window, accumulate(map(int, is_changed)), strict=True))
    detected_groups = {groups[item] for item in detections}
    run: list[Observation] = []
    for item in window:
        if groups[item] in detected_groups or (
            item.compute_candidate_score(key) > min_score
            and any(abs(item.time - other.time) <= _MAX_CANDIDATE_DISTANCE for other in detections)
        ):
            run.append(item)
        elif run and item.time - run[-1].time > MAX_GAP:
            if run[-1].time >= time:
                break
            run.clear()
    if not run:
        return []
    # A short gap at either end of the window may be a gap within a longer run.
    start = window[0].time if run[0].time - window[0].time < MAX_GAP else run[0].time
    end = window[-1].time if window[-1].time - run[-1].time < MAX_GAP else run[-1].time
    return run if start <= time <= end else []


def _build_sample(
    current: Observation,
    window: Sequence[Observation],
    relations: dict[RelationKey, float],
    omitted_count: int,
) -> TrackedSample:
    """Return the strong detections and the other objects of ``relations``, by majority label."""
    related_ids = (track_id for key in relations for track_id in key[::2])
    track_ids = tuple(dict.fromkeys([*current.strong_ids, *related_ids]))
    objects = [current.objects[track_id] for track_id in track_ids]
    boxes = np.array([item.box for item in objects]).reshape(-1, 4)
    graph = SceneGraph(
        [mode(item.objects[i].label for item in window if i in item.strong_ids) for i in track_ids],
        boxes.clip(0, current.motion.size * 2).round(1),
        [list(map(track_ids.index, key[::2])) for key in relations],
        [predicate for _, predicate, _ in relations],
        object_scores=[item.score or 0 for item in objects],
        relation_scores=list(relations.values()),
        attributes=[item.attributes for item in objects],
        width=current.graph.width,
        height=current.graph.height,
        omitted_relation_count=max(omitted_count, current.graph.omitted_relation_count),
    )
    return TrackedSample(current.number, current.time, graph, track_ids)
