"""Caller-supplied objects: boxes with or without labels, or a ``supervision.Detections``."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relscene.checkpoints.format import Checkpoint
from relscene.checkpoints.hub import Pretrained
from relscene.errors import DataError
from relscene.inference.postprocessing import get_box_scale
from relscene.inference.text_encoder import LabelEncoder
from relscene.structures.boxes import Floats, Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import InputObjects
from relscene.text.label_matching import LabelMatcher
from relscene.text.name_tables import NameTableBuilder

MAX_BOXES = 1000
# An object name substitutes for an unknown label if their embeddings are at least this similar.
_MIN_COSINE_SIMILARITY = 0.5
_MIN_SCORE = 1e-12  # 0 marks padding


@runtime_checkable
class Detections(Protocol):
    """The fields read from a ``supervision.Detections``; that library need not be installed."""

    xyxy: Any
    confidence: Any
    data: Any


type Boxes = ArrayLike | Detections


def parse_objects(
    empty_graph: SceneGraph, boxes: Boxes, labels: Iterable[str] | None
) -> tuple[SceneGraph, bool]:
    """Validate the objects against the image. Return their graph and whether they have labels.

    ``labels`` take precedence over a detector's class names.
    """
    scores = None
    if isinstance(boxes, Detections):
        if labels is None and "class_name" in boxes.data:
            labels = _convert_to_list(boxes.data["class_name"])
        boxes, scores = boxes.xyxy, boxes.confidence
    if not isinstance(rows := _convert_to_list(boxes), Iterable):
        raise DataError(f"boxes must be a list of [x1, y1, x2, y2], not {rows!r}")
    if (count := len(rows := list(rows))) > MAX_BOXES:
        raise DataError(f"{count:,} boxes exceed the limit of {MAX_BOXES:,} per image")
    names = ["?"] * count if labels is None else labels
    if isinstance(names, Sized) and not isinstance(names, str) and len(names) != count:
        raise DataError(f"there are {len(names)} labels for {count} boxes")
    scores = np.ones(count) if scores is None else scores
    graph = empty_graph.replace(labels=names, boxes=rows, object_scores=scores)
    scores = np.asarray(graph.object_scores)
    for row in np.flatnonzero((scores < 0) | (scores > 1)):
        raise DataError(f"object {row}: its confidence must be from 0 to 1, not {scores[row]:g}")
    image = f"{graph.image or 'the image'} ({graph.width} x {graph.height})"
    size = get_box_scale(graph)[:2]
    if count and np.abs(graph.boxes).max() <= 1.01 and size.min() > 8:
        raise DataError(f"the boxes lie in 0..1, but must be in pixels of {image}")
    for row, _ in np.argwhere((graph.boxes[:, :2] > size) | (graph.boxes[:, 2:] < 0)):
        raise DataError(f"object {row}: box {graph.boxes[row].tolist()} lies outside {image}")
    return graph, labels is not None


def build_input_objects(graph: SceneGraph, pairs: Ints) -> InputObjects[NDArray[Any]]:
    """Return the graph's objects as a model's input, without labels or a batch axis."""
    boxes = (graph.boxes / get_box_scale(graph)).clip(0, 1).astype(np.float32)
    return InputObjects(boxes, np.asarray(graph.object_scores, np.float32).clip(_MIN_SCORE), pairs)


class LabelEmbedder:
    """Maps supplied labels, which may be any words, to a model's object names and embeddings."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        get_encoder: Callable[[Pretrained], LabelEncoder],
        table_builder: NameTableBuilder | None,
    ) -> None:
        self._table_builder = table_builder
        self._vocabulary, self._matcher = checkpoint.vocabulary, None
        self._input_table = self._encode_input = None
        table = checkpoint.metadata.matching_table
        if table and table.encoder:
            self._encode_label = get_encoder(table.encoder)
            self._matching_table = checkpoint.tensors[table.tensor_name].astype(np.float32)
            self._matcher = LabelMatcher(
                self._vocabulary.objects, self._encode_label, self._matching_table
            )
        if table := checkpoint.metadata.input_table:
            self._input_table = checkpoint.tensors[table.tensor_name].astype(np.float32)
            self._encode_input = get_encoder(table.encoder) if table.encoder else None

    def add_labels(
        self, objects: InputObjects[NDArray[Any]], labels: Sequence[str]
    ) -> InputObjects[NDArray[Any]]:
        """Return ``objects`` with the indices and embeddings of ``labels``."""
        if builder := self._table_builder:  # an open-vocabulary model reads only the embeddings
            return objects._replace(
                label_indices=np.zeros(len(labels), np.int64),
                label_embeddings=builder.embed_labels(labels),
            )
        indices, embeddings = zip(*map(self._match_label, labels), strict=True)
        vectors = None if self._input_table is None else np.array(embeddings, np.float32)
        return objects._replace(label_indices=np.array(indices, np.int64), label_embeddings=vectors)

    def _match_label(self, label: str) -> tuple[int, Floats | None]:
        """Return the index of the nearest object name or -1, and the label's input embedding."""
        table, index = self._input_table, self._vocabulary.find_object(label)
        if index is not None:
            return index, None if table is None else table[index]
        nearest_index, index, weight = 0, -1, 0.0
        if self._matcher:
            vector = self._encode_label([label])[0]
            # einsum avoids BLAS, whose idle threads spin and slow down the next graph.
            similarities = np.einsum("cd,d->c", self._matching_table, vector)
            nearest_index = int(similarities.argmax())
            if matches := self._matcher.find_nearest(label):
                index, weight = matches[0]
            elif similarities[nearest_index] >= _MIN_COSINE_SIMILARITY:
                index = nearest_index
        if table is None:
            return index, None
        embedding = self._encode_input([label])[0] if self._encode_input else table[nearest_index]
        # The head knows "person" far better than "woman", so the embedding moves toward the match.
        embedding = weight * table[index] + (1 - weight) * embedding
        return index, embedding / np.linalg.norm(embedding) if weight else embedding


def _convert_to_list(values: Any) -> Any:
    """Return the values of an array or a tensor on any device as lists."""
    return values.tolist() if hasattr(values, "tolist") else values
