"""Matrix products."""

from strop.builder import GraphBuilder
from strop.formats.tflite.read.operators.layers import activated, biased, multiplied, plain, rearranged
from strop.formats.tflite.read.registry import Node, lowers
from strop.ir.graph import Value
from strop.ir.types import I8, I32, U8, is_integer

_SHUFFLED_TILES = {0: None, 1: (4, 16), 127: (16, 1)}  # rows and columns of the tiles that weights are stored in


def _unshuffled(b: GraphBuilder, weights: Value, tile: tuple[int, int]) -> Value:
    (rows, columns), stored = weights.shape, plain(b, weights)
    tiles = b.reshape(stored, [rows // tile[0], columns // tile[1], *tile])
    stored = b.reshape(b.transpose(tiles, [0, 2, 1, 3]), weights.shape)
    return b.reinterpret(stored ^ 0x80 if stored.dtype == U8 else stored, weights.quantization)  # stored as signed


@lowers("FULLY_CONNECTED")
def _fully_connected(b: GraphBuilder, n: Node) -> list[Value]:
    x, weights = n[0], n.ranked(1, 2)
    if tile := n.choice("weightsFormat", _SHUFFLED_TILES):
        weights = _unshuffled(b, weights, tile)
    weights = rearranged(b, weights, [1, 0])
    if not n.options["keepNumDims"]:
        x = b.reshape(x, [-1, weights.shape[0]])
    total = multiplied(b, x, weights, asymmetric=n.options["asymmetricQuantizeInputs"])
    workspaces = [b.full(t.shape, 0, t.dtype) for t in n.operator.outputs[1:]]  # of the kernel for shuffled weights
    return [activated(b, n, biased(b, total, n.optional(2), x, weights)), *workspaces]


@lowers("BATCH_MATMUL")
def _batch_matmul(b: GraphBuilder, n: Node) -> Value:
    def oriented(x: Value, adjoint: bool) -> Value:
        return rearranged(b, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if adjoint else x

    x, y = oriented(n.at_least(0, 2), n.options["adjointLhs"]), oriented(n.at_least(1, 2), n.options["adjointRhs"])
    if x.dtype == I8 and is_integer(y.dtype) and n.output.dtype == I32:
        left, right = (b.cast(plain(b, v), I32) - (v.quantization.zero_point if v.quantization else 0) for v in (x, y))
        return left @ right
    return multiplied(b, x, y, asymmetric=n.options["asymmetricQuantizeInputs"])
