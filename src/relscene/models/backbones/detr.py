"""DETR (Carion et al. 2020), with the tensor names of its checkpoints on the hub.

Shapes: B images, T image tokens, Q queries, L decoder layers, D width.
"""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from relscene.checkpoints.hub import Pretrained
from relscene.checkpoints.metadata import BackboneMetadata, View
from relscene.models.attention import Memory, compute_attention
from relscene.models.backbones.base import FrozenBackbone, PretrainedModule
from relscene.models.box_ops import to_corners
from relscene.models.coco import COCO_ID_COUNT
from relscene.models.config import Config, Count, Depth, DropoutRate, Width
from relscene.models.layers import disable_autocast, normalize_pixels

DETR = Pretrained("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b")
_STRIDE, _HEAD_COUNT = 32, 8


class DetrConfig(Config):
    """The sizes of a DETR. The defaults are DETR-R50's; ResNet-101 has blocks (3, 4, 23, 3)."""

    resnet_blocks: tuple[Depth, Depth, Depth, Depth] = (3, 4, 6, 3)
    resnet_width: Annotated[int, Field(ge=1, le=128)] = 64
    encoder_layers: Depth = 6
    decoder_layers: Depth = 6
    feed_forward: Width = 2048
    query_count: Count = 100
    dropout: DropoutRate = 0.1


class DetrOutput(NamedTuple):
    """The encoder's and the decoder's outputs."""

    tokens: Tensor  # (B, T, D)
    positions: Tensor  # (B or 1, T, D)
    mask: Tensor | None  # (B, T): False for padding
    states: Tensor  # (L, B, Q, D)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(width, width) for _ in range(4)
        )

    def forward(self, queries: Tensor, memory: Memory) -> Tensor:
        projected = self.q_proj(queries), self.k_proj(memory.keys), self.v_proj(memory.values)
        output: Tensor = self.out_proj(compute_attention(*projected, _HEAD_COUNT, memory.mask))
        return output


class _Layer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, config: DetrConfig, width: int, *, cross_attention: bool) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = _Attention(width), nn.LayerNorm(width)
        if cross_attention:
            self.encoder_attn, self.encoder_attn_layer_norm = _Attention(width), nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, config.feed_forward)
        self.fc2 = nn.Linear(config.feed_forward, width)
        self.final_layer_norm, self.dropout = nn.LayerNorm(width), nn.Dropout(config.dropout)

    def forward(
        self, states: Tensor, positions: Tensor, mask: Tensor | None, memory: Memory | None = None
    ) -> Tensor:
        queries = states + positions
        update = self.self_attn(queries, Memory(queries, states, mask))
        states = self.self_attn_layer_norm(states + self.dropout(update))
        if memory is not None:
            update = self.encoder_attn(states + positions, memory)
            states = self.encoder_attn_layer_norm(states + self.dropout(update))
        update = self.fc2(self.fc1(states).relu())
        output: Tensor = self.final_layer_norm(states + self.dropout(update))
        return output


class _LayerStack(nn.Module):
    def __init__(self, config: DetrConfig, width: int, *, is_decoder: bool) -> None:
        super().__init__()
        count = config.decoder_layers if is_decoder else config.encoder_layers
        self.layers = nn.ModuleList(
            _Layer(config, width, cross_attention=is_decoder) for _ in range(count)
        )
        self.layernorm = nn.LayerNorm(width) if is_decoder else nn.Identity()


