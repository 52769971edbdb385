"""Prediction over a list of image files, in this process or on a Ray worker."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from relscene.bulk.object_file import ObjectFile
from relscene.bulk.sources import ErrorHandler, ImageSnapshot, describe_error, read_snapshot
from relscene.errors import DataError, ImageError
from relscene.inference.concurrency import submit_in_order
from relscene.inference.model import Model
from relscene.inference.postprocessing import Features, PostProcessConfig
from relscene.structures.graph import SceneGraph

type _Outcome = tuple[SceneGraph, Features | None] | Exception
type _Predictions = Iterator[tuple[ImageSnapshot, SceneGraph, Features | None]]


class PredictionResult(NamedTuple):
    path: Path  # as given
    graph: SceneGraph
    content_hash: str  # SHA-256 of the bytes that were decoded, or a prefix of it
    features: Features | None = None


@dataclass(frozen=True)
class PredictionJob:
    """Image files and the settings to predict them with. It is picklable."""

    paths: Sequence[Path]
    config: PostProcessConfig
    batch_size: int | None = None
    object_file: ObjectFile | None = None
    with_features: bool = False

    def run(self, model: Model, on_error: ErrorHandler) -> Iterator[PredictionResult]:
        """Yield a result per image, in order. An image that fails goes to ``on_error``."""
        snapshots = _read_snapshots(self.paths, on_error)
        is_batched = not (self.object_file or self.with_features)
        predict = self._predict_batched if is_batched else self._predict_individually
        for snapshot, graph, features in predict(model, snapshots, on_error):
            try:
                snapshot.verify_content()
            except (ImageError, OSError) as error:
                on_error(snapshot.path, describe_error(error, snapshot.path))
            else:
                yield PredictionResult(snapshot.path, graph, snapshot.content_hash, features)

    def _predict_batched(
        self, model: Model, snapshots: Iterator[ImageSnapshot], on_error: ErrorHandler
    ) -> _Predictions:
        pending = deque[ImageSnapshot]()  # the model prefetches, and answers or fails in order

        def submit_images() -> Iterator[bytes | Path]:
            for snapshot in snapshots:
                pending.append(snapshot)
                yield snapshot.source

        def report_error(error: ImageError) -> None:
            path = pending.popleft().path
            on_error(path, describe_error(error, path))

        graphs = model.predict_many(
            submit_images(),
            batch_size=self.batch_size,
            on_error=report_error,
            **asdict(self.config),
        )
        return ((pending.popleft(), graph, None) for graph in graphs)

    def _predict_individually(
        self, model: Model, snapshots: Iterator[ImageSnapshot], on_error: ErrorHandler
    ) -> _Predictions:
        def predict_snapshot(snapshot: ImageSnapshot) -> tuple[ImageSnapshot, _Outcome]:
            try:
                return snapshot, self._predict_snapshot(model, snapshot)
            except (ImageError, DataError) as error:
                return snapshot, error

        for future in submit_in_order(predict_snapshot, snapshots, model.worker_count):
            snapshot, outcome = future.result()
            if isinstance(outcome, Exception):
                on_error(snapshot.path, describe_error(outcome, snapshot.path))
            else:
                yield snapshot, *outcome

    def _predict_snapshot(
        self, model: Model, snapshot: ImageSnapshot
    ) -> tuple[SceneGraph, Features | None]:
        options = asdict(self.config)
        if objects := self.object_file and self.object_file.get_objects(snapshot):
            options |= {"boxes": objects.boxes, "labels": objects.labels}
        features = model.features(snapshot.source, **options) if self.with_features else None
        graph = features.graph if features else model.predict(snapshot.source, **options)
        if objects and any(objects.attributes):  # like labels, they take precedence
            pairs = zip(objects.attributes, graph.attributes, strict=True)
            graph = graph.replace(attributes=[given or predicted for given, predicted in pairs])
        return graph, features


def _read_snapshots(paths: Sequence[Path], on_error: ErrorHandler) -> Iterator[ImageSnapshot]:
    for path in paths:
        try:
            yield read_snapshot(path)
        except (ImageError, OSError) as error:
            on_error(path, describe_error(error, path))
