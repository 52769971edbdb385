"""The losses of a relation head: cross-entropy on object labels and on sampled pairs.

Shapes: B images, N objects, T true objects, R pairs, S sources, L label names, C classes,
P predicates.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from relscene.models.base import Features
from relscene.models.box_ops import compute_pairwise_iou
from relscene.models.detectors.base import Detections, FeatureMaps
from relscene.models.heads.context import PairInputs, gather_pair_inputs
from relscene.models.layers import disable_autocast, gather_rows
from relscene.models.two_stage.network import TwoStageNetwork
from relscene.models.two_stage.recipe import TASKS, Task, TwoStageStage
from relscene.structures.predictions import InputObjects, Targets

_MATCH_IOU, _MIN_CLASS_PROBABILITY, _MAX_OBJECT_COUNT, _MASKED_LOGIT = 0.5, 1e-3, 200, -1e4


class SourceStatistics(NamedTuple):
    """What each source annotates. Whatever a source never annotates is not a negative."""

    labels: Tensor  # (S, L)
    subjects: Tensor  # (S, L): human action datasets never have a horse as the subject
    predicates: Tensor  # (S, P + 1); all true for a main source
    is_auxiliary: Tensor  # (S,)


class HeadCriterion:
    """Computes one stage's losses. ``label_vectors`` (L, V) has a word vector per label name."""

    def __init__(
        self,
        model: TwoStageNetwork,
        stage: TwoStageStage,
        statistics: SourceStatistics,
        label_vectors: Tensor,
        source_offsets: Tensor,
    ) -> None:
        assert model.head is not None
        self._model, self._head, self._stage = model, model.head, stage
        self._statistics, self._label_vectors = statistics, label_vectors
        self._source_offsets = source_offsets

    def __call__(self, features: Features, targets: Targets[Tensor]) -> dict[str, Tensor]:
        head, maps, statistics = self._head, None, self._statistics
        if features and head.config.use_pixels:
            maps = head.reduce_maps(self._model.detector.get_feature_maps(features))
            mask = torch.ones_like(maps.values[:, :1, :1])
            mask = F.dropout(mask, self._stage.channel_dropout, head.training)
            maps = maps._replace(values=maps.values * mask)
        # Images are grouped by task. Graphs without images are grouped by size, to limit padding.
        sizes = (targets.label_indices >= 0).sum(1).tolist()
        groups: dict[tuple[Task, int], list[int]] = {}
        tasks = targets.extras["task"].tolist()
        for row, (task, size) in enumerate(zip(tasks, sizes, strict=True)):
            if size:
                key = TASKS[task], 0 if features else size.bit_length() // 2
                groups.setdefault(key, []).append(row)
        if not groups:
            return {}
        outputs = [
            self._process_group(task, rows, max(sizes[i] for i in rows), features, maps, targets)
            for (task, _), rows in groups.items()
        ]
        label_losses, *fields = (torch.cat(tensors) for tensors in zip(*outputs, strict=True))
        (codes, predicates, weights), pairs = fields[:3], PairInputs(*fields[3:])
        losses = {"labels": label_losses.mean()} if len(label_losses) else {}
        if len(codes) < 2:  # too few for batch normalization
            return losses
        # Without leave-one-out counts, the head would learn that the table is never wrong.
        is_excluded = targets.extras["is_counted"][pairs.image_indices] & self._stage.leave_one_out
        excluded = predicates * is_excluded[:, None]
        frequencies = self._model.tables.compute_frequencies(codes, excluded)
        sources = targets.source_indices[pairs.image_indices]
        offsets = F.embedding(sources, self._source_offsets * statistics.is_auxiliary[:, None])
        logits, _ = head.score_pairs(maps, pairs, frequencies, codes, offsets)
        is_annotated = statistics.predicates[sources]
        # A flip can introduce a predicate that the source lacks.
        distribution = predicates / predicates.sum(-1, keepdim=True) * is_annotated
        logits = logits.masked_fill(~is_annotated, _MASKED_LOGIT)
        pair_losses = F.cross_entropy(logits, distribution, reduction="none")
        return losses | {"predicates": (weights * pair_losses).mean()}

    def _process_group(
        self,
        task: Task,
        rows: list[int],
        size: int,
        features: Features,
        maps: FeatureMaps | None,
        targets: Targets[Tensor],
    ) -> tuple[Tensor, ...]:
        """Return the label losses; the sampled pairs' class codes (R,), multi-hot predicates
        (R, P + 1) and weights (R,); and the fields of their ``PairInputs``.
        """
        head, class_count = self._head, len(self._model.vocabulary.objects)
        images = torch.tensor(rows, device=targets.boxes.device)
        true_labels = targets.label_indices[images, :size]
        detections, matches, iou = self._match_detections(
            task,
            {} if task == "predcls" else {name: x[images] for name, x in features.items()},
            targets.boxes[images, :size],
            true_labels,
            targets.extras["fold"][images],
        )
        valid, is_matched = detections.ranking_scores > 0, iou > 0
        detected_labels = detections.probabilities.argmax(-1)
        labels = torch.where(is_matched, true_labels.gather(1, matches), detected_labels)
        classes = labels.masked_fill(labels >= class_count, -1)
        words = expected_words = self._label_vectors[labels]
        if task != "predcls":
            expected_words = detections.probabilities @ self._label_vectors[:class_count]
        if head.training and head.config.word_vectors.kind != "none":
            noise = self._stage.word_noise * torch.randn_like(words) / words.shape[-1] ** 0.5
            words, expected_words = words + noise, expected_words + noise
        maps = maps and FeatureMaps(*(tensor[images] for tensor in maps))
        context = head.encode_objects(maps, detections, expected_words)
        label_losses = iou.new_zeros(0)
        if task != "predcls":
            # After a background box, the decoder is conditioned on its own prediction.
            logits = head.decode_labels(context, detections, classes.masked_fill(~is_matched, -1))
            expected = classes.masked_fill(~is_matched, class_count)
            mask = valid & (expected >= 0)
            label_losses = F.cross_entropy(logits[mask], expected[mask], reduction="none")

        is_subject = self._statistics.subjects[targets.source_indices[images, None], labels]
        is_allowed = (is_matched & is_subject)[..., None] & is_matched[:, None]
        is_allowed &= matches[..., None] != matches[:, None]
        if head.config.overlap and task == "sgdet":
            is_allowed &= compute_pairwise_iou(detections.boxes, detections.boxes) > 0
        triplets = targets.triplets[images]
        indices, weights = sample_pairs(is_allowed, matches, iou, triplets, size, self._stage)
        pair_images, pairs = indices[:, 0], indices[:, 1:]
        true_pairs, triplets = matches[pair_images[:, None], pairs], triplets[pair_images]
        pair_rows, columns = (triplets[..., :2] == true_pairs[:, None]).all(-1).nonzero().unbind(1)
        predicates = weights.new_zeros(len(pairs), len(self._model.vocabulary.predicates) + 1)
        predicates[pair_rows, triplets[pair_rows, columns, 2]] = 1
        predicates[:, -1] = predicates.sum(-1) == 0
        codes = self._model.tables.encode_class_pairs(*classes[pair_images[:, None], pairs].T)
        roles = head.encode_edges(context, words).float()
        inputs = gather_pair_inputs(detections.boxes, roles, pair_images, pairs)
        return label_losses, codes, predicates, weights, images[pair_images], *inputs[1:]

    @torch.no_grad()
    def _match_detections(
        self, task: Task, features: Features, boxes: Tensor, labels: Tensor, folds: Tensor
    ) -> tuple[Detections, Tensor, Tensor]:
        """Return shuffled detections, each one's true object, and their IoU (0 for background)."""
        valid, class_count = labels >= 0, len(self._model.vocabulary.objects)
        if task == "sgdet":
            detections = self._model.get_detections(features, None, folds)
            iou = compute_pairwise_iou(detections.boxes, boxes)
            # A class that the detector has ruled out for a box is not a match.
            true_classes = labels.clamp(0, class_count - 1)
            is_plausible = gather_rows(detections.probabilities.mT, true_classes).mT
            is_plausible = is_plausible > _MIN_CLASS_PROBABILITY
            is_plausible &= (valid & (labels < class_count))[:, None]
            iou, matches = (iou * (is_plausible & (iou >= _MATCH_IOU))).max(-1)
            iou = iou * (detections.ranking_scores > 0)
        else:
            if task == "predcls" and self._head.training:
                noise = (self._stage.jitter * torch.randn_like(boxes)).clamp(-0.4, 0.4)
                size = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
                boxes = (boxes + noise * size).clamp(0, 1)
            iou = valid.float()
            objects = InputObjects(boxes, iou, labels, labels if task == "predcls" else None)
            detections = self._model.get_detections(features, objects, folds)
            matches = torch.arange(labels.shape[1], device=labels.device).expand_as(labels)
        keys = (1 + torch.rand_like(iou)) * (detections.ranking_scores > 0)
        order = keys.argsort(dim=1, descending=True)[:, :_MAX_OBJECT_COUNT]
        fields = (field for field in (*detections[:4], matches, iou) if field is not None)
        *shuffled, matches, iou = (gather_rows(field, order) for field in fields)
        return Detections(*shuffled), matches, iou


