"""The inputs of the verifier's classifiers, by name.

Shapes: N candidates; S and O candidates of a relation's subject and object; P predicate names.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from relscene.inference.calibrated_filter import get_category
from relscene.inference.referring import geometry
from relscene.inference.referring.evidence import Candidates, ImageEvidence, lookup_label_scores
from relscene.inference.referring.implications import find_implying_predicates, find_verb_phrases
from relscene.inference.referring.terms import Attribute, Predicate
from relscene.inference.referring.verifier import Features
from relscene.structures import boxes as box_ops
from relscene.structures.boxes import Floats, Mask
from relscene.text.lexicon import get_verb, load_lexicon


def _compute_log(values: Any, floor: float = 3e-3) -> Any:
    return np.log(values + floor)


def _has_category(candidates: Candidates, *categories: str) -> Mask:
    if candidates.noun:
        return np.full(len(candidates.labels), candidates.noun.category in categories)
    return np.array([get_category(label) in categories for label in candidates.labels])


def compute_noun_features(evidence: ImageEvidence, candidates: Candidates) -> Features:
    """Return the features (N,) for whether each candidate is its noun."""
    noun, boxes, detections = candidates.noun, candidates.boxes, evidence.detections
    assert noun
    scores, rankings = lookup_label_scores(boxes, candidates.detections, noun.detection_indices)
    rival_indices = list({*detections.label_indices} - {*noun.indices, *noun.family_indices})
    parent, family, rival = (
        lookup_label_scores(boxes, detections, indices)
        for indices in (noun.parent_indices, noun.family_indices, rival_indices)
    )
    is_role = noun.role_embedding is not None
    embeddings = noun.embeddings if noun.role_embedding is None else noun.role_embedding[None]
    cosines = (candidates.embeddings @ embeddings.T).max(axis=1)
    image_cosine = (embeddings @ evidence.image_embedding).max()
    return {
        "score": _compute_log(scores),
        "ranking": _compute_log(rankings),
        "relative_ranking": rankings / (rankings.max() + 1e-6),
        "graph_score": candidates.graph_scores,
        "is_stated": candidates.graph_indices >= 0,
        "parent_score": _compute_log(parent[0], 0.02),
        "family_ranking": _compute_log(family[1], 0.02),
        "rival_score": _compute_log(rival[0], 0.02),
        "zero_shot_share": _compute_log(candidates.name_shares, 1e-4),
        "cosine": cosines,
        "relative_cosine": cosines - cosines.max(),
        "image_cosine": image_cosine,
        "role_cosine": is_role * cosines,
        "role_image_cosine": is_role * image_cosine,
        "area": _compute_log(box_ops.area(boxes), 1e-4),
        "center_distance": geometry.compute_center_distances(boxes),
        "is_role": is_role,
        "is_rare": noun.needs_detection,
        "is_person": noun.category == "person",
        "is_part": noun.category in ("body", "clothing"),
        "is_background": noun.category == "background",
        "is_native": evidence.resolver.has_native_objects and not noun.needs_detection,
    }


def compute_attribute_features(
    evidence: ImageEvidence, candidates: Candidates, attribute: Attribute
) -> Features:
    """Return the features (N,) for whether each candidate has ``attribute``."""
    is_new, is_color = attribute.index is None, attribute.category == "color"
    scores = candidates.attribute_scores[:, attribute.index or 0] * (not is_new)
    cosines = candidates.embeddings @ attribute.embedding
    return {
        "score": _compute_log(scores) * (not is_new),
        "color_score": is_color * _compute_log(scores),
        "linear_score": scores,
        "cosine": cosines,
        "new_cosine": is_new * cosines,
        "color_cosine": is_color * cosines,
        "image_cosine": attribute.embedding @ evidence.image_embedding,
        "is_color": is_color,
        "is_new": is_new,
        "is_personal": attribute.category == "person",
    }


def compute_action_features(
    evidence: ImageEvidence, candidates: Candidates, predicate: Predicate
) -> Features:
    """Return the features (N,) for whether each candidate does an action without an object."""
    detections, resolver = evidence.detections, evidence.resolver
    subjects, objects = detections.pair_indices.T
    is_subject = box_ops.iou_matrix(candidates.boxes, detections.boxes[subjects]) > 0.6
    pair_scores = detections.predicate_scores[:, predicate.verb_indices].sum(axis=1)
    pair_scores = pair_scores * np.sqrt(detections.object_scores[objects])
    names = resolver.names.attribute_names
    attribute_indices = find_verb_phrases(predicate.word or "", names)
    verb = predicate.verb_embedding
    queries = candidates.embeddings + 2 * evidence.image_embedding
    return {
        "pair_score": _compute_log((is_subject * pair_scores).max(axis=1, initial=0)),
        "attribute_score": _compute_log(
            candidates.attribute_scores[:, attribute_indices].sum(axis=1)
        ),
        "cosine": candidates.embeddings @ verb,
        "image_cosine": evidence.image_embedding @ verb,
        "margin": queries @ verb - (queries @ resolver.verb_embeddings.T).max(axis=1),
        "is_attribute": bool(attribute_indices),
        "is_new": not predicate.verb_indices,
    }


def compute_relation_features(
    evidence: ImageEvidence,
    ends: Sequence[Candidates],
    predicate: Predicate,
    predicate_scores: Floats,
) -> Features:
    """Return the features (S, O) that do not depend on the verifier's noun probabilities.

    ``predicate_scores`` (2, S, O, P) is from ``ImageEvidence.score_relations``.
    """
    (subject, target), (forward, reverse) = ends, predicate_scores
    subjects, objects = subject.boxes[:, None], target.boxes[None]
    areas = box_ops.area(subjects) + 1e-6, box_ops.area(objects) + 1e-6
    intersection = box_ops.intersection(subjects, objects)
    word, verb = predicate.word or "", predicate.verb_embedding
    name = load_lexicon().predicates.find_name(word) or word
    spatial_scores = geometry.score_spatial_predicate(name, subjects, objects)
    scores = forward[..., predicate.indices].sum(axis=-1)
    return {
        "score": _compute_log(scores, 1e-3),
        "linear_score": scores.clip(max=1),
        "share": scores / (forward.sum(axis=-1) + 1e-6),
        "relative_score": np.minimum(scores / (forward.max(axis=-1) + 1e-6), 1),
        "total": _compute_log(forward.sum(axis=-1)),
        "verb_score": _compute_log(forward[..., predicate.verb_indices].sum(axis=-1)),
        "correlate_score": _compute_log(
            forward[..., predicate.correlate_indices].sum(axis=-1), 0.02
        ),
        "converse_score": _compute_log(reverse[..., predicate.converse_indices].sum(axis=-1), 0.02),
        "swapped_score": _compute_log(reverse[..., predicate.indices].sum(axis=-1)),
        "graph_score": find_stated_relations(evidence, ends, predicate),
        "subject_cosine": (subject.embeddings @ verb)[:, None],
        "object_cosine": target.embeddings @ verb,
        "image_cosine": evidence.image_embedding @ verb,
        "spatial_score": 0 if spatial_scores is None else spatial_scores - 0.5,
        "subject_overlap": intersection / areas[0],
        "object_overlap": intersection / areas[1],
        "gap": np.log1p(geometry.compute_gaps(subjects, objects)),
        "subject_area": _compute_log(areas[0], 1e-4),
        "object_area": _compute_log(areas[1], 1e-4),
        "has_part": _has_category(target, "body", "clothing"),
        "has_background": _has_category(target, "background"),
        "is_action": get_verb(name) not in ("", "wearing"),
        "is_wildcard": predicate.word is None,
        "is_new": predicate.is_new,
    }


def add_noun_probabilities(features: Features, subjects: Floats, objects: Floats) -> Features:
    """Complete a relation's features with the probabilities (S,) and (O,) of its two nouns."""
    subjects = subjects[:, None]
    claims = np.exp(features["score"]) * subjects * objects
    return {
        **features,
        "subject": _compute_log(subjects, 1e-4),
        "object": _compute_log(objects, 1e-4),
        # Of several subjects for one object, the strongest is the likeliest owner.
        "subject_ratio": claims / (claims.max(axis=0) + 1e-12),
        "object_ratio": claims / (claims.max(axis=1, keepdims=True) + 1e-12),
    }


def find_stated_relations(
    evidence: ImageEvidence, ends: Sequence[Candidates], predicate: Predicate
) -> Floats:
    """Return the graph's score (S, O) of a relation that implies ``predicate``, or 0."""
    graph, (subject, target) = evidence.graph, ends
    rows = list(range(len(graph.predicates)))
    if predicate.word:
        rows = find_implying_predicates(predicate.word, graph.predicates)
    if predicate.word == "wearing" and _has_category(target, "clothing").all():
        # The parser reads these as "wearing" before a garment.
        rows += [row for row, name in enumerate(graph.predicates) if name in ("has", "in", "with")]
    scores = np.zeros((len(graph.labels) + 1,) * 2)  # index -1 is an object outside the graph
    scores[tuple(graph.pairs[rows].T)] = np.asarray(graph.relation_scores)[rows] if rows else 0
    stated_scores: Floats = scores[np.ix_(subject.graph_indices, target.graph_indices)]
    return stated_scores
