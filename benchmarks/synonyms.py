"""Measure the PredCls R@50 that a model retains when every label is replaced by a synonym.

    python benchmarks/synonyms.py VRD [--model default] [--photos N]

VRD is the directory of that dataset, with photos_val.txt, which lists the images of its test split
to score, and synonyms.json, which maps each class to another word.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from tables import header, row

import relscene
from relscene.datasets import open_dataset
from relscene.evaluation import evaluate
from relscene.evaluation.model_runner import ModelRunner


def wrap_with_renaming(model, names):
    """Pass the synonyms to the model, and restore the original labels for evaluation."""

    def rank(image, *, boxes, labels, **options):
        renamed = [names.get(label, label) for label in labels]
        return model.rank(image, boxes=boxes, labels=renamed, **options).replace(labels=labels)

    return SimpleNamespace(rank=rank)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("vrd", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--photos", type=int, help="score only the first few")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    truth = open_dataset(arguments.vrd, split="test", only=arguments.vrd / "photos_val.txt")
    truth = replace(truth, graphs=truth.graphs[: arguments.photos])
    synonyms = json.loads((arguments.vrd / "synonyms.json").read_text(encoding="utf-8"))
    model, runner = (
        relscene.load(arguments.model, threads=arguments.threads),
        ModelRunner(truth, "predcls"),
    )

    def compute_recall(names):
        graphs = runner.predictions(wrap_with_renaming(model, names))
        report = evaluate(truth, graphs, task="predcls", protocol="vrd", resamples=0)
        return report.to_dict()["metrics"]["R@50"]

    original, renamed = compute_recall({}), compute_recall(synonyms)
    header("Model", "Images", "R@50", "Renamed", "Kept")
    row(
        f"`{arguments.model}`",
        len(runner),
        f"{original:.1f}",
        f"{renamed:.1f}",
        f"{renamed / original:.0%}",
    )
    labels = [synonyms.get(label, label) for graph in truth.graphs for label in graph.labels]
    unknown_count = sum(model.vocabulary.find_object(label) is None for label in labels)
    print(f"\n{unknown_count} of the {len(labels)} objects then have a name that the model lacks.")


if __name__ == "__main__":
    main()
