"""Results as a Markdown table, with a line for each engine of each model."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from benchmarks.gpu.engines import EVERY_NODE, Counts
from benchmarks.race import Race

HEADER = (
    "| model | engine | ms | × strop's time | dispatches | kB to and from | MB in kernels | on the CPU |\n"
    "|---|---|--:|--:|--:|--:|--:|---|"
)


@dataclass
class Result:
    race: Race = field(default_factory=Race)
    counts: dict[str, Counts] = field(default_factory=dict)  # of each engine that ran, rightly or not

    def ratio(self, engine: str) -> float | None:
        """The engine's time over strop's: the median over the rounds."""
        return Race({x: times for x, times in self.race.seconds.items() if x in ("strop", engine)}).ratio


def lines(model: str, result: Result) -> Iterator[str]:
    race = result.race
    for engine in dict.fromkeys(["strop", *result.counts, *race.faults]):
        counts, ratio = result.counts.get(engine, Counts()), result.ratio(engine)
        cells = [
            model,
            engine,
            f"{race.median(engine) * 1e3:.4g}" if engine in race.seconds else race.faults[engine].partition(":")[0],
            f"{ratio:.2f}" if ratio else "",
            "" if counts.dispatches is None else str(counts.dispatches),
            "" if counts.transferred is None else f"{counts.transferred / 1e3:,.1f}",
            "" if counts.traffic is None else f"{counts.traffic / 1e6:,.2f}",
            counts.on_cpu,
        ]
        yield f"| {' | '.join(cells)} |"


def _mean(title: str, ratios: Mapping[str, float]) -> Iterator[str]:
    if ratios:
        mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
        yield f"- {title}: geometric mean **{mean:.2f}×** over {len(ratios)}, lowest {ratios[lowest]:.2f}× ({lowest})."


def summary(results: Mapping[str, Result]) -> Iterator[str]:
    """An engine that ran a model wholly on the CPU has not raced on the GPU, and is left out of the means."""

    def on_gpu(engine: str) -> dict[str, Result]:
        ran = {name: x for name, x in results.items() if {"strop", engine} <= x.race.seconds.keys()}
        return {name: x for name, x in ran.items() if all(x.counts[y].on_cpu != EVERY_NODE for y in ("strop", engine))}

    times = {
        engine: {name: ratio for name, x in on_gpu(engine).items() if (ratio := x.ratio(engine))}
        for engine in ("ONNX Runtime", "LiteRT", "PyTorch")
    }
    yield from _mean("The peer's time over strop's", times["ONNX Runtime"] | times["LiteRT"])
    for engine, ratios in times.items():
        yield from _mean(f"{engine}'s time over strop's", ratios)
    for what in ("dispatches", "transferred", "traffic"):
        pairs = {
            name: [getattr(x.counts[engine], what) for engine in ("ONNX Runtime", "strop")]
            for name, x in on_gpu("ONNX Runtime").items()
        }
        title = {"transferred": "bytes to and from the device", "traffic": "bytes in kernels"}.get(what, what)
        yield from _mean(f"ONNX Runtime's {title} over strop's", {n: a / b for n, (a, b) in pairs.items() if a and b})
    for name, result in results.items():
        yield from (f"- {name}, {engine} {fault}" for engine, fault in result.race.faults.items())
