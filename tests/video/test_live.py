"""``predict_stream``, and ``relscene predict`` on live sources. Every server is on loopback."""

import csv
import gzip
import io
import json
import os
import signal
import socket
import threading
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from relscene import predict_stream, predict_video, read_graphs
from relscene.errors import ImageError, UsageError
from relscene.video import Span

pytestmark = pytest.mark.filterwarnings("error")

HTTP_HEADER = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


def make_pixels(left=0):
    pixels = np.zeros((64, 96, 3), np.uint8)
    pixels[48:, :, 1] = pixels[:16, left : left + 16, 0] = 255
    return pixels


def collect_spans(frames):
    return [span for frame in frames for span in frame.ended]


@pytest.fixture
def release_event():
    """An event that blocks a source until the end of the test."""
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def start_stream_server(release_event):
    """Return a function that serves one connection, and returns HOST:PORT and the requests."""

    def start_server(response, *, is_http=False, stalls=False):
        server, requests = stack.enter_context(socket.create_server(("127.0.0.1", 0))), []

        def handle_connection():
            with suppress(OSError), server.accept()[0] as connection:
                requests.append(connection.recv(4096) if is_http else b"")
                connection.sendall(response)
                if stalls:
                    release_event.wait()

        threading.Thread(target=handle_connection, daemon=True).start()
        return f"127.0.0.1:{server.getsockname()[1]}", requests

    with ExitStack() as stack:
        yield start_server


@pytest.fixture
def stream_bytes(write_clip):
    return write_clip("a.ts").read_bytes()


@pytest.mark.parametrize("convert", [np.asarray, Image.fromarray])
def test_recorded_frames_give_the_results_of_a_file(fake_model, convert):
    images = [convert(make_pixels(left)) for left in range(30)]
    *frames, end = predict_stream(fake_model, images, fps=10)
    assert [(frame.number, frame.time) for frame in frames] == [(5 * i, i / 2) for i in range(6)]
    assert {(frame.ids, frame.since, frame.is_end) for frame in frames} == {((1, 2), (0,), False)}
    assert np.array_equal(frames[1].image, make_pixels(5))
    assert end.is_end and not end.graph.labels
    assert end.ended == (Span(0, 3, "cup", 1, "on", "table", 2, 0.5),)


def test_slow_model_gets_the_latest_frame_of_a_reused_buffer(fake_model, release_event):
    is_predicting, is_read = threading.Event(), threading.Event()

    def generate_images():
        buffer = make_pixels()
        for left in range(50):
            buffer[:] = make_pixels(left)
            yield buffer
            is_predicting.wait()
        buffer[:] = 0
        is_read.set()
        release_event.wait()

    fake_model.hooks[0] = lambda: (is_predicting.set(), is_read.wait())
    frames = predict_stream(fake_model, generate_images(), rate=1000)
    first, second = next(frames), next(frames)  # both arrive while the source is still open
    assert (first.number, second.number, second.graph.boxes[0, 0]) == (0, 49, 49)
    release_event.set()
    assert next(frames).is_end and fake_model.call_count == 2


def test_recording_without_fps_gets_a_warning(fake_model, caplog):
    list(predict_stream(fake_model, iter([make_pixels()] * 200), rate=1000))
    assert "200 frames came faster than real time" in caplog.text


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("is_in_source", [True, False])
def test_open_spans_precede_an_exception(fake_model, error_type, is_in_source):
    def raise_error():
        raise error_type

    def generate_images():
        yield from [make_pixels()] * 3
        raise_error()

    if not is_in_source:
        fake_model.hooks[2] = raise_error
    frames = []
    with pytest.raises(error_type):
        frames.extend(predict_stream(fake_model, generate_images(), fps=2))
    assert frames[-1].is_end and [span.start for span in collect_spans(frames)] == [0]


def test_closing_the_generator_closes_the_connection(fake_model, stream_bytes):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connections = []

        def send_stream():
            connections.append(server.accept()[0])
            connections[0].sendall(stream_bytes)

        threading.Thread(target=send_stream).start()
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        next(frames := predict_stream(fake_model, address, drop_frames=False))
        frames.close()
    with connections[0] as connection, suppress(ConnectionResetError):
        connection.settimeout(10)
        assert connection.recv(1) == b""


