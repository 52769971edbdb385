"""``predict_stream``: scene graphs of a camera, a pipe, a stream address or an iterator."""

import io
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from numbers import Real
from threading import Event
from typing import IO, Any

import numpy as np
from PIL import Image

from relscene.errors import UsageError
from relscene.inference.model import Model
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.triplet_filter import DEFAULT_TOP
from relscene.structures.graph import SceneGraph
from relscene.video.frames import Frame
from relscene.video.live_reader import FrameGenerator, LiveFrame, LiveReader, read_images
from relscene.video.live_sources import LiveSource, parse_live_source
from relscene.video.motion import MotionEstimator
from relscene.video.prediction import DEFAULT_RATE, MAX_RATE, check_video_options
from relscene.video.samples import Sample, create_config, predict_frames
from relscene.video.spans import SpanBuilder

DEFAULT_TIMEOUT, MAX_TIMEOUT = 10.0, 86_400  # seconds

type StreamSource = str | IO[bytes] | Iterable[Image.Image | np.ndarray]


def predict_stream(
    model: Model,
    source: StreamSource,
    *,
    rate: float = DEFAULT_RATE,
    smooth: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    drop_frames: bool = True,
    fps: float | None = None,
    stop: Event | None = None,
    top: int = DEFAULT_TOP,
    threshold: float | None = None,
    predicates_per_pair: int = 1,
) -> Generator[Frame]:
    """Return a generator of at most ``rate`` frames per second, each as soon as it is predicted.

    ``source`` is "camera:N", "-" for stdin, a stream address, a binary file object, or an iterable
    of RGB arrays or PIL images. It is read in a thread, and with ``drop_frames`` only its latest
    frame is kept. ``fps`` marks an iterable as a recording: frame n is at n / fps seconds, and
    none is dropped.

    The last item has ``is_end`` and the remaining spans. It follows the end of the source or
    ``stop.set()``, and precedes any exception, such as ``KeyboardInterrupt`` or the ``ImageError``
    for a source that delivers no frame for ``timeout`` seconds.
    """
    check_stream_options(rate, timeout)
    config = create_config(model, top, threshold, predicates_per_pair)
    drop_frames = drop_frames and fps is None
    name, generate_frames = _prepare_source(source, timeout, fps, is_real_time=drop_frames)
    reader = LiveReader(
        name, rate=rate, timeout=timeout, drop_frames=drop_frames, stop=stop or Event()
    )
    return _generate_results(model, reader, generate_frames, config, smooth=smooth)


def check_stream_options(rate: float, timeout: float) -> None:
    """Raise ``UsageError`` if the video extra is missing, or ``rate`` or ``timeout`` is invalid."""
    check_video_options(rate)
    if not isinstance(timeout, Real) or not 0 < timeout <= MAX_TIMEOUT:
        raise UsageError(
            f"timeout must be above 0 and at most {MAX_TIMEOUT:,} seconds, not {timeout!r}"
        )


def _prepare_source(
    source: Any, timeout: float, fps: float | None, *, is_real_time: bool
) -> tuple[str, FrameGenerator]:
    """Validate ``source``, and return its name and its reader. No I/O happens yet."""
    if isinstance(source, str | io.RawIOBase | io.BufferedIOBase):
        from relscene.video.live_decoder import LiveDecoder

        if fps is not None:
            raise UsageError("fps is for an iterable of frames; a stream has its own timestamps")
        stream: Any = parse_live_source(source) if isinstance(source, str) else source
        name = stream.name if isinstance(stream, LiveSource) else "pipe"
        return name, lambda closed: LiveDecoder(name, closed).read_frames(
            stream, timeout, is_real_time=is_real_time
        )
    is_one_array = isinstance(source, np.ndarray) and source.ndim < 4
    if is_one_array or isinstance(source, bytes | io.IOBase) or not isinstance(source, Iterable):
        raise UsageError(
            "source must be a string, a binary file object or an iterable of frames, not "
            f"{type(source).__name__}; for a video file call predict_video, for one image predict"
        )
    if fps is None and isinstance(source, Sequence | np.ndarray):
        raise UsageError(f"a {type(source).__name__} of frames has no arrival times; pass fps")
    if fps is not None and not (isinstance(fps, Real) and 0 < fps <= MAX_RATE):
        raise UsageError(f"fps must be above 0 and at most {MAX_RATE:,}, not {fps!r}")
    return "iterator", lambda _: read_images(source, fps)


def _generate_results(
    model: Model,
    reader: LiveReader,
    generate_frames: FrameGenerator,
    config: PostProcessConfig,
    *,
    smooth: bool,
) -> Generator[Frame]:
    from relscene.video.smoothing import track_samples  # SciPy is slow to import

    span_builder, image = SpanBuilder(), None
    frame: Frame | None = None

    def predict_samples(live_frames: Iterable[LiveFrame]) -> Iterator[Sample]:
        nonlocal image
        estimator = MotionEstimator()
        for number, time, to_image in live_frames:
            # One call per frame, because prefetching would wait for the next frame.
            [prediction] = predict_frames(model, [image := to_image()], config, batch_size=1)
            yield Sample(number, time, estimator.estimate_motion(image, time), prediction)

    failure: BaseException | None = None
    try:
        with closing(reader.read_frames(generate_frames)) as live_frames:
            samples = predict_samples(live_frames)
            for sample in track_samples(samples, config, smooth=smooth, is_causal=True):
                closed_spans = span_builder.close_spans(sample.time)
                span_starts = span_builder.add_graph(sample.graph, sample.track_ids, sample.time)
                yield (frame := Frame(*sample, span_starts, closed_spans, image))
    except (Exception, KeyboardInterrupt) as error:
        failure = error
    if frame:
        end_time = max(reader.end_time, round(frame.time + 0.001, 3))
        graph = SceneGraph(width=frame.graph.width, height=frame.graph.height)
        spans = span_builder.close_spans(end_time, is_last=True)
        yield Frame(reader.frame_count, end_time, graph, (), (), spans, is_end=True)
    if failure:
        raise failure
