"""Batch, instance, group, layer and RMS norms."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from strop.builder import GraphBuilder
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.formats.pytorch.read.operators.reduction import p_norm
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import float_info


def moments(b: GraphBuilder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance. The axes stay, with size 1."""
    mean = b.mean(x, axes, keep=True)
    return mean, b.mean((x - mean) * (x - mean), axes, keep=True)


def _with_statistics(b: GraphBuilder, n: Node, y: Value, x: Value, axes: Sequence[int], eps: float) -> list[Value]:
    """The result, and then the mean and the reciprocal deviation that a backward pass takes."""
    if not (n.wants(1) or n.wants(2)):
        return [y]
    mean, variance = moments(b, x, axes)
    return [y, b.reshape(mean, n.shape(1)), b.reshape(1 / b.map("sqrt", variance + eps), n.shape(2))]


def _affine(n: Node, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * n.operand(weight) if weight else x
    return x + n.operand(bias) if bias else x


def _per_channel(b: GraphBuilder, n: Node, x: Value, weight: Value | None, bias: Value | None) -> Value:
    return b.scale(x, weight and n.operand(weight), bias and n.operand(bias), layout="NCHW")


@operator("layer_norm native_layer_norm")
def layer_norm(
    b: GraphBuilder,
    n: Node,
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> list[Value]:
    x, axes = n.operand(x), range(-len(normalized_shape), 0)
    return _with_statistics(b, n, _affine(n, b.normalize(x, axes, epsilon=eps), weight, bias), x, axes, eps)


@operator("rms_norm _fused_rms_norm")
def rms_norm(
    b: GraphBuilder,
    n: Node,
    x: Value,
    normalized_shape: Sequence[Dim],
    weight: Value | None = None,
    eps: float | None = None,
) -> list[Value]:
    x, axes = n.operand(x), range(-len(normalized_shape), 0)
    eps = float(float_info(x.dtype).eps) if eps is None else eps
    y = _affine(n, b.normalize(x, axes, epsilon=eps, centre=False), weight, None)
    return [y, 1 / b.map("sqrt", b.mean(x * x, axes, keep=True) + eps)] if n.wants(1) else [y]


@operator("group_norm native_group_norm", ranks="2+", ignores="N C HxW")
def group_norm(
    b: GraphBuilder,
    n: Node,
    x: Value,
    num_groups: int = 0,
    group: int = 0,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> list[Value]:
    count = num_groups or group
    grouped = b.reshape(n.operand(x), [x.shape[0], count, dims.floordiv(x.shape[1], count), *x.shape[2:]])
    axes = range(2, grouped.rank)
    y = _per_channel(b, n, b.reshape(b.normalize(grouped, axes, epsilon=eps), x.shape), weight, bias)
    return _with_statistics(b, n, y, grouped, axes, eps)


def _statistics_if(flag: str) -> Callable[[Mapping[str, Any]], list[str]]:
    return lambda arguments: ["running_mean", "running_var"] if arguments.get(flag) else []


def _updated(
    b: GraphBuilder, n: Node, x: Value, axes: Sequence[int], running: Sequence[Value], momentum: float
) -> list[Value]:
    """The running mean and variance after this batch."""
    mean, variance = moments(b, x, axes)
    count = n.operand(dims.product(x.shape[axis] for axis in axes))
    others = [axis for axis in range(x.rank) if axis != 1]
    batch = (b.mean(y, others) for y in (mean, variance * (count / (count - 1))))
    return [n.operand(old) * (1 - momentum) + new * momentum for old, new in zip(running, batch, strict=True)]


@operator("_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update", ranks="2+")
@operator("batch_norm native_batch_norm _native_batch_norm_legit", ranks="1+", writes=_statistics_if("training"))
@operator("instance_norm", ranks="2+", writes=_statistics_if("use_input_stats"))
def batch_norm(
    b: GraphBuilder,
    n: Node,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    momentum: float,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Sequence[Value | None]:
    if x.size == 0 and not (n.wants(1) or n.wants(2)):
        return [x]  # and the statistics stay as they are
    x, running = n.operand(x), [running_mean, running_var] if running_mean and running_var else []
    if not (training or use_input_stats):
        if not running:
            raise ModelError("it has no statistics to normalize by")
        factor, offset = (y and n.operand(y) for y in (weight, bias))
        mean, variance = n.operands(*running)
        y = b.batch_norm(x, factor, offset, mean, variance, epsilon=eps, layout="NCHW")
        unused = [b.full(n.shape(i), 0, y.dtype) if n.wants(i) else None for i in (1, 2)]  # only training saves any
        return [y, *unused, *(running if n.name.endswith("functional") else [])]
    axes = [*([0] if training else []), *range(2, x.rank)]
    results = _with_statistics(b, n, _per_channel(b, n, b.normalize(x, axes, epsilon=eps), weight, bias), x, axes, eps)
    updated = _updated(b, n, x, axes, running, momentum) if running else []
    if n.name.endswith("functional"):
        return [*results, *[None] * (3 - len(results)), *updated]
    for name, value in zip(("running_mean", "running_var"), updated, strict=False):
        n.write(name, value)
    return results


@operator("_weight_norm _weight_norm_interface", ranks="1+")
def weight_norm(b: GraphBuilder, n: Node, v: Value, g: Value, dim: int = 0) -> list[Value]:
    """A `dim` of −1 means the norm of all."""
    axes = [axis for axis in range(v.rank) if dim == -1 or axis != axis_of(dim, v.rank)]
    v, g = n.operands(v, g)
    norms = p_norm(b, v, 2, axes, keep=True)
    return [v * (g / norms), norms]
