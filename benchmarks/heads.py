"""Evaluate the two-stage heads on the validation images: three tasks, and EASG's ablation.

    python benchmarks/heads.py DATA [--out runs/heads] [--adjustment 0.5] [--retrain]
        [--set pairs.epochs=2]

DATA is the directory that docs/training.md describes, after `make paper-weights`. The ablation's
heads are trained once into --out, which also gets a page that compares EASG with Motifs.
"""

import argparse

import numpy as np
from tables import header, ranged, row
from variants import (
    add_arguments,
    load_variant,
    open_validation_sets,
    predict_dataset,
    train_variant,
)

from relscene.evaluation import as_html, compare, evaluate

TASKS, CUTOFFS = ("predcls", "sgcls", "sgdet"), (20, 50, 100)
# Title -> a shipped recipe, and the settings of a variant.
HEADS = {f"`{name}`": (name, {}) for name in ("freq", "motifs", "easg")}
ABLATION = {
    "Motifs without word vectors": ("motifs", {"words": "none"}),
    "with word vectors": ("motifs", {}),
    "and TRSG": ("easg", {"model.head.are": False}),
    "and ARE over probabilities": ("easg", {"model.head.log_counts": False}),
    "or ARE over log counts": ("easg", {}),
}


def evaluate_protocols(truth, graphs, task):
    """Return the reports under the vrd protocol, and under vg over all of VRD's predicates."""
    options = {"task": task, "merge_duplicates": task == "sgdet", "vocabulary": truth.vocabulary}
    return [evaluate(truth, graphs, protocol=protocol, **options) for protocol in ("vrd", "vg")]


def format_cutoffs(report, metric):
    return " / ".join(f"{report.metrics[f'{metric}@{k}']:.1f}" for k in CUTOFFS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser, "runs/heads")
    parser.add_argument("--adjustment", type=float, default=0.5)
    arguments = parser.parse_args()
    vrd_truth, flickr_truth = open_validation_sets(arguments.data)
    reports = {}

    def evaluate_head(title, task, adjustment=0, truth=vrd_truth):
        recipe, settings = (HEADS | ABLATION)[title]
        settings = settings | dict(arguments.set if title in ABLATION else ())
        if (key := (recipe, repr(settings), task, adjustment, truth.path)) not in reports:
            checkpoint = train_variant(recipe, settings, arguments)
            model = load_variant(checkpoint, arguments, logit_adjust=adjustment)
            reports[key] = evaluate_protocols(truth, predict_dataset(model, truth, task), task)
        return reports[key]

    header("Task", "Head", "R", "R, no constraint", "mR", "mR, no constraint")
    for task in TASKS:
        for title in HEADS:
            vrd, vg = evaluate_head(title, task)
            columns = (vrd, "R"), (vrd, "ng-R"), (vg, "mR"), (vg, "ng-mR")
            row(task, title, *(format_cutoffs(*column) for column in columns))

    header("Head", "Logit adjustment", "SGDet R@50", "SGDet mR@50")
    for title in ("`motifs`", "`easg`"):
        for adjustment in (0, arguments.adjustment):
            columns = zip(evaluate_head(title, "sgdet", adjustment), ("R@50", "mR@50"), strict=True)
            row(title, adjustment, *(ranged(r.metrics[m], r.intervals[m]) for r, m in columns))

    columns = (*(f"{task} R@50" for task in TASKS), "Mean mR", "Mean mR, no constraint")
    header("Variant", *columns, "Flickr PredCls R@50")
    for title in ABLATION if arguments.retrain else ():
        vrd, vg = zip(*(evaluate_head(title, task) for task in TASKS), strict=True)
        values = ([r.metrics[f"{m}@{k}"] for r in vg for k in CUTOFFS] for m in ("mR", "ng-mR"))
        flickr = evaluate_head(title, "predcls", truth=flickr_truth)[0].metrics["R@50"]
        row(title, *np.round([*(r.metrics["R@50"] for r in vrd), *map(np.mean, values), flickr], 1))

    easg, motifs = (evaluate_head(title, "predcls")[0] for title in ("`easg`", "`motifs`"))
    arguments.out.mkdir(parents=True, exist_ok=True)
    page_path = arguments.out / "easg-against-motifs.html"
    page_path.write_text(as_html(compare(easg, motifs)), encoding="utf-8")
    print(f"\n{page_path}")


if __name__ == "__main__":
    main()
