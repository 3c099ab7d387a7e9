"""Matrix products, Einsum and determinants."""

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.einsum import einsum
from strop.formats.onnx.read.operators.elementwise import scaled
from strop.formats.onnx.read.registry import Node, operator
from strop.ir.dims import Dim
from strop.ir.graph import Value
from strop.ir.types import F64, is_float


def transposed(b: GraphBuilder, x: Value, when: object = True) -> Value:
    return b.move_axis(x, -1, -2) if when and x.rank > 1 else x


@operator("MatMul")
def matmul(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    return x @ y


@operator("Gemm")
def gemm(b: GraphBuilder, node: Node, x: Value, y: Value, c: Value | None = None) -> Value:
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    result = b.widened(transposed(b, x, node.get("transA"))) @ b.widened(transposed(b, y, node.get("transB")))
    if not is_float(x.dtype) and (alpha % 1 or beta % 1):
        result = b.cast(result, F64)
    result = scaled(result, alpha)
    return b.restore_type(result + scaled(b.cast(c, result.dtype), beta) if c and beta else result, x.dtype)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(b: GraphBuilder, node: Node, x: Value, y: Value) -> Value:
    x, y = (
        transposed(b, b.move_axis(v, 0, -2) if node.get(f"transBatch{side}") else v, node.get(f"trans{side}"))
        for v, side in ((x, "A"), (y, "B"))
    )
    return scaled(x @ y, node.get("alpha", 1.0))


@operator("Einsum")
def einstein_sum(b: GraphBuilder, node: Node, first: Value, *others: Value) -> Value:
    return einsum(b, node["equation"], [first, *others])


@operator("Det", ranks="2+")
def determinant(b: GraphBuilder, node: Node, x: Value) -> Value:
    """Gaussian elimination with partial pivoting."""
    *batch, size, columns = x.shape
    with b.rules() as rules:
        rules.equal(size, columns, "the sides of a matrix")
    row = b.iota(size)[:, None]

    def eliminate(k: Dim, matrix: Value, result: Value) -> Step:
        pivot = b.arg_reduce("max", b.where(row >= k, abs(b.narrow(matrix, -1, k, 1)), -1), -2, keep=True)
        top = b.gather_elements(matrix, b.expand(pivot, [*batch, 1, size]), -2)
        lead = b.narrow(top, -1, k, 1)

        def swapped(part: Value) -> Value:
            """Row k takes the pivot's place. It is not read again where it was."""
            return b.where(b.map("equal", row, pivot), b.narrow(part, -2, k, 1), part)

        factors = b.where(b.map("equal", lead, 0), 0, swapped(b.narrow(matrix, -1, k, 1)) / lead)
        return Step([swapped(matrix) - factors * top, result * b.where(b.map("equal", pivot, k), lead, -lead)])

    _, result = b.loop(eliminate, [b.cast(x, F64), b.full([*batch, 1, 1], 1, F64)], limit=size)
    return b.cast(b.reshape(result, batch), x.dtype)
