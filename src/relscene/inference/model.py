"""``load`` and ``Model``: an image in, a ``SceneGraph`` out."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from numpy.typing import ArrayLike

from relscene.checkpoints.format import Checkpoint, find_checkpoint, read_checkpoint
from relscene.errors import ImageError, UsageError
from relscene.formats.image import ImageSource
from relscene.inference import external_detector, referring
from relscene.inference.backends import RuntimeOptions
from relscene.inference.concurrency import submit_in_order
from relscene.inference.image_reader import ImageReader, is_single_image
from relscene.inference.input_image import InputImage
from relscene.inference.input_objects import Boxes, LabelEmbedder
from relscene.inference.label_space import LabelSpace, LabelSpaceFactory, Names
from relscene.inference.postprocessing import (
    BENCHMARK_TOP,
    Features,
    PostProcessConfig,
    require_count,
)
from relscene.inference.predictor import Predictor
from relscene.inference.session import InferenceSession
from relscene.inference.triplet_filter import DEFAULT_TOP
from relscene.inference.triplets import ImagePredictions
from relscene.structures.description import QueryResults
from relscene.structures.graph import SceneGraph
from relscene.structures.matches import Match
from relscene.text.query_parser import Query

if TYPE_CHECKING:
    from relscene.inference.referring.evidence import ImageEvidence
    from relscene.inference.referring.service import ReferringService

MAX_BATCH_SIZE = 64


class ImageAnalysis(NamedTuple):
    """One image's graph, and the predictions that it was selected from."""

    features: Features
    predictions: ImagePredictions


def load(
    model: str | os.PathLike[str] = "default",
    *,
    detector: str | os.PathLike[str] | None = None,
    device: str = "auto",
    runtime: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    logit_adjust: float = 0.0,
    stage: str | None = None,
    object_names: Names = None,
    predicate_names: Names = None,
    attribute_names: Names = None,
    generic_person: bool = False,
) -> Model:
    """Load a shipped model by name, a checkpoint, or a training run's or an export's directory.

    The first call on a machine downloads the frozen backbones and compiles them for its processor.
    ``logit_adjust`` favors rare predicates: that multiple of log(prior) is subtracted from each
    logit. ``stage="rough"`` selects RRM's rough graph instead of the refined one. ``detector`` is
    the hub name or directory of a transformers object detector that replaces the model's own.

    The three lists restrict the output to those names. An open-vocabulary model takes any words,
    and another model any spelling or synonym of its own object and predicate names.
    ``generic_person`` makes the former say "person" instead of man, woman, boy or girl.
    """
    options = RuntimeOptions(str(device), runtime, precision, threads)
    return Model(
        *(read_checkpoint(find_checkpoint(model)), options, logit_adjust, stage, detector),
        object_names=object_names,
        predicate_names=predicate_names,
        attribute_names=attribute_names,
        generic_person=generic_person,
    )


