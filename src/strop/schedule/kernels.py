"""A kernel's description: the nodes that it fuses, with numbers in the place of buffers and weights.

It is a hashable value, and all that a back end gets to see of the kernel. So equal layers are compiled once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from strop.ir.dims import Dim, Symbol
from strop.ir.graph import Node, Operation, Value
from strop.ir.records import record
from strop.ir.types import TensorType, is_float
from strop.ops.movement import Slice
from strop.ops.quantized import Reinterpret
from strop.schedule import constants
from strop.schedule.buffers import Buffer, Layout, Part, Place, Reshaped
from strop.schedule.constants import Content
from strop.schedule.fusion import GATHERS, Group
from strop.schedule.products import is_product, operands

COPIES = "copies"  # the form of a kernel that only writes values to other places
SMALL_COPY = 1 << 13  # elements; such copies share one kernel, on one thread
_MANY_STEPS = 32  # an axis with room for so many of one slice or part may be that of an unrolled loop


@functools.cache
def _start_symbol(number: int, highest: int) -> Symbol:
    return Symbol(f"start{number}", 0, highest)


@record
class Scalar:
    type: TensorType
    bits: bytes


@record
class Stored:
    """A tensor in the launch's buffer number `slot`. A constant has `content`."""

    type: TensorType
    slot: int
    layout: Layout
    content: Content | None = None


@record
class Computed:
    type: TensorType
    op: Operation
    operands: tuple[int, ...]  # earlier terms


Term: TypeAlias = Scalar | Stored | Computed


@record
class Stage:
    """The terms of a group's node and epilogue, and where the last goes. Inside a pipeline there is no `slot`."""

    terms: tuple[int, ...]
    slot: int | None
    layout: Layout


@record
class KernelSpec:
    terms: tuple[Term, ...]
    stages: tuple[Stage, ...]
    form: Hashable  # None for one group, COPIES, or that of a pipeline
    keeps_subnormals: bool


class Describer:
    """Makes one description. Afterwards `buffers` has the buffer of each slot, and `nodes` the node of each term.

    The steps of an unrolled loop differ only in where they read and write. Those places become symbols, whose values
    are in `starts`, so that all the steps share their kernels.
    """

    def __init__(self, places: Mapping[Value, Place], constant: Callable[[Value], Buffer]) -> None:
        self._places, self._constant = places, constant
        self._terms: list[Term] = []
        self._stages: list[Stage] = []
        self._numbers: dict[tuple[Value, Content | None], int] = {}
        self.buffers: dict[Buffer, int] = {}
        self.nodes: dict[int, Node] = {}
        self.starts: dict[Symbol, int] = {}

    def add_group(self, group: Group, *, stored: bool) -> None:
        terms = tuple(self._computed(node) for node in (group.node, *group.epilogue))
        place = self._places[group.result]
        self._stages.append(Stage(terms, self._slot(place.buffer) if stored else None, self._layout(place.layout)))

    def add_copy(self, value: Value, place: Place) -> None:
        self._stages.append(Stage((self._term(value),), self._slot(place.buffer), self._layout(place.layout)))

    def spec(self, form: Hashable, keeping_subnormals: set[Node]) -> KernelSpec:
        keeps = not keeping_subnormals.isdisjoint(self.nodes.values())
        return KernelSpec(tuple(self._terms), tuple(self._stages), form, keeps)

    def _slot(self, buffer: Buffer) -> int:
        return self.buffers.setdefault(buffer, len(self.buffers))

    def _start(self, start: Dim, count: Dim, length: Dim) -> Dim:
        if not (isinstance(start, int) and isinstance(count, int) and isinstance(length, int)):
            return start
        if not 0 < count * _MANY_STEPS <= length or not 0 <= start <= length - count:
            return start
        self.starts[symbol := _start_symbol(len(self.starts), length - count)] = start
        return symbol.dim

    def _layout(self, layout: Layout) -> Layout:
        if isinstance(layout, Reshaped):
            return replace(layout, base=self._layout(layout.base))
        if isinstance(layout, Part):
            start = self._start(layout.start, layout.shape[layout.axis], layout.whole.shape[layout.axis])
            return replace(layout, start=start)
        return layout

    def _add(self, value: Value, term: Term, content: Content | None = None) -> int:
        self._numbers[value, content] = len(self._terms)
        self._terms.append(term)
        return len(self._terms) - 1

    def _term(self, value: Value, content: Content | None = None) -> int:
        if (value, content) in self._numbers:
            return self._numbers[value, content]
        type_ = _plain_type(value)
        if value.data is None and value not in self._places:
            assert value.node
            return self._computed(value.node)
        if value.data is None:
            place = self._places[value]
            return self._add(value, Stored(type_, self._slot(place.buffer), self._layout(place.layout)))
        if content is None and _is_literal(value):
            return self._add(value, Scalar(type_, value.data.tobytes()))
        slot = self._slot(self._constant(value))
        return self._add(value, Stored(type_, slot, Layout(value.shape), content or Content(value.dtype)), content)

    def _computed(self, node: Node) -> int:
        inputs = tuple(self._term(x, _content(node, position, x)) for position, x in enumerate(operands(node)))
        (result,) = node.outputs
        op = Reinterpret(None) if isinstance(node.op, Reinterpret) else node.op
        if isinstance(op, Slice) and node.inputs[0] in self._places and all(step == 1 for step in op.steps):
            op = replace(op, starts=tuple(map(self._start, op.starts, op.shape, node.inputs[0].shape)))
        self.nodes[number := self._add(result, Computed(_plain_type(result), op, inputs))] = node
        return number


