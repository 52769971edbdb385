"""Delimited text as spreadsheets save it: any common delimiter, title rows, either decimal mark."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import compress, islice
from pathlib import Path
from typing import Any, Literal

from relscene.errors import DataError
from relscene.formats.files import read_lines

MAX_TITLE_ROWS = 50
MAX_LINE_LENGTH = 1 << 20  # characters
MAX_HEADER_LENGTH = 1 << 15

type Row = dict[str, str]

_DELIMITERS = ",;\t|"
_DITTO_MARKS = frozenset({'"', "''", "〃", "”", "“", "„"})
_MAX_COORDINATE = 65_535  # JPEG's maximum image side
# A spreadsheet evaluates a cell that starts with an operator, also after spaces or quotes. If it
# splits on another delimiter than the file's, a cell also starts after each such delimiter.
# Apostrophes are in the lookahead so that text which already starts with '= round-trips.
_CELL_START = r"(?<![^,;|\t\r\n])"
_FORMULA_START = r"""(?=(?:[^\S\t\r\n]|["'])*[=+\-@\t\r\uff1d\uff0b\uff0d\uff20])"""
_UNESCAPED_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_FORMULA_ESCAPE = re.compile(f"{_CELL_START}'{_FORMULA_START}")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 is 1234 or 1.234
_UNAMBIGUOUS_NUMBER = re.compile(r"-?(\d{1,15}(\.(\d{1,2}|\d{4,}))?|0\.\d+)", re.ASCII)
_NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{group_mark} ']\d{{3}})+)"
        rf"([{decimal_mark}]\d*)?([eE][+-]?\d+)?"
    )
    for decimal_mark, group_mark in (".,", ",.")
}


@lru_cache(maxsize=4096)
def format_text_cell(text: str) -> str:
    """Escape ``text`` with apostrophes so that no spreadsheet evaluates it as a formula."""
    return _UNESCAPED_FORMULA.sub("'", text)


def format_number_cell(number: float | None) -> str:
    """Format ``number`` so that it parses unambiguously to the same value."""
    text = "" if number is None else repr(number).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." and _AMBIGUOUS_NUMBER.fullmatch(text) else text


@lru_cache(maxsize=1 << 16)  # coordinates repeat, and equal cells then share one float
def parse_unambiguous_number(cell: str | None) -> float | None:
    """Return the value of a cell that is the same number in every locale, or else None."""
    return float(cell) if cell and _UNAMBIGUOUS_NUMBER.fullmatch(cell) else None


def normalize_column_title(title: str) -> str:
    """Remove differences of case, spacing and punctuation from a column title."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", title).casefold()))


def looks_like_merged_rows(cell: str, delimiter: str, min_delimiter_count: int = 1) -> bool:
    """Return whether a cell spans lines and delimiters, as two stray quotes make it."""
    return ("\n" in cell or "\r" in cell) and cell.count(delimiter) >= min_delimiter_count


class Table:
    """The rows below a header. The header is the row that has the most known columns.

    ``known_columns`` maps each normalized column title to its column name.
    """

    def __init__(self, path: Path, known_columns: Mapping[str, str]) -> None:
        self.path = path
        first_lines = list(islice(read_lines(path, MAX_LINE_LENGTH), MAX_TITLE_ROWS + 1))
        candidates = (
            (line_number, delimiter, cells)
            for line_number, line in enumerate(first_lines, 1)
            for delimiter in _DELIMITERS
            for cells in csv.reader(
                [line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True
            )
        )
        self._header_line, self._delimiter, cells = max(
            candidates,
            key=lambda row: sum(normalize_column_title(c) in known_columns for c in set(row[2])),
            default=(1, ",", list[str]()),
        )
        self._titles = [cell.strip() for cell in cells]
        self._column_names = [known_columns.get(normalize_column_title(t)) for t in self._titles]
        self.columns = [name for name in self._column_names if name]
        if self.columns and len(first_lines[self._header_line - 1].rstrip()) > MAX_HEADER_LENGTH:
            raise DataError(
                f"{path}, line {self._header_line}: the header exceeds the limit of "
                f"{MAX_HEADER_LENGTH:,} characters"
            )
        self.unknown_titles = [
            title
            for title, name in zip(self._titles, self._column_names, strict=True)
            if title and not name
        ]

    def require_columns(self, names: Iterable[str]) -> None:
        """Raise if the header lacks one of ``names`` or has a duplicate column."""
        location = f"{self.path}, line {self._header_line}"
        if missing := [name for name in names if name not in self.columns]:
            if not self.columns:
                location = f"{self.path}: in its first {MAX_TITLE_ROWS} lines"
            raise DataError(f"{location}: no header has the columns {', '.join(missing)}")
        for name, count in Counter(self.columns).items():
            if count > 1:
                raise DataError(f"{location}: {count} columns map to {name}; keep one")

    def read_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and cells of each row, except empty rows and repeated headers."""
        rows = _read_rows(self.path, self._delimiter, self._header_line, self._column_names)
        return (row for row in rows if row[1] != self._titles)

    def parse_row(self, cells: Sequence[str]) -> Row:
        """Return the non-empty cells of the known columns, by column name."""
        if any(cells[len(self._titles) :]):
            raise DataError(
                f"{len(cells)} cells under {len(self._titles)} columns; "
                f"put a cell that contains {self._delimiter!r} in double quotes"
            )
        row: dict[Any, str] = dict(compress(zip(self._column_names, cells, strict=False), cells))
        row.pop(None, None)
        if "'" in "".join(cells):
            row = {name: _FORMULA_ESCAPE.sub("", cell) for name, cell in row.items()}
        if not _DITTO_MARKS.isdisjoint(row.values()):
            column = next(name for name, cell in row.items() if cell in _DITTO_MARKS)
            raise DataError(f"{column} is a ditto mark; repeat the value in every row")
        return row

    def parse_number(
        self, row: Row, column: str, quantity: Literal["size", "fraction"] | None = None
    ) -> float:
        """Parse a numeric cell. ``quantity``, then the other cells, resolve its decimal mark."""
        if (cell := row.get(column)) is None:
            raise DataError(f"{column} is empty")
        if (value := parse_unambiguous_number(cell)) is not None:
            return value
        if not (values := _parse_by_decimal_mark(cell)):
            raise DataError(f"{column} must be a number, not {cell[:40]!r}")
        smaller, larger = min(values.values(), key=abs), max(values.values(), key=abs)
        if smaller == larger or quantity == "fraction":
            return smaller
        if quantity == "size" and smaller < 10:
            return larger  # no image is 1.024 pixels wide
        if self._decimal_mark is None:
            raise DataError(
                f"{column} is {cell}, which could be {values['.']:g} or {values[',']:g}; "
                "write thousands without a separator, and decimals with a fourth digit"
            )
        return values[self._decimal_mark]

    @cached_property
    def _decimal_mark(self) -> str | None:
        """The decimal mark that the table's cells imply, or None if they imply neither or both."""
        marks: set[str] = set()
        max_grouped_value = 0.0  # among ambiguous cells, if "." separates thousands
        for _, cells in self.read_rows():
            for name, cell in zip(self._column_names, cells, strict=False):
                if name and len(values := _parse_by_decimal_mark(cell)) == 1:
                    marks.update(values)
                elif name and values and "." in cell:
                    max_grouped_value = max(max_grouped_value, abs(values[","]))
        if not marks and self._delimiter == ",":
            # Decimal-comma locales rarely delimit by commas, but 1.200 may still be 1200 pixels.
            return None if 0 < max_grouped_value <= _MAX_COORDINATE else "."
        return marks.pop() if len(marks) == 1 else None


def read_pairs(path: Path) -> list[tuple[str, str]]:
    """Return the first two cells of each row of a headerless table, where both are non-empty."""
    first_lines = "".join(islice(read_lines(path, MAX_LINE_LENGTH), MAX_TITLE_ROWS))
    rows = _read_rows(path, max(_DELIMITERS, key=first_lines.count), 0, ["key", "value"])
    return [(cells[0], cells[1]) for _, cells in rows if cells[1:] and cells[0] and cells[1]]


def _read_rows(
    path: Path, delimiter: str, skip_count: int, column_names: Sequence[str | None]
) -> Iterator[tuple[int, list[str]]]:
    lines = islice(read_lines(path, MAX_LINE_LENGTH), skip_count, None)
    # Without strict, an unclosed quote would consume the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    known_indices = {index for index, name in enumerate(column_names) if name}
    # A free-text column may contain line breaks and delimiters, but not a whole row's worth.
    row_delimiter_count = max(len(known_indices) - 1, 1)
    line_number = skip_count + 1
    try:
        for row in reader:
            last_line_number = skip_count + reader.line_num
            if last_line_number > line_number:
                for index, cell in enumerate(row):
                    min_count = 1 if index in known_indices else row_delimiter_count
                    if looks_like_merged_rows(cell, delimiter, min_count):
                        raise csv.Error(f"a quoted cell extends to line {last_line_number}")
            if any(cells := list(map(str.strip, row))):
                yield line_number, cells
            line_number = last_line_number + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line_number}: {error}; check this row's quotes") from error


def _parse_by_decimal_mark(cell: str) -> dict[str, float]:
    """Return the cell's value under each decimal mark that makes it a finite number."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    values = {}
    for decimal_mark, group_mark in (".,", ",."):
        if _NUMBER_PATTERNS[decimal_mark].fullmatch(text):
            try:
                value = float(re.sub(f"[{group_mark} ']", "", text).replace(decimal_mark, "."))
            except ValueError:
                continue
            if math.isfinite(value):
                values[decimal_mark] = value
    return values
