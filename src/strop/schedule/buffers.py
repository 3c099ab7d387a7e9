"""Buffers, and the ways that a tensor can lie in one."""

from __future__ import annotations

from dataclasses import dataclass

from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import Array, Quantization
from strop.ops.base import replaced


@dataclass(eq=False)
class Buffer:
    """Memory that has no address yet. One with `data` is a constant, and goes to the weight store."""

    size: Dim  # in bytes
    shape: Shape = ()  # of what it holds
    data: Array | None = None
    quantization: Quantization | None = None

    @staticmethod
    def of(value: Value) -> Buffer:
        return Buffer(value.size * value.dtype.itemsize, value.shape, value.data, value.quantization)


def regroup(index: Shape, shape: Shape, wanted: Shape) -> Shape:
    """The same element's index after a reshape. Axes that the two shapes share keep their index as it is."""
    result: list[Dim] = []
    start, ends = 0, {dims.product(wanted[:end]): end for end in range(len(wanted) + 1)}
    for stop in range(1, len(shape) + 1):
        end = len(wanted) if stop == len(shape) else ends.get(dims.product(shape[:stop]), 0)
        if end > len(result):
            position = dims.flatten(index[start:stop], shape[start:stop])
            result += dims.unflatten(position, wanted[len(result) : end])
            start = stop
    return (*result, *[0] * (len(wanted) - len(result)))


@record
class Layout:
    """Where each element of a tensor of `shape` lies in its buffer. This one is dense: they fill it, in order."""

    shape: Shape

    @property
    def is_dense(self) -> bool:
        return type(self) is Layout

    def offset(self, index: Shape) -> Dim:
        """In elements."""
        return dims.flatten(index, self.shape)

    def reshaped(self, shape: Shape) -> Layout:
        return Layout(shape) if self.is_dense else Reshaped(shape, self)


@record
class Permuted(Layout):
    order: tuple[int, ...]  # the axes, from the slowest to the fastest

    def offset(self, index: Shape) -> Dim:
        return dims.flatten([index[axis] for axis in self.order], [self.shape[axis] for axis in self.order])


@record
class Reshaped(Layout):
    base: Layout

    def offset(self, index: Shape) -> Dim:
        return self.base.offset(regroup(index, self.shape, self.base.shape))


@record
class Part(Layout):
    """One part of a concatenation."""

    whole: Layout
    axis: int
    start: Dim

    def offset(self, index: Shape) -> Dim:
        return self.whole.offset(replaced(index, self.axis, index[self.axis] + self.start))


@record
class Place:
    buffer: Buffer
    layout: Layout
