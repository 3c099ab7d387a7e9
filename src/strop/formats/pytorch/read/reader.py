"""Reads a program: refuses what is missing, and declares inputs, weights, state and outputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError, UnsupportedError
from strop.formats.pytorch.read import assumptions, formulas
from strop.formats.pytorch.read.layouts import Layouts
from strop.formats.pytorch.read.numbers import Real, as_tensor, from_tensor
from strop.formats.pytorch.read.program import Declared, Name, Program, Size
from strop.formats.pytorch.read.registry import Complex
from strop.formats.pytorch.read.translation import Translation, constant, missing
from strop.ir import dims
from strop.ir.dims import Dim, Expr, Symbol
from strop.ir.graph import Value
from strop.ir.types import I64, Array

Orders = Mapping[str, Sequence[int]]


def refuse_missing(program: Program) -> None:
    if names := missing(program.body):
        raise UnsupportedError(f"it needs operators that strop does not have: {', '.join(sorted(names))}")


def read_program(program: Program, b: GraphBuilder, orders: Orders | None = None) -> None:
    """`orders` names the inputs and outputs that cross the boundary with their axes in another order."""
    refuse_missing(program)
    body, orders = program.body, orders or {}
    b.metadata.update(program.metadata)
    translation = Translation(b, body, Layouts(program.examples), {})
    inputs = [name for name in body.inputs if name is not None]
    changed = translation.layouts.written(body, {name: name for name in inputs}) | set(program.updates)
    fed = [name for name in inputs if name not in program.weights]
    _define_inputs(translation, program, fed, orders)
    variables = _define_weights(translation, program, changed)
    translation.run(named=True)

    with b.at("the outputs"):
        outputs = {name: translation.value(x) for name, x in program.outputs.items()}
        for name, value in [(name, translation.value(x)) for name, x in program.updates.items()]:
            translation.write(Name(name), value)
        for name, variable in variables.items():
            b.assign(variable, _joined(b, translation.value(Name(name))))
        for name in filter(changed.__contains__, fed):
            outputs.setdefault(f"{name}_after", translation.value(Name(name)))
        for name, x in outputs.items():
            b.output(name, translation.checked(_joined(b, x, orders.get(name))))


def _joined(b: GraphBuilder, x: Any, order: Sequence[int] | None = None) -> Value:
    """As one tensor. Complex numbers get a last axis of two parts."""
    if isinstance(x, Complex):
        return b.stack([_joined(b, x.real, order), _joined(b, x.imag, order)], -1)
    if isinstance(x, Value):
        return b.transpose(x, order) if order else x
    if not isinstance(x, int | float | Expr | Real):
        raise UnsupportedError(f"an output must be a tensor or a number, got {type(x).__name__}")
    return as_tensor(b, x)


def _input(b: GraphBuilder, name: str, declared: Declared, order: Sequence[int] | None) -> Value | Complex:
    order = order or range(len(declared.shape))
    if any(isinstance(size, int) and size < 0 for size in declared.shape):
        raise ModelError(f"input {name!r} has a negative size")
    shape = [x if isinstance(x, int) else formulas.symbol_in(x) for x in map(declared.shape.__getitem__, order)]
    back = np.argsort(order).tolist()
    if declared.dtype.kind != "c":
        return b.transpose(b.input(name, shape, declared.dtype), back)
    parts = b.input(name, [*shape, 2], f"f{declared.dtype.itemsize // 2}")
    return Complex(b.transpose(parts[..., 0], back), b.transpose(parts[..., 1], back))


def _define_inputs(translation: Translation, program: Program, names: Sequence[str], orders: Orders) -> None:
    b, body = translation.b, translation.body
    given: dict[str, Any] = {}
    sizes: list[tuple[Size, Dim]] = []  # as declared, and as a run will find them
    for name in names:
        if name in body.tensors:
            x = given[name] = _input(b, name, body.tensors[name], orders.get(name))
            sizes += zip(body.tensors[name].shape, (x.real if isinstance(x, Complex) else x).shape, strict=True)
        else:
            given[name] = b.input(name, (), I64)
    with b.at("the inputs"):
        for declared, size in sizes:
            translation.learn(declared, size)
        for name in filter(lambda name: name not in body.tensors, names):
            formula = body.integers.get(name, "")
            known = formula if isinstance(formula, int) else translation.symbols.get(formulas.symbol_in(formula) or "")
            translation.define(name, _number(translation, given[name], known))
        for declared, size in sizes:
            _solve(translation, declared, size)
        assumptions.check_ranges(translation, program)
    for name in filter(body.tensors.__contains__, names):
        with b.at(f"input {name!r}"):
            translation.define(name, given[name])
    with b.at("the inputs"):
        assumptions.check_guards(translation, program)


def _number(translation: Translation, given: Value, known: Any) -> Any:
    """An integer input. If it is fixed, or is also the size of another input, a run checks that."""
    b = translation.b
    if known is None:
        return from_tensor(b, given)
    message = f"input {given.name!r} must equal {known}"
    translation.conditions.append((b.map("equal", given, as_tensor(b, known)), message))
    return known


def _solve(translation: Translation, declared: Size, size: Dim) -> None:
    """Finds a symbol that no input has on its own, from a size like 2 × s + 1."""
    names = formulas.symbols_in(declared)
    if len(names) != 1 or not names.isdisjoint(translation.symbols):
        return
    symbol = Symbol(names.pop())
    formula = formulas.Interpreter(GraphBuilder(), {symbol.name: symbol.dim}).value(declared)
    if isinstance(formula, Expr) and isinstance(factor := dims.coefficient(formula, symbol), int) and factor > 0:
        translation.symbols[symbol.name] = (size - formula.constant) // factor


def _define_weights(translation: Translation, program: Program, changed: set[str]) -> dict[str, str]:
    """Those that the program changes become variables. Gives the name of each one's variable."""
    b, variables, arrays = translation.b, {}, dict[str, Array]()
    for name, weight in program.weights.items():
        if name not in translation.used and name not in changed:
            continue
        with b.at(f"the tensor {weight.name!r}"):
            value = constant(b, arrays.setdefault(weight.name, weight.load()))
            if name in changed:
                if not isinstance(value, Value):
                    raise UnsupportedError("it is complex, and the model changes it")
                b.variable(weight.name, value)
                value, variables[name] = b.read(weight.name), weight.name
            elif isinstance(value, Value):
                value = b.as_weight(value, weight.name, learnt=True) if weight.is_parameter else value
                b.name(value, weight.name)
            translation.define(name, value)
    _refuse_shared_state(arrays, set(variables.values()))
    return variables


def _refuse_shared_state(arrays: Mapping[str, Array], changed: Collection[str]) -> None:
    """Both are by the tensors' names in the module."""
    end, furthest = 0, ""
    for start, stop, name in sorted((*np.lib.array_utils.byte_bounds(x), k) for k, x in arrays.items() if x.size):
        if start < end and (name in changed or furthest in changed):
            raise UnsupportedError(f"the tensors {furthest!r} and {name!r} share memory, and one of them changes")
        end, furthest = max((end, furthest), (stop, name))
