"""The steps that are not kernels: binding a size, branching, looping, and calling Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from strop.backends.cpu.callbacks import call_python
from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.vectors import ADDRESS
from strop.backends.cpu.frame import Frame
from strop.backends.cpu.kernels.kernel import Buffer
from strop.ir import dims
from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.graph import Graph, Node, Operation, Value
from strop.ir.types import BOOL, I64, U8
from strop.ops.control import If, Loop
from strop.ops.foreign import Callback
from strop.ops.sizes import Bind
from strop.runtime.program import ALIGNMENT, Failure, PythonCall

_POLL_MASK = 7  # a loop polls on every eighth trip, since the clock is slower than a short trip

RunRegion: TypeAlias = Callable[
    [Frame, Graph, Sequence[Buffer], Sequence[Buffer | None], Dim], tuple[list[Buffer], Dim]
]


class Site:
    """`owned` is memory that the step needs for itself. It finds room for the results in `placed_later`."""

    def __init__(self, f: Frame, node: Node, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        self.f, self.node, self.inputs, self.outputs = f, node, inputs, outputs
        self.owned: dict[Buffer, Shape] = {}
        varies = (not dims.symbols(*value.shape).isdisjoint(node.op.binds) for value in node.outputs)
        self.placed_later = [buffer for buffer, late in zip(outputs, varies, strict=True) if late]

    @property
    def buffers(self) -> list[Buffer]:
        return [*self.inputs, *self.outputs, *self.owned]

    def emit(self, tail: Dim, run_region: RunRegion) -> Dim:
        """Gives the new tail of the arena."""
        raise NotImplementedError

    def at(self, pointer: Pointer) -> Buffer:
        self.f.addresses[buffer := Buffer(0)] = pointer
        return buffer

    def sizes_in(self, declared: Iterable[Value], actual: Iterable[Value]) -> dict[Symbol, Dim]:
        """What the node's symbols, which stand in the shapes of `declared`, are in `actual`."""
        pairs = (pair for a, b in zip(declared, actual, strict=False) for pair in zip(a.shape, b.shape, strict=True))
        return {symbol: size for dim, size in pairs if (symbol := dims.as_symbol(dim)) and symbol in self.node.op.binds}


class Binding(Site):
    def emit(self, tail: Dim, run_region: RunRegion) -> Dim:
        f, op = self.f, self.node.op
        assert isinstance(op, Bind)
        value = f.address(self.inputs[0]).cast(I64).load()
        f.fail_if((value < op.symbol.low) | (value > op.symbol.high), Failure(self.node.source, op.message), [value])
        f.values[op.symbol] = value
        return tail


class Branch(Site):
    """A result whose size depends on the branch stays where that branch put it."""

    def emit(self, tail: Dim, run_region: RunRegion) -> Dim:
        f, op = self.f, self.node.op
        assert isinstance(op, If)
        condition = f.address(self.inputs[0]).cast(BOOL).load()
        sizes, top = {symbol: f.variable(0) for symbol in op.sizes}, f.variable(tail)
        found = {buffer: f.variable(f.arena.address) for buffer in self.placed_later}
        for taken, graph in ((condition, op.then), (~condition, op.otherwise)):
            with f.when(taken):
                results, end = run_region(
                    f, graph, self.inputs[1:], [None if x in found else x for x in self.outputs], tail
                )
                for buffer, result in zip(self.outputs, results, strict=True):
                    if buffer in found:
                        found[buffer].value, top.value = f.address(result).address, f.index(end)
                for symbol, size in self.sizes_in(self.node.outputs, graph.results).items():
                    sizes[symbol].value = f.index(size)
        f.values.update({symbol: size.value for symbol, size in sizes.items()})
        f.addresses.update({buffer: Pointer(place.value, U8) for buffer, place in found.items()})
        return f.bind(top.value, 0) if found else tail


