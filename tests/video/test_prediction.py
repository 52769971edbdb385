"""``predict_video``, and ``relscene predict`` on videos."""

import csv
import gc
import json
import os
import socket
import sys
from collections import Counter
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ImageColor, ImageOps

from relscene import predict_video, read_graphs
from relscene.drawing.legend import PALETTE
from relscene.errors import ImageError, UsageError
from relscene.video import Frame, Span
from relscene.video.decoder import VideoDecoder
from relscene.video.observations import Observation


def collect_spans(frames):
    return [span for frame in frames for span in frame.ended]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "mpeg4"),
        ("a.webm", "vp8"),
        ("a.avi", "mpeg4"),
        ("a.ts", "mpeg4"),
        ("a.flv", "flv"),
    ],
)
def test_sampled_frames_share_ids_and_span(fake_model, write_clip, name, codec):
    frames = list(predict_video(fake_model, write_clip(name, codec=codec)))
    assert [(frame.number, frame.time) for frame in frames] == [(5 * i, i / 2) for i in range(6)]
    assert {(frame.ids, frame.since) for frame in frames} == {((1, 2), (0,))}
    assert collect_spans(frames) == [Span(0, 3, "cup", 1, "on", "table", 2, 0.5)]


def test_span_bridges_only_short_gaps(fake_model, write_clip):
    path = write_clip(
        times=np.arange(50) / 10, has_cup=lambda time: time // 0.5 not in (1, 4, 5, 6)
    )
    spans = collect_spans(predict_video(fake_model, path))
    assert [(span.start, span.end, span.subject_id) for span in spans] == [(0, 2, 1), (3.5, 5, 1)]


def test_variable_frame_rate_is_sampled_and_drawn_by_time(fake_model, write_clip):
    times = [0, 0.1, 0.2, 0.3, 1.7, 1.8, 2.0, 4.1]
    frames = predict_video(fake_model, write_clip(times=times), rate=1, draw="drawn.mp4")
    assert [frame.time for frame in frames] == [0, 1.7, 2.0, 4.1]
    assert [decoded.time for decoded in VideoDecoder(Path("drawn.mp4")).decode_frames()] == times


def test_avi_b_frames_keep_their_times(write_clip):
    def enable_b_frames(stream):
        stream.codec_context.max_b_frames = 2

    path = write_clip("a.avi", configure=enable_b_frames, codec="libx264")
    assert [decoded.time for decoded in VideoDecoder(path).decode_frames()] == [
        i / 10 for i in range(30)
    ]


