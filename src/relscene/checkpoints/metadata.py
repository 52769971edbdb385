"""What inference knows about a model. Reading it requires neither torch nor a config class."""

from operator import not_
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, JsonValue

from relscene.checkpoints.hub import Pretrained

type Task = Literal["sgdet", "sgcls", "predcls", "refer"]
type _GraphName = Annotated[str, Field(pattern=r"^\w+$")]  # becomes a file name
type _Threshold = Annotated[float, Field(gt=0, le=1)]
type _Side = Annotated[int, Field(ge=1, le=4096)]


class StrictModel(BaseModel):
    """An immutable record that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class SquareView(StrictModel):
    """Resizes to ``side`` x ``side`` pixels, ignoring the aspect ratio."""

    kind: Literal["square"] = "square"
    side: _Side


class AreaView(StrictModel):
    """Resizes to about ``pixel_count`` pixels in one of seven aspect ratios, in multiples of 32."""

    kind: Literal["area"] = "area"
    pixel_count: Annotated[int, Field(ge=32**2, le=4096**2)]


class ShortSideView(StrictModel):
    """Resizes to ``short_side``, or less if ``long_side`` would be exceeded, in multiples of 32."""

    kind: Literal["short-side"] = "short-side"
    short_side: _Side
    long_side: _Side


type View = Annotated[SquareView | AreaView | ShortSideView, Discriminator("kind")]


class BackboneMetadata(StrictModel):
    """One entry of ``SceneGraphModel.backbones``.

    ``pretrained`` is set only if the backbone is frozen and the checkpoint stores none of its
    weights. Such backbones share one exported graph if their names and metadata are equal, so
    ``options`` must list every other setting that changes their output.
    """

    view: View
    pretrained: Pretrained | None = None
    options: dict[str, JsonValue] = {}


class EmbeddingTable(StrictModel):
    """A checkpoint tensor (C, D) with one row per object name."""

    tensor_name: str
    encoder: Pretrained | None = None  # embeds other names in the same space


class BaseMetadata(StrictModel):
    """The names and threshold of the model whose network a few-shot model keeps."""

    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    attributes: tuple[str, ...]
    default_threshold: _Threshold


class AdapterMetadata(StrictModel):
    """The names that ``inference.adapter`` predicts, and the network's names that it reads."""

    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    source_objects: tuple[str, ...]
    source_predicates: tuple[str, ...]
    threshold: _Threshold


class ModelMetadata(StrictModel):
    """The result of ``SceneGraphModel.describe``."""

    tasks: tuple[Task, ...]
    backbones: Annotated[dict[_GraphName, BackboneMetadata], Field(min_length=1)]  # in view order
    stages: tuple[str, ...] = ("final",)  # the keys of predict_stages; the last is the default
    embedding_widths: tuple[int, int] | None = None  # object and relation; None without features
    # For supplied labels: the table that finds the nearest object name, and the table that
    # InputObjects.label_embeddings is taken from.
    matching_table: EmbeddingTable | None = None
    input_table: EmbeddingTable | None = None
    max_pair_count: Annotated[int, Field(ge=1)] = 8192  # supplied pairs per call
    decode_size: _Side | None = None  # overrides the decoded short side that the views imply
    # The names that SceneGraphModel.build_graph accepts, each with the hub weights that it reads.
    extra_graphs: dict[_GraphName, tuple[Pretrained, ...]] = {}
    text_encoder: Pretrained | None = None  # embeds any name, for an open-vocabulary model
    default_threshold: _Threshold = 0.2
    # Few-shot training sets these; other checkpoints do not store the keys.
    base: BaseMetadata | None = Field(default=None, exclude_if=not_)
    adapter: AdapterMetadata | None = Field(default=None, exclude_if=not_)

    @property
    def is_open_vocabulary(self) -> bool:
        """Whether the model scores the caller's own names."""
        return self.text_encoder is not None


class TrainingData(StrictModel):
    """One dataset that a model was trained on."""

    credit: str
    terms: str
    graphs: int
    photos: int


class ModelCard(StrictModel):
    """A model's provenance, license terms and scores."""

    description: str = ""
    terms: str = ""
    data: tuple[TrainingData, ...] = ()
    scored_on: str = ""
    scores: dict[str, float] = {}

    def format_scores(self) -> str:
        """Return the scores and their dataset as one line, or "" if there are none."""
        scores = ", ".join(f"{name} {value}" for name, value in self.scores.items())
        return f"{scores} on {self.scored_on}" if scores else ""
