"""Behavior that every reader must have."""

import contextlib
import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from relscene.datasets import open_dataset, read_splits, read_vocabulary
from relscene.errors import DataError, RelsceneError

LAYOUTS_WITHOUT_VOCABULARY = ("graph_file", "csv", "gqa", "visual_genome", "visual_genome_graphs")


def list_text_files(file):
    return [path for path in file.parent.iterdir() if path.suffix in (".json", ".jsonl", ".csv")]


def test_file_and_directory_give_the_expected_graphs(
    layout, write_sample, scenes, summarize_graphs
):
    file = write_sample(layout)
    for path in (file, file.parent):
        dataset = open_dataset(path)
        assert summarize_graphs(dataset.graphs) == summarize_graphs(scenes)
        assert not dataset.problems
        assert dataset.photo(dataset.graphs[1]) == file.parent / "2.jpg"
        assert file in dataset.files


def test_vocabulary_keeps_unused_names_and_has_no_background(layout, write_sample):
    file = write_sample(layout)
    declared, names = open_dataset(file).vocabulary, read_vocabulary(file)
    if layout in LAYOUTS_WITHOUT_VOCABULARY:
        assert declared is None
        assert names.predicates == ("next to", "on", "ride", "wear")
    else:
        assert declared == names == read_vocabulary(file.parent)
        assert names.objects == ("person", "horse", "hat", "kite")
        assert names.predicates == ("ride", "on", "wear", "next to", "fly")


def test_only_and_images_options(layout, write_sample, scenes, summarize_graphs, tmp_path):
    file, image_directory, only = write_sample(layout), tmp_path / "photos", tmp_path / "only.txt"
    image_directory.mkdir()
    (file.parent / "2.jpg").rename(image_directory / "2.jpg")
    only.write_text("2.jpg\n")
    dataset = open_dataset(file, images=image_directory, only=only)
    assert summarize_graphs(dataset.graphs) == summarize_graphs(scenes[1:])
    assert dataset.photo(dataset.graphs[0]) == image_directory / "2.jpg"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_ends(layout, encoding, write_sample, scenes, summarize_graphs):
    file = write_sample(layout)
    for path in list_text_files(file):
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert summarize_graphs(open_dataset(file.parent).graphs) == summarize_graphs(scenes)


