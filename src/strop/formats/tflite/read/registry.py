"""The one table of operators, and the node that their lowerings are given."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.common import custom as user_operators
from strop.formats.common.registry import Operator, Registry, check_rank
from strop.formats.tflite.read.flexible import as_map
from strop.formats.tflite.read.known import specification
from strop.formats.tflite.read.model import Operator as Record
from strop.formats.tflite.read.model import Tensor
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Value
from strop.ir.types import is_integer
from strop.ops.base import literal

if TYPE_CHECKING:
    from strop.formats.tflite.read.translation import Translation


@dataclass(frozen=True)
class Complex:
    """The graph has no complex type, so such a tensor is a pair of real ones."""

    real: Value
    imag: Value

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def times(self, other: Complex, product: Callable[[Value, Value], Value] = Value.__mul__) -> Complex:
        return Complex(
            product(self.real, other.real) - product(self.imag, other.imag),
            product(self.real, other.imag) + product(self.imag, other.real),
        )


@dataclass(frozen=True)
class Handle:
    """Names a variable or a hash table. It exists only while the model is read."""

    name: str


Item: TypeAlias = Value | Complex | Handle
T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    """An operator with its inputs translated. `n[i]` is an input that must be there."""

    operator: Record
    items: Sequence[Item | None]
    translation: Translation

    @property
    def options(self) -> Mapping[str, Any]:
        return self.operator.options

    @property
    def attributes(self) -> dict[str, Any]:
        """A custom operator's options: a FlexBuffer's map, or else the bytes, named "options"."""
        if not (raw := self.operator.custom_options):
            return {}
        return {"options": raw} if (found := as_map(raw)) is None else found

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def outputs(self) -> list[Tensor]:
        if not self.operator.outputs:
            raise ModelError("it has no output")
        return self.operator.outputs

    @property
    def inputs(self) -> list[Value]:
        return [self[i] for i in range(len(self.items))]

    @property
    def arguments(self) -> list[Item]:
        """The inputs, of whatever kind."""
        return [item or self[i] for i, item in enumerate(self.items)]

    def _given(self, index: int, batch: Dim | None = None) -> Item | None:
        if index >= len(self.items) or (tensor := self.operator.inputs[index]) is None:
            return None
        return self.items[index] or self.translation.b.read(self.translation.state_name(tensor, batch))

    def item(self, index: int, kind: type[T]) -> T:
        if (item := self._given(index)) is None:
            raise ModelError(f"input {index} is missing")
        if not isinstance(item, kind):
            tensor = self.operator.inputs[index]
            raise UnsupportedError(f"input {index} is {tensor and tensor.type}, which is not supported here")
        return item

    def __getitem__(self, index: int) -> Value:
        return self.item(index, Value)

    def optional(self, index: int) -> Value | None:
        return None if self._given(index) is None else self[index]

    def ranked(self, index: int, *ranks: int) -> Value:
        check_rank(x := self[index], "|".join(map(str, ranks)), f"input {index}")
        return x

    def at_least(self, index: int, rank: int) -> Value:
        check_rank(x := self[index], f"{rank}+", f"input {index}")
        return x

    def ints(self, index: int, what: str, count: int | None = None) -> list[int]:
        """An input that decides the graph's structure."""
        if not is_integer(self[index].dtype):
            raise ModelError(f"{what} must be integers, got {self[index].dtype.name}")
        array = self.translation.b.array(self[index], what)
        self.translation.b.budget.foresee(array.size)
        return list(self._counted(array.ravel().tolist(), index, count))

    def axis(self, index: int) -> int:
        return self.ints(index, "the axis", 1)[0]

    def dims(self, index: int, count: int | None = None, *, low: int | None = 0) -> Shape:
        """An input that holds sizes or positions, which may be left to run time."""
        b = self.translation.b
        return tuple(self._counted(b.dims(b.reinterpret(self[index], None), low=low), index, count))

    def _counted(self, numbers: Sequence[T], index: int, count: int | None) -> Sequence[T]:
        if count is not None and len(numbers) != count:
            raise ModelError(f"input {index} must hold {count} numbers, got {len(numbers)}")
        return numbers

    def state(self, index: int, batch: Dim) -> Value:
        """An input that holds a row of state for each item of the batch."""
        self._given(index, batch)
        b, x, tensor = self.translation.b, self[index], self.operator.inputs[index]
        if tensor and x.rank == 2 and (x.data is not None or tensor.is_variable):
            with b.rules() as rules:
                message = f"the constant shape of the state {literal(repr(tensor.name))} fixes the batch at {{}}"
                rules.guard(batch - x.shape[0], True, message + ", got {}", x.shape[0], batch)
        return b.reshape(x, [batch, x.shape[1] if x.rank == 2 else -1])

    def keep(self, index: int, value: Value) -> None:
        """Makes `value` the next state of an input, if that is a variable."""
        if (tensor := self.operator.inputs[index]) and tensor.is_variable:
            b = self.translation.b
            b.assign(self.translation.state_name(tensor), b.reshape(value, self[index].shape))

    def choice(self, option: str, table: Mapping[int, T]) -> T:
        """What the value of an enumerated option stands for."""
        if self.options[option] not in table:
            raise UnsupportedError(f"the option {option} = {self.options[option]} is not supported")
        return table[self.options[option]]


