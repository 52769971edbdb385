"""Few-shot training on 30 photos in each of three domains, against the zero-shot starting model.

    python benchmarks/few_shot.py DATA [--out runs/few-shot] [--domains hardhat ...] [--draw 0]

Each domain is a renamed part of a public data set. It trains on 30 photos of the training split
that all have a relation, and is tested on every validation photo with one of its objects. --draw
selects other training photos.
"""

import argparse
import json
import random
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from tables import header, ranged, row

import relscene
from relscene.datasets import open_dataset
from relscene.evaluation import compare, evaluate
from relscene.evaluation.model_runner import ModelRunner
from relscene.structures import boxes as box_ops

TRAINING_IMAGE_COUNT = 30


class Domain(NamedTuple):
    """Maps each new name to the original ones. Relations go from the first label to another."""

    dataset: str
    labels: dict[str, str]
    predicates: dict[str, str]
    is_symmetric: bool = False  # "hat on person" also counts


DOMAINS = {
    "hardhat": Domain(
        "vrd",
        {"worker": "person", "hardhat": "hat,helmet"},
        {"wearing": "wear,has,on,in,with,under,over,cover"},
        is_symmetric=True,
    ),
    "traffic": Domain(
        "vrd",
        {"vehicle": "car,bus,truck,van", "roadway": "street,road"},
        {"on": "on,above,over,on the top of,park on,drive on,in"},
    ),
    "sports": Domain(
        "coco",
        {
            "athlete": "person",
            "board": "skateboard,surfboard,snowboard,skis",
            "gear": "tennis racket,baseball bat",
        },
        {
            "riding": "skateboarding on,surfing on,snowboarding on,skiing on",
            "holding": "holding,hitting with,carrying",
        },
    ),
}


def read_graphs(data, domain, split):
    """Yield the split's graphs that have one of the domain's objects, in its names."""
    if domain.dataset == "vrd":
        dataset = open_dataset(data / "vrd", split="test", only=data / f"vrd/photos_{split}.txt")
    else:
        dataset = open_dataset(data / f"coco/actions_{split}.jsonl")
    labels, predicates = (
        {old: new for new, names in table.items() for old in names.split(",")}
        for table in (domain.labels, domain.predicates)
    )
    subject_label = next(iter(domain.labels))
    for graph in dataset.graphs:
        image = str(dataset.photo(graph).absolute())
        graph = graph.keep_objects([label in labels for label in graph.labels])
        graph = graph.replace(labels=[labels[label] for label in graph.labels]).merge_duplicates()
        relations = {
            (ends, predicates[name])
            for (a, b), name in zip(graph.pairs.tolist(), graph.predicates, strict=True)
            for ends in [(a, b), (b, a)][: 1 + domain.is_symmetric]
            if name in predicates
            and graph.labels[ends[0]] == subject_label != graph.labels[ends[1]]
        }
        pairs, names = list(zip(*sorted(relations), strict=True)) or ((), ())
        if graph.labels:
            yield graph.replace(image=image, pairs=pairs, predicates=names)


def score_model(model, truth):
    """Return the report and the displayed graphs."""
    displayed = []
    ranked = ModelRunner(truth).predict_with_display(model, None, displayed)
    options = {"protocol": "vrd", "merge_duplicates": True, "threshold": model.default_threshold}
    return evaluate(truth, ranked, displayed=displayed, **options), displayed


def count_statements(truth, displayed, domain):
    """Format how many true subjects, and others of their label, are a displayed subject."""
    subject_label, by_image = next(iter(domain.labels)), {g.image: g for g in displayed}
    is_stated = {True: [], False: []}
    for graph in truth.graphs:
        output = by_image[graph.image]
        subjects = [
            a
            for a, b in output.pairs.tolist()
            if output.labels[a] == subject_label != output.labels[b]
        ]
        ious = box_ops.iou_matrix(graph.boxes, output.boxes[subjects]).max(axis=1, initial=0)
        for index, label in enumerate(graph.labels):
            if label == subject_label:
                is_stated[bool(index in graph.pairs[:, 0])].append(ious[index] >= 0.5)
    return [f"{sum(x)} of {len(x)} ({sum(x) / len(x):.0%})" for x in is_stated.values()]


def run_domain(name, arguments):
    domain, directory = DOMAINS[name], arguments.out / name
    shutil.rmtree(directory / "run", ignore_errors=True)
    directory.mkdir(parents=True, exist_ok=True)
    graphs = [graph for graph in read_graphs(arguments.data, domain, "train") if graph.predicates]
    if arguments.draw:
        random.Random(arguments.draw).shuffle(graphs)
    relscene.write_graphs(directory / "train.jsonl", graphs[:TRAINING_IMAGE_COUNT])
    relscene.write_graphs(directory / "test.jsonl", read_graphs(arguments.data, domain, "val"))
    truth, options = open_dataset(directory / "test.jsonl"), {"threads": arguments.threads}
    start_wall, start_cpu = time.perf_counter(), time.process_time()
    path, _ = relscene.train(directory / "train.jsonl", directory / "run", **options)
    seconds = f"{time.perf_counter() - start_wall:.0f}, {time.process_time() - start_cpu:.0f}"
    outcome = json.loads((directory / "run/scores.json").read_text())["outcome"]
    names = {"object_names": list(domain.labels), "predicate_names": list(domain.predicates)}
    results = [
        score_model(relscene.load(model, **keywords, **options), truth)
        for model, keywords in ((path, {}), ("default", names))
    ]
    comparison = compare(*(report for report, _ in results)).include_display()
    gain = ranged(comparison.differences["ranking-AP"], comparison.intervals["ranking-AP"], "+")
    extras = (gain, outcome, seconds), ("", "", "")
    for title, (report, displayed), extra in zip(
        ("30 photos", "zero-shot"), results, extras, strict=True
    ):
        metrics = report.display.metrics
        scores = (
            f"{metrics[k]:.1f}" for k in ("relation-precision", "relation-recall", "ranking-AP")
        )
        counts = count_statements(truth, displayed, domain)
        row(name, title, f"{report.display.threshold:.2f}", *counts, *scores, *extra)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/few-shot"))
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=list(DOMAINS))
    parser.add_argument("--draw", type=int, default=0)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    header(
        *("Domain", "Model", "Threshold", "Stated for subjects", "For others", "Precision"),
        *("Recall", "AP", "AP gain", "The run's verdict", "Wall and CPU seconds"),
    )
    for name in arguments.domains:
        run_domain(name, arguments)


if __name__ == "__main__":
    main()
