"""The starting model's predictions for each training image, stored on disk."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from relscene.checkpoints.format import Checkpoint
from relscene.filesystem import hash_value, write_atomically
from relscene.formats.image import read_header
from relscene.inference.backends import Arrays, RuntimeOptions
from relscene.inference.graphs import flatten_fields, select_fields
from relscene.inference.image_reader import ImageReader
from relscene.inference.label_space import LabelSpace, LabelSpaceFactory, NameLists
from relscene.inference.postprocessing import get_box_scale
from relscene.inference.session import InferenceSession
from relscene.inference.triplets import ImagePredictions
from relscene.models.trainable import Example
from relscene.progress import track_progress
from relscene.structures import boxes as box_ops
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import Predictions
from relscene.structures.vocabulary import Vocabulary
from relscene.text.lexicon import load_lexicon

_ALIAS_IMAGES_PER_LABEL, _MAX_ALIAS_IMAGE_COUNT = 30, 200
_MAX_ALIASES_PER_LABEL, _MIN_ALIAS_FRACTION = 12, 0.1


@dataclass(frozen=True)
class Sample:
    """An example, and the file with its predictions in the source and in the data set's names."""

    example: Example
    path: Path

    @property
    def graph(self) -> SceneGraph:
        """The true graph, with boxes in 0..1."""
        return self.example.graph

    def read_truth(self) -> SceneGraph:
        """Return the true graph, with boxes in pixels."""
        assert self.example.image_path is not None
        header = read_header(self.example.image_path)
        graph = self.graph.replace(width=header.width, height=header.height)
        return graph.replace(boxes=graph.boxes * get_box_scale(graph))

    def read_predictions(self, *, is_zero_shot: bool = False) -> ImagePredictions:
        """Return the predictions in the source names, or else in the data set's."""
        return Predictions(**select_fields(str(int(is_zero_shot)), load_file(self.path)))


class SampleBuilder:
    """Runs the starting model. A file in ``directory`` from an interrupted run is reused."""

    def __init__(self, checkpoint: Checkpoint, options: RuntimeOptions, directory: Path) -> None:
        self._session, self._directory = InferenceSession(checkpoint, options), directory
        self._session.load_graph("sgdet")
        self.label_spaces = LabelSpaceFactory(checkpoint, self._session.backend)
        self._image_reader = ImageReader(checkpoint.metadata)
        self._key = checkpoint.identity, str(self._session.backend)

    def build_samples(
        self, examples: Sequence[Example], name_lists: Sequence[NameLists], description: str
    ) -> list[Sample]:
        """Predict each example under each of ``name_lists``."""
        spaces = [self.label_spaces.get_label_space(names) for names in name_lists]
        key, samples = hash_value((self._key, name_lists)), []
        for example in track_progress(examples, description):
            path = self._directory / f"{hash_value((key, example.image_hash))[:32]}.safetensors"
            if not path.exists():
                self._write_predictions(example, spaces, path)
            samples.append(Sample(example, path))
        return samples

    def _write_predictions(self, example: Example, spaces: list[LabelSpace], path: Path) -> None:
        assert example.image_path is not None
        views = self._image_reader.read_image(example.image_path).views
        arrays: Arrays = {}
        results = self._session.detect_with_each(views, [space.text for space in spaces])
        for index, (space, predictions) in enumerate(zip(spaces, results, strict=True)):
            if index:  # only the adapter reads the relation embeddings
                embeddings = predictions.relation_embeddings[:, :1]
                predictions = predictions._replace(relation_embeddings=embeddings)
            arrays |= flatten_fields(str(index), space.map_predictions(predictions))
        with write_atomically(path) as temporary_path:
            save_file({k: np.ascontiguousarray(v) for k, v in arrays.items()}, temporary_path)

    def find_aliases(self, examples: Sequence[Example]) -> list[str]:
        """Return the names that the starting model usually gives to each label's true boxes."""
        image_counts, selected = Counter[str](), []
        for example in examples:
            labels = set(example.graph.labels)
            if any(image_counts[label] < _ALIAS_IMAGES_PER_LABEL for label in labels):
                image_counts.update(labels)
                selected.append(example)
        selected = selected[:: len(selected) // _MAX_ALIAS_IMAGE_COUNT + 1]
        names, entries = self.label_spaces.default_names, load_lexicon().objects.entries
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for sample in self.build_samples(selected, [names], "Naming the boxes"):
            predictions = sample.read_predictions()
            ious = box_ops.iou_matrix(sample.graph.boxes, predictions.boxes)
            for label, iou in zip(sample.graph.labels, ious, strict=True):
                if (scores := (iou >= 0.5) * iou * predictions.object_scores).any():
                    name = names.object_names[predictions.label_indices[scores.argmax()]]
                    counts[label][entries[name].family if name in entries else name] += 1
        return [
            name
            for label in sorted(counts)
            for name, count in counts[label].most_common(_MAX_ALIASES_PER_LABEL)
            if count > 1 or count >= _MIN_ALIAS_FRACTION * counts[label].total()
        ]


def extend_names(names: Vocabulary, extra_names: Vocabulary) -> Vocabulary:
    """Append the ``extra_names`` that are no synonym of a listed one: two would share its score."""
    lexicon, lists = load_lexicon(), []
    for index, listed, extras in (
        (lexicon.objects, names.objects, extra_names.objects),
        (lexicon.predicates, names.predicates, extra_names.predicates),
    ):
        seen = {index.find_name(name) or name for name in listed}
        new_names = {index.find_name(name) or name: name for name in reversed(extras)}
        lists.append([*listed, *(new_names[key] for key in sorted(new_names.keys() - seen))])
    return Vocabulary(*lists)
