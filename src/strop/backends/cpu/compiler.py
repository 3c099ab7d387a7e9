"""From a graph to a Program for a CPU: the passes, the schedule, its kernels, and the weights that they read."""

import functools
from concurrent.futures import ThreadPoolExecutor

from strop.backends.cpu.assembly import Assembly
from strop.backends.cpu.chaining import Chainer
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.parallel import ParallelModule
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.entry import add_entry
from strop.backends.cpu.pool import pool_module
from strop.backends.cpu.prepare import prepare
from strop.backends.cpu.selftest import check_instructions
from strop.ir.graph import Graph
from strop.ops.attention import Attention
from strop.ops.gradients import FilterGradient
from strop.ops.reduction import LogSoftmax, Normalize
from strop.ops.selection import Find, FirstEqual, SelectBoxes, TruePositions
from strop.passes import defined_arithmetic, lower, optimize, recognise_attention
from strop.passes.precomputing import precomputed
from strop.runtime.program import Program, Tensor
from strop.runtime.system import allowed_cores
from strop.runtime.weights import WeightStore
from strop.schedule.planning import plan

_KEPT_WHOLE = (Attention, FilterGradient, Find, FirstEqual, LogSoftmax, Normalize, SelectBoxes, TruePositions)
_MOST_COMPILING_THREADS = 4  # generating the IR keeps no more than these busy


def lowered(graph: Graph) -> Graph:
    """The graph after the passes that are the same for every CPU."""
    graph = defined_arithmetic(graph, keeps=lambda op, *inputs: isinstance(op, _KEPT_WHOLE))
    return lower(optimize(precomputed(recognise_attention(graph))))


def generate(graph: Graph, target: Target, module: Module | None = None, beside: Assembly | None = None) -> Assembly:
    """All of a program but its machine code."""
    assembly = Assembly(prepare(lowered(graph), target), module or Module(target), beside)
    given = [i for i, late in enumerate(assembly.late) if not late]
    chainer = functools.partial(Chainer, target=target)
    add_entry(assembly, plan(assembly.graph, given, chainer, frugal=target.frugal, commits=True))
    return assembly


@functools.cache
def _pool(target: Target) -> tuple[bytes, dict[str, int]]:
    return link(pool_module(target).object_code())


def compile_graph(graph: Graph, target: Target, store: WeightStore) -> Program:
    """For a process on this system and architecture."""
    with ThreadPoolExecutor(min(allowed_cores(), _MOST_COMPILING_THREADS)) as executor:
        checked, pool = executor.submit(check_instructions, target), executor.submit(_pool, target)
        module = ParallelModule(target, executor)
        assembly = generate(graph, target, module)
        pieces = module.finish()
        weights = store.add(assembly.weights)  # here, so as not to wait behind the pieces
        image, functions = link(*(piece.result() for piece in pieces))
    checked.result()
    pool_image, pool_functions = pool.result()
    graph = assembly.graph
    return Program(
        target=target.name,
        features=target.machine.features,
        image=image,
        entry=functions["entry"],
        pool_image=pool_image,
        pool_functions=pool_functions,
        weights=weights,
        inputs=tuple(Tensor(value.name, value.type) for value in graph.parameters),
        outputs=tuple(Tensor(name, value.type) for name, value in zip(graph.result_names, graph.results, strict=True)),
        sizes=assembly.sizes,
        late=assembly.late,
        state=tuple(assembly.state),
        failures=tuple(assembly.failures),
        callbacks=tuple(assembly.callbacks),
        objects=tuple(assembly.objects),
        steps=tuple(assembly.steps),
        metadata=graph.metadata,
        answers=graph.answers,
        overridable=graph.overridable,
    )
