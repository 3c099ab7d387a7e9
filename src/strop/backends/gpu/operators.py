"""The operators that only this back end has."""

from dataclasses import dataclass

from strop.backends.convolutions import padded_apart
from strop.builder import GraphBuilder
from strop.ir.graph import Role, Value
from strop.ir.types import I32, U8, TensorType
from strop.ops.base import Composite, Rules
from strop.ops.linear import MatMul
from strop.ops.spatial import Conv


@dataclass(frozen=True)
class ByteProduct(Composite):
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

    def expand(self, b: GraphBuilder, x: Value, weights: Value, fill: Value) -> Value:
        """For one that ends up on the CPU, as in a loop."""
        product, x = padded_apart(b, self.product, x, fill) if isinstance(self.product, Conv) else (self.product, x)
        return b.add(product, b.cast(x, I32) - (128 if x.dtype == U8 else 0), b.cast(weights, I32))
