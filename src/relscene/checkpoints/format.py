"""The checkpoint format: one self-describing safetensors file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import JsonValue, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from relscene.checkpoints import version1
from relscene.checkpoints.metadata import ModelCard, ModelMetadata, StrictModel, TrainingData
from relscene.errors import DataError, ModelError, UsageError, format_validation_error
from relscene.filesystem import write_atomically
from relscene.structures.vocabulary import Vocabulary

__all__ = ["Checkpoint", "ModelCard", "TrainingData"]

VERSION = 2
SHIPPED = Path(__file__).parents[1] / "weights"
RUN_FILE = "model.safetensors"
RANGES_PREFIX, ADAPTER_PREFIX = "ranges.", "adapter."
BASE_LOG_PRIOR = f"{ADAPTER_PREFIX}base_log_prior"
# The other shipped checkpoints omit the tensors that they share with these.
BASE_MODELS = ("default", "easg-dense")
_FLOAT16_EXPONENT = 0x7C00  # all of these bits are set in infinity and NaN

type Tensors = Mapping[str, NDArray[Any]]


class _Header(StrictModel):
    config: dict[str, JsonValue]
    metadata: ModelMetadata
    objects: tuple[str, ...]
    predicates: tuple[str, ...]
    attributes: tuple[str, ...] = ()
    card: ModelCard
    borrowed: dict[str, str]  # tensor name -> hash of the equal tensor in a base model
    legacy_identities: dict[str, str]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model's config, names and weights. Frozen pretrained weights are named, not stored.

    ``tensors`` holds the model's state dict, ``log_prior`` (P,) with each predicate's log frequency
    relative to the commonest, and optionally ``ranges.BACKBONE`` for int8 inference. Those of a
    few-shot model are its ``base``'s, and ``adapter.NAME``.
    """

    config: Mapping[str, Any]  # as JSON; "kind" selects the architecture
    metadata: ModelMetadata
    vocabulary: Vocabulary
    card: ModelCard
    tensors: Tensors
    attribute_names: tuple[str, ...] = ()
    origin: str = "the checkpoint"
    # Content hash -> the identity that this content had in format version 1.
    legacy_identities: Mapping[str, str] | None = None

    @property
    def state_dict(self) -> dict[str, NDArray[Any]]:
        """The tensors that belong to the ``SceneGraphModel``."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if name != "log_prior" and not name.startswith((RANGES_PREFIX, ADAPTER_PREFIX))
        }

    @property
    def base(self) -> Checkpoint:
        """The model that few-shot training started from, or else this one."""
        if (base := self.metadata.base) is None:
            return self
        changes = {"base": None, "adapter": None, "default_threshold": base.default_threshold}
        tensors = {k: v for k, v in self.tensors.items() if not k.startswith(ADAPTER_PREFIX)}
        return replace(
            self,
            metadata=self.metadata.model_copy(update=changes),
            vocabulary=Vocabulary(base.objects, base.predicates),
            attribute_names=base.attributes,
            tensors=tensors | {"log_prior": self.tensors[BASE_LOG_PRIOR]},
        )

    @property
    def stages(self) -> tuple[str, ...]:
        """The names of the graphs that the model predicts. The last is the default."""
        return self.metadata.stages

    @cached_property
    def content_hash(self) -> str:
        """A hash of the config, names and tensors."""
        names = self.vocabulary.objects, self.vocabulary.predicates, self.attribute_names
        description = json.dumps([self.config, *names], sort_keys=True)
        return version1.hash_tensors(description, self.tensors)[:16]

    @property
    def identity(self) -> str:
        """The fingerprint that graph files and search indexes store for this model."""
        return (self.legacy_identities or {}).get(self.content_hash, self.content_hash)


def find_checkpoint(model: str | os.PathLike[str]) -> Path:
    """Return the file of a shipped name, a checkpoint path, or a run or export directory.

    A shipped name takes precedence over a path of that name; "./name" selects the path.
    """
    shipped_paths = list_shipped_models()
    if isinstance(model, str) and model in shipped_paths:
        return shipped_paths[model]
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / RUN_FILE).is_file():
            raise ModelError(f"{path} contains no {RUN_FILE}; has its training finished?")
        return path / RUN_FILE
    if not path.exists():
        raise UsageError(
            f"{model} is neither a checkpoint, a run or export directory nor a shipped model "
            f"({', '.join(shipped_paths)})"
        )
    return path


def list_shipped_models() -> dict[str, Path]:
    """Return the package's checkpoints by name, with "default" first."""
    paths = sorted(SHIPPED.glob("*.safetensors"), key=lambda path: (path.stem != "default", path))
    return {path.stem: path for path in paths}


