"""Tiny configs of every architecture, and checkpoints of them with random weights."""

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE

from relscene.checkpoints.format import write_checkpoint
from relscene.checkpoints.metadata import ModelCard
from relscene.checkpoints.text_embeddings import TOKEN_TABLE
from relscene.models.backbones.detr import Detr
from relscene.models.backbones.siglip import SiglipTextEncoder
from relscene.models.detectors.rescorer import BoxRescorer
from relscene.models.heads.frequency import PriorTables
from relscene.models.registry import build_model, create_checkpoint
from relscene.structures.vocabulary import Vocabulary

NAMES = Vocabulary(["person", "hat", "horse", "cup"], ["on", "ride", "near"])
EXTERNAL_DETECTOR_LABELS = ["N/A", "Pony", "N/A", "<b>sombrero</b>"]

_DETR = {"resnet_blocks": [1, 1, 1, 1], "resnet_width": 2, "feed_forward": 8, "query_count": 5}
_DETR |= {"encoder_layers": 1, "decoder_layers": 1, "dropout": 0}
FROZEN = {
    "detr": {"name": "tiny/detr", "revision": "1"},
    "detr_pixels": 64 * 96,
    "detr_width": 16,
    "detr_architecture": _DETR,
    "dino": {"name": "tiny/dino", "revision": "1"},
    "dino_side": 84,
    "dino_layers": [1],
    "dino_width": 16,
}
DENSE = {"kind": "dense", "frozen": FROZEN, "members": 2, "width": 16, "dilations": [1]}
DENSE |= {"proposals": 12, "detections": 6}
RCNN = {"kind": "rcnn", "backbone": "resnet18", "short_side": 64, "long_side": 96, "width": 8}
RCNN |= {"anchor_sizes": [16, 24, 32, 48, 64], "anchor_ratios": [1]}
RCNN |= {"proposals_before_nms": 50, "proposals": 20, "detections": 6}

_HEAD = {"channels": 4, "looks": 4, "union": 12, "width": 8, "word_width": 8, "dropout": 0}
_HEAD |= {"object_layers": 1, "edge_layers": 1}
FREQ, MOTIFS, EASG = {"kind": "freq"}, _HEAD | {"kind": "motifs"}, _HEAD | {"kind": "easg"}

_DECODER = {"width": 16, "heads": 2, "feed_forward": 16, "dropout": 0}
RRM = _DECODER | {"kind": "rrm", "predicate_queries": 8, "triplet_queries": 9}
RRM |= {"rough_layers": 1, "refine_layers": 1}
SGTR = _DECODER | {"kind": "sgtr", "queries": 9, "encoder_layers": 1, "layers": 1, "assembled": 2}
SSAS = {"kind": "ssas", "frozen": FROZEN, "grid": 4, "width": 8, "embedding": 8}
SSAS |= {"iterations": 1, "layers": 1}

_SIGLIP = {"name": "tiny/siglip", "revision": "1"}
OPEN_VOCABULARY = {"kind": "open-vocabulary", "width": 16, "block_count": 1, "dropout": 0}
OPEN_VOCABULARY |= {
    k: v for k, v in FROZEN.items() if k not in ("detr_pixels", "detr_architecture")
}
OPEN_VOCABULARY |= {
    "detr_config": _DETR,
    "detr_side": 64,
    "siglip": _SIGLIP,
    "siglip_text": _SIGLIP,
}
OPEN_VOCABULARY |= {"siglip_side": 64, "siglip_layer_count": 1, "siglip_width": 48}
OPEN_VOCABULARY |= {"proposal_count": 8, "detr_proposal_count": 4, "region_count": 8}
OPEN_VOCABULARY |= {"object_count": 6, "pair_count": 14}
OPEN_VOCABULARY["names"] = {
    "objects": ["person", "man", "hat", "horse", "cup", "sky", "dog"],
    "attributes": ["black", "red", "smiling", "wooden"],
    "predicates": ["on", "riding", "riding on", "near", "holding"],
    "native_objects": ["crate", "pallet"],
    "native_predicates": ["stacked on", "under"],
}
SINGLE_BACKBONE = OPEN_VOCABULARY | {"heatmap_names": ["person", "item"], "detr_proposal_count": 0}
ENSEMBLE = {"kind": "ensemble", "open_vocabulary": OPEN_VOCABULARY, "dense": DENSE}


def two_stage(detector=DENSE, head=EASG):
    return {"kind": "two-stage", "detector": detector, "head": head}


def one_stage(decoder):
    trunk = _DETR | {"start": None, "short_side": 64, "long_side": 96}
    return {"kind": "one-stage", "decoder": decoder, "trunk": trunk}


