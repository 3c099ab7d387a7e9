"""Chooses among a kernel's tunings by timing them on the device.

Compiling a shader takes far longer than running it, so a choice is not made for each kernel. It is made for a *class*
of them, with one kind and sizes of the same order, and the cache keeps it for every model on that device. A model may
spend only a few seconds on new classes. A kernel follows the known classes of its kind, and the nearest most.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Mapping

from strop.backends.gpu.emitting import KernelCode
from strop.backends.gpu.kernels.kernel import Slot
from strop.backends.gpu.variants import Tuning, Variant
from strop.ir import dims
from strop.ir.dims import Symbol
from strop.runtime.cache.entries import short_hash, source_hash
from strop.runtime.cache.folder import Folder
from strop.runtime.gpu.device import Device
from strop.runtime.gpu.plan import Plan, TooLarge
from strop.runtime.gpu.program import Dispatch, Memory, Stage
from strop.runtime.gpu.recording import Recorder
from strop.runtime.gpu.timing import Stopwatch
from strop.schedule.steps import Launch

_BUDGET = 3.0  # seconds for one model, beyond the first class of each kind
_LEAST_WORK = 1 << 19  # instructions; any tuning does less in about the time of a dispatch
_LONG_ENOUGH, _MOST_TRIES = 0.01, 5  # seconds for one tuning, and times that it runs
_SMALL_BINDING = 1 << 20  # bytes, which is room for the status and for joined constants

_known: dict[object, dict[str, list[float]]] = {}  # each style's seconds in each class, by adapter


class Tuner:
    def __init__(self, device: Device, folder: Folder | None) -> None:
        self._device, self._folder, self._spent = device, folder, 0.0
        self._name = f"{short_hash(device.adapter, source_hash(), length=32)}.note"
        self._times = _known.setdefault(self._name, {})
        if folder:
            with contextlib.suppress(OSError, ValueError, TypeError), (folder.path / self._name).open("rb") as file:
                folder.require_trust(os.fstat(file.fileno()))
                self._times.update(json.load(file))

    def choose(self, variant: Variant, launch: Launch, code: Callable[[Tuning], KernelCode]) -> Tuning:
        own = [round(math.log(max(extent, 1), 8)) for extent in variant.extents]
        name = " ".join(map(str, [variant.kind, *own]))
        may_spend = self._spent < _BUDGET or not self._alike(variant)
        if name not in self._times and len(set(variant.tunings)) > 1 and may_spend:
            default = code(variant.tunings[0])
            sizes = _sizes_for(variant, default, launch)
            if dims.evaluate(default.work, sizes) >= _LEAST_WORK and dims.evaluate(default.groups, sizes) > 0:
                self._measure(name, variant, lambda x: self._seconds(code(x), launch, sizes))
        # One class alone may mislead: its timing was noisy, or two styles came to the same tile there.
        weights = {x: 1 / (1 + 2 * math.dist(own, list(map(int, x.split()[1:]))) ** 2) for x in self._alike(variant)}
        losses = [sum(w * math.log(self._times[x][i]) for x, w in weights.items()) for i in range(len(variant.tunings))]
        return variant.tunings[losses.index(min(losses))]

    def _alike(self, variant: Variant) -> list[str]:
        return [name for name in self._times.copy() if name.split()[0] == variant.kind]

    def _measure(self, name: str, variant: Variant, timed: Callable[[Tuning], float]) -> None:
        start = time.perf_counter()
        seconds = {tuning: timed(tuning) for tuning in dict.fromkeys(variant.tunings)}
        self._spent += time.perf_counter() - start
        if all(map(math.isfinite, seconds.values())):
            self._times[name] = [seconds[tuning] for tuning in variant.tunings]
            if self._folder:
                with contextlib.suppress(OSError):
                    self._folder.write(self._name, [json.dumps(self._times).encode()])

    def _seconds(self, code: KernelCode, launch: Launch, sizes: Mapping[Symbol, int]) -> float:
        """On buffers of zeros. Of a long dispatch, only the first submission is timed."""
        device, needs = self._device, dict[Memory, list[dims.Dim]]()
        for number, x in enumerate(code.arguments):
            size = (x.plane or launch.buffers[x.number]).size if isinstance(x, Slot) else _SMALL_BINDING
            needs[Memory("room", number)] = [size]
        dispatch = Dispatch(code.shader("trial"), tuple(needs), code.sizes, code.groups, code.work, code.turns)
        try:
            plan = Plan(Stage(needs=needs, dispatches=[dispatch]), sizes, device.adapter.limits, device.most_work // 8)
        except TooLarge:
            return math.inf
        if len(needs) > device.adapter.limits.bindings:
            return math.inf
        recorder, stopwatch, calls = Recorder(device), Stopwatch(device), plan.submissions[0].calls
        recorder.use(plan, {memory: device.buffer(size) for memory, size in plan.needs.items()})
        stopwatch.seconds(recorder, calls)  # some drivers compile only now
        times = [stopwatch.seconds(recorder, calls) for _ in range(2)]
        while len(times) < _MOST_TRIES and sum(times) < _LONG_ENOUGH:
            times.append(stopwatch.seconds(recorder, calls))
        return min(times) * plan.value(code.groups) / sum(call.groups for call in calls)


def _sizes_for(variant: Variant, code: KernelCode, launch: Launch) -> dict[Symbol, int]:
    """The typical sizes, except that the variant's rows are as many as it assumes."""
    symbols = dims.symbols(*code.sizes, code.groups, code.work, code.turns, *(x.size for x in launch.buffers))
    sizes = {symbol: symbol.typical for symbol in symbols} | launch.starts
    count, assumed = variant.rows or (0, 0)
    if (free := sorted(dims.symbols(count), key=lambda symbol: symbol.serial)) and dims.typical(count) != assumed:
        sizes |= dict.fromkeys(free, 1)
        sizes[free[-1]] = max(assumed // max(dims.evaluate(count, sizes), 1), 1)
    return sizes
