"""Lets a model's weights be found again after they have been folded, so that they can be trained.

Reading is the same for training as for running: weights are constants, and what is computed from them is folded. But
each such constant keeps its `origin`, which is a `Weight` or the node that was folded. `passes/parameters.py`
turns those back into nodes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from strop.ir.graph import Node, Operation, Value, Weight
from strop.ir.types import is_float
from strop.ops.gradients import Detach
from strop.ops.quantized import Reinterpret

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder


def _with_origin(b: GraphBuilder, constant: Value, origin: Weight | Node) -> Value:
    """A value of its own, since equal small constants are shared, and two biases may both start as zeros."""
    value = Value(b, constant.type, data=constant.data)
    value.origin = origin
    return value


def as_weight(b: GraphBuilder, constant: Value, name: str, *, learnt: bool = False) -> Value:
    """The constant, as a tensor that the model stores under `name`. `learnt`: the model says that it is a parameter."""
    if not b.tracks_weights or not is_float(constant.dtype):
        return constant
    return _with_origin(b, constant, Weight(name, learnt))


def as_statistic(b: GraphBuilder, x: Value) -> Value:
    """x, where it must never be trained, as a batch norm's mean and variance."""
    return x if x.origin is None else Value(b, x.type, data=x.data, name=x.name)


def detached(b: GraphBuilder, x: Value) -> Value:
    """x, which training is to treat as a constant."""
    return b.add(Detach(), x) if b.tracks_weights and is_float(x.dtype) else x


def folded_from(b: GraphBuilder, result: Value, op: Operation, inputs: tuple[Value, ...]) -> Value:
    """The constant `result`, which `op` has made of `inputs`."""
    # Between ONNX's QuantizeLinear and DequantizeLinear, a weight is bare integers.
    is_real = is_float(result.dtype) or result.quantization or isinstance(op, Reinterpret)
    if is_real and any(x.origin is not None for x in inputs):
        return _with_origin(b, result, Node(op, inputs, b.source))
    return result
