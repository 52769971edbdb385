"""Text and JSON formatting of audits: counts, analysis, frequency charts and issues."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.cells import cell_len, set_cell_size

from relscene.datasets.analysis_summary import build_analysis_record, format_analysis, rank_counts
from relscene.datasets.audit import Audit
from relscene.datasets.dataset import ValidationIssue
from relscene.markup import escape_control_characters

_CHART_ROW_COUNT, _CHART_HEAD_COUNT = 20, 10
_NAME_WIDTH, _BAR_WIDTH = 24, 36
_EIGHTH_BLOCKS = " ▏▎▍▌▋▊▉"
_CHART_TITLES = {
    "predicate_counts": "Predicates",
    "object_counts": "Object classes",
    "attribute_counts": "Attributes",
}


def build_summary_record(
    audits: Sequence[Audit], issues: Sequence[ValidationIssue]
) -> dict[str, Any]:
    """Return all counts and issues as JSON data."""
    return {
        "splits": [
            {"file": str(audit.dataset.path), "format": audit.dataset.format}
            | {"split": audit.dataset.split, "notes": list(audit.dataset.notes)}
            | _collect_totals(audit)
            | {field: rank_counts(getattr(audit, field)) for field in _CHART_TITLES}
            | ({"analysis": build_analysis_record(audit.analysis)} if audit.analysis else {})
            for audit in audits
        ],
        "problems": [issue._asdict() | {"file": str(issue.file)} for issue in issues],
    }


def format_summary(
    audits: Sequence[Audit], issues: Sequence[ValidationIssue], *, use_unicode: bool = True
) -> Iterator[str]:
    """Yield the summary as text lines. The bars are ASCII unless ``use_unicode`` is true."""
    for audit in audits:
        dataset = audit.dataset
        yield escape_control_characters(f"{dataset.title}: {dataset.format}, {dataset.path}")
        for name, count in _collect_totals(audit).items():
            yield f"  {count:>9,}  {name.replace('_', ' ')}"
        yield from (f"  note: {escape_control_characters(note)}" for note in dataset.notes)
        yield ""
        if audit.analysis:
            yield from format_analysis(audit.analysis)
    for field, title in _CHART_TITLES.items():
        counts: Counter[str] = Counter()
        for audit in audits:
            counts.update(getattr(audit, field))  # unlike +, this keeps zero counts
        if counts.total():
            yield from _format_chart(title, rank_counts(counts), use_unicode=use_unicode)
            yield ""
    kind_counts = Counter(issue.kind for issue in issues)
    for kind, count in kind_counts.items():
        yield f"{kind.capitalize()} ({count:,})"
        yield from (f"  {escape_control_characters(str(i))}" for i in issues if i.kind == kind)
        yield ""
    totals = ", ".join(f"{count:,} {kind}" for kind, count in kind_counts.items())
    yield f"Problems: {totals}" if issues else "No problems."


def _collect_totals(audit: Audit) -> dict[str, int]:
    return {
        "images": len(audit.dataset.graphs),
        "photos_found": len(audit.image_paths),
        "objects": audit.object_counts.total(),
        "attributes": audit.attribute_counts.total(),
        "relations": audit.predicate_counts.total(),
        "images_without_relations": audit.relationless_image_count,
        "repeated_relations": audit.duplicate_relation_count,
        "relations_of_a_box_to_itself": audit.self_relation_count,
    }


def _format_chart(title: str, ranked_counts: dict[str, int], *, use_unicode: bool) -> Iterator[str]:
    """Chart the most frequent names, then evenly spaced ranks down to the rarest."""
    names, counts = list(ranked_counts), np.array(list(ranked_counts.values()))
    median_rank = int(np.searchsorted(counts.cumsum(), counts.sum() / 2)) + 1
    yield (
        f"{title}: {len(counts):,}. The first {median_rank:,} cover half of all occurrences; "
        f"{np.count_nonzero(counts < 10):,} have fewer than 10, "
        f"{np.count_nonzero(counts == 0):,} none."
    )
    ranks = list(range(len(names)))
    if len(ranks) > _CHART_ROW_COUNT:
        tail = np.linspace(_CHART_HEAD_COUNT, ranks[-1], _CHART_ROW_COUNT - _CHART_HEAD_COUNT)
        ranks = ranks[:_CHART_HEAD_COUNT] + tail.round().astype(int).tolist()
    labels = [escape_control_characters(names[rank]) for rank in ranks]
    width = min(max(map(cell_len, labels)), _NAME_WIDTH)
    for rank, label in zip(ranks, labels, strict=True):
        count = int(counts[rank])
        eighths = -(-count * _BAR_WIDTH * 8 // int(counts[0]))  # rounded up, so that 1 is visible
        unicode_bar = "█" * (eighths // 8) + _EIGHTH_BLOCKS[eighths % 8]
        bar = unicode_bar if use_unicode else "#" * -(-eighths // 8)
        yield f"  {rank + 1:>5}  {set_cell_size(label, width)} {count:>9,}  {bar}".rstrip()
