"""Measure the smoothing of spans, and the memory and delay of long videos.

    python benchmarks/video.py pan PHOTO... [--model M]
    python benchmarks/video.py stream [--model M] [--prediction-time 1] [--minutes 10]
    python benchmarks/video.py file [--model M] [--draw] [--fps 30] [--rate 2] [--minutes 10]

pan: a 10 s diagonal pan over each photo, with noise, in H.264. Exits 1 unless 80% of the spans
whose objects stay in view last the whole clip, and no span crosses a cut between two clips.

stream: MPEG-TS at 10 frames per second, served over TCP on the loopback interface. Each prediction
is padded to --prediction-time, so that frames must be dropped. Exits 1 if memory or delay grows.

file: a 640 x 360 H.264 file. Exits 1 if memory grows by more than 5% after the first minute.

Without --model, stream and file use a fake model of eight moving objects.
"""

import argparse
import socket
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import av
import numpy as np
import psutil
import skimage.data
from PIL import Image

import relscene
from relscene import SceneGraph
from relscene.formats.image import load_image
from relscene.structures.boxes import containment_matrix, iou_matrix
from relscene.video import Frame, predict_stream, predict_video
from relscene.video.decoder import VideoDecoder

SIZE, LOOP_DURATION = (640, 360), 10  # pixels, seconds
MAX_MEMORY_GROWTH, MAX_DELAY_GROWTH = 1.05, 0.5  # a factor, seconds
PAN_DURATION, PAN_FPS, PAN_NOISE = 10, 10, 2  # seconds, frames per second, sigma of 255
PAN_TRAVEL = np.array([0.2, 0.05])  # fractions of the photo's width and height
MIN_WHOLE_FRACTION = 0.8
STREAM_FPS = 10


class FakeModel:
    """Changes its labels every 60 frames, so that new tracks and spans are created."""

    default_threshold = 0.2
    postprocessor = SimpleNamespace(  # the candidates are the graph itself
        build_object_graph=lambda _, graph: graph,
        build_scene_graph=lambda graph, *_: SimpleNamespace(graph=graph),
    )

    def __init__(self):
        self._counter = count()

    def analyze_many(self, images, config, **_):
        for image, number in zip(images, self._counter, strict=False):
            corners = np.arange(8)[:, None] * [60, 30] + 5 * (number % 10)
            graph = SceneGraph(
                [f"thing {number // 60 % 7}-{index}" for index in range(8)],
                np.hstack([corners, corners + 90]),
                [[index, index + 1] for index in range(7)],
                ["on"] * 7,
                relation_scores=[0.5] * 7,
                width=image.width,
                height=image.height,
            )
            yield SimpleNamespace(graph=graph), graph


class ModelWrapper:
    """A model whose prediction of each image goes through ``analyze_image``."""

    def __init__(self, model):
        self.model = model
        self.default_threshold, self.postprocessor = model.default_threshold, model.postprocessor

    def analyze_many(self, images, config, **_):
        return (self.analyze_image(image, config) for image in images)

    def analyze_image(self, image, config):
        [result] = self.model.analyze_many([image], config)
        return result


class CachingModel(ModelWrapper):
    def __init__(self, model):
        super().__init__(model)
        self._results = {}

    def analyze_image(self, image, config):
        if (key := hash(image.tobytes())) not in self._results:
            self._results[key] = super().analyze_image(image, config)
        return self._results[key]


class PaddedModel(ModelWrapper):
    def __init__(self, model, prediction_time):
        super().__init__(model)
        self._prediction_time, self.start_time = prediction_time, 0.0

    def analyze_image(self, image, config):
        self.start_time = time.monotonic()
        result = super().analyze_image(image, config)
        time.sleep(max(0, self.start_time + self._prediction_time - time.monotonic()))
        return result


def load_model(name: str | None):
    return relscene.load(name) if name else FakeModel()


def write_pan(photo: Path, path: Path) -> np.ndarray:
    """Write the clip, and return the camera's travel in its pixels."""
    image = load_image(photo).pixels
    image.thumbnail((800, 800))
    width, height = size = (image.size * (1 - PAN_TRAVEL)).astype(int) // 2 * 2
    travel, frame_count, rng = image.size - size, PAN_DURATION * PAN_FPS, np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "threads": "1"}
        stream = container.add_stream("libx264", PAN_FPS, options, width=width, height=height)
        for number in range(frame_count):
            corner = travel * number / frame_count
            crop = image.resize((width, height), box=(*corner, *(corner + size)))
            noise = PAN_NOISE * rng.standard_normal((height, width, 1), np.float32)
            pixels = (np.asarray(crop) + noise).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    return travel


