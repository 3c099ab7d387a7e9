import functools
import itertools
import math

import numpy as np
import pytest

from strop.backends.arithmetic.functions import FUNCTIONS, exp_of_nonpositive
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.targets import TARGETS
from strop.ir.types import BOOL, F32, F64, I32, category, is_float, is_integer
from strop.ops import elementwise
from tests.backends.cpu.codegen import samples
from tests.backends.cpu.codegen.harness import DISTINCT, NATIVE, RUNNABLE, built, execute, lane_counts, mapped, name_of

# The largest error in units of the last place, against the reference in float64. What is not named is exact.
ULPS = {
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "sin", "cos"], 3),
    **dict.fromkeys(["tan", "asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"], 5),
    **dict.fromkeys(["sinh", "cosh", "tanh", "erf", "sigmoid", "pow"], 8),
}
ULPS_IN_FLOAT64 = {"erf": 16, "pow": 32}
GELU_ERROR = {F32: 4e-7, F64: 2e-14}  # relative, and times 1 + x² / 2, as the last bit of x moves the result so
DIVISIONS = {"div", "floor_div", "rem", "mod"}


def names_for(dtype):
    return [name for name, function in elementwise.FUNCTIONS.items() if category(dtype) in function.accepts]


def reference(name, *inputs):
    inexact = is_float(inputs[0].dtype) and (name in ULPS or name == "gelu")
    with np.errstate(all="ignore"):
        return np.asarray(elementwise.Map(name).evaluate(*(x.astype(F64) if inexact else x for x in inputs)))


@functools.cache
def case(name, dtype):
    inputs = samples.operands(dtype, elementwise.FUNCTIONS[name].arity)
    if name in DIVISIONS and is_integer(dtype):
        inputs = [x[inputs[1] != 0] for x in inputs]
    return inputs, reference(name, *inputs)


def job(name, inputs, lanes):
    return mapped(FUNCTIONS[name], inputs, BOOL if elementwise.FUNCTIONS[name].predicate else inputs[0].dtype, lanes)


def mistakes(name, inputs, got, exact):
    if not is_float(got.dtype):
        return got != exact
    info, wanted = np.finfo(got.dtype), exact.astype(got.dtype)
    same = (got == wanted) & ((np.signbit(got) == np.signbit(wanted)) | (name in ("min", "max", "gelu")))
    same |= np.isnan(got) & np.isnan(wanted)
    if name == "gelu":  # at −∞ the reference multiplies ∞ by 0
        room = GELU_ERROR[got.dtype] * (1 + np.clip(inputs[0], -40, 0) ** 2 / 2) * abs(exact)
        close = abs(got - exact) <= room + 2 * info.smallest_subnormal
        return np.where(inputs[0] == -np.inf, got != 0, ~same & ~(close & np.isfinite(wanted)))
    ulps = ULPS_IN_FLOAT64[name] if got.dtype == F64 and name in ULPS_IN_FLOAT64 else ULPS.get(name, 0)
    step = np.spacing(np.minimum(abs(wanted), info.max * 0.75))  # the largest float's own step overflows
    close = (abs(got - exact) <= ulps * step.astype(F64)) & (abs(exact) > 0) & (ulps > 0)
    return ~(same | close)


def complaint(name, inputs, got, exact=None):
    exact = reference(name, *inputs) if exact is None else exact
    with np.errstate(all="ignore"):
        wrong = np.flatnonzero(mistakes(name, inputs, got, exact))
    return [f"{name}{tuple(x[i].item() for x in inputs)} is {got[i]}, not {exact[i]}" for i in wrong[:3]]


def check(target, dtype, lanes_of, **options):
    names = names_for(dtype)
    results = execute(target, [job(name, case(name, dtype)[0], lanes_of(name)) for name in names], **options)
    found = [
        line
        for name, got in zip(names, results, strict=True)
        for line in complaint(name, case(name, dtype)[0], got, case(name, dtype)[1])
    ]
    assert not found, "\n".join(found)


def test_every_function_of_the_graph_is_generated():
    assert FUNCTIONS.keys() == elementwise.FUNCTIONS.keys()


