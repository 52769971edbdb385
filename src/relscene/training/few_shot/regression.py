"""Maximum a posteriori logistic regression under a Gaussian prior."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from relscene.inference.adapter import Inputs, Regression
from relscene.structures.boxes import Floats, Mask

# Beyond this many rows, or rows times names, the rows are sampled.
_MAX_ROW_COUNT, _MAX_TARGET_COUNT = 60_000, 4_000_000
_MAX_ITERATION_COUNT = 100


class Prior(NamedTuple):
    """The means and standard deviations of the shared coefficients. Weights have mean 0."""

    means: Sequence[float]
    deviations: Sequence[float]
    weight_deviation: float


def fit_regression(
    batches: Iterable[tuple[Inputs, Mask]], batch_count: int, prior: Prior, seed: int
) -> Regression:
    """Fit the targets (rows, K) of each batch. Without rows, the result is the prior's mean."""
    means, rng = np.array(prior.means, np.float32), np.random.default_rng(seed % 2**64)
    sampled = [_sample_rows(*batch, batch_count, means, rng) for batch in batches]
    terms, features, targets, row_weights = map(np.concatenate, zip(*sampled, strict=True))
    inputs, shape = Inputs(terms, features), (features.shape[1], targets.shape[1])
    del sampled

    def multiply_transposed(inputs: Inputs, values: Floats) -> Floats:
        return np.hstack(
            [np.tensordot(values, inputs.terms, 2), (inputs.features.T @ values).ravel()]
        )

    # L-BFGS runs on parameters divided by their approximate posterior standard deviations.
    deviations = np.hstack([prior.deviations, np.full(shape[0] * shape[1], prior.weight_deviation)])
    curvatures = row_weights * (0.25 * targets + 1e-3).astype(np.float32)
    squares = Inputs(terms**2, features**2)
    scales = (deviations**-2 + multiply_transposed(squares, curvatures)) ** -0.5
    del squares

    def build_regression(parameters: Floats) -> Regression:
        offsets, weights = np.split((scales * parameters).astype(np.float32), [len(means)])
        return Regression(means + offsets, weights.reshape(shape))

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        logits = build_regression(parameters).compute_logits(inputs)
        losses = row_weights * (np.logaddexp(0, logits) - targets * logits)
        gradient = multiply_transposed(inputs, row_weights * (expit(logits) - targets))
        standardized = parameters * scales / deviations
        loss = losses.sum(dtype=np.float64) + standardized @ standardized / 2
        return loss, scales * (gradient + standardized / deviations)

    options = {"maxiter": _MAX_ITERATION_COUNT, "ftol": 1e-5}
    start = np.zeros(len(scales))
    return build_regression(
        minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options).x
    )


def _sample_rows(
    inputs: Inputs, targets: Mask, batch_count: int, means: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats, Mask, Floats]:
    """Return a batch's sampled rows and their weights, favoring positives and likely negatives."""
    limit = min(_MAX_ROW_COUNT, _MAX_TARGET_COUNT / targets.shape[1]) / batch_count
    probabilities = np.ones(len(targets))
    if len(targets) > limit:
        importance = np.maximum(targets, np.sqrt(expit(inputs.terms @ means)) + 0.01).max(axis=1)
        probabilities = (limit * importance / importance.sum()).clip(max=1)
    rows = rng.random(len(targets)) < probabilities
    row_weights = (1 / probabilities[rows, None]).astype(np.float32)
    return inputs.terms[rows], inputs.features[rows], targets[rows], row_weights
