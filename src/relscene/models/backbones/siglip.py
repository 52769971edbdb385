"""SigLIP 2 (Tschannen et al. 2025), with the tensor names of its checkpoints on the hub.

Shapes: B images or texts, T tokens, D width.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import BackboneMetadata, SquareView
from relscene.checkpoints.text_embeddings import TEXT_LENGTH
from relscene.models.attention import compute_attention
from relscene.models.backbones.base import FrozenBackbone, PretrainedModule

PATCH_SIZE, PRETRAINED_SIDE = 16, 224
_HEAD_WIDTH = 64
# Each token also carries the mean colors of its patch, on a grid of this side.
_COLOR_SIDE = 4


def _group_modules(**modules: nn.Module) -> Any:
    return nn.ModuleDict(modules)


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        output: Tensor = self.fc2(F.gelu(self.fc1(tokens), approximate="tanh"))
        return output


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        names = "q_proj", "k_proj", "v_proj", "out_proj"
        self.self_attn = _group_modules(**{name: nn.Linear(width, width) for name in names})
        self.mlp, self.head_count = _Mlp(width), max(width // _HEAD_WIDTH, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        *projections, output_projection = self.self_attn.values()
        normalized = self.layer_norm1(tokens)
        query, key, value = (projection(normalized) for projection in projections)
        tokens = tokens + output_projection(compute_attention(query, key, value, self.head_count))
        output: Tensor = tokens + self.mlp(self.layer_norm2(tokens))
        return output


def _build_encoder(width: int, layer_count: int) -> Any:
    return _group_modules(layers=nn.ModuleList(_Layer(width) for _ in range(layer_count)))


class _PoolingAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.randn(1, 1, width))
        self.attention = nn.MultiheadAttention(width, max(width // _HEAD_WIDTH, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the attention's output, then each token's as if it alone were attended to."""
        attention = self.attention
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        inputs = self.probe.expand(tokens.shape[0], -1, -1), tokens, tokens
        query, key, value = map(F.linear, inputs, weights, biases, strict=True)
        pooled = compute_attention(query, key, value, attention.num_heads)
        output: Tensor = attention.out_proj(torch.cat([pooled, value], dim=1))
        return output


class SiglipBackbone(FrozenBackbone):
    """Returns "siglip_tokens", which ``split_tokens`` takes apart."""

    feature_name = "siglip_tokens"
    # A few MLP activations exceed 1,000. Clipping them in int8 distorts every token.
    has_rare_outliers = True

    def __init__(
        self, side: int, pretrained: Pretrained, width: int, layer_count: int, *, flip: bool
    ) -> None:
        super().__init__(
            BackboneMetadata(view=SquareView(side=side), pretrained=pretrained), flip=flip
        )
        embeddings = _group_modules(
            patch_embedding=nn.Conv2d(3, width, PATCH_SIZE, stride=PATCH_SIZE),
            position_embedding=nn.Embedding((PRETRAINED_SIDE // PATCH_SIZE) ** 2, width),
        )
        self.vision_model = _group_modules(
            embeddings=embeddings,
            encoder=_build_encoder(width, layer_count),
            post_layernorm=nn.LayerNorm(width, eps=1e-6),
            head=_PoolingAttention(width),
        )

    def encode_images(self, pixels: Tensor) -> Tensor:
        model, images = self.vision_model, pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
        patches = model.embeddings.patch_embedding(images)
        positions = model.embeddings.position_embedding.weight[None]
        if images.shape[2] != PRETRAINED_SIDE:
            positions = positions.mT.unflatten(2, (PRETRAINED_SIDE // PATCH_SIZE, -1))
            positions = F.interpolate(positions, patches.shape[2:], mode="bicubic").flatten(2).mT
        outputs = [patches.flatten(2).mT + positions]
        for layer in model.encoder.layers:
            outputs.append(layer(outputs[-1]))
        intermediate = outputs[2 * len(model.encoder.layers) // 3]
        colors = F.pixel_unshuffle(F.avg_pool2d(images, PATCH_SIZE // _COLOR_SIDE), _COLOR_SIDE)
        cells = [F.layer_norm(intermediate, intermediate.shape[2:]), colors.flatten(2).mT]
        values = model.head(model.post_layernorm(outputs[-1]))
        return torch.cat([values, F.pad(torch.cat(cells, dim=-1), (0, 0, 1, 0))], dim=-1)

    def get_int8_sites(self) -> list[nn.Module]:
        encoder = self.vision_model.encoder
        return [module for module in encoder.modules() if isinstance(module, nn.Linear)]


def split_tokens(tokens: Tensor, grid_side: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return an intermediate layer's tokens (B, T, D), the pooling head's values (B, T, D), their
    attention-pooled vector (B, D) and a thumbnail (B, 3, H, W).
    """
    width = (tokens.shape[2] - 3 * _COLOR_SIDE**2) // 2
    values, intermediate, colors = tokens[:, 1:].split([width, width, 3 * _COLOR_SIDE**2], dim=-1)
    thumbnail = F.pixel_shuffle(colors.mT.unflatten(2, (grid_side, grid_side)), _COLOR_SIDE)
    return intermediate, values, tokens[:, 0, :width], thumbnail


class SiglipProjection(PretrainedModule):
    """The MLP that ends the pooling head. It maps pooled values into the text space."""

    def __init__(self, pretrained: Pretrained, width: int) -> None:
        super().__init__(pretrained)
        head = _group_modules(layernorm=nn.LayerNorm(width, eps=1e-6), mlp=_Mlp(width))
        self.vision_model = _group_modules(head=head)

    def forward(self, pooled: Tensor) -> Tensor:
        head = self.vision_model.head
        output: Tensor = pooled + head.mlp(head.layernorm(pooled))
        return output


class SiglipTextEncoder(PretrainedModule):
    """The text tower without its token table, of which callers read only the rows they need."""

    def __init__(self, pretrained: Pretrained, width: int, layer_count: int) -> None:
        super().__init__(pretrained)
        self.text_model = _group_modules(
            embeddings=_group_modules(position_embedding=nn.Embedding(TEXT_LENGTH, width)),
            encoder=_build_encoder(width, layer_count),
            final_layer_norm=nn.LayerNorm(width, eps=1e-6),
            head=nn.Linear(width, width),
        )

    def forward(self, token_embeddings: Tensor) -> Tensor:
        """(B, TEXT_LENGTH, D) -> unit vectors (B, D)."""
        model = self.text_model
        tokens = token_embeddings + model.embeddings.position_embedding.weight
        for layer in model.encoder.layers:
            tokens = layer(tokens)
        return F.normalize(model.head(model.final_layer_norm(tokens[:, -1])), dim=-1)

    def get_int8_sites(self) -> list[nn.Module]:
        """Return the modules whose inputs are int8 when a search query is encoded."""
        encoder = self.text_model.encoder
        # The outliers in this layer's input would cause a third of the quantization error.
        excluded = encoder.layers[0].mlp.fc2
        return [x for x in encoder.modules() if isinstance(x, nn.Linear) and x is not excluded]
