"""The results for a video: sampled frames, and the time spans of their relations."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image

from relscene.formats.graph_file import to_record
from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase


def format_track_name(label: str, track_id: int) -> str:
    """Return the name of an object across frames, such as person#3."""
    return f"{label}#{track_id}"


class Span(NamedTuple):
    """A relation that holds from ``start`` to ``end``, in seconds.

    ``score`` is the mean over its frames. The attributes are those in at least half of them.
    """

    start: float
    end: float
    subject: str
    subject_id: int
    predicate: str
    object: str
    object_id: int
    score: float | None
    subject_attributes: tuple[str, ...] = ()
    object_attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        subject = " ".join(
            [*self.subject_attributes, format_track_name(self.subject, self.subject_id)]
        )
        target = " ".join([*self.object_attributes, format_track_name(self.object, self.object_id)])
        triplet = f"{subject} {get_predicate_phrase(self.predicate)} {target}"
        score = "" if self.score is None else f"  {self.score:.2f}"
        time_range = f"{self.start:.2f}-{self.end:.2f} s"
        return escape_control_characters(f"{time_range}  {triplet}{score}")


@dataclass(frozen=True)
class Frame:
    """A sampled frame. Its graph applies from ``time`` until the next sample or the video's end."""

    number: int  # index among all frames of the video
    time: float  # seconds since the first frame
    graph: SceneGraph
    ids: tuple[int, ...]  # (N,): track ids
    since: tuple[float, ...]  # (R,): the start time of each relation's span
    ended: tuple[Span, ...]  # the spans closed at this frame; each span is reported once
    # Of a live source only:
    image: Image.Image | None = field(default=None, compare=False)
    is_end: bool = False  # the final item, with an empty graph and the remaining spans

    @property
    def names(self) -> list[str]:
        """The track name of each object."""
        return list(map(format_track_name, self.graph.labels, self.ids, strict=False))

    def to_record(self, video: str) -> dict[str, Any]:
        """Return a graph file record with video keys. ``image`` is a unique media fragment."""
        record = to_record(self.graph.replace(image=f"{video}#t={self.time:.3f}"))
        for item, track_id in zip(record["objects"], self.ids, strict=True):
            item["id"] = track_id
        for item, start in zip(record["relations"], self.since, strict=True):
            item["since"] = start
        ended = [{k: v for k, v in s._asdict().items() if v not in (None, ())} for s in self.ended]
        record |= {"is_end": True} if self.is_end else {}
        return record | {"video": video, "frame": self.number, "time": self.time, "ended": ended}

    def __str__(self) -> str:
        return self.graph.format_text(self.names)
