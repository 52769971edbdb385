"""SSAS's predicate shifts, which move one role's attention towards the other role.

Shapes: Q queries, G grid side, A appearance channels. A query is a subject class, a predicate and
an object class; the last index of each means "unknown".
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from relscene.models.layers import get_cell_centers
from relscene.models.ssas.layers import SsasConfig
from relscene.structures.vocabulary import Vocabulary

_EMBEDDING_SCALE = 5  # a name's row gets few updates, so each must move it further
_SIMILARITY_COUNT = 4


class ShiftInputs(NamedTuple):
    """What a shift may read besides the maps that it moves."""

    queries: Tensor  # (Q, 3)
    initial: Tensor  # (Q, 2, G, G): the attention before any shift
    appearance: Tensor | None = None  # (Q, A, G, G): unit vectors


class LearnedShifts(nn.Module):
    """A shift and an inverse shift per predicate. Only the queried ones are computed."""

    def __init__(self, config: SsasConfig, predicate_count: int) -> None:
        super().__init__()
        side, widths = config.kernel, [1, *[config.channels] * (config.layers - 1), 1]
        # A positive mean keeps the ReLUs active at the start of training.
        self.kernels = nn.ParameterList(
            (torch.rand(predicate_count + 1, 2, outputs, inputs, side, side) * 4 - 1)
            / (inputs * side**2)
            for inputs, outputs in pairwise(widths)
        )

    def forward(self, maps: Tensor, inputs: ShiftInputs) -> Tensor:
        """Shift the subject's map and inversely shift the object's: (Q, 2, G, G) -> the same."""
        shifted, group_count = maps.flatten(0, 1)[None], 2 * maps.shape[0]
        for kernels in self.kernels:
            weight = kernels.index_select(0, inputs.queries[:, 1]).flatten(0, 2)
            shifted = F.conv2d(
                shifted, weight, padding=weight.shape[3] // 2, groups=group_count
            ).relu()
        return shifted.view_as(maps).tanh()


class AppearanceEncoder(nn.Module):
    """Compares each cell with the attended ones, by learned bilinear forms.

    Attention alone merges adjacent instances of a class.
    """

    def __init__(self, config: SsasConfig) -> None:
        super().__init__()
        size, width = config.appearance_channels, config.channels
        self.forms = nn.Parameter(
            torch.eye(size) + 0.1 * torch.randn(_SIMILARITY_COUNT, size, size)
        )
        self.similarity_stem = nn.Conv2d(_SIMILARITY_COUNT, width, 4, 2, padding=1, bias=False)
        self.appearance_stem = nn.Conv2d(size, width, 2, stride=2, bias=False)
        self.logit_weights = nn.Parameter(torch.zeros(2, _SIMILARITY_COUNT, 1, 1))
        # The shifts are pretrained without images, and start from that solution.
        nn.init.zeros_(self.similarity_stem.weight)
        nn.init.zeros_(self.appearance_stem.weight)

    def forward(self, attention: Tensor, appearance: Tensor) -> tuple[Tensor, Tensor]:
        """Return terms of a shift's hidden state (2Q, width, G/2, G/2) and logits (2Q, 1, G, G)."""
        cells, weights = appearance.flatten(2), attention.flatten(2).square()
        pooled = weights / (weights.sum(2, keepdim=True) + 1e-4) @ cells.mT
        keys = torch.einsum("qra,kab->qrkb", pooled, self.forms).flatten(1, 2)
        similarities = (keys @ cells).view(-1, 2, _SIMILARITY_COUNT, *attention.shape[2:])
        hidden = self.similarity_stem(2 * similarities.flatten(0, 1))
        hidden = hidden + self.appearance_stem(appearance).repeat_interleave(2, dim=0)
        logits = (3 * self.logit_weights * similarities).sum(2, keepdim=True)
        return hidden, logits.flatten(0, 1)


class SharedShifts(nn.Module):
    """One stack of dilated convolutions at half resolution, modulated by the query's three names.

    Rare predicates share what common ones teach, and the classes set a shift's range. It also reads
    the other role's initial attention, so that it can select whole objects.
    """

    def __init__(self, config: SsasConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        width, self.attention_scale = config.channels, 1 / (config.iterations + 1)
        class_count, predicate_count = len(vocabulary.objects), len(vocabulary.predicates)
        self.embeddings = nn.ParameterList(
            torch.zeros(count + 1, 2, width)
            for count in (class_count, predicate_count, class_count)
        )
        self.directions = nn.Parameter(torch.randn(2, width))
        self.modulation = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, 2 * config.layers * width)
        )
        self.stem = nn.Conv2d(4, width, 4, stride=2, padding=1)
        self.positions = nn.Parameter(torch.zeros(width, config.grid // 2, config.grid // 2))
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation)
            for dilation in range(1, config.layers + 1)
        )
        self.appearance = AppearanceEncoder(config) if config.uses_appearance else None
        self.output = nn.Conv2d(width, 1, 1)
        nn.init.zeros_(self.output.weight)

    def forward(self, maps: Tensor, inputs: ShiftInputs) -> Tensor:
        """``maps`` (Q, 2, G, G) -> the shifted maps (Q, 2, G, G)."""
        tables = zip(self.embeddings, inputs.queries.unbind(1), strict=True)
        condition = sum((_EMBEDDING_SCALE * x[rows] for x, rows in tables), self.directions)
        modulations = self.modulation(condition.flatten(0, 1))[..., None, None]
        attention = (self.attention_scale * torch.stack([maps, inputs.initial.flip(1)], 2)).tanh()
        planes = attention.flatten(0, 1)
        planes = torch.cat([planes, planes / (planes.amax((2, 3), keepdim=True) + 1e-3)], dim=1)
        hidden = self.stem(2 * planes.contiguous(memory_format=torch.channels_last))
        hidden, logit_term = hidden + self.positions, 0
        if self.appearance is not None and inputs.appearance is not None:
            hidden_term, logit_term = self.appearance(attention[:, :, 0], inputs.appearance)
            hidden = hidden + hidden_term
        chunks = modulations.chunk(len(self.layers), dim=1)
        for layer, modulation in zip(self.layers, chunks, strict=True):
            scale, bias = modulation.chunk(2, dim=1)
            hidden = hidden + layer((hidden * (1 + scale) + bias).relu())
        logits = F.interpolate(self.output(hidden.relu()), maps.shape[2:], mode="bilinear")
        # A bounded gain would saturate wherever the initial attention is too weak.
        return F.softplus(logits + logit_term).view_as(maps)


class MeanShifts(nn.Module):
    """The spatial-shift baseline: translation by each predicate's mean normalized offset."""

    def __init__(self, predicate_count: int) -> None:
        super().__init__()
        self.offsets = nn.Buffer(torch.zeros(predicate_count + 1, 2))

    def forward(self, maps: Tensor, inputs: ShiftInputs) -> Tensor:
        offsets, side = self.offsets[inputs.queries[:, 1]], maps.shape[-1]
        offsets = torch.stack([offsets, -offsets], dim=1).reshape(-1, 1, 1, 2)
        grid = 2 * (get_cell_centers(side, maps.device).view(side, side, 2) - offsets) - 1
        shifted = F.grid_sample(maps.reshape(-1, 1, side, side), grid, align_corners=False)
        return shifted.view_as(maps).tanh()
