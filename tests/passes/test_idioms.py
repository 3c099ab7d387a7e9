"""Norms, softmax and GELU, as exporters spell them."""

import math

import pytest

from strop.ops.reduction import Normalize, Softmax
from tests.passes.helpers import convolve_first, names, nodes, noise, rewritten

GAIN, OFFSET = noise(8), noise(8, seed=1)


def mean(b, x, axes=-1):
    return b.mean(x, axes, keep=True)


def rsqrt(b, x):
    return 1 / b.map("sqrt", x + 1e-3)


def torchscript(b, x, axes=-1):
    centred = x - mean(b, x, axes)
    return centred / b.map("sqrt", mean(b, centred**2, axes) + 1e-3)


def dynamo(b, x):
    centred = x - mean(b, x)
    return (x - mean(b, x)) * rsqrt(b, mean(b, centred * centred)) * GAIN + OFFSET


def tensorflow(b, x, gain=GAIN, offset=OFFSET):
    factor = rsqrt(b, mean(b, (x - mean(b, x)) ** 2)) * gain
    return x * factor + (-mean(b, x) * factor if offset is None else offset - mean(b, x) * factor)


def flax(b, x):
    variance = b.relu(mean(b, x * x) - mean(b, x) ** 2)
    return (x - mean(b, x)) * (rsqrt(b, variance) * GAIN) + OFFSET


NORMS = {
    "torchscript and paddle": (torchscript, "Normalize", True),
    "dynamo": (dynamo, "Normalize mul add", True),
    "tensorflow": (tensorflow, "Normalize mul add", True),
    "tensorflow, bare": (lambda b, x: tensorflow(b, x, 1, None), "Normalize", True),
    "keras 3 and flax": (flax, "Normalize mul add", True),
    "rms": (lambda b, x: GAIN * (x * rsqrt(b, mean(b, x**2))), "Normalize mul", False),
    "rms by a power": (lambda b, x: x * (mean(b, x * x) + 1e-3) ** -0.5, "Normalize", False),
    "openvino": (lambda b, x: x * (b.constant([[[1.0]]]) / b.map("sqrt", mean(b, x * x) + 1e-3)), "Normalize", False),
    "axes dropped and restored": (lambda b, x: x * rsqrt(b, b.mean(x * x, -1)[..., None]), "Normalize", False),
}


@pytest.mark.parametrize(("build", "wanted", "centre"), NORMS.values(), ids=NORMS)
def test_norms(b, build, wanted, centre):
    graph = rewritten(b, build(b, b.input("x", ["n", "t", 8])))
    assert names(graph) == wanted
    assert graph.nodes[0].op == Normalize((2,), pytest.approx(1e-3), centre)


def test_an_instance_norm_over_symbolic_sizes_between_convolutions(b):
    x = convolve_first(b, b.input("x", ["n", 3, "h", "w"]), 4)
    graph = rewritten(b, convolve_first(b, torchscript(b, x, [2, 3]), 4))
    assert names(graph) == "Transpose Conv Normalize Conv Transpose"


NOT_NORMS = {
    "a sum": lambda b, x: x * rsqrt(b, b.sum(x * x, -1, keep=True)),
    "an unbiased variance": lambda b, x: x * rsqrt(b, b.sum(x * x, -1, keep=True) / 7),
    "another tensor": lambda b, x: abs(x) * rsqrt(b, mean(b, x * x)),
    "not centred": lambda b, x: x * rsqrt(b, mean(b, (x - mean(b, x)) ** 2)),
    "statistics that do not line up": lambda b, x: x * rsqrt(b, b.mean(x * x, -1)),
}


@pytest.mark.parametrize("build", NOT_NORMS.values(), ids=NOT_NORMS)
def test_near_misses_of_norms(b, build):
    assert not nodes(rewritten(b, build(b, b.input("x", [8, 8]))), "Normalize")


def erf(b, x):
    return b.map("erf", x)


def tanh(b, x):
    return b.map("tanh", x)


APPROXIMATE = "mul mul add mul sigmoid mul"
GELUS = {
    "torchscript": (lambda b, x: x * (erf(b, x / 1.4142135) + 1) * 0.5, "gelu"),
    "half first": (lambda b, x: x * 0.5 * (1 + erf(b, x * 0.70710678)), "gelu"),
    "dynamo": (lambda b, x: x * (0.5 * (erf(b, x / math.sqrt(2)) + 1)), "gelu"),
    "tensorflow's erfc": (lambda b, x: 0.5 * x * (1 - erf(b, -x * 0.70710678)), "gelu"),
    "the other tail": (lambda b, x: x * (1 - erf(b, x * 0.70710678)), "mul erf sub mul"),
    "tanh": (lambda b, x: 0.5 * x * (1 + tanh(b, 0.7978845608 * (x + 0.044715 * x**3))), APPROXIMATE),
    "tanh, factored": (lambda b, x: x * 0.5 * (1 + tanh(b, x * 0.79788456 * (1 + 0.044715 * x * x))), APPROXIMATE),
    "another slope": (lambda b, x: x * (erf(b, x * 0.7) + 1), "mul erf add mul"),
    "another offset": (lambda b, x: x * (erf(b, x * 0.70710678) + 2), "mul erf add mul"),
}


@pytest.mark.parametrize(("build", "wanted"), GELUS.values(), ids=GELUS)
def test_gelu(b, build, wanted):
    assert names(rewritten(b, build(b, b.input("x", [3, 8])))) == wanted


@pytest.mark.parametrize("shifted", [True, False])
def test_softmax(b, shifted):
    x = b.input("x", [3, "t", 4])
    powers = b.map("exp", x - b.reduce("max", x, 1, keep=True) if shifted else x)
    (node,) = rewritten(b, powers / b.sum(powers, 1, keep=True)).nodes
    assert node.op == Softmax(1)