@disable_autocast
def sample_pairs(
    is_allowed: Tensor,
    matches: Tensor,
    iou: Tensor,
    triplets: Tensor,
    true_count: int,
    stage: TwoStageStage,
) -> tuple[Tensor, Tensor]:
    """Sample from the pairs ``is_allowed`` (B, N, N), given each object's match and IoU (B, N).

    Of the pairs that match one related true pair, one is drawn, in proportion to their IoUs.
    Returns rows (R, 3) of image, subject and object indices, and their loss weights (R,).
    """
    object_count, is_allowed = matches.shape[1], is_allowed.flatten(1)
    codes = (matches[..., None] * true_count + matches[:, None]).flatten(1)
    true_codes = (triplets[..., 0] * true_count + triplets[..., 1]).clamp(min=-1) + 1
    table = iou.new_zeros(len(iou), true_count**2 + 1)
    is_related = table.scatter(1, true_codes, 1).gather(1, codes + 1) > 0
    keys = (iou[..., None] * iou[:, None]).flatten(1) * is_allowed
    keys = keys / torch.empty_like(keys).exponential_().clamp(min=1e-12)
    is_drawn = keys == table.scatter_reduce(1, codes, keys, "amax").gather(1, codes)
    indices, weights = [], []
    for mask, limit in (
        (is_allowed & is_related & is_drawn, stage.max_related_count),
        (is_allowed & ~is_related, stage.max_unrelated_count),
    ):
        top = ((1 + torch.rand_like(keys)) * mask).topk(min(limit, keys.shape[1]))
        images, columns = top.values.nonzero().unbind(1)
        flat = top.indices[images, columns]
        indices.append(torch.stack([images, flat // object_count, flat % object_count], dim=1))
        weights.append((mask.sum(1) * stage.weighted / limit).clamp(min=1)[images])
    return torch.cat(indices), torch.cat(weights)
