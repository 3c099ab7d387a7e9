"""Estimates, with llvm-mca, how near the product loops come to the peak of CPUs that are not at hand.

llvm-mca simulates a core's pipelines from LLVM's model of them, with all data in the first-level cache. A figure is the
share of the cycles that the loop's multiplications alone would take. The tool should be as new as llvmlite's LLVM.
"""

import argparse
import functools
import json
import subprocess
from collections.abc import Sequence

import numpy as np

import strop
from benchmarks.loops import Loop, assembly, product_loops
from strop.backends.cpu.targets import TARGETS

# LLVM's name for each, and the target that strop takes there.
CPUS = {
    "Cortex-A55": ("cortex-a55", "neon-dotprod"),
    "Cortex-A76": ("neoverse-n1", "neon-dotprod"),  # the same core; under its own name it gets the Cortex-A57's model
    "Neoverse V1": ("neoverse-v1", "neon-i8mm"),
    "Apple M1": ("apple-m1", "neon-dotprod"),
    "Ice Lake": ("icelake-server", "avx512-vnni"),
    "Zen 4": ("znver4", "avx512-vnni"),
    "Zen 3, as a control": ("znver3", "avx2"),
}
_TRIPS = 100


def _layer(shape: Sequence[int], filter_: Sequence[int], stride: int = 1) -> strop.Graph:
    b = strop.GraphBuilder(layout="NHWC")
    x, w = b.input("x", shape, np.float32), np.random.default_rng(0).standard_normal(filter_, np.float32)
    b.output("y", b.relu(b.conv(x, w, stride=stride) if len(filter_) == 4 else x @ w))
    return b.graph()


def _int8(graph: strop.Graph) -> strop.Graph:
    sample = np.random.default_rng(1).standard_normal(graph.inputs[0].shape, np.float32)
    return strop.quantize(graph, [sample], calibration="minmax", bias_correction=False, integer_io=True)


@functools.cache
def graphs() -> dict[str, strop.Graph]:
    floats = {
        "matmul": _layer((192, 384), (384, 1536)),
        "1×1": _layer((1, 14, 14, 96), (576, 96, 1, 1)),
        "3×3": _layer((1, 57, 57, 64), (128, 64, 3, 3), stride=2),
    }
    return floats | {f"int8 {name}": _int8(graph) for name, graph in floats.items()}


def _simulated(program: str, cpu: str, lines: Sequence[str]) -> dict[str, float]:
    name, target = CPUS[cpu]
    options = [f"-mtriple={TARGETS[target].machine.architecture}", f"-mcpu={name}", f"-iterations={_TRIPS}", "-json"]
    done = subprocess.run([program, *options], input="\n".join(lines), capture_output=True, text=True, check=True)
    return json.loads(done.stdout)["CodeRegions"][0]["SummaryView"]


def share_of_peak(program: str, cpu: str, loop: Loop) -> float:
    least = _simulated(program, cpu, loop.multiplies)["BlockRThroughput"]
    if cpu == "Cortex-A55":  # its model gives it two 128-bit multipliers, but its two have 64 bits each
        least = max(least, len(loop.multiplies))
    return least * _TRIPS / _simulated(program, cpu, loop.lines)["TotalCycles"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.other_cpus", description=__doc__)
    parser.add_argument("program", nargs="?", default="llvm-mca", help="by default, llvm-mca")
    program = parser.parse_args().program
    print(f"| CPU | {' | '.join(graphs())} |\n|---|{'--:|' * len(graphs())}")
    for cpu, (_, target) in CPUS.items():
        texts = [assembly(graph, target) for graph in graphs().values()]
        loops = [max(product_loops(text), key=lambda loop: len(loop.multiplies)) for text in texts]
        cells = [f"{share_of_peak(program, cpu, loop):.0%}" + " (spills)" * bool(loop.spills) for loop in loops]
        print(f"| {cpu} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