class Model:
    """Predicts scene graphs. Threads may share one."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: RuntimeOptions,
        logit_adjust: float = 0.0,
        stage: str | None = None,
        detector: str | os.PathLike[str] | None = None,
        *,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
        generic_person: bool = False,
        session: InferenceSession | None = None,
    ) -> None:
        metadata = checkpoint.metadata
        self.card, self.default_threshold = checkpoint.card, metadata.default_threshold
        self.is_open_vocabulary = metadata.is_open_vocabulary
        self.stages, self.tasks = metadata.stages, metadata.tasks
        if stage not in (None, *self.stages):
            raise UsageError(f"this model has no stage {stage!r}, only {', '.join(self.stages)}")
        if not math.isfinite(logit_adjust):
            raise UsageError(f"logit_adjust must be finite, not {logit_adjust}")
        self._checkpoint, self._stage = checkpoint, stage or self.stages[-1]
        self._image_reader = ImageReader(metadata, keep_pixels=detector is not None)
        self._detector = None
        self._session = session or InferenceSession(checkpoint, options)
        self._generic_person = generic_person
        graph_name = "sgdet" if "sgdet" in self.tasks else "attend"
        if detector is not None:
            if "predcls" not in self.tasks:
                raise UsageError(
                    f"{checkpoint.origin} cannot take another detector's boxes; "
                    "use a two-stage model such as default"
                )
            graph_name, self.tasks = "predcls", ("sgdet", "refer")
        self._session.prefetch_graph(graph_name)
        self._label_spaces = factory = LabelSpaceFactory(
            checkpoint, self._session.backend, float(logit_adjust), generic_person=generic_person
        )
        self._names = factory.default_names.override(object_names, predicate_names, attribute_names)
        if detector is not None:
            self._detector = external_detector.ExternalDetector(detector, options)
        self._label_space = self._get_label_space(None, None, None)
        self._session.load_graph(graph_name)
        self.postprocessor = self._label_space.postprocessor  # internal, like analyze_many
        self.vocabulary = self.postprocessor.vocabulary
        self.attribute_names = self._names.attribute_names
        embedder = LabelEmbedder(checkpoint, self._session.get_label_encoder, factory.table_builder)
        self._predictor = Predictor(
            checkpoint, self._session, self._image_reader, embedder, self._detector, self._stage
        )

    @cached_property
    def _referring(self) -> ReferringService:
        from relscene.inference.referring.service import ReferringService  # slow to import

        return ReferringService(
            *(self._checkpoint, self._session, self._label_spaces, self._get_label_space),
            lambda image, space: self._predictor.detect_images([image], space)[0][self._stage],
            has_external_detector=self._detector is not None,
            generic_person=self._generic_person,
        )

    def __repr__(self) -> str:
        return f"<Model {self._checkpoint.origin}: {self.runtime}>"

    @property
    def runtime(self) -> str:
        """Where the model runs, such as "OpenVINO, cpu, bf16"."""
        return str(self._session.backend)

    @property
    def worker_count(self) -> int:
        """How many threads keep the device busy: one per stream, and one for decoding. Internal."""
        return self._session.backend.stream_count + 1

    @property
    def has_features(self) -> bool:
        """Whether ``features`` is supported. FREQ and SSAS have no embeddings."""
        return self._checkpoint.metadata.embedding_widths is not None

    def predict(
        self,
        photo: ImageSource,
        *,
        boxes: Boxes | None = None,
        labels: Iterable[str] | None = None,
        top: int = DEFAULT_TOP,
        threshold: float | None = None,
        predicates_per_pair: int = 1,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> SceneGraph:
        """Return the graph of a path, encoded bytes, a PIL image or an RGB array.

        By default it is a short list without redundant triplets. ``top=100, threshold=0`` gives the
        ranked list that benchmarks score. ``boxes`` are ``[x1, y1, x2, y2]`` in pixels of the
        upright image; all stay in the graph, in order, under ``labels`` if those are given.
        A ``supervision.Detections`` as ``boxes`` also supplies class names and confidences.
        """
        config = self._create_config(top, threshold, predicates_per_pair)
        label_space = self._get_label_space(object_names, predicate_names, attribute_names, config)
        return self._predict_features(photo, label_space, boxes, labels, config).graph

    def features(
        self,
        photo: ImageSource,
        *,
        boxes: Boxes | None = None,
        labels: Iterable[str] | None = None,
        top: int = DEFAULT_TOP,
        threshold: float | None = None,
        predicates_per_pair: int = 1,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> Features:
        """Return the result of ``predict`` with an embedding of each object and relation."""
        config = self._create_config(top, threshold, predicates_per_pair)
        label_space = self._get_label_space(object_names, predicate_names, attribute_names, config)
        self._predictor.require_detection()
        if not self.has_features:
            raise UsageError(
                "a freq head only counts labels, so it has no features; "
                "use a model such as easg, motifs or rrm"
            )
        return self._predict_features(
            photo, label_space, boxes, labels, config, with_embeddings=True
        )

    def predict_stages(
        self,
        photo: ImageSource,
        *,
        top: int = DEFAULT_TOP,
        threshold: float | None = None,
        predicates_per_pair: int = 1,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> dict[str, SceneGraph]:
        """Return the graph of each stage, such as RRM's "rough" and "refined", from one pass."""
        config = self._create_config(top, threshold, predicates_per_pair)
        label_space = self._get_label_space(object_names, predicate_names, attribute_names, config)
        image = self._image_reader.read_image(photo)
        return {
            stage: _build_features(image, predictions, label_space, config).graph
            for stage, predictions in self._predictor.detect_images([image], label_space)[0].items()
        }

    def predict_many(
        self,
        photos: Iterable[ImageSource],
        *,
        batch_size: int | None = None,
        on_error: Callable[[ImageError], object] | None = None,
        top: int = DEFAULT_TOP,
        threshold: float | None = None,
        predicates_per_pair: int = 1,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> Iterator[SceneGraph]:
        """Yield one graph per image, in order, while the next images are decoded and predicted.

        An unreadable image raises ``ImageError`` after the graphs before it, or is passed to
        ``on_error`` and skipped. ``batch_size`` defaults to 8 or 16 on CUDA, else to 1.
        """
        config = self._create_config(top, threshold, predicates_per_pair)
        names = object_names, predicate_names, attribute_names
        results = self.analyze_many(photos, config, names, batch_size=batch_size, on_error=on_error)
        return (result.features.graph for result in results)

    def analyze_many(
        self,
        photos: Iterable[ImageSource],
        config: PostProcessConfig,
        names: tuple[Names, Names, Names] = (None, None, None),
        *,
        batch_size: int | None = None,
        on_error: Callable[[ImageError], object] | None = None,
    ) -> Iterator[ImageAnalysis]:
        """``predict_many`` with each graph's embeddings and unfiltered predictions. Internal."""
        label_space = self._get_label_space(*names, config)
        batch_size = self._session.backend.default_batch_size if batch_size is None else batch_size
        require_count("batch_size", batch_size, MAX_BATCH_SIZE)
        if is_single_image(photos):
            raise UsageError("predict_many takes a list of photos; for one photo, call predict")
        batches = self._image_reader.submit_batches(iter(photos), batch_size)

        def analyze_batch(batch: list[Future[InputImage]]) -> list[ImageAnalysis | BaseException]:
            images = [future.result() for future in batch if not future.exception()]
            results = zip(images, self._predictor.detect_images(images, label_space), strict=True)
            analyses = (
                ImageAnalysis(
                    _build_features(image, stages[self._stage], label_space, config),
                    stages[self._stage],
                )
                for image, stages in results
            )
            return [future.exception() or next(analyses) for future in batch]

        def generate_results() -> Iterator[ImageAnalysis]:
            futures = submit_in_order(analyze_batch, filter(None, batches), self.worker_count)
            with closing(futures):
                for result in chain.from_iterable(future.result() for future in futures):
                    if isinstance(result, ImageAnalysis):
                        yield result
                    elif on_error and isinstance(result, ImageError):
                        on_error(result)
                    else:
                        raise result

        return generate_results()

    def rank(
        self,
        photo: ImageSource,
        *,
        boxes: Boxes | None = None,
        labels: Iterable[str] | None = None,
        pairs: ArrayLike | None = None,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> SceneGraph:
        """Return what an evaluation scores: the best 100 triplets with one predicate per pair, and
        the best 100 with any number. ``pairs`` (R, 2) restricts it to those pairs of ``boxes``.
        """
        if pairs is not None and boxes is None:
            raise UsageError("pairs require the boxes that they index")
        label_space = self._get_label_space(object_names, predicate_names, attribute_names)
        result = self._predictor.predict_image(
            photo, label_space, boxes, labels, BENCHMARK_TOP, pairs
        )
        return label_space.postprocessor.build_ranked_graph(*result)

    def rank_and_predict(
        self,
        photo: ImageSource,
        *,
        boxes: Boxes | None = None,
        labels: Iterable[str] | None = None,
        pairs: ArrayLike | None = None,
        threshold: float | None = None,
    ) -> tuple[SceneGraph, SceneGraph]:
        """Return the results of ``rank`` and ``predict`` from one pass. Internal."""
        config, space = self._create_config(DEFAULT_TOP, threshold, 1), self._label_space
        pair_count = max(config.candidate_count, BENCHMARK_TOP)
        result = self._predictor.predict_image(photo, space, boxes, labels, pair_count, pairs)
        postprocessor = space.postprocessor
        features = postprocessor.build_scene_graph(*result, config, keep_objects=boxes is not None)
        return postprocessor.build_ranked_graph(*result), features.graph

    def refer(
        self,
        photo: ImageSource,
        query: Query,
        *,
        top: int = referring.DEFAULT_TOP,
        threshold: float | None = None,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> QueryResults[Match]:
        """Return the matches of "the dog", "a man riding a horse" or a triple, best first.

        What is not in the image gets no match, unless ``threshold`` is 0. The result's ``report``
        says how the query was read. The name lists are those of the graph that the matches must
        agree with. The last few images are cached by their pixels.
        """
        names = self._names.override(object_names, predicate_names, attribute_names)
        image = self._image_reader.read_image(photo)
        return self._referring.answer_queries(image, [query], names, top, threshold)[0]

    def refer_many(
        self,
        photo: ImageSource,
        queries: Iterable[Query],
        *,
        top: int = referring.DEFAULT_TOP,
        threshold: float | None = None,
        object_names: Names = None,
        predicate_names: Names = None,
        attribute_names: Names = None,
    ) -> list[QueryResults[Match]]:
        """Return the result of ``refer`` for each query, reading the image once."""
        if isinstance(queries, str):
            raise UsageError("refer_many takes a list of queries; for one query, call refer")
        names = self._names.override(object_names, predicate_names, attribute_names)
        image = self._image_reader.read_image(photo)
        return self._referring.answer_queries(image, queries, names, top, threshold)

    def collect_evidence(self, photo: ImageSource) -> ImageEvidence:
        """Return what the verifier of ``refer`` reads, in order to fit one. Internal."""
        return self._referring.collect_evidence(self._names, self._image_reader.read_image(photo))

    def _create_config(self, top: int, threshold: float | None, count: int) -> PostProcessConfig:
        return PostProcessConfig(
            top, self.default_threshold if threshold is None else threshold, count
        )

    def _get_label_space(
        self,
        object_names: Names,
        predicate_names: Names,
        attribute_names: Names,
        config: PostProcessConfig | None = None,
    ) -> LabelSpace:
        names = self._names.override(object_names, predicate_names, attribute_names)
        get_label_space = self._label_spaces.get_label_space
        if self._detector and names.object_names != self._checkpoint.vocabulary.objects:
            raise UsageError(
                "object_names cannot be combined with detector, which has its own names"
            )
        detector = self._detector
        space = get_label_space(names, detector.names) if detector else get_label_space(names)
        return space._replace(is_filtered=bool(config and config.threshold))

    def _predict_features(
        self,
        source: ImageSource,
        label_space: LabelSpace,
        boxes: Boxes | None,
        labels: Iterable[str] | None,
        config: PostProcessConfig,
        *,
        with_embeddings: bool = False,
    ) -> Features:
        pair_count = config.candidate_count
        result = self._predictor.predict_image(
            source, label_space, boxes, labels, pair_count, with_embeddings=with_embeddings
        )
        postprocessor = label_space.postprocessor
        return postprocessor.build_scene_graph(*result, config, keep_objects=boxes is not None)


def _build_features(
    image: InputImage,
    predictions: ImagePredictions,
    label_space: LabelSpace,
    config: PostProcessConfig,
) -> Features:
    object_graph = label_space.postprocessor.build_object_graph(image.empty_graph, predictions)
    return label_space.postprocessor.build_scene_graph(object_graph, predictions, config)
