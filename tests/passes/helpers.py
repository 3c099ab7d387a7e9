"""Runs a graph before and after a pass."""

import numpy as np

from strop.ir.dims import as_symbol
from strop.ir.shapes import bind_shapes
from strop.ir.types import integer_range, is_float, is_integer, working_type
from strop.ops.control import If, Loop
from strop.ops.elementwise import Cast
from strop.ops.foreign import Callback
from strop.ops.interpreter import Interpreter, verify
from strop.ops.linear import MatMul
from strop.ops.quantized import Dequantize, Quantize
from strop.ops.reduction import Normalize, Softmax
from strop.ops.spatial import ConvTranspose, Resize, Window
from strop.passes import integer_forms, lower, optimize

SIZES = {"n": 2, "h": 6, "w": 7, "t": 9}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def feeds_for(graph, sizes=SIZES, seed=0):
    rng = np.random.default_rng(seed)

    def sample(x):
        shape = [sizes[symbol.name] if (symbol := as_symbol(dim)) else dim for dim in x.shape]
        if is_integer(x.dtype):
            low, high = integer_range(x.dtype) if x.dtype.itemsize <= 2 else (0, 3)
            return rng.integers(low, high + 1, shape).astype(x.dtype)
        return np.asarray(rng.standard_normal(shape) if is_float(x.dtype) else rng.random(shape) < 0.5).astype(x.dtype)

    return {x.name: sample(x) for x in graph.parameters}


def interpret(graph, feeds):
    """The graph just as it stands: a Session would give it its integer forms first."""
    arrays = [feeds[x.name] for x in graph.parameters]
    sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(graph.parameters, arrays, strict=True))
    return Interpreter(sizes).run(graph, [*arrays, *(variable.initial for variable in graph.variables)])


def assert_same(got, wanted, tolerance=2e-5, steps=0):
    """Floats agree to `tolerance` of their largest value (or of 1), and integers to `steps`."""
    for a, b in zip(got, wanted, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b, floats = a.astype(np.float64), b.astype(np.float64), is_float(a.dtype)
        room = tolerance * np.abs(b[np.isfinite(b)]).max(initial=1) if floats else steps
        np.testing.assert_allclose(a, b, rtol=0, atol=room)


def assert_lowered(graph):
    """What the compiler relies on."""
    for node in graph.walk():
        op = node.op
        assert not isinstance(op, ConvTranspose | Resize)
        if isinstance(op, Softmax | Normalize):
            (x,) = node.inputs
            assert (op.axes if isinstance(op, Normalize) else (op.axis,)) == (x.rank - 1,)
            assert not isinstance(x.shape[-1], int) or x.shape[-1] >= 8
        if isinstance(op, Dequantize) and node.inputs[0].data is not None:
            readers = [other for other in graph.walk() if node.outputs[0] in other.inputs]
            assert readers and all(isinstance(r.op, MatMul) and r.inputs[0].node is not node for r in readers)
            continue
        if isinstance(op, Quantize | Dequantize):
            assert op.quantization.axis is None
        if not op.moves and not isinstance(op, Cast | Callback | If | Loop):
            assert all(x.dtype == working_type(x.dtype) for x in (*node.inputs, *node.outputs))


def apply(graph, *passes):
    for rewrite in passes:
        rewritten = rewrite(graph)
        verify(rewritten)
        assert (rewritten.inputs, rewritten.outputs) == (graph.inputs, graph.outputs)
        if rewrite is lower:
            assert_lowered(rewritten)
        graph = rewritten
    return graph


def finished(b, *results):
    for i, result in enumerate(results):
        b.output(f"y{i}", result)
    return b.graph()


def rewritten(b, *results, passes=(optimize,), feeds=None, **tolerances):
    """The graph with these results after the passes, which must not have changed its values."""
    graph = finished(b, *results)
    after, feeds = apply(graph, *passes), feeds or feeds_for(graph)
    assert_same(interpret(after, feeds), interpret(graph, feeds), **tolerances)
    return after


def lowered(b, *results, **options):
    return rewritten(b, *results, passes=(optimize, lower), **options)


def in_integers(b, *results, steps=1, **options):
    return rewritten(b, *results, passes=(integer_forms, optimize, lower), steps=steps, **options)


def names(graph):
    return " ".join(node.op.name for node in graph.walk())


def nodes(graph, name):
    return [node for node in graph.walk() if node.op.name == name]


def convolve(b, x, channels, size=3, *, padding=None, groups=1, seed=0):
    """A channels-last convolution with random weights, padded to keep the image's size unless told otherwise."""
    padding, count = size // 2 if padding is None else padding, x.rank - 2
    weights = noise(*[size] * count, x.shape[-1] // groups, channels, seed=seed) / size
    return b.convolve(x, b.constant(weights), [Window(size, 1, 1, padding, padding)] * count, groups=groups)


def convolve_first(b, x, channels, size=3, **options):
    """As a reader of a channels-first format builds it."""
    return b.move_axis(convolve(b, b.move_axis(x, 1, -1), channels, size, **options), -1, 1)
