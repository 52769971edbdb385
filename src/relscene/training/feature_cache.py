"""A disk cache of frozen backbones' outputs for the fixed views of each image."""

import hashlib
import inspect
import logging
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.numpy import load_file
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from relscene.filesystem import get_cache_directory, hash_file, hash_value, write_atomically
from relscene.formats import image_bands, image_color
from relscene.formats.image import load_image
from relscene.inference.graphs import select_fields
from relscene.inference.preprocessing import resize_image
from relscene.inference.session import InferenceSession
from relscene.models.base import Architecture, Features
from relscene.models.trainable import Example
from relscene.progress import track_progress
from relscene.structures.predictions import ImageBatch
from relscene.training.collation import Array
from relscene.training.dataset import ImageLoader, create_data_loader
from relscene.training.distributed import DistributedContext
from relscene.training.recipe import Recipe
from relscene.training.transforms import Transform, get_fixed_view

log = logging.getLogger(__name__)

_PREPROCESSING_CODE = load_image, image_bands, image_color, resize_image, Transform
_FROZEN = "frozen outputs"  # the entry after the backbones'
_MAX_FREE_SPACE_FRACTION = 0.8
_MIN_HALF_PRECISION_SIZE = 16_384  # smaller tensors, such as boxes, stay in fp32


def _hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Hash the names, shapes and values of a state dict."""
    digest = hashlib.sha256(repr([(name, x.shape) for name, x in tensors.items()]).encode())
    for tensor in tensors.values():
        digest.update(tensor.detach().flatten().view(torch.uint8).numpy(force=True))
    return digest.hexdigest()


def _hash_module(module: nn.Module, settings: object, *code: Any) -> str:
    """Hash a module's structure, weights and source code, with ``settings`` and other ``code``."""
    items = {*code, *map(type, module.modules())}
    code_hashes = sorted({hash_file(Path(inspect.getfile(item))) for item in items})
    return hash_value((code_hashes, module, settings, _hash_tensors(module.state_dict())))


