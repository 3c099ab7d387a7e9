"""OpenVINO refuses legacy files, so each layer is compared with what it makes of the same thing in IR 11."""

import numpy as np
import pytest

import strop
from strop.formats.openvino.read import LEGACY, OPERATORS
from tests.formats.openvino.nets import Const, Net, child, floats, ints, single
from tests.formats.openvino.oracle import assert_alike, native_is_slow, read, run_openvino, run_session

X, POSITIVE, ROWS, STATE = floats(2, 4, 6, 5), floats(2, 4, low=0.1, high=0.9), floats(2, 3), floats(2, 4)
W, BIAS, FACTORS = floats(6, 2, 3, 2), floats(6), floats(4, low=0.5)
STEPS = {"strides": [2, 1], "dilations": [1, 2], "pads_begin": [1, 0], "pads_end": [0, 2]}
V2_STEPS = {"kernel-y": 3, "kernel-x": 2, "stride-y": 2, "dilation-x": 2, "pad-y": 1, "pad-b": 0, "pad-r": 2}
POOL = {"kernel": [3, 2], "strides": [2, 2], "pads_begin": [0, 0], "pads_end": [0, 0]}
PRIORS = {
    "min_size": [8],
    "max_size": [14],
    "aspect_ratio": [2],
    "flip": 1,
    "offset": 0.5,
    "step": 8,
    "variance": [0.1],
}
CLUSTERS = {"width": [9, 20], "height": [12, 7], "offset": 0.5, "clip": 0, "variance": [0.2]}


def modern(operator, *operands, **attributes):
    net = single(operator, *operands, **attributes)
    return run_openvino(read(net), net.feeds)[0]


def layer(type_, operands, expected, **attributes):
    return pytest.param(type_, operands, expected, attributes, id=type_)


def by_openvino(operator, *operands, then=lambda y: y, **attributes):
    return lambda: [then(y) for y in modern(operator, *operands, **attributes)]


def per_channel(vector):
    return vector[:, None, None]


def _recurrent(kind, gates, states):
    w, r, bias, x = floats(4 * gates, 3), floats(4 * gates, 4), floats(4 * gates), floats(2, 5, 3)
    blobs, initial = {"weights": np.hstack([w, r]), "biases": bias}, [STATE * (i + 1) for i in range(states)]
    expected = by_openvino(f"{kind}Cell-4", ROWS, *initial, *map(Const, (w, r, bias)), hidden_size=4, outputs=states)
    yield layer(f"{kind}Cell", [ROWS, *initial], expected, hidden_size=4, blobs=blobs)
    operands = x, *(s[:, None] for s in initial), [5, 5], *(Const(v[None]) for v in (w, r, bias))
    options = {"hidden_size": 4, "direction": "reverse", "outputs": 1 + states, "then": lambda y: y[:, 0]}
    options["activations"] = {"RNN": "tanh", "GRU": "sigmoid,tanh", "LSTM": "sigmoid,tanh,tanh"}[kind]
    expected = by_openvino(f"{kind}Sequence-5", *operands, **options)
    yield layer(f"{kind}Sequence", [x, *initial], expected, hidden_size=4, direction="Backward", blobs=blobs)


