"""Small files that ask for a great deal, each with the limit that refuses it."""

import copy
import functools

import flatbuffers
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.formats.onnx.helpers import Fixed, ints, one_node, parsed
from tests.formats.tflite.cases.control import function
from tests.formats.tflite.cases.sparse import sparse
from tests.formats.tflite.models import Tensor, const, op, packed, state, tables, written
from tests.formats.tflite.oracle import x

ONE = np.ones(1, "float32")


def _chain(start, step, count, inputs="float[N] x"):
    """`start` makes v0, and `step` each next value, {b}, from the last, {a}."""
    steps = " ".join(step.format(a=f"v{n}", b=f"v{n + 1}") for n in range(count))
    return parsed(f"g ({inputs}) => (float[] y) {{ {start} {steps} y = Identity(v{count}) }}")


def _functions(depth, body):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    bodies = [*(body.format(f=f"local.f{n + 1}") for n in range(depth)), "y = Relu(x)"]
    functions = " ".join(f"{header} f{n} (x) => (y) {{ {text} }}" for n, text in enumerate(bodies))
    return parsed(f"g (float[2] x) => (float[] y) {{ y = local.f0(x) }} {functions}")


def _nested_loops(depth):
    """Each body changes the size of what it carries, so each is built twice for each building of the one around it."""
    body = "y{0} = Concat <axis = 0> (v{0}, x)"
    for level in reversed(range(1, depth)):
        inner = f"b (int64 i{level}, bool c{level}, float[] v{level}) => (bool d{level}, float[] y{level})"
        loop = f"{inner} {{ d{level} = Identity(c{level}) {body.format(level)} }}".replace("{", "{{").replace("}", "}}")
        body = f"z{{0}} = Loop <body = {loop}> (n, , x) y{{0}} = Concat <axis = 0> (v{{0}}, z{{0}})"
    return parsed(f"g (float[2] x, int64 n) => (float[] y0) {{ v0 = Identity(x) {body.format(0)} }}")


def _many_nodes(count):
    graph = b"\x0a\x00" * count
    return b"\x08\x08\x3a" + bytes(len(graph) >> shift & 127 | 128 for shift in (0, 7, 14)) + b"\0" + graph


def sparse_initializer(side=1 << 15):
    model = onnx.ModelProto.FromString(parsed("g () => (float[] y) { y = Relu(s) }"))
    values, indices = numpy_helper.from_array(ONE, "s"), numpy_helper.from_array(ints(0))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [side, side]))
    return model.SerializeToString()


def _onnx(*node, **attributes):
    return lambda: one_node(*node, **attributes)[0]


def _calls(depth, width):
    """Each subgraph calls the next `width` times."""
    graph = function(lambda a: [op("NEG", a)], ("float32", (2,)))
    for _ in range(depth):
        call = functools.partial(op, "STABLEHLO_COMPOSITE", decompositionSubgraphIndex=graph)
        graph = function(lambda a, call=call: [call(a)], ("float32", (2,)))
    model = tables(graph)
    for subgraph in model.subgraphs:
        subgraph.operators *= width
    return packed(model)


