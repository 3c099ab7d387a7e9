"""Values, nodes and graphs. They are made by the builder and never edited: a rewrite builds a new graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from strop.ir.dims import Dim, Expr, Shape, Symbol, substitute, symbols
from strop.ir.records import record
from strop.ir.spec import Spec
from strop.ir.types import U64, Array, Quantization, TensorType

RANDOM_KEY = "random key"  # how the names of such variables start


class Role(Enum):
    """How an operator takes part in a kernel."""

    POINTWISE = auto()  # each element of the result comes from the same position of the operands
    INDEXING = auto()  # it decides where elements come from, or go
    ANCHOR = auto()  # it combines many elements in loops of its own, and the operators around it fuse into those
    CONTROL = auto()  # it runs between kernels


@record
class Operation:
    """What a node does. The fields of a subclass are the operator's attributes."""

    role: ClassVar[Role] = Role.INDEXING
    rereads: ClassVar[bool] = False  # whether it reads each element of its operands many times

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def binds(self) -> tuple[Symbol, ...]:
        """The symbols that get their values when the node runs."""
        return ()

    @property
    def attributes(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)}

    @property
    def graphs(self) -> dict[str, Graph]:
        """The attributes that are subgraphs."""
        return {}

    def dims(self) -> Iterator[Expr]:
        """Every symbolic integer among the attributes."""
        return iter(_dims_in(self))

    def substituted(self, values: Mapping[Symbol, Dim]) -> Self:
        return self.with_dims(lambda dim: substitute(dim, values))

    def with_dims(self, change: Callable[[Expr], Dim]) -> Self:
        result: Self = _with_dims(self, change)
        return result


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    """Those that may hold sizes, if it is a dataclass."""
    if not is_dataclass(kind) or issubclass(kind, Graph | Quantization):
        return ()
    return tuple(f.name for f in fields(kind))


def _dims_in(item: Any) -> list[Expr]:
    if isinstance(item, Expr):
        return [item]
    parts = item if isinstance(item, tuple) else [getattr(item, name) for name in _field_names(item.__class__)]
    return [dim for part in parts if not isinstance(part, (int, str)) for dim in _dims_in(part)]


def _with_dims(item: Any, change: Callable[[Expr], Dim]) -> Any:
    if not _dims_in(item):
        return item
    if isinstance(item, Expr):
        return change(item)
    if isinstance(item, tuple):
        return tuple(_with_dims(part, change) for part in item)
    return replace(item, **{f.name: _with_dims(getattr(item, f.name), change) for f in fields(item)})


class Owner(Protocol):
    """The builder of a value, as far as arithmetic on values needs it."""

    def map(self, function: str, *operands: Any) -> Value: ...
    def matmul(self, a: Any, b: Any) -> Value: ...
    def subscript(self, x: Value, key: Any) -> Value: ...


@record
class Weight:
    """A tensor that a model stores. Most formats do not say which of those were `learnt`, and which are fixed."""

    name: str
    learnt: bool


