"""What a Session keeps of its model, so that it can be compiled again: for another case, or in another process."""

from __future__ import annotations

import mmap
import pickle
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from strop.errors import ModelError, UnsupportedError
from strop.files.contents import hasher
from strop.files.locations import not_a_model
from strop.files.model_file import ModelFile, is_exported_program, is_file_like
from strop.ir.types import OBJECT, U8
from strop.runtime import cpu
from strop.runtime.cache.entries import source_hash
from strop.runtime.program import Program

if TYPE_CHECKING:
    from strop.ir.graph import Graph


class GraphSource:
    """A Graph. Its constants are not its own: they may be a user's arrays, even ones that map a file."""

    name = "a Graph"

    def __init__(self, graph: Graph) -> None:
        self.graph, self.digest = graph, _digest(graph)
        if not self.digest:
            raise ModelError("a constant of this graph maps a file that has been cut short since")

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphSource, (self.graph,)  # a pickle may reorder an array's bytes

    def is_unchanged(self) -> bool:
        return _digest(self.graph) == self.digest

    def portable(self) -> Self | None:
        return self if self.is_unchanged() else None


class _CutShort(Exception):
    """To read a mapping of a file that is no longer that long would end the process."""


class _Digester(pickle.Pickler):
    """Hashes what it would write. An array is hashed where it lies, in the order of its memory."""

    def __init__(self) -> None:
        self.hasher = hasher()
        super().__init__(SimpleNamespace(write=self.hasher.update), 5)

    def persistent_id(self, x: Any) -> object:
        if not isinstance(x, np.ndarray) or x.dtype == OBJECT:
            return None
        if isinstance(mapping := _owner(x), mmap.mmap) and _is_cut_short(mapping):
            raise _CutShort
        order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
        data = np.ascontiguousarray(x.transpose(order)).reshape(-1).view(U8)
        return f"{x.dtype!r} {x.shape} {order} {hasher(data.data).hexdigest()}"


def _digest(graph: Graph) -> str:
    """Empty if a constant cannot be read."""
    try:
        (digester := _Digester()).dump(graph)
    except _CutShort:
        return ""
    return str(digester.hasher.hexdigest())


def _owner(x: Any) -> Any:
    below = x.obj if isinstance(x, memoryview) else getattr(x, "base", None)
    return x if below is None else _owner(below)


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
        return self._program

    def portable(self) -> Self:
        return self


Source: TypeAlias = ModelFile | GraphSource | ProgramSource


def source_of(model: object) -> ModelFile | GraphSource:
    if is_file_like(model):
        return ModelFile.open(model)  # type: ignore[arg-type]
    if is_exported_program(model):
        from strop.formats import load

        return GraphSource(load(model))  # type: ignore[arg-type]
    from strop.ir.graph import Graph

    if not isinstance(model, Graph):
        raise not_a_model(model)
    return GraphSource(model)
