"""Why each node test in node_failures.toml records something that no engine need give, and what strop gives instead."""

import ml_dtypes
import numpy as np
import pytest
from onnx import defs
from onnx.reference import ReferenceEvaluator

from strop import onnx_backend
from tests.formats.onnx.helpers import oracle
from tests.formats.onnx.suite import node_cases, plain
from tests.formats.onnx.test_node_suite import GROUPS

pytestmark = pytest.mark.slow  # the onnx package takes seconds to make its cases


def explaining(test):
    (group,) = [group for group in GROUPS if group["shown_by"] == test.__name__]
    return pytest.mark.parametrize("name", group["cases"])(test)


def case_of(name):
    """The model, its feeds, and its first recorded output."""
    case = node_cases()[f"test_{name}"]
    ((inputs, outputs),) = case.data_sets
    return (
        case.model,
        {x.name: plain(y) for x, y in zip(case.model.graph.input, inputs, strict=True)},
        plain(outputs[0]),
    )


def in_strop(model, feeds):
    return onnx_backend.prepare(model, cache=False).run(list(feeds.values()))[0]


def test_every_group_has_its_test():
    assert all(group["shown_by"] in globals() for group in GROUPS)


@explaining
def test_the_result_is_random(name):
    model, feeds, recorded = case_of(name)
    assert {node.op_type for node in model.graph.node} & {"Bernoulli", "RandomUniformLike", "Dropout"}
    prepared = onnx_backend.prepare(model, cache=False)
    draws = [prepared.run(list(feeds.values()))[0] for _ in range(20)]
    assert {(x.dtype, x.shape) for x in draws} == {(recorded.dtype, recorded.shape)}
    assert len({x.tobytes() for x in draws}) > 1


@explaining
def test_the_cast_is_undefined(name):
    assert "fixed point: undefined if OOR" in defs.get_schema("Cast").doc
    model, feeds, recorded = case_of(name)
    x, info = feeds["input"], ml_dtypes.iinfo(recorded.dtype)
    got, inside = in_strop(model, feeds), (x >= info.min) & (x <= info.max)
    assert got[inside].tolist() == recorded[inside].tolist() == x[inside].tolist()
    wrapped = (x[~inside].astype(int) - info.min) % 2**info.bits + info.min  # as from an integer type
    assert got[~inside].tolist() == wrapped.tolist()


@explaining
def test_the_expanded_graph_cannot_give_the_result(name):
    model, feeds, recorded = case_of(name)
    peaks = feeds["x"] == 0
    assert (recorded[peaks] < 0).all()
    assert (1 - recorded[peaks] == 1).all()  # the sum of the exponentials is 1 in this type, so its logarithm is 0
    (by_onnx,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_array_equal(in_strop(model, feeds), by_onnx)
    assert not by_onnx[peaks].any()


@explaining
def test_the_average_counts_padding_that_is_not_there(name):
    model, feeds, recorded = case_of(name)
    assert {"pads", "auto_pad"}.isdisjoint(attribute.name for attribute in model.graph.node[0].attribute)
    last = feeds["x"][0, 0, 24::2, 24::2, 24::2]  # 4 of the last window's 5 taps along each axis lie in the input
    assert last.shape == (4, 4, 4)
    assert recorded[0, 0, -1, -1, -1] == pytest.approx(last.sum() / 5**3, rel=1e-4)
    got = in_strop(model, feeds)
    assert got[0, 0, -1, -1, -1] == pytest.approx(last.mean(), rel=1e-4)
    np.testing.assert_allclose(got, oracle(model.SerializeToString(), feeds)[0], atol=1e-6)


@explaining
def test_the_transform_is_zero_where_noise_is_recorded(name):
    model, feeds, recorded = case_of(name)
    assert not feeds["x"][..., 1].any()  # so the middle bin, a sum of real numbers with alternating signs, is real
    assert (abs(recorded[:, 5, :, 1]) > node_cases()[f"test_{name}"].atol).all()
    exact = np.fft.ifft(feeds["x"][..., 0].astype(np.float64), axis=1)
    np.testing.assert_allclose(in_strop(model, feeds), np.stack([exact.real, exact.imag], -1), rtol=1e-5, atol=1e-5)
