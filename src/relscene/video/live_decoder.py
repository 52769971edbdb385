"""Decoding of a pipe, a camera or a stream address. FFmpeg may open only that source."""

import errno
import io
import ssl
import sys
from collections.abc import Generator, Iterator
from itertools import takewhile
from threading import Event
from typing import IO, Any

import av
from av.container import InputContainer

from relscene.errors import ImageError
from relscene.video.decoder import (
    CODEC_OPTIONS,
    FILE_FORMATS,
    ContainerDecoder,
    deny_open,
    select_stream,
)
from relscene.video.live_reader import LiveFrame, StreamTimeoutError, generate_arrival_times
from relscene.video.live_sources import PROTOCOLS_BY_SCHEME, LiveSource

# These have no timestamps, so FFmpeg assumes 25 frames per second.
_UNTIMED_FORMATS = ("h264", "hevc", "mjpeg", "mpjpeg", "jpeg_pipe", "png_pipe")
_STREAM_OPTIONS = {
    "format_whitelist": ",".join(
        [FILE_FORMATS, "live_flv", "nut", "yuv4mpegpipe", *_UNTIMED_FORMATS]
    ),
    "protocol_whitelist": "none",
    # The defaults, 1 MiB and 5 s, delay the first frame.
    "formatprobesize": "32768",  # bytes
    "analyzeduration": "500000",  # microseconds
}
_FORMAT_HINT = (
    "expected a stream such as MPEG-TS, Matroska, FLV, MJPEG or fragmented MP4; "
    "playlists (HLS, DASH, SDP) are refused"
)


class LiveDecoder(ContainerDecoder):
    """Skips damaged packets, which are normal when a stream is joined between keyframes."""

    def __init__(self, name: str, closed: Event) -> None:
        super().__init__(name)
        self._closed = closed

    def read_frames(
        self, source: LiveSource | IO[bytes], timeout: float, *, is_real_time: bool
    ) -> Generator[LiveFrame]:
        """Yield every frame. With ``is_real_time``, untimed formats get their arrival times."""
        try:
            with _open_container(source, timeout) as container:
                is_untimed = is_real_time and container.format.name in _UNTIMED_FORMATS
                arrival_times = generate_arrival_times()
                for frame in self.decode_stream(container, select_stream(self.name, container)):
                    time = next(arrival_times) if is_untimed else frame.time
                    yield LiveFrame(frame.number, time, frame.to_image)
        except av.ExitError, av.TimeoutError:
            failure: ImageError = StreamTimeoutError(self.name, timeout)
        except (av.FFmpegError, OSError) as error:
            failure = ImageError(f"{self.name}: {self._describe_error(error, source)}")
        else:
            if self.end_time:
                return
            failure = ImageError(f"{self.name}: no frame can be decoded; {_FORMAT_HINT}")
        raise failure  # outside the handlers, because PyAV's exception contains the whole address

    def _describe_error(
        self, error: av.FFmpegError | OSError, source: LiveSource | IO[bytes]
    ) -> str:
        kind = source.kind if isinstance(source, LiveSource) else "stdin"
        if self.end_time:
            return f"the stream was interrupted: {error.strerror}"
        if kind != "camera" and isinstance(error, ValueError | EOFError):
            return f"empty, damaged or unsupported ({error.strerror}); {_FORMAT_HINT}"
        hint = "; HTTP redirects are refused, and TLS certificates are verified"
        return f"cannot be opened: {error.strerror}" + hint * (
            kind == "address" and error.errno == errno.EIO
        )

    def _read_packets(self, container: InputContainer) -> Iterator[av.Packet[av.stream.Stream]]:
        return takewhile(lambda _: not self._closed.is_set(), container.demux())


class _PipeReader:
    """Returns the available bytes without waiting for a full buffer, and cannot seek."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read = getattr(file, "read1", file.read)


def _open_container(source: LiveSource | IO[bytes], timeout: float) -> InputContainer:
    file: Any
    format_name, options = None, dict(_STREAM_OPTIONS)
    if not isinstance(source, LiveSource):
        file = _PipeReader(source)
    elif source.kind == "stdin":
        # Unbuffered: Python aborts at exit if a daemon thread holds the lock of sys.stdin.
        file = _PipeReader(io.FileIO(0, closefd=False))
    elif source.kind == "camera":
        file, format_name, options = _get_camera_arguments(int(source.target))
    else:
        file = source.target
        options |= _get_network_options(source.target.partition(":")[0])
    container: InputContainer = av.open(
        file,
        "r",
        format=format_name,
        options=CODEC_OPTIONS,
        container_options=options,
        timeout=timeout,
        io_open=deny_open if isinstance(file, _PipeReader) else None,
    )
    return container


def _get_network_options(scheme: str) -> dict[str, str]:
    options = {"protocol_whitelist": PROTOCOLS_BY_SCHEME[scheme]}
    if scheme.startswith("rtsp"):
        options |= {"format_whitelist": "rtsp", "rtsp_transport": "tcp"}
    if scheme.startswith("http"):  # an empty proxy overrides the environment variable
        options |= {"max_redirects": "0", "http_proxy": ""}
    if "tls" in options["protocol_whitelist"]:
        options["tls_verify"] = "1"
        # The wheel's TLS library has the certificate path of the system that built it.
        if certificate_path := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = certificate_path
    return options


def _get_camera_arguments(index: int) -> tuple[str, str, dict[str, str]]:
    """Return the device name, the FFmpeg input format and its options."""
    if sys.platform == "darwin":  # most cameras reject AVFoundation's default of 29.97
        return f"{index}:none", "avfoundation", {"framerate": "30"}
    if sys.platform == "win32":
        devices = [d for d in av.enumerate_input_devices("dshow") if "video" in d.media_types]
        if index >= len(devices):
            raise ImageError(f"camera:{index}: cannot be opened: there are {len(devices)} cameras")
        return f"video={devices[index].name}", "dshow", {}
    return f"/dev/video{index}", "v4l2", {}
