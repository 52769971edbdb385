"""Add the dense detector's objects to the converted graph files, as model-labeled ones.

    python scripts/label_objects.py OUTPUT_DIRECTORY GRAPH_FILE ...

Annotators label few of an image's objects. Each graph gets the detections that it lacks,
with scores under 1. Files that exist are kept.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from cached_features import iterate_feature_batches
from labeling import label_files

from relscene import SceneGraph
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.models.coco import COCO_CLASSES
from relscene.models.registry import load_model
from relscene.structures.boxes import iou_matrix
from relscene.structures.graph import SceneObject
from relscene.text.lexicon import load_lexicon

OBJECTS = load_lexicon().objects
COCO_NAMES = set(map(OBJECTS.find_name, COCO_CLASSES.values()))
MIN_SCORE = 0.3  # the score is a soft target, so uncertain objects help too
MIN_GROUND_SCORE = 0.7  # the detector calls any ground a street or a road


def is_same_kind(detected_label: str, label: str) -> bool:
    """Any two garments or backgrounds count, since the detector has few names for them."""
    entry = OBJECTS.entries[OBJECTS.find_name(detected_label) or ""]
    names = OBJECTS.find_covered_names(label)
    if names and entry.category in ("background", "clothing"):
        return OBJECTS.entries[names[0]].category == entry.category
    return not set(names).isdisjoint(OBJECTS.find_covered_names(entry.family))


def add_objects(
    graph: SceneGraph, detections: Iterable[SceneObject], *, is_coco: bool
) -> SceneGraph:
    """Append the detections that no annotated or better box already covers."""
    labels, boxes = list(graph.labels), graph.boxes.tolist()
    scores = [1.0] * len(labels) if graph.object_scores is None else graph.object_scores.tolist()
    for label, box, score in sorted(detections, key=lambda detection: -detection[2]):
        if is_coco and OBJECTS.find_name(label) in COCO_NAMES:
            continue  # COCO labels its own classes exhaustively
        if score >= (MIN_GROUND_SCORE if label in ("street", "road") else MIN_SCORE):
            iou = iou_matrix(np.array([box]), np.reshape(boxes, (-1, 4)))[0]
            if (iou <= [0.35 if is_same_kind(label, other) else 0.7 for other in labels]).all():
                labels.append(label)
                boxes.append(box)
                scores.append(round(min(score, 0.99), 3))
    attributes = [*graph.attributes, *[()] * (len(labels) - len(graph.labels))]
    return graph.replace(labels=labels, boxes=boxes, object_scores=scores, attributes=attributes)


@torch.no_grad()
def label_graphs(graphs: Sequence[SceneGraph], *, is_coco: bool) -> Iterator[SceneGraph]:
    """Yield each graph with the objects that are detected in its image."""
    model, remaining = load_model(read_checkpoint(find_checkpoint("easg-dense"))), iter(graphs)
    for features in iterate_feature_batches([Path(graph.image) for graph in graphs]):
        fields = (field.numpy() for field in model.detector.detect_objects(features)[:3])
        for boxes, probabilities, scores in zip(*fields, strict=True):
            graph = next(remaining)
            labels = [model.vocabulary.objects[index] for index in probabilities.argmax(axis=1)]
            pixel_boxes = (boxes.clip(0, 1) * ([graph.width, graph.height] * 2)).round(1)
            detected = SceneGraph(labels, pixel_boxes, object_scores=scores)
            yield add_objects(graph, detected.objects, is_coco=is_coco)


if __name__ == "__main__":
    label_files(label_graphs, Path(sys.argv[1]), map(Path, sys.argv[2:]))
