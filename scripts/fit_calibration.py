"""Fit an open-vocabulary checkpoint's calibration, in place.

    python scripts/fit_calibration.py CHECKPOINT DATA [JUDGMENTS]

JUDGMENTS is a graph file of a model's output at a low threshold, on images under DATA that were not
trained on. Each score is 1 if the object or relation is true and 0 if not, and "not " precedes each
false attribute. The default file's verdicts are model-labeled. Statements that CHECKPOINT does not
make, by label and box, are skipped. If that is a large fraction, the fit is overconfident, and
JUDGMENTS needs verdicts on the statements of CHECKPOINT itself.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

import relscene
from relscene import SceneGraph
from relscene.checkpoints.format import read_checkpoint, write_checkpoint
from relscene.inference.calibrated_filter import CalibratedFilter
from relscene.inference.postprocessing import PostProcessConfig, get_box_scale
from relscene.inference.triplets import ImagePredictions
from relscene.structures.boxes import iou_matrix

JUDGMENTS = Path(__file__).with_name("calibration_judgments.jsonl.gz")
WEIGHT_DECAY, NAME_WEIGHT_DECAY = 0.2, 1.0
FOLD_COUNT = 5


class JudgedImage(NamedTuple):
    graph: SceneGraph
    labels: list[str]  # of the predictions
    predictions: ImagePredictions
    rows: list[int]  # the predicted row of each judged object, or -1


type Sample = tuple[dict[str, float], float]  # the nonzero terms, and the verdict


def select_terms(terms: dict[str, Any], shape: tuple[int, ...], *cell: int) -> dict[str, float]:
    values = {name: np.broadcast_to(value, shape)[cell] for name, value in terms.items()}
    return {name: float(value) for name, value in values.items() if value}


def list_object_samples(scorer: CalibratedFilter, image: JudgedImage) -> Iterator[Sample]:
    terms = scorer.list_object_terms(image.labels, image.predictions)
    for row, verdict in zip(image.rows, image.graph.object_scores, strict=True):
        if row >= 0:
            yield select_terms(terms, (len(image.labels),), row), verdict


def list_attribute_samples(scorer: CalibratedFilter, image: JudgedImage) -> Iterator[Sample]:
    object_scores = scorer.score_objects(image.labels, image.predictions)
    terms = scorer.list_attribute_terms(image.labels, image.predictions, object_scores)
    shape = len(image.labels), len(scorer.attribute_names)
    for row, attributes in zip(image.rows, image.graph.attributes, strict=True):
        for attribute in attributes if row >= 0 else ():
            column = scorer.attribute_names.index(attribute.removeprefix("not "))
            yield select_terms(terms, shape, row, column), not attribute.startswith("not ")


def list_relation_samples(scorer: CalibratedFilter, image: JudgedImage) -> Iterator[Sample]:
    object_scores = scorer.score_objects(image.labels, image.predictions)
    terms = scorer.list_relation_terms(image.labels, image.predictions, object_scores)
    pairs, shape = image.predictions.pair_indices.tolist(), image.predictions.predicate_scores.shape
    for subject, predicate, target, verdict in image.graph.relations:
        if (pair := [image.rows[subject], image.rows[target]]) in pairs:
            cell = pairs.index(pair), scorer.predicates.index(predicate)
            yield select_terms(terms, shape, *cell), verdict


def fit_regression(samples: list[Sample]) -> dict[str, float]:
    """Fit a logistic regression, and print its cross-validated reliability."""
    names = sorted({name for terms, _ in samples for name in terms})
    inputs = np.array([[terms.get(name, 0) for name in names] for terms, _ in samples])
    verdicts = np.array([verdict for _, verdict in samples], float)
    decay = np.array([NAME_WEIGHT_DECAY if ":" in name else WEIGHT_DECAY for name in names])

    def fit_weights(mask: np.ndarray) -> np.ndarray:
        def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = inputs @ weights
            loss = mask @ (np.logaddexp(0, logits) - verdicts * logits) + decay @ weights**2
            return loss, (mask * (expit(logits) - verdicts)) @ inputs + 2 * decay * weights

        return minimize(compute_loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x

    folds = np.arange(len(samples)) * FOLD_COUNT // len(samples)
    logits = [inputs[folds == fold] @ fit_weights(folds != fold) for fold in range(FOLD_COUNT)]
    scores = expit(np.concatenate(logits))
    print(f"log loss {-np.log(np.where(verdicts, scores, 1 - scores)).mean():.4f}")
    for tenth in np.unique(tenths := (10 * scores).astype(int)):
        selected = verdicts[tenths == tenth]
        print(f"  scores from {tenth / 10}: {selected.mean():.0%} of {len(selected)} are true")
    return dict(zip(names, fit_weights(folds >= 0).round(3).tolist(), strict=True))


def predict_images(
    model: relscene.Model, data_directory: Path, judgments_path: Path
) -> Iterator[JudgedImage]:
    graphs = list(relscene.read_graphs(judgments_path))
    results = model.analyze_many([data_directory / g.image for g in graphs], PostProcessConfig())
    for graph, (_, found) in zip(graphs, results, strict=True):
        labels = [model.vocabulary.objects[index] for index in found.label_indices]
        iou = iou_matrix(graph.boxes / get_box_scale(graph), found.boxes)
        iou *= np.equal.outer(np.array(graph.labels, str), labels)
        rows = np.where(iou.max(axis=1) > 0.6, iou.argmax(axis=1), -1).tolist()
        yield JudgedImage(graph, labels, found, rows)


def fit_coefficients(model: relscene.Model, images: list[JudgedImage]) -> dict[str, float]:
    scorer = model.postprocessor.filter
    scorer.coefficients = coefficients = {}  # the later regressions read the objects' scores
    for list_samples in (list_object_samples, list_attribute_samples, list_relation_samples):
        coefficients |= fit_regression([x for image in images for x in list_samples(scorer, image)])
    return coefficients


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("judgments", type=Path, nargs="?", default=JUDGMENTS)
    arguments = parser.parse_args()
    model, checkpoint = relscene.load(arguments.checkpoint), read_checkpoint(arguments.checkpoint)
    images = list(predict_images(model, arguments.data, arguments.judgments))
    coefficients = fit_coefficients(model, images)
    config = {**checkpoint.config, "calibration": coefficients}
    write_checkpoint(arguments.checkpoint, replace(checkpoint, config=config))


if __name__ == "__main__":
    main()
