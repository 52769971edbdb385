"""Reading version 1 checkpoints: their identity, tensor names and metadata."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relscene.checkpoints.metadata import AreaView, ModelMetadata, ShortSideView, SquareView
from relscene.errors import DataError

type Tensors = Mapping[str, NDArray[Any]]

BASE_MISMATCH_MESSAGE = (
    "it was shipped with another release of relscene and borrows that release's weights; "
    "use this release's model of the same name"
)

# The identity hashes the repr of version 1's config classes, found by "kind" or else by key.
_CLASS_NAMES = {
    "two-stage": "TwoStageConfig",
    "one-stage": "OneStageConfig",
    "dense": "DetectorConfig",
    "detr": "TrunkConfig",
    **{
        name: f"{name.title()}Config"
        for name in ("rcnn", "freq", "motifs", "easg", "rrm", "sgtr", "ssas", "frozen")
    },
}

_MEMBER_RENAMES = {
    "scene": "global_projection",
    "place": "position_projection",
    "rows": "row_mixer",
    "columns": "column_mixer",
    "heat": "heatmap",
    "kinds": "class_embedding",
    "sides": "box_regressor",
    "thin": "channel_reduction",
    "region": "roi_projection",
    "names": "classifier",
    "verdict": "refiner",
}
_PREFIX_RENAMES = {
    "detector.judge.words": "detector.rescorer.name_embeddings",
    "detector.judge.labelled": "detector.rescorer.is_annotated",
    "detector.judge.drawn_share": "detector.rescorer.annotation_rate",
    "detector.judge.kind": "detector.rescorer.name_projection",
    "detector.judge.voters": "detector.rescorer.ensemble",
    "detector.from_coco": "detector.coco_mapping",
    "detector.backbone": "backbones.rcnn.network",
    "head.thin": "head.channel_reduction",
    "head.looks": "head.object_mlp",
    "head.likely": "head.detection_word_projection",
    "head.chosen": "head.label_word_projection",
    "head.place": "head.box_projection",
    "head.union.masks": "head.union.mask_encoder",
    "head.union.dense": "head.union.mlp",
    "head.decoder.labels": "head.decoder.label_embedding",
    "head.decoder.previous": "head.decoder.label_projection",
    "head.scorer.roles": "head.scorer.role_projection",
    "head.scorer.predicates": "head.scorer.classifier",
    "head.bias": "head.frequency_bias",
}
_PREFIX = re.compile(rf"^({'|'.join(map(re.escape, _PREFIX_RENAMES))})\b")
_MEMBER_LAYER = re.compile(r"^(detector\.members\.\d+\.)(\w+)")
_LAYER_RENAMES = {
    ".own.": ".self_attention.",
    ".cross.": ".cross_attention.",
    "feed_forward.steps.": "feed_forward.layers.",
}
# (pattern, replacement), applied in order after "network." in RRM, SGTR and SSAS.
_NETWORK_RENAMES = (
    # The DETR trunk, from transformers' module names to the hub's tensor names.
    (r"^source\.trunk\.detr\.backbone\.", "source.trunk.detr.backbone.conv_encoder."),
    (r"^source\.trunk\.", "backbones.trunk."),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
    (r"^source\.head\.classifier\.layers", "entity_class"),
    (r"^source\.head\.locator\.layers", "entity_box"),
    (r"^source\.narrow\.0", "token_projection"),
    (r"^source\.narrow\.1", "position_projection"),
    (r"^source\.narrow\.2", "entity_projection"),
    # The proposal encoder.
    (r"^source\.looks", "encoder.appearance"),
    (r"^source\.ends", "encoder.role_projection"),
    (r"^source\.", "encoder."),
    # The decoders.
    (r"^decoder\.(subject|object|predicate|vector)\.", r"decoder.heads.0.\1."),
    (r"\.classifier\.", "_class."),
    (r"\.locator\.", "_box."),
    (r"^(decoder\.heads\.\d\.\w+)\.layers", r"\1"),
    (r"^decoder\.heads\.(.+)\.gain$", r"prior_gains.\1"),
    (r"\.place\.", ".box_projection."),
    (r"\.gather\.", ".attention."),
    (r"\.messages\.", ".interaction."),
    # SSAS.
    (r"^look\.body", "backbones.resnet.body"),
    (r"^look\.thin", "neck.projection"),
    (r"^look\.places", "neck.positions"),
    (r"^look\.", "neck."),
)


def hash_tensors(description: str, tensors: Tensors) -> str:
    """Return the SHA-256 of ``description`` and the tensors. Stored identities depend on it."""
    state = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        state.update(repr((name, tensor.shape, tensor.dtype.name)).encode())
        state.update(np.ravel(tensor).data)
    return state.hexdigest()


def select_parts(base_tensors: Tensors, part_hashes: Mapping[str, str]) -> dict[str, NDArray[Any]]:
    """Return the tensors that a shipped file borrows, given the hash of each name prefix."""
    selected: dict[str, NDArray[Any]] = {}
    for part, expected_hash in part_hashes.items():
        tensors = {k: v for k, v in base_tensors.items() if k.partition(".")[0] == part}
        if hash_tensors("None", tensors) != expected_hash:
            raise DataError(BASE_MISMATCH_MESSAGE)
        selected |= tensors
    return selected


def compute_identity(header: Mapping[str, Any], tensors: Tensors) -> str:
    """Return the identity that version 1 gave the checkpoint."""
    objects, predicates = tuple(header["objects"]), tuple(header["predicates"])
    vocabulary = f"Vocabulary(objects={objects!r}, predicates={predicates!r})"
    return hash_tensors(f"({_format_config('', header['config'])}, {vocabulary})", tensors)[:16]


def migrate_checkpoint(
    header: Mapping[str, Any], tensors: Tensors
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the header and tensors in version 2."""
    config = header["config"]
    kind, metadata = config["kind"], _describe_model(config)
    if kind == "one-stage":
        source, config = config["source"], {"kind": kind, "decoder": config["decoder"]}
        if source["kind"] == "two-stage":
            config |= {"kind": "proposal-one-stage", "proposal_model": source}
        else:
            config["trunk"] = {key: value for key, value in source.items() if key != "kind"}
    renamed = {_rename_tensor(name, kind): tensor for name, tensor in tensors.items()}
    return {**header, "config": config, "metadata": metadata}, renamed


