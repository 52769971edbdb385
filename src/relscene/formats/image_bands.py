"""Decoding and downscaling in bands of rows, which bounds the memory of a large image."""

import io
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate, chain
from math import ceil
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.ExifTags import Base as Tag

from relscene.formats.image_color import composite_on_white

if TYPE_CHECKING:
    from PIL.TiffImagePlugin import TiffImageFile

_MAX_ASPECT_RATIO = 8  # a longer panorama is downscaled by its long side
_BAND_PIXELS = 4_000_000
_STREAMING_THRESHOLD_PIXELS = 30_000_000
_PNG_BYTES_PER_PIXEL = {"LA": 2, "RGB": 3, "RGBA": 4, "RGB;16B": 6, "RGBA;16B": 8}
# The tags that define the encoding of a TIFF's strips, from ImageWidth to ReferenceBlackWhite.
_TIFF_STRIP_TAGS = (256, 258, 259, 262, 266, 277, 292, 293, 317, 320, 338, 339, 347, 529, 530, 532)
_pixel_limit_lock = threading.Lock()

type _Size = tuple[int, int]
type _Bands = Iterator[Image.Image]  # consecutive full-width row ranges, top first


class UnsupportedImageError(Exception):
    """An undamaged input is rejected. ``load_image`` converts this to an ``ImageError``."""


@contextmanager
def disable_pillow_pixel_limit() -> Iterator[None]:
    """Suspend Pillow's process-wide limit, which rejects 200-megapixel phone images."""
    with _pixel_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def is_large(image: Image.Image) -> bool:
    return image.width * image.height > _STREAMING_THRESHOLD_PIXELS


