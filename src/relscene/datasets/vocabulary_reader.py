"""Reading a vocabulary from a file of names or from a data set."""

import os
from itertools import chain
from pathlib import Path
from typing import Any

from relscene.datasets.layout import find_splits
from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import (
    NameTable,
    build_name_table,
    build_vocabulary,
    extract_name_tables,
)
from relscene.datasets.vg150 import parse_dictionaries
from relscene.errors import DataError
from relscene.formats.files import JsonLinesError, get_format_suffix, read_json, read_list
from relscene.structures.vocabulary import Vocabulary

_LIST_KEYS = (("objects", "predicates"), ("obj", "rel"), ("ind_to_classes", "ind_to_predicates"))


def read_vocabulary(path: str | os.PathLike[str]) -> Vocabulary:
    """Return the names that a file or a data set declares, or else those that its graphs use.

    A text file with one name per line, or a JSON list, gives only predicates.
    """
    path = Path(path)
    name_tables = _read_name_tables(path)
    vocabulary = build_vocabulary(*name_tables) if name_tables else _read_dataset_vocabulary(path)
    if not vocabulary.predicates:
        raise DataError(f"{path}: names no predicates")
    return vocabulary


def _read_name_tables(path: Path) -> tuple[NameTable, NameTable] | None:
    if path.is_dir():
        # The directory may contain the dictionaries without the annotations.
        file = ReaderContext(path / "any").find_sibling("predicates.json", "*dicts*.json")
        return _read_name_tables(file) if file else None
    if get_format_suffix(path) == ".txt":
        return {}, build_name_table(read_list(path), path)
    if get_format_suffix(path) != ".json":
        return None
    try:
        return _parse_name_tables(read_json(path), path)
    except JsonLinesError:
        return None


def _parse_name_tables(document: Any, path: Path) -> tuple[NameTable, NameTable] | None:
    if isinstance(document, list) and not any(isinstance(item, dict) for item in document):
        name = path.name.lower().removesuffix(".gz")
        if name == "objects.json":
            raise DataError(f"{path}: lists objects; name the predicate list, or its directory")
        file = name == "predicates.json" and ReaderContext(path).find_sibling("objects.json")
        classes = build_name_table(read_json(file), file) if file else {}
        return classes, build_name_table(document, path)
    if not isinstance(document, dict):
        return None
    if "label_to_idx" in document:
        return parse_dictionaries(document, path)[:2]
    for class_key, predicate_key in _LIST_KEYS:
        if predicate_key in document:
            return extract_name_tables({class_key: []} | document, path, class_key, predicate_key)
    return None


def _read_dataset_vocabulary(path: Path) -> Vocabulary:
    labels: set[str] = set()
    predicates: set[str] = set()
    for read_split in find_splits(path, None, box_frame="upright").values():  # boxes are unused
        dataset = read_split()
        if dataset.vocabulary:
            return dataset.vocabulary
        dataset.raise_fatal_issue()
        labels.update(chain.from_iterable(graph.labels for graph in dataset.graphs))
        predicates.update(chain.from_iterable(graph.predicates for graph in dataset.graphs))
    return Vocabulary(sorted(labels), sorted(predicates))
