"""Time the evaluator, file to report, against ``json.loads`` over the predictions.

    python benchmarks/evaluate.py [--images 26446] [--protocol vg] [--merge-duplicates]

The files are synthetic, with the size of VG150's test set. Both times are CPU time. Memory is the
peak of a fresh process, once with the predictions and once with an empty file instead.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from relscene.evaluation import as_text, evaluate
from relscene.formats.graph_file import to_line
from relscene.structures.graph import SceneGraph

LABELS = np.array([f"thing{index}" for index in range(150)])
PREDICATES = np.array([f"link{index}" for index in range(50)])
TRUE_BOX_COUNT, TRUE_RELATION_COUNT, BOX_COUNT, TRIPLET_COUNT = 12, 7, 40, 100
MAX_TIME_RATIO = 4


def generate_graphs(name: str, rng: np.random.Generator) -> tuple[SceneGraph, SceneGraph]:
    """Return a true graph, and a prediction that matches about a third of its relations."""

    def sample_long_tail(names: Any, count: int) -> Any:
        return names[(len(names) ** rng.random(count)).astype(int) - 1]

    corners = rng.uniform(0, 500, (BOX_COUNT, 2))
    boxes = np.hstack([corners, corners + rng.uniform(60, 260, (BOX_COUNT, 2))])
    labels, predicates = (
        sample_long_tail(LABELS, BOX_COUNT),
        sample_long_tail(PREDICATES, TRIPLET_COUNT),
    )
    pairs = rng.integers(BOX_COUNT, size=(TRIPLET_COUNT, 2))
    true_rows = rng.choice(TRIPLET_COUNT, TRUE_RELATION_COUNT, replace=False)
    pairs[true_rows] %= TRUE_BOX_COUNT
    truth = SceneGraph(
        labels[:TRUE_BOX_COUNT].tolist(),
        boxes[:TRUE_BOX_COUNT].round(),
        pairs[true_rows],
        predicates[true_rows].tolist(),
        image=name,
        width=800,
        height=800,
    )
    predicates[true_rows[::2]] = sample_long_tail(PREDICATES, len(true_rows[::2]))
    return truth, truth.replace(
        labels=labels.tolist(),
        boxes=(boxes + rng.uniform(-28, 28, boxes.shape)).round(1),
        pairs=pairs,
        predicates=predicates.tolist(),
        object_scores=rng.random(BOX_COUNT).round(4),
        relation_scores=np.sort(rng.random(TRIPLET_COUNT))[::-1].round(6),
    )


def write_files(truth: Path, predictions: Path, images: int) -> None:
    rng = np.random.default_rng(0)
    with truth.open("w") as true, predictions.open("w") as predicted:
        for index in range(images):
            graphs = generate_graphs(f"{index}.jpg", rng)
            true.write(to_line(graphs[0]))
            predicted.write(to_line(graphs[1]))


def time_parsing(file: Path) -> float:
    start = time.process_time()
    with file.open() as lines:
        for line in lines:
            json.loads(line)
    return time.process_time() - start


def time_report(truth: Path, predictions: Path, options: dict[str, Any]) -> tuple[float, float]:
    """Return the seconds from the two files to the text report, and the peak memory in MB."""
    start = time.process_time()
    as_text(evaluate(truth, predictions, **options))
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=26_446)
    parser.add_argument("--protocol", default="vg")
    parser.add_argument("--merge-duplicates", action="store_true")
    parser.add_argument("--repeats", type=int, default=3, help="report the best of this many runs")
    options = vars(parser.parse_args())
    images, repeats = options.pop("images"), options.pop("repeats")
    with tempfile.TemporaryDirectory() as directory:
        truth, predictions, empty = (Path(directory, f"{name}.jsonl") for name in "abc")
        write_files(truth, predictions, images)
        empty.touch()
        runs = [
            (
                run_in_subprocess(time_parsing, predictions),
                *run_in_subprocess(time_report, truth, predictions, options),
            )
            for _ in range(repeats)
        ]
        _, baseline_peak = run_in_subprocess(time_report, truth, empty, options)
        size = predictions.stat().st_size / 1e6
    parsing, report, peak = np.min(runs, axis=0)
    print(f"{images:,} images, {TRIPLET_COUNT} triplets and {BOX_COUNT} boxes each, {size:.0f} MB")
    print(f"json.loads      {parsing:.2f} s")
    print(f"file to report  {report:.2f} s, intervals included")
    print(f"ratio           {report / parsing:.2f} (the target is at most {MAX_TIME_RATIO})")
    print(f"peak memory     {peak:.0f} MB, against {baseline_peak:.0f} MB with no predictions")


if __name__ == "__main__":
    main()
