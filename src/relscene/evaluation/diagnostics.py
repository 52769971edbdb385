"""Warnings that explain why scores may be low or misleading."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from relscene.datasets.selection import format_name_list
from relscene.evaluation.accumulator import MatchAccumulator
from relscene.evaluation.error_analysis import GraphComparison
from relscene.evaluation.graph_table import NameEncoder
from relscene.evaluation.ground_truth import TripletNames
from relscene.evaluation.prediction_statistics import has_normalized_boxes
from relscene.evaluation.protocols import MERGE_IOU, Task
from relscene.structures.boxes import Ints
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary, normalize_name

_LOW_FRACTION, _HIGH_FRACTION = 0.1, 0.9
_SAME_BOX_IOU = 0.9  # an input box may be returned rounded or clipped
_MIN_BOX_FORMAT_FRACTION = 0.02  # of the images; a conversion improves a few by chance
_MIN_UNUSED_FRACTION = 0.01  # of the targets; a model often never predicts the rarest names
_BOX_FORMAT = "Boxes must be [x1, y1, x2, y2] in pixels of the upright image."


def count_unknown_names(accumulator: MatchAccumulator) -> dict[str, dict[str, int]]:
    """Count the predicted labels and predicates that the ground truth lacks, most common first."""
    encoder, statistics = accumulator.encoder, accumulator.statistics
    return {
        kind: {names.names[i]: count for i, count in counts.most_common() if i >= names.known_count}
        for kind, names, counts in (
            ("labels", encoder.labels, statistics.label_counts),
            ("predicates", encoder.predicates, statistics.predicate_counts),
        )
    }


def collect_warnings(accumulator: MatchAccumulator, unseen: Iterable[TripletNames]) -> list[str]:
    """Return the warnings about the predictions and the ``unseen`` list, most severe first."""
    statistics, encoder, truth = accumulator.statistics, accumulator.encoder, accumulator.truth
    warnings, settings = [*_check_images(accumulator)], accumulator.settings
    unknown_names = count_unknown_names(accumulator)
    for kind, names, counts, true_indices in (
        ("labels", encoder.labels, statistics.label_counts, truth.table.labels),
        ("predicates", encoder.predicates, statistics.predicate_counts, truth.table.predicates),
    ):
        is_closed = truth.has_vocabulary and kind == "predicates"
        unknown = unknown_names[kind]
        warnings += _check_names(kind, names, unknown, counts, true_indices, is_closed=is_closed)
    warnings += (box_warnings := [*_check_box_formats(accumulator)])
    if sample := [
        GraphComparison(truth.graphs[image], graph, encoder)
        for image, graph in statistics.sample.items()
    ]:
        if not box_warnings:
            warnings += _check_detections(sample)
        warnings += _check_task(sample, settings.task)
        if not settings.merge_duplicates and not settings.task.provides_boxes:
            warnings += _check_duplicates(statistics.sample.values())
    return [*warnings, *_check_unseen(unseen, truth.vocabulary), *_check_rankings(accumulator)]


def _compute_fraction(masks: Iterable[ArrayLike]) -> float:
    values = np.concatenate(list(masks))
    return float(values.mean()) if len(values) else 0.0


def _check_images(accumulator: MatchAccumulator) -> Iterator[str]:
    truth, matcher = accumulator.truth, accumulator.image_matcher
    missing = accumulator.missing_predictions
    conflicts = [
        query
        for query, index in matcher.conflicts.items()
        if index < len(truth.graphs) and not accumulator.has_prediction[index]
    ]
    if conflicts:
        yield (
            f"Predictions from other directories are not scored ({len(conflicts):,}): "
            f"{matcher.describe_conflict(conflicts[0])}."
        )
    unmatched_count = matcher.unmatched_count - len(conflicts)
    if len(missing) == len(truth.graphs) and unmatched_count and not conflicts:
        yield (
            "Image names do not match, so every score is 0: the predictions have "
            f"{matcher.first_query} and the truth has {missing[0]}."
        )
        return
    if missing:
        yield (
            f"Images with no prediction count as 0 ({len(missing):,} of {len(truth.graphs):,}): "
            f"{format_name_list(missing)}."
        )
    if unmatched_count:
        yield f"Predictions for images that the truth lacks are not scored ({unmatched_count:,})."
    for index, query in list(matcher.moved_paths.items())[:1]:
        yield (
            f"Images are matched as a moved directory tree ({len(matcher.moved_paths):,}), "
            f"such as {query} with {truth.images[index]}."
        )
    for sizes, message in (
        (accumulator.statistics.rescaled, "Predictions are rescaled to the true image size"),
        (accumulator.statistics.rotated, "Width and height are swapped; check the EXIF rotation"),
    ):
        if sizes:
            examples = (f"{truth.images[image]} ({text})" for image, text in sizes.items())
            yield f"{message} ({len(sizes):,}): {format_name_list(examples, 3)}."


def _check_names(
    kind: str,
    encoder: NameEncoder,
    unknown: Collection[str],
    predicted_counts: Counter[int],
    true_indices: Ints,
    *,
    is_closed: bool,
) -> Iterator[str]:
    true_counts = Counter(true_indices.tolist()).most_common()
    unused = {repr(encoder.names[i]): n for i, n in true_counts if i not in predicted_counts}
    # A model may know more names than a small test set uses; the report lists those separately.
    if unknown and (is_closed or sum(unused.values()) >= _MIN_UNUSED_FRACTION * len(true_indices)):
        suffix = f", and never {format_name_list(unused)}" if unused else ""
        yield (
            f"Some {kind} do not match: the predictions have {format_name_list(map(repr, unknown))}"
            f", which the truth lacks{suffix}. Names are matched, not ids."
        )
    aliases = [
        f"{name!r} as {encoder.names[index]!r}"
        for name, index in encoder.items()
        if normalize_name(name) != normalize_name(encoder.names[index])
    ]
    if aliases:
        yield f"Some {kind} are matched under another spelling: {format_name_list(aliases)}."


def _check_unseen(triplets: Iterable[TripletNames], vocabulary: Vocabulary) -> Iterator[str]:
    finders = vocabulary.find_object, vocabulary.find_predicate, vocabulary.find_object
    names = (pair for triplet in triplets for pair in zip(triplet, finders, strict=True))
    if unknown := dict.fromkeys(repr(name) for name, find in names if find(name) is None):
        yield f"The unseen triplets have names that the truth lacks: {format_name_list(unknown)}."


def _check_box_formats(accumulator: MatchAccumulator) -> Iterator[str]:
    truth, statistics = accumulator.truth, accumulator.statistics

    def format_images(indices: Collection[int]) -> str:
        names = format_name_list((str(truth.images[i]) for i in sorted(indices)), 3)
        return f"in {len(indices):,} of {len(truth.graphs):,} images ({names})"

    if images := [i for i, graph in enumerate(truth.graphs) if has_normalized_boxes(graph)]:
        yield (
            f"The true boxes are fractions of the image's size {format_images(images)}. IoU counts "
            f"whole pixels, so these scores mean nothing. {_BOX_FORMAT}"
        )
    suspects = {"fractions of the image's size": statistics.normalized.difference(images)}
    for box_format, count in Counter(statistics.box_formats.values()).most_common(1):
        if count >= _MIN_BOX_FORMAT_FRACTION * accumulator.has_prediction.sum():
            suspects[box_format] = {i for i, f in statistics.box_formats.items() if f == box_format}
    for box_format, indices in suspects.items():
        if indices:
            yield (
                f"The coordinates do not match: the predicted boxes appear to be {box_format} "
                f"{format_images(indices)}. {_BOX_FORMAT}"
            )


def _check_detections(sample: list[GraphComparison]) -> Iterator[str]:
    box_recall = _compute_fraction(item.same_box.any(axis=1) for item in sample)
    recall = _compute_fraction((item.same_box & item.same_label).any(axis=1) for item in sample)
    if box_recall < _LOW_FRACTION:
        yield (
            f"The coordinates do not match: in a sample, {box_recall:.0%} of the true objects have "
            f"a predicted box of any label. {_BOX_FORMAT}"
        )
    elif recall < _LOW_FRACTION * box_recall:
        yield (
            f"The boxes match but their labels do not: in a sample, {box_recall:.0%} of the true "
            f"objects have a predicted box, and {recall:.0%} one with the correct label. Check "
            "the mapping from class ids to names."
        )


def _check_task(sample: list[GraphComparison], task: Task) -> Iterator[str]:
    """Warn if the model appears to have received other inputs than ``task`` provides."""
    masks = [item.ious >= _SAME_BOX_IOU for item in sample]
    has_true_boxes = _compute_fraction(mask.any(axis=0) for mask in masks) > _HIGH_FRACTION
    if not task.provides_boxes:
        if has_true_boxes:
            yield (
                "The predicted boxes equal the true boxes. If the model was given them, the task "
                "is sgcls or predcls."
            )
        return
    is_true_object = ((m & item.same_label).any(0) for m, item in zip(masks, sample, strict=True))
    if not has_true_boxes:
        yield f"{task.title} gives the model the true boxes, but these predictions have others."
    elif task.provides_labels and _compute_fraction(is_true_object) <= _HIGH_FRACTION:
        yield f"{task.title} gives the model the true labels, but these predictions have others."
    elif task.provides_labels and any(item.prediction.predicates for item in sample):
        annotated = _compute_fraction(item.match_pairs(union_box=False).any(0) for item in sample)
        sizes = ((len(item.truth.labels), len(item.truth.pairs)) for item in sample)
        has_unrelated_pairs = any(n * (n - 1) > pair_count for n, pair_count in sizes)
        if task.provides_pairs and annotated <= _HIGH_FRACTION:
            yield f"{task.title} gives the model the true pairs, but these predictions have others."
        elif not task.provides_pairs and annotated == 1 and has_unrelated_pairs:
            yield (
                "Only pairs that the truth relates are predicted. If the model was given them, "
                f"the task is predicate, and these scores are too high for {task.title}."
            )


def _check_duplicates(graphs: Iterable[SceneGraph]) -> Iterator[str]:
    pair_count = merged_count = 0
    for graph in graphs:
        pair_count += len(np.unique(graph.pairs, axis=0))
        merged_count += len(np.unique(graph.merge_duplicates(MERGE_IOU).pairs, axis=0))
    if merged_count < _HIGH_FRACTION * pair_count:
        yield (
            f"In a sample, {1 - merged_count / pair_count:.0%} of the predicted pairs repeat "
            "another through duplicate boxes, which bypasses the graph constraint. Use "
            "--merge-duplicates."
        )


def _check_rankings(accumulator: MatchAccumulator) -> Iterator[str]:
    statistics, task = accumulator.statistics, accumulator.settings.task
    max_count, max_k = statistics.max_relation_count, accumulator.settings.ks[-1]
    if 0 < max_count < max_k and not task.provides_pairs:
        yield (
            f"The longest predicted list has {max_count} of the {max_k} relations that are scored. "
            "`relscene predict --top 100 --threshold 0` gives more."
        )
    if max_count and not statistics.constraint_has_effect:
        yield "The graph constraint removes no prediction, so the ng- metrics equal the others."
    unscored_objects = () if task.provides_labels else statistics.unscored_objects
    for images, message in (
        (statistics.unscored_relations, "Relations without scores are ranked in the order given"),
        (statistics.unsorted, "Relations that are not listed best first are ranked by score"),
        (unscored_objects, "Unscored objects tie in mAP"),
    ):
        if images:
            yield f"{message} ({len(images):,} of {len(accumulator.truth.graphs):,} images)."
