"""A mean-pooled sentence encoder, such as MiniLM (Wang et al. 2020), that embeds label names."""

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoModel

from relscene.checkpoints.hub import Pretrained
from relscene.models.backbones.pretrained import load_transformers_model
from relscene.models.graph_spec import GraphSpec


def build_sentence_encoder(source: Pretrained) -> GraphSpec:
    """Return the graph from ``token_ids`` (1, T) to unit-length ``embeddings`` (1, D)."""
    encoder = load_transformers_model(AutoModel, source, dtype=torch.float32)

    def encode_tokens(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        states = encoder(input_ids=inputs["token_ids"]).last_hidden_state
        return {"embeddings": F.normalize(states.mean(1), dim=-1)}

    example_inputs = {"token_ids": torch.ones(1, 6, dtype=torch.int64)}
    return GraphSpec(encoder, encode_tokens, example_inputs, {"token_ids": {1: "token_count"}})
