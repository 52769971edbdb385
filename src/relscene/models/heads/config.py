"""The settings of the relation heads."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from relscene.checkpoints.hub import MINILM, Pretrained
from relscene.models.attention import TransformerConfig
from relscene.models.config import (
    TEXT_EMBEDDING_WIDTH,
    Config,
    Depth,
    DropoutRate,
    Probability,
    Width,
)


class _CountingConfig(Config):
    # Count only pairs whose boxes overlap, and score only those among detected boxes.
    overlap: bool = False
    # Pseudocounts for each class pair, distributed like the predicates overall.
    smoothing: NonNegativeFloat = 0.0


class FreqConfig(_CountingConfig):
    """FREQ, or with ``overlap`` FREQ+overlap, which also filters the pairs of supplied boxes."""

    kind: Literal["freq"] = "freq"


class WordVectorConfig(Config):
    """The source of a head's word vectors, which a recipe's ``words`` selects."""

    kind: Literal["encoder", "file", "none"] = "encoder"
    encoder: Pretrained = MINILM
    width: Annotated[int, Field(ge=1, le=65_536)] = TEXT_EMBEDDING_WIDTH


class ContextConfig(_CountingConfig):
    """The settings that Motifs and EASG share. The defaults are the shipped heads' sizes."""

    smoothing: NonNegativeFloat = 30.0
    word_vectors: WordVectorConfig = Field(default=WordVectorConfig(), alias="knowledge")
    use_pixels: bool = Field(default=True, alias="pixels")
    channels: Width = 32  # of the feature map after channel reduction
    pool_size: int = Field(default=3, ge=1, le=14, alias="points")  # RoIAlign bins along a side
    object_width: Width = Field(default=64, alias="looks")
    union_width: Width = Field(default=256, alias="union")
    width: Width = 96  # of the contexts
    word_width: Width = 96
    box_width: Width = Field(default=32, alias="place_width")
    object_layers: Depth = 2
    edge_layers: Depth = 4
    order: Literal["centre", "confidence", "area", "random"] = "centre"
    dropout: DropoutRate = 0.1
    label_nms: Probability = 0.6
    trained_bias: bool = False  # learn a correction to each entry of the frequency table
    trained_embeddings: bool = False  # learn a correction to each class's projected word vector
    # Two additions to the papers, for heads that learn mostly from graphs without images.
    geometry: bool = True  # add an encoding of the two boxes' offsets to the union feature
    weight_by_objectness: bool = Field(default=True, alias="weigh")  # in the contexts


class MotifsConfig(ContextConfig):
    """Neural Motifs."""

    kind: Literal["motifs"] = "motifs"


class EasgConfig(ContextConfig, TransformerConfig):
    """EASG. Without ``trsg`` it has Motifs' LSTMs, and without ``are`` Motifs' scorer."""

    kind: Literal["easg"] = "easg"
    object_layers: Depth = 1
    edge_layers: Depth = 2
    heads: PositiveInt = 4
    feed_forward: Width = 192
    trsg: bool = True
    are: bool = True
    # ARE's prior is the log-softmax of log counts. If false it is that of probabilities, which
    # separates predicates by at most 1 nat; checkpoints without this key were trained so.
    log_counts: bool = False
