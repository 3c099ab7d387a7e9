"""Matrix multiplication and dense convolution, each put as a product."""

from collections.abc import Callable

from strop.backends.cpu.kernels.problem import Problem, Weights
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.types import DType
from strop.ops.spatial import Conv
from strop.schedule.elements import Element, Operand, Sink
from strop.schedule.indexing import broadcast_index


def matmul(a: Operand, b: Operand, sink: Sink, full: Shape, dtype: DType) -> Problem:
    """The product a × b. `full` is the shape of the whole result, of which `sink` may be a part."""
    shared = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]  # a guard may be all that makes them equal
    depth: Shape = (shared,)
    if b.content and b.content.blocks:
        size = b.content.blocks.size or shared
        depth = (shared // size, size)

    def batch(x: Operand, outer: Shape) -> tuple[Shape, Dim]:
        *index, row, _ = sink.absolute((*outer, 0))
        return broadcast_index(index, x.shape[:-2], full[:-2]), row

    def left(outer: Shape, inner: Shape) -> Element:
        index, row = batch(a, outer)
        return a.element((*index, row, dims.flatten(inner, depth)))

    return Problem(
        dtype,
        outer=sink.shape[:-1],
        depth=depth,
        columns=b.shape[-1],
        left=left,
        right=lambda outer, inner, column: b.element((*batch(b, outer)[0], *inner, column)),
        store=lambda outer, column: sink.store(sink.absolute((*outer, column))),
        weights=_weights(
            b, dims.product(b.shape[:-2]), 1, lambda outer: dims.flatten(batch(b, outer)[0], b.shape[:-2])
        ),
    )


def _weights(
    w: Operand, matrices: Dim, groups: int, choice: Callable[[Shape], Dim], *, is_filter: bool = False
) -> Weights | None:
    if w.buffer is None or w.content is None or 0 in w.shape:
        return None
    return Weights(w.buffer, w.content, dims.evaluate(matrices, {}), groups, choice, is_filter)


def convolution(op: Conv, x: Operand, w: Operand, sink: Sink, dtype: DType) -> Problem:
    """A convolution without padding, as a product whose left side reads the image in place (implicit im2col)."""
    inner, columns = w.shape[-2], w.shape[-1] // op.groups

    def left(outer: Shape, depth: Shape) -> Element:
        group, (image, *place, _) = outer[0], sink.absolute((*outer[1:], 0))
        sources = [window.source(i, tap) for window, i, tap in zip(op.windows, place, depth, strict=False)]
        return x.element((image, *sources, group * inner + depth[-1]))

    return Problem(
        dtype,
        outer=(op.groups, *sink.shape[:-1]),
        depth=w.shape[:-1],
        columns=columns,
        left=left,
        right=lambda outer, depth, column: w.element((*depth, outer[0] * columns + column)),
        store=lambda outer, column: sink.store(sink.absolute((*outer[1:], outer[0] * columns + column))),
        weights=_weights(w, 1, op.groups, lambda outer: outer[0], is_filter=True),
    )
