"""Decoding of a video file as a player shows it. FFmpeg can access only that file's bytes."""

import io
import stat
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image

from relscene.drawing.shapes import Size
from relscene.errors import ImageError

MAX_PIXELS = 36_000_000  # per frame; 8K has 35.4 million

# Only self-contained formats. Playlists (HLS, DASH, concat) reference other files and URLs, and
# FFmpeg detects them by content, whatever the file name.
FILE_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf"
_CONTAINER_OPTIONS = {"format_whitelist": FILE_FORMATS, "protocol_whitelist": "none"}
CODEC_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
_FORMAT_NAMES = "MP4, MOV, MKV, WebM, AVI, MPEG, FLV, Ogg or WMV"
_LIMIT_DESCRIPTION = f"the limit of {MAX_PIXELS // 10**6} megapixels per frame"
_TIMESTAMP_TOLERANCE = 1.0  # seconds, for the declared duration and for backward jumps
_TIME_RESOLUTION, _DEFAULT_FRAME_DURATION = 0.001, 0.04  # seconds
_UNSPECIFIED_COLORSPACE = 2
# Keyed by the signs of the top-left 2 x 2 block of the display matrix.
_TRANSPOSE_BY_SIGNS: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class DisplayTransform(NamedTuple):
    """Stored frames are scaled to ``size``, which has square pixels, and then transposed."""

    size: Size
    transpose: Image.Transpose | None
    swaps_axes: bool

    @property
    def upright_size(self) -> Size:
        return (self.size[1], self.size[0]) if self.swaps_axes else self.size


class DecodedFrame(NamedTuple):
    """A frame in its native pixel format."""

    number: int
    time: float  # seconds since the first frame, rounded to milliseconds; strictly increasing
    frame: av.VideoFrame
    transform: DisplayTransform

    def to_image(self, size: Size | None = None) -> Image.Image:
        """Return the upright RGB image, optionally scaled to ``size``."""
        frame, transpose = self.frame, self.transform.transpose
        size = size or self.transform.upright_size
        width, height = size[::-1] if self.transform.swaps_axes else size
        # For an untagged HD frame, players assume BT.709, but FFmpeg assumes BT.601.
        is_hd = frame.width >= 1280 or frame.height > 576
        is_jpeg = frame.format.name.startswith("yuvj")
        is_bt709 = frame.colorspace == _UNSPECIFIED_COLORSPACE and is_hd and not is_jpeg
        pixels = frame.to_ndarray(
            format="rgb24",
            width=width,
            height=height,
            src_colorspace="ITU709" if is_bt709 else None,
            threads=1,
        )
        image = Image.fromarray(pixels)
        return image if transpose is None else image.transpose(transpose)


class ContainerDecoder:
    """One pass over a container. It continues after an error, which sets ``error_message``."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.duration: float | None = None  # as declared
        self.end_time = 0.0  # of the latest frame
        self.error_message: str | None = None

    def decode_stream(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Generator[DecodedFrame]:
        """Yield every decodable frame, with the display transform of the first."""
        transform, time, offset = None, -_TIME_RESOLUTION, 0.0
        rate = stream.guessed_rate
        default_duration = 1 / float(rate) if rate else _DEFAULT_FRAME_DURATION
        for number, frame in enumerate(self._demux_frames(container, stream)):
            # AVI has no presentation timestamps, and FFmpeg's estimates are out of order.
            ticks = frame.dts if container.format.name == "avi" else frame.pts
            time_base = float(frame.time_base or stream.time_base or 0)
            timestamp = self.end_time - offset if ticks is None else ticks * time_base
            # Timestamps restart in concatenated clips.
            if transform is None or timestamp + offset < time - _TIMESTAMP_TOLERANCE:
                offset = self.end_time - timestamp
            transform = transform or _read_display_transform(self.name, stream, frame)
            time = round(max(timestamp + offset, time + _TIME_RESOLUTION), 3)
            duration = max(frame.duration, 0) * time_base or default_duration
            self.end_time = round(time + duration, 3)
            yield DecodedFrame(number, time, frame, transform)

    def _read_packets(self, container: InputContainer) -> Iterator[av.Packet[av.stream.Stream]]:
        try:
            yield from container.demux()
        except av.FFmpegError as error:
            self._record_error(error.strerror)

    def _demux_frames(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        start_time, elapsed = (container.start_time or 0) / av.time_base, 0.0
        # All streams are read, because the declared duration may be that of the audio.
        for packet in self._read_packets(container):
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                ticks = timestamp + (packet.duration or 0)
                elapsed = max(elapsed, ticks * float(packet.time_base) - start_time)
            if packet.stream_index == stream.index and packet.size:
                yield from self._decode_packet(stream, packet)
        yield from self._decode_packet(stream, None)
        if self.duration and elapsed < self.duration - max(start_time, 0) - _TIMESTAMP_TOLERANCE:
            self.error_message = f"it ends after {elapsed:.1f} of its {self.duration:.1f} s"

    def _decode_packet(
        self, stream: av.VideoStream, packet: av.Packet[av.stream.Stream] | None
    ) -> list[av.VideoFrame]:
        try:
            frames = stream.decode(packet)
        except av.FFmpegError as error:
            self._record_error(error.strerror)
            return []
        if (packet is not None and packet.is_corrupt) or any(f.is_corrupt for f in frames):
            self._record_error("a frame is incomplete")
        return frames

    def _record_error(self, reason: str | None) -> None:
        self.error_message = self.error_message or f"near {self.end_time:.1f} s: {reason}"


class VideoDecoder(ContainerDecoder):
    """The decoder of a regular file."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path
        with _open_video(path) as (container, _):
            self.duration = _get_declared_duration(container)

    def decode_frames(self) -> Generator[DecodedFrame]:
        """Yield every decodable frame. Raise ``ImageError`` if there is none."""
        with _open_video(self.path) as (container, stream):
            yield from self.decode_stream(container, stream)
        if not self.end_time:
            # FFmpeg reports an oversized frame and a damaged one with the same error.
            raise ImageError(
                f"{self.path}: no frame can be decoded; damaged, or over {_LIMIT_DESCRIPTION}"
            )


