"""Readers for the list files of ``evaluate``: predicate groups and zero-shot triplets."""

import re
import reprlib
from pathlib import Path
from typing import Any

from relscene.errors import DataError
from relscene.evaluation.ground_truth import TripletNames
from relscene.formats.files import read_json
from relscene.structures.vocabulary import Vocabulary

_ID = re.compile(r"[0-9]{1,9}(\.0+)?")  # 7, "7" or 7.0


def _is_string_list(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def read_groups(path: Path) -> dict[str, list[str]]:
    """Read a JSON object with the predicates of ``head``, ``body`` and ``tail``."""
    groups = read_json(path)
    if not isinstance(groups, dict) or not all(map(_is_string_list, groups.values())):
        raise DataError(
            f'{path}: expected {{"head": [predicates], "body": [...], "tail": [...]}}, '
            f"found {reprlib.repr(groups)}"
        )
    return groups


def read_triplets(path: Path, vocabulary: Vocabulary | None) -> list[TripletNames]:
    """Read a JSON list of ``[subject, predicate, object]`` names.

    Integer rows are in Scene-Graph-Benchmark's order, ``[subject, object, predicate]``, and are
    one-based indices into ``vocabulary``.
    """
    rows = read_json(path)
    if not isinstance(rows, list):
        raise DataError(f"{path}: expected a list of triplets, found {reprlib.repr(rows)}")
    return [
        _parse_triplet(row, vocabulary, f"{path}, triplet {index}")
        for index, row in enumerate(rows)
    ]


def _parse_triplet(row: Any, vocabulary: Vocabulary | None, location: str) -> TripletNames:
    is_triplet = isinstance(row, list) and len(row) == 3
    if not (is_triplet and all(_ID.fullmatch(str(value)) for value in row)):
        if is_triplet and _is_string_list(row):
            return row[0], row[1], row[2]
        raise DataError(f"{location}: expected three names or three ids, found {reprlib.repr(row)}")
    row = [int(float(value)) for value in row]
    if vocabulary is None:
        raise DataError(f"{location}: ids need a vocabulary; pass one with --vocabulary")
    labels, predicates = vocabulary.objects, vocabulary.predicates
    subject, target, predicate = row
    if min(row) < 1 or max(subject, target) > len(labels) or predicate > len(predicates):
        raise DataError(
            f"{location}: {row} must be a subject and an object from 1 to {len(labels)}, "
            f"then a predicate from 1 to {len(predicates)}"
        )
    return labels[subject - 1], predicates[predicate - 1], labels[target - 1]
