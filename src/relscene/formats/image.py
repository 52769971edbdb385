"""Image decoding. Every source becomes upright sRGB pixels, as a viewer shows them.

A JPEG is downscaled during decoding, and a large PNG or TIFF is decoded in bands of rows. Other
files are decoded in one piece, so they have lower pixel limits.
"""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from relscene.errors import ImageError
from relscene.formats.image_bands import (
    UnsupportedImageError,
    decode_bands,
    disable_pillow_pixel_limit,
    get_reduction_factor,
    is_large,
    merge_bands,
    split_array,
    stream_bands,
)
from relscene.formats.image_color import apply_icc_profile, convert_to_rgb
from relscene.structures.boxes import Floats, flip_horizontally

if TYPE_CHECKING:
    from PIL.JpegImagePlugin import JpegImageFile


ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]

MAX_PIXELS = 300_000_000
UNNAMED_IMAGE = "the image"  # in error messages, for a source that is not a path
# An allowlist: other Pillow plugins are unsafe on untrusted files (EPS runs Ghostscript).
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "DIB", "TIFF", "PPM", "JPEG2000", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_DECODER_MEGABYTES = 640
# Measured peak memory of decoding in one piece. Other formats take 5 bytes per pixel.
_DECODER_BYTES_PER_PIXEL = {"AVIF": 9, "HEIF": 8, "JPEG2000": 20, "TIFF": 10, "WEBP": 12}


@dataclass(frozen=True)
class DecodedImage:
    """Upright RGB pixels, possibly downscaled, with the size of the upright original."""

    pixels: Image.Image
    width: int
    height: int


@dataclass(frozen=True)
class ImageHeader:
    """The upright size of an image, and the EXIF orientation (1 to 8) of its stored pixels."""

    width: int
    height: int
    orientation: int


def load_image(source: ImageSource, *, detail: int | None = None) -> DecodedImage:
    """Decode a path, encoded bytes, a PIL image or an RGB array.

    With ``detail``, a large image may be downscaled, but its short side keeps at least ``detail``
    pixels, or a panorama's long side at least ``8 * detail``.
    """
    with _open_image(source) as image:
        if isinstance(image, np.ndarray):
            header = _get_header(image)
            size = header.width, header.height
            return DecodedImage(merge_bands(split_array(image), size, detail), *size)
        is_owned = image is not source  # the caller's PIL image must not be modified
        streamed = stream_bands(cast(ImageFile.ImageFile, image)) if is_owned else None
        if is_owned and not streamed:
            _check_decoder_limit(image)
        header = _get_header(image)
        if is_owned and (factor := get_reduction_factor(image.size, detail)) > 1:
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        size, bands = streamed or decode_bands(image)
        pixels = merge_bands((convert_to_rgb(band, image) for band in bands), size, detail)
        if image.mode != "CMYK":  # after downscaling, because the transform is slow
            mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
            pixels = apply_icc_profile(pixels, mode, image.info.get("icc_profile"))
        # Pillow transposes a TIFF while loading it, so the orientation is read again.
        if (orientation := _read_orientation(image)) in _TRANSPOSE_BY_ORIENTATION:
            pixels = pixels.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    pixels.info = {}  # derived images must not inherit the orientation, profile or GPS position
    return DecodedImage(pixels, header.width, header.height)


def read_header(source: ImageSource) -> ImageHeader:
    """Return the upright size and the orientation, without decoding a JPEG's pixels."""
    with _open_image(source) as image:
        return _get_header(image)


def check_image_header(path: Path) -> None:
    """Raise ``ImageError`` if the header is invalid or over a pixel limit. A pipe is not read."""
    if os.path.isfile(path):
        with _open_image(path) as image:
            if not stream_bands(file := cast(ImageFile.ImageFile, image)):
                _check_decoder_limit(file)


