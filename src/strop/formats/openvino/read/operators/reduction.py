"""Reductions, running totals, softmax and norms."""

from collections.abc import Callable, Sequence

from strop.builder import GraphBuilder
from strop.builder.images import neighbourhood_sums
from strop.builder.movement import axes_of
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import BOOL, F64, is_float

Reduction = Callable[[GraphBuilder, Value, Sequence[int]], Value]


def _length(b: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    squares = b.sum(x * x, axes, keep=True)
    return b.map("sqrt", squares) if is_float(x.dtype) else b.cast(b.map("sqrt", b.cast(squares, F64)), x.dtype)


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda b, x, axes: b.sum(x, axes, keep=True),
    "ReduceMean": lambda b, x, axes: b.mean(x, axes, keep=True),
    "ReduceProd": lambda b, x, axes: b.reduce("mul", x, axes, keep=True),
    "ReduceMin": lambda b, x, axes: b.reduce("min", x, axes, keep=True),
    "ReduceMax": lambda b, x, axes: b.reduce("max", x, axes, keep=True),
    "ReduceLogicalAnd": lambda b, x, axes: b.reduce("min", b.cast(x, BOOL), axes, keep=True),
    "ReduceLogicalOr": lambda b, x, axes: b.reduce("max", b.cast(x, BOOL), axes, keep=True),
    "ReduceL1": lambda b, x, axes: b.sum(abs(x), axes, keep=True),
    "ReduceL2": _length,
}


@operator(*REDUCTIONS)
def reduce(b: GraphBuilder, n: Node, x: Value, axes: Value) -> Value:
    chosen = axes_of(n.axes(axes), x.rank)
    result = REDUCTIONS[n.type](b, x, chosen)
    return result if n.flag("keep_dims") else b.squeeze(result, chosen)


@operator("CumSum")
def cumulate(b: GraphBuilder, n: Node, x: Value, axis: Value | None = None) -> Value:
    return b.cumulate("add", x, n.axis(axis) if axis else 0, exclusive=n.flag("exclusive"), reverse=n.flag("reverse"))


@operator("SoftMax", "LogSoftmax")
def softmax(b: GraphBuilder, n: Node, x: Value) -> Value:
    return (b.softmax if n.type == "SoftMax" else b.log_softmax)(x, n.integer("axis", 1))


@operator("MVN")
def mean_variance_norm(b: GraphBuilder, n: Node, x: Value, axes: Value | None = None) -> Value:
    from_channels = range(1 if n.flag("across_channels") else 2, x.rank)
    chosen, epsilon = n.axes(axes) if axes else n.integers("reduction_axes", from_channels), n.real("eps", 1e-9)
    normalizing = n.flag("normalize_variance", True)
    if normalizing and chosen and n.keyword("eps_mode", "inside_sqrt", "outside_sqrt") == "inside_sqrt":
        return b.normalize(x, chosen, epsilon=epsilon)
    y = x - b.mean(x, chosen, keep=True)
    return y / (b.map("sqrt", b.mean(y * y, chosen, keep=True)) + epsilon) if normalizing else y


@operator("NormalizeL2")
def normalize_l2(b: GraphBuilder, n: Node, x: Value, axes: Value) -> Value:
    squares = b.sum(x * x, n.axes(axes), keep=True)
    return x / b.map("sqrt", b.map(n.keyword("eps_mode", "add", "max"), squares, n.real("eps")))


@operator("GRN")
def global_response_norm(b: GraphBuilder, n: Node, x: Value) -> Value:
    return x / b.map("sqrt", b.sum(x * x, 1, keep=True) + n.real("bias", 0.0))


@operator("GroupNormalization", ranks="2+")
def group_norm(b: GraphBuilder, n: Node, x: Value, scale: Value, bias: Value) -> Value:
    (batch, channels, *space), groups = x.shape, n.positive("num_groups")
    grouped = b.reshape(x, [batch, groups, channels // groups, *space])
    y = b.reshape(b.normalize(grouped, range(2, grouped.rank), epsilon=n.real("epsilon")), x.shape)
    return b.scale(y, scale, bias)


@operator("BatchNormInference")
def batch_norm(
    b: GraphBuilder, n: Node, first: Value, second: Value, third: Value, mean: Value, spread: Value
) -> Value:
    """The first revision has its data third."""
    x, scale, bias = (first, second, third) if first.rank > 1 else (third, first, second)
    return b.batch_norm(x, scale, bias, mean, spread, epsilon=n.real("epsilon"))


@operator("LRN")
def local_response_norm(b: GraphBuilder, n: Node, x: Value, axes: Value) -> Value:
    chosen, size, total = axes_of(n.axes(axes), x.rank), n.positive("size"), x * x
    for axis in chosen:  # OpenVINO centres the region on the element, so an even size loses one
        total = neighbourhood_sums(b, total, axis, size - 1 + size % 2)
    share: float = n.real("alpha") / size ** len(chosen)
    return x * (total * share + n.real("bias")) ** -n.real("beta")
