"""Augmentation that transforms an image and its graph together: a crop, then a horizontal flip."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from relscene.structures import boxes as box_ops
from relscene.structures.graph import SceneGraph
from relscene.structures.vocabulary import flip_predicate
from relscene.training.recipe import Recipe

_MIN_VISIBLE_FRACTION = 0.25
_FULL_WINDOW = (0.0, 0.0, 1.0, 1.0)


class Transform(NamedTuple):
    """A crop window in normalized xyxy coordinates, and whether to flip the crop."""

    window: tuple[float, float, float, float] = _FULL_WINDOW
    is_flipped: bool = False

    def apply_to_image(self, image: Image.Image) -> Image.Image:
        if self.window != _FULL_WINDOW:
            left, top, right, bottom = np.multiply(self.window, image.size * 2).tolist()
            image = image.crop((int(left), int(top), math.ceil(right), math.ceil(bottom)))
        return ImageOps.mirror(image) if self.is_flipped else image

    def apply_to_graph(self, graph: SceneGraph) -> SceneGraph:
        """Transform normalized boxes, drop hidden objects and swap left and right in predicates."""
        if self.window != _FULL_WINDOW:
            window = np.array(self.window)
            visible = box_ops.containment_matrix(graph.boxes, window[None])[:, 0]
            boxes = (graph.boxes - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
            graph = graph.replace(boxes=boxes.clip(0, 1))
            graph = graph.keep_objects(visible >= _MIN_VISIBLE_FRACTION)
        if self.is_flipped:
            boxes = box_ops.flip_horizontally(graph.boxes, 1)
            graph = graph.replace(boxes=boxes, predicates=map(flip_predicate, graph.predicates))
        return graph


def get_fixed_view(recipe: Recipe, image_hash: str, view_index: int) -> Transform:
    """Return a cacheable view: the image, its flip, then crops seeded by its hash."""
    is_flipped = recipe.horizontal_flip and view_index % 2 == 1
    if view_index == 0 or (view_index == 1 and is_flipped):
        return Transform(is_flipped=is_flipped)
    rng = np.random.default_rng([int(image_hash[:16], 16), view_index])
    return Transform(_sample_window(recipe, rng), is_flipped)


def sample_transform(recipe: Recipe, image_hash: str, rng: np.random.Generator) -> Transform:
    """Draw the transform of one sample. A graph without an image is never cropped."""
    if recipe.view_count and image_hash:
        return get_fixed_view(recipe, image_hash, int(rng.integers(recipe.view_count)))
    is_flipped = recipe.horizontal_flip and rng.random() < 0.5
    is_cropped = image_hash and rng.random() < recipe.crop_probability
    return Transform(_sample_window(recipe, rng) if is_cropped else _FULL_WINDOW, is_flipped)


def _sample_window(recipe: Recipe, rng: np.random.Generator) -> tuple[float, float, float, float]:
    size = rng.uniform(*recipe.crop_scale, 2)
    origin = rng.uniform(0, 1 - size)
    left, top, right, bottom = np.concatenate([origin, origin + size]).round(3).tolist()
    return left, top, right, bottom
