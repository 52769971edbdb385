"""A run's losses as an SVG image with one chart per stage."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relscene.markup import Html, build_element

_WIDTH, _HEIGHT, _COLUMN_COUNT = 380, 240, 3
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 34, 36
_SERIES = {"losses": ("training", "#2563eb"), "held_out": ("validation", "#d97706")}

type Row = Mapping[str, Any]


def render_loss_curves(rows: Sequence[Row]) -> str:
    """Plot each stage's total loss against the epoch, from the rows of the run's log."""
    stages = defaultdict(list)
    for row in rows:
        if row["losses"]:
            stages[row["stage"]].append(row)
    charts = []
    for index, stage in enumerate(stages.items()):
        offset = f"translate({index % _COLUMN_COUNT * _WIDTH} {index // _COLUMN_COUNT * _HEIGHT})"
        charts.append(build_element("g", _render_chart(*stage), transform=offset))
    return build_element(
        "svg",
        build_element("rect", width="100%", height="100%", fill="#fff"),
        charts,
        xmlns="http://www.w3.org/2000/svg",
        width=str(min(len(charts), _COLUMN_COUNT) * _WIDTH),
        height=str(-(-len(charts) // _COLUMN_COUNT) * _HEIGHT),
        font_family="sans-serif",
        font_size="11",
    )


def _render_chart(title: str, rows: list[Row]) -> Iterator[Html]:
    series = {
        key: [(row["epoch"], sum(row[key].values())) for row in rows if row.get(key)]
        for key in _SERIES
    }
    values = [value for points in series.values() for _, value in points]
    minimum, span, last_epoch = min(values), max(values) - min(values) or 1, rows[-1]["epoch"] or 1

    def scale_x(epoch: float) -> str:
        return f"{_LEFT + epoch / last_epoch * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def scale_y(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - (value - minimum) / span * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    yield build_element("text", title, x=scale_x(0), y="20", font_size="13", font_weight="bold")
    for fraction in (0, 0.5, 1):
        value, epoch = minimum + fraction * span, fraction * last_epoch
        x, y = scale_x(epoch), scale_y(value)
        yield build_element("path", d=f"M{_LEFT} {y}H{_WIDTH - _RIGHT}", stroke="#e2e6ec")
        yield build_element(
            "text", f"{value:.3g}", x=str(_LEFT - 6), y=y, dy="4", text_anchor="end"
        )
        label = f"{epoch:g}" if fraction else "epoch 0"
        yield build_element("text", label, x=x, y=str(_HEIGHT - 20), text_anchor="middle")
    for index, (key, (label, color)) in enumerate(_SERIES.items()):
        if points := " ".join(f"{scale_x(epoch)},{scale_y(value)}" for epoch, value in series[key]):
            yield build_element(
                "polyline", points=points, fill="none", stroke=color, stroke_width="1.5"
            )
            yield build_element("text", label, x=str(_WIDTH - 125 + 55 * index), y="20", fill=color)
