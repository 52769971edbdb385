"""Resampling of images, for confidence intervals."""

from collections.abc import Callable
from itertools import batched

import numpy as np

from relscene.evaluation.protocols import Settings
from relscene.structures.boxes import Floats

_BATCH_SIZE = 50


def resample_images(
    compute_metrics: Callable[[Floats], dict[str, Floats]], image_count: int, settings: Settings
) -> dict[str, Floats]:
    """Return each metric's value in every resample.

    ``compute_metrics`` takes (images, batch size) counts of each image in each resample.
    """
    rng, batches = np.random.default_rng(settings.seed), []
    for batch in batched(range(settings.resamples), _BATCH_SIZE, strict=False):
        samples = (rng.integers(image_count, size=image_count) for _ in batch)
        counts = [np.bincount(sample, minlength=image_count) for sample in samples]
        batches.append(compute_metrics(np.array(counts, np.float32).T.copy()))
    names = batches[0] if batches else ()
    return {name: np.concatenate([batch[name] for batch in batches]) for name in names}