def count_spans(frames: list[Frame], travel: np.ndarray) -> Counter[str]:
    """An object stays in view if half of its box is inside both the first and the last frame."""
    boxes, graph = defaultdict(list), frames[0].graph
    for frame in frames:
        for track_id, box in zip(frame.ids, frame.graph.boxes, strict=True):
            boxes[track_id].append(box + np.tile(travel, 2) * frame.time / PAN_DURATION)
    views = np.array([0, 0, graph.width, graph.height]) + np.tile(travel, 2) * [[0], [1]]
    visible_ids = {
        track_id
        for track_id, track_boxes in boxes.items()
        if containment_matrix(np.median(track_boxes, axis=0)[None], views).min() >= 0.5
    }
    spans = [span for frame in frames for span in frame.ended]
    spans = [span for span in spans if {span.subject_id, span.object_id} <= visible_ids]
    whole_count = sum(span.start == 0 and span.end >= PAN_DURATION for span in spans)
    return Counter(spans=len(spans), whole=whole_count)


def count_relations(frames: list[Frame], raw_frames: list[Frame]) -> Counter[str]:
    """Count the relations of both, and those of ``raw_frames`` that ``frames`` retains."""
    counts = Counter[str]()
    for frame, raw_frame in zip(frames, raw_frames, strict=False):  # omits a live end marker
        is_same = iou_matrix(raw_frame.graph.boxes, frame.graph.boxes) >= 0.5
        relations, raw_relations = frame.graph.relations, raw_frame.graph.relations
        retained_count = sum(
            any(
                raw.predicate == predicate
                and is_same[raw.subject, subject]
                and is_same[raw.object, target]
                for subject, predicate, target, _ in relations
            )
            for raw in raw_relations
        )
        counts.update(relations=len(relations), raw=len(raw_relations), retained=retained_count)
    return counts


def measure_pans(arguments: argparse.Namespace, directory: Path) -> None:
    model, totals, clips = CachingModel(load_model(arguments.model)), defaultdict(Counter), []
    for index, photo in enumerate(arguments.photos):
        travel = write_pan(photo, path := directory / f"{index}.mp4")
        raw_frames = list(predict_video(model, path, smooth=False))
        numbers = {frame.number for frame in raw_frames}
        images = [f.to_image() for f in VideoDecoder(path).decode_frames() if f.number in numbers]
        clips.append(images)
        results = {
            "unsmoothed": raw_frames,
            "file": list(predict_video(model, path)),
            "live": list(predict_stream(model, images, fps=2)),
        }
        counts = {mode: count_spans(frames, travel) for mode, frames in results.items()}
        print(photo.name, *(f"{m} {c['whole']}/{c['spans']}" for m, c in counts.items()), sep="  ")
        for mode, frames in results.items():
            totals[mode] += counts[mode] + count_relations(frames, raw_frames)
    for mode, total in totals.items():
        print(
            f"{mode}: {total['whole']} of {total['spans']} spans last the whole clip; "
            f"{total['relations']} relations, with {total['retained']} of the {total['raw']} "
            "unsmoothed ones"
        )
    # Only clips of one size are joined, because a change of size is always a cut.
    clips.sort(key=lambda images: images[0].size)
    joined_clips = [a[-4:] + b[:4] for a, b in pairwise(clips) if a[0].size == b[0].size]
    crossing_count = sum(
        span.start < 2 < span.end
        for images in joined_clips
        for frame in predict_stream(model, images, fps=2)
        for span in frame.ended
    )
    print(f"{crossing_count} spans cross one of {len(joined_clips)} cuts")
    if crossing_count or totals["file"]["whole"] < MIN_WHOLE_FRACTION * totals["file"]["spans"]:
        sys.exit("the target is missed")


def generate_packets(container, fps: int, seconds: int, loop_duration: int) -> Iterator[av.Packet]:
    """Add a stream, encode one pan across an image and back, and repeat its packets."""
    image = Image.fromarray(skimage.data.coffee()).resize((900, 600))
    options = {"preset": "ultrafast", "threads": "1"}
    stream = container.add_stream("libx264", fps, options, width=SIZE[0], height=SIZE[1])
    packets, frame_count = [], loop_duration * fps
    for number in range(frame_count):
        left = 26 * min(number, frame_count - number) // fps
        crop = image.crop((left, 100, left + SIZE[0], 100 + SIZE[1]))
        packets += stream.encode(av.VideoFrame.from_image(crop))
    packets += stream.encode(None)
    for number in range(seconds * fps):
        original = packets[number % len(packets)]
        packet = av.Packet(bytes(original))
        packet.stream, packet.time_base = stream, original.time_base
        packet.pts = packet.dts = number
        packet.duration, packet.is_keyframe = 1, original.is_keyframe
        yield packet


