"""The open-vocabulary model's training: initialization, query sampling and crop distillation."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from relscene.checkpoints.format import Checkpoint
from relscene.errors import UsageError
from relscene.models import box_ops
from relscene.models.backbones import siglip
from relscene.models.coco import COCO_CLASSES
from relscene.models.layers import gather_rows, get_cell_centers, pool_boxes
from relscene.models.open_vocabulary import distillation, losses
from relscene.models.open_vocabulary.config import OpenVocabularyConfig, Style
from relscene.models.open_vocabulary.detector import to_feature_map
from relscene.models.open_vocabulary.heads import RESIDUAL_SCALE, Regions
from relscene.models.open_vocabulary.heatmap_detector import HeatmapDetector
from relscene.models.open_vocabulary.network import OpenVocabularyNetwork
from relscene.models.open_vocabulary.targets import LabelMapper
from relscene.models.trainable import (
    Example,
    ModelRecipe,
    Settings,
    TargetBuilder,
    TrainingContext,
    TrainingInputs,
)
from relscene.structures.name_table import pack_name_table, unpack_name_table
from relscene.structures.predictions import ImageBatch, Targets, TextEmbeddings
from relscene.structures.vocabulary import Vocabulary
from relscene.text.lexicon import NameIndex, get_verb, load_lexicon
from relscene.text.name_tables import (
    PROMPTS,
    Kind,
    ModelNames,
    NameTableBuilder,
    compute_log_prior,
    embed_names,
)

_KINDS: tuple[Kind, ...] = ("objects", "attributes", "predicates")
_BOX_JITTER, _LABEL_NOISE = 0.04, 0.25
_CENTERING_IMAGE_COUNT = 32
_VOTE_LOGIT = 3.0
_MIN_DISTILLATION_BATCH_SIZE = 8  # the teacher's embeddings are centered on the batch


class OpenVocabularyOptions(Settings):
    """The recipe keys of this architecture."""

    # True gives the model the built-in names by default; False gives it the main sources'.
    builtin_names: bool = False
    styles: dict[str, Style] = Field(default_factory=dict)  # by source name; "region" unless listed
    # Object names and verbs to leave out of the model, to measure it on words that it never saw.
    held_out_names: tuple[str, ...] = ()
    # A directory of a teacher's outputs, from scripts/label_with_teacher.py. The teacher must have
    # this model's names.
    teacher_outputs: str | None = None


class OpenVocabularyModel(OpenVocabularyNetwork):
    """The architecture of the ``default`` and ``fast`` models."""

    options_type = OpenVocabularyOptions
    keeps_unknown_labels = True
    adapts_checkpoints = True

    @classmethod
    def get_default_stages(cls, recipe: ModelRecipe) -> dict[str, dict[str, Any]]:
        return {"photos": {"epochs": 10, "batch_size": 8, "learning_rate": 3e-4}}

    @classmethod
    def select_names(
        cls, recipe: ModelRecipe, vocabulary: Vocabulary, attribute_names: tuple[str, ...]
    ) -> tuple[Vocabulary, tuple[str, ...]]:
        if not recipe.options.builtin_names:
            return vocabulary, attribute_names
        names = _get_builtin_names(recipe)
        return Vocabulary(names.objects, names.predicates), names.attributes

    @classmethod
    def build_for_training(cls, context: TrainingContext) -> Self:
        recipe, start = context.recipe, context.recipe.initial_checkpoint
        builtin, native = _get_builtin_names(recipe), context.vocabulary
        if recipe.options.builtin_names:
            graphs = [example.graph for example in context.examples if not example.is_auxiliary]
            labels = {o.label for g in graphs for o in g.objects if o.score is None or o.score >= 1}
            predicates, lexicon = {p for g in graphs for p in g.predicates}, load_lexicon()
            native = Vocabulary(
                _remove_held_out(sorted(labels), lexicon.objects, recipe),
                _remove_held_out(sorted(predicates), lexicon.predicates, recipe),
            )
        attributes = tuple(dict.fromkeys(builtin.attributes + context.attribute_names))
        names = ModelNames(
            builtin.objects, attributes, builtin.predicates, native.objects, native.predicates
        )
        if recipe.options.teacher_outputs and not (start and names == builtin):
            raise UsageError(
                "teacher_outputs requires an initial_checkpoint with the teacher's names, "
                "and sources that have exactly those names"
            )
        settings = {**(start.config if start else {}), **recipe.model_settings, "names": names}
        model = cls(OpenVocabularyConfig.model_validate(settings), context.vocabulary)
        model.load_pretrained()
        model._initialize_names(context, start)
        if start is None and not model.config.heatmap_names:
            model._center_embeddings(context)
        return model

    @torch.no_grad()
    def _center_embeddings(self, context: TrainingContext) -> None:
        """Subtract the mean that SigLIP's embeddings share, from images and from regions."""
        examples = [example for example in context.examples if example.image_path]
        backbone: Any = self.backbones["siglip"]
        images, regions, side = [], [], self.config.siglip_grid_side
        for example in examples[:: len(examples) // _CENTERING_IMAGE_COUNT + 1]:
            pixels = context.load_pixels(example, backbone.metadata.view)
            _, values, pooled, _ = siglip.split_tokens(backbone.encode_images(pixels[None]), side)
            boxes = torch.tensor(example.graph.boxes[None], dtype=torch.float32)
            inside = pool_boxes(to_feature_map(values, side), boxes, side)[0]
            images.append(F.normalize(self.siglip_projection(pooled), dim=-1))
            regions.append(F.normalize(self.siglip_projection(inside), dim=-1))
        self.relation_head.image_mean.copy_(torch.cat(images).mean(0))
        self.region_head.residual.bias.copy_(-torch.cat(regions).mean(0) / RESIDUAL_SCALE)

    def _create_label_mapper(self, context: TrainingContext) -> LabelMapper:
        styles = [
            context.recipe.options.styles.get(name, "region") for name in context.source_names
        ]
        examples = [*context.examples, *context.validation_examples]
        teacher_outputs, config = context.recipe.options.teacher_outputs, self.config
        directory = context.recipe.data_directory / teacher_outputs if teacher_outputs else None
        return LabelMapper(config.names, styles, examples, config.heatmap_names, directory)

    def select_examples(self, stage: Any, examples: Sequence[Example]) -> Sequence[Example]:
        return examples  # graphs without images train the relation head in the same steps

    def create_target_builder(self, context: TrainingContext, stage: Any) -> TargetBuilder:
        return self._create_label_mapper(context)

    def _initialize_names(self, context: TrainingContext, start: Checkpoint | None) -> None:
        """Embed and count every name. ``start`` supplies its weights and the names that it has."""
        names, encode = self.config.names, self.create_text_encoder()
        mapper = self._create_label_mapper(context)
        counts = mapper.count_labels(context.examples)
        state = {name: tensor.numpy() for name, tensor in self.state_dict().items()}
        object_count = sum(len(example.graph.labels) for example in context.examples)
        state["names.objects_log_priors"][:] = compute_log_prior(counts["objects"])
        state["names.attributes_log_priors"][:] = np.log((counts["attributes"] + 1) / object_count)
        state["relation_head.log_priors"][1:] = compute_log_prior(counts["predicates"])
        if start is None:
            for kind, prompt in PROMPTS.items():
                words = getattr(names, "predicates" if kind == "verbs" else kind)
                words = filter(None, map(get_verb, words)) if kind == "verbs" else words
                texts = [prompt.format(word) for word in dict.fromkeys(words)]
                state[f"names.{kind}_mean"][:] = encode(texts).mean(axis=0)
        else:
            _copy_initial_weights(state, self.config, start)
        if not (detr_names := state["region_head.detr_names"]).any():
            classes = dict(enumerate(self.config.heatmap_names)) or COCO_CLASSES
            detr_names[list(classes)] = _VOTE_LOGIT * embed_names(
                list(classes.values()), "objects", encode, state["names.objects_mean"]
            )
        for kind in _KINDS:
            embeddings = state[f"names.{kind}_embeddings"]
            rows = np.flatnonzero(~embeddings.any(axis=1))
            words = [names.get_rows(kind)[row] for row in rows]
            parts: Sequence[Kind] = ("predicates", "verbs") if kind == "predicates" else (kind,)
            embeddings[rows] = np.hstack(
                [embed_names(words, part, encode, state[f"names.{part}_mean"]) for part in parts]
            )
        # Row i marks the names that imply label i; the last row is for padding.
        covered = torch.zeros(len(context.label_names) + 1, len(names.get_rows("objects")))
        for index, label in enumerate(context.label_names):
            covered[index, mapper.covered_rows.get(label, [])] = 1
        self.covered_rows = torch.nn.Buffer(covered > 0, persistent=False)

    def create_table_builder(self) -> NameTableBuilder:
        """Return the builder of this model's ``TextEmbeddings``."""
        tensors = {name: tensor.numpy(force=True) for name, tensor in self.names.named_buffers()}
        return NameTableBuilder(self.config.names, tensors, self.create_text_encoder())

    def build_text_embeddings(self, context: TrainingContext) -> TextEmbeddings[Tensor]:
        builder = self.create_table_builder()
        objects, attributes, predicates = (
            torch.from_numpy(pack_name_table(builder.build_training_table(kind))) for kind in _KINDS
        )
        return TextEmbeddings(objects, attributes, predicates, torch.zeros(len(predicates)))

    def compute_losses(
        self, inputs: TrainingInputs, text: TextEmbeddings[Tensor], targets: Targets[Tensor]
    ) -> dict[str, Tensor]:
        names, extras = unpack_name_table(text.objects), targets.extras
        selected, weights = (
            extras["selected_indices"].clamp(min=0),
            losses.get_label_weights(targets),
        )
        selected_weights = gather_rows(weights, selected) * (extras["selected_indices"] >= 0)
        boxes = gather_rows(targets.boxes, selected)
        label_embeddings = names.embeddings[extras["input_rows"]]
        label_embeddings = label_embeddings * (extras["input_rows"] >= 0)[..., None]
        if self.training:
            jitter = (
                _BOX_JITTER * torch.randn_like(boxes) * box_ops.to_center_size(boxes)[1].tile(2)
            )
            boxes = (boxes + jitter).clamp(0, 1)
            noise = F.normalize(torch.randn_like(label_embeddings), dim=-1)
            label_embeddings = label_embeddings + _LABEL_NOISE * noise
        predicates = unpack_name_table(text.predicates)
        compute_relation_losses = partial(
            losses.compute_relation_losses,
            self.relation_head,
            boxes,
            label_embeddings,
            selected_weights == 1,
            predicates,
            targets,
        )
        if not inputs:
            return {f"text_{name}": loss for name, loss in compute_relation_losses(None).items()}

        outputs, detections, box_logits = self.detect_regions(self.extract_features(inputs), boxes)
        query_count = self.config.query_count
        if isinstance(self.detector, HeatmapDetector):
            terms = losses.compute_heatmap_losses(self.detector, detections, targets)
        else:
            terms = losses.compute_anchor_losses(detections, targets)
        terms |= losses.compute_box_losses(detections, box_logits[:, :query_count], targets)

        # Each selected object is named twice: at its own box, and at its best-scored detection.
        iou = box_ops.compute_pairwise_iou(gather_rows(targets.boxes, selected), detections.boxes)
        iou = iou[..., :query_count]
        matches = (iou + 0.3 * torch.rand_like(iou) * self.training).argmax(-1)
        is_matched = iou.gather(-1, matches[..., None])[..., 0] > 0.5
        own_indices = query_count + torch.arange(boxes.shape[1], device=boxes.device)
        indices = torch.cat([own_indices.expand_as(matches), matches], dim=1)
        regions = self.region_head(
            outputs,
            gather_rows(detections.boxes, indices),
            gather_rows(detections.states, indices),
            self.siglip_projection,
        )
        owners = selected.tile(2)
        region_weights = torch.cat([selected_weights, selected_weights * is_matched], dim=1)
        attributes = unpack_name_table(text.attributes)
        name_logits = self.region_head.score_names(regions, names)
        attribute_logits = self.region_head.score_attributes(outputs, regions, attributes)
        terms |= losses.compute_name_losses(
            name_logits,
            names,
            self.covered_rows[gather_rows(targets.label_indices, owners)],
            gather_rows(extras["object_rows"], owners),
            region_weights,
        )
        terms |= losses.compute_attribute_losses(
            attribute_logits,
            attributes,
            gather_rows(extras["attribute_rows"], owners),
            (region_weights == 1).float(),
            (extras["attribute_rows"] >= 0).flatten(1).any(1, keepdim=True),
        )
        can_embed_crops = "siglip" in self.backbones and len(boxes) >= _MIN_DISTILLATION_BATCH_SIZE
        if can_embed_crops and isinstance(inputs, ImageBatch):
            terms["distillation"] = self._distill_crops(inputs, regions, region_weights)
        uses_match = is_matched & (torch.rand_like(selected_weights) < 0.5 * self.training)
        related = regions.select(own_indices - query_count + boxes.shape[1] * uses_match)
        visual = related, detections.feature_map, outputs.image_embedding
        if "teacher_weights" in extras:
            terms |= distillation.compute_region_distillation(
                regions,
                (name_logits, attribute_logits),
                (names, attributes),
                extras,
                region_weights,
            )
            terms |= distillation.compute_relation_distillation(
                self.relation_head, label_embeddings, visual, predicates, extras
            )
        return terms | compute_relation_losses(visual)

    def _distill_crops(
        self, images: ImageBatch[Tensor], regions: Regions, weights: Tensor
    ) -> Tensor:
        """Pull one region per image toward SigLIP's embedding of its crop, which needs no label."""
        side = siglip.PRETRAINED_SIDE
        is_eligible = (weights > 0) * (1 + (box_ops.compute_area(regions.boxes) > 0.004))
        indices = (is_eligible + torch.rand_like(weights) * self.training).argmax(1, keepdim=True)
        region = regions.select(indices)
        with torch.no_grad():
            center, size = box_ops.to_center_size(region.boxes)
            size = 1.1 * torch.maximum(size, size.amax(-1, keepdim=True) / 2)
            points = center + size * (get_cell_centers(side, size.device) - 0.5)
            # The largest view without padding.
            pixels = (
                images.pixels[0 if self.config.detr_pixel_count is None else 1]
                .permute(0, 3, 1, 2)
                .float()
            )
            grid = 2 * points.unflatten(1, (side, side)) - 1
            crops = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
            backbone: Any = self.backbones["siglip"]
            pooled = backbone.encode_images(crops.permute(0, 2, 3, 1))[
                :, 0, : self.config.siglip_width
            ]
            teacher = F.normalize(self.siglip_projection(pooled).float(), dim=-1)
        cosines = F.cosine_similarity(region.embeddings[:, 0], teacher - teacher.mean(0), dim=-1)
        return 3 * (1 - cosines).mean()


def _get_builtin_names(recipe: ModelRecipe) -> ModelNames:
    if recipe.initial_checkpoint:
        return OpenVocabularyConfig.model_validate(recipe.initial_checkpoint.config).names
    return ModelNames(*(_remove_held_out(index.entries, index, recipe) for index in load_lexicon()))


def _remove_held_out(
    words: Iterable[str], index: NameIndex, recipe: ModelRecipe
) -> tuple[str, ...]:
    """Drop the recipe's held-out names, with their synonyms, hyponyms and verb phrases."""

    def is_held_out(word: str) -> bool:
        entry = index.entries.get(index.find_name(word) or "")
        names = {entry.name, entry.family, get_verb(entry.name)} if entry else {word}
        return not names.isdisjoint(recipe.options.held_out_names)

    return tuple(word for word in words if not is_held_out(word))


def _copy_initial_weights(
    state: dict[str, Any], config: OpenVocabularyConfig, start: Checkpoint
) -> None:
    """Copy ``start`` into the arrays of ``state``. Per-name rows are matched by name."""
    old_config, tensors = OpenVocabularyConfig.model_validate(start.config), start.state_dict
    names, old_names = config.names, old_config.names
    if config.heatmap_names and not old_config.heatmap_names:
        # A student takes the layers that it shares with its teacher, and SigLIP's mean embeddings.
        tensors = {k: v for k, v in tensors.items() if k in state and k != "region_head.detr_names"}
        region_mean = -tensors["region_head.residual.bias"]
        image_mean = tensors["relation_head.image_mean"] / RESIDUAL_SCALE
        tensors["siglip_projection.3.bias"] = region_mean
        tensors["detector.image_projection.bias"] = image_mean - region_mean
    old_native = Vocabulary(old_names.native_objects, old_names.native_predicates)

    def match_rows(builtin_count: int, found: list[int | None]) -> list[tuple[int, int]]:
        pairs = [(row, old) for row, old in enumerate(found) if old is not None]
        shifted = [(builtin_count + row, builtin_count + old) for row, old in pairs]
        return [(row, row) for row in range(builtin_count)] + shifted

    objects = list(map(old_native.find_object, names.native_objects))
    predicates = list(map(old_native.find_predicate, names.native_predicates))
    rows_by_prefix = {
        "names.objects_": match_rows(len(names.objects), objects),
        "names.attributes_": match_rows(len(old_names.attributes), []),
        "names.predicates_": match_rows(len(names.predicates), predicates),
        "region_head.native_names.": match_rows(1, objects),
        "relation_head.learned_predicates": match_rows(1 + len(names.predicates), predicates),
        "relation_head.log_priors": match_rows(1 + len(names.predicates), predicates),
    }
    for name, tensor in tensors.items():
        prefix = next(filter(name.startswith, rows_by_prefix), None)
        if prefix is None or name.endswith("_mean"):
            state[name][...] = tensor
        else:
            rows, old_rows = np.array(rows_by_prefix[prefix]).T
            state[name][rows] = tensor[old_rows]
