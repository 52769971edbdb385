"""The interface between any detector and any relation head.

Shapes: B images, N objects, C classes.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from relscene.models.base import Features


class Detections(NamedTuple):
    """Padded objects; padding has score 0. A box can occur twice, with different labels."""

    boxes: Tensor  # (B, N, 4)
    probabilities: Tensor  # (B, N, C): of each class, given that the box contains an object
    object_scores: Tensor  # (B, N): probability that the object is present
    ranking_scores: Tensor  # (B, N): probability that an annotator labels it
    class_boxes: Tensor | None = None  # (B, N, C, 4), if the detector regresses a box per class

    @property
    def objectness(self) -> Tensor:
        """(B, N): the probability of an annotated object of any class."""
        return (self.ranking_scores / self.probabilities.amax(-1).clamp(min=1e-9)).clamp(0, 1)


class FeatureMaps(NamedTuple):
    """Feature maps, padded on the right and below."""

    values: Tensor  # (B, H, W, channels)
    extents: Tensor  # (B, 4): the unpadded width, height, width and height, in cells


class Detector(nn.Module, ABC):
    """Reads the features of its backbones.

    In training, ``folds`` (B,) assigns each image to a cross-validation fold. A detector that has
    a member for each fold then predicts with the member that was not trained on the image.
    """

    fold_count = 1

    @abstractmethod
    def build_backbones(self) -> nn.ModuleDict:
        """Return the backbones, which the model owns."""

    @abstractmethod
    def get_feature_maps(self, features: Features) -> FeatureMaps:
        """Return the maps that a relation head pools from."""

    @abstractmethod
    def detect_objects(self, features: Features, folds: Tensor | None = None) -> Detections:
        """Return a fixed number of objects, best first."""

    @abstractmethod
    def classify_boxes(
        self, features: Features, boxes: Tensor, folds: Tensor | None = None
    ) -> Tensor:
        """boxes (B, N, 4) -> class probabilities (B, N, C)."""
