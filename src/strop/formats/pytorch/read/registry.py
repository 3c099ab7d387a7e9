"""The table of operators, and what the function that lowers one is given.

That function's signature is the operator's schema. Its parameters have ATen's names, with `x` for "self" and "input",
and each argument is checked against its annotation. One function serves all the overloads that it has names for.
"""

from __future__ import annotations

import inspect
import reprlib
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import UnionType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.common import registry
from strop.formats.pytorch.read.memory import Tensor
from strop.formats.pytorch.read.numbers import Number, Real, as_tensor
from strop.formats.pytorch.read.program import Call, Declared
from strop.ir.dims import Expr, Shape
from strop.ir.graph import Value
from strop.ir.types import DType, working_type

if TYPE_CHECKING:
    from strop.formats.pytorch.read.translation import Translation

Operand: TypeAlias = Value | Number

_RENAMED = {"self": "x", "input": "x", "from": "low"}
# Hints, and what shows in the declared types and strides.
_IGNORED = """dtype layout device pin_memory memory_format non_blocking copy implicit half_to_float out generator
    cudnn_enable cudnn_enabled benchmark deterministic allow_tf32 sparse sparse_grad out_int32 out_dtype"""


@dataclass(frozen=True)
class Complex:
    """A complex tensor. Few operators take one: those that say so, and those that only move elements."""

    real: Value
    imag: Value


def _conforms(value: Any, annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if origin is Sequence:
        return isinstance(value, list) and all(_conforms(item, parts[0]) for item in value)
    if origin is Literal:
        return isinstance(value, str | int) and value in parts
    return annotation is Any or isinstance(value, {float: int | float, bool: int}.get(annotation, annotation))


def _argument(name: str, value: Any, annotation: Any) -> Any:
    """ATen takes one number for a list of them."""
    for form in (value, [value]):
        if _conforms(form, annotation):
            return form
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, Complex | complex) for item in items):
        raise UnsupportedError(f"its argument {name!r} is complex")
    if any(isinstance(item, Expr | Real) for item in items):
        raise UnsupportedError(f"its argument {name!r} must be known before the model runs")
    raise ModelError(f"its argument {name!r} cannot be {reprlib.repr(value)}")


@dataclass(frozen=True, kw_only=True)
class Operator(registry.Operator):
    """`ranks` is for the first parameters. `attributes` names the arguments that are ignored, beyond the usual ones."""

    # Whether the results share the memory of x, or each that of its item of `tensors`. See `memory.py`.
    view: bool | Callable[[Mapping[str, Any]], bool] = False
    may_copy: bool = False  # a view only where the strides allow one
    inverse: str = ""  # "reshape", or the operator that puts a new value of the view back. Any view can do without
    moves: bool = False  # it only moves elements of `x`, `src` and `value`, so it serves complex numbers too
    whole_storage: bool = False  # x arrives as the tensor that it is a view of
    writes: Callable[[Mapping[str, Any]], Iterable[str]] = lambda arguments: ()  # the arguments that it changes
    lifts: bool = False  # tensors of rank 0 arrive with rank 1, so that they have an axis

    ATTRIBUTES: ClassVar[str] = "arguments"

    @cached_property
    def _schema(self) -> dict[str, tuple[Any, Any]]:
        """The annotation and the default of each parameter."""
        hints, parameters = typing.get_type_hints(self.lower), inspect.signature(self.lower).parameters
        return {name: (hints[name], parameter.default) for name, parameter in list(parameters.items())[2:]}

    def takes(self, argument: str) -> bool:
        return _RENAMED.get(argument, argument) in self._schema

    def knows(self, attribute: str, version: int) -> bool:
        return self.takes(attribute) or attribute in self.known

    def bind(self, arguments: Mapping[str, Any]) -> list[Any]:
        """A value for each parameter. Operators that ATen has no schema for number their arguments."""
        positions = {str(index): name for index, name in enumerate(self._schema)}
        self.check([name for name in arguments if name not in positions], [])
        given = {positions.get(name) or _RENAMED.get(name, name): value for name, value in arguments.items()}
        values = []
        for name, (annotation, default) in self._schema.items():
            if given.get(name) is not None:
                values.append(_argument(name, given[name], annotation))
            elif default is not inspect.Parameter.empty:
                values.append(default)
            elif _conforms(None, annotation):
                values.append(None)
            else:
                raise ModelError(f"its argument {name!r} is missing")
        return values

    def check_inputs(self, inputs: Sequence[Any]) -> None:
        for name, x, form in zip(self._schema, inputs, self.ranks.split(), strict=False):
            if isinstance(x, Value):
                registry.check_rank(x, form, f"its argument {name!r}")

    def results(self, b: GraphBuilder, node: Any, inputs: Sequence[Any]) -> list[Any]:
        if self.lifts:
            inputs = [b.reshape(x, [1]) if isinstance(x, Value) and not x.rank else x for x in inputs]
        return super().results(b, node, inputs)


