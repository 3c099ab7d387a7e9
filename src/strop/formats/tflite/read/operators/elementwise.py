"""Operators on each element alone: arithmetic, activations, comparisons and changes of type."""

from collections.abc import Callable

import numpy as np

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.tflite.read.operators.layers import activated, plain
from strop.formats.tflite.read.registry import Complex, Item, Lower, Node, lower_all, lowers
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32, OBJECT, Array, is_float
from strop.ops.objects import string_equal
from strop.ops.selection import search_sorted

_FUNCTIONS = {
    **{name: name.lower() for name in ("ABS", "ATAN2", "CEIL", "COS", "EXP", "FLOOR", "FLOOR_DIV", "LESS")},
    **{name: name.lower() for name in ("LESS_EQUAL", "LOG", "NEG", "POW", "ROUND", "SIGN", "SIN", "SQRT", "TANH")},
    "BITWISE_XOR": "xor",
    "FLOOR_MOD": "mod",
    "LOGICAL_AND": "and",
    "LOGICAL_NOT": "not",
    "LOGICAL_OR": "or",
    "LOGISTIC": "sigmoid",
    "MAXIMUM": "max",
    "MINIMUM": "min",
}


@lowers(*_FUNCTIONS)
def _function(b: GraphBuilder, n: Node) -> Value:
    return b.map(_FUNCTIONS[n.operator.name], *n.inputs)


def _equal(b: GraphBuilder, n: Node) -> Value:
    if n[0].dtype == n[1].dtype == OBJECT:
        return b.callback(string_equal.__name__, [n[0], n[1]], [(BOOL, b.broadcast_shape(n[0].shape, n[1].shape))])[0]
    return b.map("equal", n[0], n[1])


def _squared(x: Value) -> Value:
    return x * x


_COMPOSED: dict[str, Lower] = {
    "ADD_N": lambda b, n: b.add_n(n.inputs),
    "ELU": lambda b, n: b.elu(n[0]),
    "EQUAL": _equal,
    "GELU": lambda b, n: b.gelu(n[0], approximate=n.options["approximate"]),
    "GREATER": lambda b, n: n[0] > n[1],
    "GREATER_EQUAL": lambda b, n: n[0] >= n[1],
    "HARD_SWISH": lambda b, n: b.hard_swish(n[0]),
    "LEAKY_RELU": lambda b, n: b.leaky_relu(n[0], n.options["alpha"]),
    "NOT_EQUAL": lambda b, n: ~_equal(b, n),
    "PRELU": lambda b, n: b.leaky_relu(n[0], n[1]),
    "RELU": lambda b, n: b.relu(n[0]),
    "RELU6": lambda b, n: b.clip(n[0], 0, 6),
    "RELU_0_TO_1": lambda b, n: b.clip(n[0], 0, 1),
    "RELU_N1_TO_1": lambda b, n: b.clip(n[0], -1, 1),
    "RIGHT_SHIFT": lambda b, n: n[0] >> b.clip(n[1], 0, 8 * n[0].dtype.itemsize - 1),
    "RSQRT": lambda b, n: 1 / b.map("sqrt", n[0]),
    "SELECT_V2": lambda b, n: b.where(n[0], n[1], n[2]),
    "SQUARE": lambda b, n: _squared(n[0]),
    "SQUARED_DIFFERENCE": lambda b, n: _squared(n[0] - n[1]),
    "ZEROS_LIKE": lambda b, n: b.full(n[0].shape, 0, n[0].dtype),
    "DENSIFY": lambda b, n: n[0],  # constants are dense once decoded
    "DEQUANTIZE": lambda b, n: b.cast(n[0], n.output.dtype),
    "QUANTIZE": lambda b, n: b.dequantize(n[0]),
}
lower_all(_COMPOSED)

_ON_COMPLEX: dict[str, Callable[[Complex, Complex], Complex]] = {
    "ADD": lambda x, y: Complex(x.real + y.real, x.imag + y.imag),
    "SUB": lambda x, y: Complex(x.real - y.real, x.imag - y.imag),
    "MUL": Complex.times,
}


