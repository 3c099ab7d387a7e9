"""Faults that mutations have found, and options that would give a wrong answer if they were let through."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import strop
from strop.formats.tflite.read.flexible import as_map
from tests.formats.tflite.cases.recurrent import _integer_lstm
from tests.formats.tflite.cases.sparse import sparse
from tests.formats.tflite.models import Graph, Tensor, const, fed, op, written
from tests.formats.tflite.oracle import run, x


def _sparse(shape=(2, 2), **fields):
    tensor = sparse(np.eye(2, dtype="float32"))
    tensor.shape = shape
    vars(tensor.fields["sparsity"]).update(fields)
    return op("DENSIFY", tensor)


def _detections(**options):
    names = ["max_detections", "max_classes_per_detection", "nms_score_threshold", "nms_iou_threshold", "num_classes"]
    options = dict.fromkeys([*names, *(f"{axis}_scale" for axis in "yxhw")], 1) | options
    return op("TFLite_Detection_PostProcess", x(1, 2, 4), x(1, 2, 1), x(2, 4), out=["float32"] * 4, custom=options)


def _int8(kind, rows):
    return kind(np.ones((rows, 2)), "int8", q=(np.arange(1.0, rows + 1), 0))


def _lstm_with_a_scale_for_each_unit():
    lstm = _integer_lstm(norms=True)
    lstm.producer.intermediates[0] = Tensor("int16", (2,), q=(np.array([0.5, 0.25]), 0))
    return lstm


IMAGE, TWICE = x(1, 2, 2, 1), x(2)
FAULTS = {
    "must have rank 1 or more": op("MATRIX_DIAG", x()),
    "must be at least 1, got 0": op("RESIZE_NEAREST_NEIGHBOR", IMAGE, [5, 0]),
    "must be at least 0, got -2": op("RANDOM_UNIFORM", [2, -2], out="float32"),
    "random numbers must be floats": op("RANDOM_UNIFORM", [2], out="int8"),
    "cannot round float32 to 8 bits from -inf": op("FAKE_QUANT", x(2), min=-np.inf, max=1.0, numBits=8),
    "both aligned corners and half": op("RESIZE_BILINEAR", IMAGE, [3, 3], alignCorners=True, halfPixelCenters=True),
    "only one of its sizes": op("SPLIT_V", x(0), [-1, -1], 0, out=["float32"] * 2),
    r"axes \[0, 0\] repeat": op("REVERSE_V2", x(2), [0, 0]),
    "cannot have max_detections = nan": _detections(max_detections=np.nan),
    "lack detections_per_class": _detections(detections_per_class="all"),
    "zero point that is not int8": op("DEQUANTIZE", fed([1], "int8", q=(0.5, 1000)), out="float32"),
    "sparse levels do not suit": _sparse(traversalOrder=[0, 0]),
    "sparse levels do not suit its shape": _sparse(()),
    "sparse indices do not suit": _sparse((2, 1)),
    "strings are out of order": op("EQUAL", fed(["a"]), Tensor(object, (1,), raw=bytes([1, 0, 0, 0, 9, *[0] * 7]))),
    "must be float or int or uint or bool, got object": op("UNSORTED_SEGMENT_MIN", fed(["a"]), [0], 1),
    "bits of float32 as complex128": op("NEG", op("BITCAST", x(4), out="complex128"), out="float32"),
    "an input with one scale": op("FULLY_CONNECTED", _int8(fed, 2), _int8(const, 3), [0, 0, 0], out="float32"),
    "intermediate tensors must have one scale": _lstm_with_a_scale_for_each_unit(),
    "two of its inputs are the same": Graph([op("NEG", TWICE)], [TWICE, TWICE]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(strop.StropError, match=f"^the model: .*{message}") as caught:
        strop.load(written(FAULTS[message]))
    assert caught.value.__cause__ is None


def test_a_stored_bool_may_be_any_byte(backend):
    stored = const([True, True])
    stored.raw = b"\x02\x00"
    assert run(op("LOGICAL_AND", fed([True, True]), stored), backend)[0].tolist() == [True, False]


def test_a_shape_from_concatenations_that_double():
    empty = fed(np.empty(0, "int32"))
    for _ in range(50):
        empty = op("CONCATENATION", empty, empty, axis=0)
    shape = op("CONCATENATION", fed([2]), empty, axis=0)
    assert len(strop.load(written(op("FILL", shape, 1.0, out="float32"))).outputs[0].shape) == 1


def test_options_that_unfold_without_end_are_not_a_map():
    options = {"a": [1, 2.5, "b", {"c": None}], "d": b"e"}
    assert as_map(bytes(flexbuffers.Dumps(options))) == options
    vector = 10 << 2  # its type, with elements of one byte
    doubling = bytes([0]) + bytes([2, 1, 2, vector, vector]) + bytes([2, 5, 6, vector, vector]) * 30
    head = b"k\0" + bytes([1, 3])  # a key, and the vector of keys
    body = head + doubling
    raw = body + bytes([len(body) - 3, 1, 1, 7, vector]) + bytes([2, 9 << 2, 1])
    assert flexbuffers.GetRoot(raw).AsMap["k"].AsVector[1].AsVector[0].IsVector
    assert as_map(raw) is None
