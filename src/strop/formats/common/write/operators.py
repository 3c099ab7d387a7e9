"""Operators that files have whole and the core composes. They exist only between the passes of `save` and a writer."""

from dataclasses import dataclass
from typing import Literal

from strop.ir.dims import Dim, Shape
from strop.ir.types import F32, U8, TensorType
from strop.ops.base import Op, Rules, replaced
from strop.ops.elementwise import Elementwise
from strop.ops.indexing import Combine

Coordinates = Literal["half_pixel", "asymmetric", "align_corners"]


@dataclass(frozen=True)
class Clip(Elementwise):
    low: float
    high: float

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return x


@dataclass(frozen=True)
class OverOwnRange(Op):
    """One part of a tensor that is quantized to uint8 over the range that it has in this run."""

    part: Literal["stored", "scale", "zero_point"]

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return TensorType(F32 if self.part == "scale" else U8, x.shape if self.part == "stored" else ())


@dataclass(frozen=True)
class Rescale(Op):
    """A resize of an image. One that is not linear repeats each element a whole number of times."""

    shape: Shape
    linear: bool
    coordinates: Coordinates

    def infer(self, rules: Rules, x: TensorType) -> TensorType:
        return x.with_shape(self.shape)


@dataclass(frozen=True)
class Segments(Op):
    """Combines the rows of the first input that the second gives the same number."""

    combine: Combine
    count: Dim

    def infer(self, rules: Rules, rows: TensorType, numbers: TensorType) -> TensorType:
        return rows.with_shape(replaced(rows.shape, 0, self.count))


@dataclass(frozen=True)
class Layer(Op):
    """A product, a pool or a norm, with its image and weights laid out as the file has them.

    After the weights may come a bias, or for integers the two zero points. A `hybrid` layer quantizes its float input
    by its range, in each run.
    """

    inner: Op
    result: TensorType
    channel_axis: int
    hybrid: Literal["symmetric", "asymmetric"] | None = None

    @property
    def name(self) -> str:
        return self.inner.name

    def infer(self, rules: Rules, *inputs: TensorType) -> TensorType:
        return self.result
