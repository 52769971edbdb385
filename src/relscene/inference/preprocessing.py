"""Resizing images to a model's views."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from relscene.checkpoints.metadata import AreaView, SquareView, View
from relscene.structures.predictions import ImageBatch

type Pixels = NDArray[np.uint8]  # (H, W, 3)
type Views = tuple[Pixels, ...]  # one image in each of a model's views

# OpenVINO caches kernels per input shape, so few shapes keep its memory bounded.
_ASPECT_RATIOS = (1 / 2, 2 / 3, 3 / 4, 1.0, 4 / 3, 3 / 2, 2.0)
_STRIDE = 32
_DECODE_MARGIN = 1.25


def resize_image(image: Image.Image, view: View) -> Pixels:
    """Return the pixels of an RGB ``image`` at the size that ``view`` specifies."""
    if isinstance(view, SquareView):
        width = height = view.side
    elif isinstance(view, AreaView):
        ratio = min(_ASPECT_RATIOS, key=lambda r: abs(math.log(r * image.height / image.width)))
        cell_count = view.pixel_count / _STRIDE**2
        width, height = (round(math.sqrt(cell_count * r)) * _STRIDE for r in (ratio, 1 / ratio))
    else:
        scale = min(view.short_side / min(image.size), view.long_side / max(image.size)) / _STRIDE
        width, height = (max(round(side * scale), 1) * _STRIDE for side in image.size)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def get_decode_size(views: Sequence[View]) -> int:
    """Return the short side, in pixels, to which a JPEG decoder may reduce an image."""

    def get_size(view: View) -> int:
        if isinstance(view, SquareView):
            return round(_DECODE_MARGIN * view.side)
        if isinstance(view, AreaView):
            return round(_DECODE_MARGIN * math.sqrt(view.pixel_count))
        return view.short_side

    return max(map(get_size, views))


def stack_views(images: Sequence[Views]) -> ImageBatch[NDArray[np.integer]]:
    """Stack images whose views have equal shapes into a batch without padding."""
    pixels = tuple(np.stack(view) for view in zip(*images, strict=True))
    sizes = tuple(np.tile(np.array(view.shape[1:3], np.int64), (len(view), 1)) for view in pixels)
    return ImageBatch(pixels, sizes)
