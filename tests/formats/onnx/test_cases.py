"""Edge cases that other engines have got wrong."""

import numpy as np
import pytest

from strop import InputError
from tests.formats.onnx.helpers import Fixed, floats, ints, one_node, run

both_ways = pytest.mark.parametrize("given", [Fixed, np.asarray], ids=["constant", "fed"])
LOWEST = np.iinfo(np.int64).min


def result(backend, op, *operands, **attributes):
    return run(*one_node(op, *operands, **attributes), backend)[0]


@both_ways
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("bounds", [(0, 10, 3), (10, 0, -3), (0, 1, 2), (5, 0, 1)])
def test_range_rounds_its_length_up(bounds, dtype, given, backend):
    assert result(backend, "Range", *(given(dtype(x)) for x in bounds)).tolist() == list(range(*bounds))


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_range_refuses_a_zero_step(dtype, backend):
    with pytest.raises(InputError, match="step must not be zero"):
        result(backend, "Range", dtype(0), dtype(5), dtype(0))


@both_ways
def test_float_range_divides_in_double_precision(given, backend):
    assert result(backend, "Range", *(given(x) for x in floats(0, 1, 0.01))).shape == (101,)


def test_overhang_is_not_padding(backend):
    x = floats([[1, 2, 3, 4, 5]])
    y = result(backend, "AveragePool", x, kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1)
    assert y.ravel().tolist() == [1.5, 3.5, 5]


@pytest.mark.parametrize(("op", "expected"), [("MaxPool", [1, 3]), ("AveragePool", [1, 2.5])])
def test_no_window_starts_in_the_padding(op, expected, backend):
    y = result(backend, op, floats([[1, 2, 3]]), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize(("counted", "corner"), [(0, 1), (1, 4 / 9)])
def test_average_at_a_corner(counted, corner, backend):
    ones = np.ones((1, 1, 4, 4), np.float32)
    y = result(backend, "AveragePool", ones, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=counted)
    assert y[0, 0, 0, 0] == pytest.approx(corner)


@both_ways
@pytest.mark.parametrize(("way", "sources"), [("ceil", [1, 5, 8, 11, 15, 18]), ("floor", [1, 4, 8, 11, 14, 18])])
def test_nearest_resize_breaks_ties_exactly(way, sources, given, backend):
    """Elements 1 and 4 lie at exactly 4.5 and 14.5, which a rounded scale of 0.3 would miss."""
    x = np.arange(20, dtype=np.float32)
    y = result(backend, "Resize", x, None, None, given(ints(6)), nearest_mode=f"round_prefer_{way}")
    assert y.tolist() == sources


@both_ways
def test_a_decimal_scale_gives_the_size_that_it_means(given, backend):
    assert result(backend, "Resize", np.zeros(10, np.float32), None, given(floats(0.7))).shape == (7,)


def test_the_sum_of_nothing_is_zero(backend):
    assert result(backend, "ReduceSum", floats(), keepdims=1).tolist() == [0]


@both_ways
def test_integer_division_is_exact_and_wraps(given, backend):
    y = result(backend, "Div", ints(2**40, 2**62 + 1, LOWEST, -7), given(ints(11, 3, -1, 2)))
    assert y.tolist() == [2**40 // 11, (2**62 + 1) // 3, LOWEST, -3]


@both_ways
@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_by_zero_names_the_node(op, given, backend):
    with pytest.raises(InputError, match=rf"\({op}\): integer division by zero"):
        result(backend, op, ints(4, 5), given(ints(1, 0)))
