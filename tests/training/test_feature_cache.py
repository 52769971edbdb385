"""The feature cache is reused, cannot be stale, and is optional."""

import shutil

import pytest
import torch
from training.toy import ToyBackbone, ToyModel

from relscene.errors import DataError

SHORT = {"boxes.epochs": 0, "photos.epochs": 1, "validation": None}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("RELSCENE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/features"


def count_entries(cache_directory):
    return len(list(cache_directory.glob("*.safetensors")))


def test_entries_are_reused_until_the_backbone_changes(train_toy, cache_directory, monkeypatch):
    train_toy("first", SHORT)
    assert count_entries(cache_directory) == 16 * 2
    train_toy("second", SHORT | {"view_count": 1})
    assert count_entries(cache_directory) == 16 * 2
    initialize = ToyBackbone.__init__
    monkeypatch.setattr(
        ToyBackbone, "__init__", lambda self: initialize(self) or (self.scale.mul_(2) and None)
    )
    train_toy("third", SHORT | {"view_count": 1})
    assert count_entries(cache_directory) == 16 * 3


def test_features_are_computed_on_the_fly_if_the_cache_is_off_or_too_large(
    train_toy, cache_directory, monkeypatch, caplog
):
    disabled = train_toy("disabled", SHORT | {"feature_cache": False, "image_cache": True})
    with monkeypatch.context() as patch:
        usage, disk_usage = shutil.disk_usage(".")._replace(free=500), shutil.disk_usage
        patch.setattr(
            shutil, "disk_usage", lambda p: usage if p == cache_directory else disk_usage(p)
        )
        too_large = train_toy("too-large", SHORT)
    assert "on the fly" in caplog.text and count_entries(cache_directory) == 0
    assert ToyModel.calls[0][2].pixels[0].dtype == torch.uint8
    cached = train_toy("cached", SHORT)
    assert cached.path.read_bytes() == disabled.path.read_bytes() == too_large.path.read_bytes()


def test_an_image_that_changes_during_a_run_is_not_cached(train_toy, blocks, tmp_path, monkeypatch):
    data = shutil.copytree(blocks, tmp_path / "data")
    start_stage = ToyModel.start_stage

    def replace_image(*arguments):
        shutil.copy(data / "1.png", data / "2.png")
        start_stage(*arguments)

    monkeypatch.setattr(ToyModel, "start_stage", replace_image)
    with pytest.raises(DataError, match=r"2\.png changed"):
        train_toy(settings=SHORT, data=data)
