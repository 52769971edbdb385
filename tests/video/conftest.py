"""Short clips of colored rectangles, and a fake model that detects them."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from fake_model import FakeModel, install_model

from relscene.structures.graph import SceneGraph


class RectangleDetector(FakeModel):
    """Red is a cup and green a table. If both are present, the cup is on the table."""

    labels = "cup", "table"
    attributes = None  # a function from the call index to each object's attributes

    default_threshold = 0.2
    postprocessor = SimpleNamespace(  # the candidates are the graph itself
        build_object_graph=lambda _, graph: graph,
        build_scene_graph=lambda graph, *_: SimpleNamespace(graph=graph),
    )

    def analyze_many(self, images, config, **_):
        return ((SimpleNamespace(graph=graph), graph) for graph in self.predict_many(images))

    def build_graph(self, image):
        boxes = {}
        for channel, label in enumerate(self.labels):
            ys, xs = np.nonzero(np.asarray(image)[..., channel] > 128)
            if len(xs):
                boxes[label] = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        relation_count = len(boxes) // 2
        return SceneGraph(
            boxes,
            list(boxes.values()),
            [[0, 1]] * relation_count,
            ["on"] * relation_count,
            relation_scores=[0.5] * relation_count,
            attributes=self.attributes and self.attributes(self.call_count),
            width=image.width,
            height=image.height,
        )


@pytest.fixture
def fake_model(monkeypatch):
    return install_model(monkeypatch, RectangleDetector())


@pytest.fixture
def write_clip(tmp_path, monkeypatch):
    """Return a function that writes a 96 x 64 clip whose cup moves right at 10 pixels/s."""
    monkeypatch.chdir(tmp_path)

    def encode_clip(
        name="clip.mp4", times=None, has_cup=lambda _: True, configure=None, codec="mpeg4"
    ):
        options = {"movflags": "faststart"} if name.endswith(".mp4") else {}
        with av.open(str(tmp_path / name), "w", options=options) as container:
            quality = {"qmax": "3"} if codec == "mpeg4" else {}
            stream = container.add_stream(codec, 10, options={"g": "5"} | quality)
            stream.codec_context.width, stream.codec_context.height = 96, 64
            stream.codec_context.time_base = Fraction(1, 10)
            if configure:
                configure(stream)
            for time in np.arange(30) / 10 if times is None else times:
                pixels, left = np.zeros((64, 96, 3), np.uint8), round(10 * time) % 80
                pixels[48:, :, 1] = 255
                pixels[:16, left : left + 16, 0] = 255 * has_cup(time)
                frame = av.VideoFrame.from_ndarray(pixels)
                frame.pts = round(10 * time)
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
        return tmp_path / name

    return encode_clip
