"""The shipped open-vocabulary models."""

from pathlib import Path

import relscene
from relscene.checkpoints.hub import Pretrained


def test_graph_has_attributes_and_follows_requested_names(samples):
    model = relscene.load(device="cpu")
    graph = model.predict(samples / "coffee.png")
    assert {"cup", "spoon", "table"} <= set(graph.labels) and any(graph.attributes)
    restricted = model.predict(samples / "coffee.png", object_names=["cup", "dog", "table"])
    assert set(restricted.labels) == {"cup", "table"}


def test_fast_model_needs_only_dinov2_for_builtin_names(samples, monkeypatch):
    def read_weights(source, original=Pretrained.read_weights):
        assert source.name == "facebook/dinov2-small"
        return original(source)

    monkeypatch.setattr(Pretrained, "read_weights", read_weights)
    model = relscene.load("fast", device="cpu")
    graph = model.predict(Path(__file__).parents[2] / "examples/basketball.jpg")
    assert "shirt" in graph.labels and "wearing" in graph.predicates and any(graph.attributes)
    names = ["cup", "dog", "table"]
    restricted = model.predict(samples / "coffee.png", object_names=names)
    assert {"cup"} <= set(restricted.labels) <= {"cup", "table"}
    restricted = model.predict(samples / "coffee.png", object_names=names, threshold=0.3)
    assert set(restricted.labels) == {"cup", "table"}
