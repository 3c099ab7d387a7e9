"""The operators of PyTorch's backward graphs that it does not spell in others. Most are strop's own gradients."""

from collections.abc import Sequence
from typing import Literal

from strop.builder import GraphBuilder
from strop.errors import ModelError
from strop.formats.pytorch.read.operators import resizing, windows
from strop.formats.pytorch.read.operators.movement import padded_from_inside
from strop.formats.pytorch.read.operators.normalization import weight_norm
from strop.formats.pytorch.read.operators.windows import Ints, each_rank, spatial_rank
from strop.formats.pytorch.read.registry import Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import I64
from strop.passes.gradients import pulled_back


@operator("convolution_backward", ranks="3+ 3+ 3+", ignores="bias_sizes output_mask")
def convolution(
    b: GraphBuilder,
    n: Node,
    grad_output: Value,
    x: Value,
    weight: Value,
    stride: Ints,
    padding: Sequence[Dim],
    dilation: Ints,
    transposed: bool,
    output_padding: Sequence[Dim],
    groups: int,
) -> list[Value]:
    def forward(x: Value, weight: Value) -> Value:
        return windows.convolution(b, n, x, weight, None, stride, padding, dilation, transposed, output_padding, groups)

    g = n.operand(grad_output)
    return [*pulled_back(b, forward, n.operands(x, weight), g), b.sum(g, [0, *range(2, g.rank)])]


