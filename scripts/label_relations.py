"""Add the default model's relations to graph files in VRD's names, as model-labeled ones.

    python scripts/label_relations.py OUTPUT_DIRECTORY GRAPH_FILE ...

Each predicted triplet is drawn with a probability proportional to its score, as an annotator would
label it. Files that exist are kept.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from cached_features import iterate_feature_batches
from closed_names import keep_known_relations
from labeling import label_files
from torch.utils._pytree import tree_map

from relscene import SceneGraph
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.inference.label_space import LabelSpaceFactory
from relscene.models.registry import load_model
from relscene.structures.predictions import Predictions

# A score is the probability of a label, and annotators omit most true relations.
PROBABILITY_SCALE = 2.5


@torch.no_grad()
def predict_images(
    graphs: Sequence[SceneGraph],
) -> Iterator[tuple[Sequence[str], Sequence[str], Predictions[np.ndarray]]]:
    """Yield the names and the default model's predictions in them, for each graph's image."""
    checkpoint = read_checkpoint(find_checkpoint("default"))
    factory, model = LabelSpaceFactory(checkpoint, None), load_model(checkpoint)
    objects, predicates = model.config.names.native_objects, model.config.names.native_predicates
    names = factory.default_names.override(objects, predicates, None)
    text = tree_map(torch.from_numpy, factory.get_label_space(names).text)
    for features in iterate_feature_batches([Path(graph.image) for graph in graphs]):
        for fields in zip(*model.predict_from_features(features, text), strict=True):
            yield objects, predicates, Predictions(*(field.numpy() for field in fields))


def add_relations(
    graph: SceneGraph,
    objects: Sequence[str],
    predicates: Sequence[str],
    found: Predictions[np.ndarray],
    rng: np.random.Generator,
) -> SceneGraph:
    """Return the annotated and the drawn relations, with only the objects that they join."""
    pair_scores = found.ranking_scores[found.pair_indices].prod(axis=1) * (found.triplet_scores > 0)
    scores = pair_scores[:, None] * found.predicate_scores[:, : len(predicates)]
    rows, columns = np.nonzero(rng.random(scores.shape) < PROBABILITY_SCALE * scores)
    graph = keep_known_relations(graph)
    merged = SceneGraph(
        [*graph.labels, *(objects[index] for index in found.label_indices)],
        np.vstack([graph.boxes, (found.boxes * ([graph.width, graph.height] * 2)).round(1)]),
        np.vstack([graph.pairs, found.pair_indices[rows] + len(graph.labels)]),
        [*graph.predicates, *(predicates[column] for column in columns)],
        image=graph.image,
        width=graph.width,
        height=graph.height,
    )
    return merged.keep_objects(np.isin(np.arange(len(merged.labels)), merged.pairs))


def label_graphs(graphs: Sequence[SceneGraph], *, is_coco: bool) -> Iterator[SceneGraph]:
    rng = np.random.default_rng(0)
    for graph, prediction in zip(graphs, predict_images(graphs), strict=True):
        yield add_relations(graph, *prediction, rng)


if __name__ == "__main__":
    label_files(label_graphs, Path(sys.argv[1]), map(Path, sys.argv[2:]))
