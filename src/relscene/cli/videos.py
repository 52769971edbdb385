"""``relscene predict`` on video files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

from relscene.bulk.job import PredictionJob
from relscene.bulk.sources import format_image_path
from relscene.cli.failures import FailureReporter
from relscene.cli.output_target import OutputTarget
from relscene.errors import ImageError, UsageError
from relscene.filesystem import check_output_path
from relscene.formats.csv_file import get_delimiter
from relscene.inference.model import Model
from relscene.progress import track_progress
from relscene.video import Frame, predict_video
from relscene.video.prediction import DEFAULT_RATE, check_video_options
from relscene.video.writers import (
    VideoResults,
    write_json_lines,
    write_live_text,
    write_span_table,
    write_text,
)

_MAX_STEM_LENGTH = 50  # characters, of up to four bytes each


def predict_videos(
    job: PredictionJob,
    load_model: Callable[[], Model],
    target: OutputTarget,
    failures: FailureReporter,
    *,
    draw_directory: Path | None,
    rate: float = DEFAULT_RATE,
    no_smoothing: bool = False,
) -> None:
    """Write the frames of each video in order. A failure is reported, and the run continues."""
    check_video_options(rate)
    from relscene.video.decoder import VideoDecoder

    write_frames = select_video_writer(target, is_live=False)
    draw_paths = _assign_draw_paths(job.paths, draw_directory) if draw_directory else {}
    for path in draw_paths.values():
        check_output_path(path, overwrite=target.overwrite, option="--draw")
    options: dict[str, Any] = asdict(job.config) | {"rate": rate, "batch_size": job.batch_size}
    options |= {"overwrite": target.overwrite, "track": track_progress, "smooth": not no_smoothing}

    def generate_frames() -> Iterator[tuple[str, Frame]]:
        for path in job.paths:
            name = str(path) if target.format == "text" else format_image_path(path, target.path)
            try:
                next(VideoDecoder(path).decode_frames())  # an invalid file loads no model
                for frame in predict_video(
                    load_model(), path, draw=draw_paths.get(path), **options
                ):
                    yield name, frame
            except ImageError as error:
                failures.report_error(error)

    # An existing output is not overwritten unless there is a frame to write.
    if not (first_frame := next(named_frames := generate_frames(), None)):
        return
    groups = groupby(chain([first_frame], named_frames), itemgetter(0))
    videos = ((name, map(itemgetter(1), group)) for name, group in groups)
    with target.open_stream() as file:
        write_frames(file, videos)


def select_video_writer(
    target: OutputTarget, *, is_live: bool
) -> Callable[[TextIO, VideoResults], None]:
    """Return the writer of ``target.format``, or raise ``UsageError`` if there is none."""
    match target.format:
        case "text":
            return write_live_text if is_live else write_text
        case "jsonl":
            return write_json_lines
        case "csv":
            return partial(write_span_table, delimiter=get_delimiter(target.path or Path()))
    raise UsageError(f"--format for a video must be text, jsonl or csv, not {target.format}")


def _assign_draw_paths(video_paths: Sequence[Path], directory: Path) -> dict[Path, Path]:
    """Return the path of each annotated video. Repeated names get a numeric suffix."""
    draw_paths, stem_counts = {}, Counter[str]()
    for video_path in video_paths:
        stem = video_path.stem[:_MAX_STEM_LENGTH]
        stem_counts[stem.casefold()] += 1
        count = stem_counts[stem.casefold()]
        draw_paths[video_path] = path = directory / f"{stem}.graph{f'-{count}' * (count > 1)}.mp4"
        if path.exists() and any(map(path.samefile, video_paths)):
            raise UsageError(f"--draw would replace {path}, which is an input of this run")
    return draw_paths
