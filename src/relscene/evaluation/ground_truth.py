"""The ground truth, indexed for matching."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from relscene.datasets import Dataset
from relscene.datasets.geometry import find_image_header
from relscene.errors import DataError, ImageError
from relscene.evaluation.graph_table import TripletEncoder, build_table
from relscene.evaluation.matching import TargetIndex
from relscene.formats.image import ImageHeader, read_header
from relscene.structures.boxes import Ints, Mask
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary

type Graphs = Dataset | Iterable[SceneGraph]
type TripletNames = tuple[str, str, str]  # subject, predicate, object


def count_triplets(graphs: Graphs) -> Counter[TripletNames]:
    """Count the occurrences of each triplet of names."""
    return Counter(
        (graph.labels[subject], predicate, graph.labels[target])
        for graph in (graphs.graphs if isinstance(graphs, Dataset) else graphs)
        for (subject, target), predicate in zip(graph.pairs.tolist(), graph.predicates, strict=True)
    )


def rescale_unless_rotated(graph: SceneGraph, width: int, height: int) -> SceneGraph:
    """Rescale ``graph``, unless its size is transposed, which indicates an EXIF rotation."""
    return graph if (graph.height, graph.width) == (width, height) else graph.rescale(width, height)


class GroundTruth:
    """``graphs`` holds the images that have a relation. Only display metrics use the others."""

    def __init__(self, graphs: Graphs, vocabulary: Vocabulary | None) -> None:
        self.source, self.directory, self._dataset = "the truth", Path(), None
        if isinstance(graphs, Dataset):
            self.source, self.directory = str(graphs.path), graphs.path.parent
            self._dataset, vocabulary = graphs, vocabulary or graphs.vocabulary
        all_graphs = list(graphs.graphs if isinstance(graphs, Dataset) else graphs)
        self.graphs = [graph for graph in all_graphs if graph.predicates]
        if not self.graphs:
            raise DataError(f"{self.source}: no image has a relation, so there is nothing to score")
        # Scored images come first, so that their indices are also valid for ``graphs``.
        self.images = [g.image for g in sorted(all_graphs, key=lambda g: not g.predicates)]
        self.has_vocabulary = vocabulary is not None
        self.vocabulary = self._build_vocabulary(vocabulary)
        self.encoder = TripletEncoder(self.vocabulary)
        self.table = table = build_table(self.graphs, self.encoder)
        self.has_attributes = any(table.attributes)
        self.object_index = TargetIndex(table.object_images, table.labels)
        self.relation_index = TargetIndex(table.relation_images, table.triplet_ids)
        predicate_count = len(self.vocabulary.predicates)
        self.predicate_counts = np.bincount(table.predicates, minlength=predicate_count)
        self._offsets = np.searchsorted(table.relation_images, np.arange(len(self.graphs) + 1))

    def _build_vocabulary(self, declared: Vocabulary | None) -> Vocabulary:
        labels = sorted(set(chain.from_iterable(g.labels for g in self.graphs)))
        predicates = sorted(set(chain.from_iterable(g.predicates for g in self.graphs)))
        if declared is None:
            return Vocabulary(labels, predicates)
        for name in predicates:
            if declared.find_predicate(name) is None:
                image = next(g.image for g in self.graphs if name in g.predicates)
                raise DataError(
                    f"{self.source}: {image} has the predicate {name!r}, which is not in the "
                    "vocabulary; pass the vocabulary of this data set"
                )
        # No metric divides by the label count, so undeclared labels can be appended.
        extra_labels = [name for name in labels if declared.find_object(name) is None]
        return Vocabulary([*declared.objects, *extra_labels], declared.predicates)

    def read_image_size(self, image_index: int) -> tuple[int, int] | None:
        """Return the recorded size, else the size of the image file, else None."""
        graph = self.graphs[image_index]
        if graph.width and graph.height:
            return graph.width, graph.height
        if self._dataset is not None:
            with suppress(ImageError):
                header = read_header(self._dataset.photo(graph))
                return header.width, header.height
        return None

    def resolve_header(self, image_index: int, header: ImageHeader | None) -> ImageHeader:
        """Return the header that scales a prediction without a size to a true image's frame.

        ``header`` is that of the file that the prediction names, if it exists.
        """
        graph, size = self.graphs[image_index], self.read_image_size(image_index)
        if self._dataset is not None:
            header = header or find_image_header([self._dataset.photo(graph)])
        if header and not (size == (header.height, header.width) and header.width != header.height):
            return header
        if size is None:
            raise DataError(
                f"{self.source}: {graph.image} has no recorded size and no image file, which the "
                "boxes of the predictions need; give --images"
            )
        return ImageHeader(*size, orientation=1)

    def get_relation_slice(self, image_index: int) -> slice:
        """Return the rows of ``table`` that hold an image's relations."""
        return slice(self._offsets[image_index], self._offsets[image_index + 1])

    def build_triplet_mask(self, triplets: Iterable[TripletNames]) -> Mask:
        """Return which relations have one of ``triplets`` as their names."""
        subjects, predicates, objects = list(zip(*triplets, strict=True)) or ((), (), ())
        triplet_ids = self.encoder.encode_triplets(
            self.encoder.labels.encode_names(subjects),
            self.encoder.predicates.encode_names(predicates),
            self.encoder.labels.encode_names(objects),
        )
        return np.isin(self.table.triplet_ids, triplet_ids)

    def count_predicates(self, triplets: Counter[TripletNames]) -> Ints:
        """Count the occurrences of each predicate of the vocabulary in ``triplets``."""
        indices = self.encoder.predicates.encode_names(triplet[1] for triplet in triplets)
        size = len(self.predicate_counts)
        return np.bincount(indices, list(triplets.values()), minlength=size)[:size].astype(np.int64)

    def compute_digest(self, *extra: object) -> str:
        """Hash the ground truth, its order and ``extra``, which paired reports must share."""
        metadata = self.images, self.vocabulary, self.has_vocabulary, self.table.attributes, extra
        digest = hashlib.sha256(repr(metadata).encode())
        for array in (self.table.boxes, self.table.pairs, self.table.triplet_ids):
            digest.update(array.tobytes())
        return digest.hexdigest()
