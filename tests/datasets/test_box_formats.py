"""The formats that have only boxes: CVAT's exports and YOLO directories."""

import json

import pytest
from fake_model import FakeModel, install_model
from PIL import ExifTags, Image

from relscene.datasets import open_dataset, read_splits
from relscene.errors import DataError

CVAT_XML = """<?xml version="1.0" encoding="utf-8"?>
<annotations><version>1.1</version>
<meta><project><labels><label><name>kite</name></label></labels></project></meta>
<image id="0" name="a.jpg" subset="Train" task_id="1" width="200" height="100">
  <box label="person" source="manual" occluded="0" xtl="40" ytl="40" xbr="80" ybr="60"
      rotation="90.00" z_order="0">
    <attribute name="color">red</attribute><attribute name="seated">true</attribute>
    <attribute name="wet">false</attribute><attribute name="age">31</attribute>
  </box>
  <polygon label="no" points="10,20;30,5;20,40"/><points label="no" points="1,1"/>
</image>
<image id="1" name="a.jpg" subset="Validation" width="200" height="100"/>
</annotations>"""
ROWS = "0 0.3 0.5 0.1 0.4\n1 0.1 0.225 0.1 0.35\n"
EXPECTED_OBJECTS = [("person", (50, 30, 70, 70), None), ("no", (10, 5, 30, 40), None)]
NAMES, YAML_NAMES = "person\nno\n", "names: [person, no]\n"


@pytest.fixture
def write_tree(tmp_path):
    def write_files(files):
        for name, text in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                Image.new("L", (200, 100)).save(path)
            else:
                path.write_text(text)
        return tmp_path

    return write_files


def test_cvat_xml_gives_enclosing_boxes_attributes_and_splits(write_tree):
    directory = write_tree({"annotations.xml": CVAT_XML, "images/Train/a.jpg": None})
    train, validation = read_splits(directory)
    assert train.graphs[0].objects == EXPECTED_OBJECTS
    assert train.graphs[0].attributes == (("red", "seated"), ())
    assert train.vocabulary.objects == ("kite", "person", "no")
    assert train.photo(train.graphs[0]) == directory / "images/Train/a.jpg"
    assert [issue.kind for issue in train.problems] == ["shape"]
    assert (validation.split, validation.graphs[0].labels) == ("val", ())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('xtl="40"', 'xtl="4,0"', "a.jpg, <box> 0: xtl should be a valid number"),
        ("</annotations>", "", "not valid XML"),
        ("<version>", "<track/><version>", "CVAT for images"),
        ("annotations>", "annotation>", "root element is <annotation>"),
    ],
)
def test_invalid_cvat_xml_is_rejected(write_tree, old, new, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_tree({"annotations.xml": CVAT_XML.replace(old, new)}), split="train")


def test_cvat_coco_export_applies_rotation(write_tree):
    attributes = {
        "occluded": False,
        "rotation": 90.0,
        "color": "red",
        "seated": True,
        "track_id": 3,
    }
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [40, 40, 40, 20]}
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 100}],
        "categories": [{"id": 1, "name": "person", "supercategory": ""}],
        "annotations": [annotation | {"attributes": attributes}],
    }
    files = {
        "annotations/instances_default.json": json.dumps(document),
        "images/default/a.jpg": None,
    }
    dataset = open_dataset(write_tree(files))
    assert dataset.graphs[0].objects == EXPECTED_OBJECTS[:1]
    assert dataset.graphs[0].attributes == (("red", "seated"),)
    assert dataset.photo(dataset.graphs[0]).is_file()