def get_reduction_factor(size: _Size, min_side: int | None) -> int:
    if not min_side:
        return 1
    return max(1, min(size) // min_side, max(size) // (_MAX_ASPECT_RATIO * min_side))


def _split_rows(width: int, height: int, alignment: int = 1) -> Iterator[tuple[int, int]]:
    """Yield the top and bottom row of each band. Tops are multiples of ``alignment``."""
    step = max(1, _BAND_PIXELS // (width * alignment)) * alignment
    return ((top, min(top + step, height)) for top in range(0, height, step))


def merge_bands(bands: _Bands, size: _Size, min_side: int | None) -> Image.Image:
    """Return a new image of the RGB ``bands``, downscaled as far as ``min_side`` allows."""
    factor = get_reduction_factor(size, min_side)
    first_band = next(bands)
    if first_band.size == size:
        return first_band.reduce(factor)
    # Band heights need not be multiples of the factor, so the vertical reduction comes last.
    merged, top = Image.new("RGB", (ceil(size[0] / factor), size[1])), 0
    for band in chain([first_band], bands):
        merged.paste(band.reduce((factor, 1)), (0, top))
        top += band.height
    return merged.reduce((1, factor)) if factor > 1 else merged


def decode_bands(image: Image.Image) -> tuple[_Size, _Bands]:
    """Decode ``image`` in one piece, and return its size and bands."""
    with disable_pillow_pixel_limit() if is_large(image) else nullcontext():
        image.load()
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if image.mode == "I" and values.max() > 255:  # Pillow's mode for a 16-bit PGM
            values = values.clip(0, 65535).astype(np.uint16)
        return image.size, split_array(values)
    if image.width * image.height <= _BAND_PIXELS:
        return image.size, iter([image])
    row_ranges = _split_rows(*image.size)
    return image.size, (image.crop((0, top, image.width, bottom)) for top, bottom in row_ranges)


def stream_bands(image: ImageFile.ImageFile) -> tuple[_Size, _Bands] | None:
    """Return the stored size and bands of a large file that supports incremental decoding."""
    if not is_large(image) or image.mode in ("I", "F"):
        return None
    if image.format == "PNG":
        if image.tile[0].args in _PNG_BYTES_PER_PIXEL and not image.info.get("interlace"):
            return image.size, _stream_png_bands(image)
    elif image.format == "TIFF":
        tags = cast("TiffImageFile", image).tag_v2
        width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        strip_pixels = width * tags.get(Tag.RowsPerStrip, height)
        is_divisible = strip_pixels <= 2 * _BAND_PIXELS or tags.get(Tag.Compression, 1) == 1
        if Tag.StripOffsets in tags and tags.get(Tag.PlanarConfiguration, 1) == 1 and is_divisible:
            return (width, height), _stream_tiff_bands(cast("TiffImageFile", image))
    return None


def _stream_png_bands(image: ImageFile.ImageFile) -> _Bands:
    """Inflate the scanlines of each band, and let Pillow reverse their filters."""
    raw_mode = str(image.tile[0].args)
    stride = 1 + image.width * _PNG_BYTES_PER_PIXEL[raw_mode]
    blocks, inflater = _read_png_data(cast(IO[bytes], image.fp)), zlib.decompressobj()
    previous_row = bytes(stride)  # filters refer to it, so it precedes each band, unfiltered
    for top, bottom in _split_rows(*image.size):
        scanlines, row_count = bytearray(previous_row), 1 + bottom - top
        while missing_size := row_count * stride - len(scanlines):
            block = inflater.unconsumed_tail or next(blocks, b"")
            if not (inflated := inflater.decompress(block, missing_size)) and not block:
                raise EOFError(f"the pixel data ends before row {bottom}")
            scanlines += inflated
        size = image.width, row_count
        band = Image.frombytes(image.mode, size, zlib.compress(scanlines, 0), "zip", raw_mode)
        band.info = image.info
        last_row = np.asarray(band.crop((0, row_count - 1, *size)))
        # Pillow keeps only the high byte of a 16-bit sample; no filter mixes it with the low byte.
        previous_row = b"\0" + last_row.repeat(stride // last_row.size).tobytes()
        yield band.crop((0, 1, *size))


def _read_png_data(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the content of the IDAT chunks in blocks."""
    stream.seek(8)
    while len(chunk_header := stream.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", chunk_header)
        while chunk_type == b"IDAT" and (block := stream.read(min(length, 2**20))):
            length -= len(block)
            yield block
        stream.seek(length + 4, os.SEEK_CUR)


def _stream_tiff_bands(image: TiffImageFile) -> _Bands:
    """Decode each group of strips as a separate in-memory TIFF."""
    tags, stream = image.tag_v2, cast(IO[bytes], image.fp)
    width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
    strip_height = min(tags.get(Tag.RowsPerStrip, height), height)
    strips = list(zip(tags[Tag.StripOffsets], tags[Tag.StripByteCounts], strict=True))
    if tags.get(Tag.Compression, 1) == 1:  # often a single strip; each row is treated as one
        stride = strips[0][1] // strip_height
        starts = (strips[y // strip_height][0] + y % strip_height * stride for y in range(height))
        strips, strip_height = [(start, stride) for start in starts], 1
    for top, bottom in _split_rows(width, height, strip_height):
        band_strips = strips[top // strip_height : ceil(bottom / strip_height)]
        lengths = [length for _, length in band_strips]
        band_tags = type(tags)(prefix=tags.prefix)
        for tag in tags.keys() & _TIFF_STRIP_TAGS:
            band_tags.tagtype[tag], band_tags[tag] = tags.tagtype[tag], tags[tag]
        band_tags[Tag.ImageLength], band_tags[Tag.RowsPerStrip] = bottom - top, strip_height
        # Pillow counts these offsets from the end of the image file directory.
        band_tags[Tag.StripOffsets] = tuple(accumulate(lengths[:-1], initial=0))
        band_tags[Tag.StripByteCounts] = tuple(lengths)
        band_tags.save(buffer := io.BytesIO())
        for offset, length in band_strips:
            stream.seek(offset)
            buffer.write(stream.read(length))
        yield Image.open(buffer, formats=["TIFF"])


def split_array(array: NDArray[Any]) -> _Bands:
    """Yield the 8-bit RGB bands of ``array``."""
    if array.shape[2:] == (1,):
        array = array[..., 0]
    white_level = _infer_white_level(array)
    for top, bottom in _split_rows(array.shape[1], array.shape[0]):
        rows = array[top:bottom]
        if rows.dtype != np.uint8:
            rows = (rows * np.float32(255 / white_level)).clip(0, 255).round().astype(np.uint8)
        yield composite_on_white(Image.fromarray(rows))


def _infer_white_level(array: NDArray[Any]) -> int:
    if array.dtype.kind == "u" and array.itemsize <= 2:
        return int(np.iinfo(array.dtype).max)
    if array.dtype.kind not in "fbiu":
        raise UnsupportedImageError(f"pixels must be numbers, not {array.dtype}")
    minimum, maximum = array.min(), array.max()
    if array.dtype.kind in "fb" and minimum >= -0.01 and maximum <= 1.01:
        return 1
    if minimum >= 0 and maximum <= 255:
        return 255
    raise UnsupportedImageError(
        f"{array.dtype} pixels must range from 0 to 1 or from 0 to 255, "
        f"not from {minimum} to {maximum}"
    )
