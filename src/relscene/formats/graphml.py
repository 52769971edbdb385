"""Graphs for network tools: NetworkX, and GraphML for Gephi, Cytoscape and igraph."""

from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, Any

from relscene.errors import UsageError
from relscene.formats.csv_file import BOX_COLUMNS
from relscene.formats.graph_file import drop_none_values
from relscene.formats.prompt import join_names
from relscene.markup import build_element
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

if TYPE_CHECKING:
    from networkx import MultiDiGraph

type _Data = dict[str, Any]

_KEY_TYPES = {
    "node": dict.fromkeys(("label", "name", "image", "attributes"), "string")
    | dict.fromkeys((*BOX_COLUMNS, "score"), "double")
    | dict.fromkeys(("image_width", "image_height"), "int"),
    "edge": {"label": "string", "predicate": "string", "score": "double"},
}
_MAX_BUFFER_SIZE = 16 << 20


def to_networkx(graph: SceneGraph) -> MultiDiGraph[int]:
    """Return a graph with a node per object, keyed by its index, and an edge per relation."""
    try:
        from networkx import MultiDiGraph
    except ImportError as error:
        command = 'pip install ".[networkx]" in the source directory'
        raise UsageError(f"to_networkx requires NetworkX: {command}") from error
    network: MultiDiGraph[int] = MultiDiGraph()
    network.graph.update(_build_image_data(graph))
    network.add_nodes_from(enumerate(_build_nodes(graph)))
    network.add_edges_from(_build_edges(graph))
    return network


def to_graphml(graphs: SceneGraph | Iterable[SceneGraph]) -> str:
    """Return a GraphML document. Several graphs are merged, and each node names its image."""
    return "".join(generate_graphml_lines([graphs] if isinstance(graphs, SceneGraph) else graphs))


def generate_graphml_lines(graphs: Iterable[SceneGraph]) -> Iterator[str]:
    """Yield the document's lines. It has one graph element, since most readers ignore others."""
    # The body is buffered, because the key declarations precede it and depend on it.
    with SpooledTemporaryFile(_MAX_BUFFER_SIZE, "w+", encoding="utf-8") as body:
        has_attributes = False
        for index, graph in enumerate(graphs):
            has_attributes |= any(graph.attributes)
            body.writelines(_format_graph(graph, f"n{index}_"))
        yield '<?xml version="1.0" encoding="UTF-8"?>\n'
        yield '<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
        for tag, types in _KEY_TYPES.items():
            for name, type_name in types.items():
                if has_attributes or name != "attributes":
                    declaration = {"attr.name": name, "attr.type": type_name}
                    yield build_element("key", id=f"{tag}_{name}", for_=tag, **declaration) + "\n"
        yield '<graph edgedefault="directed">\n'
        body.seek(0)
        yield from body
    yield "</graph>\n</graphml>\n"


def _format_graph(graph: SceneGraph, prefix: str) -> Iterator[str]:
    for index, data in enumerate(_build_nodes(graph)):
        yield _format_element("node", data | _build_image_data(graph), id=f"{prefix}{index}")
    for subject, target, data in _build_edges(graph):
        yield _format_element("edge", data, source=f"{prefix}{subject}", target=f"{prefix}{target}")


def _format_element(tag: str, data: _Data, **xml_attributes: str) -> str:
    texts = {key: join_names(v) if isinstance(v, list) else str(v) for key, v in data.items()}
    children = [build_element("data", text, key=f"{tag}_{key}") for key, text in texts.items()]
    return build_element(tag, children, **xml_attributes) + "\n"


def _build_image_data(graph: SceneGraph) -> _Data:
    # Some tools interpret a node's "width" as its display size.
    return drop_none_values(
        {"image": graph.image, "image_width": graph.width, "image_height": graph.height}
    )


def _build_nodes(graph: SceneGraph) -> Iterator[_Data]:
    for name, item in zip(graph.node_names, graph.objects, strict=True):
        data = {"label": item.label, "name": name, "attributes": list(item.attributes) or None}
        box = dict(zip(BOX_COLUMNS, item.box, strict=True))
        yield drop_none_values({**data, **box, "score": item.score})


def _build_edges(graph: SceneGraph) -> Iterator[tuple[int, int, _Data]]:
    for subject, predicate, target, score in graph.relations:
        data = {"label": get_predicate_phrase(predicate), "predicate": predicate, "score": score}
        yield subject, target, drop_none_values(data)
