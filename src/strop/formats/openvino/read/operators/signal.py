"""Fourier transforms. A complex tensor has a last axis of size 2."""

from strop.builder import GraphBuilder, fourier
from strop.builder.movement import axis_of
from strop.errors import ModelError
from strop.formats.openvino.read.registry import Node, operator
from strop.ir.dims import Dim, maximum, positive
from strop.ir.graph import Value
from strop.ir.types import F64


@operator("DFT", "IDFT", "RDFT", "IRDFT")
def transform(b: GraphBuilder, n: Node, x: Value, axes: Value, sizes: Value | None = None) -> Value:
    """The real forms hold half the spectrum of their last axis, which comes first forwards and last backwards."""
    y, inverse = b.cast(x[..., None] if n.type == "RDFT" else x, F64), n.type.startswith("I")
    chosen = [axis_of(axis, y.rank - 1) for axis in n.axes(axes)]
    if not 0 < len(chosen) == len(set(chosen)):
        raise ModelError(f"it needs some axes, each once, got {chosen}")
    if n.type != "RDFT":
        n.expect(x, [*x.shape[:-1], 2], "a complex input")
    steps = list(zip(chosen, n.sizes(sizes, low=-1, count=len(chosen)) if sizes else [-1] * len(chosen), strict=True))
    for axis, size in steps if inverse else steps[::-1]:
        half = "R" in n.type and axis == chosen[-1]
        natural = 2 * (y.shape[axis] - 1) if half and inverse else y.shape[axis]
        y = fourier.along_axis(b, y, axis, maximum(size, 0) + positive(-size) * natural, inverse=inverse, onesided=half)
    return b.cast(y[..., 0] if n.type == "IRDFT" else y, x.dtype)


@operator("STFT", ranks="1+ 1")
def short_time(b: GraphBuilder, n: Node, x: Value, window: Value, frame: Value, step: Value) -> Value:
    size, hop = n.size(frame, low=1), n.size(step, low=1)
    starts = b.iota((x.shape[-1] - size) // hop + 1)[:, None] * hop
    frames = b.cast(b.gather(x, starts + b.iota(size), -1), F64) * _centred(b, window, size)
    y = b.cast(fourier.along_axis(b, frames[..., None], x.rank, size, inverse=False, onesided=True), x.dtype)
    return b.move_axis(y, -2, -3) if n.flag("transpose_frames") else y


@operator("ISTFT", ranks="3|4 1")
def inverse_short_time(
    b: GraphBuilder, n: Node, x: Value, window: Value, frame: Value, step: Value, length: Value | None = None
) -> Value:
    """x is [..., bins, frames, 2]. Windowed frames are added where they overlap, and divided by the windows' power."""
    size, hop, count = n.size(frame, low=1), n.size(step, low=1), x.shape[-2]
    n.expect(x, [*x.shape[:-3], size // 2 + 1, count, 2], "the spectrum")
    weights, total = _centred(b, window, size), (count - 1) * hop + size
    frames = fourier.along_axis(b, b.move_axis(x, -2, -3), x.rank - 2, size, inverse=True, onesided=True)[..., 0]
    frames = b.cast(frames, F64) * weights * (b.tensor(size, F64) ** 0.5 if n.flag("normalized") else 1)
    places = (b.iota(count)[:, None] * hop + b.iota(size))[..., None]
    power = b.scatter_nd(b.full([total], 0, F64), places, b.expand(weights * weights, [count, size]), combine="add")
    batch = x.shape[:-3]
    frames = b.move_axis(frames, 0, -1) if batch else frames
    y = b.move_axis(b.scatter_nd(b.full([total, *batch], 0, F64), places, frames, combine="add"), 0, -1)
    margin = size // 2 if n.flag("center") else 0
    wanted = n.size(length, low=0) if length else total - 2 * margin
    y = b.pad(
        b.where(power > 0, y / power, 0), [0] * len(batch) + [-margin], [0] * len(batch) + [wanted + margin - total]
    )
    return b.cast(y, x.dtype)


def _centred(b: GraphBuilder, window: Value, size: Dim) -> Value:
    """A window that is shorter than the frame lies in its middle."""
    with b.rules() as rules:
        rules.at_least(spare := size - window.size, 0, "what the frame has beyond the window")
    return b.reshape(b.pad(b.cast(window, F64), [spare // 2], [spare - spare // 2]), [size])
