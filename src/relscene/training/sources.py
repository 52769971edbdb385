"""Reads and validates a recipe's data sets, and converts them to examples in one vocabulary."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from relscene.datasets import Dataset, open_dataset
from relscene.datasets.selection import format_name_list, select_rows
from relscene.errors import DataError, ImageError
from relscene.filesystem import hash_file
from relscene.formats.image import load_image
from relscene.models.trainable import Example
from relscene.progress import track_progress
from relscene.structures import boxes as box_ops
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import (
    Vocabulary,
    canonicalize_object,
    canonicalize_predicate,
    normalize_name,
)
from relscene.training.recipe import Recipe, Source

log = logging.getLogger(__name__)

_MAX_VALIDATION_IMAGES, _MIN_IMAGES_TO_SPLIT = 1000, 8
_MAX_OUTSIDE_FRACTION = 0.2  # of boxes that lie mostly outside their images
_DECODER_THREAD_COUNT = 8

type NameSelector = Callable[[Vocabulary, tuple[str, ...]], tuple[Vocabulary, tuple[str, ...]]]


@dataclass(frozen=True)
class TrainingSet:
    """The examples of a recipe. ``validation_examples`` come from ``validation_dataset``."""

    vocabulary: Vocabulary
    attribute_names: tuple[str, ...]
    examples: list[Example]
    validation_examples: list[Example]
    validation_dataset: Dataset | None


def open_source(source: Source, data_directory: Path) -> Dataset:
    """Open the data set that a recipe entry names."""
    return open_dataset(
        data_directory / source.path,
        split=source.split,
        images=source.images and data_directory / source.images,
        only=source.only and data_directory / source.only,
        box_frame=source.box_frame,
    )


def read_training_set(
    recipe: Recipe,
    data_directory: Path,
    select_names: NameSelector = lambda *names: names,
    datasets: Sequence[Dataset] = (),
    *,
    keep_negatives: bool = False,
) -> TrainingSet:
    """Read every source. ``select_names`` maps the main sources' names to the model's.

    ``datasets``, if given, are the sources, already opened. ``keep_negatives`` keeps the graphs
    without objects.
    """
    main_indices = [index for index, source in enumerate(recipe.sources) if not source.auxiliary]
    if not main_indices:
        raise DataError("every source is auxiliary; at least one must provide the model's names")
    datasets = datasets or [open_source(source, data_directory) for source in recipe.sources]
    main_sources = [(recipe.sources[index], datasets[index]) for index in main_indices]
    vocabulary, attribute_names = select_names(*_collect_names(main_sources))
    groups = [
        read_examples(dataset, source, index, vocabulary, recipe.merge_iou)
        for index, (source, dataset) in enumerate(zip(recipe.sources, datasets, strict=True))
    ]
    validation_dataset, validation, index = None, [], main_indices[0]
    if source := recipe.validation:
        index = [each.name for each in recipe.sources].index(source.name) if source.name else index
        validation_dataset = open_source(source, data_directory)
        validation = read_examples(validation_dataset, source, index, vocabulary, recipe.merge_iou)
    elif hashes := _select_validation_hashes(groups[index], recipe.validation_fraction):
        rows = [row for row, each in enumerate(groups[index]) if each.image_hash in hashes]
        validation_dataset = select_rows(datasets[index], rows)
        validation = [groups[index][row] for row in rows]
        groups = [[each for each in group if each.image_hash not in hashes] for group in groups]
        log.info("%d images are held out for validation", len(rows))
    examples = [e for group in groups for e in group if keep_negatives or e.graph.labels]
    _check_label_coverage(examples, vocabulary)
    return TrainingSet(
        vocabulary,
        attribute_names,
        _exclude_validation_images(examples, validation),
        [replace(e, is_validation=True) for e in validation if keep_negatives or e.graph.labels],
        validation_dataset,
    )


def hash_examples(examples: Iterable[Example]) -> str:
    """Hash the content of examples, independently of their file names."""
    digest = hashlib.sha256()
    for example in examples:
        graph = example.graph
        origin = example.source_index, example.is_auxiliary, example.image_hash, example.weight
        digest.update(repr((origin, graph.labels, graph.attributes, graph.predicates)).encode())
        for array in (graph.boxes, graph.pairs, graph.object_scores, graph.relation_scores):
            digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()


def _collect_names(sources: Sequence[tuple[Source, Dataset]]) -> tuple[Vocabulary, tuple[str, ...]]:
    objects: list[str] = []
    predicates: list[str] = []
    graphs: list[SceneGraph] = []
    for source, dataset in sources:
        graphs += (source_graphs := list(dataset.graphs))
        names = dataset.vocabulary or Vocabulary(
            _unify_spellings(label for graph in source_graphs for label in graph.labels),
            _unify_spellings(name for graph in source_graphs for name in graph.predicates),
        )
        _add_names(objects, names.objects, source.rename, canonicalize_object)
        _add_names(predicates, names.predicates, source.rename_predicates, canonicalize_predicate)
    if not any(graph.predicates for graph in graphs):
        paths = format_name_list(str(dataset.path) for _, dataset in sources)
        raise DataError(f"{paths}: no relations to learn from")
    attributes = (name for graph in graphs for names in graph.attributes for name in names)
    return Vocabulary(objects, predicates), _unify_spellings(attributes)


def _unify_spellings(names: Iterable[str]) -> tuple[str, ...]:
    """Return the most frequent spelling of names that differ only in case or spacing, sorted."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(names).most_common():
        spellings.setdefault(normalize_name(name), name)
    return tuple(sorted(spellings.values()))


