"""Fit the verifier of ``refer`` for an open-vocabulary checkpoint, and write it beside that file.

    python scripts/fit_verifier.py DATA [--model NAME] [--threads N]

DATA is the directory that docs/training.md describes. Only its training images are read.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from verifier_samples import Sample, collect_samples

from relscene.checkpoints.format import find_checkpoint
from relscene.evaluation.claims import compute_auc
from relscene.inference.referring.features import add_noun_probabilities
from relscene.inference.referring.verifier import (
    VERIFIER_SUFFIX,
    Classifier,
    Verifier,
    compute_sigmoid,
    stack_features,
)

HIDDEN_COUNTS = {"noun": 8, "attribute": 0, "action": 0, "relation": 8, "native_relation": 8}
LINEAR_DECAY, HIDDEN_DECAY = 10.0, 25.0
SUPPORT_WEIGHT = 0.8
CANDIDATE_WEIGHTS = {"flickr": 1.0, "coco": 1.5, "absent": 1.0, "native": 1.0, "vrd": 0.5}
QUERY_WEIGHTS = {"flickr": 2.0, "coco": 10.0, "absent": 10.0, "native": 0.5, "vrd": 0.5}
POOLING_SHARPNESS = 4.0
# The threshold has the widest margin to these rates of accepted true and false claims.
MIN_TRUE_RATE, MAX_FALSE_RATE = 0.7, 0.22


def compute_cross_entropy(
    logits: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weighted loss, and its gradient with respect to ``logits``."""
    loss = weights @ (np.logaddexp(0, logits) - targets * logits)
    return loss, weights * (compute_sigmoid(logits) - targets)


def fit_classifier(samples: Sequence[Sample], hidden_count: int) -> Classifier:
    """Minimize the cross-entropy of all candidates, and of each relation query's best candidate.

    Most false candidates are wrong boxes, so only the second term stresses the wrong verbs.
    """
    names = list(samples[0].features)
    inputs = np.vstack([stack_features(x.features).reshape(-1, len(names)) for x in samples])
    targets = np.hstack(
        [np.maximum(x.is_true, SUPPORT_WEIGHT * x.support).ravel() for x in samples]
    )
    query_indices = np.repeat(np.arange(len(samples)), [x.is_true.size for x in samples])
    weights = np.array([CANDIDATE_WEIGHTS[x.source] for x in samples])[query_indices]
    query_targets = np.array(
        [max(x.is_query_true, SUPPORT_WEIGHT * x.support.max()) for x in samples]
    )
    query_weights = np.array([QUERY_WEIGHTS[x.source] * bool(x.nouns) for x in samples])
    rng = np.random.default_rng(0)
    if samples[0].nouns:  # most pairs have an improbable noun; a tenth of them represents them
        noun_scores = inputs[:, names.index("subject")] + inputs[:, names.index("object")]
        is_easy = (noun_scores < -5) & (targets == 0)
        is_easy[np.searchsorted(query_indices, np.arange(len(samples)))] = False
        rows = ~is_easy | (rng.random(len(inputs)) < 0.1)
        inputs, targets, query_indices = inputs[rows], targets[rows], query_indices[rows]
        weights = (weights * (1 + 9 * is_easy))[rows]
    starts = np.searchsorted(query_indices, np.arange(len(samples)))
    mean, scale = inputs.mean(axis=0), inputs.std(axis=0).clip(min=0.01)
    inputs = np.column_stack([(inputs - mean) / scale, np.ones(len(inputs))]).astype(np.float32)
    shape = len(names) + 2, hidden_count + 1  # rows: the features, the biases, the output weights
    decay = np.full(shape, HIDDEN_DECAY)
    decay[:, 0], decay[-2] = LINEAR_DECAY, 0.01

    def compute_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        matrix = vector.reshape(shape)
        hidden = inputs @ matrix[:-1].astype(np.float32)
        units = np.tanh(hidden[:, 1:])
        logits = hidden[:, 0] + units @ matrix[-1, 1:]
        exponentials = np.exp(POOLING_SHARPNESS * logits.clip(-50, 50))
        totals = np.add.reduceat(exponentials, starts)
        best_logits = np.log(totals) / POOLING_SHARPNESS  # a smooth maximum
        loss, errors = compute_cross_entropy(logits, targets, weights)
        query_loss, query_errors = compute_cross_entropy(best_logits, query_targets, query_weights)
        errors += (query_errors / totals)[query_indices] * exponentials
        slopes = np.column_stack([errors, errors[:, None] * matrix[-1, 1:] * (1 - units**2)])
        gradient = np.vstack([inputs.T @ slopes.astype(np.float32), [0, *(errors @ units)]])
        loss += query_loss + (decay * matrix**2).sum()
        return loss, (gradient + 2 * decay * matrix).ravel()

    initial = 0.1 * rng.standard_normal(shape).ravel()
    result = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options={"maxiter": 120})
    matrix = result.x.reshape(shape)
    feature_weights = matrix[:-2] / scale[:, None]
    return Classifier(
        weights=dict(zip(names, feature_weights.round(4).tolist(), strict=True)),
        biases=(matrix[-2] - mean @ feature_weights).round(4).tolist(),
        output_weights=matrix[-1, 1:].round(4).tolist(),
    )