@lowers("ADD", "SUB", "MUL", "DIV")
def _arithmetic(b: GraphBuilder, n: Node) -> Item:
    name = n.operator.name
    if n.output.is_complex and name in _ON_COMPLEX:
        return _ON_COMPLEX[name](n.item(0, Complex), n.item(1, Complex))
    x, y = (plain(b, v) if v.dtype.itemsize > 2 else v for v in (n[0], n[1]))  # wide integers ignore any scale
    return activated(b, n, b.map(name.lower(), x, y))


@lowers("SELECT")
def _select(b: GraphBuilder, n: Node) -> Value:
    """A vector of conditions chooses whole rows."""
    return b.where(b.along(n[0], 0, n[1].rank) if n[0].rank == 1 < n[1].rank else n[0], n[1], n[2])


@lowers("CAST")
def _cast(b: GraphBuilder, n: Node) -> Item:
    dtype, source = n.output.part_dtype, n.items[0] if n.items else None
    real = b.cast(source.real if isinstance(source, Complex) else plain(b, n[0]), dtype)
    if not n.output.is_complex:
        return real
    return Complex(real, b.cast(source.imag, dtype) if isinstance(source, Complex) else b.full(real.shape, 0, dtype))


@lowers("BITCAST")
def _bitcast(b: GraphBuilder, n: Node) -> Value:
    """Between types of different widths, the last axis holds the little-endian parts of the wider one."""
    x, dtype = plain(b, n[0]), n.output.dtype
    if {x.dtype, dtype} & {BOOL, OBJECT} or n.output.is_complex:
        raise ModelError(f"cannot take the bits of {x.dtype.name} as {dtype.name}")
    source, target = x.dtype.itemsize, dtype.itemsize
    if source == target:
        return b.bitcast(x, dtype)
    wide, bits = np.dtype(f"u{max(source, target)}"), b.bitcast(x, f"u{source}")
    shifts = 8 * np.arange(0, max(source, target), min(source, target), dtype=wide)
    if source > target:
        return b.bitcast(b.cast(bits[..., None] >> shifts, f"u{target}"), dtype)
    parts: list[Dim] = [*x.shape[:-1], len(shifts)]
    return b.bitcast(b.sum(b.cast(b.reshape(bits, parts), wide) << shifts, -1), dtype)


def _round_away(x: Array) -> Array:
    return np.asarray(np.sign(x) * np.floor(np.abs(x) + 0.5), x.dtype)


@lowers("FAKE_QUANT")
def _fake_quant(b: GraphBuilder, n: Node) -> Value:
    """Rounds to a grid that is nudged to hold zero."""
    low, high = F32.type(n.options["min"]), F32.type(n.options["max"])
    if not (0 < high - low < np.inf and 2 <= n.options["numBits"] <= 16 and is_float(n[0].dtype)):
        raise ModelError(f"cannot round {n[0].dtype.name} to {n.options['numBits']} bits from {low} to {high}")
    first, last = F32.type(n.options["narrowRange"]), F32.type(2 ** n.options["numBits"] - 1)
    scale = (high - low) / (last - first)
    zero = np.clip(_round_away(np.asarray(first - low / scale)), first, last)
    start, end = float((first - zero) * scale), float((last - zero) * scale)
    return b.map("floor", (b.clip(n[0], start, end) - start) * float(1 / scale) + 0.5) * float(scale) + start


@lowers("BUCKETIZE")
def _bucketize(b: GraphBuilder, n: Node) -> Value:
    boundaries = n.options["boundaries"]
    boundaries = boundaries if isinstance(boundaries, np.ndarray) else np.empty(0, F32)
    x = n[0] if is_float(n[0].dtype) else b.cast(n[0], F32)
    return search_sorted(b, b.constant(np.sort(boundaries), x.dtype), x)


@lowers("ROPE")
def _rope(b: GraphBuilder, n: Node) -> Value:
    """Circle's rotary embedding. The sines come before the cosines."""
    n.choice("mode", {0: "GPT-NeoX"})
    first, second = b.split(n[0], 2, -1)
    return n[0] * n[2] + b.concat([-second, first], -1) * n[1]
