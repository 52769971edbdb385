"""The graph file as a data set. No object is dropped or merged, so ground truth stays as given."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from relscene.datasets.dataset import Dataset, normalize_separators
from relscene.datasets.reader_context import ReaderContext
from relscene.errors import DataError
from relscene.formats.graph_file import (
    find_ignored_keys,
    from_record,
    parse_line,
    read_numbered_lines,
)


def read_graph_file(context: ReaderContext, _: None) -> Dataset:
    """Read JSON Lines."""
    lines = ((f"line {number}", line) for number, line in read_numbered_lines(context.file))
    return _read_records(context, lines, parse_line)


def read_graph_json(context: ReaderContext, document: Any) -> Dataset:
    """Read one JSON document that is a graph record or a list of them."""
    records = document if isinstance(document, list) else [document]
    items = ((f"record {index}", record) for index, record in enumerate(records))
    return _read_records(context, items, lambda record: record)


def _read_records(
    context: ReaderContext, items: Iterable[tuple[str, Any]], parse_item: Callable[[Any], Any]
) -> Dataset:
    graphs, original_names = [], {}
    for item, value in items:
        try:
            record = parse_item(value)
            graphs.append(from_record(record))
        except DataError as error:
            context.report_error("malformed", item, str(error))
        else:
            context.ignored_fields.update(find_ignored_keys(record))
            if graphs[-1].image and isinstance(name := record.get("original_name"), str):
                original_names[normalize_separators(graphs[-1].image)] = name
    directories = context.find_image_directories()
    dataset = context.build_dataset(
        "graph file", graphs, None, directories, default_frame="upright"
    )
    return replace(dataset, original_names=original_names)
