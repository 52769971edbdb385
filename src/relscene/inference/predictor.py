"""Runs a session on detected, externally detected or supplied objects."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from relscene.checkpoints.format import Checkpoint
from relscene.errors import UsageError
from relscene.formats.image import ImageSource
from relscene.inference.external_detector import ExternalDetector
from relscene.inference.image_reader import ImageReader
from relscene.inference.input_image import InputImage
from relscene.inference.input_objects import (
    Boxes,
    LabelEmbedder,
    build_input_objects,
    parse_objects,
)
from relscene.inference.label_space import LabelSpace
from relscene.inference.session import InferenceSession
from relscene.inference.triplets import ImagePredictions, create_empty_predictions, list_all_pairs
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import InputObjects


@dataclass(frozen=True)
class Predictor:
    """Returns unfiltered predictions, from which ``Model`` selects a graph."""

    _checkpoint: Checkpoint
    _session: InferenceSession
    _image_reader: ImageReader
    _label_embedder: LabelEmbedder
    _detector: ExternalDetector | None
    _stage: str

    def predict_image(
        self,
        source: ImageSource,
        label_space: LabelSpace,
        boxes: Boxes | None,
        labels: Iterable[str] | None,
        max_pair_count: int,
        pairs: ArrayLike | None = None,
        *,
        with_embeddings: bool = False,
    ) -> tuple[SceneGraph, ImagePredictions]:
        """Return the graph of the detected or supplied objects, and their predictions."""
        if boxes is None and labels is not None:
            raise UsageError("labels require boxes: one [x1, y1, x2, y2] per label")
        image, postprocessor = self._image_reader.read_image(source), label_space.postprocessor
        if boxes is None:
            predictions = self.detect_images([image], label_space, may_merge=True)[0][self._stage]
            return postprocessor.build_object_graph(image.empty_graph, predictions), predictions
        graph, has_labels = parse_objects(image.empty_graph, boxes, labels)
        pair_indices = list_all_pairs(len(graph.labels))
        if pairs is not None:
            validated = graph.replace(pairs=pairs, predicates=["?"] * len(np.asarray(pairs)))
            pair_indices = np.unique(validated.pairs, axis=0).astype(np.int64)
        if not graph.labels:
            return graph, _create_empty_predictions(self._checkpoint, label_space)
        self._require_supplied_objects("predcls" if has_labels else "sgcls")
        objects = build_input_objects(graph, pair_indices)
        if has_labels:
            objects = self._label_embedder.add_labels(objects, graph.labels)
        with self._session.scheduler.slots:
            predictions = self._session.predict_objects(
                *(image.views, label_space.text, objects, max_pair_count),
                with_embeddings=with_embeddings,
                prune_pairs=label_space.is_filtered and pairs is None,
                map_chunk=partial(
                    label_space.map_predictions,
                    has_boxes=True,
                    labels=graph.labels if has_labels else None,
                ),
            )
        if has_labels:
            graph = graph.replace(object_scores=np.asarray(graph.object_scores).round(4))
            return postprocessor.add_attributes(graph, predictions), predictions
        labeled_graph = postprocessor.build_object_graph(image.empty_graph, predictions)
        return labeled_graph.replace(boxes=graph.boxes), predictions

    def detect_images(
        self, images: list[InputImage], label_space: LabelSpace, *, may_merge: bool = False
    ) -> list[dict[str, ImagePredictions]]:
        """Return each image's predictions by stage.

        With ``may_merge``, an image may share its batch with those of other threads.
        """
        self.require_detection()
        empty = dict.fromkeys(
            self._checkpoint.stages, _create_empty_predictions(self._checkpoint, label_space)
        )
        results = [empty] * len(images)
        indices = [index for index, image in enumerate(images) if not image.is_blank]
        if self._detector:
            for index in indices:
                results[index] = self._detect_externally(images[index], label_space) or empty
            return results
        views, text = [images[index].views for index in indices], label_space.text
        if may_merge:
            detections = [self._session.detect_single(each, text) for each in views]
        else:
            detections = self._session.detect(views, text)
        for index, stages in zip(indices, detections, strict=True):
            results[index] = {k: label_space.map_predictions(v) for k, v in stages.items()}
        return results

    def _detect_externally(
        self, image: InputImage, label_space: LabelSpace
    ) -> dict[str, ImagePredictions] | None:
        assert self._detector and image.decoded
        boxes, label_indices, scores = self._detector.detect(image.decoded)
        if not len(boxes):
            return None
        names = label_space.postprocessor.vocabulary.objects
        labels = [names[index] for index in label_indices.tolist()]
        pairs = list_all_pairs(len(boxes))
        objects = self._label_embedder.add_labels(InputObjects(boxes, scores, pairs), labels)
        predictions = self._session.predict_objects(
            image.views, label_space.text, objects, len(pairs), with_embeddings=True
        )
        predictions = label_space.map_predictions(predictions, labels=labels)
        return dict.fromkeys(
            self._checkpoint.stages, predictions._replace(label_indices=label_indices)
        )

    def require_detection(self) -> None:
        """Raise ``UsageError`` unless the model or an external detector detects objects."""
        if not self._detector and "sgdet" not in self._checkpoint.metadata.tasks:
            raise UsageError(
                "an ssas model only answers refer; for graphs, use another model, such as default"
            )

    def _require_supplied_objects(self, task: str) -> None:
        self.require_detection()
        if self._detector:
            raise UsageError(
                "with another detector a model does SGDet only; "
                "for supplied boxes, SGCls or PredCls, omit the detector"
            )
        if task not in self._checkpoint.metadata.tasks:
            raise UsageError(
                f"{self._checkpoint.origin} detects its own boxes, so it does SGDet only; "
                "for supplied boxes, SGCls or PredCls, use a two-stage model such as default"
            )


def _create_empty_predictions(checkpoint: Checkpoint, label_space: LabelSpace) -> ImagePredictions:
    widths = checkpoint.metadata.embedding_widths or (0, 0)
    return create_empty_predictions(len(label_space.postprocessor.vocabulary.predicates), widths)
