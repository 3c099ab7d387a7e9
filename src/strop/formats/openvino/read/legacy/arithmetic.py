"""Legacy layers that compute without weights."""

import functools
from collections.abc import Callable

from strop.builder import GraphBuilder
from strop.builder.movement import axes_of
from strop.errors import UnsupportedError
from strop.formats.openvino.read.operators import indexing
from strop.formats.openvino.read.operators.elementwise import REAL_FUNCTIONS
from strop.formats.openvino.read.operators.reduction import REDUCTIONS, Reduction
from strop.formats.openvino.read.registry import Node, also_legacy, legacy_layer
from strop.ir.graph import Value
from strop.ir.types import BOOL, F32

_UNCHANGED = (*REAL_FUNCTIONS, "Abs", "Clamp", "Floor", "Sign", "Select", "FakeQuantize", "GRN", "MVN", "SoftMax")
also_legacy(*_UNCHANGED)

_RENAMED = {
    **{"Ceil": "Ceiling", "Ceiling": "Ceiling", "Neg": "Negative", "Negative": "Negative", "ELU": "Elu"},
    **{"Logistic": "Sigmoid", "TanH": "Tanh", "Softplus": "SoftPlus", "Softsign": "SoftSign", "Copy": "Identity"},
    **{"Softmax": "SoftMax", "LogSoftmax": "LogSoftmax", "LogSoftMax": "LogSoftmax", "Quantize": "FakeQuantize"},
}
_ACTIVATIONS = {
    name.lower(): name for name in ("Sigmoid", "TanH", "ELU", "ReLU", "ReLU6", "PReLU", "Clamp", "Exp", "Not")
}
_ELTWISE = {
    **{"sum": "Add", "mean": "Add", "sub": "Subtract", "mul": "Multiply", "prod": "Multiply", "div": "Divide"},
    **{
        "max": "Maximum",
        "min": "Minimum",
        "pow": "Power",
        "floor_mod": "FloorMod",
        "squared_diff": "SquaredDifference",
    },
    **{"equal": "Equal", "not_equal": "NotEqual", "less": "Less", "less_equal": "LessEqual", "greater": "Greater"},
    **{"greater_equal": "GreaterEqual", "logical_and": "LogicalAnd", "logical_or": "LogicalOr", "logical_xor": "Xor"},
}


def _power(b: GraphBuilder, n: Node, x: Value) -> Value:
    x = x * n.real("scale", 1.0) + n.real("shift", 0.0)
    return x if n.real("power", 1.0) == 1 else x ** n.real("power")


def _relu(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.leaky_relu(x, slope) if (slope := n.real("negative_slope", 0.0)) else b.relu(x)


_UNARY: dict[str, Callable[[GraphBuilder, Node, Value], Value]] = {
    "Convert": lambda b, n, x: b.cast(x, n.element_type("precision", n.layer.outputs[0].precision)),
    "HardSigmoid": lambda b, n, x: b.hard_sigmoid(x, n.real("alpha", 0.2), n.real("beta", 0.5)),
    "Not": lambda b, n, x: b.cast(b.map("equal", x, 0), x.dtype),
    "Power": _power,
    "ReLU": _relu,
    "ReLU6": lambda b, n, x: b.clip(x, 0, n.real("n", 6.0)),
    "Reciprocal": lambda b, n, x: 1 / x,
    "Selu": lambda b, n, x: b.elu(x, n.real("alpha", 1.67326)) * n.real("gamma", 1.0507),
}


@legacy_layer(*_UNARY)
def unary(b: GraphBuilder, n: Node, x: Value) -> Value:
    return _UNARY[n.type](b, n, x)


@legacy_layer(*_RENAMED)
def renamed(b: GraphBuilder, n: Node, *inputs: Value) -> Value:
    return n.recast(_RENAMED[n.type]).lower(*inputs)


@legacy_layer("Activation")
def activation(b: GraphBuilder, n: Node, x: Value) -> Value:
    return n.recast(n.choice("type", _ACTIVATIONS), 0).lower(x)


@legacy_layer("Eltwise")
def eltwise(b: GraphBuilder, n: Node, first: Value, *others: Value) -> Value:
    """Truth values have the type of the inputs."""
    operation, terms = n.keyword("operation", *_ELTWISE), [first, *others]
    if n.has("coeff"):
        if operation != "sum":
            raise UnsupportedError(f"{operation!r} cannot have coefficients")
        terms = [x * factor for x, factor in zip(terms, n.reals("coeff", count=len(terms)), strict=True)]
    terms = [b.cast(x, BOOL if operation.startswith("logical") else first.dtype) for x in terms]
    total = b.cast(functools.reduce(n.recast(_ELTWISE[operation], 1, {"m_pythondiv": 0}).lower, terms), first.dtype)
    return total / len(terms) if operation == "mean" else total


_REDUCTIONS: dict[str, Reduction] = {
    **{name: reduce for name, reduce in REDUCTIONS.items() if "Logical" not in name},
    **{f"Reduce{name}": REDUCTIONS[f"ReduceLogical{name}"] for name in ("And", "Or")},
    "ReduceSumSquare": lambda b, x, axes: b.sum(x * x, axes, keep=True),
    "ReduceLogSum": lambda b, x, axes: b.map("log", b.sum(x, axes, keep=True)),
    "ReduceLogSumExp": lambda b, x, axes: b.map("log", b.sum(b.map("exp", x), axes, keep=True)),
}


@legacy_layer(*_REDUCTIONS)
def reduce(b: GraphBuilder, n: Node, x: Value, axes: Value) -> Value:
    chosen = axes_of(n.axes(axes), x.rank)
    result = b.cast(_REDUCTIONS[n.type](b, x, chosen), x.dtype)
    return result if n.flag("keep_dims", True) else b.squeeze(result, chosen)


@legacy_layer("Norm", "LRN")
def response_norm(b: GraphBuilder, n: Node, x: Value) -> Value:
    size = n.integer("local_size", 0) + n.integer("local-size", 0)
    axes = [1] if n.keyword("region", "across", "same") == "across" else list(range(2, x.rank))
    return n.recast("LRN", 1, {"size": size, "bias": n.real("k", 1.0)}).lower(x, b.constant(axes))


@legacy_layer("Gemm", "GEMM")
def gemm(b: GraphBuilder, n: Node, x: Value, y: Value, bias: Value | None = None) -> Value:
    product = n.recast("MatMul").lower(x, y) * n.real("alpha", 1.0)
    return product + bias * n.real("beta", 1.0) if bias else product


@legacy_layer("ArgMax")
def arg_max(b: GraphBuilder, n: Node, x: Value) -> Value:
    """Caffe's: indices are floats, and without an axis each item of the batch is searched whole."""
    count, with_values = n.integer("top_k", 1), n.flag("out_max_val")
    if n.has("axis"):
        values, indices = b.top_k(x, count, n.integer("axis"))
        return values if with_values else b.cast(indices, F32)
    values, indices = b.top_k(b.flatten(x), count)
    return b.stack([b.cast(indices, F32), values][: 1 + with_values], 1)


@legacy_layer("TopK")
def top_k(b: GraphBuilder, n: Node, x: Value, k: Value) -> list[Value]:
    """With one output, its precision says which of the two it is."""
    both = indexing.top_k(b, n.recast("TopK", 1, {"sort": n.text("sort", "index")}), x, k)
    return both[1:] if [port.precision for port in n.layer.outputs] == ["I32"] else both
