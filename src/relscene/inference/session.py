"""A checkpoint on a backend: resized images in, unpadded predictions out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relscene.checkpoints.errors import HubConnectionError
from relscene.checkpoints.format import RANGES_PREFIX, Checkpoint
from relscene.checkpoints.hub import WEIGHTS_FILE, Pretrained
from relscene.errors import ModelError, UsageError
from relscene.inference.backends import (
    Arrays,
    CapturingBackend,
    DeviceArrays,
    RuntimeOptions,
    load_backend,
)
from relscene.inference.concurrency import BatchScheduler
from relscene.inference.graphs import (
    find_export_directory,
    flatten_fields,
    list_graphs,
    select_fields,
)
from relscene.inference.preprocessing import Views, stack_views
from relscene.inference.text_encoder import SentenceEncoder
from relscene.inference.triplets import (
    PAIR_FIELDS,
    ROW_FIELDS,
    ImagePredictions,
    select_objects,
    select_pairs,
    select_plausible_pairs,
)
from relscene.structures.boxes import Floats, Ints
from relscene.structures.predictions import InputObjects, Predictions, TextEmbeddings

_SCORED_PER_RETAINED_PAIR = 8


class InferenceSession:
    """Runs one checkpoint's graphs. Each is loaded on first use, or by ``load_graph``."""

    def __init__(self, checkpoint: Checkpoint, options: RuntimeOptions) -> None:
        self._metadata = checkpoint.metadata
        self._export_directory = find_export_directory(checkpoint)
        self.graphs = list_graphs(checkpoint)
        has_ranges = any(name.startswith(RANGES_PREFIX) for name in checkpoint.tensors)
        if options.precision == "int8" and not has_ranges:
            raise UsageError("this model has no int8 ranges; use precision 'auto'")
        self.backend = load_backend(options, has_int8_ranges=has_ranges)
        self.scheduler = BatchScheduler(self.backend.stream_count)
        self.get_label_encoder = cache(self._create_label_encoder)

    def __deepcopy__(self, memo: object) -> InferenceSession:
        """Share the session: its checkpoint is immutable, and its backend cannot be copied."""
        return self

    def prefetch_graph(self, name: str) -> None:
        """Start the work of ``load_graph`` in the background, if the backend supports that."""
        self.backend.prefetch_graphs([self.graphs[name], *self.graphs[name].backbones])

    def load_graph(self, name: str) -> None:
        """Load a graph and the backbones that it reads."""
        graph = self.graphs[name]
        try:
            self.backend.load_graph(graph)
            for backbone in self.backend.list_required_backbones(graph):
                self.backend.load_graph(backbone)
        except HubConnectionError as error:
            commands = (
                source.format_download_command(WEIGHTS_FILE)
                for source in graph.pretrained
                if source.name not in str(error)
            )
            raise ModelError("\n  ".join([str(error), *commands])) from error

    def extract_features(self, graph_name: str, images: Sequence[Views]) -> DeviceArrays:
        """Run the backbones that ``graph_name`` reads on images of equal shapes."""
        pixels = dict(zip(self._metadata.backbones, stack_views(images).pixels, strict=True))
        features: DeviceArrays = {}
        for backbone in self.backend.list_required_backbones(self.graphs[graph_name]):
            features |= self.backend.run_graph(backbone, {"pixels": pixels[backbone.name]})
        return features

    def run_graph(self, name: str, inputs: Mapping[str, Any]) -> Arrays:
        """Run one graph and download its outputs."""
        return self.backend.download(self.backend.run_graph(self.graphs[name], inputs))

    def detect(
        self, images: Sequence[Views], text: TextEmbeddings[Floats]
    ) -> list[dict[str, ImagePredictions]]:
        """Return each image's predictions by stage."""
        with self.scheduler.slots:
            return self._detect_batch(images, text)

    def detect_single(
        self, views: Views, text: TextEmbeddings[Floats]
    ) -> dict[str, ImagePredictions]:
        """``detect`` for one image, which may share a batch with those of other threads."""
        detect_batch = partial(self._detect_batch, text=text)
        return self.scheduler.run_batched(
            detect_batch, views, text, self.backend.default_batch_size
        )

    def detect_with_each(
        self, views: Views, texts: Sequence[TextEmbeddings[Floats]]
    ) -> list[ImagePredictions]:
        """Return one image's predictions under each of ``texts``, running the backbones once."""
        features, stage = self.extract_features("sgdet", [views]), self._metadata.stages[-1]
        outputs = (self.run_graph("sgdet", features | flatten_fields("text", t)) for t in texts)
        return [remove_padding(_get_image_predictions(each, stage, 0)) for each in outputs]

    def predict_objects(
        self,
        views: Views,
        text: TextEmbeddings[Floats],
        objects: InputObjects[NDArray[Any]],
        max_pair_count: int,
        *,
        with_embeddings: bool,
        map_chunk: Callable[[ImagePredictions], ImagePredictions] = lambda chunk: chunk,
        prune_pairs: bool = False,
    ) -> ImagePredictions:
        """Score the pairs of one image's ``objects`` in chunks, and keep ``max_pair_count``.

        ``prune_pairs`` scores only the most plausible pairs, a fixed multiple of that count.
        """
        task = "sgcls" if objects.label_indices is None else "predcls"
        inputs = self.extract_features(task, [views]) | flatten_fields("text", text)
        inputs |= {k: _pad_rows(v) for k, v in flatten_fields("objects", objects).items()}

        def predict_chunk(pairs: Ints) -> ImagePredictions:
            outputs = self.run_graph(task, inputs | {"objects.pair_indices": _pad_rows(pairs)})
            chunk = _get_image_predictions(outputs, self._metadata.stages[-1], 0)
            return map_chunk(remove_padding(chunk, len(objects.boxes)))

        pairs, scored_count = objects.pair_indices, _SCORED_PER_RETAINED_PAIR * max_pair_count
        if prune_pairs and len(pairs) > scored_count:
            # In SGCls, an object's score includes the probability of its predicted label.
            scores = predict_chunk(pairs[:0]).ranking_scores if task == "sgcls" else objects.scores
            pairs = select_plausible_pairs(pairs, objects.boxes, scores, scored_count)
        chunk_size, chunks = self._metadata.max_pair_count, []
        for start in range(0, max(len(pairs), 1), chunk_size):
            chunk = predict_chunk(pairs[start:][:chunk_size])
            if not with_embeddings:
                chunk = chunk._replace(relation_embeddings=chunk.relation_embeddings[:, :0].copy())
            chunks.append(chunk)
            if (len(chunks) - 1) * chunk_size > max_pair_count:
                chunks = [_merge_chunks(chunks, max_pair_count)]
        return _merge_chunks(chunks, max_pair_count)

    def _detect_batch(
        self, images: Sequence[Views], text: TextEmbeddings[Floats]
    ) -> list[dict[str, ImagePredictions]]:
        results: dict[int, dict[str, ImagePredictions]] = {}
        for indices, outputs in self._run_detection(images, flatten_fields("text", text)):
            for row, index in enumerate(indices):
                results[index] = {
                    stage: remove_padding(_get_image_predictions(outputs, stage, row))
                    for stage in self._metadata.stages
                }
        return [results[index] for index in range(len(images))]

    def _run_detection(
        self, images: Sequence[Views], tables: Arrays
    ) -> Iterator[tuple[Sequence[int], Arrays]]:
        """Yield the image indices and the outputs of each batch."""
        backend, graph = self.backend, self.graphs["sgdet"]
        if images and isinstance(backend, CapturingBackend) and backend.can_capture(graph):
            yield backend.run_batch(graph, images, tables)
            return
        for indices in self._group_by_shape(images):
            features = self.extract_features("sgdet", [images[index] for index in indices])
            yield indices, self.run_graph("sgdet", features | tables)

    def _group_by_shape(self, images: Sequence[Views]) -> Iterator[tuple[int, ...]]:
        """Yield batches of image indices. Padding would change the results, so none is padded."""
        groups = defaultdict(list)
        for index, views in enumerate(images):
            groups[tuple(view.shape for view in views)].append(index)
        for indices in groups.values():
            batch_size = len(indices) if self.backend.supports_batches else 1
            yield from batched(indices, batch_size, strict=True)

    def _create_label_encoder(self, source: Pretrained) -> SentenceEncoder:
        return SentenceEncoder(source, self.backend, self._export_directory)