def _format_config(key: str, value: Any) -> str:
    if not isinstance(value, dict):
        return repr(tuple(value) if isinstance(value, list) else value)
    if "revision" in value or key == "knowledge":
        class_name = "Pretrained" if "revision" in value else "Knowledge"
    else:
        class_name = _CLASS_NAMES[value.get("kind", key)]
    return f"{class_name}({', '.join(f'{k}={_format_config(k, v)}' for k, v in value.items())})"


def _rename_tensor(name: str, kind: str) -> str:
    name = _PREFIX.sub(lambda match: _PREFIX_RENAMES[match[1]], name)
    name = _MEMBER_LAYER.sub(lambda match: match[1] + _MEMBER_RENAMES.get(match[2], match[2]), name)
    for old, new in _LAYER_RENAMES.items():
        name = name.replace(old, new)
    if kind == "two-stage" or name.startswith(("log_prior", "ranges.")):
        return name
    if not name.startswith("network."):
        return f"proposal_model.{name}"
    name = name.removeprefix("network.")
    for pattern, replacement in _NETWORK_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _describe_model(config: Mapping[str, Any]) -> ModelMetadata:
    """Return what the architecture's ``describe`` would, without importing torch."""
    fields: dict[str, Any] = {"backbones": _describe_backbones(config)}
    if config["kind"] == "ssas":
        frozen, decode_size = config["frozen"], 16 * config["grid"]
        if config["backbone"] == "dinov2":
            # Version 1 decoded images as for the dense detector, which changes the resized pixels.
            side = max(frozen["dino_side"], frozen["detr_pixels"] ** 0.5)
            decode_size = min(round(1.25 * side), 4096)
        fields |= {"decode_size": decode_size, "extra_graphs": {"attend": ()}}
        return ModelMetadata(tasks=("refer",), **fields)
    if decoder := config.get("decoder"):
        if decoder["kind"] == "rrm":
            fields["stages"] = ("rough", "refined") if decoder["refine_layers"] else ("rough",)
        fields["embedding_widths"] = decoder["width"], decoder["width"]
        return ModelMetadata(tasks=("sgdet", "refer"), **fields)
    head, pair_count = config["head"], 32768
    if head["kind"] != "freq":
        encoder = head["knowledge"]["encoder"] if head["knowledge"]["kind"] == "encoder" else None
        fields["embedding_widths"] = head["width"], head["union"]
        fields["input_table"] = {"tensor_name": "tables.words", "encoder": encoder}
        pair_count = min(pair_count, 2**24 // (head["channels"] * head["points"] ** 2))
    fields["matching_table"] = {"tensor_name": "words", "encoder": config["words"]}
    fields["max_pair_count"] = pair_count
    return ModelMetadata(tasks=("sgdet", "sgcls", "predcls", "refer"), **fields)


def _describe_backbones(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the fields of each backbone's metadata, given a model's or a detector's config."""
    if part := config.get("source") or config.get("detector"):
        return _describe_backbones(part)
    if "short_side" in config:
        view = ShortSideView(short_side=config["short_side"], long_side=config["long_side"])
        return {"rcnn" if config["kind"] == "rcnn" else "trunk": {"view": view}}
    if config.get("backbone") == "resnet50":
        return {"resnet": {"view": SquareView(side=16 * config["grid"])}}
    frozen, options = config["frozen"], {"flip": config.get("mirror", False)}
    dino = {"view": SquareView(side=frozen["dino_side"]), "pretrained": frozen["dino"]}
    dino["options"] = {"layers": frozen["dino_layers"]} | options
    if config["kind"] == "ssas":
        return {"dino": dino}
    detr = {"view": AreaView(pixel_count=frozen["detr_pixels"]), "pretrained": frozen["detr"]}
    return {"detr": detr | {"options": options}, "dino": dino}