@operator("avg_pool2d_backward avg_pool3d_backward")
def average_pool(
    b: GraphBuilder,
    n: Node,
    grad_output: Value,
    x: Value,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> list[Value]:
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    return pulled_back(b, lambda x: windows.average_pool(b, n, x, *settings), n.operands(x), grad_output)


@operator("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_average_pool(b: GraphBuilder, n: Node, grad_output: Value, x: Value) -> list[Value]:
    size = grad_output.shape[-spatial_rank(n) :]
    return pulled_back(b, lambda x: windows.adaptive_average_pool(b, n, x, size), n.operands(x), grad_output)


@operator(*each_rank("max_pool{}d_with_indices_backward"), ignores="kernel_size stride padding dilation ceil_mode")
@operator("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def max_pool(b: GraphBuilder, n: Node, grad_output: Value, x: Value, indices: Value) -> Value:
    """The indices count within each plane."""
    rank = spatial_rank(n)
    planes, area = dims.product(x.shape[:-rank]), dims.product(x.shape[-rank:])
    places = b.reshape(indices, [planes, dims.product(indices.shape[-rank:])]) + b.iota(planes)[:, None] * area
    g = b.reshape(n.operand(grad_output), places.shape)
    return b.reshape(b.scatter_nd(b.full([x.size], 0, g.dtype), places[..., None], g, combine="add"), x.shape)


@operator(*(f"{name}_backward" for name in resizing.UPSAMPLINGS))
def upsample(
    b: GraphBuilder,
    n: Node,
    grad_output: Value,
    output_size: Sequence[Dim],
    input_size: Sequence[Dim],
    align_corners: bool = False,
    scales: float | None = None,
    scales_d: float | None = None,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> list[Value]:
    settings = output_size, align_corners, None, scales, scales_d, scales_h, scales_w
    unread = b.expand(n.operand(0), input_size)  # resizing is linear
    return pulled_back(b, lambda x: resizing.upsample(b, n, x, *settings), [unread], grad_output)


@operator("grid_sampler_2d_backward grid_sampler_3d_backward", ranks="4|5 4|5 4|5", ignores="output_mask")
def sample_grid(
    b: GraphBuilder,
    n: Node,
    grad_output: Value,
    x: Value,
    grid: Value,
    interpolation_mode: Literal[0, 1, 2],
    padding_mode: Literal[0, 1, 2],
    align_corners: bool,
) -> list[Value]:
    settings = interpolation_mode, padding_mode, align_corners
    return pulled_back(b, lambda x, at: resizing.sample_grid(b, n, x, at, *settings), n.operands(x, grid), grad_output)


@operator(*each_rank("reflection_pad{}d_backward", "replication_pad{}d_backward"))
def padding_from_inside(b: GraphBuilder, n: Node, grad_output: Value, x: Value, padding: Sequence[Dim]) -> list[Value]:
    return pulled_back(b, lambda x: padded_from_inside(b, n, x, padding), n.operands(x), grad_output)


@operator("hardshrink_backward softshrink_backward")
def shrink(
    b: GraphBuilder, n: Node, x: Value, lambd: float, grad_out: Value | None = None, grad_output: Value | None = None
) -> Value:
    return b.where(abs(n.operand(x)) <= lambd, *n.operands(0, grad_out or grad_output or 0))


@operator("_weight_norm_interface_backward", ranks="1+ 1+", ignores="saved_norms")
def normed_weights(b: GraphBuilder, n: Node, grad_w: Value, saved_v: Value, saved_g: Value, dim: int) -> list[Value]:
    return pulled_back(b, lambda v, g: weight_norm(b, n, v, g, dim)[0], n.operands(saved_v, saved_g), grad_w)


@operator("embedding_dense_backward", ranks="1+")
def embedding(
    b: GraphBuilder,
    n: Node,
    grad_output: Value,
    indices: Value,
    num_weights: Dim,
    padding_idx: Dim,
    scale_grad_by_freq: bool,
) -> Value:
    g, rows = n.operand(grad_output), b.cast(indices, I64)[..., None]
    g = b.where(b.map("equal", rows, padding_idx), 0, g)
    total = b.scatter_nd(b.full([num_weights, g.shape[-1]], 0, g.dtype), rows, g, combine="add")
    if not scale_grad_by_freq:
        return total
    counts = b.scatter_nd(b.full([num_weights, 1], 0, g.dtype), rows, b.full(rows.shape, 1, g.dtype), combine="add")
    return total / b.clip(counts, 1)


def _through_norm(b: GraphBuilder, g: Value, unit: Value, rstd: Value, axes: Sequence[int]) -> Value:
    """From the gradient of `unit` = (x − mean) × rstd, that of x."""
    return (g - b.mean(g, axes, keep=True) - unit * b.mean(g * unit, axes, keep=True)) * rstd


@operator("native_layer_norm_backward", ignores="bias output_mask")
def layer_norm(
    b: GraphBuilder,
    n: Node,
    grad_out: Value,
    x: Value,
    normalized_shape: Sequence[Dim],
    mean: Value,
    rstd: Value,
    weight: Value | None,
) -> list[Value]:
    g, x, mean, rstd = n.operands(grad_out, x, mean, rstd)
    unit, others = (x - mean) * rstd, range(x.rank - len(normalized_shape))
    by_x = _through_norm(b, g * n.operand(weight) if weight else g, unit, rstd, range(len(others), x.rank))
    return [by_x, b.sum(g * unit, others), b.sum(g, others)]


@operator("native_group_norm_backward", ranks="2+ 2+ 2 2", ignores="N C HxW output_mask")
def group_norm(
    b: GraphBuilder, n: Node, grad_out: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, group: int
) -> list[Value]:
    if group < 1:
        raise ModelError(f"it cannot have {group} groups")
    shape = [x.shape[0], group, x.shape[1] // group, dims.product(x.shape[2:])]
    g, grouped = (b.reshape(y, shape) for y in n.operands(grad_out, x))
    mean, rstd = (y[..., None, None] for y in n.operands(mean, rstd))
    unit = (grouped - mean) * rstd
    by_x = _through_norm(b, g * b.reshape(n.operand(weight), [*shape[1:3], 1]) if weight else g, unit, rstd, [2, 3])
    return [b.reshape(by_x, x.shape), *(b.reshape(b.sum(y, [0, 3]), x.shape[1:2]) for y in (g * unit, g))]
