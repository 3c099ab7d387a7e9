"""A table of embeddings that is also a product's weights is read in the product's layout.

The weight store keeps equal bytes once, so a language model with tied embeddings then holds them once.
"""

import numpy as np

from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.tuning import shared_float_layout
from strop.builder.narrow import narrow_constant
from strop.ir.graph import Value
from strop.ir.types import I32, Array, is_float
from strop.ops.indexing import Gather
from strop.ops.linear import MatMul
from strop.passes.engine import Rewriter
from strop.schedule.constants import narrowed, of_weights

_SMALLEST = 1 << 18  # elements


def rows_from_panels(b: Rewriter, op: Gather, table: Value, indices: Value, target: Target) -> Value | None:
    data = table.data
    if data is None or op.axis or data.ndim != 2 or data.size < _SMALLEST or not is_float(data.dtype):
        return None
    weights = (node.inputs[1] for node in b.old.nodes if isinstance(node.op, MatMul))
    if data.itemsize > 4 or not any(_is_transpose((narrow_constant(x) or x).data, data) for x in weights):
        return None
    width, dtype = shared_float_layout(target, of_weights(table).narrowest)
    padded = np.pad(data, [(0, -len(data) % width), (0, 0)]) if len(data) % width else data
    panels = narrowed(padded, dtype).reshape(-1, width, data.shape[1]).swapaxes(1, 2)
    rows = b.verbatim(op, b.constant(np.arange(len(data), dtype=I32)), indices)  # which checks the indices
    lanes = b.expand(b.reshape(rows % width, [*rows.shape, 1, 1]), [*rows.shape, data.shape[1], 1])
    chosen = b.gather_elements(b.gather(b.constant(panels), rows // width), lanes, -1)
    return b.cast(b.squeeze(chosen, [-1]), table.dtype)


def is_tied(b: Rewriter, weights: Value) -> bool:
    """Whether `rows_from_panels` has made a look-up read these weights."""
    data = (narrow_constant(weights) or weights).data
    if data is None or data.ndim != 2 or data.size < _SMALLEST:
        return False
    tables = (node.inputs[0].data for node in b.old.nodes if isinstance(node.op, Gather))
    return any(table is not None and table.ndim == 3 and _holds_panels(table, data) for table in tables)


def _holds_panels(table: Array, weights: Array) -> bool:
    count, _, width = table.shape
    return count == -(-weights.shape[1] // width) and np.array_equal(table[0], weights[:, :width])


def _is_transpose(weights: Array | None, table: Array) -> bool:
    if weights is None or (weights.shape[::-1], weights.dtype) != (table.shape, table.dtype):
        return False
    return weights.T.__array_interface__ == table.__array_interface__ or np.array_equal(weights.T, table)
