"""A tiny data set of colored blocks whose predicate depends on the image."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from training import toy

from relscene import SceneGraph, train, write_graphs
from relscene.models.registry import ARCHITECTURES
from relscene.training import trainer

# The crate's offset from the pallet, in pixels.
PREDICATE_OFFSETS = {
    "stacked on": (0, -30),
    "under": (0, 30),
    "left of": (-30, 0),
    "right of": (30, 0),
}


@pytest.fixture(scope="session")
def blocks(tmp_path_factory):
    """A directory with train.jsonl (0.png to 15.png) and validation.jsonl (16.png to 19.png).

    Each 96 x 84 image shows a red crate and a blue pallet. The predicates cycle through
    ``PREDICATE_OFFSETS``, so a model that ignores its input gets a quarter of them right.
    """
    directory, rng, graphs = tmp_path_factory.mktemp("blocks"), np.random.default_rng(0), []
    for index in range(20):
        predicate = list(PREDICATE_OFFSETS)[index % 4]
        offset = np.tile(PREDICATE_OFFSETS[predicate], 2) // 2
        center_box = np.array([33, 27, 63, 57]) + np.tile(rng.integers(-3, 4, 2), 2)
        boxes = [(center_box + offset).tolist(), (center_box - offset).tolist()]
        image = Image.new("RGB", (96, 84), (255, 255, 255 - index))
        for box, color in zip(boxes, ("red", "blue"), strict=True):
            ImageDraw.Draw(image).rectangle(box, color)
        image.save(directory / f"{index}.png")
        attributes = [["red", "wooden"], []]
        graph = SceneGraph(["crate", "pallet"], boxes, [[0, 1]], [predicate], attributes=attributes)
        graphs.append(graph.replace(image=f"{index}.png"))
    write_graphs(directory / "train.jsonl", graphs[:16])
    write_graphs(directory / "validation.jsonl", graphs[16:])
    (directory / "toy.toml").write_text(toy.RECIPE)
    return directory


@pytest.fixture
def train_toy(blocks, tmp_path, monkeypatch):
    """Register the toy architecture, and return a function that trains it into ``tmp_path``."""
    monkeypatch.setitem(ARCHITECTURES, "toy", "training.toy:ToyModel")
    monkeypatch.setattr(toy.ToyModel, "calls", [])
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_SECONDS", 0)

    def train_model(name="run", settings=None, *, scale_loss=lambda call_index: 1, **options):
        monkeypatch.setattr(toy.ToyModel, "scale_loss", staticmethod(scale_loss))
        toy.ToyModel.calls.clear()
        recipe = blocks / "toy.toml"
        return train(out=tmp_path / name, recipe=recipe, settings=settings, device="cpu", **options)

    return train_model
