"""The steps that are not kernels: binding a size, branching, looping, and calling Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from strop.backends.cpu.callbacks import call_python
from strop.backends.cpu.carried import CarriedValues
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import ADDRESS
from strop.backends.cpu.frame import Frame
from strop.ir import dims
from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Node, Value
from strop.ir.types import BOOL, I64, U8
from strop.ops.control import If, Loop
from strop.ops.foreign import Callback
from strop.ops.sizes import Bind
from strop.runtime.program import Failure, PythonCall
from strop.schedule.steps import Branch, Control, Region, Repeat

RunRegion: TypeAlias = Callable[[Frame, Region, Dim], Dim]

_POLL_MASK = 7  # a loop polls once in eight iterations: a look at the clock is slower than a short iteration


def run_step(f: Frame, step: Control, tail: Dim, run_region: RunRegion) -> Dim:
    """Gives the new tail of the arena."""
    if isinstance(step, Branch):
        return _branch(f, step, tail, run_region)
    if isinstance(step, Repeat):
        return _repeat(f, step, tail, run_region)
    if isinstance(op := step.node.op, Bind):
        value = f.address(step.inputs[0]).cast(I64).load()
        f.fail_if((value < op.symbol.low) | (value > op.symbol.high), Failure(step.node.source, op.message), [value])
        f.values[op.symbol] = value
    else:
        _call_python(f, step)
    return tail


def _sizes_in(node: Node, declared: Iterable[Value], actual: Iterable[Value]) -> dict[Symbol, Dim]:
    """What the node's symbols, which stand in the shapes of `declared`, are in `actual`."""
    pairs = (pair for a, b in zip(declared, actual, strict=False) for pair in zip(a.shape, b.shape, strict=True))
    return {symbol: size for dim, size in pairs if (symbol := dims.as_symbol(dim)) and symbol in node.op.binds}


def _branch(f: Frame, step: Branch, tail: Dim, run_region: RunRegion) -> Dim:
    """A result whose size depends on the branch stays where that branch put it."""
    node, op = step.node, step.node.op
    assert isinstance(op, If)
    condition = f.address(step.inputs[0]).cast(BOOL).load()
    sizes, top = {symbol: f.variable(0) for symbol in op.sizes}, f.variable(tail)
    found = {buffer: f.variable(f.arena.address) for buffer in step.placed_later}
    for taken, region, graph in ((condition, step.then, op.then), (~condition, step.otherwise, op.otherwise)):
        with f.when(taken):
            sinks = dict(zip(step.outputs, region.sinks, strict=True))
            f.addresses.update(zip(region.sources, map(f.address, step.inputs[1:]), strict=True))
            f.addresses.update({inner: f.address(outer) for outer, inner in sinks.items() if outer not in found})
            end = run_region(f, region, tail)
            for buffer, place in found.items():
                place.value, top.value = f.address(sinks[buffer]).address, f.index(end)
            for symbol, size in _sizes_in(node, node.outputs, graph.results).items():
                sizes[symbol].value = f.index(size)
    f.values.update({symbol: size.value for symbol, size in sizes.items()})
    f.addresses.update({buffer: Pointer(place.value, U8) for buffer, place in found.items()})
    return f.bind(top.value, 0) if found else tail


def _repeat(f: Frame, step: Repeat, tail: Dim, run_region: RunRegion) -> Dim:
    node, op, body = step.node, step.node.op, step.body
    assert isinstance(op, Loop)
    carried, condition, declared = CarriedValues(f, step, tail), step.private[0], node.outputs[: op.carried]
    sizes = {symbol: f.variable(size) for symbol, size in _sizes_in(node, declared, node.inputs[1:]).items()}
    go, count = f.variable(f.address(step.inputs[0]).cast(BOOL).load()), f.variable(0)
    with f.as_long_as(lambda: go.value & (count.value < (dims.MAX_SIZE if op.limit is None else op.limit))):
        f.values.update({op.iteration: count.value, **{symbol: size.value for symbol, size in sizes.items()}})
        f.addresses.update(zip(body.sources[op.carried :], map(f.address, step.inputs[1 + op.carried :]), strict=True))
        f.addresses[body.sinks[0]] = f.address(condition)
        for stack, item in zip(reversed(step.outputs[op.carried :]), reversed(body.sinks), strict=False):
            f.addresses[item] = f.address(stack) + op.iteration.dim * item.size
        f.assembly.loops += 1
        end = run_region(f, body, carried.begin_iteration())
        f.assembly.loops -= 1
        with f.when((count.value & _POLL_MASK).equals(_POLL_MASK)):
            f.poll_signals()
        f.stop_if_failed()
        carried.end_iteration(end)
        for symbol, size in _sizes_in(node, declared, op.body.results[1:]).items():
            sizes[symbol].value = f.index(size)
        go.value, count.value = f.address(condition).cast(BOOL).load(), count.value + 1
    f.values.update({symbol: size.value for symbol, size in sizes.items()})
    return carried.finish()


def _call_python(f: Frame, step: Control) -> None:
    """The words of a request hold the call's number, each input's address and shape, then room for the same of each
    result. Python keeps the results alive until it is called from the same place again, or the run ends."""
    node, op = step.node, step.node.op
    assert isinstance(op, Callback)
    words, at = f.words_for(1 + sum(1 + value.rank for value in (*node.inputs, *node.outputs))), 1
    for value, buffer in zip(node.inputs, step.inputs, strict=True):
        words.cast(ADDRESS)[at] = f.address(buffer).address
        for i, dim in enumerate(value.shape, at + 1):
            words[i] = dim
        at += 1 + value.rank
    calls = f.assembly.callbacks
    calls.append(PythonCall(node.source, op.function, op.attributes_json, tuple(x.type for x in node.inputs), op.types))
    words[0] = len(calls) - 1
    call_python(f, f.words, f.parameters[1], words.address)
    f.stop_if_failed()
    wrong = Failure(node.source, f"{op.function} gave a size of {{}} where its shape rule gave {{}}")
    for value, buffer in zip(node.outputs, step.outputs, strict=True):
        f.addresses[buffer] = Pointer(words.cast(ADDRESS)[at], U8)
        for i, dim in enumerate(value.shape, at + 1):
            if (symbol := dims.as_symbol(dim)) and symbol in op.sizes:
                f.values[symbol] = words[i]
            else:
                f.fail_if(words[i].differs(dim), wrong, [words[i], dim])
        at += 1 + value.rank