_CONVOLVED = by_openvino(
    "GroupConvolution", X, Const(W.reshape(2, 3, 2, 3, 2)), then=lambda y: y + per_channel(BIAS), **STEPS
)
_SPREAD = by_openvino("GroupConvolutionBackpropData", X, Const(W.reshape(2, 2, 3, 3, 2)), **STEPS)
_DENSE, _FILTERS = floats(6, 120), {"output": 6, "group": 2, "blobs": {"weights": W, "biases": BIAS}}
_RENAMED = {
    **{"Ceil": "Ceiling", "Ceiling": "Ceiling", "Neg": "Negative", "Negative": "Negative", "Logistic": "Sigmoid"},
    **{"TanH": "Tanh", "Softplus": "SoftPlus-4", "Softsign": "SoftSign-9", "Copy": "Identity-16", "Softmax": "SoftMax"},
    **{"LogSoftmax": "LogSoftmax-5", "LogSoftMax": "LogSoftmax-5"},
}
_REDUCED = {
    **{
        "Sum": np.sum,
        "Mean": np.mean,
        "Prod": np.prod,
        "Min": np.min,
        "Max": np.max,
        "L1": np.sum,
        "L2": np.linalg.norm,
    },
    **{"And": np.all, "Or": np.any, "LogSumExp": np.logaddexp.reduce},
    "SumSquare": lambda x, axis: (x * x).sum(axis),
    "LogSum": lambda x, axis: np.log(x.sum(axis)),
}
_PERCEIVED = {"alpha": 0.4, "beta": 0.75}
LAYERS = [
    layer("Convolution", [X], _CONVOLVED, kernel=[3, 2], **_FILTERS, **STEPS),
    layer("Convolution", [X], _CONVOLVED, **_FILTERS, **V2_STEPS),
    layer("Convolution", [X, Const(W), Const(BIAS)], _CONVOLVED, kernel=[3, 2], output=6, group=2, **STEPS),
    layer("Deconvolution", [X], _SPREAD, kernel=[3, 2], output=6, group=2, blobs={"weights": W}, **STEPS),
    layer("Pooling", [X], by_openvino("MaxPool", X, rounding_type="ceil", **POOL), **POOL),
    layer("Pooling", [X], by_openvino("AvgPool", X, **POOL), rounding_type="floor", **POOL, **{"pool-method": "avg"}),
    *(
        layer(
            name, [X], X.reshape(2, -1) @ _DENSE.T + BIAS, blobs={"weights": _DENSE, "biases": BIAS}, **{"out-size": 6}
        )
        for name in ("FullyConnected", "InnerProduct")
    ),
    layer("ScaleShift", [X], X * per_channel(FACTORS) + 1, blobs={"weights": FACTORS, "biases": np.ones(4, "f")}),
    layer(
        "BatchNormalization",
        [X],
        (X - per_channel(STATE[0])) / per_channel(np.sqrt(FACTORS + 0.1)),
        epsilon=0.1,
        blobs={"weights": FACTORS, "biases": STATE[0]},
    ),
    layer("PReLU", [X], np.where(X < 0, X * per_channel(FACTORS), X), blobs={"weights": FACTORS}),
    layer("Normalize", [X], X / np.linalg.norm(X, axis=1, keepdims=True) * 3, blobs={"weights": np.float32([3])}),
    *(x for cell in (("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)) for x in _recurrent(*cell)),
    *(layer(name, [X], by_openvino(operator, X, axis=1)) for name, operator in _RENAMED.items()),
    layer("ELU", [X], by_openvino("Elu", X, alpha=0.5), alpha=0.5),
    layer("Quantize", [X, 0.0, 1.0, 0.0, 2.0], by_openvino("FakeQuantize", X, 0.0, 1.0, 0.0, 2.0, levels=4), levels=4),
    layer("Activation", [X], np.tanh(X), type="tanh"),
    layer("ReLU", [X], np.maximum(X, X * 0.1), negative_slope=0.1),
    layer("ReLU6", [X * 4], np.clip(X * 4, 0, 6)),
    layer("Power", [X], (X * 2 + 1) ** 2, power=2, scale=2, shift=1),
    layer("Reciprocal", [POSITIVE], 1 / POSITIVE),
    layer("HardSigmoid", [X * 2], np.clip(X * 0.4 + 0.5, 0, 1)),
    layer("Selu", [X], by_openvino("Selu", X, [1.5], [1.2]), alpha=1.5, gamma=1.2),
    layer("Not", [X.round()], (X.round() == 0).astype("f")),
    layer("Convert", [X], X.astype(np.int32), precision="I32"),
    layer("Eltwise", [X, X * X, X * 3], X * X * 2 - X * 2, operation="sum", coeff=[1, 2, -1]),
    layer("Eltwise", [X, X[:, :, :1, :1]], X * X[:, :, :1, :1], operation="mul"),
    layer("Eltwise", [X, X * X], np.less(X, X * X).astype("f"), operation="less"),
    *(
        layer(f"Reduce{name}", [POSITIVE, [1]], f(POSITIVE, axis=1).astype("f")[:, None])
        for name, f in _REDUCED.items()
    ),
    layer(
        "Norm",
        [X],
        by_openvino("LRN", X, [1], bias=1, size=3, **_PERCEIVED),
        region="across",
        **_PERCEIVED,
        **{"local-size": 3},
    ),
    layer(
        "LRN",
        [X],
        by_openvino("LRN", X, [2, 3], bias=1, size=3, **_PERCEIVED),
        region="same",
        local_size=3,
        **_PERCEIVED,
    ),
    *(
        layer(name, [ROWS, STATE, STATE[0]], ROWS.T @ STATE * 2 + STATE[0], transpose_a=True, alpha=2)
        for name in ("Gemm", "GEMM")
    ),
    layer("ArgMax", [X], X.argmax(1)[:, None].astype("f"), axis=1, top_k=1),
    layer("ArgMax", [ROWS], np.float32([ROWS.argmax(1), ROWS.max(1)]).T[..., None], top_k=1, out_max_val=1),
    layer("TopK", [X, [2]], by_openvino("TopK", X, 2, axis=1, mode="max", sort="index", outputs=2), axis=1),
    layer("Permute", [X], X.transpose(0, 2, 1, 3), order=[0, 2]),
    layer("Reshape", [X], X.reshape(2, 2, 2, 6, 5), dim=[2, -1], axis=1, num_axes=1),
    layer("Reshape", [X, [0.0, -1.0]], X.reshape(2, -1)),
    layer("Reshape", [X], X.reshape(8, 30)),
    layer("Flatten", [X], X.reshape(2, 24, 5), axis=1, end_axis=2),
    *(layer(name, [X], lambda: [X[:, :1], X[:, 1:]], axis=1) for name in ("Split", "Slice")),
    layer("Crop", [X], X[:, :, 1:4, 2:4], axis=[2, 3], offset=[1, 2], dim=[3, 2]),
    layer("Crop", [X], X[:, :, 1:4], axis=[2], crop_begin=[1], crop_end=[2]),
    layer("Crop", [X, floats(1, 1, 3, 2)], X[:, :, 1:4, 2:4], axis=[2, 3], offset=[1, 2]),
    layer("StridedSlice", [X, [1, 1], [1, 3], [1, 1]], X[:, 1:3], begin_mask=[0, 1], end_mask=[0, 1]),
    layer("Tile", [ROWS], np.tile(ROWS, [1, 3]), axis=1, tiles=3),
    layer(
        "Pad",
        [ROWS],
        np.pad(ROWS, [(0, 1), (2, 0)], constant_values=3),
        pads_begin=[0, 2],
        pads_end=[1, 0],
        pad_value=3,
    ),
    layer("Gather", [X, np.float32([3, 0])], X[:, [3, 0]], axis=1),
    layer("Shape", [X], np.int32(X.shape)),
    layer("Fill", [[2, 3], [1.5]], np.full((2, 3), 1.5, "f")),
    layer("OneHot", [np.int32([2, 0])], np.float32([[0, 0, 5], [5, 0, 0]]), depth=3, on_value=5),
    layer("Resample", [X], X.repeat(2, 2).repeat(2, 3), type="caffe.ResampleParameter.NEAREST", factor=2),
    layer(
        "Interp",
        [X],
        by_openvino("Interpolate", X, [9, 7], axes=[2, 3], mode="linear", align_corners=True),
        height=9,
        width=7,
    ),
    *(
        layer(
            name, [X, floats(1, 3, 48, 40)], by_openvino(name, [6, 5], [48, 40], then=lambda y: y[None], **more), **more
        )
        for name, more in (("PriorBox", PRIORS), ("PriorBoxClustered", CLUSTERS))
    ),
]


def network_of(type_, operands, expected, attributes):
    """And its right results."""
    expected = expected() if callable(expected) else [expected]
    return single(type_, *operands, version=7, shapes=[y.shape for y in expected], **attributes), expected


@native_is_slow
@pytest.mark.parametrize(("type_", "operands", "expected", "attributes"), LAYERS)
def test_layer(type_, operands, expected, attributes, backend, tmp_path):
    net, expected = network_of(type_, operands, expected, attributes)
    session = strop.Session(net.save(tmp_path), backend=backend, cache=False)
    assert_alike(run_session(session, net.feeds), expected, 1e-4)


def test_every_layer_has_a_case():
    own = {name for name, it in LEGACY.items() if name not in OPERATORS or it.lower is not OPERATORS[name].lower}
    assert own - {x.id for x in LAYERS} == {"Const", "Memory"}  # in operands, and below


def test_the_oldest_spelling(backend, tmp_path):
    """No Input layer, attributes in an element of the type's name, float16 blobs under the layer, and a mean."""
    x, weights = floats(1, 2, 1, 1), floats(3, 2).astype(np.float16)
    dims = "<dim>1</dim><dim>2</dim><dim>1</dim><dim>1</dim>"
    (tmp_path / "old.bin").write_bytes(weights.tobytes())
    (tmp_path / "old.xml").write_text(f"""<Net name="old" version="2" batch="1"><layers>
        <layer name="fc" type="FullyConnected" precision="FP16" id="1"><fc_data out-size="3"/>
        <input><port id="0">{dims}</port></input><output><port id="1"><dim>1</dim><dim>3</dim></port></output>
        <weights offset="0" size="12"/></layer></layers><edges/><pre-process reference-layer-name="fc">
        <channel id="1"><mean value="2"/></channel><channel id="0"><mean value="1"/></channel></pre-process></Net>""")
    results = strop.Session(tmp_path / "old.xml", backend=backend).run({"fc": x})
    assert_alike([results["fc"]], [(x[..., 0, 0] - np.float32([1, 2])) @ weights.astype("f").T])


def centred(mean):
    net = single("Copy", X, version=5, shapes=[X.shape])
    section = child(net.root, "pre-process", {"mean-precision": "U8"})
    for index, plane in enumerate(mean):
        child(child(section, "channel", {"id": index}), "mean", net.store(plane))
    return net


def test_a_mean_picture(tmp_path):
    mean = ints(4, 6, 5, low=0, dtype=np.uint8)
    assert_alike([strop.Session(centred(mean).save(tmp_path))(X)], [X - mean])


def remembering():
    net = Net(6)
    total = net.add("Eltwise", ROWS, net.add("Memory", shapes=[(2, 3)], id="r", index=1), shapes=[(2, 3)])
    net.add("Memory", total, outputs=0, id="r", index=0)
    net.add("Copy", total, shapes=[(2, 3)])
    return net


def test_memory(backend, tmp_path):
    session = strop.Session(remembering().save(tmp_path), backend=backend)
    assert_alike([session(ROWS) for _ in range(3)], [ROWS, ROWS * 2, ROWS * 3])


def running_sum(x):
    net = Net(6)
    net.add("TensorIterator", x, ROWS[:, None], shapes=[x.shape, (2, 1, 3)])
    body = Net(6, inside=net)
    body.add("Eltwise", ROWS[:, None], ROWS[:, None], shapes=[(2, 1, 3)])
    body.layers[:], body.edges[:] = body.layers[2:], []  # its ports are open
    ports = [{"external_port_id": i, "internal_layer_id": 2, "internal_port_id": min(i, 2)} for i in range(4)]
    inputs, outputs = ([sliced | {"axis": 1}, whole] for sliced, whole in (ports[:2], ports[2:]))
    net.attach(body, inputs, outputs, [{"from-layer": 2, "from-port": 2, "to-layer": 2, "to-port": 1}])
    return net


def test_tensor_iterator(backend, tmp_path):
    net = running_sum(x := floats(2, 5, 3))
    expected = x.cumsum(1) + ROWS[:, None]
    assert_alike(strop.Session(net.save(tmp_path), backend=backend)(*net.feeds), [expected, expected[:, -1:]])


def test_a_result_unlike_the_declared_one_is_an_error(tmp_path):
    with pytest.raises(strop.ModelError, match=r"\(ReLU\): it gives float32\[2, 3\], but .* \[3, 2\]"):
        strop.load(single("ReLU", ROWS, version=5, shapes=[(3, 2)]).save(tmp_path))
