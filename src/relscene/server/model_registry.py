"""The served models. A request selects one by name and can never supply a path."""

import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from fastapi import HTTPException

from relscene.checkpoints.format import RUN_FILE, find_checkpoint, list_shipped_models
from relscene.errors import UsageError
from relscene.inference.model import Model, load
from relscene.markup import escape_control_characters

MAX_LOADED_MODELS = 3


class ModelRegistry:
    """Loads models lazily into an LRU cache. The first name is the default."""

    def __init__(self, loaders: Mapping[str, Callable[[], Model]]) -> None:
        self.names, self._loaders = list(loaders), loaders
        self._load_cached_model = lru_cache(MAX_LOADED_MODELS)(self._load_model)
        self._lock = threading.Lock()  # concurrent requests must not load a model twice

    def get_model(self, name: str | None = None) -> Model:
        """Return the model called ``name``, or the default model."""
        if name is not None and name not in self.names:
            raise HTTPException(404, f"no model is named {name!r}; use {', '.join(self.names)}")
        with self._lock:
            return self._load_cached_model(name or self.names[0])

    def _load_model(self, name: str) -> Model:
        if self._load_cached_model.cache_info().currsize == MAX_LOADED_MODELS:
            gc.collect()  # the native memory of an evicted model does not trigger a collection
        return self._loaders[name]()


def create_model_registry(models: Sequence[str] = (), **options: Any) -> ModelRegistry:
    """Register ``models``, or all shipped models. ``options`` are passed to ``relscene.load``."""
    paths: dict[str, Path] = {}
    for model in models or sorted(list_shipped_models(), key=lambda name: name != "default"):
        path = find_checkpoint(model).absolute()
        name = escape_control_characters(
            path.resolve().parent.name if path.name == RUN_FILE else path.stem
        )
        if paths.setdefault(name, path) != path:
            raise UsageError(f"{paths[name]} and {path} would both be named {name}; rename one")
    return ModelRegistry({name: partial(load, path, **options) for name, path in paths.items()})
