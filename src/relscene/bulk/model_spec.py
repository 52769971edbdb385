"""The construction arguments of a model as one picklable value."""

import os
from dataclasses import dataclass, fields
from typing import Any, Self

from relscene.checkpoints.format import Checkpoint, find_checkpoint, read_checkpoint
from relscene.filesystem import hash_value
from relscene.formats.name_list import NAME_KEYS
from relscene.inference.backends import RuntimeOptions
from relscene.inference.external_detector import get_detector_fingerprint
from relscene.inference.model import Model
from relscene.structures.vocabulary import Vocabulary

# Stored fingerprints encode these in fixed positions, which differ between graph files and indexes.
_POSITIONAL_FINGERPRINT_OPTIONS = ("logit_adjust", "stage", "detector")


@dataclass(frozen=True)
class ModelSpec:
    """Everything needed to construct a ``Model``, in this process or on a Ray worker."""

    checkpoint: Checkpoint
    runtime_options: RuntimeOptions
    model_options: dict[str, Any]  # keyword arguments of ``Model``; none is None

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Read the checkpoint. The arguments are those of ``relscene.load``."""
        options = {name: value for name, value in options.items() if value is not None}
        # Equivalent arguments must have equal fingerprints. ``Model`` rejects a string of names.
        if not options.get("generic_person"):
            options.pop("generic_person", None)
        for key in options.keys() & NAME_KEYS:
            if not isinstance(options[key], str):
                options[key] = tuple(options[key])
        runtime_names = {field.name for field in fields(RuntimeOptions)} & options.keys()
        runtime_values = {name: options.pop(name) for name in runtime_names}
        runtime_values["device"] = str(runtime_values.get("device", "auto"))  # or a torch.device
        runtime_options = RuntimeOptions(**runtime_values)
        return cls(read_checkpoint(find_checkpoint(model)), runtime_options, options)

    @property
    def logit_adjust(self) -> float:
        return float(self.model_options.get("logit_adjust", 0))

    @property
    def vocabulary(self) -> Vocabulary:
        """The model's names without loading it. An external detector's names are not included."""
        return Vocabulary(
            self.model_options.get("object_names", self.checkpoint.vocabulary.objects),
            self.model_options.get("predicate_names", self.checkpoint.vocabulary.predicates),
        )

    def load_model(self) -> Model:
        return Model(self.checkpoint, self.runtime_options, **self.model_options)

    def compute_fingerprint(self, *settings: object) -> str:
        """Return an identifier of the weights, ``settings`` and every further model option.

        Graph files and search indexes store it, so its value must not change. Options are hashed
        by ``repr``: pass values, not the paths of files that hold them.
        """
        further_options = sorted(
            (name, value)
            for name, value in self.model_options.items()
            if name not in _POSITIONAL_FINGERPRINT_OPTIONS
        )
        fingerprint = f"{self.checkpoint.identity}-{hash_value((*settings, *further_options))[:8]}"
        if (detector := self.model_options.get("detector")) is not None:
            fingerprint += f"-{get_detector_fingerprint(detector)[:8]}"
        return fingerprint
