"""The plain-text report."""

import textwrap
from collections.abc import Iterator
from itertools import groupby, zip_longest

from rich.cells import cell_len

from relscene.evaluation import summary
from relscene.evaluation.report import Comparison, Report
from relscene.evaluation.summary import Result, format_interval
from relscene.markup import escape_control_characters

_LINE_WIDTH = 100
_Rows = Iterator[list[str]]


def as_text(result: Result, *, per_predicate: bool = False) -> str:
    """Format a report or a comparison as plain text, with control characters escaped."""
    result = result.include_display()
    report = summary.get_report(result)
    rows = _format_comparison(result) if isinstance(result, Comparison) else _format_metrics(result)
    blocks = [
        [summary.format_title(report), *_align_columns(map(list, summary.list_conditions(result)))],
        _align_columns(rows),
    ]
    if per_predicate:
        blocks.append(_align_columns(_format_predicates(result)))
    blocks += [
        textwrap.wrap(
            f"Warning: {escape_control_characters(warning)}", _LINE_WIDTH, break_on_hyphens=False
        )
        for warning in summary.list_warnings(result)
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _align_columns(rows: _Rows) -> list[str]:
    table = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip_longest(*table, fillvalue="")]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)
        ).rstrip()
        for row in table
    ]


def _format_metrics(report: Report) -> _Rows:
    intervals = report.intervals
    for index, (heading, names) in enumerate(summary.group_metrics(report).items()):
        if index:
            yield []
        yield [heading, *(f"@{k}".rjust(6) for k in report.settings.ks if "@" in names[0])]
        for family, members in groupby(names, lambda name: name.partition("@")[0]):
            cells = (
                f"{report.metrics[n]:6.2f} {format_interval(intervals.get(n))}" for n in members
            )
            yield [f"  {family}", *cells]


def _format_comparison(comparison: Comparison) -> _Rows:
    for index, (heading, names) in enumerate(summary.group_metrics(comparison.report).items()):
        if index:
            yield []
        yield [heading, "   These", "Baseline", "  Change"]
        for name in names:
            baseline, change, interval = summary.format_difference(comparison, name)
            value = comparison.report.metrics[name]
            yield [f"  {name}", f"{value:8.2f}", baseline.rjust(8), change.rjust(8), interval]


def _format_predicates(result: Result) -> _Rows:
    report = summary.get_report(result)
    columns = summary.list_predicate_metrics(report)
    baseline = result.baseline.predicates if isinstance(result, Comparison) else []
    headers = [*columns, *(f"Baseline {name}" for name in columns if baseline)]
    headers = [header.rjust(6) for header in headers]
    yield ["Predicate", "Group", "Relations", *headers]
    for index, row in enumerate(report.predicates):
        values = [
            score.metrics[name] for score in (row, *baseline[index : index + 1]) for name in columns
        ]
        cells = (f"{value:{len(header)}.2f}" for value, header in zip(values, headers, strict=True))
        yield [row.name, row.group, f"{row.relations:9,}", *cells]