def detector_one_stage(decoder, detector=DENSE):
    return {"kind": "detector-one-stage", "detector": detector, "decoder": decoder}


def proposal_one_stage(decoder, head=FREQ):
    proposal_model = two_stage(DENSE, head)
    return {"kind": "proposal-one-stage", "proposal_model": proposal_model, "decoder": decoder}


def save_pretrained(directory):
    """Write the tiny configs' pretrained weights to ``directory``, for RELSCENE_PRETRAINED."""
    model = build_random_model(OPEN_VOCABULARY)
    width = model.config.siglip_width
    text_encoder = SiglipTextEncoder(model.config.siglip_text, width, 1)
    modules = (
        model.get_pretrained_modules() | build_random_model(two_stage()).get_pretrained_modules()
    )
    tensors = {_SIGLIP["name"]: {TOKEN_TABLE: 3 * torch.randn(128, width)}}
    for module in (text_encoder, *modules.values()):
        tensors.setdefault(module.pretrained.name, {}).update(module.state_dict())
    for name, state in tensors.items():
        (directory / name).mkdir(parents=True)
        save_file(state, directory / name / "model.safetensors")
    tokenizer = Tokenizer(BPE({chr(code): code for code in range(128)}, [], unk_token="?"))
    tokenizer.save(str(directory / _SIGLIP["name"] / "tokenizer.json"))


def save_external_detector(directory):
    """Write a transformers DETR that detects two of ``EXTERNAL_DETECTOR_LABELS``."""
    from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor

    torch.manual_seed(0)
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = DetrConfig(backbone="test_resnet", d_model=16, num_queries=5, **layers)
    config.id2label = dict(enumerate(EXTERNAL_DETECTOR_LABELS))
    detector = DetrForObjectDetection(config)
    _perturb_parameters(detector, 0.3)
    detector.class_labels_classifier.bias.data = torch.tensor([-50.0, 5, -50, 5, -50])
    detector.save_pretrained(directory)
    DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96}).save_pretrained(directory)
    return directory


def build_random_model(config):
    """Return a model in evaluation mode whose weights and tables are all random but nonzero."""
    torch.manual_seed(0)
    model = build_model(config, NAMES)
    _perturb_parameters(model, 0.1 if config["kind"] == "two-stage" else 0.05)
    for name, buffer in model.named_buffers():
        if name.endswith("words"):
            buffer.copy_(torch.eye(*buffer.shape))
        elif "names." in name and name.endswith("_embeddings"):
            buffer.copy_(torch.nn.functional.normalize(torch.randn_like(buffer)))
        elif name.endswith("class_indices"):  # the last class has only the native rows
            buffer.copy_(torch.tensor([0, 0, 1, 2, -1, -1, -1, 3, 3, -1, -1, -1, -1]))
    for module in model.modules():
        if isinstance(module, PriorTables):
            module.counts = torch.tensor([[0, 1, 0, 3], [0, 2, 1, 5], [3, 0, 2, 1]]).int()
        elif isinstance(module, BoxRescorer):
            for member in module.ensemble:
                member[-1].bias.data += 4  # so that the objects pass the display threshold
        elif isinstance(module, Detr):  # otherwise all queries give the same box
            layer = module.decoder.layers[0].encoder_attn
            for submodule in (module.query_position_embeddings, layer.q_proj, layer.out_proj):
                submodule.weight.data *= 10
    return model.eval()


def save_checkpoint(path, config):
    """Write a checkpoint of ``build_random_model(config)``. Loading needs ``save_pretrained``."""
    tensors = {"log_prior": np.float16([0, -1, -2])}
    card = ModelCard(terms="None")
    attribute_names = tuple(config.get("names", {}).get("attributes", ()))
    model = build_random_model(config)
    write_checkpoint(path, create_checkpoint(model, NAMES, card, tensors, attribute_names))
    return path


def _perturb_parameters(model, scale):
    """Many layers are initialized to zero, which would hide errors in their inputs."""
    for name, parameter in model.named_parameters():
        if parameter.numel() < 100_000 and ".network." not in name and "conv_encoder" not in name:
            parameter.data += scale * torch.randn_like(parameter)


def embed_names(source, names):
    """Stand in for a sentence encoder: a fixed random unit vector per name."""
    vectors = [np.random.default_rng(list(name.encode())).normal(size=384) for name in names]
    return torch.nn.functional.normalize(torch.tensor(np.array(vectors), dtype=torch.float32))


def embed_texts(texts):
    """Stand in for the text encoder of ``OPEN_VOCABULARY``."""
    vectors = embed_names(None, texts)[:, : OPEN_VOCABULARY["siglip_width"]]
    return torch.nn.functional.normalize(vectors).numpy()
