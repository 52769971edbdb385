"""The HTML report: a single page with no scripts and no external resources."""

from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path

from relscene.evaluation import summary
from relscene.evaluation.charts import render_metric_charts, render_predicate_chart
from relscene.evaluation.error_examples import render_error_example
from relscene.evaluation.report import Comparison
from relscene.evaluation.summary import Result
from relscene.markup import Html, build_document, build_element
from relscene.structures.graph import SceneGraph

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

ImageLocator = Callable[[SceneGraph], Path]


def as_html(result: Result, *, photo: ImageLocator | None = None) -> str:
    """Render a report or a comparison, with per-predicate charts and error examples.

    ``photo`` returns the image path of a true graph, as ``Dataset.photo`` does. Without a readable
    image, boxes are drawn on a placeholder.
    """
    result = result.include_display()
    title = summary.format_title(summary.get_report(result))
    style = files("relscene.evaluation").joinpath("report.css").read_text("utf-8")
    body = build_element("h1", title), _render_body(result, photo)
    return build_document(title, style, _CONTENT_SECURITY_POLICY, *body)


def _render_body(result: Result, locate_image: ImageLocator | None) -> Iterator[Html]:
    report, is_comparison = summary.get_report(result), isinstance(result, Comparison)
    baseline_note = " A red tick marks the baseline." * is_comparison
    conditions = summary.list_conditions(result)
    yield build_element(
        "dl", *((build_element("dt", k), build_element("dd", v)) for k, v in conditions)
    )
    for warning in summary.list_warnings(result):
        yield build_element("p", warning, class_="warning")

    yield build_element("h2", "Scores")
    interval_note = " A dark line spans the interval." * bool(report.bootstrap_samples)
    yield build_element("p", f"In percent.{interval_note}{baseline_note}", class_="muted")
    yield build_element(
        "div",
        render_metric_charts(result),
        class_="metrics" if is_comparison else "metrics two-column",
    )

    yield build_element("h2", "Predicates")
    yield build_element(
        "p", f"Those in the truth, most frequent first.{baseline_note}", class_="muted"
    )
    yield build_element("div", render_predicate_chart(result), class_="predicates")

    if report.error_examples:
        yield build_element("h2", "Worst misses")
        rule = f"Where misses outnumber hits the most, at R@{report.settings.ks[-1]}."
        yield build_element("p", rule, class_="muted")
    for example in report.error_examples:
        yield render_error_example(example, locate_image(example.truth) if locate_image else None)
