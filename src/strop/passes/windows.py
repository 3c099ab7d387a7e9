"""Simplifies convolutions and pools by changing their windows."""

from collections.abc import Sequence
from dataclasses import replace

from strop.ir.axes import inverse, joined, permuted, refine
from strop.ir.dims import Dim, at_least, known, product
from strop.ir.graph import Value
from strop.ops.movement import Pad, Reshape, Transpose
from strop.ops.reduction import identity
from strop.ops.spatial import Conv, Pool, Window
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.matching import is_unit, uniform, with_constant
from strop.passes.products import narrow_operand, widened

WINDOWS = RuleSet()


def never_empty(windows: Sequence[Window]) -> bool:
    """Whether every position of the windows holds an element of an image that is not empty."""
    return all(
        (w.dilation == 1 or not (w.before or w.after))
        and at_least(w.span - 1, w.before)
        and at_least(w.span - 1, w.after)
        for w in windows
    )


def _is_rectified(x: Value) -> bool:
    """Whether x comes from a ReLU or a clip, and so is never negative."""
    while found := with_constant(x, "min"):
        if not (found[1] >= 0).all():
            return False
        x = found[0]
    return (found := with_constant(x, "max")) is not None and bool((found[1] >= 0).all())


@WINDOWS.on(Conv, Pool)
def padding_into_windows(b: Rewriter, op: Conv | Pool, x: Value, *weights: Value) -> Value | None:
    """Merges a Pad into the windows' own padding, if its fill has the same effect."""
    narrow = narrow_operand(x)
    padded, zero = narrow or (x, None)
    if zero and zero.data is None:
        return None
    order = padded.op.order if isinstance(padded.op, Transpose) else tuple(range(x.rank))
    padded = padded.operands[0] if isinstance(padded.op, Transpose) else padded
    if not isinstance(pad := padded.op, Pad) or pad.mode != "constant":
        return None
    source, fill = padded.operands
    before, after = permuted(pad.before, order), permuted(pad.after, order)
    if (number := uniform(fill.data)) is None or any((before[0], before[-1], after[0], after[-1])):
        return None
    if zero:
        number -= uniform(zero.data) or 0
    sides = zip(op.windows, before[1:], after[1:], strict=False)
    windows = tuple(replace(w, before=w.before + p, after=w.after + q) for w, p, q in sides)
    if isinstance(op, Pool) and op.combine == "max":
        harmless = number == 0 and _is_rectified(source) and never_empty(windows) and not narrow
        if not harmless and number != identity("max", x.dtype):
            return None
    elif number != 0:
        return None
    source = b.transpose(source, order)
    return b.add(replace(op, windows=windows), widened(b, source, x.dtype, zero) if narrow else source, *weights)


def _covers(window: Window, length: Dim) -> bool:
    """Whether the window has one position, at which it is the whole axis."""
    return window.size == length == window.span and not window.before and window.count(length) == 1


@WINDOWS.on(Pool)
def pool_over_whole_axes(b: Rewriter, op: Pool, x: Value) -> Value | None:
    whole = [axis for axis, w in enumerate(op.windows, 1) if _covers(w, x.shape[axis])]
    if all(axis in whole or is_unit(w) for axis, w in enumerate(op.windows, 1)):
        return b.reduce(op.combine, x, whole, keep=True)
    return None


@WINDOWS.on(Conv)
def taps_over_padding(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    """Drops the outer taps of a window that meet nothing but padding, as they may on a small image."""
    for axis, (w, length) in enumerate(zip(op.windows, x.shape[1:], strict=False)):
        if not (isinstance(length, int) and isinstance(w.before, int) and isinstance(w.after, int)):
            continue
        reach = (length + w.before + w.after - w.span) // w.stride * w.stride  # from the first position to the last
        first = max(-((reach - w.before) // w.dilation), 0)
        last = min((length - 1 + w.before) // w.dilation, w.size - 1)
        before, after = w.before - first * w.dilation, w.after - (w.size - 1 - last) * w.dilation
        if 0 < last - first + 1 < w.size and min(before, after, reach) >= 0 and weights.data is not None:
            trimmed = replace(w, size=last - first + 1, before=before, after=after)
            windows = (*op.windows[:axis], trimmed, *op.windows[axis + 1 :])
            return b.convolve(x, b.narrow(weights, axis, first, trimmed.size), windows, groups=op.groups)
    return None


@WINDOWS.on(Conv)
def convolution_over_whole_image(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    """Makes a matrix product of a convolution whose window is the whole image. A 1×1 window gains nothing by it."""
    if op.groups > 1 or all(w.size == 1 for w in op.windows) or not all(map(_covers, op.windows, x.shape[1:])):
        return None
    depth, channels = product(x.shape[1:]), weights.shape[-1]
    rows = b.matmul(b.reshape(x, [x.shape[0], depth]), b.reshape(weights, [depth, channels]))
    return b.reshape(rows, [x.shape[0], *(1 for _ in op.windows), channels])


@WINDOWS.on(Conv)
def space_to_batch_into_dilation(b: Rewriter, op: Conv, x: Value, weights: Value) -> Value | None:
    """Rewrites a convolution of SpaceToBatch(x) as SpaceToBatch of a dilated convolution of x.

    TensorFlow writes a dilated convolution as SpaceToBatch, a plain convolution and BatchToSpace. After this rule the
    first and the last are neighbours, and cancel.
    """
    narrow = narrow_operand(x)
    batched, zero = narrow or (x, None)
    moved = batched.operands[0] if isinstance(batched.op, Reshape) else batched
    if not isinstance(transpose := moved.op, Transpose):
        return None
    if any(w.stride > 1 for w in op.windows) or not (fine := refine(moved.shape, x.shape)):
        return None
    # As stored, each spatial axis must be followed by its block, and only the blocks may have left their places.
    stored = joined(permuted(fine.before, inverse(transpose.order)))
    batch, *space, channels = fine.after
    if not all(space):
        return None
    starts = [stored.index(run[0]) for run in space]
    ends = [*starts[1:], len(stored) - len(channels)]
    blocks = [stored[start + len(run) : end] for start, run, end in zip(starts, space, ends, strict=True)]
    images = batch[len(joined(blocks)) :]
    rates = known(product(permuted(fine.sizes, block)) for block in blocks)
    interleaved = [*images, *joined([run + block for run, block in zip(space, blocks, strict=True)]), *channels]
    if not rates or batch == images or batch != [*joined(blocks), *images] or stored != interleaved:
        return None
    count = product(permuted(fine.sizes, images))
    image = b.reshape(moved.operands[0], [count, *map(product, zip(x.shape[1:], rates, strict=False)), x.shape[-1]])
    windows = [
        Window(w.size, 1, w.dilation * rate, w.before * rate, w.after * rate)
        for w, rate in zip(op.windows, rates, strict=True)
    ]
    y = b.convolve(widened(b, image, x.dtype, zero) if narrow else image, weights, windows, groups=op.groups)
    lengths = [w.count(length) for w, length in zip(op.windows, x.shape[1:], strict=False)]
    y = b.reshape(y, [count, *joined(list(zip(lengths, rates, strict=True))), y.shape[-1]])
    y = b.transpose(y, [*range(2, y.rank - 1, 2), 0, *range(1, y.rank, 2)])
    return b.reshape(y, [x.shape[0], *lengths, y.shape[-1]])
