"""``SceneGraph.merge_duplicates`` on a table, which avoids rebuilding and validating each graph."""

from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from relscene.evaluation.graph_table import GraphTable
from relscene.evaluation.protocols import MERGE_IOU
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Ints
from relscene.structures.graph import merge_attributes

MAX_MERGED_BOXES = 3_000  # merging is quadratic in the boxes of an image


def find_clusters(table: GraphTable) -> Ints:
    """Return, for each object, the index of the object that it merges into, or its own."""
    clusters = np.arange(len(table.labels))
    boundaries = np.flatnonzero(np.diff(table.object_images, prepend=-1, append=-1))
    for start, stop in pairwise(boundaries.tolist()):
        is_duplicate = box_ops.build_duplicate_matrix(
            table.boxes[start:stop], table.labels[start:stop], MERGE_IOU
        )
        # NMS is a Python loop, so it receives only the boxes that have a duplicate.
        if len(indices := np.flatnonzero(is_duplicate.sum(axis=1) > 1)):
            rows, conflicts = start + indices, is_duplicate[indices][:, indices]
            clusters[rows] = rows[box_ops.assign_nms_clusters(conflicts, table.object_scores[rows])]
    return clusters


def merge_duplicates(table: GraphTable) -> GraphTable:
    """Keep the best object of each cluster, with the relations and attributes of all members."""
    clusters = find_clusters(table)
    keep = clusters == np.arange(len(clusters))
    attributes = merge_attributes(table.attributes, clusters, table.object_scores)
    return replace(
        table,
        object_images=table.object_images[keep],
        labels=table.labels[keep],
        boxes=table.boxes[keep],
        object_scores=table.object_scores[keep],
        attributes=list(compress(attributes, keep.tolist())),
        pairs=(np.cumsum(keep) - 1)[clusters[table.pairs]],
    )
