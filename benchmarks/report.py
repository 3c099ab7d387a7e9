"""Results as a Markdown table, as JSON and as a chart."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.engines import ENGINES
from benchmarks.race import Race

TRANSFORMERS, OTHERS, TINY = GROUPS = "float transformers", "other models over 1 ms", "tiny models"
_COLUMNS = ["model", "threads", *(f"{name} ms" for name in ENGINES), "× fastest peer", "GFLOP/s", "of FMA peak"]


@dataclass
class Row:
    model: str
    group: str
    threads: int
    race: Race
    operations: int | None
    peak_gflops: float

    @property
    def gflops(self) -> float | None:
        return (
            self.operations / self.race.median("strop") / 1e9
            if self.operations and "strop" in self.race.seconds
            else None
        )

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        race = fields.pop("race")
        return {
            **fields,
            "ratio": self.race.ratio,
            "fastest_peer": self.race.fastest_peer,
            "gflops": self.gflops,
            **race,
        }


def group_of(is_transformer: bool, race: Race) -> str:
    """On a tiny model the peers mostly pay for their Python call, which would lift a common mean."""
    if is_transformer:
        return TRANSFORMERS
    fastest = race.fastest_peer or next(iter(race.seconds), None)
    return OTHERS if fastest and race.median(fastest) > 1e-3 else TINY


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header() -> str:
    return "\n".join([_line(_COLUMNS), _line(["---", *["--:"] * (len(_COLUMNS) - 1)])])


def line(row: Row) -> str:
    race = row.race
    times = [
        f"{race.median(name) * 1e3:.4g}" if name in race.seconds else race.faults.get(name, "").partition(":")[0]
        for name in ENGINES
    ]
    speed = [f"{row.gflops:.1f}", f"{row.gflops / row.peak_gflops:.0%}"] if row.gflops else ["", ""]
    return _line([row.model, row.threads, *times, f"{race.ratio:.2f}" if race.ratio else "", *speed])


def _ratios(rows: Sequence[Row]) -> dict[int, dict[str, float]]:
    """By thread count, then by model."""
    ratios: dict[int, dict[str, float]] = {}
    for row in rows:
        if row.race.ratio:
            ratios.setdefault(row.threads, {})[row.model] = row.race.ratio
    return ratios


def geometric_means(rows: Sequence[Row]) -> dict[str, dict[int, float]]:
    """By group, then by thread count."""
    by_group = {group: _ratios([row for row in rows if row.group == group]) for group in GROUPS}
    return {
        group: {threads: statistics.geometric_mean(ratios.values()) for threads, ratios in by_threads.items()}
        for group, by_threads in by_group.items()
        if by_threads
    }


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def summary(rows: Sequence[Row]) -> Iterator[str]:
    yield _line(["group", "threads", "models", "geometric mean", "lowest", "of FMA peak"])
    yield _line(["---", "--:", "--:", "--:", "---", "--:"])
    for group, means in geometric_means(rows).items():
        for threads, mean in means.items():
            own = [row for row in rows if (row.group, row.threads) == (group, threads)]
            ratios, shares = _ratios(own)[threads], [row.gflops / row.peak_gflops for row in own if row.gflops]
            lowest = min(ratios, key=ratios.__getitem__)
            share = f"{statistics.geometric_mean(shares):.0%}" if shares else ""
            yield _line([group, threads, len(ratios), f"**{mean:.2f}×**", f"{ratios[lowest]:.2f}× ({lowest})", share])
    yield ""
    for threads, peak in {row.threads: row.peak_gflops for row in rows}.items():
        yield f"- The FMA peak on {_threads(threads)} is {peak:.0f} GFLOP/s."
    yield from dict.fromkeys(
        f"- {row.model}, {engine} {fault}" for row in rows for engine, fault in row.race.faults.items()
    )


def draw(rows: Sequence[Row], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    means = geometric_means(rows)
    by_group = {group: _ratios([row for row in rows if row.group == group]) for group in means}
    models = {group: list(dict.fromkeys(itertools.chain(*ratios.values()))) for group, ratios in by_group.items()}
    counts = [len(names) for names in models.values()]
    figure = Figure(figsize=(8, 1.4 + 0.4 * len(counts) + 0.3 * sum(counts)), layout="constrained")
    panels = figure.subplots(len(counts), sharex=True, squeeze=False, height_ratios=counts)[:, 0]
    for axes, (group, by_threads) in zip(panels, by_group.items(), strict=True):
        height, names = 0.8 / len(by_threads), models[group]
        for index, (threads, ratios) in enumerate(by_threads.items()):
            places = [names.index(model) - 0.4 + (index + 0.5) * height for model in ratios]
            bars = axes.barh(places, list(ratios.values()), height, label=_threads(threads))
            axes.bar_label(bars, fmt="%.2f", padding=2, size=7)
        stated = ", ".join(f"{mean:.2f}× on {_threads(threads)}" for threads, mean in means[group].items())
        axes.set_title(f"{group}: {stated}", loc="left", size=10)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(names)), names)
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("strop's speed over that of the fastest correct peer")
    panels[0].legend(loc="center right", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
