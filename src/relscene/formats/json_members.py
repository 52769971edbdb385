"""Incremental reading of a JSON object whose values are objects, in bounded memory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relscene.errors import DataError
from relscene.formats.files import open_text_input
from relscene.formats.graph_file import parse_line

MAX_MEMBER_LENGTH = 256 << 20  # characters


def read_json_members(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each key and value. Braces inside strings must be balanced."""
    keys: set[str] = set()
    texts, separator = _split_members(path), "{"
    for text in texts:
        if text == "}" and keys:
            if (extra_text := next(texts)) or next(texts, ""):
                raise DataError(f"{path}: not valid JSON: {extra_text[:20]!r} follows its end")
            return
        location = f"{path}, entry {len(keys) + 1}"
        if not (text.startswith(separator) and text.endswith("}")):
            raise DataError(f"{location}: truncated or not valid JSON, near {text[:20]!r}")
        try:
            members = parse_line(f"{{{text[1:]}}}")
        except DataError as error:
            raise DataError(f"{location}: {error}") from error
        if repeated_keys := keys & members.keys():
            raise DataError(f"{location}: the key {min(repeated_keys)!r} appears twice")
        keys.update(members)
        separator = ","
        yield from members.items()


def _split_members(path: Path) -> Iterator[str]:
    """Yield the text up to each brace that closes a top-level value, and then the remainder."""
    parts: list[str] = []
    depth = length = 0
    with open_text_input(path) as file:
        while chunk := file.read(1 << 20):
            for part in re.findall(r"[^}]*\}|[^}]+", chunk):
                parts.append(part)
                depth += part.count("{") - part.endswith("}")
                if (length := length + len(part)) > MAX_MEMBER_LENGTH:
                    raise DataError(
                        f"{path}: an entry exceeds the limit of {MAX_MEMBER_LENGTH:,} characters"
                    )
                if part.endswith("}") and depth <= 1:
                    yield "".join(parts).strip()
                    parts, length = [], 0
    yield "".join(parts).strip()
