"""`run(feeds, out=...)` writes into the caller's arrays."""

import numpy as np
import pytest

import strop
from strop.session.internal import variables_of

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=["native", "reference"])
def session(request):
    b = strop.GraphBuilder()
    x = b.input("x", ["n", 4])
    b.variable("runs", b.constant(0))
    b.assign("runs", b.read("runs") + 1)
    b.output("flipped", x[::-1] + 1)
    b.output("total", b.sum(x))
    return strop.Session(b.graph(), backend=request.param)


@pytest.mark.parametrize("timeout", [None, 60])
def test_the_callers_arrays_are_filled_and_returned(session, timeout):
    x = X.copy()
    for array in (np.empty_like(X), np.empty((4, 3), np.float32).T, x):  # the last is the input itself
        results = session.run({"x": x}, out={"flipped": array}, timeout=timeout)
        assert results["flipped"] is array and results["total"] == 66
        np.testing.assert_array_equal(array, X[::-1] + 1)
    session.run({"x": X * 2})
    np.testing.assert_array_equal(x, X[::-1] + 1)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ([X], "must map the names"),
        ({"y": X}, "the model gives: 'flipped', 'total'"),
        ({"flipped": X.tolist()}, "must be a NumPy array"),
        ({"flipped": np.broadcast_to(X, X.shape)}, "that can be written"),
        ({"flipped": X.astype(np.float64)}, "must be float32, got float64"),
        ({"flipped": X[:2].copy()}, r"must have shape \[3, 4\], got \[2, 4\]"),
    ],
)
def test_an_unsuitable_array_is_refused_and_the_state_stays(session, out, message):
    with pytest.raises(strop.InputError, match=message):
        session.run({"x": X}, out=out)
    assert not variables_of(session).get("runs")
