"""A file may leave every size of an input open, though the weights allow only one. A guard then ties the two."""

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def pointwise_pair(b, x):
    return b.conv(b.relu(b.conv(x, noise(24, 16, 1, 1), noise(24))), noise(16, 24, 1, 1)) + x


# For each: the input's real shape, and the layers.
MODELS = {
    "dense": ((3, 64), lambda b, x: x @ noise(64, 40) + noise(40)),
    "weights on the left": ((64, 5), lambda b, x: b.matmul(noise(40, 64), x)),
    "a stack of weights": ((2, 3, 64), lambda b, x: x @ noise(2, 64, 9)),
    "dense after a scale": ((3, 64), lambda b, x: (x * noise(64) + noise(64)) @ noise(64, 8)),
    "two heads": ((3, 64), lambda b, x: (x @ noise(64, 16)) * (x @ noise(64, 16))),
    "flattened": ((2, 4, 3, 2), lambda b, x: b.reshape(x, [x.shape[0], -1]) @ noise(24, 8)),
    "convolution": ((1, 3, 9, 8), lambda b, x: b.conv(x, noise(8, 3, 3, 3), stride=2, padding=1)),
    "winograd": ((1, 32, 12, 12), lambda b, x: b.conv(x, noise(32, 32, 3, 3), padding=1)),
    "groups": ((1, 8, 5, 6), lambda b, x: b.conv(x, noise(6, 4, 3, 3), groups=2)),
    "depthwise": ((1, 16, 5, 6), lambda b, x: b.conv(x, noise(16, 1, 3, 3), padding=1, groups=16)),
    "depthwise, doubled": ((1, 8, 5, 6), lambda b, x: b.conv(x, noise(16, 1, 3, 3), groups=8)),
    "transposed": ((1, 8, 4, 5), lambda b, x: b.conv_transpose(x, noise(8, 4, 3, 3), stride=2)),
    "residual": ((1, 16, 6, 7), pointwise_pair),
}


def graph_of(name):
    shape, layers = MODELS[name]
    b = GraphBuilder(layout="NCHW")
    b.output("y", layers(b, b.input("x", [None] * len(shape))))
    return b.graph(), noise(*shape)


def check(graph, x):
    session, wanted = strop.Session(graph), strop.Session(graph, backend="reference")(x)
    np.testing.assert_allclose(session(x), wanted, atol=1e-4 * np.abs(wanted).max())
    with pytest.raises(strop.InputError):
        session(np.pad(x, [(0, 3)] * x.ndim))


@pytest.mark.parametrize("name", MODELS)
def test_float_layers(name):
    check(*graph_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "uint8", "int16", "dynamic", "weights-int8", "weights-int4"])
@pytest.mark.parametrize("name", MODELS)
def test_quantized_layers(name, scheme):
    graph, x = graph_of(name)
    check(strop.quantize(graph, [x], scheme=scheme), x)
