"""Cases that other engines got wrong, and operators that LiteRT cannot check."""

import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strop
from tests.formats.tflite.cases.layers import detection
from tests.formats.tflite.models import Tensor, const, fed, op, written
from tests.formats.tflite.oracle import floats, run, run_litert, x

F32 = "float32"


@pytest.mark.parametrize("source", [const, fed])
def test_range_lengths(source, backend):
    arguments = [(0, 10, 3), (10, 0, -3), (0, 1, 2), (5, 0, 1), (0.0, 1.0, 0.01), (5.0, 0.0, 1.0)]
    results = run([op("RANGE", *map(source, numbers)) for numbers in arguments], backend)
    assert list(map(len, results)) == [4, 4, 1, 0, 100, 0]
    assert_array_equal(results[1], [10, 7, 4, 1])


@pytest.mark.parametrize("source", [const, fed])
@pytest.mark.parametrize("dtype", ["int32", F32])
def test_range_refuses_a_zero_step(source, dtype, backend):
    with pytest.raises(strop.StropError, match=r"\(RANGE\).*step must not be zero"):
        run(op("RANGE", *(source(number, dtype) for number in (0, 5, 0))), backend)


@pytest.mark.parametrize("source", [const, fed])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_segment_sum_leaves_an_empty_segment_zero(source, dtype, backend):
    (result,) = run(op("SEGMENT_SUM", fed([[1.0], [2], [4], [8]]), source([0, 0, 2, 2], dtype)), backend)
    assert_array_equal(result, [[3], [0], [12]])


@pytest.mark.parametrize("source", [const, fed])
@pytest.mark.parametrize(
    ("ids", "out", "message"),
    [
        ([0.0, 1, 1], F32, "segment ids must be int32 or int64, got float32"),
        ([-1, 0, 1], F32, "sorted and not negative"),
        ([-3, -2, -2], F32, "sorted and not negative"),
        ([0, 2, 1], F32, "sorted and not negative"),
        ([0, 1], F32, "must agree"),
        ([0, 1, 1], "int32", "must be float32, but is declared as int32"),
    ],
)
def test_segment_sum_errors(source, ids, out, message, backend):
    with pytest.raises(strop.StropError, match=rf"node 0 't0' \(SEGMENT_SUM\): .*{message}"):
        run(op("SEGMENT_SUM", x(3, 2), source(ids), out=out), backend)


@pytest.mark.parametrize("count", [1, 2, 40])
def test_add_n(count, backend):
    terms = [fed([i, 2 * i, -1]) for i in range(count)]
    assert_array_equal(run(op("ADD_N", *terms), backend)[0], sum(term.array for term in terms))


@pytest.mark.parametrize(
    ("other", "message"), [([1.0], "sizes of axis 0"), ([[1.0, 2]], "shapes must agree"), ([1, 2], "one type")]
)
def test_add_n_does_not_broadcast_or_convert(other, message):
    with pytest.raises(strop.ModelError, match=rf"\(ADD_N\): .*{message}"):
        strop.load(written(op("ADD_N", x(2), fed(other))))


def test_average_pool_does_not_count_padding(backend):
    window = {"filterHeight": 3, "filterWidth": 3, "strideH": 1, "strideW": 1}
    assert_allclose(run(op("AVERAGE_POOL_2D", fed(np.ones((1, 4, 4, 1), F32)), **window), backend)[0], 1, 1e-6)


