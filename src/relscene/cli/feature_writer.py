"""The file of ``relscene predict --features``."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relscene.bulk.job import PredictionResult
from relscene.bulk.sources import format_image_path
from relscene.filesystem import write_atomically


def write_features(
    results: Iterator[PredictionResult], path: Path, *, overwrite: bool
) -> Iterator[PredictionResult]:
    """Yield ``results``, and write their feature vectors after the last one."""
    features, image_names = [], []
    for result in results:
        features.append(result.features)
        image_names.append(format_image_path(result.path, path))
        yield result
    if features:
        arrays: dict[str, Any] = {"images": np.array(image_names)}
        for kind in ("object", "relation"):
            matrices = [getattr(item, f"{kind}s") for item in features]
            arrays[f"{kind}s"] = np.concatenate(matrices)
            arrays[f"{kind}_image"] = np.arange(len(matrices)).repeat([*map(len, matrices)])
        with (
            write_atomically(path, overwrite=overwrite) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, **arrays)
