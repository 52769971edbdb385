"""The open-vocabulary network: from frozen features and name tables to predictions.

Shapes: B images, Q queries, N objects, R pairs, C object rows, A attribute rows, P predicate rows.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.checkpoints.metadata import ModelMetadata
from relscene.models import box_ops
from relscene.models.base import Features, SceneGraphModel
from relscene.models.layers import argsort_descending, gather_rows
from relscene.models.open_vocabulary.config import OpenVocabularyConfig
from relscene.models.open_vocabulary.detector import BackboneOutputs
from relscene.models.open_vocabulary.heads import MASKED_LOGIT, Regions, RelationHead
from relscene.models.open_vocabulary.region_network import (
    RegionNetwork,
    build_backbones,
    sum_by_index,
)
from relscene.structures.name_table import Category, NameTable, unpack_name_table
from relscene.structures.predictions import (
    MIN_PREDICATE_SCORE,
    InputObjects,
    Predictions,
    TextEmbeddings,
)
from relscene.structures.vocabulary import Vocabulary
from relscene.text.name_tables import PROMPTS

# Annotators mention a small fraction of the attributes that hold.
_ATTRIBUTE_LOGIT_SHIFT = 1.2
# The exponent of a verb's total probability in the score of one of its phrases.
_VERB_GROUP_EXPONENT = 0.6


class OpenVocabularyNetwork(SceneGraphModel, RegionNetwork):
    """``text`` holds packed ``NameTable`` rows. Outputs are indexed by their ``output_indices``."""

    config_class = OpenVocabularyConfig
    config: OpenVocabularyConfig

    def __init__(self, config: OpenVocabularyConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        names, embedding_width = config.names, config.siglip_width
        self.backbones = build_backbones(config)
        self.add_region_modules()
        self.relation_head = RelationHead(config, len(names.get_rows("predicates")))
        self.names = nn.Module()  # read by NameTableBuilder
        for kind in PROMPTS:
            self.names.register_buffer(f"{kind}_mean", torch.zeros(embedding_width))
            if kind != "verbs":
                width = embedding_width * (2 if kind == "predicates" else 1)
                rows = torch.zeros(len(names.get_rows(kind)), width)
                self.names.register_buffer(f"{kind}_embeddings", rows)
                self.names.register_buffer(f"{kind}_log_priors", rows[:, 0].clone())

    def describe(self) -> ModelMetadata:
        backbones: dict[str, Any] = dict(self.backbones.items())
        return ModelMetadata(
            tasks=("sgdet", "sgcls", "predcls", "refer"),
            backbones={name: backbone.metadata for name, backbone in backbones.items()},
            embedding_widths=(self.config.siglip_width, self.config.width),
            text_encoder=self.config.siglip_text,
            default_threshold=self.config.default_threshold,
        )

    def predict_from_features(
        self,
        features: Features,
        text: TextEmbeddings[Tensor],
        objects: InputObjects[Tensor] | None = None,
    ) -> Predictions[Tensor]:
        names = unpack_name_table(text.objects)
        detections = self.detect_views(features, None if objects is None else objects.boxes)
        outputs, is_native = detections.outputs, names.is_native.amax(0)
        if objects is None:
            boxes, states, presence, ranking = self.select_regions(detections, is_native)
        else:
            assert detections.extra_states is not None
            boxes, states = objects.boxes, detections.extra_states
            presence = ranking = objects.scores
        regions = self.region_head(outputs, boxes, states, self.siglip_projection)
        name_logits = self.region_head.score_names(regions, names)
        probabilities = (name_logits + MASKED_LOGIT * (names.is_native != is_native)).softmax(-1)
        group_probabilities = sum_by_index(probabilities, names.group_indices)
        if objects is None:
            indices, groups, confidence = self._select_objects(boxes, group_probabilities, ranking)
            regions = regions.select(indices)
            presence, ranking, probabilities, name_logits = (
                gather_rows(item, indices)
                for item in (presence, ranking, probabilities, name_logits)
            )
        else:
            confidence, groups = group_probabilities.max(-1)
        labels, label_embeddings = self._choose_labels(probabilities, groups, names)
        if objects is not None and objects.label_embeddings is not None:
            label_embeddings, confidence = objects.label_embeddings, torch.ones_like(confidence)
        presence, ranking = presence * confidence, ranking * confidence
        pair_indices = (
            self.select_pairs(regions.boxes, ranking) if objects is None else objects.pair_indices
        )
        predicates = unpack_name_table(text.predicates)
        hidden, logits = self.relation_head.score_pairs(
            *(regions, label_embeddings, pair_indices),
            *(detections.feature_map, outputs.image_embedding, predicates),
        )
        predicate_scores = self._score_predicates(hidden, logits + text.predicate_bias, predicates)
        subjects, targets = pair_indices.unbind(-1)
        pair_ranking = gather_rows(ranking, subjects) * gather_rows(ranking, targets)
        best_scores = predicate_scores.amax(-1).clamp(min=MIN_PREDICATE_SCORE)
        triplet_scores = pair_ranking * (subjects != targets) * best_scores
        order = argsort_descending(triplet_scores)
        return Predictions(
            regions.boxes,
            labels,
            presence,
            ranking,
            self._score_attributes(outputs, regions, name_logits, text),
            gather_rows(pair_indices, order),
            gather_rows(predicate_scores, order),
            gather_rows(triplet_scores, order),
            regions.embeddings,
            gather_rows(hidden.float(), order),
            F.normalize(outputs.image_embedding, dim=-1),
        )

    def _choose_labels(
        self, probabilities: Tensor, groups: Tensor, names: NameTable[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return each group's dominant name, else its own, and its best row's embedding."""
        in_group = probabilities * (names.group_indices == groups[..., None])
        totals = sum_by_index(in_group, names.output_indices)
        best_total, specific_labels = totals.max(-1)
        is_specific = best_total > self.config.specific_name_threshold * totals.sum(-1)
        labels = torch.where(is_specific, specific_labels, groups)
        return labels, F.embedding(in_group.argmax(-1), names.embeddings)

    def select_pairs(self, boxes: Tensor, ranking: Tensor) -> Tensor:
        """Return the pairs (B, R, 2) of the best objects, favoring those that overlap."""
        count = boxes.shape[1]
        containment = box_ops.compute_pairwise_containment(boxes, boxes)
        overlap = torch.maximum(containment, containment.mT)
        indices = torch.arange(count, device=boxes.device)
        scores = ranking[..., None] * ranking[:, None] * (1 + 3 * overlap)
        scores = torch.where(indices[:, None] == indices, -1.0, scores).flatten(1)
        best = argsort_descending(scores, min(self.config.pair_count, count * (count - 1)))
        return torch.stack([best // count, best % count], dim=-1)

    def _score_predicates(self, hidden: Tensor, logits: Tensor, names: NameTable[Tensor]) -> Tensor:
        """Return (B, R, P): the probability of a label in the style that most favors it."""
        head, probabilities = self.relation_head, logits.softmax(-1)
        is_native = names.is_native.amax(0)
        weights = [*(weight * (1 - is_native) for weight in self.config.style_weights), is_native]
        relatedness = head.relatedness(hidden).float().sigmoid() * torch.stack(weights)
        scores = (probabilities * relatedness[..., None]).amax(2)
        # Annotators choose among "running in" and "running through" at random.
        verb_scores = sum_by_index(scores, names.group_indices)
        verb_scores = verb_scores.index_select(-1, names.group_indices.long())
        gain = ((verb_scores + 1e-9) / (scores + 1e-9)) ** _VERB_GROUP_EXPONENT
        totals = sum_by_index(scores, names.output_indices)
        boosted = sum_by_index(scores * gain, names.output_indices)
        limits = sum_by_index(scores * verb_scores, names.output_indices) / (totals + 1e-12)
        return torch.maximum(totals, torch.minimum(boosted, limits)).clamp(max=1)

    def _score_attributes(
        self,
        outputs: BackboneOutputs,
        regions: Regions,
        name_logits: Tensor,
        text: TextEmbeddings[Tensor],
    ) -> Tensor:
        """Return (B, N, A). A likely person gets only the attributes of persons, never a color."""
        objects, names = unpack_name_table(text.objects), unpack_name_table(text.attributes)
        logits = self.region_head.score_attributes(outputs, regions, names)
        is_color, is_personal = (names.categories == c for c in (Category.COLOR, Category.PERSON))
        colors = (logits + MASKED_LOGIT * ~is_color).softmax(-1)
        scores = torch.where(is_color, colors, (logits + _ATTRIBUTE_LOGIT_SHIFT).sigmoid())
        kinds = (name_logits + MASKED_LOGIT * (objects.categories == Category.UNKNOWN)).softmax(-1)
        person, uncolored = (
            (kinds * (objects.categories == category)).sum(-1, keepdim=True)
            for category in (Category.PERSON, Category.UNCOLORED)
        )
        is_allowed = (is_personal & (person > 0.5)) | (~is_personal & (person < 0.3))
        is_allowed = is_allowed & ~(is_color & (person + uncolored > 0.5))
        return sum_by_index(scores * is_allowed, names.output_indices).clamp(max=1)
