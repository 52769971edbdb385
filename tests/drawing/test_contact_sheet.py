import numpy as np
import pytest
from PIL import Image

from relscene.drawing.contact_sheet import draw_contact_sheet
from relscene.errors import UsageError


def test_images_are_uncropped_and_in_order():
    colors = [(250, 10 * n, 0) for n in range(5)]
    shapes = [(800, 400), (14, 14), (300, 600), (2000, 1), (1, 1)]
    tiles = [(Image.new("RGB", s, c), "") for s, c in zip(shapes, colors, strict=True)]
    sheet = np.asarray(draw_contact_sheet(tiles, columns=3, size=200))
    regions = [np.argwhere((sheet == color).all(axis=2)) for color in colors]
    assert [len(region) for region in regions] == [20000, 40000, 20000, 200, 40000]
    assert regions[0][:, 1].max() < regions[1][:, 1].min() < regions[2][:, 1].min()
    assert regions[2][:, 0].max() < regions[4][:, 0].min()


def test_long_caption_fits_its_cell():
    blank = Image.new("L", (200, 200), 255)
    sheet = draw_contact_sheet([(blank, "long \x1b " * 500 + "\nsecond"), (blank, "")], size=200)
    text_pixels = np.argwhere(np.asarray(sheet).min(axis=2) < 200)
    assert text_pixels[:, 0].min() > 200
    assert 150 < text_pixels[:, 1].max() < sheet.width / 2


def test_empty_input_is_rejected():
    with pytest.raises(UsageError, match="no images"):
        draw_contact_sheet([])
