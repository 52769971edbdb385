"""Typed JSON records, and the tables that map class and predicate IDs to names."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from relscene.datasets.label_normalization import clean_name
from relscene.errors import DataError
from relscene.formats.csv_file import has_image_suffix
from relscene.formats.graph_file import find_intended_key, parse_attributes
from relscene.structures.vocabulary import Vocabulary

# 7, 7.0 and "7" are the same ID: JSON keys are always strings, and exporters differ elsewhere.
Id = Annotated[int | str, Field(union_mode="left_to_right")]
Attributes = Annotated[tuple[str, ...], BeforeValidator(parse_attributes)]
Box = tuple[float, float, float, float]
type NameTable = Mapping[Any, str]

BACKGROUND_NAMES = frozenset({"__background__", "__no_relation__", "no_relation", "__none__"})

_UNION_MEMBER = re.compile(r"int|str|list\[.*|_[A-Z]\w+")


class Record(BaseModel):
    """The schema of one JSON item. Unknown keys are collected in the validation context."""

    model_config = ConfigDict(
        extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    def model_post_init(self, ignored_fields: Any, /) -> None:
        for key in self.__pydantic_extra__ or ():
            # Ignoring a misspelled "relations" would silently give graphs without relations.
            intended = find_intended_field(type(self), key)
            if intended and intended not in self.model_fields_set:
                raise ValueError(f'the key {key!r} must be spelled "{intended}"')
            ignored_fields.add(key)


class ImageSize(Record):
    """The recorded size of an image."""

    width: int
    height: int


def describe_validation_error(error: ValidationError) -> list[str]:
    """Return one message per invalid field, each starting with the field's path."""
    messages: dict[str, str] = {}
    for detail in error.errors(include_url=False)[:20]:
        # pydantic includes the names of union members in the location.
        keys = [key for key in detail["loc"] if not _UNION_MEMBER.fullmatch(str(key))]
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)[1:]
        expected = "should be a JSON object" if detail["type"] == "model_type" else detail["msg"]
        expected = expected.removeprefix("Input ").replace("Tuple should", "should")
        cause = f"{expected}, found {reprlib.repr(detail['input'])}"
        if detail["type"] in ("missing", "value_error"):
            cause = "is missing" if detail["type"] == "missing" else str(detail["ctx"]["error"])
        # Every union member reports an error; only the first member's is kept.
        if not any(f"{earlier}.".startswith((f"{path}.", f"{path}[")) for earlier in messages):
            messages[path] = f"{path} {cause}".strip()
    return list(messages.values())


def build_name_table(names: Any, file: Path) -> dict[Any, str]:
    """Map IDs to names, from a list or a mapping, without any background entry."""
    if not isinstance(names, list | dict):
        raise DataError(f"{file}: expected a list of names, found {reprlib.repr(names)}")
    table = dict(enumerate(names)) if isinstance(names, list) else names
    for key, name in table.items():
        if not isinstance(name, str) or not name.strip():
            raise DataError(f"{file}: entry {key} must be a name, not {reprlib.repr(name)}")
    return {
        key: clean_name(name)
        for key, name in table.items()
        if name.strip().lower() not in BACKGROUND_NAMES
    }


def build_unique_name_table(entries: Iterable[tuple[Any, str]], file: Path) -> dict[Any, str]:
    """Build a name table from (ID, name) pairs, and reject an ID that has two names."""
    table: dict[Any, str] = {}
    for key, name in entries:
        if table.setdefault(key, name) != name:
            raise DataError(f"{file}: {table[key]!r} and {name!r} both have the id {key}")
    return build_name_table(table, file)


def extract_name_tables(
    document: Any, file: Path, class_key: str, predicate_key: str
) -> tuple[NameTable, NameTable]:
    """Return the class and predicate tables that a JSON object lists under these keys."""
    for key in (class_key, predicate_key):
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise DataError(f'{file}: has no list of names under "{key}"')
    classes, predicates = document[class_key], document[predicate_key]
    return build_name_table(classes, file), build_name_table(predicates, file)


def build_vocabulary(classes: NameTable, predicates: NameTable) -> Vocabulary:
    """Return the declared names. IDs that share a name become one entry."""
    return Vocabulary(dict.fromkeys(classes.values()), dict.fromkeys(predicates.values()))


def describe_unknown_id(id_type: str, unknown_id: Any, names: NameTable) -> str:
    """Return the cause of an issue with a class or predicate ID."""
    ids = [key for key in names if isinstance(key, int)]
    id_range = f", whose ids run from {min(ids)} to {max(ids)}" if ids else ""
    return f"{id_type} {unknown_id!r} is not among the names{id_range}"


def convert_xywh_to_xyxy(x: float, y: float, width: float, height: float) -> Box:
    """Return the corners of a box, rounded to remove the floating-point error of the sums."""
    return x, y, round(x + width, 9), round(y + height, 9)


def get_image_file_name(image_id: Id) -> str:
    """Return the file name of an image, which a data set may give without its suffix."""
    name = str(image_id)
    return name if "." in name and has_image_suffix(name) else f"{name}.jpg"


@lru_cache(maxsize=1024)
def find_intended_field(schema: type[Record], key: str) -> str | None:
    """Return the field that an unknown ``key`` is a misspelling of, or None."""
    return find_intended_key(key, frozenset(schema.model_fields))
