"""One element of a tensor, as a formula over its indices. This is how operators fuse.

A kernel asks its operands for the element at a symbolic index, and gets a tree of loads and arithmetic. It inspects
the tree's addresses to choose its loops, and then evaluates the tree inside them, on scalars or on vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from strop.ir import dims
from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.graph import Node
from strop.ir.records import record
from strop.ir.types import DType
from strop.ops.base import Op
from strop.ops.elementwise import Map
from strop.ops.quantized import Dequantize, Quantize, Steps
from strop.schedule.buffers import Buffer
from strop.schedule.constants import Content


class Index(Symbol):
    """A position along an axis, which gets a value each time that an element is evaluated."""

    __slots__ = ()

    def __init__(self, size: Dim) -> None:
        super().__init__("i", 0, max(dims.bounds(size)[1] - 1, 0), 0)
        self.name = f"i{self.serial}"


@dataclass(frozen=True, eq=False)
class Element:
    dtype: DType

    @property
    def parts(self) -> tuple[Element, ...]:
        return ()

    @property
    def formulas(self) -> tuple[Dim, ...]:
        """The index arithmetic of this node alone."""
        return ()

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        """What the element depends on."""
        found = [symbol for symbol in dims.symbols(*self.formulas) if isinstance(symbol, Index)]
        return tuple(dict.fromkeys([*found, *(index for part in self.parts for index in part.indices)]))


@dataclass(frozen=True, eq=False)
class Constant(Element):
    value: float


@dataclass(frozen=True, eq=False)
class Position(Element):
    value: Dim

    @property
    def formulas(self) -> tuple[Dim, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False)
class Load(Element):
    buffer: Buffer
    offset: Dim  # in elements

    @property
    def formulas(self) -> tuple[Dim, ...]:
        return (self.offset,)


@dataclass(frozen=True, eq=False)
class Apply(Element):
    """An elementwise operator. `node` is named, should it fail."""

    op: Op
    operands: tuple[Element, ...]
    node: Node

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Checked(Element):
    """An index from data, made an int64 in 0..size − 1. Negative ones count from the end; others fail the run."""

    index: Element
    size: Dim
    node: Node

    @property
    def parts(self) -> tuple[Element, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Lookup(Element):
    """`body`, with `symbol` standing for the value of `position`."""

    symbol: Index
    position: Element
    body: Element

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.position, self.body

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        return tuple(dict.fromkeys(i for part in self.parts for i in part.indices if i is not self.symbol))


@dataclass(frozen=True, eq=False)
class Padded(Element):
    """`body` where none of the conditions is negative, and `fill` elsewhere."""

    conditions: Shape
    body: Element
    fill: Element

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.body, self.fill

    @property
    def formulas(self) -> tuple[Dim, ...]:
        return self.conditions


@dataclass(frozen=True, eq=False)
class Result(Element):
    """What the kernel itself has computed at `index`: the start of its epilogue."""

    index: Shape

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        return tuple(symbol for symbol in dims.symbols(*self.index) if isinstance(symbol, Index))


@dataclass(frozen=True, eq=False)
class Store(Element):
    place: Load
    value: Element

    @property
    def parts(self) -> tuple[Element, ...]:
        return self.place, self.value


@record
class Operand:
    """A kernel's input. A constant has its `buffer` and its `content`."""

    dtype: DType
    shape: Shape
    element: Callable[[Shape], Element]
    buffer: Buffer | None = None
    content: Content | None = None


@record
class Sink:
    """A kernel's result, with the epilogue. The kernel computes the box of `shape` that starts at `origin`."""

    shape: Shape
    origin: Shape
    store: Callable[[Shape], Store]

    def absolute(self, index: Iterable[Dim]) -> Shape:
        return tuple(start + i for start, i in zip(self.origin, index, strict=True))

    def part(self, origin: Shape, shape: Shape) -> Sink:
        """A smaller box, given for the leading axes."""
        return Sink((*shape, *self.shape[len(shape) :]), (*origin, *self.origin[len(origin) :]), self.store)


def walk(*roots: Element) -> Iterator[Element]:
    """Every node once."""
    pending, seen = list(roots), set(roots)
    while pending:
        yield (element := pending.pop())
        fresh = [part for part in dict.fromkeys(element.parts) if part not in seen]
        seen.update(fresh)
        pending += fresh


_PLAIN = {
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "neg",
    "abs",
    "and",
    "or",
    "xor",
    "not",
    "equal",
    "less",
    "less_equal",
    "round",
}


def instructions(*roots: Element) -> int:
    """About how many instructions evaluating these takes."""

    def cost(element: Element) -> int:
        match element:
            case Apply(op=Map(function=name)):
                return 1 if name in _PLAIN else 14
            case Apply(op=op):
                return 4 if isinstance(op, Quantize | Dequantize | Steps) else 1
        return int(isinstance(element, Load | Position | Padded | Checked))

    return sum(map(cost, walk(*roots)))


def split_bias(store: Store, moving: Iterable[Symbol]) -> tuple[Element | None, Store]:
    """A term that the epilogue adds first, if it does not depend on `moving`: sums can start from it instead."""
    users = [e for e in walk(store) if any(isinstance(part, Result) for part in e.parts)]
    match users:
        case [
            Apply(op=Map(function="add"), operands=(Result() as result, bias))
            | Apply(op=Map(function="add"), operands=(bias, Result() as result))
        ]:
            if isinstance(bias, Load | Constant) and set(moving).isdisjoint(bias.indices):
                done: dict[Element, Element] = {users[0]: result}

                def without(e: Element) -> Element:
                    if e not in done:
                        done[e] = (
                            Apply(e.dtype, e.op, tuple(map(without, e.operands)), e.node) if isinstance(e, Apply) else e
                        )
                    return done[e]

                return bias, Store(store.dtype, store.place, without(store.value))
    return None, store
