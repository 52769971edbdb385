"""Time models from file to graph, against eager DETR on the same images in the same run.

    python benchmarks/predict.py DIRECTORY [--model fast default] [--photos 20] [--yolo FILE]
        [--first-run] [--memory] [--no-command] [--device D] [--precision P]

Latency is the median wall-clock time of predict for one image, so keep the machine idle. Throughput
is that of predict_many from files, and its longest pause is the largest interval between two of its
results. Eager DETR is facebook/detr-resnet-50 through transformers in fp32, short side 800, from
file to boxes, on the same device. --yolo is YOLOv8m at 640 x 640 in ONNX Runtime in fp32 on the
CPU: the network alone, without decoding or NMS. Linux and macOS only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median

import relscene
from relscene.formats.image_files import find_images

ROUND_COUNT, CUDA_THROUGHPUT_IMAGE_COUNT = 5, 2003  # a prime, so the last batch is short

type Predictor = Callable[[Path], object]


def time_command(
    *arguments: object, name: str = "predict", cache_directory: str | None = None
) -> tuple[float, float]:
    """Return the seconds from start to exit of a ``relscene`` command and its peak memory in MB."""
    command = [sys.executable, "-m", "relscene", name, *map(str, arguments)]
    environment = os.environ | ({"RELSCENE_CACHE": cache_directory} if cache_directory else {})
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command[:6])} failed")
    return time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 976)


def load_eager_detr(device: str) -> Predictor:
    """Return the first baseline, run as on its model card."""
    import torch
    from PIL import Image
    from transformers import DetrForObjectDetection, DetrImageProcessor

    from relscene.models.backbones.detr import DETR
    from relscene.models.backbones.pretrained import load_transformers_model

    processor = DetrImageProcessor()
    network = load_transformers_model(DetrForObjectDetection, DETR).to(device)

    def detect_objects(path: Path) -> object:
        image = Image.open(path).convert("RGB")
        with torch.inference_mode():
            outputs = network(**processor(images=image, return_tensors="pt").to(device))
        [result] = processor.post_process_object_detection(outputs, 0.9, [image.size[::-1]])
        return result["boxes"].cpu()

    return detect_objects


def load_yolo(path: Path) -> Predictor:
    """Return the second baseline, whose time does not depend on the image."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy as np
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    pixels = np.random.default_rng(0).random((1, 3, 640, 640), np.float32)
    return lambda _: session.run(None, {session.get_inputs()[0].name: pixels})


def time_predictions(predict: Predictor, paths: list[Path]) -> list[float]:
    """Return the seconds for each image, after one untimed call."""
    predict(paths[0])
    durations = []
    for path in paths:
        start = time.perf_counter()
        predict(path)
        durations.append(time.perf_counter() - start)
    return durations


def measure_throughput(model: relscene.Model, paths: list[Path], count: int) -> tuple[float, float]:
    """Return the images per second over ``count`` images, and the longest pause in seconds."""
    timestamps = [time.perf_counter()]
    timestamps += (time.perf_counter() for _ in model.predict_many(islice(cycle(paths), count)))
    longest_pause = max(end - start for start, end in pairwise(timestamps))
    return count / (timestamps[-1] - timestamps[0]), longest_pause


def measure_commands(name: str, paths: list[Path], arguments: argparse.Namespace) -> float:
    """Return the median seconds of a warm command for one image. Print the optional figures."""
    flags = "--model", name, "--device", arguments.device, "--precision", arguments.precision
    time_command(paths[0], *flags)
    command_seconds = median(time_command(path, *flags)[0] for path in paths[:ROUND_COUNT])
    if arguments.first_run:
        with tempfile.TemporaryDirectory() as directory:
            seconds, megabytes = time_command(paths[0], *flags, cache_directory=directory)
        print(f"{name}, first run, after the downloads: {seconds:.0f} s, {megabytes:.0f} MB")
    for subset in (paths[:10], paths) if arguments.memory else ():
        seconds, megabytes = time_command(*subset, *flags, "--format", "jsonl")
        print(f"{name}, command, {len(subset)} images: {seconds:.0f} s, {megabytes:.0f} MB")
    return command_seconds


def measure_latencies(predictors: dict[str, Predictor], paths: list[Path]) -> dict[str, float]:
    """Return each predictor's median seconds. Rounds interleave them, so load affects all."""
    durations: dict[str, list[float]] = {name: [] for name in predictors}
    for offset in range(min(ROUND_COUNT, len(paths))):
        for name, predict in predictors.items():
            durations[name] += time_predictions(predict, paths[offset::ROUND_COUNT])
    return {name: median(values) for name, values in durations.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", nargs="+", action="extend", help="default: default")
    parser.add_argument("--photos", type=int, default=20, help="images for the latency")
    parser.add_argument("--first-run", action="store_true", help="also time an empty cache")
    parser.add_argument("--memory", action="store_true", help="also run the whole directory")
    parser.add_argument("--no-command", action="store_true", help="skip the command line")
    parser.add_argument("--yolo", type=Path, help="YOLOv8m's ONNX file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    if arguments.photos < 1:
        parser.error(f"--photos must be at least 1, not {arguments.photos}")
    if arguments.no_command and (arguments.first_run or arguments.memory):
        parser.error("--first-run and --memory cannot be combined with --no-command")
    if arguments.yolo and not arguments.yolo.is_file():
        parser.error(f"--yolo {arguments.yolo} is not a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    names, device = arguments.model or ["default"], arguments.device
    all_paths = list(find_images(arguments.directory))
    if not (paths := all_paths[: arguments.photos]):
        sys.exit(f"{arguments.directory} contains no images")
    # The commands run first, because a child's peak memory starts from its parent's.
    command_names = () if arguments.no_command else names
    command_seconds = {name: measure_commands(name, all_paths, arguments) for name in command_names}

    models = {n: relscene.load(n, device=device, precision=arguments.precision) for n in names}
    baselines = {"eager DETR": load_eager_detr(device)}
    baselines |= {"YOLOv8m": load_yolo(arguments.yolo)} if arguments.yolo else {}
    predictors = {name: model.predict for name, model in models.items()}
    is_cuda = device.startswith("cuda")
    # OpenVINO and cuDNN select kernels for each new shape.
    for predict in (predictors | baselines if is_cuda else predictors).values():
        time_predictions(predict, paths)
    latencies = measure_latencies(predictors | baselines, paths)
    for name in baselines:
        print(f"{name}: {1000 * latencies[name]:.1f} ms")
    image_count = CUDA_THROUGHPUT_IMAGE_COUNT if is_cuda else 2 * len(paths)
    for name, model in models.items():
        ratios = (f"{latencies[b] / latencies[name]:.2f} times as fast as {b}" for b in baselines)
        print(f"{name} ({model.runtime})")
        print(f"  latency: {1000 * latencies[name]:.1f} ms, {', '.join(ratios)}")
        list(model.predict_many(paths[:2]))  # a backend may load its throughput mode lazily
        rate, pause = measure_throughput(model, all_paths, image_count)
        summary = f"{rate:.1f} images/s over {image_count}, longest pause {1000 * pause:.0f} ms"
        print(f"  throughput: {summary}")
        if seconds := command_seconds.get(name):
            ratio = seconds / latencies["eager DETR"]
            print(f"  command, one image: {seconds:.2f} s, {ratio:.2f} times eager DETR's time")


if __name__ == "__main__":
    main()
