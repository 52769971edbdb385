import pytest
import untrained as tiny
from training.conftest import blocks

from relscene import read_graphs, write_graphs
from relscene.models.open_vocabulary.model import OpenVocabularyModel
from relscene.training import stage_runner

__all__ = ["blocks"]

_PREDICATES = {"stacked on": "on", "under": "ride", "left of": "near", "right of": "near"}


@pytest.fixture
def working_directory(blocks, tmp_path, monkeypatch):
    """A working directory with the blocks in the names of the tiny models, and photo.jpg."""
    for name in ("train.jsonl", "validation.jsonl"):
        graphs = [
            graph.replace(
                image=str(blocks / graph.image),
                labels=["person", "horse"],
                predicates=[_PREDICATES[graph.predicates[0]]],
            )
            for graph in read_graphs(blocks / name)
        ]
        write_graphs(tmp_path / name, graphs[:8])
    (tmp_path / "photo.jpg").write_bytes((blocks / "16.png").read_bytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stage_runner, "_embed_names", tiny.embed_names)
    monkeypatch.setattr(OpenVocabularyModel, "create_text_encoder", lambda self: tiny.embed_texts)
    monkeypatch.setattr("relscene.models.registry._registered_classes", {})
    return tmp_path