@pytest.mark.parametrize("dtype", samples.ARITHMETIC, ids=name_of)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_functions_match_the_reference(target, dtype):
    turn = DISTINCT.index(target) + samples.ARITHMETIC.index(dtype)
    counts = lane_counts(target, dtype if dtype.itemsize > 4 else F32)
    check(target, dtype, lambda name: counts[(turn + names_for(dtype).index(name)) % len(counts)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", samples.ARITHMETIC, ids=name_of)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_functions_match_the_reference_at_every_lane_count(target, dtype):
    for lanes in lane_counts(target, dtype):
        check(target, dtype, lambda _, lanes=lanes: lanes, system_linker=True)


@pytest.mark.parametrize(
    "dtype",
    [dtype if dtype == F32 else pytest.param(dtype, marks=pytest.mark.slow) for dtype in samples.ARITHMETIC],
    ids=name_of,
)
@pytest.mark.parametrize("target", [target for target in TARGETS.values() if target not in DISTINCT], ids=name_of)
def test_functions_import_nothing_on_other_targets(target, dtype):
    counts = lane_counts(target, dtype)[: 1 if dtype == F32 else None]
    jobs = [job(name, case(name, dtype)[0], lanes) for name in names_for(dtype) for lanes in counts]
    assert "entry" in link(built(target, jobs)[0].object_code())[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exp", "log", "sigmoid", "tanh", "erf", "gelu", "sin"])
@pytest.mark.parametrize("target", NATIVE, ids=name_of)
def test_hot_functions_over_a_dense_sweep(target, name):
    x = np.arange(*samples.bits_of(np.array([2.0**-14, 128], F32)), 101, dtype=np.uint32).view(F32)
    inputs = [np.concatenate([x, -x])]
    assert not complaint(name, inputs, *execute(target, [job(name, inputs, target.lanes(F32))]))


@pytest.mark.parametrize("dtype", [F32, F64], ids=name_of)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_hard_arguments(target, dtype):
    rng, count = np.random.default_rng(0), 4000
    base = np.concatenate([rng.uniform(0.5, 2, count), 1 + 10 ** rng.uniform(-6, -1, count)]).astype(dtype)
    exponent = rng.uniform(-1, 1, 2 * count) * math.log(np.finfo(dtype).max) / np.log(base.astype(F64))
    near_zeros = (np.rint(2 ** rng.uniform(0, 100, count)) * (math.pi / 2)).astype(dtype)
    cases = {"pow": [base, exponent.astype(dtype)], "sin": [near_zeros], "cos": [near_zeros]}
    results = execute(target, [job(name, inputs, 4) for name, inputs in cases.items()])
    for (name, inputs), got in zip(cases.items(), results, strict=True):
        assert not complaint(name, inputs, got)


@pytest.mark.parametrize("dtype", [F32, F64], ids=name_of)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_tails_are_exact_or_bounded(target, dtype):
    far = np.geomspace(40, np.finfo(dtype).max / 2, 200).astype(dtype)
    x = np.concatenate([far, -far])
    tanh, erf, gelu, sigmoid, sin, cos = execute(
        target, [job(name, [x], 4) for name in ("tanh", "erf", "gelu", "sigmoid", "sin", "cos")]
    )
    np.testing.assert_array_equal([tanh, erf, gelu], [np.sign(x), np.sign(x), np.maximum(x, 0)])
    np.testing.assert_array_equal(sigmoid[x > 0], 1)
    np.testing.assert_allclose(sin**2 + cos**2, 1, atol=1e-6)


@pytest.mark.parametrize("dtype", [F32, F64], ids=name_of)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_exp_of_nonpositive(target, dtype):
    x = -abs(samples.operands(dtype, 1)[0])
    (got,) = execute(target, [mapped(exp_of_nonpositive, [x], dtype, target.lanes(dtype))])
    info = np.finfo(dtype)
    np.testing.assert_allclose(got, np.exp(x.astype(F64)), rtol=6 * info.eps, atol=info.smallest_subnormal)
    assert set(got[x == 0]) == {1} and set(got[x < -1000]) == {0}


@pytest.mark.parametrize("dtype", [*samples.INTEGERS[::2], F32, F64], ids=name_of)
def test_constant_second_operands(dtype):
    """These take shorter ways. The constant is a scalar, as a fused loop would give it."""
    (x,) = samples.operands(dtype, 1)
    if is_float(dtype):
        cases = [("pow", y) for y in (-1, -0.5, 0, 0.5, 1, 2, 3, 4, 5, 2.5)]
    else:
        cases = [(name, y) for name in [*sorted(DIVISIONS), "pow", "shift_right"] for y in (-1, 1, 7, 64)]
        cases = [(name, y) for name, y in cases if y > 0 or dtype.kind == "i"]
    jobs = [
        mapped(lambda a, name=name, y=y: FUNCTIONS[name](a, a.f.constant(y, dtype)), [x], dtype, 4) for name, y in cases
    ]
    for (name, y), got in zip(cases, execute(RUNNABLE[0], jobs), strict=True):
        assert not complaint(name, [x, np.full_like(x, y)], got)


@pytest.mark.parametrize("dtype", [BOOL, I32, F32], ids=name_of)
def test_a_scalar_operand_broadcasts_from_either_side(dtype):
    def with_scalar(name, side):
        return lambda *vectors: FUNCTIONS[name](*(v[0] if i == side else v for i, v in enumerate(vectors)))

    cases, jobs = [], []
    for name, side in itertools.product(names_for(dtype), (0, 1)):
        if (function := elementwise.FUNCTIONS[name]).arity == 2:
            inputs = [x[-400:] if i != side else x[-400::4].repeat(4) for i, x in enumerate(case(name, dtype)[0])]
            cases.append((name, inputs))
            jobs.append(mapped(with_scalar(name, side), inputs, BOOL if function.predicate else dtype, 4))
    for (name, inputs), got in zip(cases, execute(RUNNABLE[0], jobs), strict=True):
        assert not complaint(name, inputs, got)
