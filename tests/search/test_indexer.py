"""Indexing of image directories. The fake model parses each file's text as its graph."""

import os
import shutil
from contextlib import closing
from pathlib import Path
from sqlite3 import connect

import pytest
from fake_model import FakeModel, install_model

from relscene import SearchIndex
from relscene.errors import ImageError, UsageError
from relscene.search import Changes
from relscene.structures.vocabulary import Vocabulary


@pytest.fixture(autouse=True)
def fake_model(monkeypatch, make_graph):
    def parse_graph(content):
        if content == b"damaged":
            raise ImageError("the image: damaged")
        return make_graph(None, content.decode()).replace(attributes=[["brown", "小"], []])

    monkeypatch.setattr("relscene.bulk.sources.check_image_header", lambda path: None)
    model = FakeModel()
    model.build_graph, model.vocabulary = parse_graph, Vocabulary(["cat", "dog"], ["on"])
    return install_model(monkeypatch, model)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "images/nested").mkdir(parents=True)
    for name, score in {"a.jpg": 0.3, "b.jpg": 0.2, "nested/c.png": 0.1, "notes.txt": 1}.items():
        (tmp_path / "images" / name).write_text(f"dog on sofa {score}")
    return tmp_path / "images"


def search_names(index):
    return [Path(hit.image).name for hit in index.search("dog on sofa", threshold=0)]


def test_only_new_and_changed_images_are_predicted(index, directory, fake_model):
    assert index.update(directory) == Changes(added=3)
    os.utime(directory / "a.jpg", (1, 1))
    assert index.update(directory, directory / "nested") == Changes(unchanged=3)
    (directory / "a.jpg").unlink()
    (directory / "b.jpg").rename(directory / "moved.jpg")
    (directory / "nested/c.png").write_text("dog on sofa 0.95")
    (directory / "d.jpg").write_text("dog on sofa 0.5")
    assert index.update(directory) == Changes(added=2, changed=1, removed=2)
    assert (search_names(index), fake_model.call_count) == (["c.png", "d.jpg", "moved.jpg"], 5)
    assert {hit.graph.attributes for hit in index.search("dog ? ?")} == {(("brown", "小"), ())}
    assert index.search("cat on sofa") == []


def test_renamed_directory_leaves_no_duplicate_or_dead_hit(index, directory, fake_model):
    index.update(directory)
    renamed = directory.rename(directory.with_name("renamed"))
    (renamed / "b.jpg").unlink()
    assert index.update(renamed) == Changes(added=2, removed=3)
    expected = [str(renamed / "a.jpg"), str(renamed / "nested/c.png")]
    assert [hit.image for hit in index.search("dog on sofa", threshold=0)] == expected
    assert fake_model.call_count == 3


def test_unavailable_directory_keeps_its_entries(index, directory, tmp_path, caplog):
    index.update(directory)
    shutil.copy(directory / "a.jpg", tmp_path / "copy.jpg")
    directory.rename(tmp_path / "unmounted")
    index.update(tmp_path / "copy.jpg")
    assert search_names(index) == ["copy.jpg", "b.jpg", "c.png"]
    assert "2 indexed images are missing" in caplog.text


def test_other_and_empty_directories_keep_their_entries(index, directory):
    index.update(directory)
    (directory / "a.jpg").unlink()
    assert index.update(directory / "nested") == Changes(unchanged=1)
    (directory / "nested/c.png").unlink()
    with pytest.raises(ImageError, match="no images"):
        index.update(directory / "nested")
    assert len(index) == 3
    assert index.remove(directory / "nested") == Changes(removed=1)


def test_symlinked_subdirectory_is_synchronized(index, directory, tmp_path):
    (tmp_path / "albums").mkdir()
    (tmp_path / "albums/link").symlink_to(directory)
    assert index.update(tmp_path / "albums") == Changes(added=3)
    (directory / "nested/c.png").unlink()
    assert index.update(tmp_path / "albums") == Changes(removed=1, unchanged=2)


def test_damaged_image_is_reported_and_loses_its_graph(index, directory):
    index.update(directory)
    (directory / "a.jpg").write_text("damaged")
    (directory / "d.jpg").write_text("dog on sofa 0.5")
    with pytest.raises(ImageError, match=r"a\.jpg: damaged"):
        index.update(directory)
    assert search_names(index) == ["d.jpg", "b.jpg", "c.png"]


def test_hash_is_of_the_content_that_was_predicted(index, directory, fake_model):
    fake_model.hooks[0] = lambda: (directory / "b.jpg").write_text("dog on sofa 0.95")
    index.update(directory)
    (directory / "b.jpg").write_text("dog on sofa 0.2")
    os.utime(directory / "b.jpg", (1, 1))
    index.update(directory)
    assert search_names(index) == ["a.jpg", "b.jpg", "c.png"]


def test_concurrent_update_is_rejected(index, directory, fake_model, tmp_path):
    def update_concurrently():
        with SearchIndex(tmp_path / "index.db") as other_index:
            assert other_index.search("dog on ?") == []
            with pytest.raises(UsageError, match="another run is writing"):
                other_index.update(directory)

    fake_model.hooks[0] = update_concurrently
    assert index.update(directory) == Changes(added=3) and not fake_model.hooks


def test_interrupted_update_resumes(index, directory, fake_model):
    fake_model.interrupt_after(1)
    with pytest.raises(KeyboardInterrupt):
        index.update(directory)
    assert search_names(index) == ["a.jpg"]
    assert index.update(directory) == Changes(added=2, unchanged=1)


@pytest.mark.parametrize("options", [{"model": "sgtr"}, {"model": "rrm", "logit_adjust": 0.5}])
def test_changed_model_requires_rerun(index, directory, fake_model, options, caplog):
    index.update(directory, model="rrm")
    with pytest.raises(UsageError, match=r"another model.*'rrm'.*--rerun"):
        index.update(directory, **options)
    assert index.update(directory / "nested", rerun=True, **options) == Changes(changed=1)
    assert "2 images still have another model's" in caplog.text
    assert index.update(directory, **options) == Changes(changed=2, unchanged=1)
    assert fake_model.call_count == 6


def test_stored_settings_are_stable(index, directory, tmp_path):
    """Version 1 indexes hold these values, and update only if they are reproduced."""
    index.update(directory, model="sgtr", logit_adjust=0)
    with closing(connect(tmp_path / "index.db")) as connection:
        settings = dict(connection.execute("SELECT * FROM settings"))
    assert (settings["maker"], settings["model"]) == ("sgtr-91846797", "'sgtr'")


def test_default_threshold_is_that_of_a_closed_vocabulary_model(index, directory):
    index.update(directory, model="sgtr")
    assert [hit.score for hit in index.search("dog on sofa")] == [0.3, 0.2]


def test_unknown_option_is_rejected(index, directory):
    with pytest.raises(UsageError, match="treads is not a parameter"):
        index.update(directory, treads=1)
