"""Two-stage models: a detector, then FREQ, Neural Motifs or EASG over the pairs of its boxes."""

from relscene.models.two_stage.model import TwoStageModel, get_fold
from relscene.models.two_stage.network import TwoStageConfig, TwoStageNetwork

__all__ = ["TwoStageConfig", "TwoStageModel", "TwoStageNetwork", "get_fold"]
