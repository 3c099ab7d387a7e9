"""The passes for a GPU, and what it cannot run."""

from __future__ import annotations

import numpy as np

from strop.backends.gpu.kernels.attention import LARGEST_HEAD
from strop.backends.gpu.operators import ByteProduct
from strop.builder.narrow import narrow_constant
from strop.ir import dims
from strop.ir.graph import Graph, Node, Value
from strop.ir.types import F32, I32, U8, DType, category
from strop.ops.attention import Attention
from strop.ops.control import If, Loop
from strop.ops.decoding import BlockMatMul, BlockRows, CachedAttention
from strop.ops.elementwise import Elementwise
from strop.ops.foreign import Callback
from strop.ops.indexing import ScatterND
from strop.ops.linear import MatMul
from strop.ops.movement import Concat, Pad, View
from strop.ops.ordering import TopK
from strop.ops.quantized import Dequantize, Quantize, Reinterpret
from strop.ops.reduction import ArgReduce, Cumulate, LogSoftmax, Normalize, Reduce, Softmax
from strop.ops.selection import Find, FirstEqual, SelectBoxes, TruePositions
from strop.ops.sizes import Bind, Dims, Iota
from strop.ops.spatial import Conv, Pool
from strop.passes import defined_arithmetic, lower, optimize, recognise_attention
from strop.passes.engine import Rewriter, RuleSet, rewrite
from strop.passes.precomputing import precomputed
from strop.passes.ranges import stored_and_zero
from strop.schedule.fusion import GATHERS
from strop.schedule.products import is_depthwise, unpack_unusual_weights

_KEPT_WHOLE = (Attention, Find, FirstEqual, LogSoftmax, Normalize, SelectBoxes, TruePositions)  # some for the CPU
_FUSED = (Elementwise, Quantize, Dequantize, Reinterpret, View, Pad, Concat, GATHERS, Iota, Dims)
_PRODUCTS = (MatMul, Conv, ByteProduct, BlockMatMul, BlockRows, Attention, CachedAttention)
_OTHERS = (Pool, Reduce, ArgReduce, Cumulate, Softmax, LogSoftmax, Normalize, TopK, SelectBoxes, ScatterND)
_MOST_BOXES = 1 << 15
_LONG_ROW, _FEW_TOTALS = 1 << 14, 1 << 10

_SPELLING = RuleSet()


def lowered(graph: Graph) -> Graph:
    graph = defined_arithmetic(graph, keeps=lambda op, *inputs: isinstance(op, _KEPT_WHOLE))
    graph = rewrite(recognise_attention(graph), _SPELLING)
    return lower(optimize(precomputed(graph)), for_vectors=False)


def prepare(graph: Graph) -> Graph:
    """The last rewrites."""
    rules = RuleSet()
    rules.on(MatMul)(unpack_unusual_weights)
    rules.on(Conv, MatMul)(_in_bytes)
    rules.on(Reduce)(_in_two_steps)
    return rewrite(graph, rules)


@_SPELLING.on(Attention)
def unusual_attention(b: Rewriter, op: Attention, q: Value, k: Value, v: Value, *others: Value) -> Value | None:
    return None if _has_usual_heads(q, v) else op.expand(b, q, k, v, *others)


def _has_usual_heads(q: Value, v: Value) -> bool:
    return all(isinstance(x.shape[3], int) and 0 < x.shape[3] <= LARGEST_HEAD for x in (q, v))


def _in_bytes(b: Rewriter, op: Conv | MatMul, x: Value, w: Value) -> Value | None:
    """Σ (stored − zero) × w is Σ stored × w − zero × Σ w, and the last sum is known now."""
    constant = narrow_constant(w) or w
    if x.dtype != I32 or constant.data is None or constant.data.size < 2 or not (parts := stored_and_zero(b, x)):
        return None
    (stored, zero), weights = parts, constant.data
    if is_depthwise(op, w) if isinstance(op, Conv) else w.rank > 2:
        return None
    low, high = int(weights.min()), int(weights.max())
    is_per_row = isinstance(op, MatMul) and zero.shape[-1:] == (1,)
    if high - low > 255 or stored.shape != x.shape or not (zero.size == 1 or is_per_row):
        return None
    zero = b.reshape(zero, ()) if zero.size == 1 else zero
    fill = b.cast(zero, stored.dtype) if isinstance(op, Conv) else b.constant(0, stored.dtype)
    shift = 0 if low >= -128 and high <= 127 else low + 128
    sums = b.verbatim(ByteProduct(op, shift), stored, constant, fill)
    column_sums = weights.sum(tuple(range(weights.ndim - 1)), I32)
    return sums + ((128 if stored.dtype == U8 else 0) - zero) * b.constant(column_sums)


def _in_two_steps(b: Rewriter, op: Reduce, x: Value) -> Value | None:
    """A total is one workgroup's, so a few long ones would leave the device idle."""
    first, *others = op.axes or [0]
    length = dims.typical(dims.product(x.shape[axis] for axis in op.axes))
    if length < _LONG_ROW or dims.typical(x.size) > _FEW_TOTALS * length:
        return None
    if others and dims.typical(x.shape[first]) > 1:
        return b.add(Reduce(op.combine, (first,)), b.add(Reduce(op.combine, tuple(others)), x))
    if others or not isinstance(size := x.shape[first], int):
        return None
    pieces = next((n for n in range(256, 15, -1) if size % n == 0), None)
    if pieces is None:
        return None
    split = b.reshape(x, [*x.shape[:first], pieces, size // pieces, *x.shape[first + 1 :]])
    totals = b.verbatim(Reduce(op.combine, (first + 1,)), split)
    return b.verbatim(op, b.reshape(totals, [*x.shape[:first], pieces, *x.shape[first + 1 :]]))


def has_type(dtype: DType) -> bool:
    return category(dtype) not in ("object", "complex") and dtype != np.float64


def _has_subnormal(node: Node) -> bool:
    """As in log(x + 1e-45), where it is there to be told from zero."""
    scalars = [x.data.item() for x in node.inputs if x.data is not None and x.data.size == 1 and x.dtype == F32]
    return any(0 < abs(x) < np.finfo(F32).tiny for x in scalars)


def obstacle(node: Node) -> str | None:
    """Why a GPU cannot run the node."""
    op = node.op
    if isinstance(op, If | Loop):
        return "it is control flow"
    if isinstance(op, Bind | TruePositions):
        return "data decides a size"
    if isinstance(op, Callback):
        return "it runs in Python"
    for x in (*node.inputs, *node.outputs):
        if not has_type(x.dtype):
            return f"a GPU has no {x.dtype.name}"
    if any(_has_subnormal(x) for x in (node, *(x.node for x in node.inputs if x.node))):
        return "it computes with a subnormal constant, which a GPU may count as zero"
    if isinstance(op, Quantize) and op.dtype.itemsize > 4:
        return "it rounds in float64, which a GPU does not have"
    if isinstance(op, SelectBoxes) and not dims.at_least(_MOST_BOXES, node.inputs[1].shape[-1]):
        return f"it may have more than {_MOST_BOXES:,} boxes"
    if isinstance(op, Attention | CachedAttention) and not _has_usual_heads(node.inputs[0], node.inputs[2]):
        return f"its heads are larger than {LARGEST_HEAD}"
    return None if isinstance(op, _FUSED + _PRODUCTS + _OTHERS) else f"there is no shader for {op.name}"
