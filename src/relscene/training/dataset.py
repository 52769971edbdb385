"""The torch ``Dataset`` of augmented samples, and its ``DataLoader``."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import AvifImagePlugin, Image
from torch.utils.data import DataLoader, Dataset

from relscene.checkpoints.metadata import ShortSideView, View
from relscene.errors import DataError
from relscene.formats.image import load_image
from relscene.inference.preprocessing import get_decode_size, resize_image
from relscene.models.trainable import Example, Sample, TargetBuilder, TrainingContext
from relscene.structures.graph import SceneGraph
from relscene.structures.predictions import ImageBatch, Targets
from relscene.structures.vocabulary import normalize_name
from relscene.training.collation import Array, Item, add_view_sizes
from relscene.training.recipe import Recipe
from relscene.training.sampler import SampleKey
from relscene.training.transforms import Transform, sample_transform

_MAX_WORKER_COUNT = 16

type FeatureReader = Callable[[Example, Transform], dict[str, Array]]


class ImageLoader:
    """Decodes examples' images and resizes them to a model's views."""

    def __init__(self, views: Sequence[View], recipe: Recipe) -> None:
        self._views, self._images = views, dict[str, Image.Image]()
        min_side = max([get_decode_size(views), recipe.min_decode_size, *recipe.short_sides])
        has_crops = recipe.view_count > 1 + recipe.horizontal_flip or recipe.crop_probability > 0
        self.decode_size = round(min_side / recipe.crop_scale[0]) if has_crops else min_side

    def preload(self, examples: Iterable[Example]) -> None:
        """Keep the decoded images in memory, where forked workers share them."""
        unique = {example.image_hash: example for example in examples if example.image_path}
        with ThreadPoolExecutor() as pool:
            self._images = dict(zip(unique, pool.map(self.decode, unique.values()), strict=True))

    def decode(self, example: Example) -> Image.Image:
        """Decode the bytes that ``example.image_hash`` identifies, or raise ``DataError``."""
        if example.image_hash in self._images:
            return self._images[example.image_hash]
        assert example.image_path is not None
        content = example.image_path.read_bytes()
        if hashlib.sha256(content).hexdigest() != example.image_hash:
            raise DataError(f"{example.image_path} changed during training; run the command again")
        return load_image(content, detail=self.decode_size).pixels

    def resize(self, image: Image.Image, short_side: int = 0) -> ImageBatch[Array]:
        """Return each view's pixels and size, without a batch axis."""
        views = [
            view.model_copy(update={"short_side": short_side})
            if short_side and isinstance(view, ShortSideView)
            else view
            for view in self._views
        ]
        return add_view_sizes(tuple(resize_image(image, view) for view in views))


class SceneGraphDataset(Dataset[Item]):
    """Maps a ``SampleKey`` to an augmented sample. Validation examples are not augmented.

    Without ``image_loader`` the samples have no inputs; with ``read_features``, cached features.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        recipe: Recipe,
        context: TrainingContext,
        image_loader: ImageLoader | None,
        read_features: FeatureReader | None = None,
        build_extras: TargetBuilder | None = None,
    ) -> None:
        self.examples, self._recipe, self._vocabulary = examples, recipe, context.vocabulary
        self._image_loader, self._read_features = image_loader, read_features
        self._build_extras = build_extras
        self._label_indices = {name: index for index, name in enumerate(context.label_names)}
        self._attribute_indices = {
            normalize_name(name): index for index, name in enumerate(context.attribute_names)
        }

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, key: SampleKey) -> Item:
        example, rng = self.examples[key.example_index], np.random.default_rng(key.entropy)
        image_hash = example.image_hash if self._image_loader else ""
        transform, short_side = Transform(), 0
        if not example.is_validation:
            transform = sample_transform(self._recipe, image_hash, rng)
            # Seeded by the step alone, so that a batch has one scale and needs little padding.
            step_rng = np.random.default_rng(key.entropy[:-1])
            short_side = int(step_rng.choice(self._recipe.short_sides or [0]))
        graph = transform.apply_to_graph(example.graph)
        is_known = np.array([label in self._label_indices for label in graph.labels], bool)
        graph = graph if is_known.all() else graph.keep_objects(is_known)
        extras = dict(self._build_extras(Sample(example, graph, rng))) if self._build_extras else {}
        targets = self._encode_targets(graph, example.source_index, extras)
        if not (image_hash and self._image_loader):
            return Item({}, targets)
        if self._read_features:
            return Item(self._read_features(example, transform), targets)
        image = transform.apply_to_image(self._image_loader.decode(example))
        return Item(self._image_loader.resize(image, short_side), targets)

    def _encode_targets(
        self, graph: SceneGraph, source_index: int, extras: dict[str, Array]
    ) -> Targets[Array]:
        attributes = np.full((len(graph.labels), max(map(len, graph.attributes), default=0)), -1)
        for row, names in zip(attributes, graph.attributes, strict=True):
            indices = map(self._attribute_indices.get, map(normalize_name, names))
            known = [index for index in indices if index is not None]
            row[: len(known)] = known
        predicate_indices = map(self._vocabulary.find_predicate, graph.predicates)
        relations = zip(graph.pairs.tolist(), predicate_indices, strict=True)
        triplets = [(*pair, index) for pair, index in relations if index is not None]
        scores = graph.object_scores
        return Targets(
            boxes=graph.boxes,
            label_indices=np.array([self._label_indices[name] for name in graph.labels], np.int64),
            attribute_indices=attributes,
            triplets=np.array(triplets, np.int64).reshape(-1, 3),
            source_indices=np.array(source_index, np.int64),
            object_scores=np.ones(len(graph.labels)) if scores is None else scores,
            extras=extras,
        )


def create_data_loader(
    dataset: Any, worker_count: int | None, device: torch.device, **options: Any
) -> DataLoader[Any]:
    """Create a loader; on CUDA with pinned memory and, by default, with worker processes."""
    # Other start methods would rerun the caller's script unless it has a __main__ guard.
    can_fork = sys.platform == "linux"
    if worker_count is None:
        worker_count = 0
        if can_fork and device.type == "cuda":
            cpu_count = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            worker_count = min(max(cpu_count - 1, 1), _MAX_WORKER_COUNT)
    if worker_count:
        options |= {"persistent_workers": True, "worker_init_fn": _initialize_worker}
        options |= {"multiprocessing_context": "fork" if can_fork else None}
    return DataLoader(
        dataset, num_workers=worker_count, pin_memory=device.type == "cuda", **options
    )


def _initialize_worker(worker_index: int) -> None:
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1  # the workers already occupy every core
