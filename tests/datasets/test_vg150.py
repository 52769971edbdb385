import json

import h5py
import numpy as np
import pytest
from PIL import Image

from relscene.datasets import h5_tables, open_dataset, read_splits
from relscene.datasets.audit import audit_dataset
from relscene.errors import DataError, UsageError


def replace_arrays(path, **arrays):
    with h5py.File(path, "r+") as file:
        for key, values in arrays.items():
            file.pop(key, None)
            if values is not None:
                file[key] = values
    return path


def read_array(path, key):
    with h5py.File(path) as file:
        return file[key][()]


def test_odd_sizes_are_truncated_as_in_the_published_loaders(write_sample, edit_json):
    path = write_sample("vg150")
    (path.parent / "1.jpg").unlink()
    edit_json(path.with_name("image_data.json"), 0, to={"image_id": 1, "width": 512, "height": 300})
    boxes = read_array(path, "boxes_1024")
    boxes[:3] = [[100, 100, 51, 51], [25, 25, 51, 51], [500, 580, 100, 100]]
    assert open_dataset(replace_arrays(path, boxes_1024=boxes)).graphs[0].boxes.tolist() == [
        [37, 37, 62.5, 62.5],  # 100 - 25.5 is truncated to 74, then scaled by 0.5
        [0, 0, 25.5, 25.5],
        [225, 265, 275, 300],  # clipped to the image
    ]


def test_standard_splits(write_sample):
    path, count = write_sample("vg150"), 5020
    rows = np.arange(count)
    relation_rows = np.where(np.isin(rows, [3, 5015]), -1, rows)
    replace_arrays(
        path,
        split=np.where(rows < 5010, 0, 2),
        img_to_first_box=rows,
        img_to_last_box=rows,
        img_to_first_rel=relation_rows,
        img_to_last_rel=relation_rows,
        boxes_1024=np.tile([50, 50, 20, 20], (count, 1)),
        boxes_512=None,
        labels=np.ones((count, 1), int),
        relationships=np.stack([rows, rows], axis=1),
        predicates=np.ones((count, 1), int),
    )
    images = [{"image_id": n, "width": 80, "height": 60} for n in range(1, count + 5)]
    path.with_name("image_data.json").write_text(json.dumps(images))
    train, val, test = read_splits(path)
    assert [len(split.graphs) for split in (train, val, test)] == [9, 5000, 9]
    assert val.names[2:4] == ["3.jpg", "5.jpg"]
    assert not {"1592.jpg", "1722.jpg", "4616.jpg", "4617.jpg"} & set(val.names)
    assert (train.names[0], test.graphs[-1].image) == ("5006.jpg", "5024.jpg")
    assert test.notes == ["images without a relation are in no standard split: 1"]
    with pytest.raises(UsageError, match="train, val, test"):
        open_dataset(path)


def test_image_size_overrides_a_wrong_recorded_size(write_sample, tmp_path):
    path, only = write_sample("vg150"), tmp_path / "only.txt"
    Image.new("L", (512, 256)).save(path.parent / "2.jpg")
    only.write_text("2")
    dataset = open_dataset(path, only=only)
    assert dataset.graphs[0].objects[0].box == (256, 64, 512, 224)
    [issue] = audit_dataset(dataset).issues
    assert "2.jpg: recorded as 1024 x 512, but the image is 512 x 256" in str(issue)


def test_missing_image_shifts_no_row(write_sample, scenes):
    path = write_sample("vg150")
    (path.parent / "1.jpg").unlink()
    assert list(open_dataset(path).graphs) == scenes


