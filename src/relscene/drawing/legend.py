"""The part of a graph that a visualization shows, with its names and colors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from relscene.structures.boxes import Floats, iou_matrix
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

MAX_RELATIONS = 30
MAX_OBJECTS = 40  # exceeded if the displayed relations have more objects
MAX_ATTRIBUTES = 3  # per object

# Adjacent colors differ in hue, and each is dark enough for white text.
PALETTE = (
    *("#2563eb", "#ea580c", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#b7860b", "#dc2626"),
    *("#0f766e", "#c026d3", "#5f8f0c", "#92400e", "#1e3a8a", "#64748b", "#9f1239", "#8b7be0"),
)


def describe_object(name: str, attributes: Sequence[str]) -> str:
    """Return ``name`` preceded by its attributes: "young, smiling woman.1"."""
    return f"{', '.join(attributes)} {name}" if attributes else name


@dataclass(frozen=True)
class Legend:
    """The N displayed objects, starting with those of the first relations."""

    names: list[str]
    attributes: list[list[str]]  # at most MAX_ATTRIBUTES each, then a marker such as "(+2 more)"
    colors: list[str]
    boxes: Floats  # (N, 4)
    phrases: dict[tuple[int, int], list[str]]  # by subject and object, best first
    notes: list[str]  # the truncated lists, such as "30 of 100 relations"

    @property
    def descriptions(self) -> list[str]:
        """Each object's name with its attributes."""
        return list(map(describe_object, self.names, self.attributes, strict=True))


def make_legend(graph: SceneGraph, *, boxes_only: bool = False) -> Legend:
    """Select the first relations, their objects, and then the best other objects.

    The graph's order is kept, because a prediction leads with its main action, not its top score.
    If relations are omitted, the other objects are omitted too, because they would appear
    isolated. ``boxes_only`` disables this, for a visualization without a diagram.
    """
    triplets = list(
        dict.fromkeys((s, o, get_predicate_phrase(p)) for s, p, o, _ in graph.relations)
    )
    top_triplets = triplets[:MAX_RELATIONS]

    related = [node for triplet in triplets for node in triplet[:2]]
    indices = list(dict.fromkeys(related[: 2 * len(top_triplets)]))
    if boxes_only or top_triplets == triplets:
        ordered = dict.fromkeys(related + _argsort_scores(graph.object_scores, len(graph.labels)))
        indices = list(ordered)[: max(len(indices), MAX_OBJECTS)]

    phrases: dict[tuple[int, int], list[str]] = {}
    for subject, target, phrase in top_triplets:
        phrases.setdefault((indices.index(subject), indices.index(target)), []).append(phrase)
    names = graph.node_names
    relation_count = len(triplets) + graph.omitted_relation_count
    counts = (len(top_triplets), relation_count, "relations"), (len(indices), len(names), "objects")
    return Legend(
        names=[names[index] for index in indices],
        attributes=[_truncate_attributes(graph.attributes[index]) for index in indices],
        colors=_assign_colors(graph.boxes[indices]),
        boxes=graph.boxes[indices],
        phrases=phrases,
        notes=[f"{count} of {total} {kind}" for count, total, kind in counts if count < total],
    )


def _truncate_attributes(attributes: Sequence[str]) -> list[str]:
    omitted_count = len(attributes) - MAX_ATTRIBUTES
    return [*attributes[:MAX_ATTRIBUTES], *[f"(+{omitted_count} more)"] * (omitted_count > 0)]


def _assign_colors(boxes: Floats) -> list[str]:
    """Assign the palette in order, then reuse the color whose boxes overlap the least."""
    indices: list[int] = []
    for ious in iou_matrix(boxes, boxes):
        # Reusing a color has a small cost, and overlapping a box of that color a large one.
        costs = np.bincount(indices, 0.01 + ious[: len(indices)], len(PALETTE))
        indices.append(int(costs.argmin()))
    return [PALETTE[index] for index in indices]


def make_matching_legends(graphs: Iterable[SceneGraph]) -> list[Legend]:
    """Return a legend per graph, with the same color for the same name in all of them."""
    legends, colors = [make_legend(graph) for graph in graphs], dict[str, str]()
    for legend in legends:
        for name, preferred in zip(legend.names, legend.colors, strict=True):
            unused = (color for color in (preferred, *PALETTE) if color not in colors.values())
            colors.setdefault(name, next(unused, preferred))
    return [replace(item, colors=[colors[name] for name in item.names]) for item in legends]


def _argsort_scores(scores: Floats | None, count: int) -> list[int]:
    return list(range(count)) if scores is None else np.argsort(-scores, kind="stable").tolist()