class _Registry(registry.Registry[Operator]):
    def register(
        self, *names: str, ignores: str = "", **fields: Any
    ) -> Callable[[registry.Lowering], registry.Lowering]:
        """Each of `names` may list several, between spaces. One without an overload stands for all of them."""
        return super().register(*" ".join(names).split(), attributes=f"{_IGNORED} {ignores}", **fields)


OPERATORS = _Registry(Operator)
operator = OPERATORS.register


@dataclass(frozen=True)
class Target:
    """What a call runs. `name` is the one that the operator is registered under, without an overload."""

    name: str
    operator: Operator
    in_place: bool = False
    copies: bool = False  # as "view_copy" does, where "view" would share memory


@lru_cache(4096)
def target_of(target: str) -> Target | None:
    if not target.startswith("aten."):
        return Target(target, OPERATORS[target]) if "." in target and target in OPERATORS else None
    name, _, overload = target.removeprefix("aten.").partition(".")
    forms = [(name, False, False), (name.removesuffix("_"), True, False), (name.removesuffix("_copy"), False, True)]
    forms.append((name.replace("__i", "__", 1), True, False))
    for base, in_place, copies in forms:
        found = OPERATORS.get(f"{base}.{overload}") or OPERATORS.get(base)
        if found and (found.view or not copies):
            # An in-place view, such as `squeeze_`, changes no element. Later calls name its result.
            only_a_view = found.view is True
            return Target(base, found, in_place and not only_a_view, copies)
    return None


def converted(b: GraphBuilder, x: Operand, dtype: DType) -> Value:
    """A tensor or a number as a tensor of this type. An integer wraps around, as in PyTorch."""
    if isinstance(x, int | float):
        return b.cast(b.constant(np.array(x)), dtype)
    return b.cast(x if isinstance(x, Value) else as_tensor(b, x), dtype)


@dataclass(frozen=True)
class Node:
    name: str  # of the operator, as it is registered
    call: Call
    translation: Translation

    def declared(self, index: int = 0) -> Declared:
        """What PyTorch worked out about a result."""
        name = self.call.results[index] if index < len(self.call.results) else None
        if name not in self.translation.body.tensors:
            raise ModelError(f"its result {index} is not declared as a tensor")
        return self.translation.body.tensors[name]

    @property
    def dtype(self) -> DType:
        """Of the first result. It tells how PyTorch promoted the operands."""
        dtype = self.declared(next((i for i, name in enumerate(self.call.results) if name), 0)).dtype
        return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype

    def shape(self, index: int = 0) -> Shape:
        return self.translation.sizes(self.declared(index).shape)

    def tensor(self, argument: str) -> Tensor:
        """An argument with its declared layout, and the memory that it is a view of."""
        return self.translation.tensor(self.call.arguments.get(argument))

    def wants(self, index: int) -> bool:
        return index < len(self.call.results) and self.call.results[index] in self.translation.used

    def operand(self, x: Operand) -> Value:
        """In the type that the result is computed in."""
        return converted(self.translation.b, x, working_type(self.dtype))

    def operands(self, *operands: Operand) -> list[Value]:
        return list(map(self.operand, operands))

    def write(self, argument: str, value: Value) -> None:
        """Gives a new value to one of the arguments that the operator `writes`."""
        self.translation.write(self.call.arguments[argument], value)
