"""How large the arena must be, known without running the model."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.vectors import Vec
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.runtime.memory import ALIGNMENT

SLACK = ALIGNMENT  # the caller's arena may start anywhere

T = TypeVar("T")


def _reach(
    assembly: Assembly, values: dict[Symbol, T], threads: T, largest: Callable[[Iterable[Dim]], T]
) -> tuple[T, bool]:
    """The highest top whose symbols have `values`, in whichever branch, and whether that was all of them."""
    values.update(dict.fromkeys(dims.symbols(assembly.threads), threads))
    for maximum, rivals in assembly.maxima.items():
        if dims.symbols(*rivals) <= values.keys():
            values.update(dict.fromkeys(dims.symbols(maximum), largest(rivals)))
    known = [top for top in assembly.arena_tops if dims.symbols(top) <= values.keys()]
    return largest([0, *dict.fromkeys(known)]), len(known) == len(assembly.arena_tops)


def constant_arena(assembly: Assembly) -> int | None:
    """In bytes, for one thread. None if it depends on the sizes or on the data."""
    values: dict[Symbol, int] = {}
    top, complete = _reach(assembly, values, 1, lambda tops: max(dims.evaluate(top, values) for top in tops))
    return (top + SLACK if top else 0) if complete else None


def depends_on_data(assembly: Assembly) -> bool:
    return not _reach(assembly, dict.fromkeys(assembly.sizes, 0), 0, lambda tops: 0)[1]


def planned_arena(f: Function, assembly: Assembly, threads: Vec) -> Vec:
    """In bytes, for the sizes that `f` has values for. It leaves out what depends on the data."""
    top, _ = _reach(assembly, f.values, threads, lambda tops: functools.reduce(Vec.maximum, map(f.index, tops)))
    return top.equals(0).select(0, top + SLACK)
