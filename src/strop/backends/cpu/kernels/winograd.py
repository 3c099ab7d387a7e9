"""Winograd's minimal filtering for 3×3 convolutions: a transform, a batch of matrix products, and a transform back.

A tile of m×m results takes (m + 2)² multiplications for each pair of channels instead of 9m².

Every input of a tile enters every result of it, and should cancel where it lies outside the result's window. A NaN or
an outlier does not. So a tile whose pixels differ too much in size is computed again by the direct sum.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal, TypeAlias

import numpy as np

from strop.backends.cpu.codegen.memory import stack_array
from strop.backends.cpu.codegen.vectors import Vec, from_lanes
from strop.backends.cpu.kernels.axes import Loop, binding, vectors, width
from strop.backends.cpu.kernels.evaluate import evaluate, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.backends.cpu.kernels.minimal_filtering import (
    Points,
    input_transform,
    output_transform,
    roots_of,
    weight_matrix,
    weighted,
)
from strop.ir import dims
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import F32, Array, TensorType
from strop.ops.base import Op, Rules
from strop.schedule.elements import Constant, Element, Operand, Padded, Sink, instructions

# By tile size. They are near 1 and exact in binary, which keeps the rounding error low.
_POINTS: dict[int, Points] = {2: (1.0,), 4: (0.625, 1.5)}
_WIDEST_SPREAD = 128  # of the sizes of a tile's pixels; the smallest then has a relative error of about 1e-4

Span: TypeAlias = tuple[Dim, Dim]


def transformed_weights(weights: Array, tile: int) -> Array:
    """[3, 3, inputs, outputs] as [(tile + 2)², inputs, outputs]."""
    spread = weight_matrix(_POINTS[tile])
    return np.asarray(np.kron(spread, spread).astype(F32) @ weights.reshape(9, -1)).reshape(-1, *weights.shape[2:])


@record
class Tiling(Op):
    """`shape` is the batch, height and width of the convolution's result."""

    tile: int
    shape: Shape
    role = Role.ANCHOR
    rereads = True
    points_by_tile: ClassVar[dict[int, Points]] = _POINTS

    @property
    def points(self) -> Points:
        return self.points_by_tile[self.tile]

    @property
    def grid(self) -> Shape:
        return self.shape[0], dims.ceildiv(self.shape[1], self.tile), dims.ceildiv(self.shape[2], self.tile)

    @property
    def side(self) -> int:
        return self.tile + 2


@record
class IntoTiles(Tiling):
    """From an image that is padded to whole tiles, to [side², tiles, channels]."""

    @property
    def sides(self) -> tuple[int, int]:
        """Of a tile, before and after the transform."""
        return self.side, self.side

    def transformed(self, line: Sequence[Vec]) -> list[Vec]:
        return input_transform(self.points, line)

    def pixel(self, x: Operand, index: Shape) -> Element:
        return x.element(index)

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return x.with_shape((self.sides[1] ** 2, dims.product(self.grid), x.shape[-1]))


@record
class TrainingTiles(IntoTiles):
    """The transforms that training needs, of weights that change and for their gradient. With Y = Aᵀ[GWGᵀ ⊙ BᵀXB]A,
    the gradient of W is Gᵀ[Σ BᵀXB ⊙ A(dY)Aᵀ]G, summed over the tiles.

    The image is read as if it were padded, by `before`. Weights come as one tile for each input channel.
    """

    of: Literal["image", "gradient", "weights", "sums"]
    before: Shape = (0, 0)

    @property
    def sides(self) -> tuple[int, int]:
        return {"gradient": self.tile, "weights": 3}.get(self.of, self.side), 3 if self.of == "sums" else self.side

    def transformed(self, line: Sequence[Vec]) -> list[Vec]:
        if self.of == "image":
            return super().transformed(line)
        if self.of == "gradient":
            matrix = np.vstack([np.vander(roots_of(self.points), self.tile, increasing=True), np.eye(self.tile)[-1]])
        else:
            matrix = weight_matrix(self.points) if self.of == "weights" else weight_matrix(self.points).T
        return [weighted(row, line) for row in matrix]

    def pixel(self, x: Operand, index: Shape) -> Element:
        image, *place, channel = index
        margins: list[Dim] = []
        for axis, (before, size, count) in enumerate(zip(self.before, x.shape[1:], self.grid[1:], strict=False)):
            place[axis] -= before
            fits = dims.at_least(before + size, (count - 1) * self.tile + self.sides[0])
            margins += [place[axis]] * (before != 0) + [size - 1 - place[axis]] * (not fits)
        element = x.element((image, *place, channel))
        return Padded(F32, tuple(margins), element, Constant(F32, 0.0)) if margins else element


