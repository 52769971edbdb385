"""Matches a noun or a triplet with SSAS's attention maps, of G x G cells."""

from collections.abc import Callable
from itertools import product

import numpy as np

from relscene.inference.backends import Arrays
from relscene.inference.postprocessing import PostProcessConfig
from relscene.inference.referring.triplet_query import TripletQuery
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph
from relscene.structures.matches import Match, scale_box
from relscene.structures.vocabulary import Vocabulary

# SSAS attends somewhere for most queries, so only a peak near 1 indicates a region.
_MIN_RELATIVE_ATTENTION, _PEAK_EXPONENT = 0.5, 10
# Of the named classes' geometric mean presence. On held-out training images, the default threshold
# then rejects over 90% of the queries for two absent classes.
_PRESENCE_EXPONENT = 1.25


def match_attention(
    empty_graph: SceneGraph,
    attend: Callable[[list[int]], Arrays],
    vocabulary: Vocabulary,
    query: TripletQuery,
    config: PostProcessConfig,
) -> list[Match]:
    """Return each region of the subject's attention map paired with each of the object's."""
    part_names = vocabulary.objects, vocabulary.predicates, vocabulary.objects
    parts = list(zip(query[:3], part_names, strict=True))
    indices = [len(names) if weights is None else int(weights.argmax()) for weights, names in parts]
    subject, predicate, target = ((*p[1], "?")[i] for p, i in zip(parts, indices, strict=True))
    outputs = attend(indices)
    maps, steps, shifts = (outputs[name][0] for name in ("maps", "steps", "shifts"))
    subject_map, object_map = scaled = maps / maps.max(axis=(1, 2), keepdims=True).clip(min=1e-9)
    is_named, presence = np.array([query.subject is not None, query.object is not None]), 1.0
    if "presence" in outputs and is_named.any():  # it replaces the peaks as the evidence
        maps, probabilities = scaled, outputs["presence"][0, is_named]
        presence = float(probabilities.prod() ** (_PRESENCE_EXPONENT / len(probabilities)))
    if query.has_relation:
        matches = [
            Match(
                *(subject, predicate, target),
                *(scale_box(subject_box, empty_graph), scale_box(object_box, empty_graph)),
                round(presence * subject_score * object_score, 5),
                *(subject_map, object_map, steps, shifts),
            )
            for (subject_box, subject_score), (object_box, object_score) in product(
                *map(_find_regions, maps)
            )
        ]
    else:
        matches = [
            Match(
                *(subject, None, None, scale_box(box, empty_graph), None),
                *(round(presence * score, 5), subject_map),
            )
            for box, score in _find_regions(maps[0])
        ]
    matches = [match for match in matches if match.score >= config.threshold]
    return sorted(matches, key=lambda match: -match.score)[: config.top]


def _find_regions(attention: Floats) -> list[tuple[Floats, float]]:
    """Return the normalized box and the score of each connected region of a map (G, G)."""
    is_attended = attention > _MIN_RELATIVE_ATTENTION * attention.max()
    unvisited, regions = {(y, x) for y, x in np.argwhere(is_attended).tolist()}, []
    while unvisited:
        unvisited.remove(seed := min(unvisited))
        cells = [seed]
        for y, x in cells:  # flood fill with 4-connectivity
            neighbors = unvisited & {(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)}
            unvisited -= neighbors
            cells.extend(neighbors)
        rows, columns = np.array(cells).T
        box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        regions.append(
            (box / len(attention), float(attention[rows, columns].max()) ** _PEAK_EXPONENT)
        )
    return regions