def test_integer_division(backend):
    results = run(
        [op("DIV", fed([2**40], "int64"), fed([11], "int64")), op("DIV", fed([-(2**31)]), fed([-1]))], backend
    )
    assert [int(result[0]) for result in results] == [2**40 // 11, -(2**31)]
    with pytest.raises(strop.InputError, match=r"\(FLOOR_DIV\): integer division by zero"):
        run(op("FLOOR_DIV", fed([4, 4]), fed([1, 0])), backend)


def test_an_index_out_of_range_names_the_node(backend):
    with pytest.raises(strop.InputError, match=r"\(GATHER\): an index is out of range"):
        run(op("GATHER", x(3), fed([3]), axis=0), backend)


def test_integer_sums_do_not_saturate_in_16_bits(backend):
    inputs = fed([[255, 255]], "uint8", q=(1, 0)), const([[127, 127]], "int8", q=(1, 0))
    assert run(op("FULLY_CONNECTED", *inputs, out=Tensor("int32", q=(1, 0))), backend)[0].item() == 64770


def test_quantize_saturates_and_rounds_ties_to_even(backend):
    low = op("QUANTIZE", fed([-129.0, -128]), out=Tensor("int8", q=(1, 0)))
    ties = op("QUANTIZE", fed([0.5, 1.5, 2.5]), out=Tensor("int8", q=(1, 1)))
    assert [result.tolist() for result in run([low, ties], backend)] == [[-128, -128], [1, 3, 3]]


def test_a_vector_is_quantized_along_its_only_axis(backend):
    assert_array_equal(run(op("DEQUANTIZE", const([2, 2], "int8", q=([1, 3], 0, 3)), out=F32), backend)[0], [2, 6])


def test_moving_quantized_data_never_leaves_the_integers():
    data = op("PAD", op("RESHAPE", fed(np.zeros(6, "int8"), q=(0.1, 3)), [2, 3]), [[0, 1], [1, 0]])
    graph = strop.load(written(op("CONCATENATION", data, data, axis=0)))
    assert {value.dtype.name for node in graph.nodes for value in node.outputs} == {"int8"}


@pytest.mark.parametrize("regular", [False, True])
def test_detections_end_in_zeros(regular, backend):
    model = detection(nms_score_threshold=0.97, max_detections=20, use_regular_nms=regular)
    *lists, count = run(model, backend)
    *expected, wanted = run_litert(written(model), [tensor.array for tensor in model[0].producer.inputs[:2]])[0]
    found = int(count.item())
    assert 0 < found == wanted.item() < 20
    for got, want in zip(lists, expected, strict=True):
        assert_allclose(got[:, :found], want[:, :found], 1e-5, 1e-6)
        assert not got[:, found:].any()


@pytest.mark.parametrize(("size", "stride"), [((2, 2), (2, 2)), ((3, 2), (3, 2)), ((2, 3), (1, 2))])
def test_mediapipe_pooling_pair(size, stride, backend):
    """Against plain loops."""
    image = np.round(floats(2, 6, 7, 3))  # with ties
    options = struct.pack("<10i", 2, *stride[::-1], *size[::-1], 0, 0, 0, 0, 0)
    pair = op("MaxPoolingWithArgmax2D", fed(image), out=[F32, F32], custom=options)
    pooled, taps, restored = run([*pair, op("MaxUnpooling2D", *pair, custom=options)], backend)
    expected = np.zeros((2, pooled.shape[1] * size[0], pooled.shape[2] * size[1], 3), F32)
    assert pooled.shape[1:3] == ((6 - size[0]) // stride[0] + 1, (7 - size[1]) // stride[1] + 1)
    for place in np.ndindex(pooled.shape):
        item, top, left, channel = place[0], place[1] * stride[0], place[2] * stride[1], place[3]
        window = image[item, top : top + size[0], left : left + size[1], channel]
        assert (pooled[place], taps[place]) == (window.max(), np.float32(window.argmax() + 0.1))
        expected[item, top + window.argmax() // size[1], left + window.argmax() % size[1], channel] = window.max()
    assert_array_equal(restored, expected)


def test_random_draws_are_distributed_as_litert_s(backend):
    logits = const(np.log(np.float32([[0.1, 0.6, 0.3]])))
    draws = [op(name, [100, 200], out=F32, seed=1) for name in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")]
    draws.append(op("MULTINOMIAL", logits, 20000, out="int64", seed=1))
    for got, want in zip(run(draws, backend, seed=1), run_litert(written(draws), [])[0], strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        for level in (-1, 0.2, 0.5, 1.5):
            assert abs(np.mean(got < level) - np.mean(want < level)) < 0.02


@pytest.mark.parametrize(("name", "function"), [("MAXIMUM", np.maximum), ("MINIMUM", np.minimum)])
def test_extremes_of_unequal_scales_compare_real_numbers(name, function, backend):
    """LiteRT's 8-bit quantization specification defines real_value = (int8_value − zero_point) × scale.

    It also has converters give these operators one scale, so LiteRT's kernel compares the stored integers unchecked.
    """
    a, b = np.array([100, 60, 20, -40], "int8"), np.array([10, 40, 30, -30], "int8")
    result = op(name, fed(a, q=(0.05, 0)), fed(b, q=(0.1, 0)), out=Tensor("int8", q=(0.1, 0)))
    np.testing.assert_array_equal(run(result, backend)[0], function(a // 2, b))


def test_a_fused_tanh_is_applied(backend):
    """The schema gives AddOptions a fused_activation_function, and lists TANH among those. LiteRT's ADD drops it."""
    a, b = np.float32([0.5, -2]), np.float32([0.25, 9])
    np.testing.assert_allclose(
        run(op("ADD", fed(a), fed(b), fusedActivationFunction=4), backend)[0], np.tanh(a + b), 1e-6
    )
