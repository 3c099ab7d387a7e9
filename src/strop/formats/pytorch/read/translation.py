"""Walks a body, and hands each call to what lowers it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.weights import detached
from strop.errors import ModelError, UnsupportedError
from strop.formats.common import custom
from strop.formats.pytorch.read import formulas
from strop.formats.pytorch.read.layouts import Layouts, written_by
from strop.formats.pytorch.read.memory import Tensor, View
from strop.formats.pytorch.read.numbers import Number, Real
from strop.formats.pytorch.read.program import Body, Call, Declared, Name, Size, names_in
from strop.formats.pytorch.read.registry import OPERATORS, Complex, Node, Target, target_of
from strop.ir import dims
from strop.ir.dims import Expr, Shape
from strop.ir.graph import Value
from strop.ir.types import Array


def _custom_name(call: Call) -> str:
    return call.target.removesuffix(".default")


def missing(body: Body) -> set[str]:
    """The operators that nothing can lower."""
    unknown = (call for call in body.walk() if not call.wrapped and not target_of(call.target))
    return {call.target[:100] for call in unknown if not custom.is_registered(_custom_name(call))}


def used_names(body: Body) -> set[str]:
    return {*names_in(body.outputs), *names_in([list(call.arguments.values()) for call in body.calls])}


def constant(b: GraphBuilder, array: Array) -> Value | Complex:
    return Complex(b.constant(array.real), b.constant(array.imag)) if array.dtype.kind == "c" else b.constant(array)


class Translation:
    """Of one body. A name stands for a Tensor, or for a number."""

    def __init__(self, b: GraphBuilder, body: Body, layouts: Layouts, symbols: dict[str, Number]) -> None:
        self.b, self.body, self.layouts, self.symbols = b, body, layouts, symbols
        self.used = used_names(body)
        self.names: dict[str, Any] = {}
        self.conditions: list[tuple[Value, str]] = []  # that only a run can check, with the message for a failure
        self._interpreter = formulas.Interpreter(b, symbols)
        self._prefix = f"{b.source}, " if b.source else ""

    # Sizes.

    def sizes(self, declared: Sequence[Size]) -> Shape:
        values = tuple(map(self._interpreter.value, declared))
        if not all(isinstance(size, int | Expr) for size in values):
            raise ModelError("a declared size is not an integer")
        return values  # type: ignore[return-value]

    def learn(self, declared: Size, value: Number) -> None:
        """Gives a symbol its value, where it is first seen on its own."""
        if symbol := formulas.symbol_in(declared):
            self.symbols.setdefault(symbol, value)

    def as_declared(self, x: Any, declared: Declared) -> Any:
        """With PyTorch's type and formulas, so that sizes which it takes to be equal are equal here too."""
        b = self.b
        if isinstance(x, Complex) and declared.dtype.kind == "c":
            part = Declared(np.dtype(f"f{declared.dtype.itemsize // 2}"), declared.shape, declared.strides)
            return Complex(self.as_declared(x.real, part), self.as_declared(x.imag, part))
        if not isinstance(x, Value):
            raise ModelError(f"a result is declared as a tensor of {declared.dtype.name}, and is not one")
        if declared.dtype.kind == "c":
            return self.as_declared(Complex(x, b.full(x.shape, 0, x.dtype)), declared)
        x = x if declared.shape else b.reshape(x, ())
        if x.rank != len(declared.shape):
            raise ModelError(f"it gives {x.type}, but a rank of {len(declared.shape)} is declared")
        shape = list(x.shape)
        with b.rules() as rules:
            for axis, size in enumerate(declared.shape):
                self.learn(size, shape[axis])
                with contextlib.suppress(formulas.UnknownSymbol):
                    (wanted,) = self.sizes([size])
                    shape[axis] = rules.equal(wanted, shape[axis], f"axis {axis} as exported and as computed")
        return b.restore_type(b.reshape(x, shape), declared.dtype)

    # Names.

    def item(self, argument: Any) -> Any:
        """The Tensor or the number that an argument stands for."""
        if not isinstance(argument, Name):
            return argument
        if argument.text not in self.names:
            raise ModelError(f"nothing gives {argument.text[:100]!r} before it is used")
        return self.names[argument.text]

    def value(self, argument: Any) -> Any:
        if isinstance(argument, list):
            self.b.budget.foresee(len(argument))
            return list(map(self.value, argument))
        item = self.item(argument)
        return item.read() if isinstance(item, Tensor) else item

    def define(self, name: str, value: Any, view: View | None = None) -> None:
        if name in self.body.tensors:
            declared = self.body.tensors[name]
            self.names[name] = Tensor(self.as_declared(value, declared), declared, view)
        elif isinstance(value, int | float | Expr | Real):
            self.learn(self.body.integers.get(name, 0), value)
            self.names[name] = value
        else:
            raise ModelError(f"{name[:100]!r} is not declared as a tensor")

    def tensor(self, argument: Any) -> Tensor:
        if not isinstance(tensor := self.item(argument), Tensor):
            raise ModelError("an argument that must be a tensor is not one")
        return tensor

    def write(self, argument: Any, value: Any) -> Tensor:
        tensor = self.tensor(argument)
        tensor.write(self.as_declared(value, tensor.declared))
        return tensor

    # Running.

    def run(self, *, named: bool = False) -> None:
        """With `named`, `Session(outputs=...)` can ask for each tensor."""
        for name, array in self.body.constants.items():
            self.define(name, constant(self.b, array))
        for call in self.body.calls:
            with self.b.at(self._prefix + call.title):
                self._translate(call)
            for result in call.results if named else ():
                if result in self.names and isinstance(x := self.value(Name(result)), Value) and x.data is None:
                    self.b.name(x, result)

    def checked(self, x: Any) -> Any:
        """A result that fails the run unless all conditions hold."""
        for ok, message in self.conditions if isinstance(x, Value) else ():
            x = self.b.require(x, ok, message)
        return x

    def call_body(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        """The results of a branch or of a loop's step, which may not change its inputs."""
        inner = Translation(self.b, body, self.layouts, dict(self.symbols))
        with self.b.nested():
            for name, value in zip(body.inputs, _counted(arguments, body), strict=True):
                if name is not None:
                    inner.define(name, value)
            inputs = [x for x in inner.names.values() if isinstance(x, Tensor)]
            inner.run()
        if any(x.version for x in inputs):
            raise UnsupportedError("its body changes an input in place")
        return list(map(inner.checked, inner.value(body.outputs)))

    def _inline(self, call: Call, body: Body, arguments: Sequence[Any]) -> None:
        inner = Translation(self.b, body, self.layouts, self.symbols)
        inner.conditions = self.conditions
        pairs = zip(body.inputs, _counted(arguments, body), strict=True)
        inner.names = {name: self.item(x) for name, x in pairs if name is not None}
        with self.b.nested():
            inner.run()
        pairs = zip(call.results, body.outputs, strict=False)
        results = {name: inner.item(x) for name, x in pairs if name is not None}
        self.names |= {name: self._detached(x) if call.stops_gradients else x for name, x in results.items()}

    def _detached(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or not isinstance(value := x.read(), Value):
            return x
        take = functools.partial(detached, self.b)
        return Tensor(take(value), x.declared, View(x, take, lambda old, new: new))

    def _translate(self, call: Call) -> None:
        if wrapped := call.wrapped:
            return self._inline(call, *wrapped)
        arguments = {key: self.value(x) for key, x in call.arguments.items()}
        if (target := target_of(call.target)) is None:
            inputs = [x for x in arguments.values() if isinstance(x, Value)]
            attributes = {key: x for key, x in arguments.items() if not isinstance(x, Value)}
            return self._define_all(call, custom.call(self.b, _custom_name(call), inputs, attributes), [])
        if target.operator.whole_storage:
            arguments["self"] = self.tensor(call.arguments.get("self")).root.read()
        results = self._lower(call, target, arguments)
        if (replaced := written_by(call, target)) and results:
            tensor = self.write(replaced[0], results[0])
            self.names |= {name: tensor for name in call.results[:1] if name is not None}
            return None
        parents = enumerate(self.layouts.parents(call, target, self.body))
        views = [self._view(call, target, arguments, i, parent) if parent else None for i, parent in parents]
        return self._define_all(call, results, views)

    def _define_all(self, call: Call, results: Sequence[Any], views: Sequence[View | None]) -> None:
        for index, name in enumerate(call.results):
            if name is not None and index < len(results) and results[index] is not None:
                self.define(name, results[index], views[index] if views else None)
            elif name in self.used:
                raise UnsupportedError(f"its result {index} is used, which strop does not compute")

    def _lower(self, call: Call, target: Target, arguments: Mapping[str, Any]) -> list[Any]:
        operator = target.operator
        if (operator.view is True or operator.moves) and isinstance(arguments.get("self"), Complex):
            real = {key: x.real if isinstance(x, Complex) else x for key, x in arguments.items()}
            imag = {key: x.imag if isinstance(x, Complex) else x for key, x in arguments.items() if key != "value"}
            if isinstance(source := arguments.get("src"), Value):
                imag["src"] = self.b.full(source.shape, 0, source.dtype)
            return list(map(Complex, self._lower(call, target, real), self._lower(call, target, imag)))
        return operator.apply(self.b, Node(target.name, call, self), operator.bind(arguments))

    def _view(self, call: Call, target: Target, arguments: dict[str, Any], index: int, parent_name: str) -> View | None:
        b, parent = self.b, self.names[parent_name]
        if not isinstance(parent, Tensor):
            return None

        def moved(x: Any) -> Any:
            if isinstance(listed := arguments.get("tensors"), list):
                changed = {"tensors": [x if i == index else other for i, other in enumerate(listed)]}
            else:
                changed = {"self" if "self" in arguments else "input": x}
            return self._lower(call, target, arguments | changed)[index]

        def take(x: Any) -> Any:
            return self.as_declared(moved(x), self.body.tensors[call.results[index] or ""])

        def put(old: Any, new: Any) -> Any:
            if isinstance(old, Complex) and isinstance(new, Complex) and target.operator.view is True:
                return Complex(put(old.real, new.real), put(old.imag, new.imag))
            if not isinstance(old, Value) or not isinstance(new, Value) or old.dtype != new.dtype:
                raise UnsupportedError("it changes a view that has another type than its memory")
            if target.operator.inverse == "reshape":
                return b.reshape(new, old.shape)
            if inverse := OPERATORS.get(target.operator.inverse):
                inputs = inverse.bind(arguments | {"self": old, "src": new})
                return inverse.apply(b, Node(target.name, call, self), inputs)[0]
            return _scattered(b, old, moved(b.reshape(b.iota(old.size), old.shape)), new)

        return View(parent.root if target.operator.whole_storage else parent, take, put)


def _scattered(b: GraphBuilder, x: Value, places: Value, updates: Value) -> Value:
    """x with updates at these row-major positions."""
    flat = functools.partial(b.reshape, shape=[dims.product(places.shape)])
    return b.reshape(b.scatter_nd(b.reshape(x, [x.size]), flat(places)[:, None], flat(updates)), x.shape)


def _counted(arguments: Sequence[Any], body: Body) -> Sequence[Any]:
    if len(arguments) != len(body.inputs):
        raise ModelError(f"its body takes {len(body.inputs)} inputs, and is given {len(arguments)}")
    return arguments