def complete_sample(sample: Sample, noun_classifier: Classifier) -> Sample:
    """Add the nouns' probabilities to the features of a relation."""
    nouns = [
        noun_classifier.predict_probabilities(each) if isinstance(each, dict) else each
        for each in sample.nouns
    ]
    return sample._replace(features=add_noun_probabilities(sample.features, *nouns))


def score_claims(samples: Sequence[Sample]) -> tuple[list[Sample], np.ndarray]:
    """Return COCO's claims, and their best scores under two-fold cross-validation."""
    claims, scores = [], []
    for fold in range(2):
        training = [each for each in samples if each.image_index % 2 != fold]
        classifier = fit_classifier(training, HIDDEN_COUNTS["relation"])
        held_out = [x for x in samples if x.image_index % 2 == fold and x.source == "coco"]
        scores += [classifier.predict_probabilities(each.features).max() for each in held_out]
        claims += held_out
    return claims, np.array(scores)


def select_threshold(claims: Sequence[Sample], scores: np.ndarray) -> float:
    """Return the threshold that suits the claims best. The graph's statements always pass."""
    is_stated = np.array([each.features["graph_score"].any() for each in claims])
    is_true, thresholds = np.array([x.is_query_true for x in claims]), np.arange(25, 51) / 100
    is_accepted = (scores >= thresholds[:, None]) | is_stated
    true_rates, false_rates = (is_accepted[:, rows].mean(axis=1) for rows in (is_true, ~is_true))
    best = np.minimum(true_rates - MIN_TRUE_RATE, MAX_FALSE_RATE - false_rates).argmax()
    print(
        f"Cross-validated claims: AUC {compute_auc(scores, is_true):.3f}; threshold "
        f"{thresholds[best]} accepts {true_rates[best]:.0%} of true ones and "
        f"{false_rates[best]:.0%} of false ones"
    )
    return float(thresholds[best])


def fit_verifier(samples: Sequence[Sample]) -> Verifier:
    """Fit each classifier, the nouns' first, and select the threshold."""
    classifiers, groups = {}, {}
    for kind, hidden_count in HIDDEN_COUNTS.items():
        groups[kind] = [
            complete_sample(each, classifiers["noun"]) if each.nouns else each
            for each in samples
            if each.kind == kind
        ]
        classifiers[kind] = fit_classifier(groups[kind], hidden_count)
    threshold = select_threshold(*score_claims(groups["relation"]))
    return Verifier(threshold=threshold, classifiers=classifiers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="default")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    samples = collect_samples(arguments.model, arguments.data, arguments.threads)
    path = find_checkpoint(arguments.model).with_suffix(VERIFIER_SUFFIX)
    path.write_text(fit_verifier(samples).model_dump_json() + "\n", "utf-8")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