def write_checkpoint(path: Path, checkpoint: Checkpoint, *, borrow: bool = False) -> None:
    """Write ``path`` atomically. ``borrow`` omits the tensors that a base model has."""
    base_tensors = _index_base_tensors() if borrow else {}
    borrowed = {
        name: tensor_hash
        for name, tensor in checkpoint.tensors.items()
        if borrow and (tensor_hash := _hash_tensor(tensor)) in base_tensors
    }
    header = _Header(
        config=dict(checkpoint.config),
        metadata=checkpoint.metadata,
        objects=checkpoint.vocabulary.objects,
        predicates=checkpoint.vocabulary.predicates,
        attributes=checkpoint.attribute_names,
        card=checkpoint.card,
        borrowed=borrowed,
        legacy_identities=dict(checkpoint.legacy_identities or {}),
    )
    # safetensors orders several metadata entries nondeterministically, so there is only one.
    entry = json.dumps({"version": VERSION} | header.model_dump(mode="json"))
    tensors = {
        name: np.asarray(tensor, order="C")
        for name, tensor in checkpoint.tensors.items()
        if name not in borrowed
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"relscene": entry}))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and validate a file of any version. The state dict is checked when a model loads it."""
    version, entry, tensors = _read_file(path)
    legacy_identity = None
    try:
        if version == 1:
            if borrowed_parts := entry.pop("borrowed", None):
                tensors |= version1.select_parts(
                    _read_shipped_tensors("easg-dense"), borrowed_parts
                )
            legacy_identity = version1.compute_identity(entry, tensors)
            entry, tensors = version1.migrate_checkpoint(entry, tensors)
        header = _Header.model_validate({"borrowed": {}, "legacy_identities": {}} | entry)
        vocabulary = Vocabulary(header.objects, header.predicates)
    except ValidationError as error:
        problem = format_validation_error(error)
        raise ModelError(f"{path} has invalid metadata: {problem}") from error
    except DataError as error:
        raise ModelError(f"{path}: {error}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} has invalid metadata: {error!r}") from error
    if header.borrowed:
        tensors |= _read_borrowed_tensors(path, header.borrowed)
    _validate_tensors(path, header, tensors)
    legacy_identities = dict(header.legacy_identities)
    checkpoint = Checkpoint(
        *(header.config, header.metadata, vocabulary, header.card, tensors, header.attributes),
        origin=str(path),
        legacy_identities=legacy_identities,
    )
    if legacy_identity:
        legacy_identities[checkpoint.content_hash] = legacy_identity
    return checkpoint


def _read_file(path: Path) -> tuple[int, dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the format version, the JSON header and the tensors."""
    try:
        with safe_open(path, "np") as file:
            try:
                entry = dict(json.loads((file.metadata() or {})["relscene"]))
                version = int(entry.pop("version"))
            except (KeyError, TypeError, ValueError) as error:
                message = f"{path} is a safetensors file but not a relscene checkpoint"
                raise ModelError(message) from error
            if not 1 <= version <= VERSION:
                raise ModelError(
                    f"{path} has checkpoint format version {version}, and this relscene reads up "
                    f"to version {VERSION}; upgrade relscene"
                )
            return version, entry, {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, TypeError) as error:
        raise ModelError(f"{path} is truncated, corrupt or not safetensors: {error}") from error


def _validate_tensors(path: Path, header: _Header, tensors: Tensors) -> None:
    """Check that all values are finite, and check the tensors that inference reads directly."""
    tables = filter(None, (header.metadata.matching_table, header.metadata.input_table))
    row_counts = {table.tensor_name: len(header.objects) for table in tables}
    row_counts |= {name: 2 for name in tensors if name.startswith(RANGES_PREFIX)}
    if header.metadata.base:
        row_counts[BASE_LOG_PRIOR] = len(header.metadata.base.predicates)
    for name, row_count in (row_counts | {"log_prior": len(header.predicates)}).items():
        if name not in tensors:
            raise ModelError(f"{path}: tensor {name!r} is missing")
        if (shape := tensors[name].shape)[:1] != (row_count,):
            raise ModelError(
                f"{path}: tensor {name!r} has shape {shape}; expected {row_count} rows"
            )
    for name, tensor in tensors.items():
        if not _is_finite(tensor):
            raise ModelError(f"{path} is corrupt: tensor {name!r} is not finite")


def _is_finite(tensor: NDArray[Any]) -> bool:
    if tensor.dtype == np.float16:  # np.isfinite is not vectorized for this type
        return bool((tensor.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) < _FLOAT16_EXPONENT)
    return bool(np.isfinite(tensor).all())


def _hash_tensor(tensor: NDArray[Any]) -> str:
    return version1.hash_tensors("", {"": tensor})[:16]


def _read_shipped_tensors(name: str) -> dict[str, NDArray[Any]]:
    return _read_file(SHIPPED / f"{name}.safetensors")[2]


def _read_borrowed_tensors(path: Path, hashes: Mapping[str, str]) -> dict[str, NDArray[Any]]:
    """Return the base models' tensor for each name in ``hashes``."""
    base_tensors = {}
    # Most tensors keep their names, which avoids reading and hashing all the others.
    for model_name in BASE_MODELS:
        with safe_open(SHIPPED / f"{model_name}.safetensors", "np") as file:
            for name in hashes.keys() & file.keys():
                if hashes[name] not in base_tensors:
                    tensor = file.get_tensor(name)
                    base_tensors[_hash_tensor(tensor)] = tensor
    if not base_tensors.keys() >= set(hashes.values()):
        base_tensors = _index_base_tensors()
    if not base_tensors.keys() >= set(hashes.values()):
        raise ModelError(f"{path}: {version1.BASE_MISMATCH_MESSAGE}")
    return {name: base_tensors[tensor_hash] for name, tensor_hash in hashes.items()}


def _index_base_tensors() -> dict[str, NDArray[Any]]:
    tensors = (tensor for name in BASE_MODELS for tensor in _read_shipped_tensors(name).values())
    return {_hash_tensor(tensor): tensor for tensor in tensors}