def _add_names(
    known: list[str],
    names: Iterable[str],
    rename: dict[str, str],
    canonicalize: Callable[[str], str],
) -> None:
    """Append the new names. One data set's own names stay distinct, as "wearing" and "wears" do."""
    existing = set(map(canonicalize, known))
    renamed = dict.fromkeys(rename.get(name, name) for name in names)
    known += [name for name in renamed if canonicalize(name) not in existing]


def read_examples(
    dataset: Dataset, source: Source, source_index: int, vocabulary: Vocabulary, merge_iou: float
) -> list[Example]:
    """Return one example per graph, including graphs without a usable object."""
    graphs = list(dataset.graphs)
    paths = [dataset.photo(graph) if source.use_images else None for graph in graphs]
    with ThreadPoolExecutor(_DECODER_THREAD_COUNT) as pool:
        pending = pool.map(_inspect_image, graphs, paths)
        results = list(track_progress(pending, f"Checking {dataset.path.name}", len(graphs)))
    if errors := [result for result in results if isinstance(result, str)]:
        listing = "\n  ".join(errors[:20])
        raise DataError(f"{dataset.path}: {len(errors):,} images are unusable:\n  {listing}")
    inspected = [result for result in results if not isinstance(result, str)]
    boxes = np.concatenate([np.zeros((0, 4)), *(boxes for boxes, _ in inspected)])
    has_area = box_ops.area(boxes) > 0
    if source.use_images and len(boxes):
        if max(graph.boxes.max(initial=0) for graph in graphs) <= 1.01:
            raise DataError(f"{dataset.path}: the boxes lie in 0..1, but must be in pixels")
        inside = box_ops.containment_matrix(boxes[has_area], np.array([[0.0, 0, 1, 1]]))
        if (outside_count := (inside < 0.5).sum()) > _MAX_OUTSIDE_FRACTION * len(boxes):
            raise DataError(
                f"{dataset.path}: {outside_count:,} of {len(boxes):,} boxes lie mostly outside "
                "their images; were the images resized, or are the boxes not [x1, y1, x2, y2]?"
            )
    if not has_area.all():
        log.warning("%s: boxes without area are left out: %d", dataset.path, (~has_area).sum())
    examples = [
        Example(
            _clean_graph(graph, boxes, source, vocabulary, merge_iou),
            source_index,
            is_auxiliary=source.auxiliary,
            image_path=path,
            image_hash=image_hash,
            weight=source.sampling_weight,
        )
        for graph, path, (boxes, image_hash) in zip(graphs, paths, inspected, strict=True)
    ]
    usable_count = sum(bool(example.graph.labels) for example in examples)
    log.info("%s: %d of %d graphs have usable objects", dataset.path, usable_count, len(examples))
    return examples


