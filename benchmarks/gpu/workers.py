"""Each engine has a process of its own, since one may crash or hang, and their copies of WebGPU may clash."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.gpu.engines import ENGINES, Counts, Opened, Settings

_opened: list[Opened] = []  # in a worker: the model that it has open


class EngineError(Exception):
    pass


class Worker:
    """Its process starts at the first call, and again after a failure. What it writes goes to `log`."""

    def __init__(self, log: Path, patience: float) -> None:
        self.log, self.patience = log, patience
        self._process: Any = None

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self.log), daemon=True)
            self._process.start()
            theirs.close()
        result, error = None, f"no answer in {self.patience:g} s"
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(self.patience):
                result, error = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            error = f"its process ended with status {self._process.exitcode}"
        if error:
            self.stop()
            raise EngineError(error)
        return result

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.join()
            self._pipe.close()
        self._process = None


def _serve(pipe: Connection, log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(*arguments), ""))
        except Exception as error:  # each engine has exceptions of its own
            pipe.send((None, " ".join(f"{type(error).__name__}: {error}".split())[:200]))


def open_case(engine: str, case: Case, settings: Settings, log: Path) -> str | None:
    """What is wrong with the engine's first answer, or None."""
    _opened[:] = [ENGINES[engine](case, settings, log)]
    return case.fault(_opened[0][0]())


def count() -> Counts:
    return _opened[0][1]()


def take_turn() -> float:
    seconds = timing.turn(_opened[0][0])
    timing.wait_until_idle()
    return seconds


def close() -> None:
    _opened.clear()