def _operator(function: str, *, swapped: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return self.owner.map(function, *((other, self) if swapped else (self, other)))

    return method


class Value:
    """A tensor: the result of `node`, or the constant `data`, or else an input of its graph.

    Python's operators add nodes, as in NumPy. `==` is the exception: values are compared by identity.
    A constant may have an `origin` in the model's weights: see `builder/weights.py`.
    """

    __slots__ = ("data", "dtype", "name", "node", "origin", "owner", "quantization", "rank", "shape", "type")
    __array_ufunc__ = None  # so that `array * value` comes here

    def __init__(
        self, owner: Owner, type_: TensorType, *, node: Node | None = None, data: Array | None = None, name: str = ""
    ) -> None:
        self.owner, self.node, self.data, self.name = owner, node, data, name
        self.origin: Weight | Node | None = None
        self.set_type(type_)

    def set_type(self, type_: TensorType) -> None:
        """Only before the value is used. The type's parts are copied, since passes read them all the time."""
        self.type, self.dtype, self.shape, self.quantization = type_, type_.dtype, type_.shape, type_.quantization
        self.rank = len(type_.shape)

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def op(self) -> Operation | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("floor_div"), _operator("floor_div", swapped=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", swapped=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swapped=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __neg__(self) -> Value:
        return self.owner.map("neg", self)

    def __abs__(self) -> Value:
        return self.owner.map("abs", self)

    def __invert__(self) -> Value:
        return self.owner.map("not", self)

    def __matmul__(self, other: Any) -> Value:
        return self.owner.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Value:
        return self.owner.matmul(other, self)

    def __getitem__(self, key: Any) -> Value:
        return self.owner.subscript(self, key)

    __iter__ = None  # subscripts would otherwise make it an endless sequence

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A pickle leaves behind the builder and the unfolded weights: a run has no use for them."""
        return None, {name: getattr(self, name) for name in self.__slots__} | {"owner": None, "origin": None}

    def __dir__(self) -> list[str]:
        return ["dtype", "quantization", "rank", "shape", "size"]  # all that users are promised

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"


@dataclass(eq=False)
class Node:
    """`source` says where the node came from, in the words that errors use: "node 12 'pool/sum' (SEGMENT_SUM)"."""

    op: Operation
    inputs: tuple[Value, ...]
    source: str
    outputs: tuple[Value, ...] = ()

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols that the node mentions."""
        found = symbols(*self.op.dims(), *[dim for value in (*self.inputs, *self.outputs) for dim in value.shape])
        return found.union(*(graph.symbols for graph in self.op.graphs.values()))


@dataclass(frozen=True)
class Guard:
    """A condition on sizes that could not be proved: `dim` must be zero if `exact`, else not negative.

    `message` has a `{}` for each of `details`, which are filled in when the guard fails. A guard with a `question`
    checks that one of the graph's `answers`, and its first detail is the true answer.
    """

    dim: Dim
    exact: bool
    source: str = field(compare=False)
    message: str = field(compare=False)
    details: Shape = field(compare=False, default=())
    question: int | None = None

    def holds(self, value: int) -> bool:
        return value == 0 if self.exact else value >= 0


@dataclass(frozen=True, eq=False)
class Variable:
    """State that lasts from one run to the next. One without `initial` is the random key that the seed fills."""

    name: str
    initial: Array | None
    before: Value
    after: Value

    @property
    def is_random_key(self) -> bool:
        """Whether random numbers are drawn from it. There may be several: a node with a seed has its own."""
        return self.name.startswith(RANDOM_KEY) and self.before.type == TensorType(U64, ())


def random_key(seed: int | None) -> Array:
    """The initial value of the variable that random operators draw from."""
    return np.random.SeedSequence(seed).generate_state(1, np.uint64).reshape(())


@dataclass(eq=False)
class Graph:
    """Nodes in an order that can run. Constants belong to no graph; all else reaches a subgraph by its parameters."""

    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]
    guards: tuple[Guard, ...] = ()
    result_names: tuple[str, ...] = ()
    variables: tuple[Variable, ...] = ()
    named: dict[str, Value] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    answers: tuple[int, ...] = ()  # that it was built on: see builder/cases.py
    overridable: tuple[Spec, ...] = ()  # constants of the file that a feed may replace
    pruned: bool = False  # dead code has gone once, so every guard that is left belongs to a node that was needed

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return tuple(Spec.of(value.name, value.type) for value in self.parameters)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return tuple(Spec.of(name, value.type) for name, value in zip(self.result_names, self.results, strict=True))

    @property
    def sources(self) -> tuple[Value, ...]:
        """What a run starts from: the inputs, then the state."""
        return (*self.parameters, *(variable.before for variable in self.variables))

    @property
    def sinks(self) -> tuple[Value, ...]:
        """What a run must produce: the outputs, then the next state."""
        return (*self.results, *(variable.after for variable in self.variables))

    @property
    def symbols(self) -> frozenset[Symbol]:
        found = symbols(*(dim for guard in self.guards for dim in (guard.dim, *guard.details)))
        return found.union(*(node.symbols for node in self.nodes))

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs too."""
        for node in self.nodes:
            yield node
            for graph in node.op.graphs.values():
                yield from graph.walk()

    def __dir__(self) -> list[str]:
        return ["inputs", "metadata", "outputs"]  # all that users are promised

    def __str__(self) -> str:
        return "\n".join(_lines(self, "graph", {}))

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


def _lines(graph: Graph, title: str, numbers: dict[Value, int]) -> Iterator[str]:
    """The graph as text. `numbers` gives each value its name, and is shared with the subgraphs."""

    def name(value: Value) -> str:
        if value.data is None:
            return f"%{numbers.setdefault(value, len(numbers))}"
        return str(value.data.tolist()) if value.data.size <= 4 else f"<{value.type}>"

    def declare(values: Iterable[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    yield f"{title}({declare(graph.sources)}):"
    for guard in graph.guards:
        yield f"  require {guard.dim} {'==' if guard.exact else '>='} 0"
    for node in graph.nodes:
        graphs = node.op.graphs
        attributes = [f"{key}={value}" for key, value in node.op.attributes.items() if key not in (*graphs, "function")]
        call = f"{node.op.name}({', '.join([*map(name, node.inputs), *attributes])})"
        yield f"  {declare(node.outputs)} = {call}" if node.outputs else f"  {call}"
        for key, inner in graphs.items():
            yield from ("    " + line for line in _lines(inner, key, numbers))
    yield f"  return {', '.join(map(name, graph.sinks))}"
