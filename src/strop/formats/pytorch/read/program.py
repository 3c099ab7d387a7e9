"""A PyTorch program as plain data, which is the same whether it came from a file or from live objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from strop.ir.types import Array, DType

Size: TypeAlias = int | str  # a number, or a formula as SymPy's `srepr` prints it
Path: TypeAlias = tuple[str, ...]  # the keys that lead to a leaf of nested arguments or results

# These run their body once, under a setting that shows only in the body's declared types.
_WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")


@dataclass(frozen=True)
class Declared:
    """What PyTorch worked out about a tensor. Strides and the offset count elements."""

    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0


@dataclass(frozen=True)
class Name:
    """An argument that is an input of the body, or the result of an earlier call."""

    text: str


@dataclass
class Call:
    """`target` is like "aten.add.Tensor". An argument is a Name, a Body, a plain value, or a list of arguments."""

    name: str
    target: str
    arguments: dict[str, Any]
    results: list[str | None]

    @property
    def title(self) -> str:
        return f"node {self.name!r} ({self.target})"

    @property
    def stops_gradients(self) -> bool:
        """Whether it runs its body under `torch.no_grad()`."""
        return self.target == _WRAPPERS[0] and next(iter(self.arguments.values()), True) is False

    @property
    def wrapped(self) -> tuple[Body, list[Any]] | None:
        """The body and its arguments, if the call only runs that."""
        arguments = list(self.arguments.values()) if self.target in _WRAPPERS else []
        return next(((x, arguments[i + 1 :]) for i, x in enumerate(arguments) if isinstance(x, Body)), None)


@dataclass
class Body:
    """An input is None where the exporter has put its value into the calls."""

    inputs: list[str | None] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    tensors: dict[str, Declared] = field(default_factory=dict)
    integers: dict[str, Size] = field(default_factory=dict)
    constants: dict[str, Array] = field(default_factory=dict)  # that are not inputs

    def walk(self) -> Iterator[Call]:
        """Every call, those of inner bodies too."""
        for call in self.calls:
            yield call
            for argument in call.arguments.values():
                if isinstance(argument, Body):
                    yield from argument.walk()


@dataclass(frozen=True)
class Weight:
    """A parameter, a buffer or a constant, by its name in the module. It is loaded only if it is used."""

    name: str
    load: Callable[[], Array]
    is_parameter: bool = False


@dataclass
class Program:
    body: Body
    outputs: dict[str, Any]
    weights: dict[str, Weight] = field(default_factory=dict)  # by the inputs of the body that they fill
    updates: dict[str, Name] = field(default_factory=dict)  # the inputs that are given a new value at the end
    examples: dict[str, int] = field(default_factory=dict)  # each symbol's value when the program was traced
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # of symbols
    guards: Sequence[str] = ()  # conditions on the inputs, in Python's syntax
    paths: dict[Path, str] = field(default_factory=dict)  # the input that each path in a guard leads to
    metadata: dict[str, str] = field(default_factory=dict)


def names_in(argument: Any) -> Iterator[str]:
    if isinstance(argument, Name):
        yield argument.text
    elif isinstance(argument, list):
        for item in argument:
            yield from names_in(item)