class _SeekSafeFile(io.FileIO):
    """Reports a failed seek by returning -1, because PyAV would print the exception."""

    def seek(self, offset: int, whence: int = 0, /) -> int:
        try:
            return super().seek(offset, whence)
        except OSError:
            return -1


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ImageError(f"{path}: a video must be a regular file")
        file = _SeekSafeFile(path)
    except OSError as error:
        raise ImageError(f"{path}: {error.strerror}") from error
    with file:
        try:
            container = av.open(
                file,
                "r",
                options=CODEC_OPTIONS,
                container_options=_CONTAINER_OPTIONS,
                io_open=deny_open,
            )
        except (av.FFmpegError, OSError) as error:
            raise ImageError(
                f"{path}: damaged, or not a video; expected {_FORMAT_NAMES}"
            ) from error
        with container:
            yield container, select_stream(str(path), container)


def deny_open(name: str, *_: object) -> NoReturn:
    """An ``io_open`` callback that refuses the files and URLs that a container references."""
    raise PermissionError(f"a video may not open {name}")


def select_stream(name: str, container: InputContainer) -> av.VideoStream:
    """Return the default video stream, limited to ``MAX_PIXELS``. Errors start with ``name``."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams:
        raise ImageError(f"{name}: it has {'audio, but ' * bool(container.streams.audio)}no video")
    stream = next((s for s in streams if s.disposition & Disposition.default), streams[0])
    if stream.codec_context is None:
        raise ImageError(f"{name}: FFmpeg has no decoder for its video codec")
    _check_size(name, (stream.codec_context.width, stream.codec_context.height))
    stream.codec_context.options = dict(CODEC_OPTIONS)
    return stream


def _get_declared_duration(container: InputContainer) -> float | None:
    """Return the duration in seconds, or None if FFmpeg only estimates it."""
    if not container.duration or container.duration_estimation_method == "bitrate":
        return None
    return container.duration / av.time_base


def _read_display_transform(
    name: str, stream: av.VideoStream, frame: av.VideoFrame
) -> DisplayTransform:
    size = max(1, round(frame.width * float(stream.sample_aspect_ratio or 1))), frame.height
    _check_size(name, size)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return DisplayTransform(size, None, swaps_axes=False)
    block = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(np.float64)
    signs = tuple(int(x) for x in np.sign(block) * (abs(block) > abs(block).max() / 2))
    transpose = _TRANSPOSE_BY_SIGNS.get(signs)
    return DisplayTransform(size, transpose, swaps_axes=transpose is not None and not signs[0])


def _check_size(name: str, size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ImageError(
            f"{name}: {size[0]} x {size[1]} pixels exceeds {_LIMIT_DESCRIPTION}; downscale it"
        )
