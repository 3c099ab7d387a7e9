"""Matrix products."""

from typing import Any

import numpy as np

from strop.ir.graph import Role
from strop.ir.records import record
from strop.ir.types import F64, I64, Array, TensorType, is_float
from strop.ops.base import NUMBER, Op, Rules


def matrix_product(a: Array, b: Array) -> Any:
    """a @ b. Integer sums are exact until the result's type wraps them."""
    if not is_float(a.dtype) and a.size and b.size:
        largest = [max(int(x.max()), -int(x.min())) for x in (a, b)]
        if largest[0] * largest[1] * a.shape[-1] < 2**53:  # exact in float64, which is much faster
            return np.matmul(a.astype(F64), b.astype(F64)).astype(I64).astype(a.dtype)
    return np.matmul(a, b)


@record
class MatMul(Op):
    """[..., m, k] times [..., k, n]; the leading axes broadcast."""

    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, a: TensorType, b: TensorType) -> TensorType:
        rules.require(a.rank > 1 and b.rank > 1, f"cannot multiply {a} and {b} as matrices")
        rules.category(a, NUMBER)
        rules.equal(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
        return TensorType(
            rules.same_dtype(a, b), (*rules.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        )

    def evaluate(self, a: Array, b: Array) -> Any:
        return matrix_product(a, b)

    def folding_cost(self, size: int, *arrays: Array) -> int:
        return super().folding_cost(size, *arrays) + size * int(arrays[0].shape[-1]) // 16
