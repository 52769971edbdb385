"""The bar charts of the HTML report: one per metric section, and one for the predicates."""

from collections.abc import Iterable, Iterator

from relscene.evaluation import summary
from relscene.evaluation.report import Comparison, Interval
from relscene.evaluation.summary import Result
from relscene.markup import Html, build_element


def _render_bar(
    percent: float, interval: Interval | None = None, baseline: float | None = None
) -> Html:
    marks = [build_element("i", class_="fill", style=f"width:{percent:.2f}%")]
    if interval:
        low, high = interval
        marks.append(
            build_element("i", class_="interval", style=f"left:{low:.2f}%;width:{high - low:.2f}%")
        )
    if baseline is not None:
        marks.append(build_element("i", class_="baseline", style=f"left:{baseline:.2f}%"))
    return build_element("td", build_element("div", marks), class_="bar")


def _render_number(text: str) -> Html:
    return build_element("td", text, class_="number")


def _render_table(headers: Iterable[Html], rows: Iterable[Html]) -> Html:
    table = build_element(
        "table", build_element("thead", build_element("tr", headers)), build_element("tbody", rows)
    )
    return build_element("div", table, class_="chart")


def render_metric_charts(result: Result) -> Iterator[Html]:
    """Yield a table per section, with each metric as a bar from 0 to 100 and its interval."""
    report = summary.get_report(result)
    intervals = report.intervals
    comparison = result if isinstance(result, Comparison) else None

    def render_row(name: str) -> Html:
        value, interval = report.metrics[name], intervals.get(name)
        return build_element(
            "tr",
            build_element("th", name),
            _render_number(f"{value:.2f}"),
            build_element("td", summary.format_interval(interval), class_="muted"),
            _render_bar(value, interval, comparison.baseline.metrics[name] if comparison else None),
            map(_render_number, summary.format_difference(comparison, name) if comparison else ()),
        )

    comparison_headers = [
        build_element("th", header, class_="number")
        for header in ("Baseline", "Change", "Paired interval")
    ]
    # The two long tables come first, so that they stand side by side.
    for heading, names in sorted(
        summary.group_metrics(report).items(), key=lambda s: "@" not in s[1][0]
    ):
        yield _render_table(
            [
                build_element("th", heading, colspan="4"),
                *(comparison_headers if comparison else ()),
            ],
            map(render_row, names),
        )


def render_predicate_chart(result: Result) -> Html:
    """Render each predicate's count and metrics as bars, colored by group."""
    report = summary.get_report(result)
    columns, max_count = summary.list_predicate_metrics(report), report.predicates[0].relations
    baseline = result.baseline.predicates if isinstance(result, Comparison) else None
    rows = []
    for index, row in enumerate(report.predicates):
        cells = [_render_number(f"{row.relations:,}"), _render_bar(100 * row.relations / max_count)]
        for name in columns:
            baseline_value = baseline[index].metrics[name] if baseline else None
            cells += [
                _render_number(f"{row.metrics[name]:.1f}"),
                _render_bar(row.metrics[name], None, baseline_value),
            ]
        group = build_element("td", row.group, class_="muted")
        rows.append(
            build_element("tr", build_element("th", row.name), group, cells, class_=row.group)
        )
    headers = [
        build_element("th", header, colspan="2")
        for header in ("Predicate", "True relations", *columns)
    ]
    return _render_table(headers, rows)
