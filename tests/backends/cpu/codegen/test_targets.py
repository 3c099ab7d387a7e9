"""Each target's own instructions against their portable implementations, and against NumPy."""

import re
from dataclasses import fields

import numpy as np
import pytest

from strop.backends.arithmetic.functions import FUNCTIONS
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.target import PAIRS, Target
from strop.backends.cpu.targets import TARGETS, host_target
from strop.errors import InputError
from strop.ir.types import F32, F64, I8, I16, I32, I64, U8, integer_range
from tests.backends.cpu.codegen import samples
from tests.backends.cpu.codegen.harness import (
    EMULATED,
    NATIVE,
    RUNNABLE,
    Job,
    built,
    execute,
    lane_counts,
    mapped,
    name_of,
)

ROUNDS = 200


def twin_of(target):
    """The same description with plain instructions, on this machine."""
    description = {field.name: getattr(target, field.name) for field in fields(Target)}
    return Target(**{**description, "machine": NATIVE[0].machine})


def dot_case(target, dot):
    rng, lanes = np.random.default_rng(0), target.lanes(I32)

    def operand(dtype):
        low, high = integer_range(dtype)
        values = rng.integers(low, high + 1, (ROUNDS, lanes * 4 // dtype.itemsize))
        values[:50] = rng.choice([low, high], values[:50].shape)  # where a 16-bit sum would saturate
        return values.astype(dtype)

    def body(f, *pointers):
        for i in f.range(ROUNDS):
            *inputs, result = (p + i * target.lanes(p.dtype) + f.lane(target.lanes(p.dtype)) for p in pointers)
            result.store(f.target.add_dot(dot, *(x.load() for x in inputs)))

    sums, left, right = operand(I32), operand(dot.left), operand(dot.right)
    a, b = (x.astype(I64).reshape(-1, dot.rows, dot.depth) for x in (left, right))
    wanted = (sums + (a @ b.swapaxes(1, 2)).reshape(sums.shape)).astype(I32)
    return Job(body, [sums, left, right, np.zeros_like(sums)]), wanted


@pytest.mark.parametrize("target", TARGETS.values(), ids=name_of)
def test_dot_products_are_exact(target):
    jobs, wanted = zip(*(dot_case(target, dot) for dot in {target.dot, PAIRS}), strict=True)
    for runner in [twin_of(target), *[target] * (target in RUNNABLE)]:
        np.testing.assert_array_equal(execute(runner, jobs), wanted)


@pytest.mark.parametrize(
    ("name", "own", "pairs"),
    [
        ("avx512-vnni", "vpdpbusd.*zmm", "vpdpwssd.*zmm|vpmaddwd.*zmm"),
        ("avx512", "vpmaddwd.*zmm", "vpmaddwd.*zmm"),
        ("avx-vnni", r"\{vex\}\s+vpdpbusd.*ymm", r"\{vex\}\s+vpdpwssd.*ymm|vpmaddwd.*ymm"),
        ("avx2", "vpmaddwd.*ymm", "vpmaddwd.*ymm"),
        ("sse2", "pmaddwd", "pmaddwd"),
        ("neon-i8mm", "smmla", "smull"),
        ("neon-dotprod", "sdot", "smull"),
    ],
)
def test_dot_products_use_their_instruction(name, own, pairs):
    target = TARGETS[name]
    for dot, pattern in ((target.dot, own), (PAIRS, pairs)):
        module = built(target, [dot_case(target, dot)[0]])[0]
        assert re.search(pattern, module.assembly()) and "entry" in link(module.object_code())[1]


@pytest.fixture(params=[*RUNNABLE, twin_of(NATIVE[0])], ids=[*map(name_of, RUNNABLE), "portable"])
def target(request):
    return request.param


def test_nearest_integer_sends_ties_to_even(target):
    x = np.random.default_rng(0).uniform(-(2**22) + 1, 2**22 - 1, 500)
    x = samples.with_neighbours(np.concatenate([x, np.arange(-99, 100, 2) / 2, [1e-20]]).astype(F32))
    for got in execute(target, [mapped(target.nearest_integer, [x], I32, n) for n in lane_counts(target, F32)]):
        np.testing.assert_array_equal(got, np.rint(x))


@pytest.mark.parametrize("dtype", [I8, U8, I16], ids=name_of)
def test_narrowing_saturates(target, dtype):
    (x,) = samples.operands(I32, 1)
    jobs = [mapped(lambda v: target.narrowed(v, dtype), [x], dtype, n) for n in lane_counts(target, I32)]
    for got in execute(target, jobs):
        np.testing.assert_array_equal(got, np.clip(x, *integer_range(dtype)))


@pytest.mark.parametrize("dtype", [F32, F64], ids=name_of)
def test_extremes_keep_nan(target, dtype):
    a, b = samples.operands(dtype, 2, 100)
    cases = [(w, quick, n) for w in ("min", "max") for quick in (False, True) for n in lane_counts(target, dtype)]
    jobs = [mapped(lambda x, y, w=w, q=quick: target.extreme(w, x, y, q), [a, b], dtype, n) for w, quick, n in cases]
    for (which, quick, _), got in zip(cases, execute(target, jobs), strict=True):
        promised = np.isnan(a) | ~np.isnan(b) | (not quick)
        np.testing.assert_array_equal(got[promised], getattr(np, f"{which}imum")(a, b)[promised])


def test_subnormals_are_flushed_on_request_and_the_callers_mode_returns(target):
    tiny = np.finfo(F32).tiny
    a, b = np.array([tiny, tiny / 4, 3], F32), np.array([0.5, 1e10, 2], F32)
    product = mapped(FUNCTIONS["mul"], [a, b], F32, 1)

    def flushing(f, *pointers):
        target.machine.set_mode(f, flush=True)
        product.body(f, *pointers)

    kept, zeros = execute(target, [product, product._replace(body=flushing)])
    np.testing.assert_array_equal([kept, zeros], [a * b, [0, 0, 6]])
    assert (a * b).all()


@pytest.mark.parametrize("target", EMULATED, ids=name_of)
def test_our_linker_agrees_with_the_systems(target):
    """Constants of every width, calls, and an image of several pages: every Arm relocation."""
    jobs = [
        mapped(FUNCTIONS[name], samples.operands(dtype, 1, 100), dtype, lanes)
        for name in ("erf", "sin", "log")
        for dtype in (F32, F64)
        for lanes in (1, 2, 7)
    ]
    jobs.append(mapped(lambda x: x + x.f.constants(range(8), I8), samples.operands(I8, 1), I8, 8))
    assert len(link(built(target, jobs)[0].object_code())[0]) > 2 * 4096
    for ours, theirs in zip(execute(target, jobs), execute(target, jobs, system_linker=True), strict=True):
        assert ours.any() and ours.tobytes() == theirs.tobytes()


def test_a_library_call_does_not_link():
    job = mapped(lambda x: x.intrinsic("sin"), [np.zeros(4, F32)], F32, 1)
    with pytest.raises(AssertionError, match="must not import sinf"):
        link(built(NATIVE[0], [job])[0].object_code())


def test_a_target_that_cannot_run_is_refused_by_name():
    with pytest.raises(InputError, match="no target 'vax'"):
        host_target("vax")
    foreign = next(name for name, target in TARGETS.items() if target not in NATIVE)
    with pytest.raises(InputError, match=f"cannot run the target '{foreign}'"):
        host_target(foreign)
