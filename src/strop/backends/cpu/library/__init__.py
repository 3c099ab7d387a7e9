"""From a graph to an object file with a C API, which needs neither Python nor strop's runtime."""

from __future__ import annotations

from dataclasses import dataclass

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.codegen.library import LibraryModule
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.library.arena import constant_arena, depends_on_data
from strop.backends.cpu.library.functions import add_api
from strop.backends.cpu.library.interface import Field, call_layout, most_axes, state_bytes
from strop.errors import UnsupportedError
from strop.ir.dims import Symbol
from strop.ir.graph import Graph
from strop.ir.types import category
from strop.runtime.weights import WeightStore

_MOST_BYTES = 2**31 - 2**26  # code reaches its data by 32-bit distances


@dataclass(frozen=True)
class Interface:
    """All that a header and a loader must know to call one of a library's programs."""

    graph: Graph
    sizes: tuple[Symbol, ...]  # of the inputs, in the order in which the caller gives them
    late: tuple[bool, ...]  # for each output, whether data decides its shape
    max_rank: int  # of the outputs
    arena_bytes: int | None  # for one thread; None if it depends on the inputs
    arena_depends_on_data: bool
    call_fields: dict[str, Field]  # the members of a net_call
    call_bytes: int

    @staticmethod
    def of(assembly: Assembly) -> Interface:
        arena = constant_arena(assembly), depends_on_data(assembly)
        return Interface(
            assembly.graph, assembly.sizes, assembly.late, most_axes(assembly), *arena, *call_layout(assembly)
        )


@dataclass(frozen=True)
class Library:
    """An object file with the weights inside. It has the model, and perhaps a `step` that trains it."""

    object_code: bytearray
    loaded_bytes: int  # of code and weights together
    weight_bytes: int
    function_count: int
    threaded: bool
    state_bytes: int
    model: Interface
    step: Interface | None


def compile_library(graph: Graph, target: Target, baseline: Target, name: str, step: Graph | None = None) -> Library:
    """The API's functions start with `name`. They run on `baseline`, and check that the CPU can run `target`.

    A training `step` must have the graph's variables, in the same order.
    """
    module = LibraryModule(target, baseline, f"{name}_")
    assembly = generate(graph, target, module)
    _require_native(assembly)
    training = None if step is None else generate(step, target, module, assembly)
    weights = WeightStore().add(assembly.weights).joined()
    size = weights.size + sum(x.initial.nbytes for x in assembly.state if x.initial is not None and x.initial.any())
    if size > _MOST_BYTES:
        raise UnsupportedError(f"the weights take {size:,} bytes, and an object can hold {_MOST_BYTES:,}")
    add_api(assembly, training, module, name, weights)
    object_code, loaded_bytes = module.finished()
    return Library(
        object_code=object_code,
        loaded_bytes=loaded_bytes,
        weight_bytes=size,
        function_count=module.function_count,
        threaded=target.machine.threaded,
        state_bytes=state_bytes(assembly),
        model=Interface.of(assembly),
        step=Interface.of(training) if training else None,
    )


def _require_native(assembly: Assembly) -> None:
    if nodes := dict.fromkeys(call.source or call.function for call in assembly.callbacks):
        raise UnsupportedError(f"an exported model cannot call Python, which is needed by {'; '.join(nodes)}")
    if growing := [state.name for state in assembly.state if state.grows]:
        raise UnsupportedError(f"an exported model allocates nothing, so its variable {growing[0]!r} cannot grow")
    graph = assembly.graph
    names = [*(value.name for value in graph.parameters), *graph.result_names]
    for name, value in zip(names, (*graph.parameters, *graph.results), strict=True):
        if category(value.dtype) in ("object", "complex"):
            raise UnsupportedError(f"an exported model takes and gives only real numbers, and {name!r} is {value.type}")
