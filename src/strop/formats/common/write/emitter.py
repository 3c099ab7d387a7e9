"""Translates a graph into one whose nodes are a file format's own operators, and whose sizes are tensors.

Every node is translated, in order. A handler may look back through what was emitted and emit something better: what
is then left unread is dropped at the end, and only what remains can be refused.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt

from strop.builder.replay import ValueMap
from strop.errors import UnsupportedError
from strop.ir.dims import Atom, Call, Dim, Shape, Symbol, as_symbol, at_least, differs, known
from strop.ir.graph import Graph, Node, Operation, Owner, Value
from strop.ir.structure import Uses, without_dead_code
from strop.ir.types import DType, Quantization, TensorType
from strop.ops.base import Op, Rules
from strop.ops.control import If
from strop.ops.elementwise import Cast, Map, Require
from strop.ops.foreign import Callback
from strop.ops.interpreter import infer
from strop.ops.movement import Concat, Expand, Reshape, Slice
from strop.ops.sizes import Bind, Dims

Handler: TypeAlias = Callable[..., Value]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True, eq=False)
class Native(Operation):
    """An operator of the file format."""

    code: str
    options: Mapping[str, Any]

    @property
    def graphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.options.items() if isinstance(value, Graph)}


@dataclass(frozen=True)
class Refused(Operation):
    what: str


def tensor(type_: TensorType, name: str = "", **origin: Any) -> Value:
    return Value(cast(Owner, None), type_, name=name, **origin)


def constant(data: npt.ArrayLike, dtype: DType | None = None, quantization: Quantization | None = None) -> Value:
    array = np.asarray(data, dtype)
    return tensor(TensorType(array.dtype, array.shape, quantization), data=array)


ABSENT = constant([])  # an optional input that is left out


def native(node: Node | None) -> Native:
    """An input or a constant has an operator with no code."""
    return node.op if node and isinstance(node.op, Native) else Native("", {})


def refuse(format_name: str, graph: Graph, problems: Iterable[str] = ()) -> None:
    """Raises one error for all that the format cannot hold, each with the first place where it occurs."""
    places: dict[str, str] = {}
    for node in graph.walk():
        if isinstance(node.op, Refused):
            places.setdefault(node.op.what, node.source)
    if listed := [*problems, *(f"{what}, at {source}" for what, source in places.items())]:
        raise UnsupportedError(f"{format_name} cannot hold {'; '.join(listed)}")


def slice_ends(op: Slice, x: Value) -> Shape:
    """Where each axis stops. Going backwards it is counted from the end, since −1 would mean the last element."""
    spans = zip(op.starts, op.steps, op.shape, x.shape, strict=True)
    return tuple(start + step * count - size * at_least(-1, step) for start, step, count, size in spans)


class Emitter:
    """One graph or subgraph. A handler is `handler(emitter, op, result_type, *inputs)`."""

    SIZE: ClassVar[DType]
    HANDLERS: ClassVar[dict[type[Operation], Handler]]

    def __init__(self) -> None:
        self.source = ""
        self._start()

    def _start(self) -> None:
        self.nodes: list[Node] = []
        self.shared: set[Value] = set()  # read more than once, so that fusing them would compute them twice
        self.captured: dict[Symbol, Value] = {}  # the parameters that bring sizes in from outside
        self._sizes: dict[Dim, Value] = {}
        self._holders: dict[Symbol, tuple[Value, int]] = {}

    def inner(self) -> Self:
        """An emitter for a subgraph."""
        made = copy.copy(self)
        made._start()
        return made

    @classmethod
    def handles(cls, *kinds: type[Operation]) -> Callable[[H], H]:
        def register(handler: H) -> H:
            cls.HANDLERS.update(dict.fromkeys(kinds, handler))
            return handler

        return register

    def shape_of(self, x: Value) -> Value:
        raise NotImplementedError

    def duplicate(self, x: Value) -> Value:
        """Another tensor with the same elements."""
        raise NotImplementedError

    def control(self, op: Operation, types: Sequence[TensorType], inputs: Sequence[Value]) -> Sequence[Value]:
        """The results of an If or a Loop."""
        raise NotImplementedError

    def lacks(self, op: Op, inputs: Sequence[Value]) -> str | None:
        """What keeps an operator from the file, though it has a handler."""
        return None

    def held(self, type_: TensorType) -> TensorType:
        """The type that a value has in the file."""
        return type_

    def node(self, op: Operation, types: Iterable[TensorType], inputs: Iterable[Value]) -> tuple[Value, ...]:
        self.nodes.append(node := Node(op, tuple(inputs), self.source))
        node.outputs = tuple(tensor(type_, node=node) for type_ in types)
        return node.outputs

    def add(self, code: str, type_: TensorType, /, *inputs: Value, **options: Any) -> Value:
        return self.node(Native(code, options), [type_], inputs)[0]

    def emit(self, op: Op, *inputs: Value) -> Value:
        """A core operator on tensors of the file."""
        return self._handle(op, infer(op, Rules(), (x.type for x in inputs)), inputs)[0]

    def reshape(self, x: Value, shape: Shape) -> Value:
        return x if x.shape == shape else self._handle(Reshape(shape), [x.type.with_shape(shape)], [x])[0]

    def expand(self, x: Value, shape: Shape) -> Value:
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        return x if x.shape == shape else self._handle(Expand(shape), [x.type.with_shape(shape)], [x])[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(Cast(dtype), x)

    def _handle(self, op: Operation, types: Sequence[TensorType], inputs: Sequence[Value]) -> Sequence[Value]:
        match op:
            case Bind(symbol):
                self.bind(symbol, inputs[0])
                return []
            case Dims(values, shape, dtype):
                return [self.cast(self.reshape(self.sizes(values), shape), dtype)]
            case Require():
                return [self.expand(inputs[0], types[0].shape)]
            case Callback(function):
                return self.node(Refused(f"the operator {function!r}, which runs in Python"), types, inputs)
        if op.graphs:
            return self._noted(self.control(op, types, inputs))
        assert isinstance(op, Op)
        if missing := self.lacks(op, inputs) if type(op) in self.HANDLERS else f"{op.name} of {inputs[0].type}":
            return self.node(Refused(missing), types, inputs)
        return [self.HANDLERS[type(op)](self, op, types[0], *inputs)]

    def parameters(self, values: Iterable[Value]) -> list[Value]:
        return [tensor(self.held(value.type), value.name) for value in values]

    def translate(self, graph: Graph, sources: Sequence[Value]) -> list[Value]:
        """From a tensor for each of the graph's sources, a tensor for each of its sinks."""
        new = ValueMap(self.stored_constant, zip(graph.sources, self._noted(sources), strict=True))
        uses = Uses.of(graph)

        def emitted(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
            self.source = node.source
            results = self._handle(node.op, [self.held(x.type) for x in node.outputs], inputs)
            self.shared.update(x for old, x in zip(node.outputs, results, strict=True) if uses.count(old) > 1)
            return results

        new.translate(graph.nodes, emitted)
        return [new[x] for x in graph.sinks]

    def stored_constant(self, old: Value) -> Value:
        return tensor(old.type, old.name, data=old.data)

    def distinct(self, results: Iterable[Value]) -> list[Value]:
        """Results that are each made by a node of their own, as runtimes want them."""
        found: dict[Value, None] = {}
        for value in results:
            found[self.duplicate(value) if value.node is None or value in found else value] = None
        return list(found)

    def close(self, parameters: Iterable[Value], results: Iterable[Value]) -> Graph:
        return without_dead_code(Graph(tuple(parameters), tuple(self.nodes), tuple(results)))

    def branches(self, op: If, arguments: Sequence[Value]) -> tuple[list[Graph], list[Value]]:
        """The two subgraphs, and the arguments that both take."""
        built = []
        for graph in (op.then, op.otherwise):
            inner = self.inner()
            parameters = inner.parameters(graph.parameters)
            built.append((inner, parameters, inner.distinct(inner.translate(graph, parameters))))
        wanted = list(dict.fromkeys(symbol for inner, _, _ in built for symbol in inner.captured))
        graphs = [inner.close([*own, *map(inner._capture, wanted)], results) for inner, own, results in built]
        return graphs, [*arguments, *(self.size(symbol.dim) for symbol in wanted)]

    def _noted(self, values: Sequence[Value]) -> Sequence[Value]:
        for value in values:
            for axis, dim in enumerate(value.shape):
                if symbol := as_symbol(dim):
                    self._holders.setdefault(symbol, (value, axis))
        return values

    def bind(self, symbol: Symbol, number: Value) -> None:
        self._sizes[symbol.dim] = self.reshape(self.cast(number, self.SIZE), (1,))

    def _capture(self, symbol: Symbol) -> Value:
        return self.captured.setdefault(symbol, tensor(TensorType(self.SIZE, (1,))))

    def sizes(self, dims: Sequence[Dim]) -> Value:
        """A vector of sizes."""
        if (fixed := known(dims)) is not None:
            return constant(fixed, self.SIZE)
        return self.size(dims[0]) if len(dims) == 1 else self.emit(Concat(0), *map(self.size, dims))

    def target_shape(self, shape: Shape) -> Value:
        """For a reshape: a constant, wherever −1 can stand for the one size that varies."""
        if sum(not isinstance(dim, int) for dim in shape) == 1 and 0 not in shape:
            return self.sizes([dim if isinstance(dim, int) else -1 for dim in shape])
        return self.sizes(shape)

    def size(self, dim: Dim) -> Value:
        """A vector of one size."""
        if isinstance(dim, int):
            return constant([dim], self.SIZE)
        if dim not in self._sizes and dim.atom:
            self._sizes[dim] = self._atom(dim.atom)
        elif dim not in self._sizes:
            terms = [
                self._combined("mul", [*(self.size(atom.dim) for atom in atoms), *[self.size(factor)] * (factor != 1)])
                for atoms, factor in dim.terms.items()
            ]
            self._sizes[dim] = self._combined("add", [*terms, *[self.size(dim.constant)] * bool(dim.constant)])
        return self._sizes[dim]

    def _combined(self, function: str, operands: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.emit, Map(function)), operands)

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            if atom not in self._holders:
                return self._capture(atom)
            holder, axis = self._holders[atom]
            return self.emit(Slice((axis,), (1,), (1,)), self.shape_of(holder))
        assert isinstance(atom, Call)
        if atom.kind != "floordiv":
            return self._combined(atom.kind, map(self.size, (atom.a, atom.b)))
        nonzero = differs(atom.b, 0)  # a zero divisor gives zero
        function = "div" if at_least(atom.a, 0) and at_least(atom.b, 0) else "floor_div"
        return self._combined(function, map(self.size, (atom.a * nonzero, atom.b + 1 - nonzero)))
