"""Measure ``refer`` on the validation images.

    python benchmarks/referring.py DATA [--models default] [--measures claims grounding vrd]

DATA is the directory that docs/training.md describes. The measure "answers" gives the fractions of
true and of absent VRD triplets that get a match. A model named after one of SSAS's baselines is
trained once with its recipe, and kept in --out.
"""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import relscene
from relscene import Match, Model
from relscene.checkpoints.format import RUN_FILE
from relscene.datasets import Dataset
from relscene.evaluation.claims import compute_auc, list_claims, read_usual_claims
from relscene.evaluation.model_runner import ModelRunner, collect_names
from relscene.evaluation.referring import ReferReport, build_queries
from relscene.structures.boxes import iou_matrix
from relscene.training.recipe_loader import read_recipe
from relscene.training.sources import open_source

BASELINES = ("co-occurrence", "joint-embedding", "spatial-shift")
VRD_METRICS = {"mean IoU": "{}-IoU", "with several of the class": "several-{}s-IoU", "KL": "{}-KL"}


def format_reliability(scores: Sequence[float], outcomes: Sequence[bool]) -> str:
    """Return the fraction of true outcomes in each fifth of the score range."""
    bins = np.minimum(5 * np.array(scores), 4).astype(int)
    return ", ".join(
        f"from {index / 5}: {np.array(outcomes)[bins == index].mean():.0%} of {count}"
        for index, count in zip(*np.unique(bins, return_counts=True), strict=True)
    )


def measure_claims(model: Model, data: Path) -> None:
    """Whether usual actions are accepted where they are labeled, and only there."""
    usual_claims, rows = read_usual_claims(data / "actions/instances_vcoco_train.json"), []
    for graph in relscene.read_graphs(data / "coco/actions_val.jsonl"):
        claims, path = list_claims(graph, usual_claims), data / "coco" / graph.image
        guesses, answers = (model.refer_many(path, claims, top=1, threshold=x) for x in (0, None))
        best_scores = [matches[0].score if matches else 0 for matches in guesses]
        rows += zip(best_scores, map(bool, answers), claims.values(), strict=True)
    scores, is_accepted, is_true = map(np.array, zip(*rows, strict=True))
    print(
        f"Claims: AUC {compute_auc(scores, is_true):.3f}; accepts "
        f"{is_accepted[is_true].mean():.1%} of {is_true.sum()} true ones and "
        f"{is_accepted[~is_true].mean():.1%} of {(~is_true).sum()} false ones"
    )
    print(f"  True, by score {format_reliability(scores, is_true)}")


def measure_grounding(model: Model, data: Path) -> None:
    """Whether the best match of a phrase that belongs to one box has an IoU of 0.5 with it."""
    rows = []
    for line in (data / "flickr/val.jsonl").read_text("utf-8").splitlines():
        record, owners = json.loads(line), defaultdict(set)
        for node in record["objects"]:
            for phrase in node["phrases"]:
                owners[phrase.lower()].add(tuple(node["box"]))
        boxes = {phrase: list(each) for phrase, each in owners.items() if len(each) == 1}
        path = data / "flickr" / record["image"]
        guesses, answers = (model.refer_many(path, boxes, top=1, threshold=x) for x in (0, None))
        for box, matches, answer in zip(boxes.values(), guesses, answers, strict=True):
            is_hit = (
                bool(matches)
                and iou_matrix(np.array(box), np.array([matches[0].subject_box]))[0, 0] >= 0.5
            )
            score, is_judged = matches[0].score if matches else 0, not matches.report.unknown_words
            rows.append((is_hit, score, bool(answer), is_judged))
    is_hit, scores, is_accepted, is_judged = map(np.array, zip(*rows, strict=True))
    print(
        f"Phrase grounding: {is_hit.mean():.1%} of {len(rows)} as a best guess, "
        f"{(is_hit & is_accepted).mean():.1%} at the default threshold, which answers "
        f"{is_accepted.mean():.1%}; {1 - is_judged.mean():.1%} have a word that cannot be judged"
    )
    print(f"  Hits, by score {format_reliability(scores, is_hit)}")


def measure_vrd(model: Model, truth: Dataset) -> None:
    """Best-guess IoU, subject / object, with each query's predicate and with a wildcard."""

    def refer_without_predicates(
        image: Path, triplets: Any, **options: Any
    ) -> Sequence[list[Match]]:
        return model.refer_many(image, [(s, None, o) for s, _, o in triplets], **options)

    runner, masked_model = ModelRunner(truth), SimpleNamespace(refer_many=refer_without_predicates)
    # In step, so that the second model finds each image in the cache.
    scores = zip(runner.referred(model), runner.referred(masked_model), strict=True)
    for title, rows in zip(
        ("VRD", "  without the predicate"), zip(*scores, strict=True), strict=True
    ):
        report = ReferReport.from_scores(rows)
        cells = (
            f"{name} {report.metrics[key.format('subject')]:.1f} / "
            f"{report.metrics[key.format('object')]:.1f}"
            for name, key in VRD_METRICS.items()
        )
        print(f"{title}: {'; '.join(cells)}")
    print(f"  Queries: {report.queries}")


def measure_answer_rates(model: Model, truth: Dataset) -> None:
    """The fractions of true queries, and of queries for two absent classes, with a match."""
    all_triplets = sorted({t for graph in truth.graphs for t in build_queries(graph).triples})
    true_results, absent_results = [], []
    for index, graph in enumerate(truth.graphs):
        image_path, sample = truth.photo(graph), all_triplets[index % 50 :: 50]
        absent_triplets = [t for t in sample if not {t[0], t[2]} & set(graph.labels)]
        true_results += map(bool, model.refer_many(image_path, build_queries(graph).triples))
        absent_results += map(bool, model.refer_many(image_path, absent_triplets))
    print(
        f"Answers {np.mean(true_results):.0%} of true queries "
        f"and {np.mean(absent_results):.0%} of absent ones"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=["default"])
    measures = ["claims", "grounding", "vrd", "answers"]
    parser.add_argument("--measures", nargs="+", choices=measures, default=measures[:3])
    parser.add_argument("--out", type=Path, default=Path("runs/referring"))
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    data, threads = arguments.data, arguments.threads
    truth = open_source(read_recipe("ssas").validation, data)
    for name in arguments.models:
        path = arguments.out / name if name in BASELINES else name
        if name in BASELINES and not (path / RUN_FILE).exists():
            settings = {"model.method": name}
            relscene.train(data, path, recipe="ssas", settings=settings, threads=threads)
        print(model := relscene.load(path, threads=threads))
        if "claims" in arguments.measures:
            measure_claims(model, data)
        if "grounding" in arguments.measures:
            measure_grounding(model, data)
        if model.is_open_vocabulary:  # as `relscene evaluate` does
            model = relscene.load(path, threads=threads, **collect_names(truth, truth.vocabulary))
        if "vrd" in arguments.measures:
            measure_vrd(model, truth)
        if "answers" in arguments.measures:
            measure_answer_rates(model, truth)


if __name__ == "__main__":
    main()
