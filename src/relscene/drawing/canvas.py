"""Antialiased shapes. Pillow does not antialias, so each shape is supersampled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import ceil, floor

from PIL import Image, ImageDraw

from relscene.drawing.shapes import Point, Rect, Size
from relscene.drawing.text import render_text_mask

_SCALE = 4  # the supersampling factor


class Canvas:
    """Draws on an RGB image, in coordinates relative to ``origin``."""

    def __init__(self, image: Image.Image, origin: tuple[int, int] = (0, 0)) -> None:
        self._image = image
        self._origin = origin

    def translate_origin(self, x: int, y: int) -> Canvas:
        """Return a canvas on the same image with its origin at ``(x, y)``."""
        return Canvas(self._image, (self._origin[0] + x, self._origin[1] + y))

    def draw_image(self, image: Image.Image) -> None:
        """Paste ``image`` at the origin."""
        self._image.paste(image, self._origin)

    def draw_text(
        self, center: Point, text: str, size: int, color: str, *, bold: bool = False
    ) -> None:
        mask = render_text_mask(text, size, bold=bold)
        self._fill_mask(color, center[0] - mask.width / 2, center[1] - mask.height / 2, mask)

    def fill_rect(self, rect: Rect, radius: int, color: str) -> None:
        """Fill a rectangle with rounded corners."""
        size = round(rect.right - rect.left), round(rect.bottom - rect.top)
        self._fill_mask(color, rect.left, rect.top, _render_rect_mask(size, radius))

    def stroke_rect(self, rect: Rect, width: int, color: str) -> None:
        """Draw a pixel-aligned outline inside ``rect``. ``color`` may have an alpha component."""
        left, top, right, bottom = (
            round(value) + offset for value, offset in zip(rect, self._origin * 2, strict=True)
        )
        corners = left, top, max(left, right - 1), max(top, bottom - 1)
        ImageDraw.Draw(self._image, "RGBA").rectangle(corners, outline=color, width=width)

    def draw_line(self, points: Sequence[Point], width: float, color: str) -> None:
        with self._open_mask(points, width, color) as (context, scaled_points):
            context.line(scaled_points, 255, round(width * _SCALE), joint="curve")

    def fill_polygon(self, points: Sequence[Point], color: str) -> None:
        with self._open_mask(points, 1, color) as (context, scaled_points):
            context.polygon(scaled_points, 255)

    @contextmanager
    def _open_mask(
        self, points: Sequence[Point], margin: float, color: str
    ) -> Iterator[tuple[ImageDraw.ImageDraw, list[Point]]]:
        xs, ys = zip(*points, strict=True)
        left, top = floor(min(xs) - margin), floor(min(ys) - margin)
        size = ceil(max(xs) + margin - left) * _SCALE, ceil(max(ys) + margin - top) * _SCALE
        mask = Image.new("L", size)
        scaled_points: list[Point] = [
            (round((x - left) * _SCALE - 0.5), round((y - top) * _SCALE) - 1) for x, y in points
        ]
        yield ImageDraw.Draw(mask), scaled_points
        self._fill_mask(color, left, top, mask.reduce(_SCALE))

    def _fill_mask(self, color: str, left: float, top: float, mask: Image.Image) -> None:
        corner = floor(left + 0.5) + self._origin[0], floor(top + 0.5) + self._origin[1]
        self._image.paste(color, corner, mask)


@lru_cache(maxsize=256)
def _render_rect_mask(size: Size, radius: int) -> Image.Image:
    mask = Image.new("L", (size[0] * _SCALE, size[1] * _SCALE))
    corners = 0, 0, mask.width - 1, mask.height - 1
    ImageDraw.Draw(mask).rounded_rectangle(corners, radius * _SCALE, 255)
    return mask.reduce(_SCALE)