def _plain_type(x: Value) -> TensorType:
    return TensorType(x.dtype, x.shape) if x.quantization else x.type


def _is_literal(x: Value) -> bool:
    return x.size == 1 and x.dtype.kind in "biuf" and not (is_float(x.dtype) and x.dtype.itemsize < 4)


def _content(node: Node, position: int, x: Value) -> Content | None:
    """What the node's code needs to know about a constant operand, if anything."""
    if x.data is None or position != 1:
        return None
    if is_product(node):
        return constants.of_weights(x)
    return constants.of_indices(x) if isinstance(node.op, GATHERS) and not _is_literal(x) else None


class KernelGraph:
    """A description unfolded into nodes and places, as a back end works on it. It holds no weights."""

    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        self.slots: dict[int, Buffer] = {}
        self.places: dict[Value, Place] = {}
        self.contents: dict[Value, Content] = {}
        self.numbers: dict[Node, int] = {}  # of each node's term
        values: list[Value] = []
        for term in spec.terms:
            values.append(self._unfolded(term, values))
        self.groups: list[Group] = []
        self.copies: list[tuple[Value, Place]] = []
        for stage in spec.stages:
            place = Place(self._buffer(stage.slot), stage.layout)
            if spec.form == COPIES:
                self.copies.append((values[stage.terms[0]], place))
                continue
            first, *epilogue = (node for number in stage.terms if (node := values[number].node))
            self.groups.append(Group(first, epilogue))
            self.places[self.groups[-1].result] = place

    def _buffer(self, slot: int | None) -> Buffer:
        return Buffer(0) if slot is None else self.slots.setdefault(slot, Buffer(0))

    def _unfolded(self, term: Term, earlier: Sequence[Value]) -> Value:
        no_builder: Any = None
        value = Value(no_builder, term.type)
        match term:
            case Scalar():
                value.data = np.frombuffer(term.bits, value.dtype).reshape((1,) * value.rank)
            case Stored():
                self.places[value] = Place(self._buffer(term.slot), term.layout)
                if term.content:
                    self.contents[value] = term.content
            case Computed():
                value.node = Node(term.op, tuple(earlier[number] for number in term.operands), "", (value,))
                self.numbers[value.node] = len(earlier)
        return value
