"""A batch of graphs as flat arrays, so that NumPy is called once per batch, not per image."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary


class NameEncoder(dict[str, int]):
    """Maps names to vocabulary indices. Unknown names get indices from ``known_count`` up."""

    def __init__(self, names: Sequence[str], find_index: Callable[[str], int | None]) -> None:
        self.names = list(names)
        self.known_count = len(names)
        self._find_index = find_index

    def __missing__(self, name: str) -> int:
        index = self._find_index(name)
        if index is None:
            index = len(self.names)
            self.names.append(name)
        self[name] = index
        return index

    def encode_names(self, names: Iterable[str]) -> Ints:
        return np.fromiter(map(self.__getitem__, names), np.int64)


class TripletEncoder:
    """The name encoders for labels and predicates."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.labels = NameEncoder(vocabulary.objects, vocabulary.find_object)
        self.predicates = NameEncoder(vocabulary.predicates, vocabulary.find_predicate)

    def encode_triplets(self, subjects: Ints, predicates: Ints, objects: Ints) -> Ints:
        """Return one id per triplet, or -1 if any of its names is not in the vocabulary."""
        label_count, predicate_count = self.labels.known_count, self.predicates.known_count
        is_known = (np.maximum(subjects, objects) < label_count) & (predicates < predicate_count)
        ids = (subjects * label_count + objects) * predicate_count + predicates
        return np.where(is_known, ids, -1)


@dataclass(frozen=True)
class GraphTable:
    """N objects and R relations, grouped by image. A missing score is 1."""

    object_images: Ints  # (N,)
    labels: Ints  # (N,)
    boxes: Floats  # (N, 4)
    object_scores: Floats  # (N,)
    attributes: Sequence[tuple[str, ...]]  # (N,)
    relation_images: Ints  # (R,)
    pairs: Ints  # (R, 2): indices into the N objects
    predicates: Ints  # (R,)
    relation_scores: Floats  # (R,)
    triplet_ids: Ints  # (R,): from ``TripletEncoder.encode_triplets``


def _concatenate_scores(arrays: Iterable[Floats | None], counts: list[int]) -> Floats:
    return np.concatenate(
        [np.ones(n) if array is None else array for array, n in zip(arrays, counts, strict=True)]
    )


def build_table(
    graphs: Sequence[SceneGraph], encoder: TripletEncoder, image_indices: Ints | None = None
) -> GraphTable:
    """Flatten one or more graphs. ``image_indices`` defaults to their indices in ``graphs``."""
    if image_indices is None:
        image_indices = np.arange(len(graphs))
    object_counts = [len(graph.labels) for graph in graphs]
    relation_counts = [len(graph.predicates) for graph in graphs]
    labels = encoder.labels.encode_names(chain.from_iterable(g.labels for g in graphs))
    predicates = encoder.predicates.encode_names(chain.from_iterable(g.predicates for g in graphs))
    offsets = np.repeat(np.cumsum(object_counts) - object_counts, relation_counts)
    pairs = np.concatenate([g.pairs for g in graphs]) + offsets[:, None]
    return GraphTable(
        object_images=np.repeat(image_indices, object_counts),
        labels=labels,
        boxes=np.concatenate([g.boxes for g in graphs]),
        object_scores=_concatenate_scores((g.object_scores for g in graphs), object_counts),
        attributes=list(chain.from_iterable(g.attributes for g in graphs)),
        relation_images=np.repeat(image_indices, relation_counts),
        pairs=pairs,
        predicates=predicates,
        relation_scores=_concatenate_scores((g.relation_scores for g in graphs), relation_counts),
        triplet_ids=encoder.encode_triplets(labels[pairs[:, 0]], predicates, labels[pairs[:, 1]]),
    )
