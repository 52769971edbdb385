"""``predict_video``: a scene graph for each sampled frame of a video file."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import chain, pairwise
from math import ceil
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from relscene.errors import ImageError, UsageError
from relscene.filesystem import check_output_path
from relscene.inference.model import Model
from relscene.inference.triplet_filter import DEFAULT_TOP
from relscene.progress import ProgressTracker, track_silently
from relscene.video.frames import Frame
from relscene.video.live_sources import is_address
from relscene.video.motion import Motion, MotionEstimator
from relscene.video.samples import (
    Sample,
    TrackedSample,
    create_config,
    get_interval_index,
    predict_frames,
)
from relscene.video.spans import SpanBuilder

if TYPE_CHECKING:
    from relscene.video.decoder import VideoDecoder

DEFAULT_RATE, MAX_RATE = 2.0, 1000


def predict_video(
    model: Model,
    path: str | os.PathLike[str],
    *,
    rate: float = DEFAULT_RATE,
    smooth: bool = True,
    draw: str | os.PathLike[str] | None = None,
    overwrite: bool = True,
    batch_size: int | None = None,
    top: int = DEFAULT_TOP,
    threshold: float | None = None,
    predicates_per_pair: int = 1,
    track: ProgressTracker = track_silently,
) -> Iterator[Frame]:
    """Return an iterator over about ``rate`` frames per second of video, in order.

    ``threshold`` defaults to the model's. Without ``smooth``, each graph is that of ``predict``.
    ``draw`` is the path of an annotated MP4 file, which is published after the last frame, and
    replaces an existing file only with ``overwrite``. For a damaged video, ``ImageError`` is
    raised after all decodable frames.
    """
    check_video_options(rate)
    from relscene.video.annotator import annotate_video
    from relscene.video.decoder import VideoDecoder
    from relscene.video.smoothing import track_samples  # SciPy is slow to import

    if is_address(os.fspath(path)):  # not echoed, because it may contain credentials
        raise UsageError("predict_video reads only files; pass an address to predict_stream")
    config = create_config(model, top, threshold, predicates_per_pair)
    decoder, pending = VideoDecoder(Path(path)), deque[tuple[int, float, Motion]]()

    def sample_images() -> Iterator[Image.Image]:
        """Yield the first frame of each interval of ``1 / rate`` seconds."""
        last_interval, estimator = -1, MotionEstimator()
        for decoded in decoder.decode_frames():
            if (interval := get_interval_index(decoded.time, rate)) > last_interval:
                last_interval, image = interval, decoded.to_image()
                motion = estimator.estimate_motion(image, decoded.time)
                pending.append((decoded.number, decoded.time, motion))
                yield image

    predictions = predict_frames(model, sample_images(), config, batch_size)
    samples = (Sample(*pending.popleft(), prediction) for prediction in predictions)
    frames = _build_frames(track_samples(samples, config, smooth=smooth, is_causal=False), decoder)
    if draw is not None:
        if (output_path := Path(draw)).suffix.lower() != ".mp4":
            raise UsageError(f"draw must be a file name that ends in .mp4, not {output_path}")
        if output_path.exists() and output_path.samefile(decoder.path):
            raise UsageError(f"{output_path} is the input video; draw to another file")
        check_output_path(output_path, overwrite=overwrite)
        frames = annotate_video(frames, decoder.path, output_path, overwrite=overwrite)
    expected_count = ceil(decoder.duration * rate) if decoder.duration else None
    return _raise_if_damaged(track(frames, "Predicting", expected_count), decoder)


def check_video_options(rate: float) -> None:
    """Raise ``UsageError`` if the video extra is missing or ``rate`` is invalid."""
    if not all(map(find_spec, ("av", "scipy"))):
        raise UsageError('video requires an extra: pip install ".[video]" in a clone of relscene')
    if not isinstance(rate, Real) or not 0 < rate <= MAX_RATE:
        raise UsageError(f"rate must be above 0 and at most {MAX_RATE:,} per second, not {rate!r}")


def _build_frames(samples: Iterable[TrackedSample], decoder: VideoDecoder) -> Iterator[Frame]:
    span_builder = SpanBuilder()
    for sample, next_sample in pairwise(chain(samples, [None])):
        assert sample is not None
        span_starts = span_builder.add_graph(sample.graph, sample.track_ids, sample.time)
        end_time = next_sample.time if next_sample else decoder.end_time
        closed_spans = span_builder.close_spans(end_time, is_last=next_sample is None)
        yield Frame(*sample, span_starts, closed_spans)


def _raise_if_damaged(frames: Iterable[Frame], decoder: VideoDecoder) -> Iterator[Frame]:
    yield from frames
    if decoder.error_message:
        raise ImageError(
            f"{decoder.path}: damaged or truncated ({decoder.error_message}); "
            "the decodable frames were used"
        )
