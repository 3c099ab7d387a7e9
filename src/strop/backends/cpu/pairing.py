"""Chooses the products that use Winograd's inner product, on CPUs whose adders would otherwise be idle.

x₁w₁ + x₂w₂ = (x₁ + w₂)(x₂ + w₁) − x₁x₂ − w₁w₂. The last two terms are summed once for a row and once for a column, so
two additions take the place of one multiplication. Integers stay exact. For floats, see `paired_packing.py`.
"""

from __future__ import annotations

import math

import numpy as np

from strop.backends.cpu.kernels.exact_winograd import IntoExactTiles
from strop.backends.cpu.paired_packing import LANES, WIDTH
from strop.backends.cpu.tied import is_tied
from strop.backends.cpu.tuning import has_one_layout
from strop.builder.narrow import narrow_constant
from strop.ir import dims
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import F32, I16, Array, integer_range
from strop.ops.linear import MatMul
from strop.ops.spatial import Conv
from strop.passes.engine import Rewriter, RuleSet
from strop.passes.ranges import range_of
from strop.schedule.products import Widen, is_depthwise

PAIRING = RuleSet()
_FEWEST_ROWS = 8
_SAMPLE = 96  # rows, and columns
_NEGLIGIBLE, _MOST_NEGLIGIBLE = 1 / 64, 0.08  # of the mean weight; the share of such weights


@record
class PairedMatMul(MatMul):
    name = "MatMul"


@record
class PairedConv(Conv):
    name = "Conv"


Paired = PairedMatMul | PairedConv


@PAIRING.on(Conv, MatMul)
def pair_terms(b: Rewriter, op: Conv | MatMul, x: Value, w: Value) -> Value | None:
    weights = (narrow_constant(w) or w).data
    if weights is None or (isinstance(op, Conv) and is_depthwise(op, w)) or not _pays(op, x, weights):
        return None
    if isinstance(x.op, Widen):
        suits = x.operands[0].dtype == I16 and _sums_fit(x, weights)
    else:
        matrices = weights.reshape(1, -1, weights.shape[-1]) if isinstance(op, Conv) else weights
        suits = x.dtype == F32 and not b.exact and _is_dense(matrices) and _is_moderate(weights) and not is_tied(b, w)
    if not suits:
        return None
    return b.verbatim(PairedConv(**op.attributes) if isinstance(op, Conv) else PairedMatMul(), x, w)


def _pays(op: Conv | MatMul, x: Value, weights: Array) -> bool:
    """Whether the multiplications that are saved outweigh copying each row, and correcting each result."""
    if isinstance(op, Conv):
        depth, columns = math.prod(weights.shape[:-1]), weights.shape[-1] // op.groups
        copies = math.prod(weights.shape[:-2]) > 1
        rows = dims.product([x.shape[0], *(w.count(size) for w, size in zip(op.windows, x.shape[1:], strict=False))])
    else:
        (depth, columns), copies = weights.shape[-2:], False
        rows = dims.product(x.shape[:-1]) if weights.ndim == 2 else x.shape[-2]
    # Cycles for a row, as measured on Zen 3.
    words, direct_step, paired_step = (depth, 0.5, 0.87) if x.dtype == F32 else (depth // 2, 0.7, 1.15)
    direct = words * -(-columns // LANES) * direct_step
    paired = words * (-(-columns // WIDTH) * paired_step + (0.55 if copies else 0.35)) + columns * 0.45 + 80
    one_layout = weights.ndim == 2 or isinstance(op, Conv)
    one_layout &= has_one_layout(4 * weights.size, is_filter=isinstance(op, Conv))
    return paired < 0.98 * direct and (one_layout or dims.typical(rows) >= _FEWEST_ROWS)


def _sums_fit(x: Value, weights: Array) -> bool:
    source = x.operands[0].op
    low, high = source.bounds if isinstance(source, IntoExactTiles) else range_of(x)
    least, most = integer_range(I16)
    return least < low + int(weights.min()) and high + int(weights.max()) <= most


def _is_moderate(weights: Array) -> bool:
    """Whether all are numbers that can be summed. It compares their bits, which is quick for 16-bit floats too."""
    largest = [weights.view(f"{kind}{weights.itemsize}").max() for kind in "iu"]  # of the positive and the negative
    return all(abs(float(bits.view(weights.dtype))) < 1e18 for bits in largest)


def _is_dense(matrices: Array) -> bool:
    """Whether every output draws on nearly every input, as in a trained layer.

    An input's rounding error reaches all outputs, even one whose weight for it is zero. That is no loss if they all
    depend on it anyway, but it would be in a filter bank, a selection or a matrix of separate blocks.
    """
    rows, columns = (np.linspace(0, size - 1, min(size, _SAMPLE)).astype(int) for size in matrices.shape[-2:])
    sizes = np.abs(matrices[..., rows[:, None], columns].astype(np.float64))
    for axis in (-2, -1):
        sizes /= np.maximum(sizes.mean(axis, keepdims=True), 1e-300)
    is_live = sizes.any(-1, keepdims=True) & sizes.any(-2, keepdims=True)
    return bool(np.count_nonzero(is_live & (sizes < _NEGLIGIBLE)) < _MOST_NEGLIGIBLE * np.count_nonzero(is_live))
