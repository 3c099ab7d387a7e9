"""Batch, instance, group, layer and response norms."""

from strop.builder import GraphBuilder
from strop.builder.images import neighbourhood_sums
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.graph import Value
from strop.ir.types import F32

_EPSILON = 1e-5


def _per_channel(b: GraphBuilder, parameter: Value, x: Value) -> Value:
    """Lined up from axis 1 of x. Before opset 9, a batch norm may have a parameter for each position too."""
    if parameter.rank > max(x.rank - 1, 1):
        raise ModelError(f"{parameter.type} does not hold a number for each channel of {x.type}")
    return b.reshape(b.cast(parameter, x.dtype), parameter.shape + (1,) * (x.rank - 1 - parameter.rank))


@operator("BatchNormalization")
def batch_norm(
    b: GraphBuilder, node: Node, x: Value, scale: Value, bias: Value, mean: Value, variance: Value
) -> tuple[Value, ...]:
    wide, mean, variance = b.widened(x), b.as_statistic(mean), b.as_statistic(variance)
    statistics: list[Value] = []
    if node.get("training_mode") or (node.version < 14 and node.wants(1) and not node.get("is_test")):
        axes, momentum = [0, *range(1 + mean.rank, x.rank)], node.get("momentum", 0.9)
        centred = wide - b.mean(wide, axes, keep=True)
        seen = [b.mean(wide, axes), b.mean(centred * centred, axes)]
        running = [
            old * momentum + b.cast(new, old.dtype) * (1 - momentum)
            for old, new in zip((mean, variance), seen, strict=True)
        ]
        statistics, (mean, variance) = [*running, *(b.cast(s, x.dtype) for s in seen)], seen
    scale, bias, mean, variance = (_per_channel(b, p, wide) for p in (scale, bias, mean, variance))
    factor = scale / b.map("sqrt", variance + node.get("epsilon", _EPSILON))
    return b.restore_type((wide - mean) * factor + bias, x.dtype), *statistics


@operator("InstanceNormalization", ranks="3+ 1 1")
def instance_norm(b: GraphBuilder, node: Node, x: Value, scale: Value, bias: Value) -> Value:
    y = b.normalize(b.widened(x), range(2, x.rank), epsilon=node.get("epsilon", _EPSILON))
    return b.restore_type(y * _per_channel(b, scale, y) + _per_channel(b, bias, y), x.dtype)


@operator("GroupNormalization", ranks="2+ 1 1")
def group_norm(b: GraphBuilder, node: Node, x: Value, scale: Value, bias: Value) -> Value:
    (batch, channels, *space), groups = x.shape, node["num_groups"]
    y = b.reshape(b.widened(x), [batch, groups, channels // groups, *space])
    y = b.reshape(b.normalize(y, range(2, y.rank), epsilon=node.get("epsilon", _EPSILON)), x.shape)
    if node.version < 21 and scale.size == groups:  # then they were given for each group
        scale, bias = (b.reshape(b.expand(p[:, None], [groups, channels // groups]), [channels]) for p in (scale, bias))
    return b.restore_type(y * _per_channel(b, scale, y) + _per_channel(b, bias, y), x.dtype)


def layer_normalized(
    b: GraphBuilder, x: Value, scale: Value, bias: Value | None, *, epsilon: float, axis: int = -1, centre: bool = True
) -> tuple[Value, Value, Value]:
    """The result, the mean, and the inverse of the standard deviation."""
    wide, axes = b.widened(x), range(axis_of(axis, x.rank), x.rank)
    y = b.restore_type(b.normalize(wide, axes, epsilon=epsilon, centre=centre), scale.dtype) * scale
    mean = b.mean(wide, axes, keep=True)
    centred = wide - mean if centre else wide
    inverse = 1 / b.map("sqrt", b.mean(centred * centred, axes, keep=True) + epsilon)
    return y + bias if bias else y, b.cast(mean, F32), b.cast(inverse, F32)


@operator("LayerNormalization")
def layer_norm(b: GraphBuilder, node: Node, x: Value, scale: Value, bias: Value | None = None) -> tuple[Value, ...]:
    return layer_normalized(b, x, scale, bias, epsilon=node.get("epsilon", _EPSILON), axis=node.get("axis", -1))


@operator("RMSNormalization", "SimplifiedLayerNormalization", "com.microsoft.SimplifiedLayerNormalization")
def rms_norm(b: GraphBuilder, node: Node, x: Value, scale: Value) -> tuple[Value, Value]:
    epsilon, axis = node.get("epsilon", _EPSILON), node.get("axis", -1)
    y, _, inverse = layer_normalized(b, x, scale, None, epsilon=epsilon, axis=axis, centre=False)
    return y, inverse


@operator("LpNormalization")
def lp_norm(b: GraphBuilder, node: Node, x: Value) -> Value:
    wide, axis = b.widened(x), node.get("axis", -1)
    if node.choice("p", 2, {1: False, 2: True}):
        length = b.map("sqrt", b.sum(wide * wide, axis, keep=True))
    else:
        length = b.sum(abs(wide), axis, keep=True)
    return b.restore_type(wide / b.where(b.map("equal", length, 0), 1, length), x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_norm(b: GraphBuilder, node: Node, x: Value) -> Value:
    wide, axes = b.widened(x), node.get("axes", [0, 1, 2, 3] if node.get("across_channels") else [0, 2, 3])
    y = wide - b.mean(wide, axes, keep=True)
    if node.get("normalize_variance", 1):  # this and `across_channels` are from before opset 9
        y /= b.map("sqrt", b.mean(y * y, axes, keep=True)) + node.get("epsilon", 1e-9)
    return b.restore_type(y, x.dtype)


@operator("LRN", ranks="2+")
def local_response_norm(b: GraphBuilder, node: Node, x: Value) -> Value:
    wide, size = b.move_axis(b.widened(x), 1, -1), node["size"]
    total = neighbourhood_sums(b, wide * wide, -1, size)
    y = wide * (total * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)) ** -node.get("beta", 0.75)
    return b.restore_type(b.move_axis(y, -1, 1), x.dtype)


@operator("ImageScaler")
def image_scaler(b: GraphBuilder, node: Node, x: Value) -> Value:
    return x * float(node.get("scale", 1.0)) + _per_channel(b, b.constant(node.get("bias", [0.0])), x)
