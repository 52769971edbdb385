"""A user's list of object, predicate or attribute names: inline text, or a text or JSON file."""

import os
import re
import reprlib
from pathlib import Path
from typing import Any

from relscene.errors import DataError
from relscene.formats.files import get_format_suffix, parse_json, read_lines
from relscene.structures.vocabulary import normalize_name

NAME_KEYS = ("object_names", "predicate_names", "attribute_names")  # keywords of relscene.load
MAX_NAME_COUNT, MAX_NAME_LENGTH = 10_000, 200

_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,5}\s*(,|$)", re.IGNORECASE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_COMMA = re.compile("[,\uff0c]")
_EXPECTED_FORMAT = "expected one name per line, or a JSON list"


def read_name_list(argument: str) -> tuple[str, ...]:
    """Return the names of a command line argument: a file if one exists, else inline text."""
    path = Path(os.path.expanduser(argument))
    if os.path.exists(path) and not path.is_dir():  # a directory is often named after a class
        text = "".join(read_lines(path))
        try:
            return _parse_file_content(text, get_format_suffix(path))
        except DataError as error:
            raise DataError(f"{path}: {error}") from error
    has_separator = re.search(r"[/\\]", argument) and "," not in argument
    if not _is_json(argument) and (has_separator or _FILE_SUFFIX.search(argument)):
        raise DataError(f'no such file: {argument}; if it is a name, pass a JSON list: ["name"]')
    return parse_name_list(argument)


def parse_name_list(text: str) -> tuple[str, ...]:
    """Parse a JSON list, comma-separated names, or one name per line. No file is read."""
    if _is_json(text):
        return _validate_names(parse_json(text))
    items = _split_lines(text)
    if len(items) == 1:
        if ";" in items[0]:
            raise DataError(f"separate names by commas, not semicolons: {reprlib.repr(items[0])}")
        items = _COMMA.split(items[0])
    return _validate_names([name for item in items if (name := _remove_quotes(item))])


def _parse_file_content(text: str, suffix: str) -> tuple[str, ...]:
    if suffix == ".json":
        return _validate_names(parse_json(text))
    if suffix in (".yaml", ".yml", ".toml", ".xml", ".rtf"):
        raise DataError(f"{suffix} is not supported; {_EXPECTED_FORMAT}")
    if suffix in (".csv", ".tsv") and len(_split_lines(text)) > 1:
        # A header row or an ID column would silently become names.
        raise DataError(f"a table may have a header; save its names as .txt, {_EXPECTED_FORMAT}")
    return parse_name_list(text)


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _split_lines(text: str) -> list[str]:
    """Return the lines without blank ones, ``#`` comments and trailing commas."""
    lines = (line.strip().rstrip(",") for line in text.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _remove_quotes(item: str) -> str:
    item = item.strip()
    return item[1:-1] if len(item) > 1 and item[0] == item[-1] and item[0] in "\"'" else item


def _validate_names(names: Any) -> tuple[str, ...]:
    if not isinstance(names, list):
        raise DataError(f"expected a JSON list of names, found {reprlib.repr(names)}")
    if not names:
        raise DataError("the list is empty")
    if len(names) > MAX_NAME_COUNT:
        raise DataError(f"{len(names):,} names exceed the limit of {MAX_NAME_COUNT:,}")
    first_numbers: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        location = f"name {number} ({reprlib.repr(name)})"
        if not isinstance(name, str) or not normalize_name(name):
            raise DataError(f"{location} must be a non-empty string")
        if len(name) > MAX_NAME_LENGTH:
            raise DataError(f"{location} exceeds the limit of {MAX_NAME_LENGTH} characters")
        if _CONTROL_CHARACTER.search(name):
            raise DataError(f"{location} contains a tab, a control character or invalid Unicode")
        if (first := first_numbers.setdefault(normalize_name(name), number)) != number:
            raise DataError(f"{location} duplicates name {first} ({names[first - 1]!r})")
    return tuple(names)
