"""The graph file: JSON Lines with one image per line, optionally gzip-compressed."""

import json
import os
import re
import reprlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from relscene.errors import DataError
from relscene.formats.files import open_text_output, parse_json, read_lines
from relscene.structures.graph import SceneGraph

VERSION = 1

_RECORD_KEYS = frozenset({"version", "image", "width", "height", "objects", "relations"})
_REQUIRED_KEYS = {"object": ("label", "box"), "relation": ("subject", "predicate", "object")}
_OPTIONAL_KEYS = {"object": frozenset({"score", "attributes"}), "relation": frozenset({"score"})}
_KNOWN_KEYS = _RECORD_KEYS.union(
    *_REQUIRED_KEYS.values(),
    *_OPTIONAL_KEYS.values(),
    ["made_by", "photo_hash", "original_name", "saved_at", "omitted_relation_count"],
)
_KEY_SYNONYMS = dict.fromkeys(("rels", "edges", "triplets", "triples"), "relations") | {
    "attrs": "attributes"
}


def to_record(graph: SceneGraph) -> dict[str, Any]:
    """Convert a graph to the JSON object of one line."""
    header = {"image": graph.image, "width": graph.width, "height": graph.height}
    header["omitted_relation_count"] = graph.omitted_relation_count or None
    return drop_none_values({"version": VERSION} | header) | {
        "objects": [
            drop_none_values(item._asdict() | {"attributes": list(item.attributes) or None})
            for item in graph.objects
        ],
        "relations": [drop_none_values(item._asdict()) for item in graph.relations],
    }


def to_line(graph: SceneGraph, **notes: str) -> str:
    """Serialize a graph as one newline-terminated line. Readers ignore the keys in ``notes``."""
    return json.dumps(to_record(graph) | notes, separators=(",", ":")) + "\n"


def from_record(record: Any) -> SceneGraph:
    """Convert one parsed line to a graph. Unknown keys are ignored, misspelled ones rejected."""
    if not isinstance(record, dict):
        raise DataError(f"expected one JSON object per line, found {reprlib.repr(record)}")
    if (version := record.get("version", VERSION)) != VERSION:
        _validate_version(version)
    if not record.keys() >= _RECORD_KEYS:
        _validate_record_keys(record)
    objects, relations = record.get("objects"), record.get("relations")
    if relations is None:
        relations = []
    if not isinstance(objects, list) or not isinstance(relations, list):
        raise _diagnose_record(objects, relations)
    try:
        labels = [item["label"] for item in objects]
        boxes = _build_box_array([item["box"] for item in objects])
        predicates = [item["predicate"] for item in relations]
        pairs = _build_pair_array(relations)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise _diagnose_record(objects, relations) from error
    attributes = None
    if "attributes" in _collect_item_keys(objects, "object"):
        attributes = [parse_attributes(item.get("attributes")) for item in objects]
    return SceneGraph(
        labels,
        boxes,
        pairs,
        predicates,
        object_scores=_collect_scores(objects, "object"),
        relation_scores=_collect_scores(relations, "relation"),
        attributes=attributes,
        image=record.get("image"),
        width=_parse_dimension(record.get("width")),
        height=_parse_dimension(record.get("height")),
        omitted_relation_count=record.get("omitted_relation_count", 0),
    )


def parse_line(line: str) -> Any:
    """Parse the JSON value of one line."""
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError, MemoryError):
        value = orjson.loads(line)
        # orjson keeps the last value of a duplicate key, so serializing again loses a colon.
        if orjson.dumps(value).count(b":") == line.count(":"):
            return value
    # The standard parser names a duplicate key. It also accepts surrogate escapes, which non-UTF-8
    # file names need, and NaN, which graph validation reports with its object or relation index.
    try:
        return parse_json(line.rstrip())
    except DataError as error:
        if line.strip() in ("{", "["):
            raise DataError(f"{error}; a graph file has each image on one line") from error
        raise


def parse_attributes(value: Any) -> Any:
    """Normalize an ``attributes`` value. A mapping is annotation-tool metadata, and is ignored."""
    if not value or isinstance(value, dict):
        return ()
    return (value,) if isinstance(value, str) else value


