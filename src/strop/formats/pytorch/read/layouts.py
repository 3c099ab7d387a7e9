"""Which tensors share memory, as the strides that PyTorch declares tell."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from strop.builder import GraphBuilder
from strop.errors import UnsupportedError
from strop.formats.pytorch.read.formulas import Interpreter
from strop.formats.pytorch.read.program import Body, Call, Declared, Name, Size
from strop.formats.pytorch.read.registry import Target, target_of

_ANY_SIZE = 720  # stands for a size that data decides


def written_by(call: Call, target: Target) -> list[Any]:
    """The arguments that the call replaces by its result."""
    if target.in_place:
        return [call.arguments.get("self", call.arguments.get("input"))]
    return [call.arguments["out"]] if "out" in call.arguments and not target.operator.takes("out") else []


class Layouts:
    """Answers questions about strides, at the sizes that the program was traced with."""

    def __init__(self, examples: Mapping[str, int]) -> None:
        self._interpreter = Interpreter(GraphBuilder(), examples, unknown=_ANY_SIZE)

    def _numbers(self, sizes: Sequence[Size]) -> list[int]:
        values = [self._interpreter.value(size) for size in sizes]
        if not all(isinstance(value, int) for value in values):
            raise UnsupportedError("a size or a stride is not an integer")
        return values  # type: ignore[return-value]

    def _runs(self, x: Declared, order: Sequence[int]) -> list[tuple[int, int]]:
        """The size and the stride of each axis in this order, with those merged that one stride walks through."""
        runs: list[tuple[int, int]] = []
        shape, strides = self._numbers(x.shape), self._numbers(x.strides)
        for size, stride in ((shape[axis], strides[axis]) for axis in order if shape[axis] != 1):
            if runs and runs[-1][1] == size * stride:
                size *= runs.pop()[0]
            runs.append((size, stride))
        return runs

    def is_dense(self, x: Declared, order: Sequence[int]) -> bool:
        """Whether the tensor fills a block of memory, with its axes in this order."""
        count = math.prod(self._numbers(x.shape))
        return count <= 1 or self._runs(x, order) == [(count, 1)]

    def order(self, x: Declared) -> list[int]:
        """The axes as they lie in memory, outermost first."""
        if self.is_dense(x, range(len(x.shape))):
            return list(range(len(x.shape)))
        strides = self._numbers(x.strides)
        return sorted(range(len(strides)), key=lambda axis: -strides[axis])

    def _is_same_memory(self, x: Declared, y: Declared) -> bool:
        """A copy is made only where it would change the type or the order of the elements."""
        return x.dtype == y.dtype and self._runs(x, range(len(x.shape))) == self._runs(y, range(len(y.shape)))

    def parents(self, call: Call, target: Target, body: Body) -> list[str | None]:
        """For each result, the argument that it is a view of."""
        operator, arguments = target.operator, call.arguments
        is_view = operator.view(arguments) if callable(operator.view) else operator.view
        if target.copies or not is_view:
            return [None] * len(call.results)
        listed = arguments.get("tensors")
        sources = listed if isinstance(listed, list) else [arguments.get("self", arguments.get("input"))]

        def parent(source: Any, result: str | None) -> str | None:
            if not isinstance(source, Name) or source.text not in body.tensors or result not in body.tensors:
                return None
            is_copy = operator.may_copy and not self._is_same_memory(body.tensors[source.text], body.tensors[result])
            return None if is_copy else source.text

        return list(map(parent, itertools.cycle(sources or [None]), call.results))

    def written(self, body: Body, roots: dict[str, str]) -> set[str]:
        """The roots that the body changes. `roots` tells whose memory each name is, and gains the body's views."""
        found: set[str] = set()

        def roots_of(names: Sequence[str | None], sources: Sequence[Any], known: Mapping[str, str]) -> dict[str, str]:
            pairs = zip(names, sources, strict=False)
            return {name: known[x.text] for name, x in pairs if name and isinstance(x, Name) and x.text in known}

        for call in body.calls:
            if wrapped := call.wrapped:
                inner, arguments = wrapped
                inside = roots_of(inner.inputs, arguments, roots)
                found |= self.written(inner, inside)
                roots |= roots_of(call.results, inner.outputs, inside)
            elif target := target_of(call.target):
                replaced = written_by(call, target)
                changed = [*replaced, *map(call.arguments.get, target.operator.writes(call.arguments))]
                found.update(roots[x.text] for x in changed if isinstance(x, Name) and x.text in roots)
                sources = replaced or [name and Name(name) for name in self.parents(call, target, body)]
                roots |= roots_of(call.results, sources, roots)
        return found
