"""The initial weights of a two-stage model: word vectors, counts, and weights to fine-tune."""

import re
from pathlib import Path

import torch
from torch import Tensor

from relscene.checkpoints.format import Checkpoint, Tensors
from relscene.checkpoints.hub import Pretrained
from relscene.errors import UsageError
from relscene.models.backbones.base import copy_pretrained_weights
from relscene.models.backbones.detr import DetrBackbone
from relscene.models.box_ops import compute_pairwise_iou
from relscene.models.detectors.dense import DenseDetector
from relscene.models.detectors.ensemble import EnsembleDetector
from relscene.models.detectors.open_vocabulary import OpenVocabularyDetector
from relscene.models.detectors.rcnn import RcnnDetector
from relscene.models.heads.config import WordVectorConfig
from relscene.models.heads.word_vectors import read_word_vectors
from relscene.models.trainable import ModelRecipe, TrainingContext
from relscene.models.two_stage.network import TwoStageNetwork
from relscene.models.two_stage.recipe import read_detector_checkpoints
from relscene.structures.vocabulary import get_predicate_phrase

_MIN_COSINE_SIMILARITY = 0.45  # between a new name and the old name that initializes it
_MAX_COCO_IMAGE_COUNT, _MIN_COCO_MATCH_COUNT = 500, 2
# Tensors with a row per name, and optionally one more for "no object" or "no relation".
_CLASS_TENSORS = re.compile(
    r"\.(heatmap|class_embedding|label_embedding|box_predictor)\b|(\d|decoder)\.classifier\b"
)
_PREDICATE_TENSORS = re.compile(r"scorer\.(classifier|gate)\.")
# Tensors that are indexed by name in another way, and are computed from the data or learned anew.
_DATA_TENSORS = re.compile(
    r"^words|^tables|coco_mapping|name_embeddings|is_annotated|frequency_bias"
)


def select_word_vectors(
    context: TrainingContext, inherited: WordVectorConfig
) -> tuple[WordVectorConfig, Tensor]:
    """Return the source that the recipe's ``words`` selects, and a vector per label name."""
    words, names = context.recipe.options.words, context.label_names
    class_count = len(context.vocabulary.objects)
    if not words and inherited.kind == "file":
        raise UsageError("the initial checkpoint was trained on a file of word vectors; set words")
    if words == "none" or (not words and inherited.kind == "none"):
        return WordVectorConfig(kind="none", width=class_count), torch.eye(len(names), class_count)
    if words and (path := context.recipe.data_directory / Path(words).expanduser()).is_file():
        vectors = torch.from_numpy(read_word_vectors(path, names, class_count))
        return WordVectorConfig(kind="file", width=vectors.shape[1]), vectors
    if words and (words.count("/") != 1 or words.lower().endswith((".txt", ".vec", ".gz"))):
        raise UsageError(f"words: {path} is not a file, and {words} is not a hub name")
    encoder = Pretrained.resolve_name(words) if words else inherited.encoder
    vectors = context.embed_names(encoder, names)
    return WordVectorConfig(encoder=encoder, width=vectors.shape[1]), vectors