def _inspect_image(graph: SceneGraph, path: Path | None) -> tuple[box_ops.Floats, str] | str:
    """Return the graph's normalized boxes and its image's hash, or else an error message."""
    if path is None:
        extent = graph.boxes[:, 2:].max(axis=0, initial=1)
        return graph.boxes / ([graph.width or extent[0], graph.height or extent[1]] * 2), ""
    try:
        # The pixels are decoded because a truncated file has a valid header.
        image = load_image(path, detail=32)
    except ImageError as error:
        return str(error)
    if graph.width and graph.height and (graph.width, graph.height) != (image.width, image.height):
        return f"{path} is {image.width} x {image.height}, not {graph.width} x {graph.height}"
    return graph.boxes / ([image.width, image.height] * 2), hash_file(path)


def _clean_graph(
    graph: SceneGraph,
    boxes: box_ops.Floats,
    source: Source,
    vocabulary: Vocabulary,
    merge_iou: float,
) -> SceneGraph:
    """Apply the vocabulary's spelling, clip and merge boxes, and drop self-relations."""
    labels = [source.rename.get(name, name) for name in graph.labels]
    predicates = [source.rename_predicates.get(name, name) for name in graph.predicates]
    graph = graph.replace(
        boxes=boxes.clip(0, 1),
        labels=respell_names(labels, vocabulary.objects, vocabulary.find_object),
        predicates=respell_names(predicates, vocabulary.predicates, vocabulary.find_predicate),
    )
    graph = graph.merge_duplicates(merge_iou) if merge_iou else graph
    is_usable, is_loop = box_ops.area(graph.boxes) > 0, graph.pairs[:, 0] == graph.pairs[:, 1]
    if is_loop.any():
        # VRD marks an unlabeled image with one placeholder box that is related to itself.
        is_usable[np.setdiff1d(graph.pairs[is_loop], graph.pairs[~is_loop])] = False
        graph = graph.keep_relations(~is_loop)
    return graph if is_usable.all() else graph.keep_objects(is_usable)


def respell_names(
    names: Sequence[str], spellings: Sequence[str], find_index: Callable[[str], int | None]
) -> list[str]:
    """Replace each name that ``find_index`` finds with its entry of ``spellings``."""
    return [name if (index := find_index(name)) is None else spellings[index] for name in names]


def _select_validation_hashes(examples: list[Example], fraction: float) -> set[str]:
    """Select validation images by content, so that copies of an image stay on one side."""
    hashes = sorted(
        {each.image_hash for each in examples if each.image_path and each.graph.predicates}
    )
    if not fraction or len(hashes) < _MIN_IMAGES_TO_SPLIT:
        return set()
    return set(hashes[: min(max(round(fraction * len(hashes)), 2), _MAX_VALIDATION_IMAGES)])


def _exclude_validation_images(examples: list[Example], validation: list[Example]) -> list[Example]:
    """Drop the few duplicates that standard splits contain; refuse splits that mostly coincide."""
    hashes = {example.image_hash for example in validation if example.image_path}
    shared = {each.image_hash: each.image_path for each in examples if each.image_hash in hashes}
    paths = format_name_list(map(str, shared.values()))
    if len(shared) > max(1, len(hashes) / 2):
        raise DataError(
            f"{len(shared):,} of {len(hashes):,} validation images are also trained on: {paths}"
        )
    if shared:
        log.warning("Not training on images that are also in the validation set: %s", paths)
    return [example for example in examples if example.image_hash not in hashes]


def _check_label_coverage(examples: list[Example], vocabulary: Vocabulary) -> None:
    """Refuse a fixed vocabulary that lacks most labels, because the model would score 0."""
    counts = Counter(
        label for each in examples if not each.is_auxiliary for label in each.graph.labels
    )
    unknown = Counter(
        {name: counts[name] for name in counts if vocabulary.find_object(name) is None}
    )
    if 2 * unknown.total() > counts.total():
        raise DataError(
            f"the model's vocabulary lacks the labels of {unknown.total() / counts.total():.0%} of "
            f"the objects, such as {format_name_list(name for name, _ in unknown.most_common())}; "
            "fine-tune a model with `relscene train fine-tune --data` and start from that run"
        )
