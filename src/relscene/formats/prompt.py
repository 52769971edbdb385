"""A compact text form of a graph, for the prompt of a language model."""

import re
from collections import Counter
from collections.abc import Iterable

from relscene.markup import escape_control_characters
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

_PLAIN_WORDS = re.compile(r"\w+([ '-]\w+)*")


def to_prompt(graph: SceneGraph, *, boxes: bool = True, scores: bool = False) -> str:
    """Return a line of objects and a line of relations. Only repeated labels are numbered."""
    counts = Counter(graph.labels)
    names = [
        _quote_name(label) + name.removeprefix(label) * (counts[label] > 1)
        for label, name in zip(graph.labels, graph.node_names, strict=True)
    ]

    def format_score(score: float | None) -> str:
        return f" ({score:.2f})" if scores and score is not None else ""

    objects = [
        name
        + (f" ({join_names(item.attributes)})" if item.attributes else "")
        + (f" [{','.join(str(round(value)) for value in item.box)}]" if boxes else "")
        + format_score(item.score)
        for name, item in zip(names, graph.objects, strict=True)
    ]
    relations = [
        f"{names[subject]} {_quote_name(get_predicate_phrase(predicate))} {names[target]}"
        + format_score(score)
        for subject, predicate, target, score in graph.relations
    ]
    size = f" of {graph.width}x{graph.height}" if graph.width and graph.height else ""
    box_format = f" [x1,y1,x2,y2 in pixels{size}]" if boxes and objects else ""
    return (
        f"Objects{box_format}: {'; '.join(objects) or 'none'}\n"
        f"Relations: {'; '.join(relations) or 'none'}"
    )


def join_names(names: Iterable[str]) -> str:
    """Join ``names`` with commas, quoting any that contains a delimiter."""
    return ", ".join(map(_quote_name, names))


def _quote_name(name: str) -> str:
    """Quote ``name`` unless it consists of plain words, so that it cannot be read as syntax."""
    if _PLAIN_WORDS.fullmatch(name):
        return name
    return '"' + escape_control_characters(name.replace("\\", "\\\\").replace('"', '\\"')) + '"'