def copy_tensors(model: torch.nn.Module, checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> None:
    """Load the checkpoint's tensors whose names start with one of ``prefixes``."""
    tensors = checkpoint.state_dict.items()
    state = {name: torch.tensor(tensor) for name, tensor in tensors if name.startswith(prefixes)}
    model.load_state_dict(state, strict=False)


def load_frozen_detector(
    detector: OpenVocabularyDetector | EnsembleDetector, recipe: ModelRecipe
) -> None:
    """Load a detector that is never trained here from the checkpoints that ``recipe`` names."""
    sources = read_detector_checkpoints(recipe)
    if not sources:
        raise UsageError('this kind of detector must come from a model; set detector = "default"')
    tensors: Tensors = sources["two-stage"].state_dict if "two-stage" in sources else {}
    tensors = _select_prefix(tensors, "detector.")
    if isinstance(detector, EnsembleDetector):
        dense_tensors = _select_prefix(tensors, "dense.") or tensors
        state = {name: torch.tensor(tensor) for name, tensor in dense_tensors.items()}
        detector.dense.load_state_dict(state, strict=False)
        detector = detector.open_vocabulary
    if source := sources.get("open-vocabulary"):
        detector.load_source(source.state_dict)
    else:
        detector.load_source(_select_prefix(tensors, "open_vocabulary.") or tensors)


def _select_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {k.removeprefix(prefix): value for k, value in tensors.items() if k.startswith(prefix)}


@torch.no_grad()
def remap_tensors(
    model: TwoStageNetwork,
    checkpoint: Checkpoint,
    prefixes: tuple[str, ...],
    context: TrainingContext,
) -> None:
    """Initialize ``model`` from a checkpoint with other names.

    A name gets the rows of the same name or else of a similar one, or keeps its random rows.
    """
    old, new, encoder = checkpoint.vocabulary, model.vocabulary, model.config.words
    classes = [old.find_object(name) for name in new.objects]
    predicates = [old.find_predicate(name) for name in new.predicates]
    phrases = (
        context.embed_names(encoder, [get_predicate_phrase(name) for name in vocabulary.predicates])
        for vocabulary in (new, old)
    )
    class_rows = _match_rows(classes, model.words, torch.tensor(checkpoint.tensors["words"]))
    predicate_rows = _match_rows(predicates, *phrases)
    old_state = checkpoint.state_dict
    for name, tensor in model.state_dict().items():
        if not name.startswith(prefixes) or name not in old_state or _DATA_TENSORS.search(name):
            continue
        source, rows = torch.tensor(old_state[name]).to(tensor), None
        if _PREDICATE_TENSORS.search(name):
            rows = [*predicate_rows, len(old.predicates)]
        elif "box_predictor" in name:  # background first; the regressor has four rows per class
            rows = [0, *(None if row is None else row + 1 for row in class_rows)]
            source, tensor = source.view(len(old.objects) + 1, -1), tensor.view(len(rows), -1)
        elif _CLASS_TENSORS.search(name):
            rows = [*class_rows, len(old.objects)]
        if rows is None and source.shape == tensor.shape:
            tensor.copy_(source)
        for target, row in zip(tensor if rows else (), rows or (), strict=False):
            if row is not None:
                target.copy_(source[row])


def _match_rows(exact_rows: list[int | None], new: Tensor, old: Tensor) -> list[int | None]:
    similarities, nearest_rows = (x.tolist() for x in (new @ old.float().T).max(dim=1))
    return [
        nearest if exact is None and similarity >= _MIN_COSINE_SIMILARITY else exact
        for exact, nearest, similarity in zip(exact_rows, nearest_rows, similarities, strict=True)
    ]


@torch.no_grad()
def load_classifier_weights(model: TwoStageNetwork, hub_name: str) -> None:
    """Initialize an R-CNN from an ImageNet classifier with timm's tensor names."""
    assert isinstance(model.detector, RcnnDetector)
    source = Pretrained.resolve_name(hub_name)
    network = model.get_submodule("backbones.rcnn.network")
    copy_pretrained_weights(getattr(network, "body", network), source, "", "features.")
    weights = source.read_weights()
    for name, tensor in model.detector.roi_heads.box_head.state_dict().items():
        array = weights.get("pre_logits." + name.replace("fc6", "fc1").replace("fc7", "fc2"))
        if array is not None and array.size == tensor.numel():
            tensor.copy_(torch.from_numpy(array).view_as(tensor))


@torch.no_grad()
def fit_coco_mapping(model: TwoStageNetwork, context: TrainingContext) -> None:
    """Map COCO ids to the labels that the data gives DETR's boxes, such as person to woman."""
    detector, vocabulary = model.to(context.device).detector, context.vocabulary
    assert isinstance(detector, DenseDetector)
    backbone, counts = model.backbones["detr"], _MIN_COCO_MATCH_COUNT * detector.coco_mapping.cpu()
    assert isinstance(backbone, DetrBackbone)
    examples = [each for each in context.examples if each.image_path and not each.is_auxiliary]
    for example in examples[:_MAX_COCO_IMAGE_COUNT]:
        pixels = context.load_pixels(example, backbone.metadata.view).to(context.device)
        probabilities, boxes = detector.detr_heads(backbone.encode_images(pixels[None])[0])
        scores, coco_ids = probabilities[:, :-1].cpu().max(-1)
        true_boxes = torch.tensor(example.graph.boxes, dtype=torch.float)
        iou = compute_pairwise_iou(boxes.cpu(), true_boxes)
        for query, row in ((iou > 0.6) & (scores > 0.7)[:, None]).nonzero().tolist():
            if (label := vocabulary.find_object(example.graph.labels[row])) is not None:
                counts[coco_ids[query], label] += 1
    counts *= counts >= _MIN_COCO_MATCH_COUNT
    model.cpu()
    detector.coco_mapping.copy_((counts / counts.sum(1, keepdim=True).clamp(min=1)).half())
