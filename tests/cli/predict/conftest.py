"""A fake model, and a working directory with images."""

import io
from pathlib import Path

import pytest
from fake_model import FakeModel, install_model
from PIL import Image
from predict_files import IMAGE_NAMES, save_image


@pytest.fixture(autouse=True)
def fake_model(monkeypatch):
    return install_model(monkeypatch, FakeModel())


@pytest.fixture(autouse=True)
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images/nested").mkdir(parents=True)
    for index, name in enumerate(IMAGE_NAMES):
        save_image(name, 8 + index)
    return Path("images")


@pytest.fixture
def fast_drawing(monkeypatch):
    """Make a visualization a copy of its image."""
    monkeypatch.setattr("relscene.draw", lambda data, _: Image.open(io.BytesIO(data)))
