"""Calls that are written as for another engine point to the right call."""

import numpy as np
import pytest

import strop

X = np.ones(2, np.float32)


def adder(*names):
    b = strop.GraphBuilder()
    b.output("y", sum(b.input(name, [2]) for name in names))
    return b.graph()


@pytest.mark.parametrize("names", [["x"], ["x", "z"]])
@pytest.mark.parametrize(
    "call",
    [
        lambda session, feeds: session(feeds),
        lambda session, feeds: session.run(None, feeds),
        lambda session, feeds: session.run(["y"], feeds),
    ],
)
def test_inputs_by_name_go_to_run(backend, names, call):
    session = strop.Session(adder(*names), backend=backend)
    with pytest.raises(strop.InputError, match=r"call session\.run\(\{'x': \.\.\."):
        call(session, dict.fromkeys(names, X))


def test_options_of_onnx_runtime():
    with pytest.raises(strop.InputError, match=r"no providers=.*strop\.Session\(model\).*strop\.compat"):
        strop.Session(adder("x"), providers=["CPUExecutionProvider"])
    with pytest.raises(TypeError, match="unexpected keyword argument 'thread'"):
        strop.Session(adder("x"), thread=1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "inputs 'a', 'b' are missing"),
        ("ac", "input 'b' is missing; there is no input 'c'"),
        ("abc", "there is no input 'c'. The model takes: 'a', 'b'"),
    ],
)
def test_missing_inputs_are_listed_once(given, message):
    with pytest.raises(strop.InputError) as raised:
        strop.Session(adder("a", "b"), backend="reference").run(dict.fromkeys(given, X))
    assert str(raised.value) == message
