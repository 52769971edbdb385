"""Measure what the decoders of the shipped RRM and SGTR contribute.

    python benchmarks/ablations.py DATA [--retrain] [--set graphs.epochs=2] [--out runs/ablations]

DATA is the directory that docs/training.md describes, after `make paper-weights`. --retrain adds
the ablations of RRM's paper: each variant is trained once and kept in --out.
"""

import argparse
import re
from dataclasses import replace

from tables import header, ranged, row
from variants import (
    add_arguments,
    load_variant,
    open_validation_sets,
    predict_dataset,
    train_variant,
)

from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.evaluation import compare, evaluate

# The names of the tensors that each variant sets to zero.
ZEROED_TENSORS = {
    "Pointers fixed at their anchors": r"decoder\.heads\.\d\.pointers\.",
    "Image features zeroed": r"encoder\.(image|appearance)\.",
    "Decoder zeroed, anchors kept": r"decoder\.",
    "Decoder and anchors zeroed": r"(decoder|anchors)\.",
}
RETRAINED_VARIANTS = {
    "RRM": {},
    **{f"No {name.upper()}": {name: False} for name in ("fmi", "emi", "tqg", "epr")},
    "2 + 2 layers": {"rough_layers": 2, "refine_layers": 2},
}
LOGIT_ADJUSTMENTS = (0.3, 0.6, 1)
METRICS = ("R@20", "R@50", "R@100", "mR@50")


def zero_tensors(checkpoint, pattern):
    tensors = {k: 0 * v if re.match(pattern, k) else v for k, v in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def list_shipped_variants(name):
    """Yield the title, the checkpoint and the model options of each row."""
    checkpoint = read_checkpoint(find_checkpoint(name))
    yield f"`{name}`", checkpoint, {}
    for title, pattern in ZEROED_TENSORS.items():
        yield title, zero_tensors(checkpoint, pattern), {}
    if name == "rrm":
        yield "Rough stage", checkpoint, {"stage": "rough"}
        for adjustment in LOGIT_ADJUSTMENTS:
            yield f"Logit adjustment {adjustment}", checkpoint, {"logit_adjust": adjustment}


def train_variants(arguments):
    """Yield rows as ``list_shipped_variants`` does."""
    for title, changes in RETRAINED_VARIANTS.items():
        settings = dict(arguments.set) | ({"model.decoder": changes} if changes else {})
        yield title, train_variant("rrm", settings, arguments), {}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser, "runs/ablations")
    arguments = parser.parse_args()
    datasets = open_validation_sets(arguments.data)
    tables = [list_shipped_variants("rrm"), list_shipped_variants("sgtr")]
    for variants in tables + [train_variants(arguments)] * arguments.retrain:
        header(
            "Variant", *METRICS, "R@50 against the first row", "Flickr R@50", "Against the first"
        )
        baselines = None
        for title, checkpoint, options in variants:
            model = load_variant(checkpoint, arguments, **options)
            reports = [
                evaluate(
                    truth, predict_dataset(model, truth), protocol="vrd", merge_duplicates=True
                )
                for truth in datasets
            ]
            differences = ["", ""]
            if baselines:
                pairs = map(compare, reports, baselines, strict=True)
                differences = [
                    ranged(x.differences["R@50"], x.intervals["R@50"], "+") for x in pairs
                ]
            baselines = baselines or reports
            scores = (f"{reports[0].metrics[name]:.1f}" for name in METRICS)
            row(title, *scores, differences[0], f"{reports[1].metrics['R@50']:.1f}", differences[1])


if __name__ == "__main__":
    main()