def make_video(path: Path, fps: int, seconds: int) -> None:
    with av.open(str(path), "w") as container:
        for packet in generate_packets(container, fps, seconds, LOOP_DURATION):
            container.mux(packet)


def serve_stream(server: socket.socket, seconds: int, due_times: list[float]) -> None:
    """Send each frame at its due time, which does not move if the client blocks the sender."""
    with (
        server.accept()[0] as connection,
        connection.makefile("wb", buffering=0) as file,
        av.open(file, "w", "mpegts", container_options={"flush_packets": "1"}) as container,
    ):
        for packet in generate_packets(container, STREAM_FPS, seconds, loop_duration=2):
            due_times.append(due_times[-1] + 1 / STREAM_FPS if due_times else time.monotonic())
            time.sleep(max(0, due_times[-1] - time.monotonic()))
            container.mux(packet)


def measure_stream(arguments: argparse.Namespace, _: Path) -> None:
    model, due_times = PaddedModel(load_model(arguments.model), arguments.prediction_time), []
    process, minutes = psutil.Process(), defaultdict(list)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server_arguments = server, 60 * arguments.minutes, due_times
        threading.Thread(target=serve_stream, args=server_arguments, daemon=True).start()
        for frame in predict_stream(model, f"tcp://127.0.0.1:{server.getsockname()[1]}"):
            if not frame.is_end:
                due_time, memory = due_times[frame.number], process.memory_info().rss / 1e6
                delays = model.start_time - due_time, time.monotonic() - due_time
                minutes[frame.time // 60].append((*delays, memory))
    ages, delays, memories = zip(
        *(zip(*rows, strict=True) for rows in minutes.values()), strict=True
    )
    print(f"{sum(map(len, ages)):,} graphs of {len(due_times):,} frames")
    print("median age of a frame at its prediction, s:", *(f"{median(x):.2f}" for x in ages))
    print("median delay of a result, s:", *(f"{median(x):.2f}" for x in delays))
    print("maximum delay of a result, s:", *(f"{max(x):.2f}" for x in delays))
    check_memory(list(map(max, memories)))
    if max(map(median, ages)) > median(ages[0]) + MAX_DELAY_GROWTH:  # excludes the model's time
        sys.exit("delay is not flat")


def measure_file(arguments: argparse.Namespace, directory: Path) -> None:
    model, process = load_model(arguments.model), psutil.Process()
    peaks, frame_count, span_count = [0.0] * arguments.minutes, 0, 0
    make_video(video := directory / "long.mp4", arguments.fps, 60 * arguments.minutes)
    draw, start = directory / "drawn.mp4" if arguments.draw else None, time.process_time()
    for frame in predict_video(model, video, rate=arguments.rate, draw=draw):
        minute = int(frame.time // 60)
        peaks[minute] = max(peaks[minute], process.memory_info().rss / 1e6)
        frame_count, span_count = frame_count + 1, span_count + len(frame.ended)
    elapsed = time.process_time() - start
    print(f"{frame_count:,} graphs and {span_count:,} spans in {elapsed:.0f} CPU seconds")
    check_memory(peaks)


def check_memory(peaks: list[float]) -> None:
    print("peak MB per minute:", *(f"{peak:.0f}" for peak in peaks))
    if max(peaks) > MAX_MEMORY_GROWTH * peaks[0]:
        sys.exit("memory is not flat")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    functions = {"pan": measure_pans, "stream": measure_stream, "file": measure_file}
    pan, stream, file = map(commands.add_parser, functions)
    pan.add_argument("photos", nargs="+", type=Path)
    pan.add_argument("--model", default="default")
    for command in stream, file:
        command.add_argument("--model", help="a real model, instead of the fake one")
        command.add_argument("--minutes", type=int, default=10)
    stream.add_argument("--prediction-time", type=float, default=1, help="minimum, in seconds")
    file.add_argument("--draw", action="store_true", help="also write the annotated video")
    file.add_argument("--fps", type=int, default=30)
    file.add_argument("--rate", type=float, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        functions[arguments.command](arguments, Path(directory))


if __name__ == "__main__":
    main()
