"""The worst images of an evaluation, with the cause of each false negative."""

import numpy as np

from relscene.evaluation.accumulator import MatchAccumulator
from relscene.evaluation.duplicate_merging import find_clusters
from relscene.evaluation.error_analysis import GraphComparison
from relscene.evaluation.graph_table import build_table
from relscene.evaluation.matching import UNRANKED, rank_triplets
from relscene.evaluation.protocols import Settings
from relscene.evaluation.report import ErrorExample
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import get_predicate_phrase

MAX_CAUSES = 50  # per image; each costs a pass over the prediction


def collect_error_examples(accumulator: MatchAccumulator) -> list[ErrorExample]:
    """Return the images in which false negatives most outnumber true positives, worst first."""
    settings, encoder, examples = accumulator.settings, accumulator.encoder, []
    for image, graph in accumulator.worst_predictions.items():
        if not (rows := np.flatnonzero(accumulator.find_false_negatives(image)).tolist()):
            continue
        if settings.merge_duplicates:
            graph = graph.merge_objects(find_clusters(build_table([graph], encoder)))
        ranks, _ = rank_triplets(build_table([graph], encoder), settings.protocol)
        order = np.argsort(ranks, kind="stable")[: np.count_nonzero(ranks < UNRANKED)]
        truth, ranked = accumulator.truth.graphs[image], graph.keep_relations(order)
        names, causes = truth.node_names, {}
        for row in rows[:MAX_CAUSES]:
            # One relation at a time keeps memory linear in the size of the prediction.
            pair = truth.pairs[row].tolist()
            labels = [truth.labels[index] for index in pair]
            relation = SceneGraph(labels, truth.boxes[pair], [(0, 1)], [truth.predicates[row]])
            comparison = GraphComparison(relation, ranked, encoder)
            causes[row] = _find_cause(comparison, [names[index] for index in pair], settings)
        examples.append(ErrorExample(truth, ranked, len(rows), causes))
    return examples


def _find_cause(comparison: GraphComparison, node_names: list[str], settings: Settings) -> str:
    """Explain why the single true relation is unmatched. Predicted relations are in rank order."""
    prediction = comparison.prediction
    [same_pair] = comparison.match_pairs(union_box=settings.task.union_box)
    if len(ranks := np.flatnonzero(same_pair & comparison.same_predicate[0])):
        if ranks[0] < settings.ks[-1]:
            return "its match was assigned to another true relation"
        return f"correct, but ranked {ranks[0] + 1}"
    if same_pair.any():
        return f'predicted as "{get_predicate_phrase(prediction.predicates[same_pair.argmax()])}"'
    for index, name in enumerate(node_names):
        if not comparison.same_box[index].any():
            return f"no box on {name}"
        if not (comparison.same_box[index] & comparison.same_label[index]).any():
            return f'{name} labeled "{prediction.labels[comparison.ious[index].argmax()]}"'
    return "both objects detected, but not related"
