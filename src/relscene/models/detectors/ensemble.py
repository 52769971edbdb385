"""An open-vocabulary detector and a dense detector over the same backbones, with merged outputs.

The dense heads regress a box per class, which finds more clothes and wheels in VRD's conventions.
"""

from typing import Literal

from torch import Tensor, nn

from relscene.models.base import Features
from relscene.models.config import Config
from relscene.models.detectors.base import Detections, Detector, FeatureMaps
from relscene.models.detectors.dense import DenseConfig, DenseDetector, merge_detections
from relscene.models.detectors.open_vocabulary import OpenVocabularyDetector
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.structures.vocabulary import Vocabulary


class EnsembleConfig(Config):
    """The members' configs. The backbones and the feature map are ``open_vocabulary``'s."""

    kind: Literal["ensemble"] = "ensemble"
    open_vocabulary: OpenVocabularyConfig
    dense: DenseConfig

    @property
    def channels(self) -> int:
        """Channels of the feature map."""
        return self.open_vocabulary.channels

    @property
    def detections(self) -> int:
        """The number of objects that are returned."""
        return self.dense.detections


class EnsembleDetector(Detector):
    """Both members are frozen."""

    def __init__(self, config: EnsembleConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.open_vocabulary = OpenVocabularyDetector(config.open_vocabulary, vocabulary)
        self.dense = DenseDetector(config.dense, vocabulary).requires_grad_(requires_grad=False)
        self.fold_count = self.dense.fold_count

    def build_backbones(self) -> nn.ModuleDict:
        return self.open_vocabulary.build_backbones()

    def get_feature_maps(self, features: Features) -> FeatureMaps:
        return self.open_vocabulary.get_feature_maps(features)

    def detect_objects(self, features: Features, folds: Tensor | None = None) -> Detections:
        members = self.dense, self.open_vocabulary
        return merge_detections(*(member.detect_objects(features, folds) for member in members))

    def classify_boxes(
        self, features: Features, boxes: Tensor, folds: Tensor | None = None
    ) -> Tensor:
        dense = self.dense.classify_boxes(features, boxes, folds)
        return (dense + self.open_vocabulary.classify_boxes(features, boxes)) / 2