def test_gzipped_files_with_uppercase_names(layout, write_sample, scenes, summarize_graphs):
    file = write_sample(layout)
    for path in list_text_files(file):
        path.with_name(f"{path.name.upper()}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert summarize_graphs(open_dataset(file.parent).graphs) == summarize_graphs(scenes)


def test_truncated_file_is_rejected_by_name(layout, write_sample):
    file = write_sample(layout)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(DataError, match=file.name):
        open_dataset(file)


def test_reading_modifies_no_file(layout, write_sample):
    directory = write_sample(layout).parent
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert len(list(open_dataset(directory).graphs)) == 2
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


@pytest.mark.parametrize(
    ("layout", "file", "key_path", "message"),
    [
        ("vrd", None, ("1.jpg", 2, "predicate"), "1.jpg, relation 2: predicate 9 .* from 0 to 4"),
        ("vrd", None, ("1.jpg", 2, "object", "category"), "1.jpg, relation 2: category 9"),
        ("gqa", None, ("1", "objects", "70", "relations", 2, "object"), "relation 2: its object 9"),
        ("gqa_200", None, ("relationships_all", 0, 2, 1), "1.jpg, relation 2: its object 9"),
        ("open_images", None, (0, "det_labels", 2), "1.jpg, object 2: class 9"),
        ("psg", None, ("data", 0, "relations", 2, 2), "1.jpg, relation 2: predicate 9"),
        ("coco", None, ("rel_annotations", 2, "subject_id"), r"tions\[2\]: its subject 9"),
        ("coco", None, ("rel_annotations", 2, "image_id"), "image 9 is not among the images"),
        ("coco", None, ("annotations", 2, "category_id"), "category 9 .* from 1 to 4"),
        ("reltr", "rel.json", ("test", "1", 2, 0), "rel.json, 1.jpg, relation 2: its subject 9"),
        ("actions", None, ("annotations", 0, "actions", 2), "1.jpg, row 2: verb 9"),
    ],
)
def test_invalid_id_is_rejected_or_drops_one_relation(
    layout, file, key_path, message, write_sample, edit_json
):
    path = write_sample(layout)
    edit_json(path.with_name(file or path.name), *key_path, to=9)
    with pytest.raises(DataError, match=message):
        open_dataset(path)
    dataset = open_dataset(path, skip_broken=True)
    assert [graph.predicates for graph in dataset.graphs] == [("ride", "on"), ("next to",)]
    assert [issue.kind for issue in dataset.problems] == ["bad id"]


@pytest.mark.parametrize(
    ("layout", "key_path", "value"),
    [
        ("gqa", ("1", "objects", "71", "w"), -3),
        ("gqa_200", ("gt_boxes_all", 0, 1, 2), 64),
        ("open_images", (0, "bbox", 1, 3), 288),
        ("psg", ("data", 0, "annotations", 1, "bbox", 2), 64),
        ("coco", ("annotations", 1, "bbox", 2), 0),
        ("reltr", ("annotations", 1, "bbox", 2), 0),
        ("visual_genome_graphs", (0, "objects", 1, "h"), 0),
    ],
)
def test_empty_box_is_dropped_with_its_relations(
    layout, key_path, value, write_sample, edit_json, caplog
):
    graph = open_dataset(edit_json(write_sample(layout), *key_path, to=value)).graphs[0]
    assert graph.labels == ("person", "hat")
    assert graph.relations == [(0, "wear", 1, None)]
    assert "empty box: 1 in total" in caplog.text


def list_key_paths(value, key_path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*key_path, key)
            yield from list_key_paths(value[key], (*key_path, key))


INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    1e308,
    10**30,
    float("nan"),
    "",
    " ",
    "x",
    "\0",
    [],
    [[]],
    {},
    [1],
]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_corrupted_file_raises_only_relscene_errors(layout, write_sample, edit_json, data):
    file = write_sample(layout)
    path = data.draw(st.sampled_from(sorted(list_text_files(file))))
    if path.suffix == ".json":
        key_path = data.draw(st.sampled_from(list(list_key_paths(json.loads(path.read_text())))))
        edit_json(path, *key_path, to=data.draw(st.sampled_from(INVALID_VALUES)))
    else:
        text = path.read_text()
        offset = data.draw(st.integers(0, len(text)))
        path.write_text(
            text[:offset] + data.draw(st.text(',;"\n\0-.e9[{', max_size=3)) + text[offset + 1 :]
        )
    with contextlib.suppress(RelsceneError):
        for dataset in read_splits(file):
            assert all(graph.pairs.max(initial=-1) < len(graph.labels) for graph in dataset.graphs)
            assert all(issue.file.parent == file.parent for issue in dataset.problems)


def test_boxes_on_stored_pixels_become_upright(layout, write_sample):
    file, exif = write_sample(layout), Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    Image.new("L", (1024, 512)).save(file.parent / "2.jpg", exif=exif)
    graph = open_dataset(file).graphs[1]
    assert (graph.width, graph.height) == (512, 1024)
    assert graph.boxes[graph.labels.index("person")].tolist() == [64, 768, 512, 1024]


@pytest.mark.parametrize(
    ("layout", "key_path"),
    [
        ("gqa", ("1", "objects", "72", "attributes")),
        ("coco", ("annotations", 2, "attributes")),
        ("visual_genome", (0, "relationships", 2, "object", "attributes")),
        ("visual_genome_graphs", (0, "objects", 2, "attributes")),
    ],
)
def test_attributes_are_read(layout, key_path, write_sample, edit_json):
    path = edit_json(write_sample(layout), *key_path, to=["red ", "", "straw", "red"])
    dataset = open_dataset(path)
    assert dataset.graphs[0].attributes == ((), (), ("red", "straw"))
    assert not dataset.ignored_fields


@pytest.mark.parametrize(
    ("layout", "key", "misspelling"),
    [
        ("gqa", "relations", "relationships"),
        ("coco", "rel_annotations", "rel_annotation"),
        ("coco", "width", "Width"),
        ("psg", "test_image_ids", "test_images_ids"),
    ],
)
def test_misspelled_optional_key_is_rejected(layout, key, misspelling, write_sample):
    path = write_sample(layout)
    path.write_text(path.read_text().replace(f'"{key}"', f'"{misspelling}"'))
    with pytest.raises(DataError, match=f"'{misspelling}' must be spelled \"{key}\""):
        open_dataset(path)
