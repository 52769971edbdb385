"""The destination and format of the results of ``relscene predict``."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TextIO

from relscene.cli.options import check_not_input
from relscene.errors import UsageError
from relscene.filesystem import check_output_path
from relscene.formats.files import get_format_suffix, open_text_output

OutputFormat = Literal[
    "text", "jsonl", "prompt", "csv", "coco", "graphml", "dot", "svg", "html", "label-studio"
]

_FORMAT_BY_SUFFIX: dict[str, OutputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".txt": "text",
    ".prompt": "prompt",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "coco",
    ".graphml": "graphml",
    ".dot": "dot",
    ".gv": "dot",
    ".svg": "svg",
    ".html": "html",
    ".htm": "html",
}


class OutputTarget:
    """The file of ``--out``, or stdout if ``path`` is None."""

    def __init__(self, path: Path | None, format: OutputFormat | None, *, overwrite: bool) -> None:
        if path:
            check_output_path(path, overwrite=True, option="--out")
        format = format or (_FORMAT_BY_SUFFIX.get(get_format_suffix(path)) if path else "text")
        if not format:
            suffixes = ", ".join(_FORMAT_BY_SUFFIX)
            raise UsageError(f"--out {path}: use a name that ends in {suffixes}, or give --format")
        if format == "label-studio":
            from relscene.formats.label_studio_file import check_label_studio_output

            check_label_studio_output(path, overwrite=overwrite)
        self.path, self.format, self.overwrite = path, format, overwrite
        # For a terminal, sys.stdout is read at write time, because the progress bar replaces it.
        self._pipe = None if sys.stdout.isatty() else sys.stdout

    @property
    def is_terminal(self) -> bool:
        return not (self.path or self._pipe)

    def check_conflicts(self, input_paths: Iterable[Path], *, is_resumable: bool) -> None:
        """Reject an output file that is an input, or that exists and may not be modified."""
        if self.path and self.path.exists():
            check_not_input("--out", self.path, input_paths)
            check_output_path(self.path, overwrite=self.overwrite or is_resumable, option="--out")

    @contextmanager
    def open_stream(self) -> Iterator[TextIO]:
        """Yield a text stream. A file is written atomically."""
        if self.path:
            from relscene.formats.csv_file import ENCODING

            encoding = ENCODING if self.format == "csv" else "utf-8"
            with open_text_output(self.path, encoding, overwrite=self.overwrite) as file:
                yield file
            return
        if self.format != "text" and isinstance(self._pipe, io.TextIOWrapper):
            self._pipe.reconfigure(encoding="utf-8", newline="")  # independent of the locale
        yield self._pipe or sys.stdout
