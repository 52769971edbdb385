"""A reader thread that keeps only the latest frame of a live source."""

import logging
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from relscene.errors import ImageError
from relscene.formats.image import load_image
from relscene.video.samples import get_interval_index

logger = logging.getLogger(__name__)

_POLL_INTERVAL, _JOIN_TIMEOUT = 0.05, 0.5  # seconds
_MAX_LIVE_FPS = 240


class LiveFrame(NamedTuple):
    """Only the frames that are predicted are converted to RGB."""

    number: int
    time: float  # seconds since the first frame; strictly increasing
    to_image: Callable[[], Image.Image]


type FrameGenerator = Callable[[threading.Event], Generator[LiveFrame]]  # ends once it is set


class StreamTimeoutError(ImageError):
    """A live source has delivered no frame for ``timeout`` seconds."""

    def __init__(self, name: str, timeout: float) -> None:
        super().__init__(name, timeout)

    def __str__(self) -> str:
        name, timeout = self.args
        return f"{name}: timed out with no frame for {timeout:g} s; check it, or raise the timeout"


def generate_arrival_times() -> Generator[float]:
    """Yield the seconds since the first item, in strictly increasing milliseconds."""
    start, time = monotonic(), 0.0
    while True:
        yield time
        time = round(max(monotonic() - start, time + 0.001), 3)


def read_images(images: Iterable[Any], fps: float | None) -> Generator[LiveFrame]:
    """Yield a copy of each array or PIL image, because a producer may reuse its buffer."""
    times = (round(n / fps, 3) for n in count()) if fps else generate_arrival_times()
    for number, image in enumerate(images):
        if not isinstance(image, np.ndarray | Image.Image):
            raise ImageError(
                f"frame {number}: expected an RGB array or a PIL image, got {type(image).__name__}"
            )
        yield LiveFrame(number, next(times), _defer_conversion(image.copy()))


def _defer_conversion(image: Image.Image | np.ndarray) -> Callable[[], Image.Image]:
    return lambda: load_image(image).pixels


class LiveReader:
    """Hands at most one frame per ``1 / rate`` seconds from a reader thread to the caller.

    With ``drop_frames``, a newer frame replaces the pending one. Otherwise the thread blocks.
    """

    def __init__(
        self, name: str, *, rate: float, timeout: float, drop_frames: bool, stop: threading.Event
    ) -> None:
        self.frame_count, self.end_time = 0, 0.0  # of all frames that were read
        self._name, self._rate, self._timeout = name, rate, timeout
        self._drop_frames, self._stop = drop_frames, stop
        self._condition, self._closed = threading.Condition(), threading.Event()
        self._pending: LiveFrame | None = None
        self._consumed_interval, self._arrival_time = -1, 0.0
        self._is_finished = False
        self._error: BaseException | None = None

    def read_frames(self, generate_frames: FrameGenerator) -> Generator[LiveFrame]:
        """Yield frames until the source ends or ``stop`` is set. The source's error is raised."""
        # A daemon, because a read from a stalled pipe or iterator cannot be interrupted.
        thread = threading.Thread(
            target=self._run_producer, args=[generate_frames], name="relscene-reader", daemon=True
        )
        thread.start()
        try:
            while frame := self._wait_for_frame():
                yield frame
        finally:
            self._closed.set()
            with self._condition:
                self._condition.notify_all()
            thread.join(_JOIN_TIMEOUT)

    def _wait_for_frame(self) -> LiveFrame | None:
        start_time = monotonic()
        with self._condition:
            while not self._stop.is_set():
                if frame := self._pending:
                    self._consumed_interval = get_interval_index(frame.time, self._rate)
                    self._pending = None
                    self._condition.notify_all()
                    return frame
                if self._error:
                    raise self._error
                if self._is_finished:
                    break
                if monotonic() - max(start_time, self._arrival_time) > self._timeout:
                    raise StreamTimeoutError(self._name, self._timeout)
                self._condition.wait(_POLL_INTERVAL)
        return None

    def _run_producer(self, generate_frames: FrameGenerator) -> None:
        try:
            with closing(generate_frames(self._closed)) as frames:
                self._publish_frames(frames)
        except BaseException as error:  # raised by the consumer, after the pending frame
            self._error = error
        with self._condition:
            self._is_finished = True
            self._condition.notify_all()

    def _publish_frames(self, frames: Iterable[LiveFrame]) -> None:
        first_arrival_time, previous_time, has_dropped = None, 0.0, False
        for frame in frames:
            with self._condition:
                self._arrival_time = monotonic()
                first_arrival_time = first_arrival_time or self._arrival_time
                duration = min(frame.time - previous_time, 1 / self._rate) or 1 / self._rate
                self.frame_count, self.end_time = frame.number + 1, round(frame.time + duration, 3)
                previous_time = frame.time
                if get_interval_index(frame.time, self._rate) > self._consumed_interval:
                    has_dropped |= self._pending is not None
                    self._pending = frame
                    self._condition.notify_all()
                if not self._drop_frames:
                    self._condition.wait_for(lambda: not self._pending or self._closed.is_set())
            if self._closed.is_set():
                return
        elapsed = monotonic() - (first_arrival_time or 0)
        if has_dropped and max(previous_time, self.frame_count / _MAX_LIVE_FPS) > 2 * elapsed:
            logger.warning(
                f"{self._name}: {self.frame_count:,} frames came faster than real time, and most "
                "were dropped; for a recording, add --no-drop (Python: drop_frames=False or fps)"
            )
