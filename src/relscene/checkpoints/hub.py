"""Pretrained models on the Hugging Face hub, stored in the hub client's cache layout."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from relscene.errors import ModelError, UsageError
from relscene.filesystem import write_atomically

if TYPE_CHECKING:
    from relscene.checkpoints.download import HubClient

DIRECTORY_VARIABLE = "RELSCENE_PRETRAINED"
WEIGHTS_FILE = "model.safetensors"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_REVISION = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Pretrained:
    """A hub repository at a revision.

    With ``prefix``, only the tensors whose names start with it are downloaded. They must form one
    contiguous byte range of the weights file, whose hash is ``sha256``.
    """

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    name: str
    revision: str
    prefix: str = ""
    sha256: str = ""

    def __post_init__(self) -> None:
        # Both become path components, and may come from an untrusted checkpoint.
        if not HUB_NAME.fullmatch(self.name) or not _REVISION.fullmatch(self.revision):
            raise UsageError(
                f"'{self.name}@{self.revision}' is not a hub name such as facebook/detr-resnet-50"
            )
        if not re.fullmatch(r"[\w.]*", self.prefix):
            raise UsageError(f"invalid tensor name prefix {self.prefix!r}")

    @classmethod
    def resolve_name(cls, name: str) -> Pretrained:
        """Parse "owner/model" or "owner/model@revision", and pin it to its commit."""
        name, _, revision = name.partition("@")
        source = cls(name, revision or "main")
        directory = source.fetch_directory("config.json")
        is_snapshot = directory.parent.name == "snapshots"
        return replace(source, revision=directory.name) if is_snapshot else source

    def fetch_directory(self, *filenames: str) -> Path:
        """Return a directory with ``filenames``, all of one commit; download missing ones."""
        if directory := self._find_directory(*filenames):
            return directory
        with self._connect(*filenames) as client:
            commit = self._read_commit() or client.resolve_commit(filenames[0])
            directory = self._get_repository_directory() / "snapshots" / commit
            for filename in filenames:
                if not (directory / filename).is_file():
                    client.download_file(commit, directory / filename)
        if commit != self.revision:
            with write_atomically(directory.parents[1] / "refs" / self.revision) as path:
                path.write_text(commit)
        return directory

    def fetch_weights(self) -> Path:
        """Return a safetensors file that has at least the tensors under ``prefix``."""
        if not self.prefix or self._find_directory(WEIGHTS_FILE):
            return self.fetch_directory(WEIGHTS_FILE) / WEIGHTS_FILE
        filename = f"model.{self.prefix.rstrip('.')}.safetensors"
        if directory := self._find_directory(filename):
            return directory / filename
        path = self._get_repository_directory() / "snapshots" / self.revision / filename
        with self._connect(WEIGHTS_FILE) as client:
            client.download_tensors(WEIGHTS_FILE, self.prefix, self.sha256, path)
        return path

    def read_weights(self) -> dict[str, NDArray[Any]]:
        """Return the tensors under ``prefix`` by their full names, as copy-on-write memory maps."""
        path = self.fetch_weights()
        try:
            safe_open(path, "np")  # validates the header against the file size
        except SafetensorError as error:
            raise ModelError(f"{path} is corrupt ({error}); delete it to fetch it again") from error
        content = np.memmap(path, mode="c")
        data_offset = 8 + int(content[:8].view("<u8")[0])
        data, tensors = np.asarray(content[data_offset:]), {}
        for name, entry in json.loads(content[8:data_offset].tobytes()).items():
            if name.startswith(self.prefix) and entry.get("dtype") in _DTYPES:
                tensor = data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
                tensors[name] = tensor.reshape(entry["shape"])
        return tensors

    def format_download_command(self, *filenames: str) -> str:
        """Return the shell command that fills a ``RELSCENE_PRETRAINED`` directory named DIR."""
        options = f"--revision {self.revision} --local-dir DIR/{self.name}"
        filenames = tuple(dict.fromkeys(("config.json", *filenames)))
        return f"hf download {self.name} {' '.join(filenames)} {options}"

    def _connect(self, *filenames: str) -> HubClient:
        from relscene.checkpoints.download import HubClient  # the HTTP library is slow to import

        command = self.format_download_command(*filenames)
        return HubClient(self.name, self.revision, get_hub_home(), command)

    def _find_directory(self, *filenames: str) -> Path | None:
        directories = []
        if root := os.environ.get(DIRECTORY_VARIABLE):
            directories.append(Path(root, self.name).expanduser())
        if commit := self._read_commit():
            directories.append(self._get_repository_directory() / "snapshots" / commit)
        complete = (d for d in directories if all((d / name).is_file() for name in filenames))
        return next(complete, None)

    def _read_commit(self) -> str | None:
        if _COMMIT.fullmatch(self.revision):
            return self.revision
        path = self._get_repository_directory() / "refs" / self.revision
        return path.read_text().strip() if path.is_file() else None

    def _get_repository_directory(self) -> Path:
        root = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
        cache_directory = Path(root).expanduser() if root else get_hub_home() / "hub"
        return cache_directory / f"models--{self.name.replace('/', '--')}"


_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "BOOL": "?"}

MINILM = Pretrained(
    "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
)


def get_hub_home() -> Path:
    """Return the hub client's directory, which contains its cache and its saved token."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HOME") or default).expanduser()
