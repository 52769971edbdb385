"""Video results as text, as a graph file, or as a CSV table of spans."""

import csv
import json
from collections.abc import Iterable
from operator import attrgetter
from typing import TextIO

from relscene.formats.csv_file import format_attribute_cell
from relscene.formats.table import format_number_cell, format_text_cell
from relscene.markup import escape_control_characters
from relscene.video.frames import Frame, Span

type VideoResults = Iterable[tuple[str, Iterable[Frame]]]  # the name and frames of each video


def write_text(file: TextIO, videos: VideoResults) -> None:
    """Write each frame's graph under its time, then each video's spans by start time."""
    for name, frames in videos:
        spans: list[Span] = []
        for frame in frames:
            write_section(file, f"{name} at {frame.time:.2f} s", str(frame))
            spans += frame.ended
        spans.sort(key=attrgetter("start"))
        write_section(file, f"{name} over time", "\n".join(map(str, spans)))


def write_live_text(file: TextIO, videos: VideoResults) -> None:
    """Write each frame's graph under its time, and each span as soon as it is closed."""
    for name, frames in videos:
        for frame in frames:
            if not frame.is_end:
                write_section(file, f"{name} at {frame.time:.2f} s", str(frame))
            if frame.ended:
                write_section(file, f"{name} over time", "\n".join(map(str, frame.ended)))


def write_json_lines(file: TextIO, videos: VideoResults) -> None:
    """Write one graph file line per frame."""
    for name, frames in videos:
        for frame in frames:
            print(json.dumps(frame.to_record(name), separators=(",", ":")), file=file, flush=True)


def write_span_table(file: TextIO, videos: VideoResults, delimiter: str) -> None:
    """Write one row per span, in the order in which the spans are closed."""
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(["video", *Span._fields])
    for name, frames in videos:
        for frame in frames:
            writer.writerows(map(_format_cell, (name, *span)) for span in frame.ended)
            file.flush()


def write_section(file: TextIO, title: str, text: str) -> None:
    """Write ``text`` under ``title``, followed by a blank line."""
    title = escape_control_characters(title)
    print(f"{title}\n{text or '(nothing found)'}\n", file=file, flush=True)


def _format_cell(value: str | tuple[str, ...] | float | None) -> str:
    if isinstance(value, tuple):
        return format_attribute_cell(list(map(escape_control_characters, value)))
    if isinstance(value, str):
        return format_text_cell(escape_control_characters(value))
    return format_number_cell(value)
