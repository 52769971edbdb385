"""Behavior that is specific to one format."""

import json

import pytest

from relscene.datasets import open_dataset, read_splits
from relscene.errors import DataError


def test_vrd_keeps_empty_image_and_reports_wrong_size(write_sample, edit_json):
    path = edit_json(write_sample("vrd"), "1.jpg", to=[])
    sizes = {"2.jpg": {"width": 500, "height": 250}}
    path.with_name("test_image_metadata.json").write_text(json.dumps(sizes))
    dataset = open_dataset(path)
    assert [(len(graph.labels), graph.width) for graph in dataset.graphs] == [(0, 1024), (2, 1024)]
    assert [(issue.kind, issue.image) for issue in dataset.problems] == [("wrong size", "2.jpg")]


def test_vrd_requires_name_files(write_sample):
    path = write_sample("vrd")
    path.with_name("objects.json").unlink()
    with pytest.raises(DataError, match=r"needs objects\.json in the same directory"):
        open_dataset(path)


def test_psg_deduplicates_only_the_test_split(write_sample, edit_json):
    path = edit_json(write_sample("psg"), "test_image_ids", to=[2, 3])
    for index in (0, 1):
        edit_json(path, "data", index, "relations", to=[[0, 1, 0]] * 2)
    train, test = read_splits(path)
    assert [(g.image, len(g.pairs)) for g in (*train.graphs, *test.graphs)] == [
        ("1.jpg", 2),
        ("2.jpg", 1),
    ]
    assert [issue.cause for issue in test.problems] == ["image 3 has no record"]


def test_reltr_split_comes_from_the_file_name(write_sample, tmp_path, scenes):
    directory = write_sample("reltr").parent.rename(tmp_path / "train")
    dataset = open_dataset(directory / "test.json")
    assert (dataset.split, list(dataset.graphs)) == ("test", scenes)
    with pytest.raises(DataError, match=r"no relations for other\.json"):
        open_dataset((directory / "test.json").rename(directory / "other.json"))


def test_reltr_indices_are_stable_after_a_malformed_box(write_sample, edit_json):
    path = edit_json(write_sample("reltr"), "annotations", 1, "bbox", to=None)
    assert str(open_dataset(path, skip_broken=True).graphs[0]) == "person.1 wearing hat.1"


def test_coco_split_directories(write_sample, tmp_path):
    root = tmp_path / "set"
    root.mkdir()
    for name in ("train", "valid"):
        write_sample("coco").parent.rename(root / name)
    dataset = open_dataset(root, split="Validation")
    assert dataset.photo(dataset.graphs[0]) == root / "valid" / "1.jpg"


@pytest.mark.parametrize(
    ("key_path", "value", "message"),
    [
        (("images", 1, "id"), 1, r"2\.jpg: its id 1 is also that of 1\.jpg"),
        (("annotations", 1, "id"), 100, "object 100: two objects have this id"),
        (("categories", 1, "id"), 1, "'person' and 'horse' both have the id 1"),
        (("annotations", 1, "bbox", 2), "wide", r"annotations\[1\]: bbox\[2\] .*'wide'"),
        (("rel_categories", 0, "name"), None, r"rel_categories\[0\]\.name should be"),
    ],
)
def test_invalid_coco_is_rejected(write_sample, edit_json, key_path, value, message):
    with pytest.raises(DataError, match=message):
        open_dataset(edit_json(write_sample("coco"), *key_path, to=value))


def test_coco_ids_may_be_strings_or_floats(write_sample, edit_json, scenes):
    path = edit_json(write_sample("coco"), "images", 0, "id", to="1")
    edit_json(path, "rel_annotations", 0, "subject_id", to=100.0)
    assert list(open_dataset(path).graphs) == scenes


def test_coco_without_relations_logs_a_note(write_sample, caplog):
    path = write_sample("reltr")
    path.with_name("rel.json").unlink()
    assert not open_dataset(path).graphs[0].predicates
    assert "no relations" in caplog.text


def test_open_images_attributes_and_missing_images(write_sample, caplog):
    path = write_sample("open_images_csv")
    path.write_text(path.read_text() + "3,/m/02,/m/wooden,0,0.5,0.25,1,0,0.5,0.25,1,is\n")
    assert open_dataset(path).graphs[2].attributes == (("/m/wooden",),)
    path.with_name("attributes-description.csv").write_text("/m/wooden,Wooden\n")
    graph = open_dataset(path).graphs[2]
    assert graph.attributes == (("Wooden",),)
    assert (graph.objects, graph.relations) == ([("hat", (0, 256, 512, 1024), None)], [])
    assert "1 images were not found" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/m/02", "/m/09", "line 4: class '/m/09' is not among the names"),
        ("wear", "eat", "line 4: predicate 'eat' is not among the names"),
        ("\n2,", "\n1.23457E+57,", "line 5: ImageID .* was saved as a number"),
        ("0.1875", "192", "line 4: box 2 .* fractions from 0 to 1"),
    ],
)
def test_invalid_open_images_row_is_rejected(write_sample, old, new, message):
    path = write_sample("open_images_csv")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        open_dataset(path)


