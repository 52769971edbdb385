"""A shipped model's backbone outputs, from the feature cache that the shipped recipes share."""

from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from relscene import SceneGraph
from relscene.checkpoints.format import find_checkpoint, read_checkpoint
from relscene.filesystem import hash_file
from relscene.inference.backends import RuntimeOptions
from relscene.models.base import Features
from relscene.models.registry import load_model
from relscene.models.trainable import Example
from relscene.progress import track_progress
from relscene.training.dataset import ImageLoader
from relscene.training.distributed import DistributedContext
from relscene.training.feature_cache import FeatureCache
from relscene.training.recipe_loader import read_recipe
from relscene.training.sessions import open_openvino_session
from relscene.training.transforms import Transform

BATCH_SIZE = 4


def iterate_feature_batches(
    image_paths: Sequence[Path], model: str = "default"
) -> Iterator[Features]:
    """Yield the images' features in batches, after computing those that the cache lacks."""
    checkpoint, recipe = read_checkpoint(find_checkpoint(model)), read_recipe(model)
    loader = ImageLoader([each.view for each in checkpoint.metadata.backbones.values()], recipe)
    session = open_openvino_session(checkpoint, torch.get_num_threads())
    cache = FeatureCache(load_model(checkpoint), loader, session, use_bf16=False)
    examples = [
        Example(SceneGraph(), 0, image_path=p, image_hash=hash_file(p)) for p in image_paths
    ]
    if not cache.fill(examples, recipe, DistributedContext(RuntimeOptions("cpu"))):
        raise SystemExit("the feature cache does not fit on the disk; set RELSCENE_CACHE")
    for batch in track_progress(list(batched(examples, BATCH_SIZE, strict=False)), "Labeling"):
        rows = [cache.read_features(example, Transform()) for example in batch]
        yield {
            name: torch.from_numpy(np.stack([row[name] for row in rows])).float()
            for name in rows[0]
        }
