"""The page of `strop profile`."""

from collections import Counter
from collections.abc import Sequence

from strop.analysis.profiling import Rate, Timing
from strop.analysis.reports import Content, Line, Number, page, section, table, tag
from strop.analysis.reports.charts import Bar, columns, shares

_NODES_SHOWN = 3
_TIMES = "In running order. Click a column to go to its row."
_LIMITS = "Blue: of the peak arithmetic. Green: of main memory's speed, which data in a cache can pass."


def profile_page(
    model: str, summary: str, notes: Sequence[str], timings: Sequence[Timing], gflops: float, bandwidth: float
) -> str:
    kinds, counts = dict[str, float](), Counter[str]()
    lines, times, limits = [], [], []
    for number, timing in enumerate(timings):
        kind, rate = timing.kernel.rstrip("_0123456789"), timing.rate(gflops, bandwidth)
        kinds[kind] = kinds.get(kind, 0) + timing.share
        counts[kind] += 1
        lines.append(line := _line(number, timing, rate))
        tone, reached = "" if timing.gflops else "memory", rate.of_limit if rate else 0
        times.append(Bar(timing.microseconds, f"{timing.kernel}: {timing.microseconds:.1f} µs", line.anchor, tone))
        limits.append(Bar(100 * min(reached, 1.99), f"{timing.kernel}: {reached:.0%}", line.anchor, tone))
    return page(
        "strop profile",
        [model, *notes],
        tag("section", tag("strong", summary), class_="verdict"),
        section("Time by kind of kernel", shares([Bar(x, f"{kind} ({counts[kind]:,})") for kind, x in kinds.items()])),
        section("Time of each kernel", tag("p", _TIMES), columns(times, "µs")),
        section("Share of the machine's limit", tag("p", _LIMITS), columns(limits, "%", 100)),
        section("Kernels", table(lines)),
    )


def _line(number: int, timing: Timing, rate: Rate | None) -> Line:
    nodes = [tag("div", node) for node in timing.nodes]
    if rest := nodes[_NODES_SHOWN:]:
        nodes[_NODES_SHOWN:] = [tag("details", tag("summary", f"{len(rest)} more"), *rest)]
    cells: dict[str, Content | Number] = {
        "#": Number(str(number + 1), number),
        "Kernel": tag("div", timing.kernel, tag("small", timing.result), class_="whole"),
        "Time, µs": Number(f"{timing.microseconds:,.1f}", timing.microseconds),
        "Share": Number(f"{timing.share:.1%}", timing.share),
        "Rate": Number(f"{rate.amount:.1f} {rate.unit}", rate.amount) if rate else Number("", 0),
        "Of the limit": Number(f"{rate.of_limit:.0%}", rate.of_limit) if rate else Number("", 0),
        "Nodes": tag("div", *nodes, class_="name"),
        "Not fused with the next because": timing.not_fused,
    }
    return Line(cells, f"kernel{number}")
