"""The page of `strop compare`."""

import math
from collections.abc import Sequence

from strop.analysis.comparing import Comparison, Row
from strop.analysis.reports import Content, Line, Markup, Number, page, section, table, tag
from strop.analysis.reports.charts import Bar, columns
from strop.ir.types import show_shape

_SNR = (
    "In running order; higher is closer. The dashed line is the bar, and equal tensors fill the scale."
    " Click a column to go to its row."
)


def comparison_page(found: Comparison, a: str, b: str, inputs: Sequence[str]) -> str:
    outputs = [_line(found, row, f"output{n}", n) for n, row in enumerate(found.outputs)]
    layers = [_line(found, row, f"layer{n}", n) for n, row in enumerate(found.layers)]
    pairs = list(zip(found.layers, layers, strict=True))
    headline, *details = (line[0].upper() + line[1:] + "." for line in found.verdict())
    link = [tag("a", "Go to that layer", href=f"#{x.anchor}") for row, x in pairs if row is found.first_diverging]
    verdict = tag("strong", headline), *(tag("p", line) for line in details), *link
    sections = [tag("section", *verdict, class_=f"verdict {'good' if found.agree else 'bad'}")]
    sections.append(section("Outputs", table(outputs)))
    if layers:
        snr = [Bar(row.gap.snr, f"{row.name}: {row.gap.snr:.1f} dB", x.anchor, x.tone) for row, x in pairs]
        errors = [Bar(_error(row), f"{row.name}: {_error(row):.3g}%", x.anchor, x.tone) for row, x in pairs]
        sections += [
            section("Signal-to-noise ratio", tag("p", _SNR), columns(snr, "dB", found.min_snr)),
            section("Largest error", tag("p", "As a share of the tensor's largest value."), columns(errors, "%")),
            section("L" + found.coverage()[1:], table(layers)),
        ]
    return page("strop compare", [f"A: {a}", f"B: {b}", *inputs], *sections)


def _error(row: Row) -> float:
    error, peak = row.gap.largest_error, row.gap.peak
    return 100 * error / peak if peak > 0 else math.inf if error else 0


def _line(found: Comparison, row: Row, anchor: str, number: int) -> Line:
    gap = row.gap
    cells: dict[str, Content | Number] = {
        "#": Number(str(number + 1), number),
        "In A": _named(row.name, row.node),
        "In B": _named(row.other_name or "", row.other_node),
        "Matched by": row.matched_by or "",
        "Shape": tag("span", show_shape(row.shape), class_="whole"),
        "SNR, dB": Number(f"{gap.snr:.1f}".replace("inf", "∞"), gap.snr),
        "Cosine": Number(f"{gap.cosine:.6f}", gap.cosine),
        "Largest error": Number(f"{gap.largest_error:.3g}", gap.largest_error),
        "Remark": tag("span", found.remark(row), class_="remark"),
    }
    return Line(cells, anchor, "passing" if row.recovers else "bad" if found.diverges(row) else "")


def _named(name: str, node: str) -> Markup:
    return tag("div", name, tag("small", node), class_="name")
