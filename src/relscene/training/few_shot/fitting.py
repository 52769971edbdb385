"""Fits an adapter. Each prior is centered on the starting model's zero-shot answer.

Every detection that matches no label is a negative, so a label that each image has is still
predicted only where the network sees it. Shapes are as in ``inference.adapter``, with T true rows.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from relscene.checkpoints.metadata import AdapterMetadata
from relscene.evaluation.protocols import MATCH_IOU
from relscene.inference import adapter as adapter_ops
from relscene.inference.adapter import Adapter, Inputs
from relscene.inference.adapter_mapping import build_predicate_matrix, find_indices
from relscene.inference.triplets import ImagePredictions
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Ints, Mask
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary
from relscene.text.lexicon import match_objects
from relscene.training.few_shot.regression import Prior, fit_regression
from relscene.training.few_shot.samples import Sample
from relscene.training.few_shot.settings import FewShotRecipe

_UNRELATED_AFFINITY = 0.02
# An end of a predicate is exclusive if this fraction of at least this many have one relation.
_EXCLUSIVE_FRACTION, _MIN_EXCLUSIVE_COUNT = 0.95, 10


def compute_end_ious(
    truth: SceneGraph, boxes: Floats, labels: Sequence[str], pairs: Ints
) -> Floats:
    """Return the IoU (2, R, T) of subjects and of objects, or 0 where their labels differ."""
    is_equal = np.equal.outer(np.array(labels, str), np.array(truth.labels, str))
    ious: Floats = box_ops.iou_matrix(boxes, truth.boxes) * is_equal
    return ious[pairs.T[:, :, None], truth.pairs.T[:, None]]


def fit_adapter(
    samples: Sequence[Sample], metadata: AdapterMetadata, recipe: FewShotRecipe
) -> Adapter:
    """Return the adapter of ``samples``, not yet calibrated."""
    names, matrix = (
        Vocabulary(metadata.objects, metadata.predicates),
        build_predicate_matrix(metadata),
    )
    affinities = _estimate_affinities(samples, metadata, names, recipe.regularization)
    label_count, deviation = len(names.objects), recipe.regularization**-0.5

    def build_object_batch(sample: Sample) -> tuple[Inputs, Mask]:
        predictions = sample.read_predictions()
        inputs = adapter_ops.build_object_inputs(predictions, affinities)
        return inputs, _match_objects(sample.graph, predictions, names)

    prior = Prior((1, 0.5, 0, 0), (0.3, 0.3, 0.3, 2), deviation)
    objects = fit_regression(map(build_object_batch, samples), len(samples), prior, recipe.seed)

    def build_relation_batch(sample: Sample) -> tuple[Inputs, Mask]:
        predictions, truth = sample.read_predictions(), sample.graph
        inputs = adapter_ops.build_object_inputs(predictions, affinities)
        predictions = adapter_ops.merge_candidates(
            adapter_ops.relabel_objects(predictions, objects.compute_probabilities(inputs)),
            label_count,
        )
        labels = [names.objects[index] for index in predictions.label_indices.tolist()]
        ious = compute_end_ious(truth, predictions.boxes, labels, predictions.pair_indices)
        predicates = find_indices(truth.predicates, names.find_predicate)
        is_match = ious.min(axis=0) >= MATCH_IOU
        targets = is_match @ np.equal.outer(predicates, np.arange(len(names.predicates)))
        return adapter_ops.build_relation_inputs(predictions, matrix, label_count), targets

    prior = Prior((1, 1, 1, 0, 0, 0), (0.3, 0.3, 0.3, 1, 1, 2), deviation)
    relations = fit_regression(map(build_relation_batch, samples), len(samples), prior, recipe.seed)
    relations = adapter_ops.add_label_logits(relations, _estimate_label_logits(samples, names))
    return Adapter(metadata, affinities, objects, relations, _find_exclusive_ends(samples, names))


def _match_objects(truth: SceneGraph, predictions: ImagePredictions, names: Vocabulary) -> Mask:
    """Return which detections (N, C) lie on a true object of each label."""
    labels = find_indices(truth.labels, names.find_object)
    is_match = box_ops.iou_matrix(predictions.boxes, truth.boxes) >= MATCH_IOU
    targets: Mask = is_match @ np.equal.outer(labels, np.arange(len(names.objects)))
    return targets


def _estimate_affinities(
    samples: Sequence[Sample], metadata: AdapterMetadata, names: Vocabulary, prior_count: float
) -> Floats:
    """Return the score-weighted fraction (S, C) of each source label's detections that match.

    The lexicon's answer counts as ``prior_count`` detections.
    """
    source = Vocabulary(metadata.source_objects, ())
    hits = np.full((len(source.objects), len(names.objects)), _UNRELATED_AFFINITY)
    for column, name in enumerate(names.objects):
        for row, weight in match_objects(name, source.objects).items():
            hits[row, column] = weight
        if (own_row := source.find_object(name)) is not None:
            hits[own_row, column] = 1
    hits, totals = prior_count * hits, np.full((len(hits), 1), float(prior_count))
    for sample in samples:
        predictions = sample.read_predictions()
        rows, scores = predictions.label_indices, predictions.object_scores[:, None]
        np.add.at(hits, rows, scores * _match_objects(sample.graph, predictions, names))
        np.add.at(totals, rows, scores)
    affinities: Floats = (hits / totals).astype(np.float32)
    return affinities


def _estimate_label_logits(samples: Sequence[Sample], names: Vocabulary) -> Floats:
    """Return (2, C, P): 0 for a label that was seen as the predicate's subject, or object.

    Any other has the Good-Turing log probability of a new label, so no worker wears a worker.
    """
    counts = np.zeros((2, len(names.objects), len(names.predicates)))
    for graph in (sample.graph for sample in samples):
        labels = find_indices(graph.labels, names.find_object)[graph.pairs.T]
        predicates = find_indices(graph.predicates, names.find_predicate)
        np.add.at(counts, (np.arange(2)[:, None], labels, predicates), 1)
    unseen_rates = ((counts == 1).sum(axis=1) + 1) / (counts.sum(axis=1) + 1)
    logits: Floats = (counts == 0) * np.log(unseen_rates)[:, None]
    return logits


def _find_exclusive_ends(samples: Sequence[Sample], names: Vocabulary) -> Mask:
    """Return (P, 2): a hat has one wearer, but a table holds many things."""
    totals, singles = np.zeros((2, len(names.predicates), 2))
    for graph in (sample.graph for sample in samples):
        predicates = find_indices(graph.predicates, names.find_predicate).tolist()
        relations = set(zip(predicates, map(tuple, graph.pairs.tolist()), strict=True))
        counts = Counter((p, side, pair[side]) for p, pair in relations for side in (0, 1))
        for (predicate, side, _), count in counts.items():
            totals[predicate, side] += 1
            singles[predicate, side] += count == 1
    mask: Mask = (totals >= _MIN_EXCLUSIVE_COUNT) & (singles >= _EXCLUSIVE_FRACTION * totals)
    return mask
