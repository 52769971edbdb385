"""Graphs in Graphviz's DOT language, with the colors of ``relscene.draw``."""

from collections.abc import Iterable, Iterator

from relscene.drawing.legend import describe_object, make_legend
from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

_HEADER = """digraph scene {
  graph [rankdir=LR, fontname=Helvetica];
  node [shape=box, style="rounded,filled", penwidth=0, fontcolor=white, fontname=Helvetica];
  edge [fontname=Helvetica, fontsize=12];
"""
_DEFAULT_COLOR = "#6b7280"  # for objects that ``relscene.draw`` would omit
# Graphviz interprets backslashes and HTML entities inside a quoted label.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(graphs: SceneGraph | Iterable[SceneGraph]) -> str:
    """Return a digraph with all objects and relations. Several graphs become titled clusters."""
    if isinstance(graphs, SceneGraph):
        return "".join(generate_dot_lines([graphs], titled=False))
    return "".join(generate_dot_lines(graphs, titled=True))


def generate_dot_lines(graphs: Iterable[SceneGraph], *, titled: bool) -> Iterator[str]:
    """Yield the document's lines."""
    yield _HEADER
    for index, graph in enumerate(graphs):
        if titled:
            yield f"  subgraph cluster_{index} {{\n    label={_quote_string(graph.image or '')};\n"
        for statement in _format_statements(graph, f"n{index}_"):
            yield f"{'  ' * (1 + titled)}{statement};\n"
        if titled:
            yield "  }\n"
    yield "}\n"


def _format_statements(graph: SceneGraph, prefix: str) -> Iterator[str]:
    legend, names = make_legend(graph, boxes_only=True), graph.node_names
    color_by_name = dict(zip(legend.names, legend.colors, strict=True))
    colors = [_quote_string(color_by_name.get(name, _DEFAULT_COLOR)) for name in names]
    if not names:  # Graphviz omits an empty cluster, including its title
        yield f'{prefix}0 [label="nothing found", style="", fontcolor="{_DEFAULT_COLOR}"]'
    for node, name in enumerate(names):
        label = _quote_string(describe_object(name, graph.attributes[node]))
        yield f"{prefix}{node} [label={label}, fillcolor={colors[node]}]"
    for subject, predicate, target, _ in graph.relations:
        style = f"label={_quote_string(get_predicate_phrase(predicate))}, color={colors[subject]}"
        yield f"{prefix}{subject} -> {prefix}{target} [{style}]"


def _quote_string(text: str) -> str:
    return f'"{escape_control_characters(text).translate(_ESCAPES)}"'
