"""Selects a detector by its config's ``kind``."""

from relscene.models.detectors.base import Detector
from relscene.models.detectors.dense import DenseConfig, DenseDetector
from relscene.models.detectors.ensemble import EnsembleConfig, EnsembleDetector
from relscene.models.detectors.open_vocabulary import OpenVocabularyDetector
from relscene.models.detectors.rcnn import RcnnConfig, RcnnDetector
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.structures.vocabulary import Vocabulary

type DetectorConfig = DenseConfig | EnsembleConfig | OpenVocabularyConfig | RcnnConfig


def build_detector(config: DetectorConfig, vocabulary: Vocabulary) -> Detector:
    """Return the detector with random weights."""
    match config:
        case DenseConfig():
            return DenseDetector(config, vocabulary)
        case EnsembleConfig():
            return EnsembleDetector(config, vocabulary)
        case OpenVocabularyConfig():
            return OpenVocabularyDetector(config, vocabulary)
        case RcnnConfig():
            return RcnnDetector(config, len(vocabulary.objects))
