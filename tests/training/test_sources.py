"""From a recipe's data sets to examples."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from relscene import SceneGraph, write_graphs
from relscene.errors import DataError
from relscene.structures.vocabulary import Vocabulary
from relscene.training.recipe import Recipe
from relscene.training.recipe_loader import resolve_recipe
from relscene.training.sources import read_training_set

TRAIN = {"path": "train.jsonl"}


@pytest.mark.parametrize(("merge_iou", "object_count"), [(0.7, 2), (0, 3)])
def test_graphs_are_normalized_and_merging_is_optional(
    blocks, tmp_path, caplog, merge_iou, object_count
):
    graph = SceneGraph(
        ["dot", "Crate", "pallet", "crate", "crate"],
        [[5, 5, 5, 9], [12, 21, 48, 42], [5, 40, 60, 70], [12, 21, 48, 43], [7, 7, 9, 7]],
        [[0, 1], [1, 2], [1, 2]],
        ["near", "on", "above"],
        image=str(blocks / "0.png"),
    )
    write_graphs(tmp_path / "train.jsonl", [graph])
    [example] = read_training_set(Recipe(sources=[TRAIN], merge_iou=merge_iou), tmp_path).examples
    assert example.graph.labels == ("crate", "pallet", "crate")[:object_count]
    assert example.graph.pairs.tolist() == [[0, 1]] * 2 and "are left out: 2" in caplog.text
    assert np.allclose(example.graph.boxes[0], [1 / 8, 1 / 4, 1 / 2, 1 / 2])


@pytest.mark.parametrize(
    ("box_frame", "expected_box"), [("upright", [0, 0, 0.5, 0.25]), ("stored", [0.5, 0, 1, 0.25])]
)
def test_box_frame_says_which_pixels_of_a_rotated_image_were_labeled(
    tmp_path, box_frame, expected_box
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (80, 40)).save(tmp_path / "a.jpg", exif=exif)
    boxes = [[0, 0, 20, 20], [20, 20, 30, 30]]
    write_graphs(
        tmp_path / "train.jsonl", [SceneGraph(["a", "b"], boxes, [[0, 1]], ["on"], image="a.jpg")]
    )
    recipe = resolve_recipe(None, tmp_path / "train.jsonl", {"box_frame": box_frame}, {})
    [example] = read_training_set(recipe, tmp_path / "train.jsonl").examples
    assert example.graph.boxes[0].tolist() == expected_box


def test_a_duplicate_across_splits_is_left_out_of_training(blocks, tmp_path, caplog):
    data = shutil.copytree(blocks, tmp_path / "data")
    shutil.copy(data / "3.png", data / "19.png")
    result = read_training_set(
        Recipe(sources=[TRAIN], validation={"path": "validation.jsonl"}), data
    )
    assert (len(result.examples), len(result.validation_examples)) == (15, 4)
    assert "3.png" in caplog.text


def test_held_out_images_are_excluded_from_every_source(blocks):
    result = read_training_set(Recipe(sources=[TRAIN, TRAIN], validation_fraction=0.1), blocks)
    assert (len(result.examples), len(result.validation_dataset.graphs)) == (28, 2)


def test_an_auxiliary_source_adds_no_names(blocks):
    sources = [TRAIN, TRAIN | {"auxiliary": True, "rename": {"crate": "box"}}]
    result = read_training_set(Recipe(sources=sources), blocks)
    assert result.vocabulary.objects == ("crate", "pallet")
    assert result.examples[-1].graph.labels == ("box", "pallet")


def test_a_fixed_vocabulary_that_lacks_most_labels_is_refused(blocks):
    names = Vocabulary(["person"], ["on"]), ()
    with pytest.raises(DataError, match="100% of the objects"):
        read_training_set(Recipe(sources=[TRAIN]), blocks, lambda *_: names)
