"""Small layers and tensor functions that several architectures share. Boxes are normalized."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan
from torch.nn import functional as F

from relscene.models.box_ops import to_center_size
from relscene.models.capture_mode import create_constant, is_capture_mode

BOX_ENCODING_WIDTH = 12
PAIR_ENCODING_WIDTH = 24

type Tensors = tuple[Tensor, ...]


def disable_autocast[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it runs outside autocast on every device."""

    @wraps(function)
    def run_without_autocast(*args: P.args, **kwargs: P.kwargs) -> T:
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device_type):
                with torch.autocast(device_type, enabled=False):
                    return run_without_autocast(*args, **kwargs)
        return function(*args, **kwargs)

    return run_without_autocast


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Enter evaluation mode, and restore the mode of each submodule on exit."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def normalize_pixels(pixels: Tensor) -> Tensor:
    """(B, H, W, 3) uint8 -> (B, 3, H, W) float32, standardized with ImageNet's statistics."""
    mean = create_constant((123.675, 116.28, 103.53), pixels.device).view(3, 1, 1)
    deviation = create_constant((58.395, 57.12, 57.375), pixels.device).view(3, 1, 1)
    return (pixels.permute(0, 3, 1, 2).float() - mean) / deviation


def map_unpadded(function: Callable[[Tensor], Tensors], pixels: Tensor, sizes: Tensor) -> Tensors:
    """Apply ``function`` to the images of each size, so that padding cannot affect a result.

    Outputs of different shapes must be (B, D, H, W) maps, and are padded by edge replication.
    The inputs of an exported or captured graph have no padding.
    """
    if torch.compiler.is_exporting() or is_capture_mode():
        return function(pixels)
    groups: dict[tuple[int, int], list[int]] = {}
    for index, (height, width) in enumerate(sizes.tolist()):
        groups.setdefault((height, width), []).append(index)
    results = [function(pixels[rows, :height, :width]) for (height, width), rows in groups.items()]
    if len(results) == 1:
        return results[0]
    order = torch.tensor([row for rows in groups.values() for row in rows]).argsort()
    return tuple(_concatenate_padded(outputs)[order] for outputs in zip(*results, strict=True))


def _concatenate_padded(maps: Tensors) -> Tensor:
    if maps[0].dim() == 4:
        height, width = (max(item.shape[axis] for item in maps) for axis in (2, 3))
        maps = tuple(
            F.pad(item, (0, width - item.shape[3], 0, height - item.shape[2]), mode="replicate")
            for item in maps
        )
    return torch.cat(maps)


def scan_sequence(
    step: Callable[[Tensors, Tensors], tuple[Tensors, Tensor]], state: Tensors, inputs: Tensors
) -> Tensor:
    """Run ``state, output = step(state, row)`` over axis 0 of ``inputs`` and stack the outputs.

    It exports as one ONNX loop of any length. ``step`` must return new tensors, never aliases.
    """
    if torch.compiler.is_exporting():
        stacked: Tensor = scan(step, state, inputs)[1]
        return stacked
    outputs = []
    for row in zip(*(tensor.unbind() for tensor in inputs), strict=True):
        state, output = step(state, row)
        outputs.append(output)
    return torch.stack(outputs)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """values (B, N, ...) and non-negative indices (B, M) -> (B, M, ...)."""
    offsets = torch.arange(values.shape[0], device=values.device)[:, None] * values.shape[1]
    rows = values.flatten(0, 1).index_select(0, (indices + offsets).flatten())
    return rows.reshape(*indices.shape, *values.shape[2:])


def argsort_descending(scores: Tensor, count: int | None = None) -> Tensor:
    """Return the indices of the ``count`` highest scores on the last axis, in stable order."""
    if torch.compiler.is_exporting():  # ONNX's TopK is stable; torch's is not
        return scores.topk(scores.shape[-1] if count is None else count).indices
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def encode_one_hot(indices: Tensor, count: int) -> Tensor:
    """(...) -> (..., count) float32. An index outside ``range(count)`` gives a row of zeros."""
    return (indices[..., None] == torch.arange(count, device=indices.device)).float()


