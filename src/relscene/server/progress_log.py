"""The labeling state that is not training data, stored as an append-only JSON Lines file."""

import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from relscene.formats.graph_file import read_numbered_lines
from relscene.server.corrections import GRAPH_FILE_NAME

logger = logging.getLogger(__name__)

PROGRESS_FILE_NAME = ".progress.jsonl"  # hidden, or readers would load it as a second split

type NamesByParameter = dict[str, list[str]]  # such as {"object_names": ["worker"]}


@dataclass(slots=True)
class ImageState:
    """What is known about one image file."""

    visited_at: int = 0  # when it was first displayed, in nanoseconds, or 0
    file_stamp: tuple[int, int] | None = None  # its size and modification time
    image_id: str | None = None  # its content hash at ``file_stamp``
    is_skipped: bool = False
    draft: dict[str, Any] | None = None  # the edited graph of a skipped image

    def discard_if_modified(self, file_stat: os.stat_result) -> None:
        """Discard ``image_id`` if the file's size or modification time has changed."""
        if self.file_stamp != (file_stamp := (file_stat.st_size, file_stat.st_mtime_ns)):
            self.file_stamp, self.image_id = file_stamp, None


_STATE_ADAPTER, _NAMES_ADAPTER = TypeAdapter(ImageState), TypeAdapter(dict[str, list[str]])


class ProgressLog:
    """The last record of each image wins. Records of other directories are ignored."""

    def __init__(self, output_directory: Path, directory_name: str) -> None:
        self._path, self._directory_name = output_directory / PROGRESS_FILE_NAME, directory_name
        self.name_lists: NamesByParameter = {}

    def read_states(self) -> dict[str, ImageState]:
        """Return the state of each image by its name, and load ``name_lists``."""
        states = {}
        for line_number, line in read_numbered_lines(self._path) if self._path.exists() else ():
            try:
                record = json.loads(line)
                if "name_lists" in record:
                    self.name_lists = _NAMES_ADAPTER.validate_python(record["name_lists"])
                elif record["directory"] == self._directory_name:
                    states[record["name"]] = _STATE_ADAPTER.validate_python(record)
            except ValueError, KeyError, TypeError:
                logger.warning("%s, line %d is malformed and is ignored", self._path, line_number)
        return states

    def append_state(self, name: str, state: ImageState) -> None:
        """Record the state of the image called ``name``."""
        fields = _STATE_ADAPTER.dump_python(state, exclude_defaults=True)
        self._append_record({"directory": self._directory_name, "name": name} | fields)

    def append_name_lists(self, name_lists: NamesByParameter) -> None:
        """Record the name lists, which apply to every directory of the data set."""
        self._append_record({"name_lists": name_lists})
        self.name_lists = name_lists

    def _append_record(self, record: dict[str, Any]) -> None:
        with self._path.open("ab") as file:
            with suppress(FileNotFoundError, PermissionError):  # no graph yet, or no modes (FAT)
                shutil.copymode(self._path.with_name(GRAPH_FILE_NAME), self._path)
            # The leading newline terminates a record that an interruption has truncated.
            file.write(b"\n" + json.dumps(record, separators=(",", ":")).encode())
