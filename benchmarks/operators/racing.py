"""Runs a case on strop and on its peer, each on one thread and through its Python API."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import strop
from benchmarks.engines import litert_runner, onnx_runtime_runner
from benchmarks.operators.case import Case

Runner = Callable[[], list[Any]]

MOST_TIMES_SLOWER, GRACE = 2, 20e-6
_BURST_SECONDS = 0.002
_ROUNDS, _MORE_ROUNDS = 3, 12


@dataclass(frozen=True)
class Result:
    """The seconds that a call takes, or else a fault."""

    ours: float = math.nan
    theirs: float = math.nan
    fault: str | None = None
    on_text: bool = False

    @property
    def is_slow(self) -> bool:
        return self.ours > MOST_TIMES_SLOWER * self.theirs + GRACE


def on_strop(model: bytes, inputs: list[np.ndarray]) -> Runner:
    session = strop.Session(model, threads=1, cache=False)
    feeds = {spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}
    return lambda: list(session.run(feeds).values())


def on_onnx_runtime(model: bytes, inputs: list[np.ndarray]) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return onnx_runtime_runner(session, inputs)


def on_litert(model: bytes, inputs: list[np.ndarray]) -> Runner:
    interpreter = Interpreter(model_content=model, num_threads=1)  # with XNNPACK, its default delegate
    return litert_runner(interpreter, [x.astype("S") if x.dtype == object else x for x in inputs])


PEERS = {"ONNX": on_onnx_runtime, "TFLite": on_litert}


def _best_of_burst(run: Runner) -> float:
    """CPU time, to which other programs add little. The first call only warms the caches, unless it is long."""
    times: list[float] = []
    while sum(times) < _BURST_SECONDS or (len(times) < 2 and times[0] < 10 * _BURST_SECONDS):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def race(case: Case, *, timed: bool = True) -> Result:
    model, inputs = case.build()
    engine = "the peer"
    try:
        peer = PEERS[case.format](model, inputs)
        expected = peer()
        engine = "strop"
        run = on_strop(model, inputs)
        results = run()
    except Exception as error:  # each engine has exceptions of its own
        return Result(fault=f"{engine} fails: {' '.join(str(error).split())[:300]}")
    if fault := case.fault(results, expected):
        return Result(fault=f"wrong: {fault}")
    if not timed:
        return Result()
    best = Result(math.inf, math.inf, on_text=any(np.asarray(x).dtype == object for x in (*inputs, *results)))
    del results, expected
    for done in range(1, _MORE_ROUNDS + 1):
        best = replace(best, ours=min(best.ours, _best_of_burst(run)), theirs=min(best.theirs, _best_of_burst(peer)))
        if done >= _ROUNDS and (not best.is_slow or best.ours > 2 * MOST_TIMES_SLOWER * best.theirs + GRACE):
            break  # only a doubtful case gets more rounds
    return best
