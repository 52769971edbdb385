"""Pre-norm transformer layers. Shapes: B images, Q queries, T keys, D width."""

from typing import NamedTuple, Self

from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models.config import Config, DropoutRate, Width
from relscene.models.layers import build_mlp


class TransformerConfig(Config):
    """The settings that all transformer layers of a model share. The defaults are DETR's."""

    width: Width = 256
    heads: PositiveInt = 8
    feed_forward: Width = 2048
    dropout: DropoutRate = 0.1

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width ({self.width}) must be divisible by heads ({self.heads})")
        return self


class Memory(NamedTuple):
    """The keys and values of cross-attention."""

    keys: Tensor  # (B, T, D)
    values: Tensor  # (B, T, D)
    mask: Tensor | None = None  # (B, T): False for padding, or an additive log weight


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, head_count: int, mask: Tensor | None = None
) -> Tensor:
    """Multi-head attention of projected query (B, Q, D) to key and value (B, T, D)."""
    query, key, value = (
        tensor.unflatten(2, (head_count, -1)).transpose(1, 2) for tensor in (query, key, value)
    )
    mask = None if mask is None else mask[:, None, None]
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Residual cross-attention to ``memory``, or self-attention without it."""

    def __init__(self, config: TransformerConfig, query_width: int | None = None) -> None:
        super().__init__()
        width, self.head_count = query_width or config.width, config.heads
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(config.dropout)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key, self.value = nn.Linear(config.width, width), nn.Linear(config.width, width)

    def forward(
        self,
        states: Tensor,
        positions: Tensor | None = None,
        memory: Memory | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """states and positions (B, Q, D), self-attention mask (B, Q) -> (B, Q, D)."""
        normalized = self.norm(states)
        queries = normalized if positions is None else normalized + positions
        keys, values, mask = memory or Memory(queries, normalized, mask)
        attended = compute_attention(
            self.query(queries), self.key(keys), self.value(values), self.head_count, mask
        )
        output: Tensor = states + self.dropout(self.out(attended))
        return output


class FeedForward(nn.Module):
    """A residual MLP."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        mlp = build_mlp(config.width, config.feed_forward, config.width)
        self.layers = nn.Sequential(nn.LayerNorm(config.width), *mlp, nn.Dropout(config.dropout))

    def forward(self, states: Tensor) -> Tensor:
        output: Tensor = states + self.layers(states)
        return output


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward block."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention, self.feed_forward = Attention(config), FeedForward(config)

    def forward(self, states: Tensor, positions: Tensor | None, mask: Tensor | None) -> Tensor:
        output: Tensor = self.feed_forward(self.self_attention(states, positions, mask=mask))
        return output


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention and a feed-forward block."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = Attention(config), Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(self, states: Tensor, positions: Tensor | None, memory: Memory) -> Tensor:
        states = self.cross_attention(self.self_attention(states, positions), positions, memory)
        output: Tensor = self.feed_forward(states)
        return output
