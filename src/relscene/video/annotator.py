"""Rendering of a video with its graphs drawn on every frame."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path

import av
from av.container import OutputContainer
from PIL import Image

from relscene.drawing.legend import PALETTE, make_legend
from relscene.drawing.shapes import Size
from relscene.drawing.video_frame import FrameRenderer
from relscene.filesystem import write_atomically
from relscene.formats.image import DecodedImage
from relscene.video.decoder import DecodedFrame, VideoDecoder
from relscene.video.frames import Frame

_TIME_BASE = Fraction(1, 1000)
_BT601 = 6  # FFmpeg's RGB-to-YUV default; players assume BT.709 for an untagged HD video


def annotate_video(
    frames: Iterable[Frame], input_path: Path, output_path: Path, *, overwrite: bool
) -> Iterator[Frame]:
    """Yield ``frames``, and publish the annotated MP4 file after the last one.

    The input is decoded a second time, so that no frames are buffered during prediction.
    """
    with (
        write_atomically(output_path, overwrite=overwrite) as temporary_path,
        temporary_path.open("wb") as file,
        av.open(file, "w", format="mp4") as container,
        closing(VideoDecoder(input_path).decode_frames()) as decoded_frames,
    ):
        stream, decoded = None, next(decoded_frames, None)
        for frame, next_frame in pairwise(chain(frames, [None])):
            assert frame is not None and decoded is not None
            interval = _IntervalRenderer(frame, next_frame, decoded.transform.upright_size)
            stream = stream or _add_stream(container, interval.renderer.size)
            while decoded and (next_frame is None or decoded.number < next_frame.number):
                rendered = av.VideoFrame.from_image(interval.render_frame(decoded))
                rendered.pts, rendered.time_base = round(decoded.time / _TIME_BASE), _TIME_BASE
                container.mux(stream.encode(rendered))
                decoded = next(decoded_frames, None)
            yield frame
        if stream:
            container.mux(stream.encode(None))


class _IntervalRenderer:
    """Renders the frames between two samples, interpolating each box linearly."""

    def __init__(self, frame: Frame, next_frame: Frame | None, size: Size) -> None:
        graph, legend = frame.graph, make_legend(frame.graph, boxes_only=True)
        indices = list(map(graph.node_names.index, legend.names))
        names, track_ids = frame.names, [frame.ids[index] for index in indices]
        colors = [PALETTE[(track_id - 1) % len(PALETTE)] for track_id in track_ids]
        legend = replace(legend, names=[names[index] for index in indices], colors=colors)
        self.renderer = FrameRenderer(graph, legend, size, f"{frame.time:.1f} s")
        self._time, self._boxes, self._velocities = frame.time, legend.boxes, legend.boxes * 0
        for index, track_id in enumerate(track_ids):
            if next_frame and track_id in next_frame.ids:
                offset = next_frame.graph.boxes[next_frame.ids.index(track_id)] - self._boxes[index]
                self._velocities[index] = offset / (next_frame.time - frame.time)

    def render_frame(self, decoded: DecodedFrame) -> Image.Image:
        image = DecodedImage(decoded.to_image(self.renderer.image_size), *self.renderer.image_size)
        boxes = self._boxes + self._velocities * (decoded.time - self._time)
        return self.renderer.render_frame(image, boxes)


def _add_stream(container: OutputContainer, size: Size) -> av.VideoStream:
    """Add an H.264 stream, which browsers play, or MPEG-4 if FFmpeg has no GPL codecs."""
    if "libx264" in av.codecs_available:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "bf": "0"})
    else:
        stream = container.add_stream("mpeg4", options={"qmax": "4"})
    assert isinstance(stream, av.VideoStream)
    context = stream.codec_context
    context.width, context.height = size
    context.pix_fmt, context.colorspace, context.time_base = "yuv420p", _BT601, _TIME_BASE
    return stream
