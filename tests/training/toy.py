"""A toy architecture for the blocks data set.

Run as a script, it is the command line with that architecture registered. The variable KILL_AT_CALL
makes it send itself SIGKILL in that call of ``compute_losses``.
"""

import os
import signal
from itertools import count
from typing import ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from relscene.checkpoints.metadata import BackboneMetadata, ModelMetadata, SquareView
from relscene.models.base import SceneGraphModel
from relscene.models.trainable import Settings, StageConfig
from relscene.structures.predictions import Predictions

RECIPE = """
view_count = 2
sources = [{ path = "train.jsonl", credit = "Blocks" }]
validation = { path = "validation.jsonl" }
model = { kind = "toy" }
"""


class ToyConfig(Settings):
    kind: str
    dropout: float = 0


class ToyStage(StageConfig):
    validation_sign: int = 1  # -1 makes the validation loss rise as the model learns


class ToyBackbone(nn.Module):
    """Returns the centroids of the red and the blue pixels."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, pixels, sizes):
        masks = (pixels[..., ::2].float() - pixels[..., 1:2].float()).clamp(min=1e-3)
        ramp = (torch.arange(32) + 0.5) / 32 - 0.5
        moments = [(masks * r).sum((1, 2)) for r in (ramp[:, None], ramp[:, None, None])]
        centers = torch.stack(moments, dim=-1) / masks.sum((1, 2))[..., None]
        return {"centers": self.scale * centers}


class ToyModel(SceneGraphModel):
    config_class, stage_type = ToyConfig, ToyStage
    # Tests replace these to inject faults and to observe the hooks.
    scale_loss: ClassVar = staticmethod(lambda call_index: 1)
    calls: ClassVar = []

    def __init__(self, config, vocabulary):
        super().__init__(config, vocabulary)
        self.backbones = nn.ModuleDict({"toy": ToyBackbone()})
        self.box_offsets = nn.Parameter(torch.zeros(4))
        self.norm = nn.BatchNorm1d(1)
        self.head = nn.Sequential(
            nn.Dropout(config.dropout), nn.Linear(2, len(vocabulary.predicates))
        )
        self._call_counter = count()

    @classmethod
    def get_default_stages(cls, recipe):
        return {
            "boxes": {"epochs": 4, "batch_size": 4, "learning_rate": 0.02, "trainable": ["box"]},
            "photos": {
                "epochs": 4,
                "batch_size": 4,
                "learning_rate": 0.3,
                "trainable": ["head", "norm"],
            },
        }

    @classmethod
    def build_for_training(cls, context):
        return cls(ToyConfig.model_validate(context.recipe.model_settings), context.vocabulary)

    def describe(self):
        backbones = {"toy": BackboneMetadata(view=SquareView(side=32))}
        return ModelMetadata(tasks=("sgdet",), backbones=backbones)

    def start_stage(self, context, name, stage):
        self._stage_name, self._stage = name, stage

    def select_examples(self, stage, examples):
        return examples

    def create_target_builder(self, context, stage):
        return lambda sample: {"object_count": np.array(len(sample.graph.labels))}

    def _predict(self, features):
        centers = features["centers"]
        offsets = self.norm((centers[:, :1] - centers[:, 1:]).float())[:, 0]
        return centers.repeat(1, 1, 2) + 0.5 + self.box_offsets, self.head(offsets).float()

    def compute_losses(self, inputs, text, targets):
        self.calls.append((self._stage_name, self.training, inputs, targets))
        if not inputs:
            return {}
        boxes, logits = self._predict(self.extract_features(inputs))
        if self._stage_name == "boxes":
            return {"boxes": F.mse_loss(boxes, targets.boxes[:, :2])}
        scale = self._stage.validation_sign
        if self.training:
            scale = self.scale_loss(next(self._call_counter))
        return {"predicates": scale * F.cross_entropy(logits, targets.triplets[:, 0, 2])}

    def predict_from_features(self, features, text, objects=None):
        boxes, logits = self._predict(features)
        size, scores = len(boxes), logits.softmax(-1)[:, None]
        return Predictions(
            boxes=boxes,
            label_indices=torch.arange(2).expand(size, 2),
            object_scores=torch.ones(size, 2),
            ranking_scores=torch.ones(size, 2),
            attribute_scores=torch.zeros(size, 2, len(text.attributes)),
            pair_indices=torch.arange(2).expand(size, 1, 2),
            predicate_scores=scores,
            triplet_scores=scores.amax(-1),
            object_embeddings=torch.zeros(size, 2, 0),
            relation_embeddings=torch.zeros(size, 1, 0),
        )


if __name__ == "__main__":
    from relscene.cli import main
    from relscene.models.registry import ARCHITECTURES
    from relscene.training import trainer

    ARCHITECTURES["toy"] = "__main__:ToyModel"
    trainer.SAVE_INTERVAL_SECONDS, kill_index = 0, int(os.environ.get("KILL_AT_CALL", "-1"))
    ToyModel.scale_loss = staticmethod(
        lambda index: index != kill_index or os.kill(os.getpid(), signal.SIGKILL)
    )
    main()