def apply_exif_orientation(boxes: Floats, header: ImageHeader) -> Floats:
    """Transform ``boxes`` from stored pixel coordinates to upright coordinates."""
    if header.orientation >= 5:
        boxes = boxes[:, [1, 0, 3, 2]]
    if header.orientation in (2, 3, 6, 7):
        boxes = flip_horizontally(boxes, header.width)
    if header.orientation in (3, 4, 7, 8):
        boxes = flip_horizontally(boxes[:, [1, 0, 3, 2]], header.height)[:, [1, 0, 3, 2]]
    return boxes


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image | NDArray[Any]]:
    """Yield the undecoded image. Any failure, also in the block, raises ``ImageError``."""
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else UNNAMED_IMAGE
    try:
        if isinstance(source, Image.Image):
            _check_size(*source.size)
            yield source
        elif isinstance(source, np.ndarray):
            if not (source.ndim == 2 or (source.ndim == 3 and source.shape[2] in (1, 3, 4))):
                raise UnsupportedImageError(
                    f"an array must have shape (height, width, 3), not {source.shape}"
                )
            _check_size(source.shape[1], source.shape[0])
            yield source
        elif isinstance(source, bytes | bytearray | memoryview):
            yield _open_stream(io.BytesIO(source))
        elif isinstance(source, str | os.PathLike):
            with open(source, "rb") as stream:
                yield _open_stream(stream if stream.seekable() else io.BytesIO(stream.read()))
        else:
            raise UnsupportedImageError(
                f"expected a path, bytes, a PIL image or an RGB array, got {type(source).__name__}"
            )
    except UnsupportedImageError as error:
        raise ImageError(f"{name}: {error}") from None
    except UnidentifiedImageError as error:
        expected = f"{', '.join(_FORMATS)} or HEIC"
        raise ImageError(f"{name}: damaged, or not an image; expected {expected}") from error
    except MemoryError as error:
        raise ImageError(f"{name}: out of memory while decoding; downscale the image") from error
    except Exception as error:  # Pillow's decoders raise many exception types for a damaged file
        reason = getattr(error, "strerror", None) or (
            f"damaged or truncated ({str(error).strip() or type(error).__name__}); "
            "copy or save the image again"
        )
        raise ImageError(f"{name}: {reason}") from error


def _open_stream(stream: IO[bytes]) -> Image.Image:
    formats: tuple[str, ...] = _FORMATS
    if not (magic := stream.read(32)):
        raise UnsupportedImageError("the file is empty")
    if magic[4:8] == b"ftyp" and magic[8:12] in _HEIC_BRANDS and b"avif" not in magic:
        try:
            import pillow_heif
        except ImportError as error:
            raise UnsupportedImageError("HEIC needs a decoder: pip install pillow-heif") from error
        pillow_heif.register_heif_opener()
        formats = ("HEIF", *formats)
    stream.seek(0)
    with disable_pillow_pixel_limit():
        image = Image.open(stream, formats=formats)
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if not width * height:
        raise UnsupportedImageError(f"{width} x {height} pixels is an empty image")
    if width * height > MAX_PIXELS:
        raise UnsupportedImageError(
            f"{width} x {height} pixels exceeds the limit of {MAX_PIXELS // 10**6} megapixels; "
            "downscale the image"
        )


def _check_decoder_limit(image: Image.Image) -> None:
    """Reject a file whose decoding in one piece would exceed ``_MAX_DECODER_MEGABYTES``."""
    bytes_per_pixel: float = _DECODER_BYTES_PER_PIXEL.get(image.format or "", 5)
    if image.mode in ("I", "F"):
        bytes_per_pixel = max(bytes_per_pixel, 12)
    elif image.format == "PNG" and len(image.getbands()) == 1:
        bytes_per_pixel = 2
    elif image.format in ("JPEG", "MPO"):
        if not image.info.get("progressive"):
            return
        # The decoder buffers two bytes per full-resolution sample until the last scan.
        sample_counts = [x * y for _, x, y, _ in cast("JpegImageFile", image).layer]
        bytes_per_pixel = 2 * sum(sample_counts) / max(sample_counts)
    limit = int(_MAX_DECODER_MEGABYTES / bytes_per_pixel)
    if image.width * image.height > limit * 10**6:
        raise UnsupportedImageError(
            f"{image.width} x {image.height} pixels exceeds the limit of {limit} megapixels for "
            f"this kind of {image.format} file; downscale it, or save it as a baseline JPEG"
        )


def _get_header(image: Image.Image | NDArray[Any]) -> ImageHeader:
    if isinstance(image, np.ndarray):
        return ImageHeader(image.shape[1], image.shape[0], 1)
    width, height = image.size
    orientation = _read_orientation(image)
    if orientation >= 5 and image.format != "TIFF":  # Pillow reports a TIFF's upright size
        width, height = height, width
    return ImageHeader(width, height, orientation)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if it is missing or invalid, as viewers do."""
    try:
        # The PNG override of getexif decodes all pixels, because EXIF data may follow them.
        exif = Image.Image.getexif(image) if is_large(image) else image.getexif()
        orientation = exif.get(Tag.Orientation)
    except SyntaxError, struct.error:
        return 1
    return int(orientation) if orientation in _TRANSPOSE_BY_ORIENTATION else 1
