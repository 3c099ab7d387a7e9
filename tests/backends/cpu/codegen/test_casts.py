import functools
import itertools
import re

import numpy as np
import pytest

from strop.backends.arithmetic.functions import cast
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.targets import TARGETS
from strop.ir.types import F16, F32, F64, I8, I32, I64, U8, dtype_named, float_info, integer_range, is_float
from strop.ops.elementwise import Cast
from tests.backends.cpu.codegen import samples
from tests.backends.cpu.codegen.harness import DISTINCT, built, execute, lane_counts, mapped, name_of
from tests.campaigns import seeds

BF16 = dtype_named("bfloat16")
_SMALL = ["8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn"]
NARROW_FLOATS = [F16, BF16, *(dtype_named(f"float{name}") for name in _SMALL)]
NARROW_INTEGERS = [dtype_named(name) for name in ("int4", "uint4", "int2", "uint2")]
TYPES = [*samples.ARITHMETIC, *NARROW_FLOATS, *NARROW_INTEGERS]

ALL = [
    (source, dtype, saturate)
    for source, dtype in itertools.product(TYPES, TYPES)
    for saturate in (False, True)[: 1 + is_float(dtype)]
]
# Every conversion goes by way of these; a sample of the rest checks how they are joined.
BASIC = [(a, b, saturate) for i, (a, b, saturate) in enumerate(ALL) if F32 in (a, b) or a == F64 or i % 23 == 0]


def values_of_narrow(dtype):
    width = float_info(dtype).bits if is_float(dtype) else len(range(*integer_range(dtype))).bit_length()
    return samples.every_value(dtype, width)


def turning_points(dtype):
    """Each narrow float's values and the ties between them, and the limits of the integers."""
    points = [np.array([limit + step for t in samples.INTEGERS for limit in integer_range(t) for step in (-1.0, 0, 1)])]
    for narrow in NARROW_FLOATS:
        values = np.unique(abs(values_of_narrow(narrow).astype(F64)))
        values = values[np.isfinite(values)]
        values = np.append(values, 2 * values[-1] - values[-2])
        chosen = np.unique(np.r_[0:40, -40:0, 0 : len(values) : len(values) // 256 + 1] % (len(values) - 1))
        points += [values[chosen], (values[chosen] + values[chosen + 1]) / 2]
    return samples.with_neighbours(np.concatenate([*points, *(-x for x in points)]).astype(dtype))


@functools.cache
def values_of(dtype):
    if dtype not in samples.ARITHMETIC:
        return np.resize(values := values_of_narrow(dtype), max(len(values), 256))
    (x,) = samples.operands(dtype, 1, 1000)
    if not is_float(dtype):
        return x
    with np.errstate(all="ignore"):
        return np.concatenate([x, turning_points(dtype)])


def job(source, dtype, saturate, lanes):
    return mapped(lambda x: cast(x, dtype, saturate), [values_of(source)], dtype, lanes)


def complaint(source, dtype, saturate, got):
    x = values_of(source)
    with np.errstate(all="ignore"):
        wanted = Cast(dtype, saturate).evaluate(x)
        right = samples.bits_of(got) == samples.bits_of(wanted)
        if is_float(dtype):
            right |= np.isnan(got.astype(F64)) & np.isnan(wanted.astype(F64))
        title = f"{source.name} to {dtype.name}{', saturating' * saturate}"
        return [f"{title}: {x[i]} gives {got[i]}, not {wanted[i]}" for i in np.flatnonzero(~right)[:2]]


def check(target, casts, turn):
    counts = itertools.islice(itertools.cycle(lane_counts(target, F32)), turn, None)
    results = execute(target, [job(*conversion, next(counts)) for conversion in casts])
    found = [line for conversion, got in zip(casts, results, strict=True) for line in complaint(*conversion, got)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_casts_match_the_reference(target):
    check(target, BASIC, DISTINCT.index(target))


@pytest.mark.slow
@seeds(1, 4)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_all_casts_match_the_reference_at_every_lane_count(target, seed):
    """The seed decides which cast gets which of the four lane counts."""
    check(target, ALL, (seed + DISTINCT.index(target)) % 4)


@pytest.mark.slow
@pytest.mark.parametrize("target", [target for target in TARGETS.values() if target not in DISTINCT], ids=name_of)
def test_casts_import_nothing_on_other_targets(target):
    jobs = [job(*conversion, lanes) for conversion, lanes in zip(ALL, itertools.cycle(lane_counts(target, I64)))]
    assert "entry" in link(built(target, jobs)[0].object_code())[1]


@pytest.mark.parametrize("other", [F16, BF16, I32, I8, U8], ids=name_of)
def test_common_casts_stay_in_vectors(other):
    assembly = built(TARGETS["avx2"], [job(F32, other, False, 8), job(other, F32, False, 8)])[0].assembly()
    assert "ymm" in assembly and not re.search(r"cvt\w*(ss2|2ss)|vpextr|vpinsr", assembly)
