"""Aggregation of per-frame relations into time spans."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from relscene.structures.graph import SceneGraph
from relscene.video.frames import Span

MAX_GAP = 1.0  # seconds for which a relation may be undetected within one span


@dataclass
class _SpanAccumulator:
    span: Span  # its score is the running sum
    frame_count: int = 0
    subject_attribute_counts: Counter[str] = field(default_factory=Counter)
    object_attribute_counts: Counter[str] = field(default_factory=Counter)

    def build_span(self) -> Span:
        return self.span._replace(
            score=self.span.score and round(self.span.score / self.frame_count, 5),
            subject_attributes=self._select_majority(self.subject_attribute_counts),
            object_attributes=self._select_majority(self.object_attribute_counts),
        )

    def _select_majority(self, counts: Counter[str]) -> tuple[str, ...]:
        return tuple(name for name, count in counts.most_common() if 2 * count >= self.frame_count)


class SpanBuilder:
    """Stores only the open spans, so memory does not grow with the video's length."""

    def __init__(self) -> None:
        self._open_spans: dict[tuple[int, str, int], _SpanAccumulator] = {}
        self._current_spans: list[_SpanAccumulator] = []  # of the latest graph

    def add_graph(
        self, graph: SceneGraph, track_ids: Sequence[int], start: float
    ) -> tuple[float, ...]:
        """Add a graph that applies from ``start``. Return each relation's span start."""
        self._current_spans = []
        for subject, predicate, target, score in graph.relations:
            first, second = ((graph.labels[i], track_ids[i]) for i in (subject, target))
            accumulator = self._open_spans.setdefault(
                (track_ids[subject], predicate, track_ids[target]),
                _SpanAccumulator(Span(start, start, *first, predicate, *second, None)),
            )
            score_sum = None if score is None else score + (accumulator.span.score or 0)
            accumulator.span = accumulator.span._replace(
                subject=first[0], object=second[0], score=score_sum
            )
            accumulator.frame_count += 1
            accumulator.subject_attribute_counts.update(graph.attributes[subject])
            accumulator.object_attribute_counts.update(graph.attributes[target])
            self._current_spans.append(accumulator)
        return tuple(accumulator.span.start for accumulator in self._current_spans)

    def close_spans(self, time: float, *, is_last: bool = False) -> tuple[Span, ...]:
        """End the latest graph at ``time``, and pop the spans that ended over ``MAX_GAP`` earlier.

        With ``is_last``, every span is popped.
        """
        for accumulator in self._current_spans:
            accumulator.span = accumulator.span._replace(end=time)
        expired_keys = [
            key
            for key, accumulator in self._open_spans.items()
            if is_last or round(time - accumulator.span.end, 3) > MAX_GAP
        ]
        return tuple(self._open_spans.pop(key).build_span() for key in expired_keys)
