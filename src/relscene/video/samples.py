"""One frame's predictions as the input of tracking and smoothing."""

from collections.abc import Iterable, Iterator
from math import floor
from typing import NamedTuple

from PIL import Image

from relscene.inference.model import Model
from relscene.inference.postprocessing import PostProcessConfig
from relscene.structures.graph import SceneGraph
from relscene.video.motion import Motion

_TIME_TOLERANCE = 0.0005  # seconds; frame times are rounded to milliseconds
_CANDIDATE_CONFIG = PostProcessConfig(top=2000, threshold=0, predicates_per_pair=8)


class FramePrediction(NamedTuple):
    """``graph`` is the result of ``predict``. ``candidates`` is the unfiltered ranked list."""

    graph: SceneGraph
    candidates: SceneGraph


class Sample(NamedTuple):
    """A sampled frame before tracking."""

    number: int
    time: float
    motion: Motion
    prediction: FramePrediction


class TrackedSample(NamedTuple):
    """A sampled frame with its final graph."""

    number: int
    time: float
    graph: SceneGraph
    track_ids: tuple[int, ...]


def get_interval_index(time: float, rate: float) -> int:
    """Return the index of the interval of ``1 / rate`` seconds that contains ``time``."""
    return floor((time + _TIME_TOLERANCE) * rate)


def create_config(
    model: Model, top: int, threshold: float | None, predicates_per_pair: int
) -> PostProcessConfig:
    """Return the display settings. ``threshold`` defaults to the model's."""
    threshold = model.default_threshold if threshold is None else threshold
    return PostProcessConfig(top, threshold, predicates_per_pair)


def predict_frames(
    model: Model,
    images: Iterable[Image.Image],
    config: PostProcessConfig,
    batch_size: int | None = None,
) -> Iterator[FramePrediction]:
    """Return an iterator over the prediction of each image, from one forward pass each."""
    results = model.analyze_many(images, config, batch_size=batch_size)

    def generate_predictions() -> Iterator[FramePrediction]:
        for features, predictions in results:
            graph, postprocessor = features.graph, model.postprocessor
            empty_graph = SceneGraph(width=graph.width, height=graph.height)
            objects = postprocessor.build_object_graph(empty_graph, predictions)
            candidates = postprocessor.build_scene_graph(objects, predictions, _CANDIDATE_CONFIG)
            yield FramePrediction(graph, candidates.graph)

    return generate_predictions()
