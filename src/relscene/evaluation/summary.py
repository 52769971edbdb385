"""The content that the text report and the HTML report share."""

from collections.abc import Iterator

from relscene.datasets.selection import format_name_list
from relscene.evaluation.report import CONFIDENCE, SPARSE_LABELS_NOTE, Comparison, Interval, Report

Result = Report | Comparison


def get_report(result: Result) -> Report:
    """Return ``result``, or the non-baseline report of a comparison."""
    return result.report if isinstance(result, Comparison) else result


def format_title(report: Report) -> str:
    """Format the task, protocol and image count."""
    images = f"{report.images:,} image{'s' * (report.images != 1)}"
    return f"{report.settings.title}, {report.protocol} protocol, {images}"


def list_conditions(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each further condition that the metrics depend on."""
    report = get_report(result)
    settings, unscored_count = report.settings, report.images_without_relations
    unscored = f"; images with none are not scored ({unscored_count:,})" if unscored_count else ""
    yield "Protocol", settings.protocol.summary
    yield "Constraint", f"{report.constraint}; ng- is without it"
    yield "Relations", f"{report.relations:,} true{unscored}"
    present_count = len(report.predicates)
    if report.divides_by_vocabulary:
        yield (
            "Mean recall",
            f"divides by the whole vocabulary: {report.divisor}, {present_count} present",
        )
    else:
        yield "Mean recall", f"divides by the predicates present in the truth: {present_count}"
    yield "Groups", report.group_rule
    if report.zero_shot_relations is not None:
        yield "Zero-shot", f"{report.zero_shot_relations:,} of the true relations"
    displays = {"Displayed": report.display}
    if isinstance(result, Comparison):
        displays["By the baseline"] = result.baseline.display
    for name, display in displays.items():
        yield name, f"{display.relation_count:,} relations {display.rule}"
    yield "Sparse labels", SPARSE_LABELS_NOTE
    if "attribute-recall" in report.metrics:
        yield "Attributes", "pooled over matched objects that have a true attribute"
    for kind, counts in report.unknown_names.items():
        if counts:
            names = format_name_list(map(repr, counts), 10)
            yield f"Unknown {kind}", f"{len(counts):,} predicted but not in the truth: {names}"
    if settings.resamples:
        paired = ", the same for both; * excludes zero" if isinstance(result, Comparison) else ""
        yield "Intervals", f"{CONFIDENCE}%, from {settings.resamples:,} resamples of images{paired}"


def group_metrics(report: Report) -> dict[str, list[str]]:
    """Return the metric names by section heading."""
    groups: dict[str, list[str]] = {
        "Open Images": [],
        "With the constraint": [],
        "Without the constraint": [],
        "Displayed relations": [],
        "Whole ranking": [],
        "Objects alone": [],
        "Attributes": [],
    }
    open_images, constrained, unconstrained, displayed, ranking, objects, attributes = (
        groups.values()
    )
    for name in report.metrics:
        if "@" in name:
            (unconstrained if name.startswith("ng-") else constrained).append(name)
        elif name in report.display.metrics:
            (ranking if name == "ranking-AP" else displayed).append(name)
        elif name.startswith("attribute-"):
            attributes.append(name)
        else:
            (objects if name in ("mAP", "object-recall") else open_images).append(name)
    return {heading: names for heading, names in groups.items() if names}


def list_predicate_metrics(report: Report) -> list[str]:
    """Return the per-predicate metrics to display: recall at the largest K, and any AP."""
    k = report.settings.ks[-1]
    return [name for name in report.predicates[0].metrics if name.endswith((f"@{k}", "rel", "phr"))]


def list_warnings(result: Result) -> list[str]:
    """Return the report's warnings, followed by those that only the baseline has."""
    warnings = get_report(result).warnings
    baseline_warnings = result.baseline.warnings if isinstance(result, Comparison) else []
    return warnings + [
        f"Baseline: {warning}" for warning in baseline_warnings if warning not in warnings
    ]


def format_interval(interval: Interval | None, sign: str = "") -> str:
    """Format ``interval``, or return an empty string for None."""
    return f"[{interval[0]:{sign}.2f}, {interval[1]:{sign}.2f}]" if interval else ""


def format_difference(comparison: Comparison, name: str) -> list[str]:
    """Format the baseline's value, the difference from it, and the paired interval."""
    return [
        f"{comparison.baseline.metrics[name]:.2f}",
        f"{comparison.differences[name]:+.2f}",
        format_interval(comparison.intervals.get(name), "+")
        + " *" * comparison.is_significant(name),
    ]
