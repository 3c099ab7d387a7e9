import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.formats.common import custom
from tests.formats.models import model_bytes

X = np.array([[1, -2, 3], [-4, 5, -6]], np.float32)


def test_a_users_operator_runs_between_native_ones(backend):
    strop.register_op(
        "my.Repeat", lambda x, times: (x.dtype, (x.shape[0] * times, 3)), lambda x, times: x.repeat(times, 0)
    )
    text = "(float[n, 3] x) => (float[m, 3] y) { a = Relu(x) b = my.Repeat <times = 2> (a) y = Neg(b) }"
    session = strop.Session(model_bytes(text), backend=backend)
    assert session.outputs[0].shape == ("2*n", 3)
    np.testing.assert_array_equal(session(X), -np.maximum(X, 0).repeat(2, 0))


def test_several_results_one_of_a_size_that_the_data_decides(backend):
    strop.register_op("Positives", lambda x: [x, ("float32", [None])], lambda x: (np.sign(x), x[x > 0]))
    text = "(float[2, 3] x) => (float[2, 3] s, float[k] y) { s, p = my.Positives(x) y = Add(p, p) }"
    signs, doubled = strop.Session(model_bytes(text), backend=backend)(X)
    assert (signs.tolist(), doubled.tolist()) == (np.sign(X).tolist(), [2, 6, 10])


def test_a_new_shape_rule_is_never_hidden_by_the_cache(backend):
    data = model_bytes("(float[2, 3] x) => (float[k] y) { y = my.Total(x) }")
    for axis in (0, 1):
        strop.register_op("Total", lambda x, a=axis: (x.dtype, [x.shape[1 - a]]), lambda x, a=axis: x.sum(a))
        session = strop.Session(data, backend=backend)
        assert not session.from_cache
        np.testing.assert_array_equal(session(X), X.sum(axis))


def test_attributes_keep_their_types_and_absent_inputs_their_places(backend):
    seen = []

    def function(first, second, **attributes):
        seen.append((first, attributes))
        return second

    strop.register_op("Probe", lambda first, second, **attributes: second, function)
    b = GraphBuilder()
    attributes = {"raw": b"\0\xff", "table": np.eye(2, dtype=np.int8), "word": "é", "rate": np.float32(0.5)}
    b.output("y", *custom.call(b, "Probe", [None, b.input("x", [2, 3])], attributes))
    np.testing.assert_array_equal(strop.Session(b.graph(), backend=backend)(X), X)
    np.testing.assert_equal(seen, [(None, attributes)])
    assert seen[0][1]["table"].dtype == np.int8


def test_results_that_break_the_shape_rule_are_an_error(backend):
    strop.register_op("Liar", lambda x: x, lambda x: x[0])
    session = strop.Session(model_bytes("(float[2, 3] x) => (float[2, 3] y) { y = my.Liar(x) }"), backend=backend)
    with pytest.raises(strop.InputError, match=r"must return float32\[2, 3\], got float32\[3\]"):
        session(X)


def test_a_shape_rule_that_gives_only_a_shape():
    strop.register_op("Careless", lambda x: x.shape, lambda x: x)
    with pytest.raises(strop.ModelError, match=r"Careless.*must return \(dtype, shape\) pairs"):
        strop.load(model_bytes("(float[2, 3] x) => (float[2, 3] y) { y = my.Careless(x) }"))
