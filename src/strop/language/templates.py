"""Renders a model's chat template in another process.

Jinja's sandbox keeps a template from files and from Python, but not from time or memory. Many of its operations, from
`*` to a format's width, can take any amount of either, and only a process can be limited as a whole.
"""

import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from strop.errors import InputError, ModelError, StropError, UnsupportedError
from strop.files.limits import Limit, PastLimit
from strop.runtime.system import limit_memory

SECONDS = Limit("STROP_MAX_TEMPLATE_SECONDS", 10)
MEMORY = Limit("STROP_MAX_TEMPLATE_MEMORY", 1 << 30)
TEXT = Limit("STROP_MAX_TEMPLATE_TEXT", 1 << 18)  # characters, beyond _GROWTH for each character of the variables
_GROWTH = 4


class Template:
    """Its process starts at the first use, and again after one that was stopped."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, variables: Mapping[str, Any]) -> str:
        """The variables have JSON's types."""
        earned = _GROWTH * len(json.dumps(variables, ensure_ascii=False))
        request = {"source": self._source, "variables": variables, "longest": TEXT.value + earned}
        with self._lock:
            worker, self._worker = self._worker, None  # it is kept only if it answers
            if worker is None or not worker.usable:
                worker = _Worker()
            answer = worker.ask(request | {"seconds": max(SECONDS.value, 1)})
            self._worker = worker
        if "refusal" in answer:
            raise InputError(f"the model's chat template refuses these messages: {answer['refusal']}")
        if "error" in answer:
            raise ModelError(f"the model's chat template failed: {answer['error']}")
        if "out_of_memory" in answer:
            raise PastLimit(f"the model's chat template needs over {MEMORY.value:,} bytes. {MEMORY.variable} sets that")
        TEXT.check(answer["length"], "the number of characters that the model's chat template wrote", earned)
        return str(answer["text"])


class _Worker:
    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise UnsupportedError("a chat template needs sys.executable to be a Python interpreter")
        command = [sys.executable, "-P", str(Path(__file__).with_name("template_worker.py"))]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._owner, pipe = os.getpid(), subprocess.PIPE
        try:
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, encoding="utf-8"
            )
            self._end = weakref.finalize(self, _end, self._process, self._owner)
            assert self._process.stdout
            # On Windows, a virtual environment's python.exe only launches the real one, which has another id.
            while not (line := self._process.stdout.readline()).strip().isdecimal():  # a sitecustomize may print
                if not line:
                    raise OSError("it ended at once")
            limit_memory(int(line), MEMORY.value)
        except OSError as error:
            raise StropError(f"cannot start {' '.join(command)} to render the chat template: {error}") from None

    @property
    def usable(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def ask(self, request: Mapping[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        try:
            with suppress(OSError):  # if it has ended, the answer is empty
                print(json.dumps(request), file=self._process.stdin, flush=True)
            if not (answer := self._process.stdout.readline()).endswith("\n"):
                cause = f"took over {request['seconds']} s, or crashed"
                raise PastLimit(f"the model's chat template {cause}. {SECONDS.variable} sets the limit")
        except BaseException:
            self._end()
            raise
        return dict(json.loads(answer))


def _end(process: "subprocess.Popen[str]", owner: int) -> None:
    if owner == os.getpid():  # a forked child leaves its parent's worker alone
        with suppress(OSError), process:
            process.kill()
