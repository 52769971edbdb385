"""Runs a model on a data set, with only the inputs that the task provides."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from relscene.datasets import Dataset
from relscene.datasets.selection import format_name_list
from relscene.errors import DataError, ImageError
from relscene.evaluation.ground_truth import rescale_unless_rotated
from relscene.evaluation.protocols import TASKS, get_by_name
from relscene.evaluation.referring import ReferringModel, score_image
from relscene.formats.image import read_header
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary, normalize_name

_logger = logging.getLogger(__name__)


class RankingModel(Protocol):
    """The model interface that evaluation requires."""

    def rank(
        self, image: Path, /, *, boxes: Any = None, labels: Any = None, pairs: Any = None
    ) -> SceneGraph:
        """Return the ranked triplets of one image."""


class DisplayingModel(Protocol):
    """A model that also has a short output for display."""

    def rank_and_predict(
        self, image: Path, /, *, threshold: float | None = None
    ) -> tuple[SceneGraph, SceneGraph]:
        """Return the ranked and the displayed triplets of one image. It takes rank's inputs too."""


def collect_names(truth: Dataset, vocabulary: Vocabulary | None) -> dict[str, tuple[str, ...]]:
    """Return the non-empty name lists of ``truth``, as keyword arguments of ``relscene.load``.

    The names of ``vocabulary`` come first. Of several spellings of one name, the first is kept.
    """
    labels, predicates, attributes = set[str](), set[str](), set[str]()
    for graph in truth.graphs:
        labels.update(graph.labels)
        predicates.update(graph.predicates)
        attributes.update(*graph.attributes)
    vocabulary = vocabulary or Vocabulary((), ())
    name_lists = {
        "object_names": _deduplicate_names([*vocabulary.objects, *sorted(labels)]),
        "predicate_names": _deduplicate_names([*vocabulary.predicates, *sorted(predicates)]),
        "attribute_names": _deduplicate_names(sorted(attributes)),
    }
    return {key: names for key, names in name_lists.items() if names}


def _deduplicate_names(names: list[str]) -> tuple[str, ...]:
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_name(name), name)
    return tuple(spellings.values())


class ModelRunner:
    """Locates the files of the scored images before any model is loaded.

    A missing or corrupt file is logged and appended to ``failed_paths``. It gets no prediction,
    so it counts as 0 and the test set keeps its size.
    """

    def __init__(self, dataset: Dataset, task: str = "sgdet") -> None:
        self._dataset, self._task = dataset, get_by_name("task", task, TASKS)
        paths, self.negative_paths = {}, dict[int, Path]()
        for index, graph in enumerate(dataset.graphs):
            if graph.predicates:
                paths[index] = dataset.photo(graph)
            elif os.path.isfile(path := dataset.photo(graph)):
                self.negative_paths[index] = path
        self._paths = {index: path for index, path in paths.items() if os.path.isfile(path)}
        self.failed_paths = [path for index, path in paths.items() if index not in self._paths]
        if self.failed_paths and not self._paths:
            examples = format_name_list(map(str, self.failed_paths), 3)
            raise DataError(
                f"{dataset.path}: none of its image files exists: {examples}; "
                "pass their directory with --images"
            )
        for path in self.failed_paths:
            _logger.warning("%s: no such image file, so it counts as 0", path)

    def __len__(self) -> int:
        return len(self._paths)

    def predictions(self, model: RankingModel) -> Iterator[SceneGraph]:
        """Yield a graph for each readable image, under the ground truth's ``image`` name."""
        for image, graph in self._run_model(model.rank, self._paths):
            yield graph.replace(image=image)

    def predict_with_display(
        self, model: DisplayingModel, threshold: float | None, displayed: list[SceneGraph]
    ) -> Iterator[SceneGraph]:
        """Like ``predictions``, and append each displayed graph to ``displayed``.

        Images without a true relation run too, if their files exist: they lower the precision.
        """
        predict = partial(model.rank_and_predict, threshold=threshold)
        for image, graphs in self._run_model(predict, self._paths | self.negative_paths):
            displayed.append(graphs[1].replace(image=image))
            yield graphs[0].replace(image=image)

    def _run_model[Result](
        self, predict: Callable[..., Result], paths: dict[int, Path]
    ) -> Iterator[tuple[str | None, Result]]:
        for index, path in paths.items():
            truth = self._dataset.graphs[index]
            try:
                result = predict(path, **self._build_inputs(truth, path))
            except ImageError as error:
                self._record_failure(path, error)
            else:
                yield truth.image, result

    def referred(self, model: ReferringModel) -> Iterator[Floats]:
        """Yield the scores of each image's referring queries."""
        for index, truth in enumerate(self._dataset.graphs):
            try:
                if index in self._paths:
                    yield score_image(model, self._paths[index], truth)
                    continue
            except ImageError as error:
                self._record_failure(self._paths[index], error)
            if truth.predicates:
                yield score_image(None, Path(), truth)

    def _record_failure(self, path: Path, error: ImageError) -> None:
        self.failed_paths.append(path)
        _logger.warning("%s; it counts as 0", error)

    def _build_inputs(self, truth: SceneGraph, path: Path) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        if self._task.provides_boxes:
            header = read_header(path)
            inputs["boxes"] = rescale_unless_rotated(truth, header.width, header.height).boxes
        if self._task.provides_labels:
            inputs["labels"] = truth.labels
        if self._task.provides_pairs:
            # Repeated pairs would leak the number of true predicates.
            inputs["pairs"] = np.unique(truth.pairs, axis=0)
        return inputs
