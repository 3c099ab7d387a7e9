"""The table of ONNX operators, and what the function that lowers one is given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.common.registry import Operator, Registry
from strop.formats.onnx.read.attributes import checked
from strop.formats.onnx.read.containers import Item, as_tensor
from strop.formats.onnx.read.known import specification
from strop.ir.dims import Shape
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import is_integer

Choice = TypeVar("Choice")


@dataclass(frozen=True, kw_only=True)
class OnnxOperator(Operator):
    containers: bool = False  # whether it also takes sequences and optionals
    python: str = ""  # when it calls back into Python; empty if it is always native

    def check_inputs(self, inputs: Sequence[Item]) -> None:
        if self.containers:  # None may be an empty optional
            return
        for index, item in enumerate(inputs):
            if item is not None:
                as_tensor(item, f"input {index}")
        super().check_inputs(inputs)

    def results(self, b: GraphBuilder, node: Node, inputs: Sequence[Item]) -> list[Item]:
        """A list is one result: a sequence."""
        results = self.lower(b, node, *inputs)
        return list(results) if isinstance(results, tuple) else [results]


# By full name: "Conv" in the default domain, "com.microsoft.Gelu" in another.
OPERATORS = Registry(OnnxOperator, specification)
operator = OPERATORS.register


def counted(items: Sequence[Choice], count: int, what: str) -> Sequence[Choice]:
    if len(items) != count:
        raise ModelError(f"the number of {what} must be {count}, got {len(items)}")
    return items


def required(given: Value | None, index: int) -> Value:
    """An input that must be there, though it follows one that need not."""
    if given is None:
        raise ModelError(f"input {index} is missing")
    return given


def full_name(domain: str, op: str) -> str:
    return op if domain in ("", "ai.onnx") else f"{domain}.{op}"


@record
class Node:
    """`version` is the opset that the model imports for the node's domain."""

    b: GraphBuilder
    op: str
    version: int
    attributes: dict[str, Any]
    inputs: Sequence[str]
    outputs: Sequence[str]

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ModelError(f"the attribute {name!r} is missing")
        return checked(self.op, name, self.attributes[name])

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.attributes else default

    def choice(self, name: str, default: object, choices: dict[Any, Choice]) -> Choice:
        """What an attribute's value stands for."""
        if (value := self.get(name, default)) not in choices:
            raise UnsupportedError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
        return choices[value]

    def keyword(self, name: str, *allowed: str) -> str:
        """An attribute that is one of some words, the first by default."""
        return self.choice(name, allowed[0], {word: word for word in allowed})

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def axes(self, given: Value | None) -> list[int] | None:
        """Axes, which older opsets have as an attribute and newer ones as an input."""
        if given is None:
            return self["axes"] if "axes" in self.attributes else None
        return [] if given.size == 0 else self.integers(given, "the input 'axes'")

    def integers(self, given: Value, what: str) -> list[int]:
        """An input that decides the graph's structure."""
        if not is_integer(given.dtype):
            raise ModelError(f"{what} must be integers, got {given.dtype.name}")
        self.b.budget.foresee((array := self.b.array(given, what)).size)
        return [int(n) for n in array.ravel()]

    def sizes(self, given: Value | None, name: str, *, low: int | None = None) -> Shape:
        """Sizes or positions that are an attribute or an input, likewise."""
        return tuple(self[name]) if given is None else self.b.dims(given, low=low)
