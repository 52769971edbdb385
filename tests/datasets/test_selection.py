"""Layout discovery, split and image selection, and vocabulary files."""

import json

import pytest

from relscene.datasets import open_dataset, read_vocabulary, reader_context
from relscene.errors import DataError, UsageError
from relscene.formats.graph_file import write_graphs
from relscene.structures.graph import SceneGraph


@pytest.fixture
def directory(tmp_path):
    splits = {"train": ["x/a.jpg", "y/a.jpg", "x/b.JPG"], "val": ["c.jpg"]}
    for split, names in splits.items():
        write_graphs(tmp_path / f"{split}.jsonl", [SceneGraph(image=name) for name in names])
    return tmp_path


def open_with_list(directory, text):
    (directory / "only.txt").write_text(text, "utf-8-sig")
    return open_dataset(directory, only=directory / "only.txt")


def test_split_is_required_and_must_exist(directory):
    assert open_dataset(directory, split="validation").names == ["c.jpg"]
    with pytest.raises(UsageError, match="train, val; choose one with --split"):
        open_dataset(directory)
    with pytest.raises(UsageError, match="no split 'test'; its splits are train, val"):
        open_dataset(directory, split="test")


@pytest.mark.parametrize("entry", ["x/b.JPG", "b.jpg", "b", '"x\\b.JPG" ', "/photos/x/b.JPG"])
def test_image_list_matches_partial_paths_and_selects_the_split(directory, entry):
    dataset = open_with_list(directory, f"# mine\n\n{entry}\r\n")
    assert (dataset.split, dataset.names) == ("train", ["x/b.JPG"])


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("c.jpg\nd.jpg", DataError, r"1 of its 2 images are not in .*: d\.jpg"),
        ("a.jpg", DataError, r"could be x/a\.jpg, y/a\.jpg"),
        ("b\nc", UsageError, "1 in train, 1 in val"),
        ("\n", DataError, "lists no images"),
    ],
)
def test_unmatched_or_ambiguous_list_entry_is_rejected(directory, text, error, message):
    with pytest.raises(error, match=message):
        open_with_list(directory, text)


def test_images_with_equal_base_names_are_not_confused(directory):
    image_directory = directory / "photos"
    image_directory.mkdir()
    for name in ("a.jpg", "b.JPG"):
        (image_directory / name).touch()
    dataset = open_dataset(directory, split="train", images=image_directory)
    assert [dataset.photo(graph).exists() for graph in dataset.graphs] == [False, False, True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", "", "is empty"),
        ("a.json", '{"name": "x"}', "not a supported annotation format"),
        ("a.json", "[1, 2]", "not a supported annotation format"),
        ("a.json", '{\n"images": [],\n}', "line 2: not valid JSON .* trailing comma"),
        ("a.xlsx", "PK", "save its sheet as CSV"),
        ("a.jpg", "x", "an image; name the annotation file"),
        ("a.h5", "x", "not HDF5"),
    ],
)
def test_unsupported_file_is_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        open_dataset(tmp_path / name)


def test_directory_with_zero_or_several_datasets_is_rejected(tmp_path, write_sample):
    with pytest.raises(DataError, match="no data set in this directory"):
        open_dataset(tmp_path)
    directory = write_sample("vrd").parent
    write_sample("psg").rename(directory / "psg.json")
    with pytest.raises(UsageError, match=r"several data sets.*annotations_test\.json, psg\.json"):
        open_dataset(directory)


def test_reading_stops_at_the_error_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_context, "MAX_ERROR_COUNT", 3)
    (tmp_path / "a.jsonl").write_text("{\n" * 5)
    with pytest.raises(DataError, match=r"(?s)line 1.*limit of 3"):
        open_dataset(tmp_path / "a.jsonl", skip_broken=True)


@pytest.mark.parametrize(
    ("name", "content", "objects"),
    [
        ("a.txt", "ride\n\nnext to\n", ()),
        ("a.json", ["__background__", "ride", "next to"], ()),
        ("a.json", {"predicates": ["ride", "next to"]}, ()),
        ("a.json", {"objects": ["cat"], "predicates": ["ride", "next to"]}, ("cat",)),
        ("a.json", {"obj": ["cat"], "rel": ["ride", "next to"]}, ("cat",)),
        (
            "a.json",
            {"label_to_idx": {"cat": 1}, "predicate_to_idx": {"next to": 2, "ride": 1}},
            ("cat",),
        ),
    ],
)
def test_vocabulary_file_formats(tmp_path, name, content, objects):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    names = read_vocabulary(tmp_path / name)
    assert (names.objects, names.predicates) == (objects, ("ride", "next to"))


def test_object_list_is_not_read_as_predicates(write_sample, directory):
    with pytest.raises(DataError, match="lists objects"):
        read_vocabulary(write_sample("vrd").with_name("objects.json"))
    with pytest.raises(DataError, match="names no predicates"):
        read_vocabulary(directory)


def test_annotations_directory_next_to_images(write_sample, monkeypatch):
    root = write_sample("open_images").parent
    files = list(root.iterdir())
    for file in files:
        subdirectory = root / ("images" if file.suffix == ".jpg" else "annotations")
        subdirectory.mkdir(exist_ok=True)
        file.move_into(subdirectory)
    monkeypatch.chdir(root / "annotations")
    for path in (root, root / "annotations", "vrd-test-anno.json"):
        dataset = open_dataset(path)
        assert dataset.photo(dataset.graphs[0]).samefile(root / "images" / "1.jpg")


def test_published_hico_det_file_name(write_sample):
    file = write_sample("actions")
    root = file.rename(file.with_name("instances_train2015.json")).parent
    image_directory = root / "hico_20160224_det" / "images" / "train2015"
    image_directory.mkdir(parents=True)
    (root / "1.jpg").move_into(image_directory)
    dataset = open_dataset(root)
    assert dataset.split == "train2015"
    assert dataset.photo(dataset.graphs[0]) == image_directory / "1.jpg"