def test_stalled_iterator_times_out_after_its_results(fake_model, release_event):
    def generate_images():
        yield make_pixels()
        release_event.wait()

    frames = predict_stream(fake_model, generate_images(), timeout=0.3)
    assert next(frames).ids == (1, 2) and len(next(frames).ended) == 1
    with pytest.raises(ImageError, match=r"iterator: timed out with no frame for 0\.3 s"):
        next(frames)


@pytest.mark.parametrize("has_frames", [False, True])
def test_stalled_stream_times_out_and_keeps_output(
    cli, fake_model, start_stream_server, stream_bytes, has_frames
):
    Path("out.csv").write_text("earlier result")
    host, _ = start_stream_server(stream_bytes * has_frames, stalls=True)
    options = "--no-drop", "--timeout", 1, "--out", "out.csv", "--overwrite"
    result = cli("predict", f"tcp://{host}", *options)
    assert result.returncode == 1 and f"tcp://{host}: timed out with no frame" in result.stderr
    assert ("cup,1,on,table" if has_frames else "earlier") in Path("out.csv").read_text()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_the_run_with_complete_output(
    cli, fake_model, start_stream_server, stream_bytes, signal_number
):
    host, _ = start_stream_server(stream_bytes, stalls=True)
    handler, written_lines = signal.getsignal(signal_number), []
    fake_model.hooks[2] = lambda: (
        written_lines.extend(Path("out.jsonl").read_text().splitlines()),
        signal.raise_signal(signal_number),
    )
    assert cli("predict", f"tcp://{host}", "--no-drop", "--out", "out.jsonl").returncode == 0
    *records, end = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert len(written_lines) == 2 and [record["time"] for record in records] == [0, 0.5, 1]
    assert end["is_end"] and end["ended"][0]["predicate"] == "on"
    assert len(list(read_graphs("out.jsonl"))) == 4 and signal.getsignal(signal_number) == handler
    assert cli("predict", f"tcp://{host}", "--out", "out.jsonl").returncode == 2


@pytest.mark.parametrize(
    ("name", "codec"), [("a.ts", "mpeg4"), ("a.mkv", "mpeg4"), ("a.flv", "flv")]
)
def test_stdin_is_read(cli, fake_model, write_clip, name, codec):
    original_descriptor = os.dup(0)
    try:
        with write_clip(name, codec=codec).open("rb") as file:
            os.dup2(file.fileno(), 0)
        result = cli("predict", "-", "--no-drop")
    finally:
        os.dup2(original_descriptor, 0)
        os.close(original_descriptor)
    assert result.stdout.count("stdin at") == 6
    assert result.stdout.endswith("stdin over time\n0.00-3.00 s  cup#1 on table#2  0.50\n\n")


def test_credentials_reach_no_output(cli, fake_model, start_stream_server, stream_bytes):
    host, requests = start_stream_server(HTTP_HEADER + stream_bytes, is_http=True)
    address = f"HTTP://admin:secret@{host}/secret-key?token=secret"
    result = cli("predict", address, "--no-drop", "--out", "out.csv.gz")
    assert b"GET /secret-key?token=secret " in requests[0] and "secret" not in result.stderr
    with gzip.open("out.csv.gz", "rt", encoding="utf-8-sig") as file:
        assert [row["video"] for row in csv.DictReader(file)] == [f"http://{host}"]


