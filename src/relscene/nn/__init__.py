"""The research API: models as ``nn.Module``, datasets, losses and your own architectures."""

from relscene.checkpoints.metadata import BackboneMetadata, ModelMetadata, SquareView
from relscene.models import box_ops, layers, losses
from relscene.models.backbones.dinov2 import Dinov2Backbone
from relscene.models.base import Architecture, SceneGraphModel
from relscene.models.config import Config
from relscene.models.detectors.base import FeatureMaps
from relscene.models.registry import list_architectures, register_architecture
from relscene.models.relation_head import RelationHeadConfig, RelationHeadModel
from relscene.nn.data import Batch, GraphDataset, collate_samples
from relscene.nn.loading import load_module, prepare_training
from relscene.nn.module import SceneGraphModule
from relscene.nn.trainable_module import TrainableModule
from relscene.structures.predictions import ImageBatch, InputObjects, Predictions, Targets

__all__ = [
    "Architecture",
    "BackboneMetadata",
    "Batch",
    "Config",
    "Dinov2Backbone",
    "FeatureMaps",
    "GraphDataset",
    "ImageBatch",
    "InputObjects",
    "ModelMetadata",
    "Predictions",
    "RelationHeadConfig",
    "RelationHeadModel",
    "SceneGraphModel",
    "SceneGraphModule",
    "SquareView",
    "Targets",
    "TrainableModule",
    "box_ops",
    "collate_samples",
    "layers",
    "list_architectures",
    "load_module",
    "losses",
    "prepare_training",
    "register_architecture",
]
