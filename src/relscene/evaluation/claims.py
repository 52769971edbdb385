"""Claims about actions, which a verifier must accept or reject: "person riding horse"."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from relscene.evaluation.ground_truth import TripletNames
from relscene.structures.boxes import Floats, Mask
from relscene.structures.graph import SceneGraph

# V-COCO's name of each verb that is claimed, and ours.
_VERBS = {
    "hold obj": "holding",
    "ride instr": "riding",
    "sit instr": "sitting on",
    "carry obj": "carrying",
    "eat obj": "eating",
    "lay instr": "lying on",
    "talk_on_phone instr": "talking on",
    "kick obj": "kicking",
    "read obj": "reading",
    "throw obj": "throwing",
    "catch obj": "catching",
    "cut obj": "cutting",
}
_MIN_USUAL_COUNT = 10


def read_usual_claims(path: Path) -> list[TripletNames]:
    """Return the actions that a V-COCO annotation file labels at least 10 times."""
    content = json.loads(path.read_bytes())
    counts = Counter(
        ("person", verb, content["objects"][object_index])
        for image in content["annotations"]
        for verb_index, object_index in zip(image["actions"], image["objects"], strict=True)
        if (verb := _VERBS.get(content["classes"][verb_index]))
    )
    return sorted(claim for claim, count in counts.items() if count >= _MIN_USUAL_COUNT)


def list_claims(graph: SceneGraph, usual_claims: list[TripletNames]) -> dict[TripletNames, bool]:
    """Return whether each usual claim is labeled, if the graph has an object for it."""
    labels = graph.labels
    labeled = {(labels[s], predicate, labels[o]) for s, predicate, o, _ in graph.relations}
    return {
        claim: claim in labeled
        for claim in usual_claims
        if labels.count(claim[2]) > (claim[0] == claim[2])
    }


def compute_auc(scores: Floats, is_true: Mask) -> float:
    """Return the probability that a true claim outscores a false one. A tie counts as half."""
    return float(np.sign(scores[is_true, None] - scores[~is_true]).mean() + 1) / 2
