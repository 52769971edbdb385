"""The metrics as plain loops over their definitions, sharing no code with the evaluator."""

from collections import Counter
from statistics import mean


def compute_iou(a, b):
    def compute_area(x1, y1, x2, y2):
        return max(x2 - x1 + 1, 0) * max(y2 - y1 + 1, 0)

    intersection = compute_area(
        *map(max, a[:2], b[:2], strict=False), *map(min, a[2:], b[2:], strict=False)
    )
    return intersection / (compute_area(*a) + compute_area(*b) - intersection)


def list_triplets(graph, relations):
    """Return each relation as (names, subject box, object box, score)."""
    endpoints = [(graph.objects[r.subject], graph.objects[r.object], r) for r in relations]
    return [((s.label, r.predicate, o.label), s.box, o.box, r.score) for s, o, r in endpoints]


def compute_triplet_iou(a, b, union_box):
    def compute_union(_, first, second, __):
        return (
            *map(min, first[:2], second[:2], strict=False),
            *map(max, first[2:], second[2:], strict=False),
        )

    if a[0] != b[0]:
        return 0
    return (
        compute_iou(compute_union(*a), compute_union(*b))
        if union_box
        else min(compute_iou(a[1], b[1]), compute_iou(a[2], b[2]))
    )


def rank_triplets(graph, per_pair, score_threshold):
    kept = []
    for relation in sorted(graph.relations, key=lambda relation: -relation.score):
        pair_predicates = [r.predicate for r in kept if r[:3:2] == relation[:3:2]]
        if (
            relation.score > score_threshold
            and relation.predicate not in pair_predicates
            and len(pair_predicates) < per_pair
        ):
            kept.append(relation)
    return list_triplets(graph, kept)


def find_matched_targets(targets, predictions, one_to_one, union_box):
    hit = set()
    for candidate in predictions:
        overlaps = {
            index: compute_triplet_iou(candidate, target, union_box)
            for index, target in enumerate(targets)
        }
        unassigned = [index for index in overlaps if overlaps[index] >= 0.5 and index not in hit]
        hit.update([max(unassigned, key=overlaps.get)] if unassigned and one_to_one else unassigned)
    return hit


def compute_recalls(true, predicted, protocol, k, *, constrained, union_box=False):
    """Return R@k and mR@k."""
    open_images = protocol == "open-images"
    per_pair = (2 if open_images else 1) if constrained else 1000
    images = []
    for graph, prediction in zip(true, predicted, strict=True):
        predictions = rank_triplets(prediction, per_pair, 1e-5 if open_images else -1)[:k]
        hit = find_matched_targets(
            list_triplets(graph, graph.relations), predictions, protocol == "vrd", union_box
        )
        images.append([(name, index in hit) for index, name in enumerate(graph.predicates)])

    def compute_recall(names):
        targets = [[hit for name, hit in image if name in names] for image in images]
        if protocol == "vg":
            return 100 * mean(mean(hits) for hits in targets if hits)
        return 100 * sum(map(sum, targets)) / sum(map(len, targets))

    names = {name for graph in true for name in graph.predicates}
    return compute_recall(names), mean(compute_recall({name}) for name in names)


def compute_average_precision(predictions, targets, similarity, is_match):
    """PASCAL VOC AP of (image, item, score) ``predictions`` against (image, item) ``targets``."""
    assigned, precisions = set(), []
    for count, (image, item, _) in enumerate(sorted(predictions, key=lambda g: -g[2]), 1):
        ious = {
            index: similarity(item, target)
            for index, (i, target) in enumerate(targets)
            if i == image
        }
        best = max(ious, key=ious.get, default=None)
        if best is not None and is_match(ious[best]) and best not in assigned:
            assigned.add(best)
            precisions.append(len(assigned) / count)
    return 100 * sum(max(precisions[index:]) for index in range(len(precisions))) / len(targets)


def compute_detection_map(true, predicted):
    predictions = [(i, item) for i, graph in enumerate(predicted) for item in graph.objects]
    targets = [(i, item) for i, graph in enumerate(true) for item in graph.objects]
    return mean(
        compute_average_precision(
            [(i, item.box, item.score) for i, item in predictions if item.label == label],
            [(i, item.box) for i, item in targets if item.label == label],
            compute_iou,
            lambda value: value >= 0.5,
        )
        for label in {item.label for _, item in targets}
    )


def compute_weighted_map(true, predicted, union_box):
    predictions = [
        (i, t) for i, graph in enumerate(predicted) for t in rank_triplets(graph, 2, 1e-5)[:100]
    ]
    targets = [
        (i, t) for i, graph in enumerate(true) for t in list_triplets(graph, graph.relations)
    ]
    total = 0
    for name, count in Counter(t[0][1] for _, t in targets).items():
        total += count * compute_average_precision(
            [(i, t, t[3]) for i, t in predictions if t[0][1] == name],
            [(i, t) for i, t in targets if t[0][1] == name],
            lambda a, b: compute_triplet_iou(a, b, union_box),
            lambda value: value > 0.5,
        )
    return total / len(targets)
