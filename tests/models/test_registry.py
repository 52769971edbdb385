"""Architectures from outside the package."""

import importlib
import sys
from dataclasses import replace

import pytest
from training.toy import ToyModel
from untrained import SSAS

import relscene
from relscene.checkpoints.format import read_checkpoint, write_checkpoint
from relscene.errors import ModelError, UsageError
from relscene.models import registry
from relscene.models.base import SceneGraphModel

_SOURCE = "from training.toy import ToyModel\nclass Model(ToyModel): pass\n"


@pytest.fixture(autouse=True)
def plugin_path(tmp_path, monkeypatch):
    """The file of an importable module named plugin."""
    (path := tmp_path / "plugin.py").write_text(_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_registered_classes", {})
    yield path
    sys.modules.pop("plugin", None)


def install_package(directory, name, entry):
    (metadata := directory / f"{name}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[{registry.ENTRY_POINT_GROUP}]\n{entry}\n")
    importlib.invalidate_caches()


@pytest.mark.parametrize("kind", ["plugin:Model", "plugin", ["plugin"], None])
def test_the_kind_of_a_checkpoint_imports_nothing(kind, untrained):
    checkpoint = read_checkpoint(path := untrained(SSAS))
    write_checkpoint(path, replace(checkpoint, config={**checkpoint.config, "kind": kind}))
    for runtime in ("torch", "auto"):
        with pytest.raises(ModelError, match=r"unknown model kind .* relscene\.architectures"):
            relscene.load(path, device="cpu", runtime=runtime)
    assert "plugin" not in sys.modules


def test_an_entry_point_is_imported_only_for_its_own_kind(tmp_path):
    install_package(tmp_path, "first", "mine = plugin:Model\nssas = plugin:Model")
    assert registry.list_architectures() == [*registry.ARCHITECTURES, "mine"]
    assert registry.get_architecture("ssas").__name__ == "SsasModel"
    assert "plugin" not in sys.modules
    assert registry.get_architecture("mine").__module__ == "plugin"
    install_package(tmp_path, "second", "mine = training.toy:ToyModel")
    with pytest.raises(ModelError, match="several packages provide kind 'mine'"):
        registry.get_architecture("mine")


@pytest.mark.parametrize(
    ("target", "message"),
    [("plugin:Missing", "cannot import entry point mine"), ("plugin", "is not a subclass")],
)
def test_a_broken_entry_point_is_named(tmp_path, target, message):
    install_package(tmp_path, "first", f"mine = {target}")
    with pytest.raises(ModelError, match=message):
        registry.get_architecture("mine")


def test_registration_refuses_built_in_kinds_and_incomplete_classes():
    with pytest.raises(UsageError, match="built-in"):
        registry.register_architecture("ssas")
    with pytest.raises(UsageError, match="kind must be a name"):
        registry.register_architecture(ToyModel)
    with pytest.raises(ModelError, match="lacks compute_losses, describe, predict_from_features"):
        registry.register_architecture("mine")(SceneGraphModel)


def test_the_export_cache_key_follows_the_source_file(plugin_path):
    registry.register_architecture("mine")(importlib.import_module("plugin").Model)
    key = registry.hash_external_code("mine")
    assert key == registry.hash_external_code("mine")
    plugin_path.write_text(_SOURCE + "SCALE = 2\n")
    assert key != registry.hash_external_code("mine")
