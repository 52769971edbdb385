"""Maps the labels of differently annotated datasets onto the model's rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relscene.models.open_vocabulary.config import STYLES, Style
from relscene.models.open_vocabulary.distillation import read_teacher_targets
from relscene.models.trainable import Example, Sample
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary
from relscene.text.lexicon import NameIndex, load_lexicon
from relscene.text.name_tables import ModelNames

# Per image: the labeled objects that get a query of their own, and the triplets among them.
MAX_OBJECTS, MAX_TRIPLETS = 20, 32
# How often the relation head sees a label replaced by a name that implies it.
_HYPONYM_PROBABILITY = 0.3


class LabelMapper:
    """A ``TargetBuilder``. An object with a score under 1 is taken as model-labeled."""

    def __init__(
        self,
        names: ModelNames,
        source_styles: Sequence[Style],
        examples: Sequence[Example],
        heatmap_names: Sequence[str] = (),
        teacher_directory: Path | None = None,
    ) -> None:
        self._teacher_directory = teacher_directory
        self._names, self._styles = names, [STYLES.index(style) for style in source_styles]
        self._native = Vocabulary(names.native_objects, names.native_predicates)
        lexicon, graphs = load_lexicon(), [example.graph for example in examples]
        labels = {label for graph in graphs for label in graph.labels}
        attributes = {name for graph in graphs for row in graph.attributes for name in row}
        predicates = {name for graph in graphs for name in graph.predicates}
        rows = {name: row for row, name in enumerate(names.objects)}
        self.covered_rows = {
            label: [
                rows[name] for name in lexicon.objects.find_covered_names(label) if name in rows
            ]
            for label in labels
        }
        self._heatmap_classes = {x: _find_heatmap_class(x, heatmap_names) for x in labels}
        self._object_rows = _find_rows(labels, names.objects, lexicon.objects)
        self._attribute_rows = _find_rows(attributes, names.attributes, lexicon.attributes)
        self._predicate_rows = _find_rows(
            predicates | set(names.predicates), names.predicates, lexicon.predicates
        )

    def count_labels(self, examples: Sequence[Example]) -> dict[str, NDArray[np.float64]]:
        """Return how often each row is labeled; for predicates, per style."""
        names = self._names
        counts = {
            "objects": np.zeros(len(names.get_rows("objects")) + 1),
            "attributes": np.zeros(len(names.attributes) + 1),
            "predicates": np.zeros((len(names.get_rows("predicates")) + 1, len(STYLES))),
        }
        for example in examples:
            graph, predicate_rows = example.graph, self._map_predicates(example, example.graph)
            for rows, style in zip(predicate_rows.T, self._get_styles(example), strict=True):
                np.add.at(counts["predicates"][:, style], rows, 1)
            if example.image_path:
                np.add.at(counts["objects"], self._map_objects(example, graph).ravel(), 1)
                np.add.at(counts["attributes"], self._map_attributes(graph).ravel(), 1)
        return {kind: values[:-1] for kind, values in counts.items()}  # the last row counts -1

    def __call__(self, sample: Sample) -> Mapping[str, NDArray[Any]]:
        example, graph, rng = sample.example, sample.graph, sample.rng
        object_rows = self._map_objects(example, graph)
        is_related = np.isin(np.arange(len(graph.labels)), graph.pairs)
        scores = _get_object_scores(graph)
        priority = is_related + 2.0 * (scores >= 1) + scores * rng.random(len(scores))
        selected = np.argsort(-priority)[:MAX_OBJECTS]
        input_rows = []
        for index in selected.tolist():
            row, covered = int(object_rows[index].max()), self.covered_rows[graph.labels[index]]
            if covered and (row < 0 or rng.random() < _HYPONYM_PROBABILITY):
                row = covered[rng.integers(len(covered))]
            input_rows.append(row)
        slots = np.full(len(graph.labels), -1)
        slots[selected] = np.arange(len(selected))
        triplets = np.hstack([slots[graph.pairs], self._map_predicates(example, graph)])
        triplets = rng.permutation(triplets[(triplets[:, :2] >= 0).all(axis=1)])[:MAX_TRIPLETS]
        teacher_targets = {}
        if self._teacher_directory and example.image_path and not example.is_validation:
            teacher_targets = read_teacher_targets(self._teacher_directory, sample, selected)
        return {
            **teacher_targets,
            "heatmap_classes": np.array([self._heatmap_classes[x] for x in graph.labels], np.int64),
            "object_rows": object_rows,
            "attribute_rows": self._map_attributes(graph),
            "selected_indices": selected,
            "input_rows": np.array(input_rows, np.int64),
            "triplets": triplets,
            "styles": np.array(self._get_styles(example)),
            "has_relations": np.array([bool(example.graph.predicates)], np.float32),
        }

    def _get_styles(self, example: Example) -> tuple[int, int]:
        """Return the style in built-in names, and the native style or -1."""
        native_style = -1 if example.is_auxiliary else STYLES.index("native")
        return self._styles[example.source_index], native_style

    def _map_objects(self, example: Example, graph: SceneGraph) -> NDArray[np.int64]:
        """(N, 2): each label's built-in row and native row, or -1."""
        rows = np.full((len(graph.labels), 2), -1)
        rows[:, 0] = [self._object_rows[label] for label in graph.labels]
        # Model-labeled objects follow the main dataset's conventions in every source.
        for index in np.flatnonzero((_get_object_scores(graph) < 1) | (not example.is_auxiliary)):
            if (row := self._native.find_object(graph.labels[index])) is not None:
                rows[index, 1] = len(self._names.objects) + row
        return rows

    def _map_predicates(self, example: Example, graph: SceneGraph) -> NDArray[np.int64]:
        """(R, 2): each predicate's built-in row and native row, or -1."""
        rows = np.full((len(graph.predicates), 2), -1)
        for index, name in enumerate(graph.predicates):
            rows[index, 0] = self._predicate_rows.get(name, -1)
            if not example.is_auxiliary and (row := self._native.find_predicate(name)) is not None:
                rows[index, 1] = len(self._names.predicates) + row
        return rows

    def _map_attributes(self, graph: SceneGraph) -> NDArray[np.int64]:
        rows = np.full((len(graph.labels), max(map(len, graph.attributes), default=0)), -1)
        for index, names in enumerate(graph.attributes):
            rows[index, : len(names)] = [self._attribute_rows[name] for name in names]
        return rows


def _get_object_scores(graph: SceneGraph) -> NDArray[np.floating[Any]]:
    return np.ones(len(graph.labels)) if graph.object_scores is None else graph.object_scores


def _find_heatmap_class(label: str, heatmap_names: Sequence[str]) -> int:
    """Return the index of the label's family, else of its category, else the last index."""
    index = load_lexicon().objects
    entries = [index.entries[name] for name in index.find_covered_names(label)]
    families = {entry.family for entry in entries}
    candidates = [*(families if len(families) == 1 else ()), *(x.category for x in entries[:1])]
    found = (heatmap_names.index(name) for name in candidates if name in heatmap_names)
    return next(found, len(heatmap_names) - 1)


def _find_rows(words: set[str], row_names: Sequence[str], index: NameIndex) -> dict[str, int]:
    rows = {name: row for row, name in enumerate(row_names)}
    return {word: rows.get(index.find_name(word) or word, -1) for word in words}
