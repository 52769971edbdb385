"""Knowledge distillation (Hinton et al. 2015) from a teacher's stored outputs.

Shapes: B images, N objects, M selected objects, R pairs, S styles, C object rows, A attribute rows,
P predicate rows, E embedding width.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file
from torch import Tensor
from torch.nn import functional as F

from relscene.errors import DataError
from relscene.models.losses import average_losses
from relscene.models.open_vocabulary.config import STYLES
from relscene.models.open_vocabulary.heads import MASKED_LOGIT, Regions, RelationHead
from relscene.models.trainable import Sample
from relscene.structures.boxes import Ints, iou_matrix
from relscene.structures.name_table import Category, NameTable

type Losses = dict[str, Tensor]

# A teacher's file has "boxes" (N, 4), these fields per box, "image_embedding" (E,), and for the
# "pairs" (R, 2) of its boxes "relatedness_logits" (R, S) and "predicate_logits" (R, S, P).
_OBJECT_FIELDS = "embeddings", "name_logits", "attribute_logits"
_MIN_MATCH_IOU = 0.9


def get_teacher_path(directory: Path, image_hash: str) -> Path:
    """Return the file of a teacher's outputs for one image."""
    return directory / f"{image_hash}.safetensors"


def read_teacher_targets(
    directory: Path, sample: Sample, selected_indices: Ints
) -> dict[str, NDArray[Any]]:
    """Return the outputs for the selected objects. Boxes that the teacher lacks are masked."""
    path = get_teacher_path(directory, sample.example.image_hash)
    if not path.is_file():
        raise DataError(f"teacher_outputs has no file {path} for {sample.example.image_path}")
    outputs = load_file(path)
    iou = iou_matrix(sample.graph.boxes[selected_indices], outputs["boxes"])
    rows, is_matched = iou.argmax(axis=1), iou.max(axis=1) > _MIN_MATCH_IOU
    slots = np.full(len(outputs.pop("boxes")), -1)
    slots[rows[is_matched]] = np.flatnonzero(is_matched)
    outputs |= {name: outputs[name][rows] for name in _OBJECT_FIELDS}
    outputs |= {"pairs": slots[outputs["pairs"]], "weights": is_matched.astype(np.float32)}
    return {f"teacher_{name}": array for name, array in outputs.items()}


def _compute_divergence(logits: Tensor, teacher_logits: Tensor, mask: Tensor | int = 0) -> Tensor:
    """Return the KL divergence over the last axis, without the columns under ``mask``."""
    student, teacher = (x + MASKED_LOGIT * mask for x in (logits, teacher_logits))
    return (teacher.softmax(-1) * (teacher.log_softmax(-1) - student.log_softmax(-1))).sum(-1)


def _compute_binary_divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    targets = teacher_logits.sigmoid()
    student, teacher = (
        F.binary_cross_entropy_with_logits(x, targets, reduction="none")
        for x in (logits, teacher_logits)
    )
    return (student - teacher).sum(-1)


def compute_region_distillation(
    regions: Regions,
    logits: tuple[Tensor, Tensor],
    tables: tuple[NameTable[Tensor], NameTable[Tensor]],
    extras: Mapping[str, Tensor],
    weights: Tensor,
) -> Losses:
    """``regions`` (B, 2 M) has each object twice. The tuples are of names and of attributes."""
    embeddings, names, attributes = (extras[f"teacher_{x}"].tile(1, 2, 1) for x in _OBJECT_FIELDS)
    is_native, is_color = tables[0].is_native > 0, tables[1].categories == Category.COLOR
    terms = {
        "teacher_embeddings": 4 * (1 - F.cosine_similarity(regions.embeddings, embeddings, dim=-1)),
        "teacher_names": _compute_divergence(logits[0], names, is_native),
        "teacher_native_names": 0.5 * _compute_divergence(logits[0], names, ~is_native),
        "teacher_attributes": 0.5 * _compute_binary_divergence(logits[1], attributes),
        "teacher_colors": 0.3 * _compute_divergence(logits[1], attributes, ~is_color),
    }
    weights = (weights > 0) * extras["teacher_weights"].tile(2)
    return {name: average_losses(losses, weights) for name, losses in terms.items()}


def compute_relation_distillation(
    head: RelationHead,
    label_embeddings: Tensor,
    visual: tuple[Regions, Tensor, Tensor],
    names: NameTable[Tensor],
    extras: Mapping[str, Tensor],
) -> Losses:
    """Match the teacher's image embedding, and its scores of pairs of the M selected objects."""
    regions, feature_map, image_embeddings = visual
    weights, pairs = (extras["teacher_pairs"] >= 0).all(-1).float(), extras["teacher_pairs"]
    pairs = pairs.clamp(min=0)
    hidden, predicate_logits = head.score_pairs(
        regions, label_embeddings, pairs, feature_map, image_embeddings, names
    )
    predicates = _compute_divergence(predicate_logits, extras["teacher_predicate_logits"])
    relatedness = _compute_binary_divergence(
        head.relatedness(hidden).float(), extras["teacher_relatedness_logits"]
    )
    image, teacher_image = (
        F.normalize(x, dim=-1) for x in (image_embeddings, extras["teacher_image_embedding"])
    )
    return {
        "teacher_image": 5 * (image - teacher_image).square().sum(-1).mean(),
        "teacher_relatedness": average_losses(relatedness, weights),
        "teacher_predicates": average_losses(predicates.sum(-1), weights) * 2 / len(STYLES),
    }