def test_time_continues_across_concatenated_clips(fake_model, write_clip):
    path = write_clip("a.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert [decoded.time for decoded in VideoDecoder(path).decode_frames()] == [
        i / 10 for i in range(60)
    ]


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_display_matrix_is_applied(write_clip, degrees, mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    [stored], [displayed] = (
        VideoDecoder(write_clip(f"{p is set_rotation}.mp4", [0], configure=p)).decode_frames()
        for p in (None, set_rotation)
    )
    expected = stored.to_image().rotate(degrees, expand=True)
    assert np.array_equal(displayed.to_image(), ImageOps.mirror(expected) if mirrored else expected)


def test_sample_aspect_ratio_is_applied(write_clip):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    [decoded] = VideoDecoder(write_clip(times=[0], configure=set_aspect_ratio)).decode_frames()
    assert decoded.to_image().size == (144, 64)


def test_annotated_video_has_every_frame_and_interpolated_boxes(fake_model, write_clip):
    path = write_clip(times=np.arange(11) / 10)
    list(predict_video(fake_model, path, rate=1, draw="drawn.mp4"))
    decoded_frames = list(VideoDecoder(Path("drawn.mp4")).decode_frames())
    assert len(decoded_frames) == 11
    # Halfway between two samples, the cup's left edge is at 5 of 96 pixels.
    row = np.asarray(decoded_frames[5].to_image(), int)[60, :100]
    assert abs(abs(row - ImageColor.getrgb(PALETTE[0])).sum(axis=1).argmin() - 5 / 96 * 640) < 6
    with pytest.raises(UsageError, match="the input video"):
        predict_video(fake_model, path, draw=path)


def test_abandoned_iterator_leaves_no_file(fake_model, write_clip):
    frames = predict_video(fake_model, write_clip(), rate=10, draw="drawn.mp4")
    next(frames)
    del frames
    assert os.listdir() == ["clip.mp4"]


def test_frames_are_not_retained(fake_model, write_clip):
    frames = predict_video(fake_model, write_clip(times=np.arange(200) / 10), rate=10)
    assert sum(1 for _ in islice(frames, 190)) == 190
    gc.collect()
    counts = Counter(map(type, gc.get_objects()))
    assert counts[Frame] < 5 and counts[Observation] < 125  # one smoothing window


def test_command_writes_text_jsonl_and_csv(cli, fake_model, write_clip):
    write_clip(name := "=照片 %d.mp4")
    text = cli("predict", name, "--rate", 1).stdout
    assert f"{name} at 2.00 s\ncup#1 on table#2  0.50\n" in text
    assert text.endswith("over time\n0.00-3.00 s  cup#1 on table#2  0.50\n\n")
    assert cli("predict", name, "--out", "out.jsonl").returncode == 0
    assert [graph.image for graph in read_graphs("out.jsonl")][1] == f"{name}#t=0.500"
    last = json.loads(Path("out.jsonl").read_text().splitlines()[-1])
    assert (last["video"], last["frame"], last["time"]) == (name, 25, 2.5)
    assert (last["objects"][1]["id"], last["relations"][0]["since"]) == (2, 0)
    assert last["ended"][0]["end"] == 3
    assert cli("predict", name, "--out", "out.csv").returncode == 0
    [row] = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert list(row.values()) == [
        f"'{name}",
        "0",
        "3",
        "cup",
        "1",
        "on",
        "table",
        "2",
        "0.5",
        "",
        "",
    ]


def test_special_characters_in_labels_stay_text(cli, fake_model, write_clip, monkeypatch):
    monkeypatch.setattr(fake_model, "labels", labels := ["=SUM(A1)", '\x1b[2J"\n<b>'])
    path = write_clip(times=[0])
    text = cli("predict", path, "--draw", "drawn").stdout
    assert '=SUM(A1)#1 on \\x1b[2J"\\n<b>#2' in text and "\x1b" not in text
    [row] = csv.DictReader(cli("predict", path, "--format", "csv").stdout.splitlines())
    assert (row["subject"], row["object"]) == ("'=SUM(A1)", '\\x1b[2J"\\n<b>')
    record = json.loads(cli("predict", path, "--format", "jsonl").stdout)
    assert [item["label"] for item in record["objects"]] == labels


def test_outputs_are_replaced_only_with_overwrite(cli, fake_model, write_clip):
    write_clip("a.mp4", [0]), write_clip("a.mkv", [0]), Path("bad.mp4").touch()
    assert cli("predict", "a.mp4", "a.mkv", "--draw", ".", "--out", "o.jsonl").returncode == 0
    original = {path: path.read_bytes() for path in Path().iterdir()}
    assert {Path("a.graph.mp4"), Path("a.graph-2.mp4")} < original.keys()
    assert cli("predict", "a.mp4", "--out", "o.jsonl").returncode == 2
    assert cli("predict", "a.mp4", "--draw", ".").returncode == 2
    assert cli("predict", "a.mp4", "a.graph.mp4", "--draw", ".", "--overwrite").returncode == 2
    assert cli("predict", "bad.mp4", "--out", "o.jsonl", "--overwrite").returncode == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == original


@pytest.mark.parametrize("name", ["truncated.mp4", "truncated.mkv"])
def test_truncated_video_gives_its_frames_and_fails(cli, fake_model, write_clip, name):
    path, _ = write_clip(name, np.arange(100) / 10), write_clip("good.mp4")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = cli("predict", name, "good.mp4", "--format", "jsonl")
    videos = [Path(json.loads(line)["video"]).name for line in result.stdout.splitlines()]
    assert result.returncode == 1 and f"{name}: damaged or truncated" in result.stderr
    assert 3 < videos.count(name) < 15 and videos.count("good.mp4") == 6


def test_decoding_continues_after_damaged_packets(fake_model, write_clip):
    content = bytearray((path := write_clip(times=np.arange(100) / 10)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 600] = bytes(600)
    path.write_bytes(content)
    frames = []
    with pytest.raises(ImageError, match="damaged or truncated"):
        frames.extend(predict_video(fake_model, path))
    assert frames[-1].time == 9.5 and frames[-1].ended


def test_invalid_videos_are_reported(cli, fake_model, write_clip):
    Path("empty.mp4").touch()
    Path("text.mp4").write_text("my notes")
    with av.open("sound.mp4", "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(stream.encode(silence) + stream.encode(None))
    result = cli("predict", "empty.mp4", "text.mp4", "sound.mp4", "gone.mp4")
    assert result.returncode == 1 and not result.stdout and "4 inputs failed" in result.stderr
    assert "sound.mp4: it has audio, but no video" in result.stderr
    assert "text.mp4: damaged, or not a video" in result.stderr


def test_oversized_frame_is_rejected(fake_model, write_clip, monkeypatch):
    monkeypatch.setattr("relscene.video.decoder.MAX_PIXELS", 5000)
    with pytest.raises(ImageError, match="96 x 64 pixels exceeds the limit"):
        predict_video(fake_model, write_clip(times=[0]))


@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nhttp://{address}/a.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_opens_no_other_file_or_url(fake_model, write_clip, name, playlist):
    write_clip("other.ts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        Path(name).write_text(playlist.format(address=f"127.0.0.1:{server.getsockname()[1]}"))
        with pytest.raises(ImageError, match="not a video"):
            predict_video(fake_model, name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_name_is_never_a_protocol(fake_model, write_clip):
    write_clip("a.ts")
    with pytest.raises(ImageError, match="No such file"):
        predict_video(fake_model, "concat:a.ts|a.ts")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.mp4", "a.jpg"], "separate runs"),
        (["a.mp4", "--rate", "0"], "above 0"),
        (["a.mp4", "--rate", "nan"], "above 0"),
        (["a.mp4", "--format", "svg"], "text, jsonl or csv"),
        (["a.mp4", "--ray", "local"], "for images"),
        ([".", "--rate", "1"], "is for videos"),
    ],
)
def test_invalid_arguments_are_reported(cli, fake_model, write_clip, arguments, message):
    write_clip("a.mp4", [0])
    result = cli("predict", *arguments)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize("module_name", ["av", "scipy"])
def test_missing_extra_is_reported(cli, fake_model, write_clip, monkeypatch, module_name):
    path = write_clip(times=[0])
    monkeypatch.setitem(sys.modules, module_name, None)
    result = cli("predict", path)
    assert result.returncode == 2 and ".[video]" in result.stderr


def test_annotated_video_created_during_run_is_not_replaced(cli, fake_model, write_clip):
    fake_model.hooks[0] = lambda: Path("a.graph.mp4").write_text("concurrent result")
    assert cli("predict", write_clip("a.mp4", [0]), "--draw", ".").returncode == 2
    assert Path("a.graph.mp4").read_text() == "concurrent result"


def test_attributes_reach_frames_spans_and_every_format(cli, fake_model, write_clip):
    fake_model.attributes = lambda index: [["red", "small"], [] if index % 6 else ["wet"]]
    frames = list(predict_video(fake_model, path := write_clip()))
    assert frames[0].graph.attributes == (("red", "small"), ("wet",))
    assert collect_spans(frames)[0][-2:] == (("red", "small"), ())
    text = cli("predict", path).stdout
    assert "at 0.00 s\nred small cup#1 on wet table#2  0.50" in text
    assert "0.00-3.00 s  red small cup#1 on table#2  0.50" in text
    record = json.loads(cli("predict", path, "--format", "jsonl").stdout.splitlines()[-1])
    assert record["objects"][0]["attributes"] == ["red", "small"]
    assert record["ended"][0]["subject_attributes"] == ["red", "small"]
    [row] = csv.DictReader(cli("predict", path, "--format", "csv").stdout.splitlines())
    assert (row["subject_attributes"], row["object_attributes"]) == ("red; small", "")


@pytest.mark.parametrize(
    ("size", "colorspace", "expected"),
    [
        ((1280, 720), None, "bt709"),
        ((720, 576), None, "bt601"),
        ((1280, 720), 6, "bt601"),
        ((64, 48), 1, "bt709"),
    ],
)
def test_color_matrix_follows_tag_or_else_frame_size(tmp_path, size, colorspace, expected):
    width, height = size
    planes = np.repeat(np.uint8([63, 102, 240]), np.array([4, 1, 1]) * width * height // 4)
    frame = av.VideoFrame.from_ndarray(planes.reshape(-1, width), format="yuv420p")
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 1, width=width, height=height)
        if colorspace:
            stream.codec_context.colorspace = frame.colorspace = colorspace
        container.mux(stream.encode(frame) + stream.encode(None))
    [decoded] = VideoDecoder(path).decode_frames()
    red = {"bt709": 255, "bt601": 233}[expected]
    assert decoded.to_image().getpixel((9, 9))[0] == pytest.approx(red, abs=3)
