from dataclasses import replace

import numpy as np
import pytest
from evaluation.cases import (
    NEAR,
    RIDE,
    WEAR,
    compute_metrics,
    make_prediction,
    make_truth,
    run_evaluation,
)

from relscene.errors import UsageError
from relscene.evaluation import compare
from relscene.structures.vocabulary import Vocabulary

NAMES = [f"{index}.jpg" for index in range(200)]
TRUTH = [make_truth(RIDE, image=name) for name in NAMES]


def evaluate_with_hits(rows, **options):
    predicted = [
        make_prediction(RIDE if index in rows else WEAR, image=n) for index, n in enumerate(NAMES)
    ]
    return run_evaluation(TRUTH, predicted, **{"resamples": 1000} | options)


def test_interval_matches_binomial_approximation():
    result = evaluate_with_hits(range(100))
    margin = 1.96 * 100 * (0.5 * 0.5 / 200) ** 0.5
    assert result.intervals["R@50"] == pytest.approx((50 - margin, 50 + margin), abs=1)
    assert result.intervals.keys() == result.metrics.keys()


def test_seed_affects_intervals_but_not_metrics():
    first, repeated, other = (
        evaluate_with_hits(range(100), seed=seed, resamples=100) for seed in (0, 0, 1)
    )
    assert first.intervals == repeated.intervals != other.intervals
    assert first.metrics == other.metrics
    assert evaluate_with_hits(range(100), resamples=0).intervals == {}


@pytest.mark.parametrize("protocol", ["vg", "open-images"])
def test_resample_equals_evaluation_of_sampled_images(protocol):
    rows = [(RIDE, WEAR), (RIDE,), (WEAR, NEAR, NEAR), (NEAR, RIDE), (WEAR,), (RIDE, NEAR)]
    true = [make_truth(*relations, image=str(index)) for index, relations in enumerate(rows)]
    predicted = [
        make_prediction(
            *relations, image=str(index), relation_scores=[0.9 - index / 10] * len(relations)
        )
        for index, relations in enumerate(rows[1:] + rows[:1])
    ]
    samples = run_evaluation(
        true, predicted, protocol=protocol, resamples=100, seed=3
    ).bootstrap_samples
    sampled_indices = np.random.default_rng(3).integers(len(rows), size=len(rows))
    arguments = (
        [s[row].replace(image=str(index)) for index, row in enumerate(sampled_indices)]
        for s in (true, predicted)
    )
    expected = compute_metrics(*arguments, protocol=protocol)
    assert {name: samples[name][0] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_rare_predicate_does_not_bias_interval():
    true = [*TRUTH[:20], make_truth(WEAR)]
    vocabulary = Vocabulary([], ["ride", "wear", "on", "under"])
    unseen = [("person", "wear", "hat")]
    result = run_evaluation(true, true, vocabulary=vocabulary, unseen=unseen, resamples=100)
    assert result.intervals["mR@50"] == pytest.approx((50, 50))
    assert result.intervals["zR@50"] == pytest.approx((100, 100))


def test_paired_interval_is_narrower_than_separate_intervals():
    better, baseline = evaluate_with_hits(range(110)), evaluate_with_hits(range(100))
    comparison = compare(better, baseline)
    assert better.intervals["R@50"][0] < baseline.intervals["R@50"][1]
    assert comparison.differences["R@50"] == pytest.approx(5)
    assert comparison.intervals["R@50"] == pytest.approx((2, 8), abs=0.6)
    assert comparison.is_significant("R@50")
    assert not replace(comparison, intervals={"R@50": (1e-6, 8)}).is_significant("R@50")
    assert not compare(evaluate_with_hits(range(90, 200)), baseline).is_significant("R@50")
    assert compare(baseline, baseline).intervals["R@50"] == (0, 0)


def test_comparison_requires_same_settings_and_truth():
    baseline = run_evaluation(TRUTH[:2], [])
    with pytest.raises(UsageError, match="same settings"):
        compare(run_evaluation(TRUTH[:2], [], protocol="vrd"), baseline)
    with pytest.raises(UsageError, match="same truth"):
        compare(run_evaluation(TRUTH[1:3], []), baseline)
