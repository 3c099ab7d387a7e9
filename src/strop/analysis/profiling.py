"""Where a model's time goes, kernel by kernel."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.shapes import bind_shapes
from strop.ir.types import Array, show_shape
from strop.runtime.program import Step
from strop.runtime.runner import Runner
from strop.runtime.variables import Variables

if TYPE_CHECKING:
    from strop.runtime.gpu.runner import GpuRunner

_FEWEST_RUNS = 5


class Rate(NamedTuple):
    amount: float
    unit: str
    of_limit: float


@dataclass(frozen=True)
class Timing:
    """A rate is None where the step's sizes depend on data, or where it runs in a loop."""

    kernel: str
    nodes: tuple[str, ...]
    result: str
    microseconds: float
    share: float
    gflops: float | None
    gigabytes_per_second: float | None
    not_fused: str

    def rate(self, peak_gflops: float, peak_bandwidth: float) -> Rate | None:
        """That of arithmetic for a product, and that of memory for the rest."""
        if self.gflops:
            return Rate(self.gflops, "GFLOP/s", self.gflops / peak_gflops)
        if self.gigabytes_per_second:
            return Rate(self.gigabytes_per_second, "GB/s", self.gigabytes_per_second / peak_bandwidth)
        return None


def time_steps(
    runner: Runner | GpuRunner,
    inputs: Sequence[Array],
    seconds: float,
    count: int | None,
    state: Variables | None = None,
    undo: Callable[[], None] = lambda: None,
) -> list[Timing]:
    """The median time of each step that ran, over `count` runs or else for `seconds`.

    A step in a loop has the sum over the iterations. `undo` is called between the runs.
    """
    program, state = runner.program, state or Variables(runner.state, {}, 0)
    runner.run(inputs, state)
    runs: list[Array] = []
    end = time.perf_counter() + seconds
    while len(runs) < (count or _FEWEST_RUNS) or (count is None and time.perf_counter() < end):
        undo()
        runs.append(runner.step_seconds(inputs, state))
    times = np.median(runs, axis=0) * 1e6
    sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(program.inputs, inputs, strict=True))
    return [
        _timing(step, own, own / times.sum(), sizes)
        for step, own in zip(program.steps, times.tolist(), strict=True)
        if own
    ]


def _timing(step: Step, microseconds: float, share: float, sizes: Mapping[Symbol, int]) -> Timing:
    def rate(amount: Dim) -> float | None:
        amount = dims.substitute(amount, sizes)
        return amount / microseconds / 1e3 if isinstance(amount, int) and amount and not step.repeats else None

    result = step.result.dtype.name + show_shape(dims.substitute(dim, sizes) for dim in step.result.shape)
    rates = rate(2 * step.multiply_adds), rate(step.traffic)
    return Timing(step.kernel, step.sources, result, microseconds, float(share), *rates, step.unfused)


def by_kernel(timings: Sequence[Timing]) -> list[Timing]:
    """Adds up the steps that run the same kernel, as a decoder's layers do."""
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.kernel].append(timing)
    return list(map(_total, groups.values()))


def _total(steps: Sequence[Timing]) -> Timing:
    microseconds = sum(step.microseconds for step in steps)
    return replace(
        steps[0],
        nodes=tuple(dict.fromkeys(node for step in steps for node in step.nodes)),
        microseconds=microseconds,
        share=sum(step.share for step in steps),
        gflops=sum((step.gflops or 0) * step.microseconds for step in steps) / microseconds or None,
        gigabytes_per_second=sum((x.gigabytes_per_second or 0) * x.microseconds for x in steps) / microseconds or None,
    )


def chrome_trace(timings: Sequence[Timing]) -> dict[str, Any]:
    """For Perfetto or chrome://tracing: the median times, end to end."""
    starts = np.cumsum([0, *(timing.microseconds for timing in timings)]).tolist()
    events = [
        {"name": t.kernel, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": t.microseconds, "args": vars(t)}
        for t, start in zip(timings, starts, strict=False)
    ]
    return {"traceEvents": events}
