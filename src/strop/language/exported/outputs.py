"""Computes an exported decoder's output layer only for the tokens whose logits are wanted."""

from strop.builder import GraphBuilder
from strop.ir.dims import known
from strop.ir.graph import Value
from strop.ops.decoding import BlockMatMul
from strop.ops.elementwise import Cast, Map
from strop.ops.linear import MatMul
from strop.ops.movement import Reshape


def wanted_rows(b: GraphBuilder, x: Value, wanted: Value, depth: int = 16) -> Value:
    """Those rows of x, as a matrix. They are chosen before the last product, if only steps on each row follow it."""
    op, operands = x.op, x.operands
    if isinstance(op, MatMul | BlockMatMul) and operands[1].rank == 2:
        return b.add(op, wanted_rows(b, operands[0], wanted, 0), operands[1])
    if depth and isinstance(op, Reshape) and operands[0].shape[-1:] == x.shape[-1:]:
        return wanted_rows(b, operands[0], wanted, depth - 1)
    if depth and isinstance(op, Map | Cast):
        varying = [y for y in operands if y.shape == x.shape]
        alike = [y for y in operands if known(y.shape) is not None and set(y.shape[:-1]) <= {1} and y not in varying]
        if len(varying) == 1 and len(alike) == len(operands) - 1:  # a bias, a scale or a cap
            rows = wanted_rows(b, varying[0], wanted, depth - 1)
            return b.add(op, *(b.reshape(y, y.shape[-1:]) if y in alike else rows for y in operands))
    return b.gather(b.reshape(x, [-1, x.shape[-1]]), wanted)