class FeatureCache:
    """A file's name hashes the image, the view, the precision with its int8 ranges, and the
    backbone's settings, weights and source code, so an entry cannot be stale.

    Each backbone has its own files, which all models with that backbone share. A model with a
    frozen submodule also has files of that submodule's outputs, which training reads instead.
    ``session``, if given, runs the backbones instead of torch.
    """

    def __init__(
        self,
        model: Architecture,
        image_loader: ImageLoader,
        session: InferenceSession | None,
        *,
        use_bf16: bool,
    ) -> None:
        self._directory, self._image_loader = get_cache_directory("features"), image_loader
        self._keys = {}
        for name, metadata in model.describe().backbones.items():
            backbone, precision = model.backbones[name], repr(use_bf16)
            if session:
                ranges = session.graphs[name].int8_ranges
                precision = repr(
                    (str(session.backend), None if ranges is None else ranges.tobytes())
                )
            settings: object = metadata, image_loader.decode_size, precision
            self._keys[name] = _hash_module(backbone, settings, *_PREPROCESSING_CODE)
        if name := model.frozen_module_name:
            settings = tuple(self._keys.values()), getattr(model.config, name)
            self._keys[_FROZEN] = _hash_module(model.get_submodule(name), settings, type(model))
        self._model, self._session, self._use_bf16 = model, session, use_bf16

    def __getstate__(self) -> dict[str, Any]:
        """A spawned data loader worker only reads entries, so it gets no model or session."""
        return {"_directory": self._directory, "_keys": self._keys}

    def read_features(self, example: Example, transform: Transform) -> dict[str, Array]:
        paths = self._get_paths(example, transform)
        return _read_files([paths[_FROZEN]] if _FROZEN in paths else paths.values())

    def fill(
        self, examples: Sequence[Example], recipe: Recipe, distributed: DistributedContext
    ) -> bool:
        """Compute the missing entries. Return False instead if they would not fit on the disk."""
        entries = {
            (example.image_hash, transform): (example, transform)
            for example in examples
            if example.image_path
            for index in range(1 if example.is_validation else recipe.view_count)
            for transform in [get_fixed_view(recipe, example.image_hash, index)]
        }
        missing = [view for view in entries.values() if self._find_missing_paths(*view)]
        free_bytes = shutil.disk_usage(self._directory).free
        distributed.gather([])  # no process writes before all have listed the missing entries
        views = distributed.shard_within_node(missing)
        options = {"batch_size": None, "collate_fn": partial(_load_view, self._image_loader)}
        loader = create_data_loader(views, recipe.worker_count, distributed.device, **options)
        contents = (
            self._compute_entries(images, *view, distributed.device)
            for view, images in zip(views, loader, strict=True)
        )
        first = next(contents, {})
        required_bytes = sum(map(len, first.values())) * len(missing)
        if not all(distributed.gather([required_bytes <= _MAX_FREE_SPACE_FRACTION * free_bytes])):
            log.warning(
                "Computing features on the fly: the cache needs %.1f GB; %s has %.1f GB free",
                *(required_bytes / 1e9, self._directory, free_bytes / 1e9),
            )
            return False
        if views:
            log.info(
                "Caching the features of %d views (%.0f MB)", len(missing), required_bytes / 1e6
            )
            for files in track_progress(chain([first], contents), "Caching features", len(views)):
                for path, content in files.items():
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_bytes(content)
        distributed.gather([])
        return True

    @torch.no_grad()
    def _compute_entries(
        self,
        images: ImageBatch[Tensor],
        example: Example,
        transform: Transform,
        device: torch.device,
    ) -> dict[Path, bytes]:
        """Return the contents of a view's missing files."""
        paths, contents = self._get_paths(example, transform), {}
        for name, *view in zip(self._model.backbones, *images, strict=True):
            if not paths[name].exists():
                contents[paths[name]] = _encode_entry(self._run_backbone(name, view, device))
        if (frozen_path := paths.pop(_FROZEN, None)) and not frozen_path.exists():
            entries = (load(contents.get(path) or path.read_bytes()) for path in paths.values())
            features = {k: x[None].to(device) for entry in entries for k, x in entry.items()}
            features = {k: x.float() if x.is_floating_point() else x for k, x in features.items()}
            outputs = self._model.compute_frozen_outputs(features, example)
            contents[frozen_path] = _encode_entry(outputs)
        return contents

    def _run_backbone(self, name: str, view: list[Tensor], device: torch.device) -> Features:
        if self._session:
            outputs = self._session.run_graph(name, {"pixels": view[0].numpy()})
            return {
                k: torch.from_numpy(x)
                for k, x in select_fields(f"features.{name}", outputs).items()
            }
        with torch.autocast(device.type, torch.bfloat16, enabled=self._use_bf16):
            features: Features = self._model.backbones[name](*(x.to(device) for x in view))
        return features

    def _get_paths(self, example: Example, transform: Transform) -> dict[str, Path]:
        stems = {
            k: hash_value((key, example.image_hash, transform)) for k, key in self._keys.items()
        }
        return {name: self._directory / f"{stem[:32]}.safetensors" for name, stem in stems.items()}

    def _find_missing_paths(self, example: Example, transform: Transform) -> dict[str, Path]:
        paths = self._get_paths(example, transform)
        return {name: path for name, path in paths.items() if not path.exists()}


def _read_files(paths: Iterable[Path]) -> dict[str, Array]:
    return {name: array for path in paths for name, array in load_file(path).items()}


def _encode_entry(features: Features) -> bytes:
    """Serialize the features of a batch of one image."""
    return save({name: _compress_tensor(tensor[0]) for name, tensor in features.items()})


def _load_view(image_loader: ImageLoader, view: tuple[Example, Transform]) -> object:
    """Return one view of an example as an ``ImageBatch`` of one image."""
    image = view[1].apply_to_image(image_loader.decode(view[0]))
    return tree_map(lambda array: torch.tensor(array[None]), image_loader.resize(image))


def _compress_tensor(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point():
        use_half = tensor.numel() >= _MIN_HALF_PRECISION_SIZE and tensor.half().isfinite().all()
        tensor = tensor.half() if use_half else tensor.float()
    return tensor.cpu().clone(memory_format=torch.contiguous_format)
