import build_graphs
import pytest

from relscene.checkpoints.format import find_checkpoint
from relscene.errors import ModelError


def test_unused_graphs_are_deleted_only_when_every_model_opens(tmp_path, monkeypatch):
    models = {}
    monkeypatch.setattr(build_graphs, "SHIPPED_GRAPHS", tmp_path / "graphs")
    monkeypatch.setattr(build_graphs, "list_shipped_models", lambda: models)
    monkeypatch.setattr(build_graphs, "export_graph", lambda _: b"exported")
    build_graphs.main([])
    (unused_path := tmp_path / "graphs/unused.onnx").touch()
    (stale_path := tmp_path / "stale.safetensors").write_text("unreadable")
    models |= {"ssas": find_checkpoint("ssas"), "stale": stale_path}
    with pytest.raises(ModelError):
        build_graphs.main([])
    build_graphs.main(["ssas"])
    paths = set(unused_path.parent.iterdir())
    assert paths > {unused_path}
    del models["stale"]
    build_graphs.main(["--missing"])
    assert set(unused_path.parent.iterdir()) == paths - {unused_path}
