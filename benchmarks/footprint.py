"""Start-up time, peak memory, the arena, and scaling with threads and sizes. Prints Markdown tables."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import strop
from benchmarks import suites
from benchmarks.cases import Case
from benchmarks.timing import in_turns
from benchmarks.work import operations
from strop.backends.cpu.roofline import peak_gflops
from strop.ir.dims import typical
from strop.schedule import planning

# Each prints its peak memory in kB. `resource` would report the parent's, which a child inherits.
_REPORT = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"
_FEEDS = "import sys, numpy; arrays = list(numpy.load(sys.argv[2]).values())"
_STROP = "import strop; strop.Session(sys.argv[1])(*arrays)"
_ONNX_RUNTIME = (
    "import onnxruntime; s = onnxruntime.InferenceSession(sys.argv[1]);"
    "s.run(None, {spec.name: x for spec, x in zip(s.get_inputs(), arrays)})"
)
_GROWING = {"onnx/yunet_n_dynamic.onnx": (0, 2), "onnx/minilm.onnx": (0,), "tflite/mlperf_vww_fp32.tflite": (0,)}


def _fresh(code: str, case: Case, folder: Path, cache: str) -> tuple[float, float]:
    """Seconds and peak MB of a new process that gets one result. Python's own bytecode is cached, as once installed."""
    environment = {
        **os.environ,
        "STROP_CACHE_DIR": str(folder / cache),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", f"{_FEEDS}; {code}; {_REPORT}", case.path, folder / "inputs.npz"]
    start = time.perf_counter()
    printed = subprocess.run(command, env=environment, check=True, capture_output=True).stdout
    return time.perf_counter() - start, int(printed) / 1024


def start_up(name: str, case: Case, rounds: int, folder: Path) -> list[object]:
    np.savez(folder / "inputs.npz", *case.inputs)
    kinds = {"cached": _STROP, "cold": _STROP} | ({"peer": _ONNX_RUNTIME} if case.path.suffix == ".onnx" else {})
    results = [
        {kind: _fresh(code, case, folder, f"{name}-{n}" if kind == "cold" else "warm") for kind, code in kinds.items()}
        for n in range(rounds + 1)
    ][1:]  # the first round fills the caches

    def median(kind: str, field: int) -> float:
        return statistics.median(result[kind][field] for result in results)

    def cell(kind: str) -> str:
        if "peer" not in kinds:
            return f"{median(kind, 0):.2f}"
        return f"{median(kind, 0):.2f} ({statistics.median(r[kind][0] / r['peer'][0] for r in results):.2f}×)"

    peer = [f"{median('peer', 0):.2f}", f"{median('peer', 1):.0f}"] if "peer" in kinds else ["", ""]
    return [
        f"{case.path.stat().st_size / 1e6:.1f}",
        peer[0],
        cell("cached"),
        cell("cold"),
        peer[1],
        f"{median('cached', 1):.0f}",
    ]


def arena(case: Case) -> list[object]:
    """The planned bytes, against the most that are live at one step, with the inputs' shapes fixed."""
    arrange, plans = planning.arrange, []

    def watched(slots):
        plans.append(arrange(slots))
        return plans[-1]

    shapes = {spec.name: x.shape for spec, x in zip(strop.Session(case.path).inputs, case.inputs, strict=True)}
    planning.arrange = watched
    try:
        strop.Session(case.path, shapes=shapes, cache=False)
    finally:
        planning.arrange = arrange
    slots, ends = max(plans, key=len), {}
    for slot in slots:
        ends[slot] = typical(slot.size) + max((ends[lower] for lower in slot.below), default=0)
    live = max(sum(typical(s.size) for s in slots if s.first <= slot.first <= s.last) for slot in slots)
    return [max(ends.values()) // 1024, live // 1024, f"{max(ends.values()) / live:.2f}"]


def growth(case: Case, axis: int) -> list[object]:
    """Time and arena with one axis of the inputs ten times as long."""
    runners, sizes = {}, []
    for times in (1, 10):
        session, arrays = strop.Session(case.path, threads=1), [np.repeat(x, times, axis) for x in case.inputs]
        session(*arrays)
        runners[str(times)] = lambda session=session, arrays=arrays: session(*arrays)
        sizes.append(session._backend._idle[0].handler.arena[-1].size)
    seconds = in_turns(runners, rounds=9)
    ratio = statistics.median(b / a for a, b in zip(*seconds.values(), strict=True))
    return ["pixels" if axis else "batch", f"{ratio:.1f}×", f"{sizes[1] / sizes[0]:.1f}×"]


def scaling(case: Case) -> list[object]:
    """One thread against two, in turns with the peak probe, so that each ratio compares times of the same moment."""
    sessions = {threads: strop.Session(case.path, threads=threads) for threads in (1, 2)}
    runners = {f"model {n}": functools.partial(session, *case.inputs) for n, session in sessions.items()}
    peaks: dict[int, list[float]] = {1: [], 2: []}
    ratios, shares, work = [], [], operations(case)
    for _ in range(9):
        one, two = (times[0] for times in in_turns(runners, rounds=1).values())
        for threads, measured in peaks.items():
            measured.append(peak_gflops(threads, tries=2))
        ratios.append(one / two)
        shares.append(work / one / 1e9 / peaks[1][-1])
    probe = statistics.median(b / a for a, b in zip(*peaks.values(), strict=True))
    return [f"{statistics.median(ratios):.2f}×", f"{probe:.2f}×", f"{statistics.median(shares):.0%}" if work else ""]


def _table(header: str, rows: Iterator[list[object]]) -> None:
    print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("table", choices=["start", "arena", "scaling", "growth"])
    parser.add_argument("patterns", nargs="*", default=["full"], metavar="PATTERN")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cases = suites.select(arguments.patterns)
    if arguments.table == "start":
        with tempfile.TemporaryDirectory() as folder:
            header = (
                "model | file, MB | ONNX Runtime, s | strop cached, s | strop cold, s | ONNX Runtime, MB | strop, MB"
            )
            _table(
                header,
                ([name, *start_up(name, case(), arguments.rounds, Path(folder))] for name, case in cases.items()),
            )
    elif arguments.table == "scaling":
        header = "model | two threads against one | the probe's two against one | one thread, of the probe"
        _table(header, ([name, *scaling(case())] for name, case in cases.items()))
    elif arguments.table == "arena":
        _table("model | arena, kB | most live, kB | ratio", ([name, *arena(case())] for name, case in cases.items()))
    else:
        chosen = (
            (name, case, axis)
            for path, axes in _GROWING.items()
            for name, case in suites.select([path]).items()
            for axis in axes
        )
        _table("model | ten times the | time | arena", ([name, *growth(case(), axis)] for name, case, axis in chosen))


if __name__ == "__main__":
    main()
