"""Mistakes in a network are refused as it is built, with their cause."""

import numpy as np
import pytest

import strop
from strop import InputError, ModelError, UnsupportedError
from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.ir.types import Quantization
from strop.ops.spatial import Window


def image(b):
    return b.input("image", [1, 5, 5, 4])


def ones(b, *shape):
    return b.constant(np.ones(shape, np.float32))


def leaked(b, x):
    inside = []
    b.branch(x[0, 0] > 0, lambda: [inside.append(x * 2) or x], lambda: [-x])
    return inside[0] + 1


MISTAKES = {
    "two inputs named 'x'": lambda b, x: b.input("x", [1]),
    "two outputs named 'y'": lambda b, x: [b.output("y", x) for _ in range(2)],
    "another builder": lambda b, x: x + GraphBuilder().input("z", [3]),
    "another builder, branch or loop": leaked,
    "broadcast": lambda b, x: x + ones(b, 4),
    "float32.*int32": lambda b, x: x + b.cast(x, "int32"),
    "a fraction cannot be combined with int32": lambda b, x: b.cast(x, "int32") * 0.5,
    "no elementwise function 'relu'": lambda b, x: b.map("relu", x),
    "exp takes 1 inputs, got 2": lambda b, x: b.map("exp", x, x),
    "the input of exp": lambda b, x: b.map("exp", b.cast(x, "int8")),
    "inner sizes": lambda b, x: x @ x,
    "no axis 2 in a tensor of rank 2": lambda b, x: b.softmax(x, 2),
    r"cannot reshape \[2, 3\] to \[4, 1\]": lambda b, x: b.reshape(x, [4, -1]),
    "only one size": lambda b, x: b.reshape(x, [-1, -1]),
    "not an order": lambda b, x: b.transpose(x, [0, 0]),
    "cannot be removed": lambda b, x: b.squeeze(x, 0),
    "does not fit an axis of size 2": lambda b, x: x[2],
    "step must not be zero": lambda b, x: x[::0],
    "the sum of the parts": lambda b, x: b.split(x, 2, 1),
    "axes that are not joined": lambda b, x: b.concat([x, ones(b, 2, 4)]),
    "nothing to concatenate": lambda b, x: b.concat([]),
    "cover all 2 axes": lambda b, x: b.pad(x, [1], [1]),
    "indices": lambda b, x: b.gather(x, x),
    "an index is out of range": lambda b, x: b.gather(ones(b, 3), [0, 3]),
    "division by zero": lambda b, x: b.tensor(1) / 0,
    "elements to choose from": lambda b, x: b.top_k(x, 4),
    "channels": lambda b, x: b.convolve(image(b), ones(b, 1, 1, 3, 2), [Window(1)] * 2),
    "cannot form 2 groups": lambda b, x: b.convolve(image(b), ones(b, 1, 1, 2, 3), [Window(1)] * 2, groups=2),
    "a window of 9 does not fit": lambda b, x: b.pool("max", image(b), [Window(9)] * 2),
    "positive sizes and steps": lambda b, x: b.pool("max", image(b), [Window(2, 0)] * 2),
    "scales must have shape": lambda b, x: b.quantize(x, "int8", Quantization.of([1, 2], 0, 1)),
    "a quantized tensor": lambda b, x: b.quantize(x, "float16", Quantization.of(1)),
    "branches give 1 and 2": lambda b, x: b.branch(x[0, 0] > 0, lambda: [x], lambda: [x, x]),
    "different types": lambda b, x: b.branch(x[0, 0] > 0, lambda: [x], lambda: [x > 0]),
    "carries 1 values": lambda b, x: b.loop(lambda i, y: Step([]), [x], limit=2),
    "changes its type": lambda b, x: b.loop(lambda i, y: Step([y[0]]), [x], limit=2),
    "cannot change its type": lambda b, x: (b.variable("v", b.tensor(0)), b.assign("v", x)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_names_its_place_and_cause(message):
    b = GraphBuilder()
    x = b.input("x", [2, 3])
    with pytest.raises(ModelError, match=f"^the inner layer: .*{message}"), b.at("a block"), b.at("the inner layer"):
        MISTAKES[message](b, x)


def test_a_builder_goes_on_after_a_mistake(backend):
    b = GraphBuilder()
    x = b.input("x", ["n", 3])
    with pytest.raises(ModelError):
        b.convolve(x[None], ones(b, 5, 4, 2), [Window(5)])  # its condition on n must not stay behind
    b.output("y", np.ones([1, 3], np.float32) @ b.transpose(x, [1, 0]))
    assert strop.Session(b.graph(), backend=backend)([[1, 2, 3]]).tolist() == [[6]]


def test_what_cannot_be_proved_is_checked_at_each_run(backend):
    b = GraphBuilder()
    with b.at("the product"):
        b.output("y", b.input("x", [1, "k"]) @ b.input("w", ["j", 1]))
    session = strop.Session(b.graph(), backend=backend)
    with pytest.raises(InputError, match=r"^the product: .*inner sizes.*2.*3"):
        session([[1, 2]], [[1], [2], [3]])
    assert session([[1, 2]], [[3], [4]]) == 11


def test_structure_cannot_depend_on_an_input():
    b = GraphBuilder()
    with pytest.raises(UnsupportedError, match=r"the axis depends on .*'x'"):
        b.array(b.input("x", [], "int64") + 1, "the axis")
