"""A visualization with a fixed layout, which can be drawn as pixels or as SVG."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from PIL import Image

from relscene.drawing.shapes import Point, Rect, Size


class Surface(Protocol):
    """The drawing operations. ``Canvas`` implements and documents them."""

    def translate_origin(self, x: int, y: int) -> Surface: ...
    def draw_image(self, image: Image.Image) -> None: ...
    def fill_rect(self, rect: Rect, radius: int, color: str) -> None: ...
    def stroke_rect(self, rect: Rect, width: int, color: str) -> None: ...
    def draw_line(self, points: Sequence[Point], width: float, color: str) -> None: ...
    def fill_polygon(self, points: Sequence[Point], color: str) -> None: ...
    def draw_text(
        self, center: Point, text: str, size: int, color: str, *, bold: bool = False
    ) -> None: ...


class Figure(NamedTuple):
    size: Size
    draw_on: Callable[[Surface], None]
