"""The operators that only this back end has."""

from dataclasses import dataclass

from strop.ir.graph import Role
from strop.ir.types import I32, TensorType
from strop.ops.base import Op, Rules
from strop.ops.linear import MatMul
from strop.ops.spatial import Conv


@dataclass(frozen=True)
class ByteProduct(Op):
    """The int32 `product` of 8-bit activations and constant weights, four pairs to an instruction.

    Inputs: the activations, the weights, and what the padding holds. Unsigned activations count as 128 less. The
    weights fit int8 once `shift` is taken from them, which the kernel makes good from the sum of the activations.
    """

    product: Conv | MatMul
    shift: int
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType, weights: TensorType, fill: TensorType) -> TensorType:
        return self.product.infer(rules, TensorType(I32, x.shape), TensorType(I32, weights.shape))
