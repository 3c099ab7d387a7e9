"""Bar charts that stretch to the page, with one bar or thousands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from strop.analysis.reports import Markup, tag

_FEWEST_SLOTS = 24  # so that a few bars are not huge
_MOST_WITH_GAPS = 200


@dataclass(frozen=True)
class Bar:
    value: float
    title: str
    anchor: str = ""
    tone: str = ""


def columns(bars: Sequence[Bar], unit: str, mark: float | None = None) -> Markup:
    """A value beyond the scale fills it. Each bar links to its row, and `mark` draws a line across."""
    values = [0, mark or 0, *(bar.value for bar in bars)]
    ticks = _ticks(min(filter(math.isfinite, values)), max(filter(math.isfinite, values)))

    def height(value: float) -> float:
        return round(min(max((value - ticks[0]) / (ticks[-1] - ticks[0]), 0.012), 1) * 100, 2)

    width = 0.8 if len(bars) <= _MOST_WITH_GAPS else 1
    shapes = [
        tag(
            "a",
            tag("title", bar.title),
            tag("rect", x=x, width=1, height=100, class_="slot"),
            tag("rect", x=x, y=round(100 - height(bar.value), 2), width=width, height=height(bar.value), class_="bar"),
            href=f"#{bar.anchor}",
            class_=bar.tone,
            tabindex=-1,
        )
        for x, bar in enumerate(bars)
    ]
    box = f"0 0 {max(len(bars), _FEWEST_SLOTS)} 100"
    lines = [
        tag("div", tag("span", f"{tick:g} {unit}"), class_="tick", style=f"bottom:{100 * n / (len(ticks) - 1)}%")
        for n, tick in enumerate(ticks)
    ]
    marks = [] if mark is None else [tag("div", class_="mark", style=f"bottom:{height(mark)}%")]
    return tag("div", *lines, tag("svg", *shapes, viewBox=box, preserveAspectRatio="none"), *marks, class_="columns")


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range, with some room above it."""
    span = high - low or 1
    power = 10.0 ** math.floor(math.log10(span / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 5)
    return [step * n for n in range(math.floor(low / step), math.floor(high / step) + 2)]


def shares(bars: Sequence[Bar]) -> Markup:
    """Parts of a whole, from the largest down."""
    rows = []
    for bar in sorted(bars, key=lambda bar: -bar.value):
        length = tag("div", tag("div", style=f"width:{bar.value:.2%}"), class_="track")
        rows += [tag("span", bar.title), length, tag("span", f"{bar.value:.1%}", class_="number")]
    return tag("div", *rows, class_="shares")