def test_open_images_descriptions_saved_by_a_spreadsheet(write_sample, scenes, summarize_graphs):
    path = write_sample("open_images_csv")
    classes = path.with_name("classes-vrd.csv")
    classes.write_text("Name;Id\nperson;/M/00\nhorse;/m/01\nhat;/m/02\n")
    assert summarize_graphs(open_dataset(path).graphs) == summarize_graphs(scenes)
    classes.write_text("person\nhorse\n")
    with pytest.raises(DataError, match="has no row of an id and a name"):
        open_dataset(path)


def test_visual_genome_merged_and_unknown_ids(write_sample, edit_json):
    path = edit_json(
        write_sample("visual_genome_graphs"), 0, "objects", 1, "merged_object_ids", to=[5]
    )
    edit_json(path, 0, "relationships", 0, "object_id", to=5)
    dataset = open_dataset(edit_json(path, 0, "relationships", 1, "object_id", to=6))
    assert dataset.graphs[0].relations == [(0, "ride", 1, None), (0, "wear", 2, None)]
    assert [issue.item for issue in dataset.problems] == ["1.jpg, relationship 1"]


def test_hoi_rows_without_interaction_or_object(write_sample, edit_json):
    path = edit_json(write_sample("actions"), "classes", 1, to="no_interaction")
    dataset = open_dataset(edit_json(path, "annotations", 0, "boxes_o", 2, to=None))
    assert dataset.graphs[0].predicates == ("ride",)
    assert "no interaction" not in dataset.vocabulary.predicates
    assert dataset.notes == ["1 actions have no object box and are skipped"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_graph_records_as_lines_or_as_one_list(write_sample, scenes, name):
    source = write_sample("graph_file")
    lines, path = source.read_text().splitlines(), source.with_name(name)
    for text in ("\n".join(lines), f"[{','.join(lines)}]"):
        path.write_text(text)
        assert list(open_dataset(path).graphs) == scenes


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("coco_from_0", ["ride", "on", "wear", "next to", "fly"]),
        ("coco", ["ride", "on", "wear", "next to"]),
        ("coco", ["__background__", "ride", "on", "wear", "next to", "fly"]),
    ],
)
def test_coco_predicate_list_is_numbered_by_the_ids_in_use(
    layout, names, write_sample, edit_json, scenes
):
    path = edit_json(write_sample(layout), "rel_categories", to=names)
    assert open_dataset(path).graphs == scenes


def test_coco_predicate_list_with_ambiguous_numbering_is_rejected(write_sample, edit_json):
    names = ["ride", "on", "wear", "next to", "fly"]
    with pytest.raises(DataError, match="numbering from both 0 and 1"):
        open_dataset(edit_json(write_sample("coco"), "rel_categories", to=names))


@pytest.mark.parametrize("group_name", ["farm", "horse"])
def test_coco_grouping_category_is_not_a_class(write_sample, edit_json, group_name):
    classes = ("person", "horse", "hat", "kite")
    categories = [{"id": 0, "name": group_name, "supercategory": "none"}] + [
        {"id": class_id, "name": name, "supercategory": group_name}
        for class_id, name in enumerate(classes, 1)
    ]
    path = edit_json(write_sample("coco"), "categories", to=categories)
    assert open_dataset(path).vocabulary.objects == classes


def test_coco_attribute_mapping_is_reported_as_ignored(write_sample, edit_json, scenes):
    path = edit_json(write_sample("coco"), "annotations", 0, "attributes", to={"reviewed": False})
    dataset = open_dataset(path)
    assert (dataset.graphs, dataset.ignored_fields) == (scenes, {"attributes"})


def test_visual_genome_attribute_file(write_sample):
    path = write_sample("visual_genome")
    entries = [{"object_id": 71, "x": 0, "attributes": ["Brown"]}, {"object_id": 70, "x": 0}]
    records = [{"image_id": 1, "attributes": entries}]
    path.with_name("attributes.json").write_text(json.dumps(records))
    dataset = open_dataset(path)
    assert dataset.graphs[0].attributes == ((), ("brown",), ())
    assert not dataset.ignored_fields


@pytest.mark.parametrize("layout", ["vg150", "visual_genome"])
def test_file_name_in_image_data_overrides_the_id(layout, write_sample, edit_json):
    path = write_sample(layout)
    edit_json(path.with_name("image_data.json"), 0, "file_name", to="first.png")
    assert open_dataset(path).names == ["first.png", "2.jpg"]
