"""Reshapes, ranges and reorderings that several formats have."""

import functools
import itertools
import math
from collections.abc import Sequence

from strop.builder import GraphBuilder, symbolic
from strop.builder.movement import distinct_axes
from strop.errors import ModelError
from strop.files import limits
from strop.ir import dims
from strop.ir.dims import Dim, Expr, Shape, product
from strop.ir.graph import Value
from strop.ir.types import F64, I64, show_shape

_MOST_TRIED_SYMBOLS = 4


def step_of(b: GraphBuilder, x: Value, index: Dim, axis: int = 0) -> Value:
    return b.squeeze(b.narrow(x, axis, index, 1), axis)


def reshaped(b: GraphBuilder, x: Value, shape: Value, name: str, *, zero_copies: bool) -> Value:
    """To the sizes in the tensor that the file calls `name`. With `zero_copies`, 0 keeps the size that an axis has."""
    if shape.data is None:
        known = symbolic.content(shape)
        if known is None or not all(_is_plain(b, size) for size in known.ravel()):
            return b.reshape(x, _target_at_run_time(b, x, shape, zero_copies))
    written = b.dims(shape)
    if zero_copies and 0 in written[x.rank :]:
        raise ModelError(f"the target {show_shape(written)} copies an axis that {x.type} does not have")
    sizes = [x.shape[axis] if zero_copies and size == 0 else size for axis, size in enumerate(written)]
    if shape.data is not None:
        return b.reshape_as_saved(x, sizes, name)
    if zero_copies and _zero_may_copy(x.shape, tuple(sizes)):
        for axis, (size, old) in enumerate(zip(sizes, x.shape, strict=False)):
            if not isinstance(size, int) and size != old:
                sizes[axis] = size + (1 - dims.positive(size)) * old
    return b.reshape(x, sizes)


@functools.lru_cache(256)
def _zero_may_copy(source: Shape, target: Shape) -> bool:
    """Whether a size of the target may be 0 at run time, so that copying the axis fits a source that has elements.

    A formula that allows for it hides from the passes which sizes are equal, so small sizes are tried first. Where
    these miss a case, the run fails with an error. A source without elements takes the target as it is written.
    """
    total = product(source)
    unsure = [n for n, old in zip(target, source, strict=False) if n != old and isinstance(n, Expr)]
    unsure = [n for n in unsure if not dims.at_least(n, 1) and not dims.divides(n, total)]
    if not unsure:
        return False
    symbols = sorted(dims.symbols(*source, *target), key=lambda symbol: symbol.name)
    if len(symbols) > _MOST_TRIED_SYMBOLS:
        return True
    tried = {0, 1, 2, 3, *(abs(n.constant) for n in unsure)}
    for numbers in itertools.product(tried, repeat=len(symbols)):
        values = dict(zip(symbols, numbers, strict=True))
        old, new = ([dims.evaluate(n, values) for n in shape] for shape in (source, target))
        if 0 in new and min(old) > 0:
            fixed = math.prod(old[axis] if n == 0 and axis < len(old) else n for axis, n in enumerate(new) if n != -1)
            if fixed == math.prod(old) or (-1 in new and fixed > 0 and math.prod(old) % fixed == 0):
                return True
    return False


def start_within(start: Dim, step: Dim, size: Dim) -> Dim:
    """Going backwards, ONNX and OpenVINO move a start before the axis to its first element. Python takes nothing."""
    return start if dims.at_least(step, 0) else dims.maximum(start, -size)


def _is_plain(b: GraphBuilder, size: Dim) -> bool:
    """Whether a size can be taken as written: a formula is not meant as −1 if only an empty input makes it so."""
    if isinstance(size, int) or b.facts.at_least(size, 0):
        return True
    return dims.at_least(dims.substitute(size, {s: s.dim + 1 for s in dims.symbols(size)}), 0)


