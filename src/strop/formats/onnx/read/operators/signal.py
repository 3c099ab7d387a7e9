"""Fourier transforms and mel filters."""

from strop.builder import GraphBuilder, fourier
from strop.builder.movement import axis_of
from strop.formats.onnx.read.operators.creation import chosen_type
from strop.formats.onnx.read.registry import Node, counted, operator
from strop.ir.graph import Value
from strop.ir.types import F32, F64, I64


@operator("DFT", ranks="2+")
def dft(b: GraphBuilder, node: Node, x: Value, length: Value | None = None, axis: Value | None = None) -> Value:
    stated = node.get("axis", 1 if node.version < 20 else -2)
    (chosen,) = counted(node.integers(axis, "the input 'axis'"), 1, "axes") if axis else [stated]
    inverse, onesided, chosen = bool(node.get("inverse")), bool(node.get("onesided")), axis_of(chosen, x.rank)
    given = x.shape[chosen]
    size = b.one_dim(length, "the length", low=1) if length else 2 * (given - 1) if inverse and onesided else given
    return b.restore_type(fourier.along_axis(b, x, chosen, size, inverse=inverse, onesided=onesided), x.dtype)


@operator("STFT", ranks="2|3 * 1")
def stft(
    b: GraphBuilder, node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Value:
    signal = x if x.rank == 3 else x[..., None]
    hop = b.one_dim(step, "the step", low=1)
    size = window.size if window else b.one_dim(length, "the length", low=1) if length else x.shape[1]
    starts = b.iota((x.shape[1] - size) // hop + 1)[:, None] * hop
    frames = b.cast(b.gather(signal, starts + b.iota(size), 1), F64)
    frames = frames * b.cast(window, F64)[:, None] if window else frames
    return b.cast(
        fourier.along_axis(b, frames, 2, size, inverse=False, onesided=bool(node.get("onesided", 1))), x.dtype
    )


@operator("MelWeightMatrix")
def mel_weights(
    b: GraphBuilder, node: Node, bands: Value, length: Value, rate: Value, low: Value, high: Value
) -> Value:
    count, size = b.one_dim(bands, "the number of bands", low=0), b.one_dim(length, "the length", low=0)
    # Mels are proportional to log(1 + hertz / 700).
    first, last = (b.map("log1p", b.reshape(b.cast(hertz, F64), ()) / 700) for hertz in (low, high))
    edges = b.map("expm1", b.iota(count + 2, F64) * (last - first) / (count + 2) + first) * 700
    edges = b.map("floor", edges * (size + 1) / b.cast(b.reshape(b.cast(rate, I64), ()), F64))
    dtype = chosen_type(node, F32, "output_datatype")
    wide = F64 if dtype == F64 else F32
    left, centre, right = (b.narrow(b.cast(edges, wide), 0, start, count) for start in range(3))
    row = b.iota(size // 2 + 1, wide)[:, None]
    rises = row < centre
    share = b.where(rises, row - left, right - row) / b.where(
        rises, b.clip(centre - left, 1), b.clip(right - centre, 1)
    )
    return b.cast(b.where(b.map("equal", row, centre), 1, b.relu(share)), dtype)
