"""Size-limited text and JSON file I/O: UTF-8 or UTF-16, gzip-compressed if named ``.gz``."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from relscene.errors import DataError
from relscene.filesystem import write_atomically

MAX_LINE_LENGTH = 64 << 20  # characters
# Visual Genome's largest file is about a third of MAX_JSON_BYTES.
MAX_JSON_BYTES = 2 << 30
MAX_JSON_CONTAINERS = 50_000_000
# A gzip stream may expand to GZIP_ALLOWANCE_BYTES plus this multiple of its compressed size.
MAX_COMPRESSION_RATIO = 200
GZIP_ALLOWANCE_BYTES = 16 << 20
MAX_YAML_LENGTH = 1 << 20  # characters
PICKLE_SUFFIXES = (".pkl", ".pickle", ".pytorch", ".pt", ".pth", ".joblib")
# Protocols 2 to 5, or the first entry of the zip archive that torch.save writes.
_PICKLE_SIGNATURE = re.compile(
    rb"\x80[\x02-\x05]|(?P<zip>PK\x03\x04.{26,300}/data\.pkl)", re.DOTALL
)


class JsonLinesError(DataError):
    """A file expected to be one JSON document has more data after a complete first line."""


def get_format_suffix(path: Path) -> str:
    """Return the suffix that identifies the format: ``.jsonl`` for ``a.JSONL.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(path: Path, max_length: int = MAX_LINE_LENGTH) -> Iterator[str]:
    """Yield the lines of a text file with their original line terminators."""
    with open_text_input(path) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(max_length + 1), ""), 1):
            if len(line) > max_length:
                raise DataError(
                    f"{path}, line {line_number}: exceeds the limit of {max_length:,} characters"
                )
            # Concatenated files have a byte order mark at the start of each part.
            yield line.removeprefix("\ufeff")


def read_list(path: Path) -> list[str]:
    """Return one entry per line, without blank lines, ``#`` comments and enclosing quotes."""
    lines = (line.strip().strip('"') for line in read_lines(path))
    return [line for line in lines if line and line[0] != "#"]


def read_leading_text(path: Path) -> str:
    """Return the first 64 KiB of a text file, without leading whitespace."""
    with open_text_input(path) as file:
        return file.read(1 << 16).lstrip()


def read_yaml(path: Path) -> Any:
    """Parse YAML with every scalar as a string, so that a class named ``no`` stays a name."""
    import yaml  # slow to import

    class UniqueKeyLoader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:  # noqa: FBT001, FBT002
            return _build_unique_dict(self.construct_pairs(node, deep))

    with open_text_input(path) as file:
        text = file.read(MAX_YAML_LENGTH + 1)
    if len(text) > MAX_YAML_LENGTH:
        raise DataError(f"{path}: exceeds the limit of {MAX_YAML_LENGTH:,} characters of YAML")
    try:
        return yaml.load(text, UniqueKeyLoader)
    except (yaml.YAMLError, DataError, RecursionError, TypeError) as error:
        raise DataError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from error


def read_json(path: Path) -> Any:
    """Parse a file that contains one JSON document."""
    content, container_count = bytearray(), 0
    file_size = path.stat().st_size
    with _open_binary(path) as file:
        while chunk := file.read1(1 << 20):
            content += chunk
            container_count += chunk.count(b"{") + chunk.count(b"[")
            if max(file_size, len(content)) > MAX_JSON_BYTES:
                raise DataError(f"{path}: exceeds the limit of {MAX_JSON_BYTES:,} bytes of JSON")
            if container_count > MAX_JSON_CONTAINERS:
                raise DataError(
                    f"{path}: exceeds the limit of {MAX_JSON_CONTAINERS:,} JSON objects and arrays"
                )
        text = content.decode(json.detect_encoding(content), "surrogatepass")
        del content  # json.loads would hold both copies while it parses
        try:
            return parse_json(text)
        except DataError as error:
            if not isinstance(cause := error.__cause__, json.JSONDecodeError):
                raise DataError(f"{path}: {error}") from error
            parsed = cause.doc[: cause.pos].lstrip()
            is_one_line = "\n" in parsed and "\n" not in parsed.rstrip()
            error_type = JsonLinesError if cause.msg == "Extra data" and is_one_line else DataError
            raise error_type(f"{path}, line {cause.lineno}: {error}") from error


