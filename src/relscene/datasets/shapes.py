"""The shapes and attributes of annotation tools, as boxes and attribute names."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from relscene.datasets.records import Box

type Point = tuple[float, float]

_TRUE_VALUES = ("true", "yes")
_EMPTY_VALUE = re.compile(r"false|no|none|__undefined__|")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")


def compute_enclosing_box(points: Iterable[Point]) -> Box:
    """Return the smallest box that contains one or more ``points``."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(
    box: Box, degrees: float, size: tuple[Any, Any], pivot: Point | None = None
) -> Box:
    """Rotate ``box`` clockwise about ``pivot`` or its center, and return the enclosing box.

    The result is clipped to the image, unless the width or height in ``size`` is None.
    """
    x1, y1, x2, y2 = box
    if not degrees % 360:
        return box
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    x1, y1, x2, y2 = compute_enclosing_box(
        (round(pivot_x + x * cos - y * sin, 6), round(pivot_y + x * sin + y * cos, 6))
        for x, y in offsets
    )
    return max(x1, 0), max(y1, 0), min(x2, size[0] or x2), min(y2, size[1] or y2)


def convert_attributes(
    fields: Iterable[tuple[str, Any]], ignored_fields: set[str]
) -> Iterator[str]:
    """Yield the name of each checked field and the value of each selection.

    The names of numeric fields are added to ``ignored_fields``.
    """
    for name, value in fields:
        text = str(value).strip().lower()
        if text in _TRUE_VALUES:
            yield name
        elif _NUMBER.fullmatch(text) or isinstance(value, list | dict):
            ignored_fields.add(name)
        elif not _EMPTY_VALUE.fullmatch(text):
            yield str(value)
