"""Exports and checks in another process, so that a crash or a hang is one more finding."""

import faulthandler
import multiprocessing
import os
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from fnmatch import fnmatchcase
from functools import partial

from tests.zoo import checking, estimators, exports
from tests.zoo.architectures import ARCHITECTURES

SECONDS = 600  # for one export or one check
NAMES = [
    *(f"{name}-{exporter}" for name in ARCHITECTURES for exporter in ("script", "dynamo", "pt2", "compile")),
    *(f"{name}-skl2onnx" for name in estimators.ESTIMATORS),
]


def names_matching(patterns):
    return [name for name in NAMES if any(fnmatchcase(name, pattern) for pattern in patterns)]


def export(folder):
    name, exporter = folder.name.rsplit("-", 1)
    folder.mkdir(parents=True, exist_ok=True)
    if exporter == "skl2onnx":
        estimators.export(estimators.ESTIMATORS[name], folder)
    elif exporter == "pt2":
        from tests.zoo import programs

        programs.export(ARCHITECTURES[name], folder)
    else:
        from tests.zoo import networks

        networks.export(ARCHITECTURES[name], exporter, folder)


def fault_when_compiled(shapes, folder):
    from tests.zoo import programs

    return programs.fault_when_compiled(ARCHITECTURES[folder.name.removesuffix("-compile")], shapes)


def with_deadline(function, folder):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a failing TorchScript prints its whole graph, from C++
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    try:
        return function(folder)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Worker:
    """One process for all calls, since PyTorch takes long to import. It is replaced when it dies."""

    def __init__(self):
        self.pool = None

    def fault_of(self, function, folder):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(with_deadline, function, folder).result()
        except BrokenProcessPool:
            self.pool = None
            return f"the process crashed, or took over {SECONDS} s"


def judge(worker, check, folder, count, runs):
    start = time.perf_counter()
    if fault := worker.fault_of(check, folder):
        count["failed in strop"] += 1
        print(f"FAILED   {folder.name}: {fault}", flush=True)
    else:
        count["right in strop"] += 1
        print(f"right    {folder.name}: {runs}, {time.perf_counter() - start:.1f} s", flush=True)


def campaign(names, root, only, shapes=2):
    """Prints a line for each export and a summary. Returns whether strop was right on all, and there were any."""
    worker, counts = Worker(), defaultdict(Counter)
    for name in names:
        folder, count = root / name, counts[name.rsplit("-", 1)[1]]
        if name.endswith("-compile"):  # nothing is exported
            if only is None:
                count["tried"] += 1
                judge(worker, partial(fault_when_compiled, shapes), folder, count, f"{shapes} runs")
            continue
        if not exports.is_made(folder):
            if only == "check":
                continue
            if fault := worker.fault_of(export, folder):
                exports.give_up(folder, f"the exporter fails: {fault}")
        count["tried"] += 1
        if reason := exports.why_unusable(folder):
            print(f"unusable {name}: {reason}", flush=True)
            continue
        cases = exports.cases_of(folder)
        faithful = sum(case.faithful for case in cases)
        count["usable"] += 1
        count["faithful at three shapes"] += faithful >= 3
        runs = f"{len(cases)} runs, {faithful} faithful"
        if only == "export":
            print(f"exported {name}: {runs}", flush=True)
        else:
            judge(worker, checking.fault_of, folder, count, runs)
    for exporter, count in counts.items():
        print(f"{exporter}: " + ", ".join(f"{number} {what}" for what, number in count.items()))
    total = sum(counts.values(), Counter())
    return total["usable"] + total["right in strop"] > 0 and not total["failed in strop"]
