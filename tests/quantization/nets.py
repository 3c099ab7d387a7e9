"""Small networks, and the measures that the quantizer's tests share."""

import numpy as np

import strop
from strop.builder import GraphBuilder
from strop.ops.quantized import Dequantize, Quantize
from strop.quantization import job


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weights(*shape, seed=0):
    """[outputs, inputs, ...], scaled to keep the size of the activations."""
    return floats(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)


def inputs(*shape, count=8, seed=100):
    return [floats(*shape, seed=seed + n) for n in range(count)]


def built(function, *shape):
    b = GraphBuilder(keeps_composites=True)
    b.output("y", function(b, b.input("x", shape)))
    return b.graph()


def cnn():
    """A stem with a batch norm, a residual block with a depthwise layer, a concatenation and a classifier."""
    b = strop.GraphBuilder()
    x = b.conv(b.input("image", ["batch", 3, 8, 8]), weights(16, 3, 3, 3), padding=1)
    x = b.name(b.relu(b.batch_norm(x, 1 + floats(16) / 8, floats(16) / 4, np.zeros(16), np.ones(16))), "stem")
    y = b.relu(b.conv(x, weights(16, 1, 3, 3), floats(16, seed=1) / 4, padding=1, groups=16))
    x = b.max_pool(b.name(b.relu(x + b.conv(y, weights(16, 16, 1, 1))), "block"), 2)
    x = b.concat([x, b.relu(b.conv(x, weights(16, 16, 3, 3), padding=1))], 1)
    b.output("logits", b.dense(b.global_avg_pool(x), weights(10, 32), floats(10)))
    b.metadata["author"] = "nobody"
    return b.graph()


def mlp(depth=3, width=32):
    def layers(b, x):
        for n in range(depth):
            x = b.name(b.dense(b.relu(x) if n else x, weights(width, width, seed=n), floats(width, seed=n)), f"fc{n}")
        return x

    return built(layers, "batch", width)


def run(graph, *arrays):
    """The first output, in real numbers."""
    session = strop.Session(graph, backend="reference")
    feeds = {s.name: s.quantize(x) if s.quantization else x for s, x in zip(session.inputs, arrays, strict=True)}
    spec = session.outputs[0]
    y = session.run(feeds)[spec.name]
    return spec.dequantize(y) if spec.quantization else y


def error(want, got):
    return np.linalg.norm(want - got) / np.linalg.norm(want)


def loss(graph, quantized, *arrays):
    return error(run(graph, *arrays), run(quantized, *arrays))


def packed(graph):
    """The quantized weights."""
    constants = (node.inputs[0] for node in graph.walk() if isinstance(node.op, Dequantize))
    return [x for x in constants if x.data is not None and x.rank > 1]


def roundings(graph):
    return [node.op for node in graph.walk() if isinstance(node.op, Quantize)]


def with_choices(monkeypatch, *arguments, **options):
    """The quantized graph, and each layer's precision."""
    outcomes, real = [], job.run
    monkeypatch.setattr(job, "run", lambda *given: outcomes.append(real(*given)) or outcomes[-1])
    return strop.quantize(*arguments, **options), [choice.precision for _, choice in outcomes[-1].layers]