@record
class FromTiles(Tiling):
    """From the products to the result. The padded image and the plain weights are for the direct sum."""

    def infer(self, rules: Rules, x: TensorType, *for_direct_sums: TensorType) -> TensorType:
        return x.with_shape((*self.shape, x.shape[-1]))

    def transformed(self, line: Sequence[Vec]) -> list[Vec]:
        return output_transform(self.points, line)

    def finished(self, result: Vec) -> Vec:
        """The convolution's result, from that of both transforms."""
        return result


def _tiles(k: Kernel, op: Tiling, span: Span | None, cycles: Dim) -> Iterator[tuple[Dim, Dim, Dim, Dim]]:
    """Each tile's number, image, top and left: those in `span`, or else this thread's share of all."""
    if span is None:
        for image, down, across in k.each(op.grid, cycles):
            yield dims.flatten((image, down, across), op.grid), image, down * op.tile, across * op.tile
        return
    for number in k.range(*span):
        place = zip(dims.unflatten(number, op.grid), op.grid, strict=True)
        image, down, across = (k.named(i, size - 1) for i, size in place)
        yield number, image, down * op.tile, across * op.tile


def into_tiles(k: Kernel, op: IntoTiles, x: Operand, sink: Sink, span: Span | None = None) -> None:
    (old, new), channels, lanes = op.sides, x.shape[-1], k.target.lanes(x.dtype)
    covered = [(count - 1) * op.tile + old for count in op.grid[1:]]
    pixel, place = list(map(Loop.over, (x.shape[0], *covered, channels))), list(map(Loop.over, sink.shape))
    element, store = op.pixel(x, tuple(a.symbol.dim for a in pixel)), sink.store(tuple(a.symbol.dim for a in place))
    half = k.scratch(x.dtype, old * new * channels)
    for number, image, top, left in _tiles(k, op, span, dims.product(sink.shape) * 3 // lanes):
        for row in k.range(old):
            for c in vectors(k, channels, lanes):
                line = [evaluate(k, element, binding(pixel, (image, top + row, left + i, c))) for i in range(old)]
                for i, value in enumerate(op.transformed(k.alike(*line, lanes=width(k, c)))):
                    half[(i * old + row) * channels + c] = value
        for column in k.range(new):
            for c in vectors(k, channels, lanes):
                line = [half[(column * old + i) * channels + c] for i in range(old)]
                for i, value in enumerate(op.transformed(line)):
                    write(k, store, binding(place, (i * new + column, number, c)), value)


def from_tiles(k: Kernel, op: FromTiles, inputs: Sequence[Operand], sink: Sink, span: Span | None = None) -> None:
    x, *for_direct_sums = inputs
    side, channels, lanes = op.side, x.shape[-1], k.target.lanes(F32)
    place, pixel = list(map(Loop.over, x.shape)), list(map(Loop.over, sink.shape))
    element, store = x.element(tuple(a.symbol.dim for a in place)), sink.store(tuple(a.symbol.dim for a in pixel))
    half = k.scratch(x.dtype, op.tile * side * channels)

    def inside(start: Dim, size: Dim) -> Dim:
        return op.tile if size % op.tile == 0 else dims.minimum(size - start, op.tile)

    cycles = (dims.product(x.shape) * 2 + dims.product(sink.shape) * instructions(store)) // lanes
    for number, image, top, left in _tiles(k, op, span, cycles):
        rows, columns = inside(top, op.shape[1]), inside(left, op.shape[2])
        for column in k.range(side):
            for c in vectors(k, channels, lanes):
                line = [evaluate(k, element, binding(place, (i * side + column, number, c))) for i in range(side)]
                for i, value in enumerate(op.transformed(line)):
                    half[(i * side + column) * channels + c] = value
        spread = _Spread(k, op.tile) if for_direct_sums else None
        for row in k.range(rows):
            each_vector = vectors(k, channels, lanes)
            for c in spread.row(each_vector, columns) if spread else each_vector:
                for i, value in enumerate(op.transformed([half[(row * side + i) * channels + c] for i in range(side)])):
                    if spread:
                        spread.add(i, value)
                    with k.provided(columns - 1 - i if i else 0):
                        write(k, store, binding(pixel, (image, top + row, left + i, c)), op.finished(value))
        if spread is None:
            continue
        padded, weights = for_direct_sums
        with k.when(spread.is_too_wide()):
            line_of_sums = stack_array(k, F32, op.tile * lanes)
            for row in k.range(rows):
                for c in vectors(k, channels, lanes):
                    lane = k.lane(width(k, c))
                    for i, total in enumerate(_direct_sums(k, op.tile, padded, weights, (image, top + row, left, c))):
                        line_of_sums[i * lanes + lane] = total
                    for j in k.range(columns):
                        write(k, store, binding(pixel, (image, top + row, left + j, c)), line_of_sums[j * lanes + lane])


class _Spread:
    """Compares the sizes of a tile's pixels. A pixel's size is the sum of the squares of its channels."""

    def __init__(self, k: Kernel, tile: int) -> None:
        self._k, self._tile, self._lanes = k, tile, k.target.lanes(F32)
        self._least, self._total = k.variable(k.constant(math.inf, F32, tile)), k.variable(k.constant(0, F32, tile))

    def row(self, channels: Iterable[Dim], columns: Dim) -> Iterator[Dim]:
        """Wraps the loop over the channels of one row, of which the first `columns` pixels lie in the image."""
        k = self._k
        self._squares = [k.variable(k.constant(0, F32, self._lanes)) for _ in range(self._tile)]
        yield from channels
        sizes = _totals([squares.value for squares in self._squares])
        counted = sizes if columns == self._tile else k.holds(columns - 1 - k.lane(self._tile)).select(sizes, math.inf)
        self._least.value = self._least.value.minimum(counted, quick=True)
        self._total.value = self._total.value + sizes

    def add(self, column: int, value: Vec) -> None:
        if value.lanes < self._lanes:
            zeros = self._k.constant(0, F32, value.lanes)
            value = value.shuffle([min(i, value.lanes) for i in range(self._lanes)], zeros)
        self._squares[column].value = value.multiply_add(value, self._squares[column].value)

    def is_too_wide(self) -> Vec:
        """Whether the sizes differ too much for Winograd's sums, or any of them is NaN or infinite."""
        total = self._total.value.fold(operator.add)
        return self._k.any(~(total - self._least.value * _WIDEST_SPREAD**2 <= 0))


def _totals(parts: Sequence[Vec]) -> Vec:
    """A vector of the sum of each one's lanes. Merging them in pairs takes fewer steps than folding each."""

    def neighbours_added(a: Vec, b: Vec | None) -> Vec:
        lanes = a.lanes * (1 if b is None else 2)
        return a.shuffle(range(0, lanes, 2), b) + a.shuffle(range(1, lanes, 2), b)

    if (count := len(parts)) > parts[0].lanes:
        return from_lanes([part.fold(operator.add) for part in parts])
    while len(parts) > 1:
        parts = [neighbours_added(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    (total,) = parts
    while total.lanes > count:
        total = neighbours_added(total, None)
    return total


def _direct_sums(k: Kernel, count: int, x: Operand, weights: Operand, first: Shape) -> list[Vec]:
    """The convolution at `count` pixels of a row, from the index `first` on, whose channel is a vector."""
    image, top, left, channel = first
    pixel, tap = list(map(Loop.over, x.shape)), list(map(Loop.over, weights.shape))
    source, weight = x.element(tuple(a.symbol.dim for a in pixel)), weights.element(tuple(a.symbol.dim for a in tap))
    sums = [k.variable(k.constant(0, F32, width(k, channel))) for _ in range(count)]
    for down, across, depth in k.grid(weights.shape[:-1]):
        w = evaluate(k, weight, binding(tap, (down, across, depth, channel)))
        for i, total in enumerate(sums):
            value = evaluate(k, source, binding(pixel, (image, top + down, left + across + i, depth)))
            total.value = value.multiply_add(w, total.value)
    return [total.value for total in sums]
