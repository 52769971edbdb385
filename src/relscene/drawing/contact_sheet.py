"""A contact sheet: a grid of images with captions."""

from collections.abc import Iterable
from math import ceil, sqrt

from PIL import Image

from relscene.drawing.canvas import Canvas
from relscene.drawing.rendering import MUTED_COLOR, TEXT_COLOR, WHITE
from relscene.drawing.text import escape_missing_glyphs, measure_text
from relscene.errors import UsageError

_GAP, _FONT_SIZE, _LINE_HEIGHT, _TITLE_FONT_SIZE, _TITLE_HEIGHT = 16, 16, 22, 24, 44
_MIN_CELL_WIDTH = 160  # leaves space for the caption of a narrow image


def draw_contact_sheet(
    tiles: Iterable[tuple[Image.Image, str]],
    *,
    title: str = "",
    columns: int | None = None,
    size: int = 400,
) -> Image.Image:
    """Draw a grid of images, each ``size`` pixels on its longer side and above its caption.

    Caption lines after the first are muted, and long lines are truncated. If ``columns`` is None,
    the grid is slightly wider than tall.
    """
    if size < 1 or (columns is not None and columns < 1):
        raise UsageError(f"size and columns must be 1 or more, not {size} and {columns}")
    cells = [(_resize_image(image, size), caption.splitlines()) for image, caption in tiles]
    if not cells:
        raise UsageError("there are no images for a contact sheet")
    column_count = min(len(cells), columns or max(4, ceil(sqrt(len(cells)))))
    rows = [cells[start : start + column_count] for start in range(0, len(cells), column_count)]
    width = max(_MIN_CELL_WIDTH, *(image.width for image, _ in cells))
    heights = [max(image.height for image, _ in row) for row in rows]
    caption_heights = [max(len(lines) for _, lines in row) * _LINE_HEIGHT + _GAP for row in rows]

    top = _GAP + _TITLE_HEIGHT * bool(title)
    sheet_size = column_count * (width + _GAP) + _GAP, top + sum(heights) + sum(caption_heights)
    sheet = Image.new("RGB", sheet_size, WHITE)
    canvas = Canvas(sheet)
    heading = _truncate_to_width(title, _TITLE_FONT_SIZE, sheet.width - 2 * _GAP)
    canvas.draw_text((sheet.width / 2, top / 2), heading, _TITLE_FONT_SIZE, TEXT_COLOR, bold=True)
    for row, height, caption_height in zip(rows, heights, caption_heights, strict=True):
        for column, (image, lines) in enumerate(row):
            center_x = _GAP + column * (width + _GAP) + width // 2
            sheet.paste(image, (center_x - image.width // 2, top + height - image.height))
            for line_index, line in enumerate(lines):
                center = center_x, top + height + (line_index + 0.7) * _LINE_HEIGHT
                color = MUTED_COLOR if line_index else TEXT_COLOR
                text = _truncate_to_width(line, _FONT_SIZE, width)
                canvas.draw_text(center, text, _FONT_SIZE, color)
        top += height + caption_height
    return sheet


def _resize_image(image: Image.Image, size: int) -> Image.Image:
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    return image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


def _truncate_to_width(text: str, size: int, width: int) -> str:
    """Return a drawable ``text``, with its middle removed until it fits ``width`` pixels."""
    truncated = text = escape_missing_glyphs(text)
    length = min(len(text), width)
    while length > 1 and measure_text(truncated, size) > width:
        length = length * 19 // 20
        truncated = f"{text[: length - length // 3]}…{text[len(text) - length // 3 :]}"
    return truncated
