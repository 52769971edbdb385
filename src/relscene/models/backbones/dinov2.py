"""DINOv2 (Oquab et al. 2023), with the tensor names of its checkpoints on the hub."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import BackboneMetadata, SquareView
from relscene.models.attention import compute_attention
from relscene.models.backbones.base import FrozenBackbone
from relscene.models.layers import normalize_pixels

DINOV2 = Pretrained("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")
PATCH_SIZE = 14
_PRETRAINED_GRID, _HEAD_WIDTH = 37, 64


def _group_modules(**modules: nn.Module) -> Any:
    return nn.ModuleDict(modules)


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(width, eps=1e-6) for _ in range(2))
        projections = {name: nn.Linear(width, width) for name in ("query", "key", "value")}
        output = _group_modules(dense=nn.Linear(width, width))
        self.attention = _group_modules(attention=_group_modules(**projections), output=output)
        self.mlp = _group_modules(fc1=nn.Linear(width, 4 * width), fc2=nn.Linear(4 * width, width))
        self.layer_scale1, self.layer_scale2 = (
            nn.ParameterDict({"lambda1": torch.ones(width)}) for _ in range(2)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        normalized, head_count = self.norm1(tokens), max(tokens.shape[2] // _HEAD_WIDTH, 1)
        query, key, value = (layer(normalized) for layer in self.attention.attention.values())
        update = self.attention.output.dense(compute_attention(query, key, value, head_count))
        tokens = tokens + update * self.layer_scale1["lambda1"]
        update = self.mlp.fc2(F.gelu(self.mlp.fc1(self.norm2(tokens))))
        output: Tensor = tokens + update * self.layer_scale2["lambda1"]
        return output


class _Embeddings(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        projection = nn.Conv2d(3, width, PATCH_SIZE, stride=PATCH_SIZE)
        self.patch_embeddings = _group_modules(projection=projection)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + _PRETRAINED_GRID**2, width))

    def forward(self, pixels: Tensor, grid_size: int) -> Tensor:
        positions = self.position_embeddings[:, 1:].mT.unflatten(2, (_PRETRAINED_GRID, -1))
        positions = F.interpolate(positions, (grid_size, grid_size), mode="bicubic")
        patches = self.patch_embeddings.projection(normalize_pixels(pixels))
        class_token = self.cls_token + self.position_embeddings[:, :1]
        tokens = patches.flatten(2).mT + positions.flatten(2).mT
        return torch.cat([class_token.expand(pixels.shape[0], -1, -1), tokens], dim=1)


class Dinov2Backbone(FrozenBackbone):
    """Returns the normalized outputs of ``layers`` (1-based), concatenated, as "dinov2_tokens".

    Their shape is (B, 1 + cells, len(layers) * width), and the class token comes first.
    """

    feature_name = "dinov2_tokens"

    def __init__(
        self,
        side: int,
        layers: tuple[int, ...],
        pretrained: Pretrained = DINOV2,
        width: int = 384,
        *,
        flip: bool = False,
    ) -> None:
        metadata = BackboneMetadata(
            view=SquareView(side=side), pretrained=pretrained, options={"layers": list(layers)}
        )
        super().__init__(metadata, flip=flip)
        self.output_layers, self.width, self.grid_size = layers, width, side // PATCH_SIZE
        self.embeddings = _Embeddings(width)
        self.encoder = _group_modules(
            layer=nn.ModuleList(_Layer(width) for _ in range(max(layers)))
        )

    def encode_images(self, pixels: Tensor) -> Tensor:
        tokens, outputs = self.embeddings(pixels, self.grid_size), []
        for number, layer in enumerate(self.encoder.layer, 1):
            tokens = layer(tokens)
            if number in self.output_layers:
                outputs.append(F.layer_norm(tokens, (self.width,)))
        return torch.cat(outputs, dim=-1)

    def get_int8_sites(self) -> list[nn.Module]:
        return [module for module in self.encoder.modules() if isinstance(module, nn.Linear)]
