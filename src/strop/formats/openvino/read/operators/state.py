"""Variables that last between runs, such as a recurrent layer's state or a language model's cache of keys."""

import math

import numpy as np

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.formats.openvino.read.model import Attributes, Layer
from strop.formats.openvino.read.operators.control import zeros_like
from strop.formats.openvino.read.registry import Node, operator
from strop.ir import dims
from strop.ir.graph import Value


def _appending(n: Node, name: str) -> Layer | None:
    """The Concat whose result becomes the variable's next value, if it is one."""
    source = n.translation.next_values.get(name)
    return source if source and source.type == "Concat" and source.sources else None


def _growing_axis(n: Node, name: str, initial: Value) -> int | None:
    declared = n.layer.outputs[0].shape
    if concat := _appending(n, name):
        axis = axis_of(Attributes(concat.attributes).integer("axis"), initial.rank)
        if declared[axis : axis + 1] == (-1,):
            return axis
    return initial.shape.index(0) if 0 in initial.shape else None


def _from_empty(b: GraphBuilder, n: Node, name: str, initial: Value, axis: int) -> Value:
    """As a cache of keys starts. Its other sizes are those of `initial`, which may follow the inputs'."""
    held = b.move_axis(b.read(name), axis, 0)
    shape = [held.shape[0], *initial.shape[:axis], *initial.shape[axis + 1 :]]
    concat = _appending(n, name)
    if axis and concat and concat.sources[0].layer.type == "Gather":  # by beams, whose number may change
        shape[1] += dims.positive(shape[0]) * (held.shape[1] - shape[1])
    return b.move_axis(b.reshape(held, shape), 0, axis)


def _declared(b: GraphBuilder, n: Node, name: str, initial: Value) -> Value:
    """A variable starts as a constant. Where `initial` is computed, a flag says whether that still holds."""
    axis, constant = _growing_axis(n, name, initial), initial.data is not None
    sizes = [size if isinstance(size, int) else 0 for size in initial.shape]
    b.afford(math.prod(sizes) * initial.dtype.itemsize, f"variable {name!r}")
    b.variable(name, initial if constant else b.constant(np.zeros(sizes, initial.dtype)), grows=axis)
    if axis is not None and initial.shape[axis] == 0:
        return _from_empty(b, n, name, initial, axis)
    if constant:
        return b.read(name)
    b.variable(flag := f"{name} is set", b.constant(False))
    held = b.read(name)
    if held.shape == initial.shape:
        value = b.where(b.read(flag), held, initial)
    else:
        (value,) = b.branch(b.read(flag), lambda: [held], lambda: [initial])
    b.assign(flag, b.constant(True))
    b.assign(name, value)
    return value


@operator("ReadValue")
def read_value(b: GraphBuilder, n: Node, initial: Value | None = None) -> Value:
    """Without a first value it starts as zeros, and empty along each axis whose size varies."""
    name, variables = n.text("variable_id"), n.translation.variables
    if not n.layer.outputs:
        raise ModelError("it has no output")
    if name not in variables:
        variables[name] = _declared(b, n, name, initial or zeros_like(b, n.layer.outputs[0]))
    return variables[name]


@operator("Assign")
def assign(b: GraphBuilder, n: Node, x: Value) -> Value:
    if (name := n.text("variable_id")) not in n.translation.variables:
        raise ModelError(f"nothing reads the variable {name!r}")
    b.assign(name, x)
    return x
