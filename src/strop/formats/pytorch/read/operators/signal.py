"""Fourier transforms."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from strop.builder import GraphBuilder
from strop.builder.fourier import along_axis
from strop.builder.movement import axis_of, distinct_axes
from strop.errors import ModelError
from strop.formats.pytorch.read.operators.movement import padded
from strop.formats.pytorch.read.registry import Complex, Node, operator
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F64

Normalization: TypeAlias = Literal[0, 1, 2]  # the result is divided by the number of samples to half this power


def _transformed(
    b: GraphBuilder, x: Value | Complex, sizes: dict[int, Dim], normalization: int, *, inverse: bool, onesided: bool
) -> Value | Complex:
    """Along each axis of `sizes`, at that length. With `onesided`, the last of them holds half of a real spectrum."""
    y = x[..., None] if isinstance(x, Value) else b.stack([x.real, x.imag], -1)
    if not (axes := list(sizes)):
        raise ModelError("it has no axis to transform")
    for axis in axes if inverse else reversed(axes):
        y = along_axis(b, y, axis, sizes[axis], inverse=inverse, onesided=onesided and axis == axes[-1])
    if power := inverse - normalization / 2:  # `along_axis` has divided an inverse by the number of samples
        y *= b.tensor(dims.product(sizes.values()), F64) ** power
    return y[..., 0] if inverse and onesided else Complex(y[..., 0], y[..., 1])


def _shape(x: Value | Complex) -> Sequence[Dim]:
    return (x if isinstance(x, Value) else x.real).shape


@operator("_fft_r2c _fft_c2r _fft_c2c")
def transform(
    b: GraphBuilder,
    n: Node,
    x: Value | Complex,
    dim: Sequence[int],
    normalization: Normalization,
    onesided: bool = False,
    forward: bool = True,
    last_dim_size: Dim | None = None,
) -> Value | Complex:
    sizes = {axis: _shape(x)[axis] for axis in distinct_axes(dim, len(_shape(x)))}
    if last_dim_size is not None and sizes:
        sizes[list(sizes)[-1]] = last_dim_size
    to_real = n.name == "_fft_c2r"
    return _transformed(b, x, sizes, normalization, inverse=to_real or not forward, onesided=to_real or bool(onesided))


@operator(*(f"fft_{kind}fft{count}" for kind in ("", "i", "r", "ir") for count in ("", "2", "n")))
def named_transform(
    b: GraphBuilder,
    node: Node,
    x: Value | Complex,
    n: Sequence[Dim] | None = None,
    s: Sequence[Dim] | None = None,
    dim: Sequence[int] | None = None,
    norm: Literal["backward", "ortho", "forward"] = "backward",
) -> Value | Complex:
    kind, count = node.name.removeprefix("fft_").split("fft")
    shape, lengths, inverse = _shape(x), n or s or (), "i" in kind
    usual = {"": 1, "2": 2}.get(count, len(lengths) or len(shape))
    axes = distinct_axes(range(-usual, 0) if dim is None else dim, len(shape))
    sizes = {axis: 2 * shape[axis] - 2 if kind == "ir" and axis == axes[-1] else shape[axis] for axis in axes}
    sizes |= {axis: length for axis, length in zip(axes, lengths, strict=False) if length != -1}
    normalization = 1 if norm == "ortho" else 2 * (inverse == (norm == "backward"))
    return _transformed(b, x, sizes, normalization, inverse=inverse, onesided="r" in kind)


@operator("stft", ranks="1|2", ignores="return_complex")
def short_time_transform(
    b: GraphBuilder,
    n: Node,
    x: Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    center: bool | None = None,
    pad_mode: Literal["constant", "reflect", "replicate", "circular"] = "reflect",
    normalized: bool = False,
    onesided: bool = True,
    align_to_window: Literal[False] = False,
) -> Value | Complex:
    if n.call.target.endswith(".center") if center is None else center:
        x = padded(b, n, x, [n_fft // 2] * 2, pad_mode)
    hop, window = hop_length or n_fft // 4, window or b.full([win_length or n_fft], 1, x.dtype)
    spare = n_fft - window.size
    starts = b.iota(dims.floordiv(x.shape[-1] - n_fft, hop) + 1) * hop
    frames = b.gather(x, starts[:, None] + b.iota(n_fft), -1) * b.pad(window, [spare // 2], [spare - spare // 2])
    y = _transformed(b, frames, {axis_of(-1, frames.rank): n_fft}, normalized, inverse=False, onesided=bool(onesided))
    assert isinstance(y, Complex)
    real, imag = (b.move_axis(part, -1, -2) for part in (y.real, y.imag))
    return Complex(real, imag) if n.declared().dtype.kind == "c" else b.stack([real, imag], -1)
