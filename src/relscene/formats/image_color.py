"""Conversion of Pillow's modes, transparency and ICC profiles to opaque 8-bit sRGB."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform


def convert_to_rgb(band: Image.Image, image: Image.Image) -> Image.Image:
    """Convert a ``band`` of ``image`` to opaque 8-bit RGB."""
    color_key = band.info.get("transparency")
    if band.mode.startswith("I;16"):
        tags, samples = getattr(image, "tag_v2", {}), np.asarray(band)
        gray = (samples >> (tags.get(Tag.BitsPerSample, [16])[0] - 8)).astype(np.uint8)
        if tags.get(Tag.PhotometricInterpretation) == 0:  # WhiteIsZero
            gray = 255 - gray
        if color_key is not None:
            gray[samples == color_key] = 255
        band = Image.fromarray(gray)
    elif isinstance(color_key, tuple) and max(color_key) > 255:
        band = band.copy()  # Pillow reduces 16-bit RGB samples to 8 bits, but not the color key
        band.info["transparency"] = tuple(sample >> 8 for sample in color_key)
    elif band.mode == "CMYK":
        band = apply_icc_profile(band, "CMYK", image.info.get("icc_profile"))
    return composite_on_white(band)


def composite_on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")


def apply_icc_profile(image: Image.Image, mode: str, profile: bytes | None) -> Image.Image:
    """Convert ``image``, whose samples were stored in ``mode``, from ``profile`` to sRGB."""
    transform = _build_srgb_transform(profile, mode) if isinstance(profile, bytes) else None
    return transform.apply(image.convert(mode)) if transform else image


@lru_cache(8)
def _build_srgb_transform(profile: bytes, mode: str) -> ImageCmsTransform | None:
    """Return None for a profile that equals sRGB, or that is invalid for ``mode``."""
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # viewers also ignore it
    # Most embedded profiles are sRGB, for which the transform costs time and only adds rounding.
    color_grid = np.mgrid[0:256:51, 0:256:51, 0:256:51].reshape(3, 1, -1).T.astype(np.uint8)
    probe = Image.fromarray(color_grid).convert(mode)
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 1 else None