class Repeat(Site):
    """A carried value of fixed size alternates between two buffers. Those that change size lie packed at the arena's
    tail, and are moved back down there after each iteration."""

    def __init__(self, f: Frame, node: Node, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        super().__init__(f, node, inputs, outputs)
        assert isinstance(node.op, Loop)
        self.op = node.op
        self.go = Buffer(1)
        self.spares = {x: Buffer(x.size) for x in outputs[: self.op.carried] if x not in self.placed_later}
        shapes = dict(zip(outputs, (value.shape for value in node.outputs), strict=True))
        self.owned = {self.go: (), **{spare: shapes[x] for x, spare in self.spares.items()}}

    def emit(self, tail: Dim, run_region: RunRegion) -> Dim:
        f, op, carried = self.f, self.op, self.outputs[: self.op.carried]
        for result, initial, value in zip(carried, self.inputs[1:], self.node.inputs[1:], strict=False):
            if result in self.spares:
                f.move(f.address(result), f.address(initial), _bytes(value))
        now = {x: f.variable(f.address(x).address) for x in self.spares}
        spare = {x: f.variable(f.address(self.spares[x]).address) for x in self.spares}
        growing = [i for i, x in enumerate(carried) if x not in self.spares]
        top = f.variable(tail)
        now |= {carried[i]: f.variable(f.arena.address) for i in growing}
        self._pack(
            [(now[carried[i]], f.address(self.inputs[1 + i]), self.node.inputs[1 + i]) for i in growing], tail, top
        )
        sizes = {
            s: f.variable(size)
            for s, size in self.sizes_in(self.node.outputs[: op.carried], self.node.inputs[1:]).items()
        }
        go, count = f.variable(f.address(self.inputs[0]).cast(BOOL).load()), f.variable(0)

        with f.as_long_as(lambda: go.value & (count.value < (dims.MAX_SIZE if op.limit is None else op.limit))):
            f.values.update({op.iteration: count.value, **{symbol: size.value for symbol, size in sizes.items()}})
            sources = [*(self.at(Pointer(now[x].value, U8)) for x in carried), *self.inputs[1 + op.carried :]]
            given = [self.at(Pointer(spare[x].value, U8)) if x in spare else None for x in carried]
            stacks = zip(self.outputs[op.carried :], op.body.results[1 + op.carried :], strict=True)
            given += [self.at(f.address(stack) + op.iteration.dim * _bytes(item)) for stack, item in stacks]
            f.assembly.loops += 1
            results, end = run_region(f, op.body, sources, [self.go, *given], f.bind(top.value, 0) if growing else tail)
            f.assembly.loops -= 1
            with f.when((count.value & _POLL_MASK).equals(_POLL_MASK)):
                f.poll_signals()
            f.stop_if_failed()
            for x in spare:
                now[x].value, spare[x].value = spare[x].value, now[x].value
            # First above everything, so that moving them down cannot overwrite one that is still to move.
            values = [op.body.results[1 + i] for i in growing]
            self._pack(
                [(now[carried[i]], f.address(results[1 + i]), x) for i, x in zip(growing, values, strict=True)],
                end,
                top,
            )
            self._pack(
                [
                    (now[carried[i]], Pointer(now[carried[i]].value, U8), x)
                    for i, x in zip(growing, values, strict=True)
                ],
                tail,
                top,
            )
            for symbol, size in self.sizes_in(self.node.outputs[: op.carried], op.body.results[1:]).items():
                sizes[symbol].value = f.index(size)
            go.value, count.value = f.address(self.go).cast(BOOL).load(), count.value + 1

        f.values.update({symbol: size.value for symbol, size in sizes.items()})
        for result, value in zip(carried, self.node.outputs, strict=False):
            if result in self.spares:
                f.move(f.address(result), Pointer(now[result].value, U8), _bytes(value))
            else:
                f.addresses[result] = Pointer(now[result].value, U8)
        return f.bind(top.value, 0) if growing else tail

    def _pack(self, items: list[tuple[Variable, Pointer, Value]], start: Dim, top: Variable) -> None:
        """Copies values one after another into the arena from `start`; their variables and `top` then say where."""
        if not items:
            return
        f, sizes = self.f, [dims.round_up(_bytes(value), ALIGNMENT) for _, _, value in items]
        f.reserve(start + dims.total(sizes))
        for (place, source, value), size in zip(items, sizes, strict=True):
            f.move(f.arena + start, source, _bytes(value))
            place.value, start = (f.arena + start).address, start + size
        top.value = f.index(start)


class PythonSite(Site):
    """The words of a callback hold its number, each input's address and shape, then room for the same of each result.

    Python keeps the results alive until it is called from the same place again, or the run ends.
    """

    def __init__(self, f: Frame, node: Node, inputs: list[Buffer], outputs: list[Buffer]) -> None:
        super().__init__(f, node, inputs, outputs)
        self.placed_later = outputs

    def emit(self, tail: Dim, run_region: RunRegion) -> Dim:
        f, node, op = self.f, self.node, self.node.op
        assert isinstance(op, Callback)
        words, at = f.words_for(1 + sum(1 + value.rank for value in (*node.inputs, *node.outputs))), 1
        for value, buffer in zip(node.inputs, self.inputs, strict=True):
            words.cast(ADDRESS)[at] = f.address(buffer).address
            for i, dim in enumerate(value.shape, at + 1):
                words[i] = dim
            at += 1 + value.rank
        calls = f.assembly.callbacks
        calls.append(
            PythonCall(node.source, op.function, op.attributes_json, tuple(x.type for x in node.inputs), op.types)
        )
        words[0] = len(calls) - 1
        call_python(f, f.words, f.parameters[1], words.address)
        f.stop_if_failed()
        wrong = Failure(node.source, f"{op.function} gave a size of {{}} where its shape rule gave {{}}")
        for value, buffer in zip(node.outputs, self.outputs, strict=True):
            f.addresses[buffer] = Pointer(words.cast(ADDRESS)[at], U8)
            for i, dim in enumerate(value.shape, at + 1):
                if (symbol := dims.as_symbol(dim)) and symbol in op.sizes:
                    f.values[symbol] = words[i]
                else:
                    f.fail_if(words[i].differs(dim), wrong, [words[i], dim])
            at += 1 + value.rank
        return tail


def _bytes(value: Value) -> Dim:
    return value.size * value.dtype.itemsize


SITES: dict[type[Operation], type[Site]] = {Bind: Binding, If: Branch, Loop: Repeat, Callback: PythonSite}
