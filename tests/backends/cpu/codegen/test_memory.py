"""Loads and stores: contiguous, strided, gathered and masked."""

import itertools

import numpy as np
import pytest

from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.codegen.memory import stack_array
from strop.backends.cpu.targets import TARGETS
from strop.ir import dims
from strop.ir.types import BOOL, F16, F32, F64, I8, I16, I32, I64
from tests.backends.cpu.codegen.harness import DISTINCT, Job, built, execute, name_of

SIZE, MIDDLE = 400, 200
TYPES = [BOOL, I8, F16, F32, F64]
STRIDES = [1, 0, -1, 2, 3, -4, 7]


def data(dtype):
    values = np.random.default_rng(0).integers(1, 100, SIZE)
    return values % 3 > 0 if dtype == BOOL else values.astype(dtype)


def strided_load(dtype, lanes, stride, symbolic, count):
    """Only the first `count` lanes are loaded, unless it is None."""

    def body(f, source, numbers, result):
        lane = f.lane(lanes)
        mask = None if count is None else f.holds(f.bind(numbers[1]) - 1 - lane)
        result[lane] = (source + MIDDLE + lane * (f.bind(numbers[0]) if symbolic else stride)).load(mask)

    wanted = data(dtype)[MIDDLE + np.arange(lanes) * stride]
    wanted[lanes if count is None else max(count, 0) :] = 0
    return Job(body, [data(dtype), np.array([stride, count or 0], I64), np.ones(lanes, dtype)]), wanted


def strided_loads(dtype):
    for turn, (stride, symbolic) in enumerate(itertools.product(STRIDES, (False, True))):
        lanes = [8, 5, 1, 19, 4][turn % 5]
        for count in [None, *([-(2**40), 0, 3, 2**40] if stride == 1 else [3] if stride else [])]:
            yield strided_load(dtype, lanes, stride, symbolic, count)


def check(target, cases):
    jobs, wanted = zip(*cases, strict=True)
    for number, (got, right) in enumerate(zip(execute(target, jobs), wanted, strict=True)):
        np.testing.assert_array_equal(got, right, err_msg=f"case {number}")


@pytest.mark.parametrize("dtype", TYPES, ids=name_of)
@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_strided_and_masked_loads(target, dtype):
    check(target, strided_loads(dtype))


@pytest.mark.parametrize("target", [target for target in TARGETS.values() if target not in DISTINCT], ids=name_of)
def test_loads_import_nothing_on_other_targets(target):
    jobs = [job for dtype in (I8, F32) for job, _ in strided_loads(dtype)]
    assert "entry" in link(built(target, jobs)[0].object_code())[1]


@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_gathers_never_touch_masked_lanes(target):
    def case(dtype, lanes):
        def body(f, source, indices, result):
            index = f.bind(indices[f.lane(lanes)])
            result[f.lane(lanes)] = (source + index).load(f.holds(index, SIZE - 1 - index))

        indices = np.resize([SIZE - 1, 2**50, 0, -(2**50), 17, -1, SIZE], lanes)
        wanted = np.where((indices >= 0) & (indices < SIZE), data(dtype)[indices % SIZE], 0)
        return Job(body, [data(dtype), indices.astype(I64), np.ones(lanes, dtype)]), wanted

    check(target, [case(dtype, lanes) for dtype in TYPES for lanes in (1, 7, 8)])


@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_uneven_offsets_and_strided_stores(target):
    def case(offset, stride, lanes=6):
        def body(f, source, result):
            result[MIDDLE + f.lane(lanes) * stride] = source[offset(f.lane(lanes))]

        wanted = np.zeros(SIZE, I16)
        wanted[MIDDLE + np.arange(lanes) * stride] = data(I16)[[offset(i) for i in range(lanes)]]
        return Job(body, [data(I16), np.zeros(SIZE, I16)]), wanted

    offsets = [lambda i: i // 2, lambda i: i * i, lambda i: (i + 1) % 4 * 9, lambda i: dims.clamp(i - 2, 0, 2)]
    check(target, [case(offset, stride) for offset in offsets for stride in (1, -1, 3)])


@pytest.mark.parametrize("target", DISTINCT, ids=name_of)
def test_stack_arrays_pointer_casts_and_atomics(target):
    def body(f, source, result):
        scratch = stack_array(f, I32, 16)
        scratch[f.lane(16)] = source[f.lane(16)]
        source.prefetch()
        result[0] = (scratch + 3).cast(I16)[2].to(I32)
        result[1] = (scratch.cast(I8) + 20).cast(I32)[1]
        (result + 2).store_atomic(40)
        result[3] = (result + 2).update_atomic("add", 2)
        result[4] = (result + 2).load_atomic()

    check(target, [(Job(body, [data(I32), np.zeros(5, I32)]), [data(I32)[4], data(I32)[6], 42, 40, 42])])
