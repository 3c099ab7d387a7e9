"""What a Session keeps of its model, so that it can be compiled again: for another case, or in another process."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files.locations import not_a_model
from strop.files.model_file import ModelFile, is_file_like
from strop.ir.types import OBJECT, U8, Array
from strop.runtime import cpu
from strop.runtime.cache.entries import source_hash
from strop.runtime.memory import aligned, checksum
from strop.runtime.program import Program

if TYPE_CHECKING:
    from strop.ir.graph import Graph


class GraphSource:
    """A Graph. Its constants are not its own: they may be a user's arrays, even ones that map a file."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._sums = graph, _checksums(graph)
        if self._sums is None:
            raise ModelError("a constant of this graph maps a file that has been cut short since")

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphSource, (self.graph,)  # a pickle may reorder an array's bytes

    def portable(self) -> Self | None:
        return self if _checksums(self.graph) == self._sums else None


def _checksums(graph: Graph) -> list[int] | None:
    """None if a constant's file was cut short: to read it would end the process."""
    values = dict.fromkeys([*graph.sinks, *graph.named.values(), *(x for node in graph.walk() for x in node.inputs)])
    held = [*(value.data for value in values), *(variable.initial for variable in graph.variables)]
    arrays = [array for array in held if array is not None and array.dtype != OBJECT]
    if any(_is_cut_short(mapping) for mapping in _mappings(arrays)):
        return None
    return [checksum(np.ascontiguousarray(array.ravel("K")).view(U8)) for array in arrays]


def _mappings(arrays: Iterable[Array]) -> set[mmap.mmap]:
    def owner(x: Any) -> Any:
        below = x.obj if isinstance(x, memoryview) else getattr(x, "base", None)
        return x if below is None else owner(below)

    return {x for x in map(owner, arrays) if isinstance(x, mmap.mmap)}


def _is_cut_short(mapping: mmap.mmap) -> bool:
    try:
        return mapping.size() < len(mapping)
    except (OSError, ValueError):  # it maps no file
        return False


class ProgramSource:
    """The program itself, which travels in place of a model that is no longer to be had."""

    def __init__(self, program: Program) -> None:
        self._program, self._made_for = replace(program, steps=()), (source_hash(), cpu.convention())

    def program(self) -> Program:
        if self._made_for != (source_hash(), cpu.convention()) or not cpu.features().issuperset(self._program.features):
            raise UnsupportedError(
                "this session's model had changed or was gone when the session was pickled, and the code that came in "
                f"its place (for {self._program.target}) does not suit this CPU or this version of strop"
            )
        weights = aligned(self._program.weights.size)
        weights[:] = self._program.weights
        self._program.weights = weights
        return self._program

    def portable(self) -> Self:
        return self


Source: TypeAlias = ModelFile | GraphSource | ProgramSource


def source_of(model: object) -> ModelFile | GraphSource:
    if is_file_like(model):
        return ModelFile.open(model)  # type: ignore[arg-type]
    from strop.ir.graph import Graph

    if not isinstance(model, Graph):
        raise not_a_model(model)
    return GraphSource(model)
