"""A triplet decoder over any source of entities."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Discriminator
from torch import Tensor

from relscene.checkpoints.metadata import ModelMetadata
from relscene.errors import DataError, UsageError
from relscene.models.base import Features, SceneGraphModel
from relscene.models.layers import disable_autocast
from relscene.models.one_stage.decoder import (
    EncoderOutput,
    TripletDecoder,
    TripletPredictions,
)
from relscene.models.one_stage.node_merging import merge_nodes
from relscene.models.one_stage.rrm import Rrm, RrmConfig
from relscene.models.one_stage.sgtr import Sgtr, SgtrConfig
from relscene.models.trainable import TrainingContext
from relscene.structures.predictions import InputObjects, Predictions, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary

type AnyDecoderConfig = Annotated[RrmConfig | SgtrConfig, Discriminator("kind")]

_DECODERS = {"rrm": Rrm, "sgtr": Sgtr}


class TripletQueryModel(SceneGraphModel):
    """A model with an RRM or SGTR ``decoder``. Subclasses implement ``predict_stages``."""

    def __init__(self, config: Any, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        counts = len(vocabulary.objects), len(vocabulary.predicates)
        self.decoder: TripletDecoder = _DECODERS[config.decoder.kind](config.decoder, *counts)

    def describe(self) -> ModelMetadata:
        return ModelMetadata(
            tasks=("sgdet", "refer"),
            backbones=self.describe_backbones(),
            stages=tuple(self.decoder.stages),
            embedding_widths=(self.config.decoder.width,) * 2,
        )

    def predict_from_features(
        self,
        features: Features,
        text: TextEmbeddings[Tensor],
        objects: InputObjects[Tensor] | None = None,
    ) -> Predictions[Tensor]:
        if objects is not None:
            kind = self.config.decoder.kind
            raise UsageError(f"{kind} supports only SGDet, not supplied objects")
        return list(self.predict_stages(features, text).values())[-1]

    @disable_autocast
    def decode_stages(
        self,
        encoded: EncoderOutput,
        outputs: Sequence[TripletPredictions],
        predicate_bias: Tensor,
        *,
        is_joint: bool = False,
    ) -> dict[str, Predictions[Tensor]]:
        """Return each stage's graph. See ``merge_nodes`` for ``is_joint``."""
        select = self.decoder.select_candidates
        return {
            name: merge_nodes(select(outputs[index], encoded, predicate_bias), is_joint=is_joint)
            for name, index in self.decoder.stages.items()
        }

    def start_stage(self, context: TrainingContext, name: str, stage: Any) -> None:
        vocabulary = context.vocabulary
        if not any(
            vocabulary.find_predicate(predicate) is not None
            and vocabulary.find_object(graph.labels[subject_index]) is not None
            and vocabulary.find_object(graph.labels[object_index]) is not None
            for graph in (example.graph for example in context.examples if example.image_path)
            for subject_index, predicate, object_index, _ in graph.relations
        ):
            raise DataError("no training image has a relation in the model's vocabulary")
