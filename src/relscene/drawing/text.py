"""Text measurement and rendering for any script, with the fonts that are installed."""

import logging
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from math import ceil

from PIL import Image, ImageDraw, ImageFont

from relscene.markup import escape_control_characters

OVERSAMPLING = 3  # hinting at the final size gives the built-in font uneven spacing
MAX_COLUMNS = 26  # terminal columns; a CJK character occupies two

# Pillow's built-in font covers little beyond ASCII. These are searched in the system directories.
SYSTEM_FONTS = (
    "NotoSans-Regular.ttf",
    "DejaVuSans.ttf",
    "segoeui.ttf",
    "Arial Unicode.ttf",
    "NotoSansCJK-Regular.ttc",
    "NotoSansCJK-VF.ttc",
    "wqy-microhei.ttc",
    "wqy-zenhei.ttc",
    "Hiragino Sans GB.ttc",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttc",
    "NotoSansDevanagari-Regular.ttf",
    "NotoSansThai-Regular.ttf",
    "FreeSans.ttf",
)
_UNASSIGNED = "\U0010ffff"


def make_display_names(names: Iterable[str], *, any_font: bool = False) -> dict[str, str]:
    """Map each name to a short, drawable string. Distinct names get distinct strings.

    ``any_font`` keeps characters that no installed font has, for output that a viewer renders.
    """
    escape_text = escape_control_characters if any_font else escape_missing_glyphs
    texts: dict[str, str] = {}
    for name in dict.fromkeys(names):
        text = truncated = _truncate_middle(
            escape_text(_truncate_middle(unicodedata.normalize("NFC", name)))
        )
        copy_count = 1
        while text in texts.values():
            copy_count += 1
            text = f"{truncated} ({copy_count})"
        texts[name] = text
    return texts


def measure_text(text: str, size: int) -> int:
    """Return the width of ``text`` in pixels. A missing glyph counts as ``size`` pixels."""
    font = _select_font(text := _replace_invisible(text))
    supported = "".join(c for c in text if _has_glyph(font, c))
    width = _load_font(font, size * OVERSAMPLING).getlength(supported) / OVERSAMPLING
    return ceil(width) + size * (len(text) - len(supported))


@lru_cache(maxsize=512)
def render_text_mask(text: str, size: int, *, bold: bool = False) -> Image.Image:
    """Return ``text`` centered in a grayscale mask. The mask is cached; do not modify it."""
    width, height = (measure_text(text, size) + size) * OVERSAMPLING, 2 * size * OVERSAMPLING
    mask = Image.new("L", (width, height))
    baseline = round(size * 1.33) * OVERSAMPLING
    font = _load_font(_select_font(text), size * OVERSAMPLING)
    ImageDraw.Draw(mask).text((width / 2, baseline), text, 255, font, anchor="ms")
    if bold:  # the built-in font has one weight, and overprinting is faster than a stroke
        regular = mask.copy()
        for offset in ((1, 0), (2, 0), (1, -1)):
            mask.paste(255, offset, regular)
    return mask.reduce(OVERSAMPLING)


def _truncate_middle(text: str) -> str:
    """Remove the middle of a long ``text``, which keeps the number at the end of a node name."""
    is_wide = any(unicodedata.east_asian_width(c) in "WF" for c in text[:MAX_COLUMNS])
    max_length = MAX_COLUMNS // 2 if is_wide else MAX_COLUMNS
    tail_length = max_length // 3
    head_length = max_length - tail_length - 1
    return text if len(text) <= max_length else f"{text[:head_length]}…{text[-tail_length:]}"


def _replace_invisible(text: str) -> str:
    """Replace non-ASCII spaces, and remove zero-width characters that the font lacks."""
    if text.isascii():
        return text
    text = "".join(" " if unicodedata.category(c) == "Zs" else c for c in text)
    font = _select_font(text)
    return "".join(c for c in text if unicodedata.category(c) != "Cf" or _has_glyph(font, c))


def escape_missing_glyphs(text: str) -> str:
    """Escape the characters that the best font lacks, which would all be drawn as one glyph."""
    text = _replace_invisible(escape_control_characters(text))
    font = _select_font(text)
    if not all(_has_glyph(font, c) for c in text):
        _warn_of_missing_font()
    return "".join(c if _has_glyph(font, c) else c.encode("unicode_escape").decode() for c in text)


@cache
def _warn_of_missing_font() -> None:
    logging.getLogger(__name__).warning(
        "Some labels are drawn as codes such as \\u4eba, because no installed font has their "
        "characters. For Chinese, Japanese or Korean, install Noto Sans CJK."
    )


def _select_font(text: str) -> str | None:
    """Return the first font with the fewest missing glyphs. None is the built-in font."""
    missing_counts: dict[str | None, int] = {}
    for font in _iterate_fonts():
        missing_counts[font] = sum(not _has_glyph(font, c) for c in text)
        if not missing_counts[font]:
            break
    return min(missing_counts, key=missing_counts.__getitem__)


def _iterate_fonts() -> Iterator[str | None]:
    yield None
    yield from filter(None, map(_find_font, SYSTEM_FONTS))


@cache
def _find_font(name: str) -> str | None:
    try:
        return str(ImageFont.truetype(name).path)
    except OSError:
        return None


@cache
def _load_font(path: str | None, size: int) -> ImageFont.FreeTypeFont:
    font = ImageFont.truetype(path, size) if path else ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont), "Pillow was built without FreeType"
    return font


@lru_cache(maxsize=8192)
def _has_glyph(path: str | None, character: str) -> bool:
    """Compare with an unassigned code point, since Pillow cannot list a font's glyphs."""
    if " " <= character <= "~" and path is None:
        return True
    font = _load_font(path, 16)
    return bytes(font.getmask(character)) != bytes(font.getmask(_UNASSIGNED))
