"""The graphs that a model is split into, described without importing torch.

A model has one graph per backbone, one per task and any extra graphs that its metadata names.
Their tensors are named ``features.BACKBONE.NAME``, ``text.FIELD``, ``objects.FIELD`` and
``STAGE.FIELD``, after the fields in ``structures.predictions``.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from relscene.checkpoints.format import RANGES_PREFIX, Checkpoint, Tensors
from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import View
from relscene.filesystem import hash_value

if TYPE_CHECKING:
    from relscene.models.graph_spec import GraphSpec

GRAPH_TASKS = ("sgdet", "sgcls", "predcls")
EXPORT_MANIFEST = "model.json"


@dataclass(frozen=True, eq=False)
class Graph:
    """One graph and the sources of its weights."""

    name: str
    key: str  # equal keys mean equal computations and weights
    build_spec: Callable[[], GraphSpec]  # imports torch
    pretrained: tuple[Pretrained, ...] = ()
    tensors: Tensors = field(default_factory=dict)
    backbones: tuple[Graph, ...] = ()  # those whose features it may read
    is_backbone: bool = False
    view: View | None = None  # a backbone's input size
    int8_ranges: NDArray[Any] | None = None
    export_directory: Path | None = None
    architecture_kind: str | None = None  # the config's "kind", if a checkpoint's model defines it

    @property
    def file_stem(self) -> str:
        """The name of its weightless ONNX file, without the suffix."""
        return f"{self.name}-{self.key}"

    def read_weights(self, source_index: int) -> Tensors:
        """Return ``tensors`` for index 0, and those of ``pretrained`` from index 1."""
        return self.pretrained[source_index - 1].read_weights() if source_index else self.tensors


def list_graphs(checkpoint: Checkpoint) -> dict[str, Graph]:
    """Return the checkpoint's graphs by name."""

    @cache
    def load_model() -> Any:
        from relscene.models import registry

        return registry.load_model(checkpoint)

    def build_spec(name: str) -> GraphSpec:
        from relscene.inference.backends.graph_specs import build_graph_spec

        return build_graph_spec(load_model(), checkpoint, name)

    def create_graph(name: str, key: str, **fields: Any) -> Graph:
        fields["architecture_kind"] = str(checkpoint.config.get("kind"))
        return Graph(name, key, partial(build_spec, name), export_directory=directory, **fields)

    directory = find_export_directory(checkpoint)
    checkpoint = checkpoint.base  # a few-shot model shares its starting model's compiled graphs
    metadata, graphs = checkpoint.metadata, {}
    for name, backbone in metadata.backbones.items():
        source = backbone.pretrained
        description = json.dumps(backbone.model_dump(mode="json"), sort_keys=True)
        graphs[name] = create_graph(
            name,
            hash_value(description)[:16] if source else checkpoint.identity,
            pretrained=(source,) if source else (),
            tensors={} if source else checkpoint.tensors,
            is_backbone=True,
            view=backbone.view,
            int8_ranges=checkpoint.tensors.get(RANGES_PREFIX + name),
        )
    backbones = tuple(graphs.values())
    head_sources = {task: () for task in GRAPH_TASKS if task in metadata.tasks}
    for name, sources in (head_sources | metadata.extra_graphs).items():
        graphs[name] = create_graph(
            name,
            checkpoint.identity,
            pretrained=(*(s for backbone in backbones for s in backbone.pretrained), *sources),
            tensors=checkpoint.tensors,
            backbones=backbones,
        )
    return graphs


def find_export_directory(checkpoint: Checkpoint) -> Path | None:
    """Return the directory that ``relscene export`` wrote the checkpoint to, if there is one."""
    directory = Path(checkpoint.origin).absolute().parent
    try:
        identity = json.loads((directory / EXPORT_MANIFEST).read_bytes())["identity"]
    except KeyError, OSError, TypeError, ValueError:
        return None
    return directory if identity == checkpoint.identity else None


def flatten_fields(prefix: str, record: NamedTuple) -> dict[str, Any]:
    """Return the fields of ``record`` that are not None, named ``prefix.FIELD``."""
    return {f"{prefix}.{k}": value for k, value in record._asdict().items() if value is not None}


def select_fields[Array](prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays named ``prefix.FIELD``, by field."""
    start = f"{prefix}."
    return {k.removeprefix(start): value for k, value in arrays.items() if k.startswith(start)}