class Detr(nn.Module):
    """DETR without its class and box heads. On the hub its tensors have the prefix "model."."""

    def __init__(self, config: DetrConfig, width: int = 256) -> None:
        super().__init__()
        blocks, group_width = list(config.resnet_blocks), config.resnet_width
        resnet = ResNet(
            Bottleneck, blocks, 1, width_per_group=group_width, norm_layer=FrozenBatchNorm2d
        )
        self.input_projection = nn.Conv2d(resnet.fc.in_features, width, 1)
        body = nn.Sequential()
        for name, module in list(resnet.named_children())[:-2]:
            body.add_module(name, module)
        self.backbone = nn.ModuleDict({"conv_encoder": nn.ModuleDict({"model": body})})
        self.query_position_embeddings = nn.Embedding(config.query_count, width)
        self.encoder = _LayerStack(config, width, is_decoder=False)
        self.decoder = _LayerStack(config, width, is_decoder=True)

    @property
    def resnet(self) -> nn.Module:
        """The convolutional layers."""
        return self.backbone.get_submodule("conv_encoder.model")

    def forward(self, pixels: Tensor, sizes: Tensor | None = None) -> DetrOutput:
        """pixels (B, H, W, 3). With ``sizes`` (B, 2), attention ignores the padding."""
        maps = self.input_projection(self.resnet(normalize_pixels(pixels)))
        rows, columns = (torch.arange(1, n + 1, device=maps.device) for n in maps.shape[2:])
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1).flatten(0, 1)
        extent = grid[None, -1:] if sizes is None else (sizes[:, None] + _STRIDE - 1) // _STRIDE
        mask = None if sizes is None else (grid <= extent).all(-1)
        tokens = maps.flatten(2).transpose(1, 2)
        positions = _encode_grid(grid.float() / extent.float(), tokens.shape[2])
        for layer in self.encoder.layers:
            tokens = layer(tokens, positions, mask)
        memory = Memory(tokens + positions, tokens, mask)
        queries = self.query_position_embeddings.weight.expand(pixels.shape[0], -1, -1)
        states = [torch.zeros_like(queries)]
        for layer in self.decoder.layers:
            states.append(layer(states[-1], queries, None, memory))
        return DetrOutput(tokens, positions, mask, self.decoder.layernorm(torch.stack(states[1:])))


def _encode_grid(points: Tensor, width: int) -> Tensor:
    """Normalized (y, x) points (B, T, 2) -> DETR's interleaved sine encoding (B, T, width)."""
    periods = 10000 ** (torch.arange(width // 4, device=points.device) / (width // 4))
    angles = 2 * torch.pi * points[..., None] / periods
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(2)


class DetrBackbone(FrozenBackbone):
    """A frozen DETR that returns its last decoder states (B, Q, D) as "detr_states"."""

    feature_name = "detr_states"

    def __init__(
        self,
        view: View,
        pretrained: Pretrained = DETR,
        config: DetrConfig | None = None,
        width: int = 256,
        *,
        flip: bool = False,
    ) -> None:
        super().__init__(BackboneMetadata(view=view, pretrained=pretrained), flip=flip)
        self.model = Detr((config or DetrConfig()).model_copy(update={"dropout": 0}), width)

    def encode_images(self, pixels: Tensor) -> Tensor:
        states: Tensor = self.model(pixels).states[-1]
        return states

    def get_int8_sites(self) -> list[nn.Module]:
        # A block's shortcut shares the block's site. The stem and attention need more than int8.
        model = self.model
        blocks = [block for block in model.resnet.modules() if isinstance(block, Bottleneck)]
        layers = [layer for layer in model.modules() if isinstance(layer, _Layer)]
        return [
            *(site for block in blocks for site in (block, block.conv2, block.conv3)),
            model.input_projection,
            *(site for layer in layers for site in (layer.fc1, layer.fc2)),
        ]


class DetrHeads(PretrainedModule):
    """DETR's class and box heads. They lie outside the backbone because boxes need fp32."""

    def __init__(self, pretrained: Pretrained = DETR, width: int = 256) -> None:
        super().__init__(pretrained)
        self.class_labels_classifier = nn.Linear(width, COCO_ID_COUNT)
        layers = nn.ModuleList(nn.Linear(width, outputs) for outputs in (width, width, 4))
        self.bbox_predictor = nn.ModuleDict({"layers": layers})

    @disable_autocast
    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """states (B, Q, D) -> probabilities by COCO id (B, Q, 92) and boxes (B, Q, 4)."""
        first, second, last = self.bbox_predictor["layers"].children()
        states = states.float()
        center, size = last(second(first(states).relu()).relu()).sigmoid().chunk(2, dim=-1)
        probabilities = self.class_labels_classifier(states).softmax(-1)
        return probabilities, to_corners(center, size).clamp(0, 1)
