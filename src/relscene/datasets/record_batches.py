"""Validation of a long list of flat JSON records, one column of a batch at a time."""

from collections import namedtuple
from collections.abc import Iterator
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from relscene.datasets.reader_context import ReaderContext
from relscene.datasets.records import Record, find_intended_field

BATCH_SIZE = 1024


def consume_records[R: Record](
    context: ReaderContext, schema: type[R], values: list[Any], list_name: str
) -> Iterator[tuple[str, Any, R | None]]:
    """Yield each item's location, its value, and its record, or None after reporting its errors.

    ``values`` is emptied, which frees each batch for the caller's results. A record has the fields
    of ``schema`` but no methods. The schema may have no validator that reads several fields.
    """
    values.reverse()
    for start in range(0, len(values), BATCH_SIZE):
        batch = values[-BATCH_SIZE:][::-1]
        del values[-BATCH_SIZE:]
        items = [f"{list_name}[{index}]" for index in range(start, start + len(batch))]
        # Lazy, so that these issues and the caller's are reported in the order of the file.
        records = _validate_columns(context, schema, batch) or (
            context.parse_record(schema, *pair) for pair in zip(batch, items, strict=True)
        )
        yield from zip(items, batch, records, strict=True)


def _validate_columns(
    context: ReaderContext, schema: type[Record], batch: list[Any]
) -> Iterator[Any] | None:
    """Return the records, or None if ``parse_record`` may reject an item of ``batch``."""
    row_type, adapters = _build_column_adapters(schema)
    if set(map(type, batch)) != {dict}:
        return None
    unknown_keys = set[str]().union(*batch) - adapters.keys()
    if any(find_intended_field(schema, key) for key in unknown_keys):
        return None
    columns = []
    try:
        for name, field in schema.model_fields.items():
            if field.is_required():
                column = [value[name] for value in batch]
            else:
                default = field.default
                column = [value.get(name, default) for value in batch]
            columns.append(adapters[name].validate_python(column))
    except KeyError, ValidationError:
        return None
    context.ignored_fields.update(unknown_keys)
    return map(row_type._make, zip(*columns, strict=True))


@cache
def _build_column_adapters(schema: type[Record]) -> tuple[Any, dict[str, TypeAdapter[Any]]]:
    list_type: Any = list
    adapters = {
        name: TypeAdapter[Any](list_type[field.rebuild_annotation()], config=schema.model_config)
        for name, field in schema.model_fields.items()
    }
    return namedtuple("Row", adapters), adapters
