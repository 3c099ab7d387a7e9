"""Legacy layers with weights or windows. Weights are blobs without a shape, or in IR 7 sometimes further inputs."""

from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.errors import UnsupportedError
from strop.formats.openvino.read.operators import recurrent, state
from strop.formats.openvino.read.registry import Node, also_legacy, legacy_layer
from strop.ir.dims import product
from strop.ir.graph import Value
from strop.ir.types import F32

also_legacy("TensorIterator")


@legacy_layer("Const")
def constant(b: GraphBuilder, n: Node) -> Value:
    return b.reshape(n.blob(next(iter(n.layer.blobs), "custom")), n.layer.outputs[0].shape)


def _bias(n: Node, given: Value | None = None) -> Value | None:
    bias = given or (n.blob("biases") if "biases" in n.layer.blobs else None)
    return bias if bias and bias.size != 0 else None


def _spatial(n: Node, type_: str, changes: dict[str, object]) -> Node:
    """With the lists of later versions in the place of IR 2's numbers for x and y."""
    if n.has("kernel"):
        return n.recast(type_, 1, {"pads_end": n.integers("pads_end", n.integers("pads_begin")), **changes})
    before = [n.integer(f"pad-{axis}", 0) for axis in "yx"]
    lists = {
        "kernel": [n.integer(f"kernel-{axis}") for axis in "yx"],
        "strides": [n.integer(f"stride-{axis}", 1) or 1 for axis in "yx"],
        "dilations": [n.integer(f"dilation-{axis}", 1) for axis in "yx"],
        "pads_begin": before,
        "pads_end": [n.integer(f"pad-{side}", size) for side, size in zip("br", before, strict=True)],
    }
    return n.recast(type_, 1, {**lists, **changes})


@legacy_layer("Convolution", "Deconvolution", ranks="3+")
def convolution(b: GraphBuilder, n: Node, x: Value, weights: Value | None = None, bias: Value | None = None) -> Value:
    groups, forward = n.positive("group", 1), n.type == "Convolution"
    node = _spatial(n, "GroupConvolution" if forward else "GroupConvolutionBackpropData", {})
    channels = [n.positive("output") // groups, x.shape[1] // groups][:: 1 if forward else -1]
    inputs = [x, b.reshape(weights or n.blob("weights"), [groups, *channels, *node.integers("kernel", least=1)])]
    if not forward and n.text("auto_pad", "").startswith("same"):
        steps = node.integers("strides", [1] * (x.rank - 2), count=x.rank - 2)
        inputs.append(b.tensor([size * step for size, step in zip(x.shape[2:], steps, strict=True)]))
    return b.scale(node.lower(*inputs), bias=_bias(n, bias))


@legacy_layer("Pooling")
def pooling(b: GraphBuilder, n: Node, x: Value) -> Value:
    """As in Caffe, sizes round up by default, and no window starts in the padding."""
    rounding = n.keyword("rounding_type" if n.has("rounding_type") else "rounding-type", "ceil", "floor")
    floor = rounding == "floor" or n.text("auto_pad", "") == "valid"
    kind = n.choice("pool-method", {"max": "MaxPool", "avg": "AvgPool"}, "max")
    return _spatial(n, kind, {"rounding_type": "floor" if floor else "ceil_torch"}).lower(x)


@legacy_layer("FullyConnected", "InnerProduct")
def dense(b: GraphBuilder, n: Node, x: Value, weights: Value | None = None, bias: Value | None = None) -> Value:
    """A sequence keeps its leading axes, which only the declared result tells from an image."""
    x = x if x.rank == len(n.layer.outputs[0].shape) == 3 else b.flatten(x)
    return b.dense(x, b.reshape(weights or n.blob("weights"), [n.positive("out-size"), x.shape[-1]]), _bias(n, bias))


@legacy_layer("ScaleShift")
def scale_shift(b: GraphBuilder, n: Node, x: Value, weights: Value | None = None, bias: Value | None = None) -> Value:
    weights = weights or (n.blob("weights") if "weights" in n.layer.blobs else None)
    return b.scale(b.cast(x, F32), weights, _bias(n, bias), layout="NCHW" if x.rank > 1 else "NHWC")


@legacy_layer("BatchNormalization")
def batch_norm(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.batch_norm(x, None, None, n.blob("biases"), n.blob("weights"), epsilon=n.real("epsilon"))


@legacy_layer("PReLU")
def prelu(b: GraphBuilder, n: Node, x: Value) -> Value:
    return b.prelu(x, n.blob("weights"))


@legacy_layer("Normalize")
def normalize(b: GraphBuilder, n: Node, x: Value) -> Value:
    axes = b.constant(list(range(1, x.rank if n.flag("across_spatial") else 2)))
    return b.scale(n.recast("NormalizeL2", 1, {"eps": n.real("eps", 1e-10)}).lower(x, axes), n.blob("weights"))


def _cell_weights(b: GraphBuilder, n: Node, x: Value, directions: Sequence[int]) -> list[Value]:
    """One blob has a row for each gate and unit: first for the input, and then for the state."""
    size, hidden = x.shape[-1], n.positive("hidden_size")
    both = b.reshape(n.blob("weights"), [*directions, -1, size + hidden])
    bias = b.reshape(_bias(n) or b.full([product(both.shape[:-1])], 0.0), [*directions, -1])
    return [*b.split(both, [size, hidden], -1), bias]


@legacy_layer("RNNCell", "GRUCell", "LSTMCell", ranks="2")
def cell(b: GraphBuilder, n: Node, x: Value, *states: Value) -> list[Value]:
    return recurrent.one_step(b, n, x, *states, *_cell_weights(b, n, x, []))


@legacy_layer("RNNSequence", "GRUSequence", "LSTMSequence", ranks="3")
def sequence(b: GraphBuilder, n: Node, x: Value, *states: Value) -> list[Value]:
    count = 2 if n.type == "LSTMSequence" else 1
    if n.text("direction", "forward").lower() == "bidirectional" or len(states) > count:
        raise UnsupportedError("a legacy sequence must have one direction, and no lengths")
    time_axis = n.integer("axis", 1)
    x = b.move_axis(x, time_axis, 1)
    initial = [b.reshape(s, [x.shape[0], 1, -1]) for s in states] or [b.constant([[[0.0]]])] * count
    lengths, weights = b.tensor([x.shape[1]]), _cell_weights(b, n, x, [1])
    y, *last = recurrent.sequence(b, n, x, *initial, lengths, *weights)
    return [b.move_axis(y[:, 0], 1, time_axis), *(state[:, 0] for state in last)]


@legacy_layer("Memory")
def memory(b: GraphBuilder, n: Node, x: Value | None = None) -> list[Value]:
    """One layer reads a variable, and another with the same id writes it."""
    n = n.recast(n.type, 0, {"variable_id": n.text("id")})
    return [state.assign(b, n, x) if x else state.read_value(b, n)]
