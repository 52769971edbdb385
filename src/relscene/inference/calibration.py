"""Measuring the activation ranges that int8 inference requires."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from relscene.checkpoints.format import RANGES_PREFIX
from relscene.inference.preprocessing import resize_image, stack_views
from relscene.models.base import Architecture


def get_int8_sites(backbone: nn.Module) -> list[nn.Module]:
    """Return the modules whose inputs and weights the backbone allows to be quantized."""
    return list(getattr(backbone, "get_int8_sites", list)())


@torch.no_grad()
def measure_int8_ranges(
    model: Architecture, images: Iterable[Image.Image]
) -> dict[str, NDArray[Any]]:
    """Return a ``ranges.BACKBONE`` checkpoint tensor for each backbone with int8 sites.

    Each has shape (2, columns): the minimum and maximum of the sites' inputs, averaged over the RGB
    ``images``. A linear site has one column per channel, and any other site has one.
    A backbone that sets ``has_rare_outliers`` gets the extremes instead of the averages.
    ``model`` must be in eval mode.
    """
    sites = {name: found for name, b in model.backbones.items() if (found := get_int8_sites(b))}
    ranges: dict[nn.Module, list[Tensor]] = {s: [] for found in sites.values() for s in found}

    def record_range(site: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].reshape(-1, site.in_features if isinstance(site, nn.Linear) else 1)
        ranges[site].append(torch.stack(values.float().aminmax(dim=0)))

    backbones = model.describe().backbones
    with ExitStack() as hooks:
        for site in ranges:
            hooks.enter_context(site.register_forward_pre_hook(record_range))
        for image in images if sites else ():
            for name in sites:
                backbone = model.backbones[name]
                batch = stack_views([(resize_image(image, backbones[name].view),)])
                device = next(backbone.parameters()).device
                backbone(*(torch.tensor(arrays[0], device=device) for arrays in batch))

    def merge_ranges(name: str, site: nn.Module) -> Tensor:
        values = torch.stack(ranges[site]).cpu()
        if getattr(model.backbones[name], "has_rare_outliers", False):
            return torch.stack([values[:, 0].amin(0), values[:, 1].amax(0)])
        return values.mean(0)

    return {
        RANGES_PREFIX + name: torch.cat([merge_ranges(name, s) for s in found], 1).half().numpy()
        for name, found in sites.items()
        if ranges[found[0]]
    }
