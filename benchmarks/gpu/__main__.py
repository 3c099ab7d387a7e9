"""Races strop on a GPU against ONNX Runtime's WebGPU provider and LiteRT's GPU accelerator. Prints a Markdown table.

With no MODEL it races the suite `ready`, and then checks strop's answers on every other real model. The exit status is
1 if an answer of strop's is wrong.

Method:
- Each engine has its own process and its default settings, but LiteRT is held to float32 when strop is. They take turns
  in each round. A run goes from NumPy arrays to NumPy arrays. An engine whose answer is wrong is not timed.
- With float16, a tolerance is at least 0.02. ONNX Runtime has no such setting, and keeps to the file's types.
- The peers take the best adapter and cannot be given another. To race on another, hide the rest with VK_DRIVER_FILES.
- Counts are of one run after the first. ONNX Runtime's dispatches are the "Starting program" lines of its log, one for
  each. Its bytes come from its profile: the model's inputs and outputs and its Memcpy nodes are transfers, and a kernel
  reads and writes each tensor of its node once. strop's come from its plan, by the same rule. LiteRT tells neither.
- Where PyTorch with CUDA and transformers are installed, they run ResNet-50, MobileNetV2 and MiniLM for scale: in eager
  mode, with random weights and without TF32. That has never been run on a GPU.
"""

import argparse
import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import cases, suites
from benchmarks.cases import Case
from benchmarks.gpu import engines, language, report, workers
from benchmarks.gpu.engines import Settings
from benchmarks.gpu.workers import EngineError, Worker
from strop import StropError
from strop.runtime.gpu.adapters import adapter_named, adapters

_FLOAT16_TOLERANCE = 0.02


def race(case: Case, entrants: Mapping[str, Worker], settings: Settings, rounds: int) -> report.Result:
    """With no rounds, it only checks the answers."""
    if settings.precision == "float16":
        case = replace(case, rules=[x | {"tolerance": max(x["tolerance"], _FLOAT16_TOLERANCE)} for x in case.rules])
    result = report.Result()
    seconds, faults = result.race.seconds, result.race.faults
    for name, worker in entrants.items():
        try:
            wrong = worker.call(workers.open_case, name, case, settings, worker.log)
            result.counts[name] = worker.call(workers.count)
        except EngineError as error:
            faults[name] = f"fails: {error}"
            continue
        if wrong and name != "PyTorch":
            faults[name] = f"wrong: {wrong}"
        else:
            seconds[name] = []
    for number in range(rounds):
        for name in list(seconds)[:: -1 if number % 2 else 1]:
            try:
                seconds[name].append(entrants[name].call(workers.take_turn))
            except EngineError as error:
                faults[name] = f"fails: {error}"
                del seconds[name]
    for name in result.counts:
        with contextlib.suppress(EngineError):
            entrants[name].call(workers.close)
    return result


def race_all(
    chosen: Mapping[str, Callable[[], Case]], pool: Mapping[str, Worker], settings: Settings, rounds: int
) -> bool:
    """Whether all of strop's answers are right."""
    results = {}
    print(report.HEADER)
    for name, open_case in chosen.items():
        case = open_case()
        wanted = ["strop", engines.PEERS.get(case.path.suffix), engines.IN_PYTORCH.fullmatch(name) and "PyTorch"]
        results[name] = race(case, {x: worker for x, worker in pool.items() if x in wanted}, settings, rounds)
        print(*report.lines(name, results[name]), sep="\n", flush=True)
    print("", *report.summary(results), sep="\n", flush=True)
    return not any("strop" in result.race.faults for result in results.values())


def check_all(chosen: Mapping[str, Callable[[], Case]], worker: Worker, settings: Settings) -> bool:
    right = 0
    for name, open_case in chosen.items():
        result = race(open_case(), {"strop": worker}, settings, 0)
        right += not result.race.faults
        if fault := result.race.faults.get("strop"):
            print(f"- {name}, strop {fault}", flush=True)
        elif left := result.counts["strop"].on_cpu:
            print(f"- {name}, strop leaves {left} on the CPU", flush=True)
    print(f"- strop is right on {right} of the {len(chosen)} other real models.")
    return right == len(chosen)


def _other_real_models() -> dict[str, Callable[[], Case]]:
    folder = Path(os.environ["STROP_TEST_MODELS"])
    names = [name for name, entry in cases.manifest(folder, "").items() if "refuse" not in entry]
    return {name: partial(cases.recorded, folder, name) for name in names if name not in suites.SUITES["ready"]}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", metavar="MODEL", help="a suite, a model, or a part of models' names")
    parser.add_argument("--device", default="gpu", help="by default, the best hardware GPU")
    parser.add_argument("--precision", choices=["float32", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="turns for each engine; by default, 7")
    parser.add_argument("--no-peers", action="store_true", help="time strop alone")
    parser.add_argument("--language", type=Path, metavar="FILE", help="a language model with float weights, to check")
    parser.add_argument("--patience", type=float, default=600, metavar="SECONDS", help="before an engine is ended")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("rounds must be at least 1")
    try:
        chosen, adapter = suites.select(arguments.patterns or ["ready"]), adapter_named(arguments.device)
    except (LookupError, StropError) as error:
        parser.error(str(error))
    if adapter != adapters()[0] and not arguments.no_peers:
        parser.error(f"the peers would run on {adapters()[0].name}. Hide it with VK_DRIVER_FILES, or give --no-peers")
    settings = Settings(arguments.device, adapter.name, arguments.precision)
    print(f"{adapter.name} ({adapter.kind}, {adapter.interface}, {adapter.driver}), {settings.precision}\n")

    with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
        names = ["strop"] if arguments.no_peers else list(engines.ENGINES)
        pool = {name: Worker(Path(logs, f"{name}.log"), arguments.patience) for name in names}
        for worker in pool.values():
            stack.callback(worker.stop)
        if "PyTorch" in pool and not (importlib.util.find_spec("torch") and pool["PyTorch"].call(engines.has_cuda)):
            pool.pop("PyTorch").stop()
        is_right = race_all(chosen, pool, settings, arguments.rounds)
        if not arguments.patterns:
            is_right &= check_all(_other_real_models(), pool["strop"], settings)
        if path := arguments.language:
            try:
                is_same, line = pool["strop"].call(language.check_and_time, path, settings, min(arguments.rounds, 3))
            except EngineError as error:
                is_same, line = False, f"fails: {error}"
            print(f"- {path.name}, strop {line}.")
            is_right &= is_same
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