def build_mlp(*widths: int, dropout: float = 0.0) -> nn.Sequential:
    """Build linear layers of the given widths, with ReLU and dropout between them."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers[:-2])


def encode_boxes(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., BOX_ENCODING_WIDTH): position and size, scaled to about unit range."""
    center, size = to_center_size(boxes)
    log_size = size.log()
    log_aspect = log_size[..., :1] - log_size[..., 1:]
    scale = (size[..., :1] * size[..., 1:]).sqrt()
    parts = [4 * boxes - 2, 4 * center - 2, 4 * size - 1, log_size + 1.5, log_aspect, 4 * scale]
    return torch.cat(parts, dim=-1)


def encode_box_pairs(subject_boxes: Tensor, object_boxes: Tensor) -> Tensor:
    """(..., 4) twice -> (..., PAIR_ENCODING_WIDTH): relative offsets, overlap and size ratio."""
    top_left = torch.maximum(subject_boxes[..., :2], object_boxes[..., :2])
    # Negative along an axis where the boxes do not overlap.
    intersection = torch.minimum(subject_boxes[..., 2:], object_boxes[..., 2:]) - top_left
    difference = subject_boxes - object_boxes
    sizes = to_center_size(subject_boxes)[1], to_center_size(object_boxes)[1]
    parts = []
    for offset, size in zip((-difference, difference), sizes, strict=True):
        overlap = intersection / size
        inside = overlap.clamp(min=0)
        parts += [
            _compute_signed_log(3 * offset / torch.cat([size, size], dim=-1)),
            _compute_signed_log(3 * overlap),
            2 * inside[..., :1] * inside[..., 1:],
        ]
    log_ratio = (sizes[0] / sizes[1]).log()
    parts += [log_ratio, 4 * intersection, 4 * difference, parts[2] * parts[5] / 2]
    return torch.cat([*parts, log_ratio.mean(-1, keepdim=True).abs()], dim=-1)


def _compute_signed_log(values: Tensor) -> Tensor:
    return values.sign() * (1 + values.abs()).log()


def encode_positions(points: Tensor, width: int) -> Tensor:
    """Normalized points (..., 2) -> sinusoidal encodings (..., width)."""
    periods = 10000 ** (torch.arange(width // 4, device=points.device) / (width // 4))
    angles = (2 * torch.pi * points[..., None] / periods).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def get_cell_centers(side: int, device: torch.device) -> Tensor:
    """(side * side, 2): the normalized x and y of each cell of a square grid, in row order."""
    steps = (torch.arange(side, device=device) + 0.5) / side
    return torch.stack([steps.expand(side, -1), steps[:, None].expand(-1, side)], -1).flatten(0, 1)


def compute_cell_coverage(boxes: Tensor, side: int) -> Tensor:
    """(..., 4) -> (..., 2, side): the fraction of each grid column and row that a box covers."""
    cells = torch.arange(side, device=boxes.device, dtype=boxes.dtype)
    edges = boxes[..., None] * side
    ends = torch.minimum(edges[..., 2:, :], cells + 1)
    return (ends - torch.maximum(edges[..., :2, :], cells)).clamp(min=0)


def pool_boxes(maps: Tensor, boxes: Tensor, side: int) -> Tensor:
    """Average maps (B, D, side, side) inside boxes (B, N, 4) -> (B, N, D)."""
    coverage = compute_cell_coverage(boxes, side)
    coverage = coverage / (coverage.sum(-1, keepdim=True) + 1e-6)
    weights = (coverage[:, :, 1, :, None] * coverage[:, :, 0, None, :]).flatten(2)
    return weights @ maps.flatten(2).transpose(1, 2)
