"""``relscene predict`` on a live source."""

import gzip
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from threading import Event
from typing import TextIO

from relscene.cli.output_target import OutputTarget
from relscene.cli.videos import select_video_writer
from relscene.filesystem import OutputExistsError, attribute_write_errors, lock_output
from relscene.formats.csv_file import ENCODING
from relscene.inference.model import Model
from relscene.inference.postprocessing import PostProcessConfig
from relscene.video.live import DEFAULT_TIMEOUT, check_stream_options, predict_stream
from relscene.video.live_sources import parse_live_source
from relscene.video.prediction import DEFAULT_RATE


def predict_live_source(
    source: str,
    config: PostProcessConfig,
    load_model: Callable[[], Model],
    target: OutputTarget,
    *,
    rate: float = DEFAULT_RATE,
    timeout: float = DEFAULT_TIMEOUT,
    no_smoothing: bool = False,
    no_drop: bool = False,
) -> None:
    """Write and flush each result, until the source ends or the process gets SIGINT or SIGTERM."""
    name, write_frames = parse_live_source(source).name, select_video_writer(target, is_live=True)
    check_stream_options(rate, timeout)
    frames = predict_stream(
        load_model(),
        source,
        rate=rate,
        smooth=not no_smoothing,
        timeout=timeout,
        drop_frames=not no_drop,
        stop=(stop := Event()),
        **asdict(config),
    )
    with _set_event_on_signal(stop), closing(frames):
        # An existing output is not overwritten unless there is a frame to write.
        if first_frame := next(frames, None):
            with (
                _open_in_place(target.path, target) if target.path else target.open_stream() as file
            ):
                write_frames(file, [(name, chain([first_frame], frames))])


@contextmanager
def _set_event_on_signal(event: Event) -> Iterator[None]:
    """Let the first SIGINT or SIGTERM set ``event``. A second one has its usual effect."""

    def handle_signal(*_: object) -> None:
        handlers.close()
        event.set()

    with ExitStack() as handlers:
        for number in signal.SIGINT, signal.SIGTERM:
            handlers.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield


@contextmanager
def _open_in_place(path: Path, target: OutputTarget) -> Iterator[TextIO]:
    """Open ``path`` itself, so that it can be read during the run and survives a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    encoding = ENCODING if target.format == "csv" else "utf-8"
    with lock_output(path), attribute_write_errors(path):
        try:
            path.touch(exist_ok=target.overwrite)
        except FileExistsError:
            raise OutputExistsError(path, "--out") from None
        with opener(path, "wt", encoding=encoding, newline="") as file:
            yield file
