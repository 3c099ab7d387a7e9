"""tanh, erf and gelu. In float32 they decide the speed of whole models, so each is one short fitted formula."""

import itertools
import math
from collections.abc import Sequence

from strop.backends.arithmetic.exponentials import exp, exp_of_nonpositive, expm1
from strop.backends.arithmetic.floats import absolute, clamp, polynomial, with_sign
from strop.backends.arithmetic.vectors import V
from strop.ir.types import F32, F64

# Minimax x P(x²) / Q(x²): the reach of the fit, P and Q. Relative errors are 1.3e-8 and 1.8e-8, before rounding.
_TANH = (
    8.5,
    (1, 0.13415861, 0.0035370805, 2.1299415e-05, 1.4333064e-08),
    (1, 0.46749187, 0.026034499, 0.00033537752, 8.171905e-07),
)
_ERF = (
    3.9,
    (1.1283792, 0.18915962, 0.052601714, 0.0037165442, 0.00028456372, 2.0704192e-06),
    (1, 0.5009713, 0.11360979, 0.0148709845, 0.001152053, 3.828449e-05),
)
# The normal distribution's tail is exp(−x² / 2) P(x) / Q(x), with a relative error of 6.4e-8 × (1 + x² / 2).
_TAIL = ((0.5, 0.34203285, 0.10815621, 0.014377497), (1, 1.4819477, 0.89876723, 0.2707216, 0.03605048))
_TAIL_END = {F32: 15, F64: 39}  # from there on it rounds to zero
_FRACTION_START, _FRACTION_TERMS = 2.5, 72  # of the tail's continued fraction, in float64
# erf(x) / (x exp(−x²)) in powers of x². No term is negative, so nothing cancels; erf(6) rounds to 1.
_ERF_SERIES = list(itertools.accumulate(range(3, 200, 2), lambda c, k: 2 * c / k, initial=2 / math.sqrt(math.pi)))


def _saturating(x: V, reach: float, numerator: Sequence[float], denominator: Sequence[float]) -> V:
    """Past its reach the formula grows in step with x, so the clamp makes it exactly ±1."""
    square = (x * x).minimum(reach**2)
    return clamp(x * polynomial(square, numerator) / polynomial(square, denominator), -1, 1)


def tanh(x: V) -> V:
    if x.dtype == F32:
        return _saturating(x, *_TANH)
    shrunk = expm1(absolute(x) * -2)
    return with_sign(shrunk / (shrunk + 2), x)


def erf(x: V) -> V:
    if x.dtype == F32:
        return _saturating(x, *_ERF)
    square = (x * x).minimum(36)
    return clamp(x * (polynomial(square, _ERF_SERIES) * exp(-square)), -1, 1)


def gelu(x: V) -> V:
    """x Φ(x), which is max(x, 0) − |x| Φ(−|x|). The tail Φ(−|x|) is computed as such, and not as a difference."""
    size = absolute(x).minimum(_TAIL_END[x.dtype])
    bell = exp_of_nonpositive(size * size * -0.5)
    if x.dtype == F32:
        return x.maximum(0) - size * polynomial(size, _TAIL[0]) / polynomial(size, _TAIL[1]) * bell
    fraction = size
    for k in range(_FRACTION_TERMS, 0, -1):
        fraction = size + k / fraction
    near, far = size * (1 - erf(size * math.sqrt(0.5))) * 0.5, size / (fraction * math.sqrt(2 * math.pi)) * bell
    return x.maximum(0) - (size < _FRACTION_START).select(near, far)
