"""Between symbolic integers and tensors. No other operator takes a size from a tensor."""

import numpy as np

from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import I64, U64, Array, DType, TensorType
from strop.ops.base import Op, Rules, ints


@record
class Dims(Op):
    """A small integer or boolean tensor whose elements are symbolic."""

    values: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, rules: Rules) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        return np.array([n % 2**64 for n in ints(self.values)], U64).view(I64).astype(self.dtype).reshape(self.shape)


@record
class Iota(Op):
    """0, 1, 2 and so on, as int64."""

    size: Dim

    def infer(self, rules: Rules) -> TensorType:
        return TensorType(I64, (self.size,))

    def evaluate(self) -> Array:
        return np.arange(*ints([self.size]), dtype=I64)


@record
class Bind(Op):
    """Gives a symbol the value of an int64 scalar. A value outside the symbol's range is an error."""

    symbol: Symbol
    role = Role.CONTROL

    @property
    def binds(self) -> tuple[Symbol, ...]:
        return (self.symbol,)

    @property
    def message(self) -> str:
        return f"a size must lie between {self.symbol.low} and {self.symbol.high}, got {{}}"

    def infer(self, rules: Rules, x: TensorType) -> tuple[()]:
        rules.require(x == TensorType(I64, ()), f"a size must be an int64 scalar, got {x}")
        return ()
