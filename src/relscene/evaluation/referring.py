"""Referring relationships, scored as in Krishna et al. 2018: masks on a 14 x 14 grid.

Shapes: Q queries, G cells per side.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from relscene.errors import DataError
from relscene.evaluation.ground_truth import TripletNames, rescale_unless_rotated
from relscene.formats.image import read_header
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Mask
from relscene.structures.graph import SceneGraph
from relscene.structures.matches import Match

TASK, GRID = "refer", 14
_ROLES, _ATTENTION_THRESHOLD, _EPSILON = ("subject", "object"), 0.5, 1e-7


class ReferringModel(Protocol):
    """The model interface that the referring evaluation requires."""

    def refer_many(
        self, image: Path, queries: Iterable[TripletNames], /, *, top: int, threshold: float
    ) -> Sequence[Sequence[Match]]:
        """Return each query's matches, best first."""


class Queries(NamedTuple):
    """The distinct triplets of a graph, each with the union of the masks of its instances."""

    triples: list[TripletNames]
    masks: Mask  # (Q, 2, G, G): subject, then object


def build_queries(graph: SceneGraph, grid: int = GRID) -> Queries:
    """Return the queries of a graph with normalized boxes."""
    object_masks, labels = box_ops.grid_masks(graph.boxes, grid), graph.labels
    masks: dict[TripletNames, Mask] = {}
    for subject, predicate, target, _ in graph.relations:
        triplet = labels[subject], predicate, labels[target]
        masks[triplet] = masks.get(triplet, False) | object_masks[[subject, target]]
    return Queries(list(masks), np.array(list(masks.values()), bool).reshape(-1, 2, grid, grid))


def score_queries(
    graph: SceneGraph, predict_maps: Callable[[list[TripletNames]], Floats]
) -> Floats:
    """Return (Q, 3, 2): each role's IoU, its KL, and whether its class has several instances.

    ``graph`` has normalized boxes, and ``predict_maps`` returns (Q, 2, G, G).
    """
    triplets, true_masks = build_queries(graph)
    maps, axes = predict_maps(triplets).astype(np.float64), (2, 3)
    masks = maps > _ATTENTION_THRESHOLD
    iou = (masks & true_masks).sum(axes) / ((masks | true_masks).sum(axes) + _EPSILON)
    p, q = (array / (array.sum(axes, keepdims=True) + _EPSILON) for array in (true_masks, maps))
    kl = (p * np.log(_EPSILON + p / (_EPSILON + q))).sum(axes)
    labels = graph.merge_duplicates().labels
    is_ambiguous = [[labels.count(s) > 1, labels.count(o) > 1] for s, _, o in triplets]
    return np.stack([iou, kl, np.reshape(is_ambiguous, (-1, 2))], axis=1)


def build_maps(results: Sequence[Sequence[Match]], box_scale: Floats) -> Floats:
    """Return (Q, 2, G, G): the best match's attention maps or box masks, or zeros without one."""
    maps = np.zeros((len(results), 2, GRID, GRID))
    for row, best in ((row, matches[0]) for row, matches in enumerate(results) if matches):
        if best.subject_map is not None and len(best.subject_map) == GRID:
            maps[row] = best.subject_map, best.object_map
        else:
            boxes = np.array([best.subject_box, best.object_box]) / box_scale
            maps[row] = box_ops.grid_masks(boxes, GRID)
    return maps


def score_image(model: ReferringModel | None, path: Path, truth: SceneGraph) -> Floats:
    """Apply ``score_queries`` to a graph in pixels. If ``model`` is None, no query has a match."""
    size = truth.boxes[:, 2:].max(axis=0, initial=1)
    if model is not None:
        header = read_header(path)
        size = np.array([header.width, header.height])
        truth = rescale_unless_rotated(truth, header.width, header.height)
    box_scale = np.tile(size, 2).astype(np.float64)

    def predict_maps(triplets: list[TripletNames]) -> Floats:
        if model is None:
            return build_maps([[]] * len(triplets), box_scale)
        return build_maps(model.refer_many(path, triplets, top=1, threshold=0), box_scale)

    return score_queries(truth.replace(boxes=truth.boxes / box_scale), predict_maps)


@dataclass(frozen=True)
class ReferReport:
    """Means over the queries. IoU is in percent, and KL in nats."""

    images: int
    queries: dict[str, int]
    metrics: dict[str, float]

    @classmethod
    def from_scores(cls, image_scores: Sequence[Floats]) -> ReferReport:
        """Aggregate the ``score_queries`` result of each image."""
        if not any(map(len, image_scores)):
            raise DataError("the truth has no relations to use as queries")
        iou, kl, is_ambiguous = np.concatenate(image_scores).transpose(1, 2, 0)
        queries, metrics = {"all": iou.shape[1]}, dict[str, float]()
        for row, role in enumerate(_ROLES):
            metrics |= {f"{role}-IoU": 100 * iou[row].mean(), f"{role}-KL": kl[row].mean()}
            queries[f"several-{role}s"] = int(is_ambiguous[row].sum())
            if is_ambiguous[row].any():
                mean_iou = np.average(iou[row], weights=is_ambiguous[row])
                metrics[f"several-{role}s-IoU"] = 100 * mean_iou
        return cls(len(image_scores), queries, {n: float(value) for n, value in metrics.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the record that ``evaluate --json`` prints."""
        return {"protocol": f"{GRID}x{GRID}", "task": TASK} | vars(self)

    def __str__(self) -> str:
        def format_row(title: str, template: str) -> str:
            values = (self.metrics.get(template.format(role)) for role in _ROLES)
            cells = ("-".rjust(9) if value is None else f"{value:9.1f}" for value in values)
            return f"{title:<42}{''.join(cells)}"

        counts = " and ".join(f"{self.queries[f'several-{role}s']:,}" for role in _ROLES)
        return "\n".join(
            [
                f"Referring relationships on a {GRID} x {GRID} grid: "
                f"{self.queries['all']:,} queries, {self.images:,} images\n",
                f"{'':<42}  subject   object",
                format_row("Mean IoU, %", "{}-IoU"),
                format_row(f"  with several of the class ({counts})", "several-{}s-IoU"),
                format_row("KL", "{}-KL"),
            ]
        )