@pytest.mark.parametrize(
    "address",
    [
        "http://admin:secret@{host}/secret",
        "rtsp://admin:se@cret@{host}/secret",
        "rtsp://admin:12/secret@{host}/",
        "rtsp://admin:secret#1@{host}/",
        "rtsp://admin:secret/",
        "ftp://admin:secret@{host}/",
    ],
)
def test_credentials_reach_no_error(cli, fake_model, start_stream_server, address):
    def make_address():
        return address.format(
            host=start_stream_server(b"HTTP/1.1 403 Forbidden\r\n\r\n", is_http=True)[0]
        )

    for arguments in [], ["a.jpg"]:
        result = cli("predict", make_address(), *arguments)
        assert result.returncode and "error:" in result.stderr and "cret" not in result.stderr
    for predict in predict_stream, predict_video:
        with pytest.raises((ImageError, UsageError)) as caught:
            list(predict(fake_model, make_address()))
        assert "cret" not in "".join(traceback.format_exception(caught.value))
        assert caught.value.__context__ is None


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize(
    "playlist",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nhttp://{host}/a.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.ts\n",
    ],
)
def test_playlist_opens_nothing_else(
    fake_model, start_stream_server, stream_bytes, playlist, is_piped
):
    other_host, requests = start_stream_server(HTTP_HEADER + stream_bytes, is_http=True)
    content = playlist.format(host=other_host).encode()
    host, _ = start_stream_server(HTTP_HEADER + content, is_http=True)
    source = io.BytesIO(content) if is_piped else f"http://{host}/list.m3u8"
    with pytest.raises(ImageError, match=r"playlists .* are refused"):
        list(predict_stream(fake_model, source))
    assert not requests


def test_http_redirect_and_proxy_are_not_used(
    fake_model, start_stream_server, stream_bytes, monkeypatch
):
    other_host, requests = start_stream_server(HTTP_HEADER + stream_bytes, is_http=True)
    monkeypatch.setenv("http_proxy", f"http://{other_host}")
    monkeypatch.delenv("no_proxy", raising=False)
    response = f"HTTP/1.1 302 Found\r\nLocation: http://{other_host}/a.ts\r\n\r\n"
    host, _ = start_stream_server(response.encode(), is_http=True)
    with pytest.raises(ImageError, match="redirects are refused"):
        list(predict_stream(fake_model, f"http://{host}/"))
    assert not requests


@pytest.mark.parametrize(
    ("platform", "expected"),
    [
        ("linux", ("/dev/video1", "v4l2")),
        ("darwin", ("1:none", "avfoundation")),
        ("win32", ("video=back", "dshow")),
    ],
)
def test_camera_index_selects_the_device(fake_model, write_clip, monkeypatch, platform, expected):
    container, calls = av.open(write_clip("a.ts")), []
    devices = {"microphone": "audio", "front": "video", "back": "video"}
    monkeypatch.setattr(
        av,
        "enumerate_input_devices",
        lambda _: [SimpleNamespace(name=k, media_types=[v]) for k, v in devices.items()],
    )
    monkeypatch.setattr(
        av, "open", lambda file, _, format, **__: calls.append((file, format)) or container
    )
    frames = predict_stream(fake_model, "camera:1", drop_frames=False)
    monkeypatch.setattr("relscene.video.live_decoder.sys", SimpleNamespace(platform=platform))
    assert len(list(frames)) == 7 and calls == [expected]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("clip.mp4", {}, "camera:N"),
        (Path("clip.mp4"), {}, "call predict_video"),
        (make_pixels(), {}, "for one image"),
        (io.StringIO(), {}, "binary file object"),
        ([make_pixels()], {}, "pass fps"),
        ([make_pixels()], {"fps": 0}, "fps must be above 0"),
        (io.BytesIO(), {"fps": 30}, "its own timestamps"),
        (io.BytesIO(), {"timeout": float("nan")}, "timeout must be above 0"),
        (io.BytesIO(), {}, "empty, damaged or unsupported"),
        (["a.jpg"], {"fps": 1}, "frame 0: expected an RGB array"),
    ],
)
def test_invalid_source_is_reported(fake_model, source, options, message):
    with pytest.raises((UsageError, ImageError), match=message):
        list(predict_stream(fake_model, source, **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-", "--draw", "."], "takes no other SOURCE, --draw"),
        (["-", "--format", "svg"], "text, jsonl or csv"),
        (["camera:front"], "an index from 0"),
        (["a.mp4", "--timeout", "3"], "--timeout is for camera:N"),
    ],
)
def test_invalid_arguments_are_reported(cli, fake_model, arguments, message):
    result = cli("predict", *arguments)
    assert result.returncode == 2 and message in result.stderr
