"""The learned part of referring: small MLPs from evidence to calibrated probabilities.

``scripts/fit_verifier.py`` fits them, and writes them beside the checkpoint.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from relscene.checkpoints.format import find_checkpoint
from relscene.errors import ModelError
from relscene.structures.boxes import Floats

type Kind = Literal["noun", "attribute", "action", "relation", "native_relation"]
type Features = Mapping[str, Any]  # arrays that broadcast to one shape

VERIFIER_SUFFIX = ".verifier.json"


def compute_sigmoid(logits: Any) -> Floats:
    """Return the logistic function of ``logits``, without overflow."""
    probabilities: Floats = 0.5 + 0.5 * np.tanh(logits / 2)
    return probabilities


def stack_features(features: Features) -> Floats:
    """Return the features as the last axis of one array, in order."""
    return np.stack(np.broadcast_arrays(*features.values()), axis=-1).astype(np.float32)


class Classifier(BaseModel):
    """A logistic regression plus H tanh units, over named features."""

    weights: dict[str, list[float]]  # per feature: the linear weight, then H weights
    biases: list[float]  # 1 + H
    output_weights: list[float]  # H

    def predict_probabilities(self, features: Features) -> Floats:
        """Return a probability for each element of the features' broadcast shape."""
        weights = np.array([self.weights[name] for name in features])
        hidden = stack_features(features) @ weights + self.biases
        return compute_sigmoid(hidden[..., 0] + np.tanh(hidden[..., 1:]) @ self.output_weights)


class Verifier(BaseModel):
    """One classifier per kind of term, and the default threshold of ``refer``."""

    threshold: float = Field(gt=0, lt=1)
    classifiers: dict[Kind, Classifier]


def load_verifier(checkpoint_path: Path) -> Verifier:
    """Read the verifier beside a checkpoint, or the default model's if there is none."""
    path = checkpoint_path.with_suffix(VERIFIER_SUFFIX)
    if not path.is_file():
        path = find_checkpoint("default").with_suffix(VERIFIER_SUFFIX)
    try:
        return Verifier.model_validate_json(path.read_bytes())
    except (OSError, ValidationError) as error:
        raise ModelError(f"cannot read the verifier {path}: {error}") from error