def _get_image_predictions(outputs: Arrays, stage: str, row: int) -> ImagePredictions:
    fields = {name: array[row] for name, array in select_fields(stage, outputs).items()}
    for name in set(ROW_FIELDS) - fields.keys():  # exports omit outputs of width 0
        fields[name] = fields["predicate_scores" if name in PAIR_FIELDS else "boxes"][:, :0]
    return Predictions(**fields)


def _pad_rows(array: NDArray[Any]) -> NDArray[Any]:
    """Add a batch axis and zero-pad to one of a few lengths: OpenVINO caches kernels per shape."""
    step = max(16, (1 << len(array).bit_length()) // 8)
    padding = -len(array) % step if len(array) else step
    return np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1))[None]


def remove_padding(
    predictions: ImagePredictions, object_count: int | None = None
) -> ImagePredictions:
    """Drop padded objects and pairs. Supplied objects are the first ``object_count``."""
    is_object = (predictions.ranking_scores > 0) | (predictions.object_scores > 0)
    if object_count is not None:
        is_object = np.arange(len(is_object)) < object_count
    pairs = predictions.pair_indices
    is_pair = (predictions.triplet_scores > 0) & (pairs[:, 0] != pairs[:, 1])
    # Backends order ties differently.
    rows = np.lexsort((pairs[:, 1], pairs[:, 0], -predictions.triplet_scores))
    return select_objects(select_pairs(predictions, rows[is_pair[rows]]), is_object)


def _merge_chunks(chunks: list[ImagePredictions], max_pair_count: int) -> ImagePredictions:
    fields = {name: np.concatenate([getattr(c, name) for c in chunks]) for name in PAIR_FIELDS}
    best_rows = np.argsort(-fields["triplet_scores"], kind="stable")[:max_pair_count]
    return select_pairs(chunks[0]._replace(**fields), best_rows)