def _target_at_run_time(b: GraphBuilder, x: Value, shape: Value, zero_copies: bool) -> Shape:
    """Any element may turn out to be 0 or −1, but for those that are known."""
    rank = b.assume(shape.size, "the rank")
    limits.RANK.check(rank, "the rank of a tensor")
    shape = b.reshape(shape, [rank])
    written, shape = b.dims(shape, low=-1), b.cast(shape, I64)
    if zero_copies:
        shape = b.where(b.map("equal", shape, 0), b.tensor((x.shape + (0,) * rank)[:rank], I64), shape)
    free = b.map("equal", shape, -1)
    rest = b.tensor(x.size) // b.clip(b.reduce("mul", b.where(free, 1, shape)), 1)
    shape = b.where(free, rest, shape)
    return tuple(n if isinstance(n, int) and n > 0 else b.dims(shape[i], low=0)[0] for i, n in enumerate(written))


def real_range(b: GraphBuilder, start: Value, limit: Value, delta: Value) -> Value:
    """start + i × delta, short of the limit. The length is a quotient in float64, rounded up."""
    first, last, step = (b.widened(b.reshape(x, ())) for x in (start, limit, delta))
    step = b.require(step, ~b.map("equal", step, 0), "a range's step must not be zero")
    length = b.map("ceil", b.cast(last - first, F64) / b.cast(step, F64))
    (count,) = b.dims(b.cast(b.relu(length), I64), low=0)
    return b.cast(b.iota(count, step.dtype) * step + first, start.dtype)


def reversed_within(b: GraphBuilder, x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """The first `lengths` steps of each sequence backwards, and the rest in place."""
    time_axis, batch_axis = distinct_axes([time_axis, batch_axis], x.rank)
    step, lengths = b.positions(x.shape, time_axis), b.along(b.cast(lengths, I64), batch_axis, x.rank)
    return b.gather_elements(x, b.expand(b.where(step < lengths, lengths - 1 - step, step), x.shape), time_axis)


def _positive(block: int) -> int:
    if block < 1:
        raise ModelError(f"the size of a block must be at least 1, got {block}")
    return block


def depth_to_space(b: GraphBuilder, x: Value, block: int, *, blocks_first: bool) -> Value:
    """Of a channels-first image, whose channels are [*blocks, depth] or [depth, *blocks]."""
    batch, channels, *space = x.shape
    count, blocks = len(space), [_positive(block)] * len(space)
    depth = channels // product(blocks)
    x = b.reshape(x, [batch, *([*blocks, depth] if blocks_first else [depth, *blocks]), *space])
    x = b.move_axis(x, 1 + count, 1) if blocks_first else x
    x = b.transpose(x, [0, 1, *(axis for i in range(2, 2 + count) for axis in (count + i, i))])
    return b.reshape(x, [batch, depth, *(size * block for size in space)])


def space_to_depth(b: GraphBuilder, x: Value, block: int, *, blocks_first: bool) -> Value:
    """The inverse of `depth_to_space`."""
    batch, channels, *space = x.shape
    x = b.reshape(x, [batch, channels, *(part for size in space for part in (size // _positive(block), block))])
    blocks = range(3, x.rank, 2)
    x = b.transpose(x, [0, *([*blocks, 1] if blocks_first else [1, *blocks]), *range(2, x.rank, 2)])
    return b.reshape(x, [batch, channels * block ** len(space), *(size // block for size in space)])


def space_to_batch(b: GraphBuilder, x: Value, blocks: Sequence[int]) -> Value:
    """`blocks` cover the axes after the first, as far as they go."""
    count = len(blocks)
    batch, rest = x.shape[0], x.shape[1 + count :]
    space = [size // block for size, block in zip(x.shape[1:], blocks, strict=False)]
    x = b.reshape(x, [batch, *(size for pair in zip(space, blocks, strict=True) for size in pair), *rest])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, x.rank)]
    return b.reshape(b.transpose(x, order), [batch * product(blocks), *space, *rest])


def batch_to_space(b: GraphBuilder, x: Value, blocks: Sequence[int]) -> Value:
    count = len(blocks)
    batch, space, rest = x.shape[0] // product(blocks), x.shape[1 : 1 + count], x.shape[1 + count :]
    x = b.reshape(x, [*blocks, batch, *space, *rest])
    order = [count, *(axis for i in range(count) for axis in (count + 1 + i, i)), *range(2 * count + 1, x.rank)]
    return b.reshape(b.transpose(x, order), [batch, *(s * k for s, k in zip(space, blocks, strict=True)), *rest])
