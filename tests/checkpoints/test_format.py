"""Checkpoints round-trip, keep their identity and are validated strictly."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from untrained import two_stage

import relscene
from relscene.checkpoints.format import (
    find_checkpoint,
    list_shipped_models,
    read_checkpoint,
    write_checkpoint,
)
from relscene.errors import ModelError, UsageError


def read_header(path):
    with safe_open(path, "np") as file:
        return file.metadata()["relscene"]


def test_copied_shipped_checkpoint_uses_the_shipped_graphs(model, samples, tmp_path, monkeypatch):
    monkeypatch.setattr("relscene.inference.backends.has_torch", lambda: False)
    shutil.copy(find_checkpoint("easg-dense"), tmp_path / "model.safetensors")
    image_path = samples / "coffee.png"
    assert relscene.load(tmp_path).predict(image_path) == model.predict(image_path)


def test_shipped_files_are_small_half_precision_and_free_of_paths():
    weights_directory = find_checkpoint("default").parent
    assert sum(path.stat().st_size for path in weights_directory.rglob("*")) < 90e6
    for path in list_shipped_models().values():
        assert '"/' not in read_header(path) and "\\\\" not in read_header(path)
        assert not {tensor.dtype.name for tensor in load_file(path).values()} & {"float32"}
        card = read_checkpoint(path).card
        assert card.terms and card.data and card.scores
        assert len({item.credit for item in card.data}) == len(card.data)
    for path in weights_directory.glob("graphs/*"):
        assert b".py" not in path.read_bytes()


@pytest.mark.parametrize("borrow", [False, True])
def test_rewriting_version_1_keeps_content_and_identity(tmp_path, borrow):
    original = read_checkpoint(find_checkpoint("rrm"))
    write_checkpoint(path := tmp_path / "a.safetensors", original, borrow=borrow)
    copy = read_checkpoint(path)
    assert json.loads(read_header(path))["version"] == 2
    assert (copy.identity, copy.content_hash) == (original.identity, original.content_hash)
    assert (copy.metadata, copy.card) == (original.metadata, original.card)
    assert (path.stat().st_size < 5e6) == borrow
    write_checkpoint(tmp_path / "b.safetensors", copy, borrow=borrow)
    assert (tmp_path / "b.safetensors").read_bytes() == path.read_bytes()


def test_borrowed_tensor_is_found_under_another_name(tmp_path):
    original = read_checkpoint(find_checkpoint("ssas"))
    expected = read_checkpoint(find_checkpoint("default")).tensors["log_prior"]
    checkpoint = replace(original, tensors={**original.tensors, "renamed": expected})
    write_checkpoint(path := tmp_path / "a.safetensors", checkpoint, borrow=True)
    assert "renamed" in json.loads(read_header(path))["borrowed"]
    np.testing.assert_array_equal(read_checkpoint(path).tensors["renamed"], expected)


def test_changed_weights_lose_the_version_1_identity():
    original = read_checkpoint(find_checkpoint("freq"))
    tensors = {**original.tensors, "log_prior": original.tensors["log_prior"] - 1}
    assert replace(original, tensors=tensors).identity != original.identity


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head.label_word_projection.bias": None}, "label_word_projection.bias' is missing"),
        (
            {"head.label_word_projection.bias": np.zeros(3, np.float16)},
            "label_word_projection.bias",
        ),
        ({"stray": np.zeros(3, np.float16)}, "'stray' is not part"),
        ({"words": None}, "'words' is missing"),
        ({"log_prior": np.full(3, np.nan, np.float16)}, "'log_prior' is not finite"),
        ({"log_prior": np.array([0, -np.inf, 1], np.float16)}, "'log_prior' is not finite"),
    ],
)
def test_mismatched_tensors_are_rejected_by_name(untrained, changes, message):
    checkpoint = read_checkpoint(path := untrained(two_stage()))
    tensors = {k: v for k, v in (dict(checkpoint.tensors) | changes).items() if v is not None}
    write_checkpoint(path, replace(checkpoint, tensors=tensors))
    with pytest.raises(ModelError, match=message):
        relscene.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header: header.update(version=3), "version 3.*upgrade"),
        (lambda header: header.update(version=1), "invalid metadata"),
        (lambda header: header["config"]["head"].update(width=64), "does not match"),
        (lambda header: header["config"]["head"].update(depth=3), "depth: unknown setting"),
        (lambda header: header["objects"].pop(), "'words' has shape"),
        (lambda header: header["metadata"]["backbones"].update({"../a": {}}), "invalid metadata"),
        (lambda header: header.update(borrowed={"words": "0"}), "another release"),
        (lambda header: header.clear(), "not a relscene checkpoint"),
    ],
)
def test_invalid_header_is_rejected(untrained, edit, message):
    edit(header := json.loads(read_header(path := untrained(two_stage()))))
    save_file(load_file(path), copy := path.with_stem("copy"), {"relscene": json.dumps(header)})
    with pytest.raises(ModelError, match=message):
        relscene.load(copy)


@pytest.mark.parametrize("length", [0, 100, 1_000_000])
def test_truncated_file_is_rejected(tmp_path, length):
    (tmp_path / "a.safetensors").write_bytes(find_checkpoint("easg").read_bytes()[:length])
    with pytest.raises(ModelError, match=r"a\.safetensors is truncated"):
        relscene.load(tmp_path / "a.safetensors")


def test_unknown_name_lists_the_shipped_models(tmp_path):
    with pytest.raises(UsageError, match=r"defualt is neither.*\(default"):
        relscene.load("defualt")
    with pytest.raises(ModelError, match="training finished"):
        relscene.load(tmp_path)