@pytest.mark.parametrize(
    ("image", "label_file", "other_files"),
    [
        (
            "images/train/a.jpg",
            "labels/train/a.txt",
            {"data.yaml": f"{YAML_NAMES}path: /gone\ntrain: images/train\nval:"},
        ),
        (
            "train/images/a.b.jpg",
            "train/labels/a.b.txt",
            {"data.yaml": f"{YAML_NAMES}train: ../train/images\ntest: ../test/images"},
        ),
        (
            "images/train/a.jpg",
            "labels/train/a.txt",
            {
                "data.yaml": "names:\n 1: no\n 0: person\ntrain: train.txt",
                "train.txt": "data/images/train/a.jpg",
            },
        ),
        (
            "obj_train_data/a.png",
            "obj_train_data/a.txt",
            {"obj.names": NAMES, "train.txt": "data/a.png"},
        ),
        ("images/a.JPG", "labels/a.txt", {"labels/classes.txt": "1: no\n0: person"}),
        ("a.jpg", "a.txt", {"classes.txt": NAMES, "README.txt": "text"}),
    ],
)
def test_yolo_layouts(write_tree, image, label_file, other_files):
    dataset = open_dataset(write_tree({image: None, label_file: ROWS} | other_files))
    assert [(g.image, g.objects) for g in dataset.graphs] == [(image, EXPECTED_OBJECTS)]
    assert not dataset.problems


@pytest.mark.parametrize(
    ("row", "score"),
    [
        ("\n0.0\t0,3 0,5 0,1 0,4\r\n\n", None),
        ("0,0.3,0.5,0.1,0.4", None),
        ("0 0.25 0.3 0.35 0.3 0.3 0.7", None),
        ("0 0.3 0.5 0.1 0.4 17", None),
        ("0 0.3 0.5 0.1 0.4 0.75", 0.75),
    ],
)
def test_yolo_row_forms(write_tree, row, score):
    dataset = open_dataset(write_tree({"a.jpg": None, "a.txt": row, "classes.txt": NAMES}))
    assert dataset.graphs[0].objects == [("person", (50, 30, 70, 70), score)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "0 60 50 20 40"}, r"a\.txt, a\.jpg, line 1: expected a class index"),
        ({"a.txt": "0 0.3 nan 0.1 0.4"}, "expected a class index"),
        ({"a.txt": "2 0.3 0.5 0.1 0.4"}, "class 2 is not among the names"),
        ({"a.txt": ROWS, "classes.txt": "person\n\nno"}, "line 2: is empty"),
        ({"data.yaml": "names:\n 0: a\n 0: b"}, "appears twice"),
        ({"b.txt": ROWS}, "no label file has an image"),
        ({}, "no label files"),
    ],
)
def test_invalid_yolo_directory_is_rejected(write_tree, files, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_tree({"a.jpg": None, "classes.txt": NAMES} | files))


def test_yolo_directory_inside_a_directory_named_images(write_tree):
    files = {"images/a.jpg": None, "images/b.jpg": None, "labels/a.txt": ROWS, "classes.txt": NAMES}
    directory = write_tree({f"images/set/{name}": text for name, text in files.items()})
    for images in (None, directory / "images/set/images"):
        dataset = open_dataset(directory / "images/set", images=images)
        assert [graph.objects for graph in dataset.graphs] == [EXPECTED_OBJECTS, []]


def test_yolo_images_option_and_box_frame(write_tree):
    directory, exif = write_tree({"set/labels/a.txt": ROWS, "set/classes.txt": NAMES}), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (100, 200)).save(directory / "a.jpg", exif=exif)
    assert open_dataset(directory / "set", images=directory).graphs[0].objects == EXPECTED_OBJECTS
    [graph] = open_dataset(directory / "set", images=directory, box_frame="stored").graphs
    assert graph.boxes[0].tolist() == [60, 25, 140, 35]


def test_predict_writes_tasks_for_the_boxes_of_every_split(write_tree, cli, monkeypatch):
    install_model(monkeypatch, FakeModel())
    files = {
        "annotations.xml": CVAT_XML,
        "images/Train/a.jpg": None,
        "images/Validation/a.jpg": None,
    }
    path = (directory := write_tree(files)) / "out/tasks.json"
    arguments = "predict", directory / "images", "--objects", directory, "--format", "label-studio"
    assert cli(*arguments).returncode == 2
    assert cli(*arguments, "--out", path).returncode == 0
    assert [graph.objects for graph in open_dataset(path).graphs] == [EXPECTED_OBJECTS, []]
    config = path.with_suffix(".config.xml").read_text()
    assert '<Relation value="on" />' in config
    assert "table" not in config
    path.unlink()
    assert "tasks.config.xml exists" in cli(*arguments, "--out", path).stderr
