"""A frame of an annotated video. It lists relations, since a diagram's size would vary."""

from dataclasses import replace

from PIL import Image

from relscene.drawing.canvas import Canvas
from relscene.drawing.legend import Legend
from relscene.drawing.rendering import (
    MUTED_COLOR,
    TEXT_COLOR,
    WHITE,
    build_box_figure,
    prepare_legend,
)
from relscene.drawing.shapes import Rect, Size
from relscene.drawing.text import measure_text
from relscene.formats.image import DecodedImage
from relscene.structures.boxes import Floats
from relscene.structures.graph import SceneGraph

_LONG_SIDE_RANGE = 640, 1280
_LIST_WIDTH, _MIN_HEIGHT = 440, 360
_FONT_SIZE, _MIN_FONT_SIZE, _ROW_HEIGHT, _MARGIN, _PADDING = 17, 8, 34, 16, 14


class FrameRenderer:
    """Renders the frames that share a graph: its boxes, beside a list of its relations."""

    def __init__(self, graph: SceneGraph, legend: Legend, frame_size: Size, caption: str) -> None:
        self._graph, self._legend = graph, prepare_legend(legend)
        scale = min(max(*frame_size, _LONG_SIDE_RANGE[0]), _LONG_SIDE_RANGE[1]) / max(frame_size)
        # Video encoders require even dimensions.
        width, height = (max(2, round(side * scale / 2) * 2) for side in frame_size)
        self.image_size = width, height
        self.size = width + _LIST_WIDTH, max(height, _MIN_HEIGHT)
        self._background = Image.new("RGB", self.size, WHITE)
        _draw_relation_list(
            Canvas(self._background, (width + _MARGIN, 0)), self._legend, caption, self.size[1]
        )

    def render_frame(self, image: DecodedImage, boxes: Floats) -> Image.Image:
        """Render a frame with the legend's objects at ``boxes``."""
        legend = replace(self._legend, boxes=boxes)
        figure = build_box_figure(image, self._graph, legend, legend.descriptions, self.image_size)
        output = self._background.copy()
        figure.draw_on(Canvas(output, (0, (self.size[1] - figure.size[1]) // 2)))
        return output


def _draw_relation_list(canvas: Canvas, legend: Legend, caption: str, height: int) -> None:
    def draw_note(row: int, text: str) -> None:
        center = measure_text(text, _FONT_SIZE) / 2, (row + 0.75) * _ROW_HEIGHT
        canvas.draw_text(center, text, _FONT_SIZE, MUTED_COLOR)

    rows = [(pair, " ".join(lines)) for pair, lines in legend.phrases.items()]
    max_rows = height // _ROW_HEIGHT - 2 - bool(legend.notes)
    draw_note(0, caption if rows else f"{caption}, no relations")
    notes = [f"and {len(rows) - max_rows} more"] * (len(rows) > max_rows)
    notes += [f"Limited to {' and '.join(legend.notes)}"] * bool(legend.notes)
    for row, note in enumerate(notes, min(len(rows), max_rows) + 1):
        draw_note(row, note)
    for row, ((subject, target), phrase) in enumerate(rows[:max_rows], 1):
        texts = legend.names[subject], phrase, legend.names[target]
        colors = legend.colors[subject], None, legend.colors[target]
        available_width = _LIST_WIDTH - 2 * _MARGIN - len(texts) * _PADDING
        text_width = sum(measure_text(text, _FONT_SIZE) for text in texts)
        size = max(_MIN_FONT_SIZE, min(_FONT_SIZE, _FONT_SIZE * available_width // text_width))
        left = 0.0
        for text, color in zip(texts, colors, strict=True):
            extent = measure_text(text, size) + _PADDING, _ROW_HEIGHT - 8
            rect = Rect.from_center(left + extent[0] / 2, (row + 0.75) * _ROW_HEIGHT, extent)
            if color:
                canvas.fill_rect(rect, 6, color)
            canvas.draw_text(
                rect.center, text, size, WHITE if color else TEXT_COLOR, bold=bool(color)
            )
            left = rect.right
