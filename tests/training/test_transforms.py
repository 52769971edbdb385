"""Boxes and predicates follow the pixels through crops and flips."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from relscene import SceneGraph
from relscene.checkpoints.metadata import SquareView
from relscene.training.dataset import ImageLoader
from relscene.training.recipe import Recipe
from relscene.training.transforms import Transform, get_fixed_view, sample_transform


@given(st.integers(0, 2**32), st.sampled_from([0, 6]))
def test_a_box_follows_its_pixels(seed, view_count):
    recipe = Recipe(view_count=view_count, crop_probability=0.8)
    transform = sample_transform(recipe, f"{seed:016x}", np.random.default_rng(seed))
    image = Image.new("L", (400, 200))
    image.paste(255, (120, 80, 200, 140))
    graph = transform.apply_to_graph(SceneGraph(["block"], [[0.3, 0.4, 0.5, 0.7]]))
    image = transform.apply_to_image(image)
    assert np.allclose(graph.boxes[0] * (image.size * 2), image.getbbox(), atol=1.5)


def test_a_flip_swaps_left_and_right_and_a_crop_drops_hidden_objects():
    boxes = [[0, 0, 0.2, 1], [0.5, 0, 0.6, 1], [0.8, 0, 0.9, 1]]
    graph = SceneGraph(list("abc"), boxes, [[0, 1], [1, 2]], ["near", "on the left of"])
    graph = Transform((0.5, 0, 1, 1), is_flipped=True).apply_to_graph(graph)
    assert graph.labels == ("b", "c") and graph.pairs.tolist() == [[0, 1]]
    assert graph.predicates == ("on the right of",)


def test_images_are_decoded_larger_only_if_a_view_is_a_crop():
    def get_decode_size(**settings):
        return ImageLoader([SquareView(side=48)], Recipe(view_count=2, **settings)).decode_size

    assert (get_decode_size(), get_decode_size(horizontal_flip=False)) == (60, 100)


def test_horizontal_flip_false_applies_to_fixed_views():
    views = [get_fixed_view(Recipe(horizontal_flip=False), "ab" * 32, index) for index in range(4)]
    assert len(set(views)) == 4 and not any(view.is_flipped for view in views)
