"""The operators of a language model's decoder: products with weights in blocks, and attention to a shared cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from strop.errors import InputError
from strop.ir.dims import Dim, Shape
from strop.ir.graph import Role, Value
from strop.ir.pages import PAGE
from strop.ir.records import record
from strop.ir.types import F16, F32, F64, I32, U8, U16, Array, Quantization, TensorType, dtype_named
from strop.ops.base import Composite, Op, Rules
from strop.ops.blocks import ALL_FORMATS, GROUP

if TYPE_CHECKING:
    from strop.builder import GraphBuilder

LEAST_PEAK = 1e-35  # of a group of activations: 127 over anything less might overflow
NO_SUCH_ROW = "the table has no such row"


def _columns(rules: Rules, format_: str, weights: TensorType) -> Dim:
    block = ALL_FORMATS[format_]
    suits = weights.dtype == U8 and weights.rank == 2 and weights.shape[1] % block.bytes == 0
    rules.require(suits, f"{weights} is no matrix of {format_} blocks")
    return weights.shape[1] // block.bytes * block.elements


def _real_matrix(b: GraphBuilder, format_: str, weights: Value) -> Value:
    """A dequantized constant, if a quantized type can hold the format. Else a constant of floats."""
    block, data = ALL_FORMATS[format_], b.array(weights)
    if block.has_minimum or block.has_sub_scales or block.levels:
        return b.constant(block.dequantize(data))
    fields, highest = block.fields(data.reshape(-1, block.bytes)), 2**block.bits - 1
    negative = fields.scale < 0  # which TFLite does not allow, so those blocks count from the other end
    codes = np.where(negative, highest - fields.codes, fields.codes).reshape(len(data), -1)
    zeros = np.where(negative, highest - block.zero, block.zero).astype(I32).reshape(len(data), -1)
    quantization = Quantization(np.abs(fields.scale).astype(F32).reshape(zeros.shape), zeros, 1, block.elements)
    stored = codes.view(dtype_named("uint4")) if block.bits == 4 else codes
    return b.dequantize(b.constant(stored, quantization=quantization))


@record
class BlockMatMul(Composite):
    """x times the transpose of a constant matrix in a block format. Each group of x is first rounded to 8 bits.

    Back ends keep it. Its expansion, for formats that have no such operator, does without the rounding.
    """

    format: str
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, x: TensorType, weights: TensorType) -> TensorType:
        rules.require(x.dtype == F32 and x.rank == 2, f"the input must be a float32 matrix, got {x}")
        rules.equal(x.shape[1], _columns(rules, self.format, weights), "the widths of the input and of the weights")
        return x.with_shape((x.shape[0], weights.shape[0]))

    def evaluate(self, x: Array, weights: Array) -> Array:
        groups = x.reshape(-1, GROUP)
        peaks = np.abs(groups).max(1, keepdims=True)
        rounded = np.rint(groups * (127 / np.maximum(peaks, LEAST_PEAK))) * (peaks / 127)
        result: Array = rounded.reshape(x.shape) @ ALL_FORMATS[self.format].dequantize(weights).T
        return result

    def working_axes(self, shape: Shape) -> Sequence[int]:
        return (1,)

    def expand(self, b: GraphBuilder, x: Value, weights: Value) -> Value:
        return x @ b.transpose(_real_matrix(b, self.format, weights), [1, 0])


@record
class BlockRows(Composite):
    """Rows of a constant matrix in a block format. Inputs: their numbers, and the matrix."""

    format: str
    role = Role.ANCHOR
    rereads = True

    def infer(self, rules: Rules, numbers: TensorType, weights: TensorType) -> TensorType:
        rules.require(numbers.dtype == I32 and numbers.rank == 1, f"the rows must be an int32 vector, got {numbers}")
        return TensorType(F32, (numbers.shape[0], _columns(rules, self.format, weights)))

    def evaluate(self, numbers: Array, weights: Array) -> Array:
        if ((numbers < 0) | (numbers >= len(weights))).any():
            raise InputError(NO_SUCH_ROW)
        return ALL_FORMATS[self.format].dequantize(weights[numbers])

    def expand(self, b: GraphBuilder, numbers: Value, weights: Value) -> Value:
        return b.gather(_real_matrix(b, self.format, weights), numbers)


@record
class CachedAttention(Op):
    """Causal attention of several sequences, whose keys and values lie anywhere in one cache.

    | input | shape | meaning |
    |---|---|---|
    | q | [sequences, tokens, heads, size] | |
    | keys, values | [cache, key heads, PAGE, size] | float32, or uint16 that holds float16's bits |
    | pages | [sequences, length] | which of the cache's pages each sequence has, in order |
    | starts | [sequences] | the position of a sequence's first query |

    A page or a position that is out of range counts as the nearest one that is not.
    """

    scale: float
    window: int | None = None  # how many tokens a token sees, with itself
    role = Role.ANCHOR
    rereads = True

    def infer(
        self, rules: Rules, q: TensorType, keys: TensorType, values: TensorType, pages: TensorType, starts: TensorType
    ) -> TensorType:
        rules.require(
            [x.rank for x in (q, keys, values, pages, starts)] == [4, 4, 4, 2, 1], "an input has a wrong rank"
        )
        rules.require(q.dtype == F32 and pages.dtype == starts.dtype == I32, "an input has a wrong type")
        rules.require(rules.same_dtype(keys, values) in (F32, U16), f"a cache cannot be {keys}")
        rules.require(
            (PAGE, q.shape[3]) == keys.shape[2:] and q.shape[2] % keys.shape[1] == 0, f"{q} does not suit {keys}"
        )
        for pair in (*zip(keys.shape, values.shape, strict=True), *((q.shape[0], x.shape[0]) for x in (pages, starts))):
            rules.equal(*pair, "the sizes of the queries, the cache and the pages")
        rules.at_least(keys.shape[0], 1, "the size of the cache")
        rules.at_least(pages.shape[1] * PAGE, q.shape[1], "the room in the pages")
        return q

    def evaluate(self, q: Array, keys: Array, values: Array, pages: Array, starts: Array) -> Array:
        result, tokens, group = np.empty_like(q), q.shape[1], q.shape[2] // keys.shape[1]
        for i, start in enumerate(starts.clip(0, pages.shape[1] * PAGE - tokens)):
            taken = (
                np.concatenate(x.take(pages[i], 0, mode="clip").swapaxes(1, 2))[: start + tokens]
                for x in (keys, values)
            )
            k, v = (np.repeat((x.view(F16) if x.dtype == U16 else x).astype(F64), group, 1) for x in taken)
            behind = start + np.arange(tokens)[:, None] - np.arange(start + tokens)
            seen = (behind >= 0) & (behind < (self.window or np.inf))
            scores = np.where(seen, np.einsum("qhd,khd->hqk", q[i], k) * self.scale, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
            result[i] = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        return result