def parse_json(text: str) -> Any:
    """Parse JSON. A duplicate key is an error, because one of its values would be lost."""
    try:
        return json.loads(text, object_pairs_hook=_build_unique_dict)
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 20].strip()
        found = f"found {excerpt!r}" if excerpt else "at the end of the input"
        reason = error.msg.removesuffix(" at")
        raise DataError(f"not valid JSON at column {error.colno}: {reason}, {found}") from error
    except RecursionError as error:
        raise DataError("nested deeper than the limit of the JSON parser") from error
    except MemoryError:
        raise DataError("not enough memory to parse this JSON") from None
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"not valid JSON: {error}") from error


@contextmanager
def open_text_output(
    path: Path, encoding: str = "utf-8", *, overwrite: bool = True
) -> Iterator[TextIO]:
    """Open a text file that replaces ``path`` atomically when the block succeeds."""
    opener = gzip.open if _is_gzip_path(path) else open
    with (
        write_atomically(path, overwrite=overwrite) as temporary_path,
        opener(temporary_path, "wt", encoding=encoding, newline="") as file,
    ):
        try:
            yield file
        except UnicodeEncodeError as error:
            excerpt = error.object[max(error.start - 30, 0) : error.end + 30]
            raise DataError(f"{path}: {excerpt!r} is not Unicode; write a graph file") from error


class _BoundedGzipFile(gzip.GzipFile):
    """Enforces ``MAX_COMPRESSION_RATIO`` in ``read1``, which ``TextIOWrapper`` also calls."""

    _output_size = 0

    def read1(self, size: int = -1) -> bytes:
        chunk = super().read1(size)
        self._output_size += len(chunk)
        compressed: Any = self.fileobj
        excess_size = self._output_size - GZIP_ALLOWANCE_BYTES
        if compressed.seekable() and excess_size > MAX_COMPRESSION_RATIO * compressed.tell():
            raise DataError(
                f"{self.name}: exceeds the limit of {MAX_COMPRESSION_RATIO}:1 for the compression "
                "ratio; decompress it first"
            )
        return chunk


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise DataError(f"the key {key!r} appears twice in one object")
    return members


def _reject_pickle(path: Path, leading_bytes: bytes) -> None:
    match = _PICKLE_SIGNATURE.match(leading_bytes)
    if match or get_format_suffix(path) in PICKLE_SUFFIXES:
        kind = "a pickle written by torch.save" if match and match["zip"] else "a Python pickle"
        raise DataError(
            f"{path}: is {kind}. Loading a pickle can run arbitrary code, so relscene never does. "
            "If you trust it, load it in the environment that wrote it and save its arrays as "
            "JSON; then pass them to relscene.from_arrays and relscene.write_graphs "
            "(docs/other-tools.md lists the fields)"
        )


def _is_gzip_path(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text_input(path: Path) -> Iterator[TextIO]:
    """Open a text file. Decoding errors inside the block raise ``DataError``."""
    with _open_binary(path) as file:
        encoding = json.detect_encoding(file.peek(4)[:4])  # by the byte order mark, else UTF-8
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield text


@contextmanager
def _open_binary(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    try:
        with _BoundedGzipFile(path) if _is_gzip_path(path) else open(path, "rb") as file:
            _reject_pickle(path, file.peek(512))
            yield file
    except UnicodeDecodeError as error:
        excerpt = bytes(error.object[max(error.start - 20, 0) : error.start + 20])
        raise DataError(f"{path}: not UTF-8 text near {excerpt!r}; save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path}: corrupt, truncated or not a gzip file: {error}") from error
