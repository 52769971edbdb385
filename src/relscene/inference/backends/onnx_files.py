"""Locating a graph's ONNX file: in an export directory, in the package or in the cache.

The last two are weightless: each weight is a graph input, and the metadata entry ``METADATA_KEY``
maps that input to a source index for ``Graph.read_weights`` and a tensor name.
"""

import logging
from functools import cache
from pathlib import Path

from relscene.checkpoints.format import SHIPPED
from relscene.errors import ModelError
from relscene.filesystem import hash_file, hash_value
from relscene.inference.backends import require_torch
from relscene.inference.backends.file_cache import find_cached_file, store_cached_file
from relscene.inference.graphs import Graph
from relscene.models.registry import hash_external_code

log = logging.getLogger(__name__)

SHIPPED_GRAPHS = SHIPPED / "graphs"
METADATA_KEY = "relscene"


def find_existing_onnx(graph: Graph) -> Path | None:
    """Return the graph's ONNX file, or None if it has to be exported."""
    if graph.export_directory:
        path = graph.export_directory / f"{graph.name}.onnx"
        return path if path.is_file() else None
    path = SHIPPED_GRAPHS / f"{graph.file_stem}.onnx"
    return path if path.is_file() else find_cached_file(_get_cache_stem(graph), ".onnx")


def find_onnx(graph: Graph) -> Path | bytes:
    """Return the graph's ONNX file, or its content if it had to be exported now."""
    if path := find_existing_onnx(graph):
        return path
    if directory := graph.export_directory:
        raise ModelError(
            f"{directory / graph.name}.onnx is missing; copy the whole export directory"
        )
    require_torch(
        "running a model that is not shipped",
        ", or load the directory that `relscene export` writes on a machine that has it",
    )
    from relscene.inference.backends.onnx_export import export_graph

    log.info("Exporting the %s graph. Later runs skip this.", graph.name)
    content = export_graph(graph)
    store_cached_file(_get_cache_stem(graph), ".onnx", content)
    return content


def _get_cache_stem(graph: Graph) -> str:
    kind = graph.architecture_kind
    external_hash = "" if kind is None else hash_external_code(kind)
    return f"{graph.file_stem}-{hash_model_code()}{external_hash}"


@cache
def hash_model_code() -> str:
    """Return a hash of the code that exported graphs depend on."""
    paths = [*(SHIPPED.parent / "models").rglob("*.py"), *Path(__file__).parent.glob("*.py")]
    return hash_value(sorted(map(hash_file, paths)))[:8]
