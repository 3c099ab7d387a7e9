"""Keeps quantized tensors as the integers that they are stored in, wherever that gives the same results."""

import numpy as np

from strop.ir.dims import at_least
from strop.ir.graph import Node, Value
from strop.ir.types import U8, Array, Quantization, integer_range
from strop.ops.base import Op
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.indexing import Gather, GatherElements, GatherND
from strop.ops.interpreter import compute
from strop.ops.movement import Concat, Pad, View
from strop.ops.ordering import TopK
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import ArgReduce, Reduce
from strop.ops.spatial import Pool, Resize
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.matching import before_clips, function_of, uniform
from strop.passes.packed import packed
from strop.passes.views import can_fail
from strop.passes.windows import never_empty

STORED = RuleSet()

_TRANSCENDENTAL = {
    *("exp", "expm1", "log", "log1p", "pow", "sqrt", "erf", "sigmoid", "gelu"),
    *(f"{a}{name}{h}" for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")),
}
_LONGEST_CHAIN = 32


def dequantized(x: Value) -> tuple[Value, Quantization] | None:
    """The integers that x dequantizes, and how. They must have one positive scale, and be exact in float32."""
    match x:
        case Value(op=Dequantize(q), operands=[stored]) if q.axis is None and stored.dtype.itemsize <= 2:
            return (stored, q) if q.scale > 0 and stored.dtype.kind != "V" else None
    return None


@STORED.on(View, Gather, GatherElements, GatherND)
def movement(b: Rewriter, op: Op, x: Value, *indices: Value) -> Value | None:
    return b.dequantize(b.add(op, found[0], *indices)) if (found := dequantized(x)) else None


@STORED.on(Concat)
def concatenation(b: Rewriter, op: Concat, *parts: Value) -> Value | None:
    if not dequantized(parts[0]) or any(part.op != parts[0].op for part in parts):
        return None
    stored = [part.operands[0] for part in parts]
    return b.dequantize(b.add(op, *stored)) if len({x.dtype for x in stored}) == 1 else None


@STORED.on(Pad)
def padding(b: Rewriter, op: Pad, x: Value, fill: Value) -> Value | None:
    constant = packed(fill)
    real = constant[1].dequantize(constant[0]) if constant else fill.data
    if not (found := dequantized(x)) or real is None:
        return None
    stored, q = found
    number = q.quantize(real, stored.dtype)
    if q.dequantize(number) != real and op.mode == "constant":
        return None
    return b.dequantize(b.reinterpret(b.add(op, b.reinterpret(stored, None), b.constant(number)), q))


@STORED.on(Pool, Reduce, Resize, ArgReduce, TopK)
def selection(b: Rewriter, op: Op, x: Value) -> Value | None:
    """Dequantizing keeps the order of values, so it can wait until the largest or the nearest has been chosen."""
    if not (found := dequantized(x)):
        return None
    stored, q = found
    match op:
        case ArgReduce() | TopK():
            return b.add(op, b.reinterpret(stored, None))
        case Pool("max", windows) if never_empty(windows):
            pass
        case Reduce("min" | "max", axes) if not any(at_least(0, x.shape[axis]) for axis in axes):
            pass
        case Resize(linear=False):
            pass
        case _:
            return None
    return b.dequantize(b.reinterpret(b.add(op, b.reinterpret(stored, None)), q))


@STORED.on(Quantize)
def requantized_parts(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    """Each part of a concatenation is converted alone, if it needs converting at all."""
    if isinstance(x.op, Concat) and op.quantization.axis is None and all(map(dequantized, x.operands)):
        return b.again(x, *(b.add(op, part) for part in x.operands))
    return None


@STORED.on(Quantize)
def clip_that_saturation_does(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    """Drops a min or a max before quantizing, if its bound lies where the integers saturate anyway."""
    q = op.quantization
    if q.axis is not None or not q.scale > 0:
        return None
    limits = dict(zip(("max", "min"), integer_range(op.dtype), strict=True))
    x, clips = before_clips(x)

    def matters(clip: Value, bound: Array) -> bool:
        return uniform(q.quantize(bound, op.dtype)) != limits[str(function_of(clip))] or bool(np.isnan(bound).any())

    needed = [clip for clip, bound in clips if matters(clip, bound)]
    return b.add(op, b.replayed(needed, x)) if len(needed) < len(clips) else None


def _unary_chain(x: Value) -> tuple[Value, list[Node]] | None:
    """The one dequantized tensor of which x is a function, and the nodes between the two, in order."""
    sources: set[Value] = set()
    nodes: dict[Node, None] = {}

    def visit(value: Value, depth: int) -> bool:
        if (constant := _constant(value)) is not None:
            return constant.size == 1
        if isinstance(value.op, Dequantize):
            sources.add(value)
        elif value.node not in nodes:
            if not value.node or not isinstance(value.op, Map | Where | Cast) or depth + len(nodes) > _LONGEST_CHAIN:
                return False
            if can_fail(value.op, value) or not all(visit(operand, depth + 1) for operand in value.operands):
                return False
            nodes[value.node] = None
        return len(sources) <= 1

    return (sources.pop(), list(nodes)) if visit(x, 0) and sources else None


def _constant(x: Value) -> Array | None:
    return found[1].dequantize(found[0]) if (found := packed(x)) and found[0].size == 1 else x.data


@STORED.on(Quantize)
def lookup_table(b: Rewriter, op: Quantize, x: Value) -> Value | None:
    """Replaces a costly elementwise function of one 8-bit tensor by a table of its 256 results."""
    if op.quantization.axis is not None or not (chain := _unary_chain(x)):
        return None
    source, nodes = chain
    if not (found := dequantized(source)) or found[0].dtype.itemsize != 1 or source.shape != x.shape:
        return None
    if _TRANSCENDENTAL.isdisjoint(node.op.name for node in nodes):
        return None
    stored, q = found
    arrays = {source: q.dequantize(np.arange(256, dtype=U8).view(stored.dtype))}
    for node in nodes:
        assert isinstance(node.op, Op)
        inputs = [arrays[value] if (c := _constant(value)) is None else c.ravel() for value in node.inputs]
        (arrays[node.outputs[0]],) = compute(node.op, inputs, [node.outputs[0].type])
    table = b.constant(op.evaluate(arrays[x]), quantization=op.quantization)
    return b.gather(table, b.bitcast(b.reinterpret(stored, None), U8))
