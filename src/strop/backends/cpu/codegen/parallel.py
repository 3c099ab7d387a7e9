"""A module that is compiled in pieces, on other threads, while the rest of it is still being generated."""

import re
from concurrent.futures import Executor, Future

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.target import Target

# In characters of IR.
_BATCH = 60_000
_LONGEST_OPTIMIZED = 100_000  # of a function that is not hot: LLVM's optimizing takes quadratic time on long ones
_LONGEST_COLD = 10_000  # of a cold one that is optimized all the same, as a piece of its own would cost as much


class ParallelModule(Module):
    def __init__(self, target: Target, executor: Executor) -> None:
        super().__init__(target)
        self._executor, self._sent = executor, 0
        self._compiled: set[str] = set()
        self._objects: list[Future[bytes]] = []

    def add(self, function: Function, stem: str, *, exported: bool = False) -> str:
        before = len(self._definitions)
        name = super().add(function, stem, exported=exported)
        longest = _LONGEST_COLD if function.cold else _LONGEST_OPTIMIZED
        if not function.hot and sum(map(len, self._definitions[before:])) > longest:
            self._send(before)
            self._send(before + 1, optimized=False)
        elif sum(map(len, self._definitions[self._sent :])) > _BATCH:
            self._send(len(self._definitions))
        return name

    def _send(self, end: int, *, optimized: bool = True) -> None:
        piece, fresh = Module(self.target, optimized=optimized), self._definitions[self._sent : end]
        piece._definitions = [text.replace("define internal", "define hidden", 1) for text in fresh]
        named = set(re.findall(r"@(\w+)", "".join(fresh)))
        piece._declarations = self._declarations | {
            name: f"declare hidden void @{name}()" for name in sorted(named & self._compiled)
        }
        self._objects.append(self._executor.submit(piece.object_code))
        self._compiled.update(re.findall(r"^define .*?@(\w+)", "".join(fresh), re.MULTILINE))
        self._sent = end

    def finish(self) -> list[Future[bytes]]:
        """The object file of each piece, in the order that `link` needs."""
        self._send(len(self._definitions))
        return self._objects