def test_flat_pixel_corners_are_not_read_as_centers(write_sample, scenes):
    path = write_sample("vg150")
    path.with_name("image_data.json").unlink()
    corners = np.concatenate([scene.boxes for scene in scenes]) * 2
    flat = {key: read_array(path, key).ravel() for key in ("labels", "predicates")}
    dataset = open_dataset(replace_arrays(path, boxes_1024=corners, boxes_512=corners, **flat))
    assert dataset.graphs[1].boxes.tolist() == (scenes[1].boxes * 2).tolist()
    assert (dataset.graphs[1].image, dataset.graphs[1].width) == ("row-1", None)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"boxes_1024": [[9, 9, 600, 600]] * 5}, "boxes_1024 is ambiguous"),
        ({"boxes_1024": [[50.0, 50, 60, 60]] * 5}, "boxes_1024 is ambiguous"),
        ({"boxes_1024": [[np.nan] * 4] * 5}, r"boxes_1024\[0\] is not a finite"),
        ({"labels": None}, 'no numeric array "labels"'),
        ({"labels": [1, 2, 3]}, r'"boxes_1024" must have the shape \(3, 4\)'),
        ({"labels": [1, 2, 3, 2, 1.5]}, r"labels\[4\] is not an integer"),
        ({"labels": [1, 2, 3, 2, 0]}, "2.jpg, box row 4: class 0 .* from 1 to 4"),
        ({"predicates": [1, 2, 3, 6]}, "2.jpg, relation row 3: predicate 6"),
        ({"relationships": [[0, 1]] * 4}, "2.jpg, relation row 3: .* rows 3 to 4"),
        ({"img_to_last_box": [2, 5]}, "image 1: .* rows 3 to 5"),
        ({"img_to_first_box": [0, 0]}, "same rows to several images"),
        ({"split": [2, 7]}, r"split\[1\] is 7"),
    ],
)
def test_invalid_arrays_are_rejected(write_sample, arrays, message):
    with pytest.raises(DataError, match=rf"VG-SGG\.h5.*{message}"):
        open_dataset(replace_arrays(write_sample("vg150"), **arrays))


def test_invalid_rows_are_dropped_and_the_rest_reindexed(write_sample):
    path = write_sample("vg150")
    boxes = read_array(path, "boxes_1024")
    boxes[1, 2] = 0
    replace_arrays(path, boxes_1024=boxes, predicates=[1, 2, 3, 6])
    dataset = open_dataset(path, skip_broken=True)
    assert [graph.relations for graph in dataset.graphs] == [[(0, "wear", 1, None)], []]
    assert [issue.kind for issue in dataset.problems] == ["empty box", "bad id"]


def test_image_list_must_match_the_row_count(write_sample, edit_json):
    path = write_sample("vg150")
    images = edit_json(path.with_name("image_data.json"), 1, "image_id", to=3)
    with pytest.raises(DataError, match=r"lists 3 images .* has 2"):
        open_dataset(path)
    images.unlink()
    with pytest.raises(DataError, match=r"needs image_data\.json"):
        open_dataset(path)


def test_array_size_limit(write_sample, monkeypatch):
    monkeypatch.setattr(h5_tables, "MAX_ARRAY_SIZE", 10)
    with pytest.raises(DataError, match="exceeds the limit of 10 values"):
        open_dataset(write_sample("vg150"))


def test_attribute_table(write_sample, edit_json):
    attributes = np.zeros((5, 10), int)
    attributes[1, :2], attributes[4, 0] = [2, 1], 1
    path = replace_arrays(write_sample("vg150"), attributes=attributes)
    assert "attribute_to_idx" in open_dataset(path).notes[0]
    dictionary_path = path.with_name("VG-SGG-dicts.json")
    edit_json(dictionary_path, "attribute_to_idx", to={"tall": 1, "brown": 2})
    assert [graph.attributes for graph in open_dataset(path).graphs] == [
        ((), ("brown", "tall"), ()),
        ((), ("tall",)),
    ]
    edit_json(dictionary_path, "attribute_to_idx", to={"tall": 1})
    with pytest.raises(DataError, match=r"1\.jpg, box row 1: attribute 2 is not among"):
        open_dataset(path)