class _Once:
    """A table that is written once, however often it is listed."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def _aliased_tables():
    model = tables(op("NEG", x(2)))
    (graph,) = model.subgraphs
    graph.operators = [_Once(graph.operators[0])] * 3000
    model.subgraphs = [_Once(graph)] * 3000
    return packed(model)


def _aliased_names():
    model, builder = tables(op("NEG", x(2))), type("Sharing", (flatbuffers.Builder,), {})()
    builder.CreateString = functools.cache(builder.CreateString)
    tensors = model.subgraphs[0].tensors
    tensors[0].name = "n" * 500_000
    tensors += [copy.copy(tensors[0]) for _ in range(3000)]
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _aliased_buffers():
    model = tables(op("ADD_N", *(Tensor("INT4", (1 << 20,), raw=b"\1") for _ in range(2000))))
    model.buffers[1].data = np.ones(1 << 19, "uint8")
    for tensor in model.subgraphs[0].tensors[1:]:
        tensor.buffer = 1
    return packed(model)


def _sparse_tensor():
    tensor = sparse(np.eye(2, dtype="float32"))
    tensor.shape = (1 << 15, 1 << 15)
    return written(op("DENSIFY", tensor))


_HUGE = Fixed(ints(1 << 20, 1 << 20))
_SEED = "v0 = Constant <value = float[1] {1}> ()"
_SIZE = "v0 = Shape(x) s = Constant <value = int64 {3}> () t = Constant <value = int64 {4}> ()"
_DOUBLING = "{b}p = Div({a}, s) {b}q = Div({a}, t) {b} = Add({b}p, {b}q)"
_AXES = ", ".join(f"N{n}" for n in range(30))
_PADS = f"p = Constant <value = int64[60] {{{', '.join('1' * 60)}}}> () v0 = Pad(x, p)"

BOMBS = {
    "functions that double": ("NODES", lambda: _functions(30, "h = {f}(x) y = {f}(h)")),
    "functions within functions": ("NESTING", lambda: _functions(100, "y = {f}(x)")),
    "too many nodes": ("NODES", lambda: _many_nodes(600_000)),
    "loops within loops": ("GROWTH", lambda: _nested_loops(25)),
    "ConstantOfShape": ("TENSOR", _onnx("ConstantOfShape", _HUGE)),
    "Expand": ("TENSOR", _onnx("Expand", Fixed(ONE), _HUGE)),
    "Tile": ("TENSOR", _onnx("Tile", ONE[None], _HUGE)),
    "Range": ("TENSOR", _onnx("Range", *(Fixed(np.int64(n)) for n in (0, 1 << 40, 1)))),
    "a constant that doubles": ("FOLDING", lambda: _chain(_SEED, "{b} = Concat <axis = 0> ({a}, {a})", 40)),
    "slow work on constants": (
        "FOLDING",
        lambda: _chain(_SEED, "{b}h = Concat <axis = 0> ({a}, {a}) {b} = Erf({b}h)", 40),
    ),
    "a window over a constant": (
        "FOLDING",
        _onnx("MaxPool", Fixed(ONE[None, None]), kernel_shape=[1 << 28], auto_pad="SAME_UPPER"),
    ),
    "a sparse initializer": ("FOLDING", sparse_initializer),
    "a long Reshape target": ("RANK", _onnx("Reshape", ONE, Fixed(np.ones(5000, "int64")))),
    "a long target that is fed": ("GROWTH", _onnx("ConstantOfShape", np.broadcast_to(np.int64(1), 1 << 24))),
    "SplitToSequence": ("GROWTH", _onnx("SplitToSequence", np.broadcast_to(ONE, 1 << 30))),
    "many padded axes": ("FORMULA_TERMS", lambda: _chain(_PADS, "", 0, f"float[{_AXES}] x")),
    "subgraphs that double": ("GROWTH", lambda: _calls(30, 2)),
    "subgraphs within subgraphs": ("NESTING", lambda: _calls(40, 1)),
    "tables listed again and again": ("GROWTH", _aliased_tables),
    "one name for many tensors": ("FOLDING", _aliased_names),
    "one buffer for many tensors": ("FOLDING", _aliased_buffers),
    "a sparse tensor": ("FOLDING", _sparse_tensor),
    "a state": ("FOLDING", lambda: written(op("NEG", state((1 << 30,))))),
    "FILL": ("TENSOR", lambda: written(op("FILL", [1 << 20, 1 << 20], 1.0, out="float32"))),
    "RFFT2D": (
        "FOLDING",
        lambda: written(op("REAL", op("RFFT2D", x(1, 1), [1, 65537], out="complex64"), out="float32")),
    ),
    "RESIZE_NEAREST_NEIGHBOR": ("FOLDING", lambda: written(op("RESIZE_NEAREST_NEIGHBOR", x(1, 1, 1, 1), [1 << 30, 1]))),
    "REDUCE_WINDOW": (
        "GROWTH",
        lambda: written(
            op(
                "REDUCE_WINDOW",
                Tensor(shape=(1 << 30,), fed=True),
                0.0,
                *(const([n], "int64") for n in (1 << 29, 1, 1)),
                reduceFunction=1,
            )
        ),
    ),
}

# These are harmless: a formula that grows long is left to the run.
GROWING_FORMULAS = {
    "a size that squares": lambda: _chain(_SIZE, "{b} = Mul({a}, {a})", 40),
    "quotients within quotients": lambda: _chain(_SIZE, "{b}h = Mul({a}, t) {b} = Div({b}h, s)", 400),
    "a formula that doubles": lambda: _chain(_SIZE, _DOUBLING, 40),
}
