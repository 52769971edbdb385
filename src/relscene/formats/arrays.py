"""A graph as the input arrays of a graph neural network, with PyTorch Geometric's names."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from relscene.errors import DataError
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary


class GraphArrays(NamedTuple):
    """N objects, R relations and A attribute names, as writable int64 and float32 copies."""

    edge_index: Ints  # (2, R): subjects, then objects
    edge_type: Ints  # (R,): indices into predicate_names
    edge_score: Floats | None  # (R,)
    node_type: Ints  # (N,): indices into object_names
    node_score: Floats | None  # (N,)
    boxes: Floats  # (N, 4)
    object_names: tuple[str, ...]
    predicate_names: tuple[str, ...]
    node_attributes: Floats  # (N, A): multi-hot over attribute_names
    attribute_names: tuple[str, ...]


def to_arrays(
    graph: SceneGraph,
    vocabulary: Vocabulary | None = None,
    attribute_names: Iterable[str] | None = None,
) -> GraphArrays:
    """Convert ``graph`` to edge-index arrays.

    Pass ``vocabulary`` and ``attribute_names`` to get the same indices for every graph. Each
    defaults to the graph's own names in alphabetical order.
    """
    names = vocabulary or Vocabulary(sorted(set(graph.labels)), sorted(set(graph.predicates)))
    attributes = list(chain.from_iterable(graph.attributes))
    attribute_names = tuple(sorted(set(attributes)) if attribute_names is None else attribute_names)
    column_by_name = {name: column for column, name in enumerate(attribute_names)}
    rows = [row for row, row_names in enumerate(graph.attributes) for _ in row_names]
    node_attributes = np.zeros((len(graph.labels), len(attribute_names)), np.float32)
    node_attributes[rows, _encode_names(attributes, column_by_name.get, "attribute")] = 1
    return GraphArrays(
        edge_index=np.array(graph.pairs.T, np.int64, order="C"),
        edge_type=_encode_names(graph.predicates, names.find_predicate, "predicate"),
        edge_score=_to_float32(graph.relation_scores),
        node_type=_encode_names(graph.labels, names.find_object, "label"),
        node_score=_to_float32(graph.object_scores),
        boxes=graph.boxes.astype(np.float32),
        object_names=names.objects,
        predicate_names=names.predicates,
        node_attributes=node_attributes,
        attribute_names=attribute_names,
    )


def _encode_names(names: Sequence[str], find_index: Callable[[str], int | None], kind: str) -> Ints:
    indices = [find_index(name) for name in names]
    if None in indices:
        raise DataError(f"the vocabulary lacks the {kind} {names[indices.index(None)]!r}")
    return np.array(indices, np.int64)


def _to_float32(scores: Floats | None) -> Floats | None:
    return None if scores is None else scores.astype(np.float32)