def read_numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each non-blank line."""
    return (pair for pair in enumerate(read_lines(path), 1) if pair[1] and not pair[1].isspace())


def read_graphs(path: str | os.PathLike[str]) -> Iterator[SceneGraph]:
    """Yield the graphs of a graph file one at a time, unmodified."""
    for line_number, line in read_numbered_lines(Path(path)):
        try:
            graph = from_record(parse_line(line))
        except DataError as error:
            raise DataError(f"{path}, line {line_number}: {error}") from error
        yield graph


def write_graphs(
    path: str | os.PathLike[str], graphs: Iterable[SceneGraph], *, overwrite: bool = True
) -> None:
    """Write a graph file atomically, gzip-compressed if ``path`` ends in ``.gz``."""
    with open_text_output(Path(path), overwrite=overwrite) as file:
        file.writelines(map(to_line, graphs))


def find_ignored_keys(record: dict[str, Any]) -> set[str]:
    """Return the keys that ``from_record`` ignored in a record that it accepted."""
    keys = set(record).union(*record["objects"], *record.get("relations") or ()) - _KNOWN_KEYS
    if any(isinstance(item.get("attributes"), dict) for item in record["objects"]):
        keys.add("attributes")
    return keys


@lru_cache(maxsize=1024)
def find_intended_key(key: str, candidates: frozenset[str]) -> str | None:
    """Return the candidate that an unknown ``key`` is a misspelling of, or None."""
    normalized = key[:64].strip().lower()
    normalized = _KEY_SYNONYMS.get(normalized, normalized)
    # "weight" is no misspelling of "height", nor "attribute_ids" of "attributes".
    similar = [
        candidate
        for candidate in candidates
        if candidate[0] == normalized[:1] and candidate.count("_") >= normalized.count("_")
    ]
    return next(iter(get_close_matches(normalized, similar, n=1, cutoff=0.8)), None)


def validate_optional_scores(scores: list[Any], item_type: str) -> list[Any] | None:
    """Return ``scores`` if every item has one and None if no item has; otherwise raise."""
    if (missing_count := scores.count(None)) == len(scores):
        return None
    if missing_count:
        raise DataError(f"{item_type} {scores.index(None)} has no score, though others have one")
    return scores


def drop_none_values(record: dict[str, Any]) -> dict[str, Any]:
    """Return ``record`` without the keys whose value is None."""
    return {key: value for key, value in record.items() if value is not None}


def _build_box_array(boxes: list[Any]) -> Any:
    """Return an (N, 4) array, in half the time that NumPy takes to infer a nested list's shape."""
    if not {*map(type, boxes)} <= {list, tuple} or not {*map(len, boxes)} <= {4}:
        raise ValueError("each box must have four coordinates")
    return np.fromiter(chain.from_iterable(boxes), np.float64, 4 * len(boxes)).reshape(-1, 4)


def _build_pair_array(relations: list[dict[str, Any]]) -> Any:
    indices = [item["subject"] for item in relations] + [item["object"] for item in relations]
    try:
        # Unlike NumPy, ``array`` does not truncate 1.5. SceneGraph validates float indices.
        return np.frombuffer(array("q", indices), np.int64).reshape(2, -1).T
    except TypeError, OverflowError:
        return np.fromiter(indices, np.float64).reshape(2, -1).T


def _parse_dimension(value: Any) -> Any:
    is_quoted_integer = isinstance(value, str) and re.fullmatch(r"\s*\d+(\.0)?\s*", value)
    return float(value) if is_quoted_integer else value


def _collect_scores(items: list[dict[str, Any]], item_type: str) -> list[Any] | None:
    scores = validate_optional_scores([item.get("score") for item in items], item_type)
    if scores is None and item_type == "relation":
        _collect_item_keys(items, item_type)
    return scores


def _collect_item_keys(items: list[dict[str, Any]], item_type: str) -> set[str]:
    """Return the keys of all items, and reject a misspelling of an optional key."""
    keys = set[str]().union(*items)
    for key in keys - _KNOWN_KEYS:
        if intended := find_intended_key(key, _OPTIONAL_KEYS[item_type]):
            for index, item in enumerate(items):
                if key in item and intended not in item:
                    raise DataError(
                        f'{item_type} {index}: the key {key!r} must be spelled "{intended}"'
                    )
    return keys


def _validate_version(version: Any) -> None:
    if isinstance(version, int | float) and version > VERSION:
        raise DataError(
            f"this is version {version} of the graph file, and this relscene reads version "
            f"{VERSION}; upgrade relscene"
        )
    if version not in (None, str(VERSION)):
        raise DataError(f'"version" must be {VERSION}, not {reprlib.repr(version)}')


def _validate_record_keys(record: dict[str, Any]) -> None:
    """Reject an unknown key that stands for a missing one, by its spelling or by its content."""
    missing_keys = _RECORD_KEYS.difference(record)
    for key in record.keys() - _KNOWN_KEYS:
        match record[key]:
            case [{"subject": _, "object": _}, *_] if "relations" in missing_keys:
                intended: str | None = "relations"
            case _:
                intended = find_intended_key(key, missing_keys)
        if intended:
            raise DataError(f'the key {key!r} must be spelled "{intended}"')


def _diagnose_record(objects: Any, relations: Any) -> DataError:
    """Return the first error of an invalid record. Valid records skip this slower search."""
    for (item_type, keys), items in zip(_REQUIRED_KEYS.items(), (objects, relations), strict=True):
        if not isinstance(items, list):
            cause = "is missing" if items is None else f"must be a list, not {reprlib.repr(items)}"
            return DataError(f'"{item_type}s" {cause}')
        for index, item in enumerate(items):
            if item_error := _diagnose_item(item, keys):
                return DataError(f"{item_type} {index}: {item_error}")
    return DataError("its objects or relations are malformed")


def _diagnose_item(item: Any, required_keys: tuple[str, ...]) -> str | None:
    if not isinstance(item, dict):
        return f"expected the keys {', '.join(required_keys)}, found {reprlib.repr(item)}"
    for key in required_keys:
        if key not in item:
            return f'"{key}" is missing; it has {reprlib.repr(list(item))}'
        if key == "box" and not _has_shape(item[key], (4,)):
            return f"its box must be [x1, y1, x2, y2], not {reprlib.repr(item[key])}"
        if key in ("subject", "object") and not _has_shape(item[key], ()):
            return f"its {key} must be an object index, not {reprlib.repr(item[key])}"
    return None


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    try:
        return np.array(value, dtype=np.float64).shape == shape
    except TypeError, ValueError, OverflowError:
        return False
