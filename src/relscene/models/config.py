"""The base class and field types of model configs, which checkpoints and recipes store."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Width = Annotated[int, Field(ge=4, le=4096)]
Count = Annotated[int, Field(ge=2, le=1000)]
Depth = Annotated[int, Field(ge=1, le=24)]
ImageSide = Annotated[int, Field(ge=32, le=4096)]
Probability = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]

TEXT_EMBEDDING_WIDTH = 384


class Config(BaseModel):
    """Immutable settings that reject unknown keys. A field's ``alias`` is its stored key."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)
