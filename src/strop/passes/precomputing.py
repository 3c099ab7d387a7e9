"""Does the work on constants that the builder left undone because its result is large, so that no run repeats it.

A table of sines is computed here. A mask that only compares positions is not: a kernel computes it quicker than it
could read it.
"""

import math
from collections.abc import Sequence

from strop.builder.narrow import narrow_constant
from strop.builder.replay import Replayer
from strop.errors import InputError
from strop.ir.graph import Graph, Node, Role, Value
from strop.ir.types import Array
from strop.ops.base import Op, ints
from strop.ops.control import If, Loop
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.interpreter import compute
from strop.ops.linear import MatMul
from strop.ops.movement import Pad, View
from strop.ops.quantized import Dequantize
from strop.ops.sizes import Iota
from strop.ops.spatial import Conv, ConvTranspose

_CHEAP_FUNCTIONS = {"add", "sub", "mul", "neg", "min", "max", "equal", "less", "less_equal", "not", "and", "or"}
# A small file must not ask for any amount of work at load. It may have this much, and more for each byte of constants.
_MOST_BYTES, _BYTES_PER_BYTE = 1 << 30, 16


def precomputed(graph: Graph) -> Graph:
    if not any(_is_constant_work(node, set()) for node in graph.walk()):
        return graph
    constants = {x: x.data.nbytes for node in graph.walk() for x in node.inputs if x.data is not None}
    return _Precomputer(graph, _MOST_BYTES + _BYTES_PER_BYTE * sum(constants.values())).run().closed()


def _is_constant_work(node: Node, pending: set[Value]) -> bool:
    """Weights that a product decodes as it goes do not count."""
    if node.op.role is Role.CONTROL or not all(x.data is not None or x in pending for x in node.inputs):
        return False
    stays_packed = isinstance(node.op, Dequantize) and node.inputs[0].data is not None
    return not (stays_packed or node.symbols or narrow_constant(node.outputs[0]))


def _is_cheap(op: object) -> bool:
    return isinstance(op, View | Pad | Iota | Cast | Where) or (isinstance(op, Map) and op.function in _CHEAP_FUNCTIONS)


def _read_whole(node: Node) -> Sequence[int]:
    """The positions of the operands that are better constants: weights are packed, and a subgraph may hold weights."""
    if isinstance(node.op, If | Loop):
        return range(1 + (node.op.carried if isinstance(node.op, Loop) else 0), len(node.inputs))
    return [1] if isinstance(node.op, MatMul | Conv | ConvTranspose) else []


class _TooMuch(Exception):
    pass


class _Precomputer(Replayer):
    def __init__(self, graph: Graph, allowed_bytes: int) -> None:
        super().__init__(graph)
        self._left = [allowed_bytes]  # shared with the subgraphs
        self._pending: set[Value] = set()  # the values that follow from constants, and are not computed yet
        self._computed: dict[Value, Value] = {}

    def new_constant(self, old: Value) -> Value:
        return old

    def replay(self, node: Node, inputs: tuple[Value, ...]) -> Sequence[Value]:
        whole = _read_whole(node)
        results = self.copied(node, [self._constant(x) if i in whole else x for i, x in enumerate(inputs)])
        if not _is_constant_work(self.nodes[-1], self._pending):
            return results
        self._pending.update(results)
        return results if _is_cheap(node.op) else [self._constant(x) for x in results]

    def _constant(self, x: Value) -> Value:
        """A pending value's elements. An error among them is left to the run, which may never come this way."""
        if x in self._pending and x not in self._computed:
            try:
                self._computed[x] = self.constant(self._array(x, {}), quantization=x.quantization)
            except (InputError, _TooMuch, RecursionError):
                self._pending.discard(x)
        return self._computed.get(x, x)

    def _array(self, x: Value, done: dict[Value, Array]) -> Array:
        if (data := self._computed.get(x, x).data) is not None:
            return data
        if x not in done:
            assert x.node
            op = x.op
            assert isinstance(op, Op)
            arrays = [self._array(operand, done) for operand in x.operands]
            self._left[0] -= x.dtype.itemsize * op.folding_cost(math.prod(ints(x.shape)), *arrays)
            if self._left[0] < 0:
                raise _TooMuch
            done.update(zip(x.node.outputs, compute(op, arrays, [y.type for y in x.node.outputs]), strict=True))
        return done[x]
