"""Fake models for tests of file handling, so that they run no network."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from relscene.bulk.model_spec import ModelSpec
from relscene.errors import ImageError
from relscene.formats.image import load_image
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import Vocabulary


class FakeModel:
    """Predicts a red cup on a table whose box is the whole image."""

    vocabulary = Vocabulary(["cup", "table"], ["on"])
    is_open_vocabulary = False
    worker_count = 1

    def __init__(self):
        self.call_count = 0
        self.hooks = {}  # call index -> function to run before that prediction

    def predict(self, source, *, boxes=None, labels=None, **_):
        self.hooks.pop(self.call_count, lambda: None)()
        graph = self.build_graph(source)
        self.call_count += 1
        return graph if boxes is None else SceneGraph(labels, boxes)

    def build_graph(self, source):
        image = load_image(source)
        boxes = [[0, 0, 1, 1], [0, 0, image.width, image.height]]
        return SceneGraph(["cup", "table"], boxes, [[0, 1]], ["on"], attributes=[["red"], []])

    def predict_many(self, sources, *, on_error=None, **_):
        for source in sources:
            try:
                yield self.predict(source)
            except ImageError as error:
                on_error(error)

    def features(self, source, **options):
        graph = self.predict(source, **options)
        return SimpleNamespace(graph=graph, objects=np.ones((2, 3)), relations=np.ones((1, 3)))

    def interrupt_after(self, call_count):
        def raise_interrupt():
            raise KeyboardInterrupt

        self.hooks[self.call_count + call_count] = raise_interrupt


class FakeModelSpec(ModelSpec):
    """Picklable, for Ray workers."""

    def load_model(self):
        return FakeModel()


def read_fake_checkpoint(path):
    name = Path(path).stem
    metadata = SimpleNamespace(is_open_vocabulary=name == "default", default_threshold=0.2)
    return SimpleNamespace(
        identity=name, stages=("final",), vocabulary=FakeModel.vocabulary, metadata=metadata
    )


def install_model(monkeypatch, model):
    """Make every command load ``model``. Its checkpoint's identity is the checkpoint's name."""

    def load_model(spec):
        model.spec = spec
        return model

    monkeypatch.setattr("relscene.bulk.model_spec.read_checkpoint", read_fake_checkpoint)
    monkeypatch.setattr(ModelSpec, "load_model", load_model)
    return model
