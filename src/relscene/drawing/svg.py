"""The visualization of ``relscene.draw`` as SVG, with an embedded image and no scripts."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image, ImageColor

from relscene.drawing.figure import Figure
from relscene.drawing.legend import make_legend
from relscene.drawing.rendering import TEXT_COLOR, WHITE, build_graph_figure, prepare_legend
from relscene.drawing.shapes import Point, Rect, Size
from relscene.drawing.text import make_display_names, measure_text
from relscene.formats.image import ImageSource
from relscene.markup import Html, build_element
from relscene.structures.graph import SceneGraph

MAX_IMAGES = 50
_TITLE_FONT_SIZE, _TITLE_HEIGHT = 22, 28
# These have about the same metrics as the font that text is measured in.
_FONTS = "Helvetica, Arial, 'Liberation Sans', sans-serif"


def to_svg(graph: SceneGraph, photo: ImageSource | None = None) -> str:
    """Return the node-link diagram, beside the image and its boxes if ``photo`` is given."""
    figure, surface = _build_figure(graph, photo), _SvgSurface([])
    figure.draw_on(surface)
    return surface.build_document(figure.size)


def build_svg_column(items: Iterable[tuple[Path, SceneGraph]]) -> str:
    """Return the visualizations of several images in a column, each under its file name."""
    surface, width, top = _SvgSurface([]), 1, 0
    for path, graph in items:
        figure = _build_figure(graph, path)
        title = make_display_names([path.name], any_font=True)[path.name]
        center = figure.size[0] / 2, top + _TITLE_HEIGHT
        surface.draw_text(center, title, _TITLE_FONT_SIZE, TEXT_COLOR, bold=True)
        figure.draw_on(surface.translate_origin(0, top + _TITLE_HEIGHT))
        width, top = max(width, figure.size[0]), top + _TITLE_HEIGHT + figure.size[1]
    return surface.build_document((width, top))


def encode_data_url(image: Image.Image) -> str:
    """Return ``image`` as a JPEG data URL."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _build_figure(graph: SceneGraph, image: ImageSource | None) -> Figure:
    return build_graph_figure(image, graph, prepare_legend(make_legend(graph), any_font=True))


class _SvgSurface:
    """A ``Surface`` that collects SVG elements."""

    def __init__(self, elements: list[Html], origin: tuple[int, int] = (0, 0)) -> None:
        self._elements, self._origin = elements, origin

    def build_document(self, size: Size) -> str:
        width, height = map(str, size)
        background = build_element("rect", width=width, height=height, fill=WHITE)
        root = build_element(
            "svg",
            Html("\n".join(["", background, *self._elements, ""])),
            xmlns="http://www.w3.org/2000/svg",
            width=width,
            height=height,
            viewBox=f"0 0 {width} {height}",
            font_family=_FONTS,
            text_anchor="middle",
            **{"xmlns:xlink": "http://www.w3.org/1999/xlink"},
        )
        return f"{root}\n"

    def translate_origin(self, x: int, y: int) -> _SvgSurface:
        return _SvgSurface(self._elements, (self._origin[0] + x, self._origin[1] + y))

    def draw_image(self, image: Image.Image) -> None:
        link = {"xlink:href": encode_data_url(image)}
        self._add_element("image", **self._format_rect(Rect(0, 0, *image.size)), **link)

    def fill_rect(self, rect: Rect, radius: int, color: str) -> None:
        self._add_element("rect", **self._format_rect(rect), rx=radius, fill=color)

    def stroke_rect(self, rect: Rect, width: int, color: str) -> None:
        alpha = ImageColor.getcolor(color, "RGBA")[3]  # type: ignore[index]
        stroke = {"stroke": color[:7], "stroke_opacity": alpha / 255, "stroke_width": width}
        self._add_element(
            "rect", **self._format_rect(rect.expand_by(-width / 2)), fill="none", **stroke
        )

    def draw_line(self, points: Sequence[Point], width: float, color: str) -> None:
        path = self._format_points(points)
        self._add_element("polyline", points=path, fill="none", stroke=color, stroke_width=width)

    def fill_polygon(self, points: Sequence[Point], color: str) -> None:
        self._add_element("polygon", points=self._format_points(points), fill=color)

    def draw_text(
        self, center: Point, text: str, size: int, color: str, *, bold: bool = False
    ) -> None:
        if not text:
            return
        x, y = center[0] + self._origin[0], center[1] + self._origin[1] + size / 3
        # textLength fits any font to the layout, and a stroke emboldens text without widening it.
        length = {"textLength": measure_text(text, size), "lengthAdjust": "spacingAndGlyphs"}
        stroke = {"stroke": color, "stroke_width": 0.5} if bold else {}
        self._add_element("text", text, x=x, y=y, font_size=size, fill=color, **length, **stroke)

    def _add_element(self, tag: str, /, *text: str, **attributes: object) -> None:
        formatted = {
            name: _format_number(value) if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        self._elements.append(build_element(tag, *text, **formatted))

    def _format_rect(self, rect: Rect) -> dict[str, float]:
        return {
            "x": rect.left + self._origin[0],
            "y": rect.top + self._origin[1],
            "width": max(rect.right - rect.left, 1),
            "height": max(rect.bottom - rect.top, 1),
        }

    def _format_points(self, points: Sequence[Point]) -> str:
        left, top = self._origin
        return " ".join(f"{_format_number(x + left)},{_format_number(y + top)}" for x, y in points)


def _format_number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")
