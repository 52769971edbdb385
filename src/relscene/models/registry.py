"""The architectures that recipes and checkpoints can name, and their conversion to checkpoints.

Importing this module does not import torch. A ``kind`` is only ever a key into the built-in,
registered and installed architectures, so a checkpoint cannot name code to import.
"""

import inspect
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from pydantic import ValidationError

from relscene.checkpoints.format import Checkpoint, Tensors
from relscene.checkpoints.metadata import ModelCard
from relscene.errors import ModelError, UsageError, format_validation_error
from relscene.filesystem import hash_file, hash_value
from relscene.structures.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch import Tensor

    from relscene.models.base import Architecture

ENTRY_POINT_GROUP = "relscene.architectures"

# Config ``kind`` -> "module:class". A module is imported only when its architecture is used.
ARCHITECTURES = {
    "open-vocabulary": "relscene.models.open_vocabulary.model:OpenVocabularyModel",
    "two-stage": "relscene.models.two_stage:TwoStageModel",
    "one-stage": "relscene.models.one_stage.model:OneStageModel",
    "detector-one-stage": "relscene.models.one_stage.frozen_detector:DetectorOneStageModel",
    "proposal-one-stage": "relscene.models.one_stage.proposals:ProposalOneStageModel",
    "ssas": "relscene.models.ssas.model:SsasModel",
}
_registered_classes: dict[str, type[Architecture]] = {}


def register_architecture[T: Architecture](kind: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that makes an architecture available as ``kind`` in this process.

    It replaces an earlier registration or an entry point of that name, but no built-in kind.
    """
    if not isinstance(kind, str) or not kind:
        raise UsageError(f'kind must be a name, as in register_architecture("mine"), not {kind!r}')
    if kind in ARCHITECTURES:
        raise UsageError(f"kind {kind!r} is a built-in architecture; choose another name")

    def register_class(model_class: type[T]) -> type[T]:
        _registered_classes[kind] = _validate_class(model_class, f"kind {kind!r}")
        return model_class

    return register_class


def list_architectures() -> list[str]:
    """Return the built-in, registered and installed kinds, without importing any."""
    installed_kinds = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*ARCHITECTURES, *_registered_classes, *installed_kinds]))


def get_architecture(kind: object) -> type[Architecture]:
    """Return the model class of ``kind``, importing only the module that provides it."""
    if isinstance(kind, str):
        if kind in ARCHITECTURES:
            return _validate_class(resolve_name(ARCHITECTURES[kind]), f"kind {kind!r}")
        if model_class := _registered_classes.get(kind) or _load_entry_point(kind):
            return model_class
    raise ModelError(
        f"unknown model kind {kind!r:.80}; expected one of {', '.join(list_architectures())}. "
        f"Install the package that has it in the entry point group {ENTRY_POINT_GROUP}, "
        "or call relscene.nn.register_architecture first"
    )


def _load_entry_point(kind: str) -> type[Architecture] | None:
    matches = {each.value: each for each in entry_points(group=ENTRY_POINT_GROUP, name=kind)}
    if len(matches) > 1:
        raise ModelError(f"several packages provide kind {kind!r}: {', '.join(sorted(matches))}")
    for target, entry_point in matches.items():
        origin = f"entry point {kind} = {target}"
        try:
            model_class = entry_point.load()
        except Exception as error:  # an import can raise any type
            raise ModelError(f"cannot import {origin}: {error!r}") from error
        return _validate_class(model_class, origin)
    return None


def _validate_class(model_class: object, origin: str) -> type[Architecture]:
    from relscene.models.base import Architecture

    if not (isinstance(model_class, type) and issubclass(model_class, Architecture)):
        raise ModelError(f"{origin}: {model_class!r} is not a subclass of relscene.nn.Architecture")
    if missing_names := sorted(model_class.__abstractmethods__):
        raise ModelError(f"{origin}: {model_class.__name__} lacks {', '.join(missing_names)}")
    if not hasattr(model_class, "config_class"):
        raise ModelError(f"{origin}: {model_class.__name__} lacks config_class")
    return model_class


def hash_external_code(kind: str) -> str:
    """Hash the source files of an architecture's classes, or return "" for a built-in kind."""
    if kind in ARCHITECTURES:
        return ""
    classes = [each for each in get_architecture(kind).__mro__ if each is not object]
    try:
        return hash_value([hash_file(Path(inspect.getfile(each))) for each in classes])[:8]
    except OSError, TypeError:  # defined interactively, so no cached export is known to match
        return uuid4().hex[:8]


def build_model(config: Mapping[str, Any], vocabulary: Vocabulary) -> Architecture:
    """Build a model with random weights from a stored config, with no disk or network access."""
    model_class = get_architecture(config.get("kind", ""))
    return model_class(model_class.config_class.model_validate(config), vocabulary)


def load_model(checkpoint: Checkpoint) -> Architecture:
    """Return the checkpoint's model in fp32 and evaluation mode, with its pretrained weights."""
    import torch

    get_architecture(checkpoint.config.get("kind"))  # imports it outside the meta device
    state = {name: torch.tensor(tensor) for name, tensor in checkpoint.state_dict.items()}
    try:
        # The meta device checks the shapes before a corrupt config can allocate memory.
        with torch.device("meta"):
            _check_state(build_model(checkpoint.config, checkpoint.vocabulary), state)
        with torch.random.fork_rng(devices=[]):
            model = build_model(checkpoint.config, checkpoint.vocabulary)
        model.load_state_dict(state, strict=False)
    except ValidationError as error:
        problem = format_validation_error(error)
        raise ModelError(f"{checkpoint.origin} has an invalid config: {problem}") from error
    except ModelError as error:
        raise ModelError(f"{checkpoint.origin} does not match its model: {error}") from error
    model.load_pretrained()
    return model.eval()


def _check_state(model: Architecture, state: Mapping[str, Tensor]) -> None:
    try:
        result = model.load_state_dict(state, strict=False, assign=True)
    except RuntimeError as error:
        raise ModelError(str(error).splitlines()[1].strip()) from error
    prefixes = _get_pretrained_prefixes(model)
    for name in result.missing_keys:
        if not name.startswith(prefixes):
            raise ModelError(f"tensor {name!r} is missing")
    for name in result.unexpected_keys:
        raise ModelError(f"tensor {name!r} is not part of the model")


def _get_pretrained_prefixes(model: Architecture) -> tuple[str, ...]:
    return tuple(f"{name}." for name in model.get_pretrained_modules())


def create_checkpoint(
    model: Architecture,
    vocabulary: Vocabulary,
    card: ModelCard,
    extra_tensors: Tensors,
    attribute_names: tuple[str, ...] = (),
    state_dict: Mapping[str, Tensor] | None = None,
) -> Checkpoint:
    """Return a float16 checkpoint of ``model``, or of ``state_dict``, a snapshot of its weights."""
    prefixes = _get_pretrained_prefixes(model) + model.training_only_names
    tensors = {
        name: (tensor.half() if tensor.is_floating_point() else tensor).numpy(force=True)
        for name, tensor in (model.state_dict() if state_dict is None else state_dict).items()
        if not name.startswith(prefixes)
    }
    config = model.config.model_dump(mode="json")
    tensors |= extra_tensors
    return Checkpoint(config, model.describe(), vocabulary, card, tensors, attribute_names)
