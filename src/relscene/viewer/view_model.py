"""The view model that the scripts render: a graph with its display names, colors and diagram."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any
from unicodedata import east_asian_width

import numpy as np

from relscene.drawing.diagram import Edge, compute_layout
from relscene.drawing.legend import PALETTE, Legend, make_legend
from relscene.formats.graph_file import to_record
from relscene.markup import escape_control_characters
from relscene.structures.boxes import iou_matrix
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

_DIAGRAM_SIZE = 620, 480
# The browser's font is unknown here, so the script fits each text into the estimated width.
_CHARACTER_WIDTH, _MAX_CHARACTERS, _LINE_HEIGHT, _MAX_LINES = 7.4, 22, 18, 4
_MIN_MATCH_IOU = 0.5


def build_view_models(graphs: Sequence[SceneGraph]) -> list[dict[str, Any]]:
    """Return the view models of graphs that are displayed side by side.

    An object has the same name and color in all of them: those that it has in the last graph.
    ``uniqueRelations`` lists the indices of the relations that no other graph contains.
    """
    all_names = _align_node_names(graphs)
    legends = [make_legend(graph) for graph in graphs]
    colors: dict[str, str] = {}
    for graph, names, legend in reversed(list(zip(graphs, all_names, legends, strict=True))):
        legend_colors = dict(zip(legend.names, legend.colors, strict=True))
        is_reference = not colors
        unused_colors = cycle(
            sorted(PALETTE, key=[*colors.values(), *legend_colors.values()].count)
        )
        for node_name, name in zip(graph.node_names, names, strict=True):
            if name not in colors:
                colors[name] = (is_reference and legend_colors.get(node_name)) or next(
                    unused_colors
                )
    triplets = [
        [
            (names[subject], predicate, names[target])
            for subject, predicate, target, _ in graph.relations
        ]
        for graph, names in zip(graphs, all_names, strict=True)
    ]
    graph_counts = Counter(triplet for each in triplets for triplet in set(each))
    return [
        {
            "graph": to_record(graph),
            "names": list(map(escape_control_characters, names)),
            "attributes": [escape_control_characters(", ".join(each)) for each in graph.attributes],
            "colors": [colors[name] for name in names],
            "phrases": [
                escape_control_characters(get_predicate_phrase(name)) for name in graph.predicates
            ],
            "uniqueRelations": [
                index
                for index, triplet in enumerate(graph_triplets)
                if len(graphs) > 1 and graph_counts[triplet] == 1
            ],
            "diagram": _build_diagram(graph, legend),
        }
        for graph, names, legend, graph_triplets in zip(
            graphs, all_names, legends, triplets, strict=True
        )
    ]


def _align_node_names(graphs: Sequence[SceneGraph]) -> list[list[str]]:
    """Name each graph's objects after their matches in later graphs, or with unused numbers.

    Objects match one to one, greedily by IoU, if their labels are equal.
    """
    known_labels: list[str] = []
    known_boxes = np.zeros((0, 4))
    all_indices = []
    for graph in reversed(graphs):
        ious = iou_matrix(graph.boxes, known_boxes)
        ious *= np.array(graph.labels, object)[:, None] == np.array(known_labels, object)
        indices = np.full(len(graph.labels), -1)
        while ious.max(initial=0) >= _MIN_MATCH_IOU:
            row, column = np.unravel_index(ious.argmax(), ious.shape)
            indices[row] = column
            ious[row], ious[:, column] = 0, 0
        unmatched = np.flatnonzero(indices < 0)
        indices[unmatched] = len(known_labels) + np.arange(len(unmatched))
        known_labels += [graph.labels[index] for index in unmatched]
        known_boxes = np.concatenate([known_boxes, graph.boxes[unmatched]])
        all_indices.append(indices)
    names = SceneGraph(known_labels, known_boxes).node_names
    return [[names[index] for index in indices] for indices in reversed(all_indices)]


def _build_diagram(graph: SceneGraph, legend: Legend) -> dict[str, Any]:
    """Lay out the diagram. Nodes and edges refer to objects and relations by index."""
    index_by_name = {name: index for index, name in enumerate(graph.node_names)}
    object_indices = [index_by_name[name] for name in legend.names]
    relation_indices: dict[tuple[int, int, str], int] = {}
    for index, (subject, predicate, target, _) in enumerate(graph.relations):
        relation_indices.setdefault((subject, target, get_predicate_phrase(predicate)), index)
    edge_phrases = {pair: phrases[:_MAX_LINES] for pair, phrases in legend.phrases.items()}
    label_sizes: dict[tuple[int, int], tuple[int, int]] = {
        pair: (max(map(_estimate_text_width, phrases)) + 6, _LINE_HEIGHT * len(phrases) + 4)
        for pair, phrases in edge_phrases.items()
    }
    node_widths = [_estimate_text_width(name) + 24 for name in legend.names]
    layout = compute_layout(node_widths, label_sizes, _DIAGRAM_SIZE)
    nodes = [{"object": object_indices[node], "rect": rect} for node, rect in layout.nodes.items()]
    edges = []
    for pair, edge in layout.edges.items():
        subject, target = (object_indices[node] for node in pair)
        relations = [relation_indices[subject, target, phrase] for phrase in edge_phrases[pair]]
        edges.append({"relations": relations} | _format_edge(edge))
    return {"size": layout.size, "nodes": nodes, "edges": edges, "note": " and ".join(legend.notes)}


def _format_edge(edge: Edge) -> dict[str, Any]:
    def format_points(points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)

    curves = "".join(f"C{format_points(curve[1:])}" for curve in edge.curves)
    path = f"M{format_points(edge.curves[0][:1])}{curves}"
    return {"path": path, "arrow": format_points(edge.arrow), "rect": edge.label}


def _estimate_text_width(text: str) -> int:
    characters = escape_control_characters(text)
    column_count = sum(1 + (east_asian_width(character) in "WF") for character in characters)
    return round(_CHARACTER_WIDTH * min(column_count, _MAX_CHARACTERS))
