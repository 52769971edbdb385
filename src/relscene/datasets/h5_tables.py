"""The arrays of ``VG-SGG.h5``, validated together before any graph is built."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relscene.errors import DataError
from relscene.structures.boxes import Floats, Ints

BOX_SCALE = 1024  # center-size boxes refer to the image resized to this longer side
MAX_ARRAY_SIZE = 100_000_000  # values; VG150's largest array has 11.5 million

_KNOWN_KEYS = {
    *("split", "boxes_1024", "boxes_512", "labels", "attributes", "relationships", "predicates"),
    *(f"img_to_{bound}_{table}" for table in ("box", "rel") for bound in ("first", "last")),
    "active_object_mask",
}


@dataclass(frozen=True)
class H5Tables:
    """Ranges are half-open row intervals, and are (0, 0) for an image without rows."""

    split: Ints  # (images,)
    box_ranges: Ints  # (images, 2)
    relation_ranges: Ints  # (images, 2)
    boxes: Floats  # (N, 4), xyxy
    is_scaled: bool  # whether the boxes refer to BOX_SCALE rather than to image pixels
    labels: Ints  # (N,)
    attributes: Ints | None  # (N, slots); 0 is padding
    pairs: Ints  # (R, 2), indices into all boxes
    predicates: Ints  # (R,)
    ignored_keys: set[str]


def read_h5_tables(path: Path) -> H5Tables:
    """Read the file. Inconsistent arrays or an ambiguous box format raise ``DataError``."""
    with _open_h5(path) as file:
        split = _read_integers(file, "split")
        labels, predicates = _read_integers(file, "labels"), _read_integers(file, "predicates")
        pairs = _read_integers(file, "relationships", 2, len(predicates))
        boxes_1024 = _read_array(file, "boxes_1024", 4, len(labels))
        boxes_512 = _read_array(file, "boxes_512", 4, len(labels)) if "boxes_512" in file else None
        attributes = None
        if slot_count := getattr(file.get("attributes"), "size", 0) // max(len(labels), 1):
            attributes = _read_integers(file, "attributes", slot_count, len(labels))
            attributes = attributes.reshape(-1, slot_count)
        if (invalid := np.flatnonzero((split < 0) | (split > 2))).size:
            raise DataError(f"split[{invalid[0]}] is {split[invalid[0]]}, but must be 0, 1 or 2")
        return H5Tables(
            split,
            _read_ranges(file, "box", len(split), len(labels)),
            _read_ranges(file, "rel", len(split), len(predicates)),
            *_decode_boxes(boxes_1024, boxes_512),
            labels,
            attributes,
            pairs,
            predicates,
            ignored_keys=set(file) - _KNOWN_KEYS,
        )


def expand_ranges(ranges: Ints) -> tuple[Ints, Ints]:
    """Return every row index in ``ranges``, and the index of the range that contains it."""
    counts = ranges[:, 1] - ranges[:, 0]
    range_indices = np.repeat(np.arange(len(ranges)), counts)
    offsets = (ranges[:, 1] - counts.cumsum())[range_indices]
    return np.arange(len(range_indices)) + offsets, range_indices


@contextmanager
def _open_h5(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            yield file
    except OSError as error:
        raise DataError(f"{path}: not HDF5, or corrupt or truncated: {error}") from error
    except DataError as error:
        raise DataError(f"{path}: {error}") from error


def _read_array(file: Any, key: str, width: int = 1, row_count: int | None = None) -> NDArray[Any]:
    """Read an array as rows of ``width`` numbers, whether it is stored in 2D or flattened."""
    stored = file.get(key)
    if not hasattr(stored, "dtype") or stored.dtype.kind not in "iuf" or not stored.shape:
        raise DataError(f'has no numeric array "{key}", so it does not have the VG-SGG.h5 layout')
    if stored.size > MAX_ARRAY_SIZE:
        raise DataError(f'"{key}" exceeds the limit of {MAX_ARRAY_SIZE:,} values')
    row_count = stored.size // width if row_count is None else row_count
    if stored.shape not in ((row_count, width), (row_count * width,)):
        raise DataError(f'"{key}" must have the shape {(row_count, width)}, not {stored.shape}')
    array: NDArray[Any] = stored[()].reshape((row_count, width) if width > 1 else row_count)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DataError(f"{key}[{np.argwhere(~np.isfinite(array))[0, 0]}] is not a finite number")
    return array


def _read_integers(file: Any, key: str, width: int = 1, row_count: int | None = None) -> Ints:
    array = _read_array(file, key, width, row_count)
    if array.dtype.kind == "f" and (invalid := (array % 1 != 0) | (abs(array) > 2**53)).any():
        raise DataError(f"{key}[{np.argwhere(invalid)[0, 0]}] is not an integer")
    return array.astype(np.int64, copy=False)


def _read_ranges(file: Any, table: str, image_count: int, row_count: int) -> Ints:
    keys = f"img_to_first_{table}", f"img_to_last_{table}"
    first, last = (_read_integers(file, key, 1, image_count) for key in keys)
    ranges = np.where(first[:, None] == -1, 0, np.stack([first, last + 1], axis=1))
    starts, stops = ranges.T
    if (invalid := np.flatnonzero((starts < 0) | (stops < starts) | (stops > row_count))).size:
        index = invalid[0]
        raise DataError(
            f"image {index}: {' and '.join(keys)} give the rows {first[index]} to {last[index]}, "
            f"but there are {row_count} rows, numbered from 0"
        )
    if (stops - starts).sum() > row_count:
        raise DataError(f"{' and '.join(keys)} assign the same rows to several images")
    return ranges


def _decode_boxes(boxes_1024: NDArray[Any], boxes_512: NDArray[Any] | None) -> tuple[Floats, bool]:
    """Return the boxes as xyxy, and whether they are scaled to ``BOX_SCALE``.

    Traffic Genome stores pixel corners under the keys where VG150 stores scaled centers and sizes.
    The file does not declare its format, so the values must fit exactly one of the two.
    """
    boxes = boxes_1024.astype(np.float64)
    if not len(boxes):
        return boxes, True
    centers, sizes = boxes[:, :2], boxes[:, 2:]
    in_bounds = (centers - sizes / 2 >= -2) & (centers + sizes / 2 <= BOX_SCALE + 2)
    center_fraction = in_bounds.all(axis=1).mean()
    corner_fraction = (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean()
    is_duplicated = boxes_512 is not None and np.array_equal(boxes_1024, boxes_512)
    is_integer = boxes_1024.dtype.kind != "f"
    if center_fraction >= 0.9 and not is_duplicated and (is_integer or corner_fraction < 0.99):
        # The published loaders subtract in the integer array, which truncates half of an odd size.
        # Scores are comparable only if that is reproduced.
        top_left = np.trunc(centers - sizes / 2) if is_integer else centers - sizes / 2
        return np.concatenate([top_left, top_left + sizes], axis=1), True
    is_unscaled = boxes.max() > BOX_SCALE + 2 if boxes_512 is None else is_duplicated
    if corner_fraction >= 0.99 and center_fraction < 0.9 and is_unscaled:
        return boxes, False
    raise DataError(
        f"the format of boxes_1024 is ambiguous: it must be centers and sizes at {BOX_SCALE} "
        f"pixels, as in VG150 ({center_fraction:.0%} of the boxes fit), or pixel corners that "
        f"boxes_512 repeats, as in Traffic Genome ({corner_fraction:.0%} fit)"
    )
