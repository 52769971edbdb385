"""Fine-tune easg-dense on 120 Visual Genome images in their own names; evaluate on the other 57.

    python benchmarks/fine_tune.py DATA [--out runs/fine-tune] [--prepare]

easg-dense has seen those images, so an initial model is first trained without them, by a
shortened recipe, and kept in --out. --prepare stops there. The timed command starts with an empty
feature cache. Keep the machine idle.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from tables import header, ranged, row

import relscene
from relscene.checkpoints.format import RUN_FILE
from relscene.datasets import open_dataset
from relscene.evaluation import compare, evaluate
from relscene.evaluation.model_runner import ModelRunner
from relscene.filesystem import get_cache_directory
from relscene.structures import boxes as box_ops
from relscene.training.metric_logger import read_log
from relscene.training.recipe_loader import read_recipe

TRAINING_IMAGE_COUNT, SOURCE_PATH = 120, "vg/with_photos.jsonl"


def prepare_inputs(data, directory, threads):
    if not (directory / "initial" / RUN_FILE).exists():
        sources = [
            s.model_dump() for s in read_recipe("easg-dense").sources if s.path != SOURCE_PATH
        ]
        settings = {"sources": sources, "validation": None, "dense.epochs": 2, "pairs.epochs": 3}
        settings |= {"photos.epochs": 1, "photos.batch_size": 32}
        relscene.train(
            data, directory / "initial", recipe="easg-dense", settings=settings, threads=threads
        )
    dataset = open_dataset(data / SOURCE_PATH)
    graphs = [graph.replace(image=str(dataset.photo(graph).absolute())) for graph in dataset.graphs]
    relscene.write_graphs(directory / "train.jsonl", graphs[:TRAINING_IMAGE_COUNT])
    relscene.write_graphs(directory / "test.jsonl", graphs[TRAINING_IMAGE_COUNT:])


def time_fine_tuning(directory):
    shutil.rmtree(directory / "tuned", ignore_errors=True)
    command = [
        sys.executable,
        "-m",
        "relscene",
        "train",
        "easg-dense",
        "--data",
        directory / "train.jsonl",
    ]
    command += [
        "--out",
        directory / "tuned",
        "--set",
        f"initial_checkpoint={directory / 'initial'}",
    ]
    with tempfile.TemporaryDirectory(dir=directory) as cache:
        ignore = shutil.ignore_patterns("features")
        shutil.copytree(get_cache_directory(""), cache, ignore=ignore, dirs_exist_ok=True)
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"RELSCENE_CACHE": cache}, check=True)
        return time.perf_counter() - start


def count_novel_objects(truth, graphs, vocabulary):
    """Count, per class outside ``vocabulary``, the true objects and those detected at IoU 0.5."""
    true_counts, detected_counts = Counter(), Counter()
    graphs_by_name = {Path(graph.image).name: graph for graph in graphs}
    for graph in truth.graphs:
        prediction = graphs_by_name.get(Path(graph.image).name, relscene.SceneGraph())
        ious = box_ops.iou_matrix(graph.boxes, prediction.boxes)
        for label, iou in zip(graph.labels, ious, strict=True):
            if vocabulary.find_object(label) is None:
                true_counts[label] += 1
                detected_counts[label] += any(iou[[x == label for x in prediction.labels]] >= 0.5)
    return true_counts, +detected_counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/fine-tune"))
    parser.add_argument("--prepare", action="store_true")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    prepare_inputs(arguments.data, directory := arguments.out, arguments.threads)
    if arguments.prepare:
        return
    print(f"One command: {time_fine_tuning(directory):.0f} s")
    stage_times = defaultdict(Counter)
    for entry in read_log(directory / "tuned"):
        stage_times[entry["stage"]].update({key: entry[key] for key in ("seconds", "waiting")})
    for stage, times in stage_times.items():
        print(
            f"{stage}: {times['seconds']:.0f} s, {times['waiting'] / times['seconds']:.1%} for data"
        )

    shutil.rmtree(directory / "freq", ignore_errors=True)
    settings = {
        "detector": directory / "tuned",
        "model.head.kind": "freq",
        "validation_fraction": 0,
    }
    relscene.train(
        directory / "train.jsonl", directory / "freq", recipe="easg-dense", settings=settings
    )
    truth = open_dataset(directory / "test.jsonl")
    models = (relscene.load(directory / name) for name in ("tuned", "freq"))
    predictions = [list(ModelRunner(truth).predictions(model)) for model in models]
    header("Protocol", "Fine-tuned, R@50", "FREQ over its detector", "Difference")
    for protocol in ("vrd", "vg"):
        reports = [
            evaluate(truth, x, protocol=protocol, merge_duplicates=True) for x in predictions
        ]
        comparison = compare(*reports)
        difference = ranged(comparison.differences["R@50"], comparison.intervals["R@50"], "+")
        row(protocol, *(f"{report.metrics['R@50']:.1f}" for report in reports), difference)
    vocabulary = relscene.load(directory / "initial").vocabulary
    totals, detected = count_novel_objects(truth, predictions[0], vocabulary)
    print(f"\nObjects of novel classes: {detected.total()} of {totals.total()} detected")
    print(", ".join(f"{name} {count} of {totals[name]}" for name, count in detected.most_common()))


if __name__ == "__main__":
    main()