Lower: TypeAlias = Callable[[GraphBuilder, Node], Item | Sequence[Item]]


@dataclass(frozen=True, kw_only=True)
class TfliteOperator(Operator):
    """`lower(b, n)` asks the node for its inputs. It gives real numbers, which are quantized as the outputs say.

    One that `moves` only rearranges elements: stored integers stay as they are, and complex halves go one by one.
    """

    moves: bool = False
    users: bool = False  # whether it is a user's own, which is given whatever the node has

    ATTRIBUTES = "options"
    VERSION = "operator version"

    def check_node(self, n: Node) -> None:
        """An option that is zero says no more than one that is left out."""
        if self.users:
            return
        options = [name for name, value in n.options.items() if np.any(value)]
        if n.operator.is_custom:  # names that start with an underscore are the converter's own notes
            options += [name for name in as_map(n.operator.custom_options) or () if not name.startswith("_")]
        inputs = [tensor.name if tensor else None for tensor in n.operator.inputs]
        self.check([*options, *n.operator.unknown_options], inputs, n.operator.version)

    def check_inputs(self, inputs: Sequence[Item | None]) -> None:
        """The node checks each as it is asked for."""

    def results(self, b: GraphBuilder, node: Node, inputs: Sequence[Item | None]) -> list[Item]:
        return super().results(b, node, ())


BUILTINS = Registry(TfliteOperator, specification)
CUSTOM = Registry(TfliteOperator, specification)
lowers = BUILTINS.register

# Built-in operators that are refused, and why. So are the StableHLO operators that LiteRT has no kernel for.
REFUSED = {
    "CALL": "no converter writes it, and LiteRT does not run it",
    "CONCAT_EMBEDDINGS": "no converter writes it, and LiteRT does not run it",
    "DELEGATE": "it marks a delegate's part of a graph in memory",
    "LSH_PROJECTION": "it needs FarmHash",
    "SKIP_GRAM": "it splits text into words",
    "STABLEHLO_RNG_BIT_GENERATOR": "it prescribes the generators of XLA",
    "ATTENTION": "Circle has not settled its meaning",
    "BCQ_FULLY_CONNECTED": "Circle does not define its bit order",
    "BCQ_GATHER": "Circle does not define its bit order",
    "RUN_MODEL": "it calls another model file",
}


def lower_all(table: Mapping[str, Lower], *, moves: bool = False) -> None:
    for name, lower in table.items():
        lowers(name, moves=moves)(lower)


def _call_user(b: GraphBuilder, n: Node) -> Sequence[Value]:
    return user_operators.call(b, n.operator.name, [n.optional(i) for i in range(len(n.items))], n.attributes)


def lowering_of(operator: Record) -> TfliteOperator | None:
    if operator.is_custom and user_operators.is_registered(operator.name):
        return TfliteOperator(lower=_call_user, most_inputs=math.inf, users=True)
    return (CUSTOM if operator.is_custom else BUILTINS).get(operator.name)
