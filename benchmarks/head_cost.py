"""Time each shipped two-stage model's backbones and SGDet graph, and 300 supplied boxes.

    python benchmarks/head_cost.py DIRECTORY [--photos 20]

Times are medians on the default runtime. Keep the machine idle. Linux and macOS only.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from predict import time_command
from tables import header, row

import relscene
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.formats.image import load_image
from relscene.formats.image_files import find_images
from relscene.inference.backends import RuntimeOptions
from relscene.inference.graphs import flatten_fields
from relscene.inference.label_space import build_text_embeddings
from relscene.inference.preprocessing import resize_image
from relscene.inference.session import InferenceSession

MODEL_NAMES, BOX_COUNT = ("freq", "motifs", "easg"), 300


def measure_supplied_boxes(image_path, model_name):
    """Return the seconds and the peak megabytes of the whole command."""
    side = min(load_image(image_path).pixels.size)
    corners = np.random.default_rng(0).uniform(0, 0.7 * side, (BOX_COUNT, 2))
    boxes = np.hstack([corners, corners + 0.3 * side])
    graph = relscene.SceneGraph(["person", "hat"] * (BOX_COUNT // 2), boxes, image=image_path.name)
    with tempfile.TemporaryDirectory() as directory:
        relscene.write_graphs(path := Path(directory, "boxes.jsonl"), [graph])
        arguments = "--model", model_name, "--objects", path, "--top", 100, "--threshold", 0
        time_command(image_path, *arguments)  # compiles the graphs
        return time_command(image_path, *arguments)


def time_graphs(image_paths, model_name):
    """Return the median seconds of the backbones and of the SGDet graph."""
    checkpoint = read_checkpoint(find_checkpoint(model_name))
    session, durations = InferenceSession(checkpoint, RuntimeOptions()), []
    text = flatten_fields("text", build_text_embeddings(checkpoint, 0))
    for path in image_paths * 2:  # the first pass compiles the kernels
        image = load_image(path).pixels
        views = tuple(resize_image(image, b.view) for b in checkpoint.metadata.backbones.values())
        start = time.perf_counter()
        features = session.extract_features("sgdet", [views])
        middle = time.perf_counter()
        session.run_graph("sgdet", features | text)
        durations.append((middle - start, time.perf_counter() - middle))
    return map(median, zip(*durations[len(image_paths) :], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=int, default=20)
    arguments = parser.parse_args()
    image_paths = list(find_images(arguments.directory))[: arguments.photos]
    # The commands run first, because a child's peak memory starts from its parent's.
    supplied = {name: measure_supplied_boxes(image_paths[0], name) for name in MODEL_NAMES}
    header("Model", "Backbones", "Detector and head", f"`predict` with {BOX_COUNT} boxes")
    for name, (seconds, megabytes) in supplied.items():
        times = (f"{1000 * duration:.0f} ms" for duration in time_graphs(image_paths, name))
        row(f"`{name}`", *times, f"{seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
