"""The public builder. ONNX's reference operators are the oracle of the layers."""

import inspect
import re
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import strop
from strop.backends.cpu.compiler import generate
from strop.backends.cpu.targets import host_target
from strop.builder.rearranging import depth_to_space, space_to_depth
from strop.ops.elementwise import FUNCTIONS
from strop.passes import optimize
from tests.formats.caffe.helpers import normal
from tests.formats.tengine import oracle

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/builder.md").read_text("utf-8")
X, W, T, BIAS, C, LINE = normal((2, 4, 7, 6), (6, 2, 3, 2), (4, 3, 3, 2), (6,), (4,), (6, 4, 3))


def onnx_op(name, *inputs, **attributes):
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    node = helper.make_node(name, ["" if x is None else f"x{i}" for i, x in enumerate(inputs)], ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, feeds)[0]


def resized(size, mode, coordinates):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return onnx_op("Resize", X, None, None, np.array([2, 4, *size]), **options)


LAYERS = {
    "conv": (
        lambda b, x: b.conv(x, W, BIAS, stride=(2, 1), padding=[(1, 0), 2], dilation=(1, 2), groups=2),
        lambda: onnx_op("Conv", X, W, BIAS, strides=[2, 1], pads=[1, 2, 0, 2], dilations=[1, 2], group=2),
    ),
    "conv same": (
        lambda b, x: b.conv(x, W.transpose(2, 3, 1, 0), stride=2, padding="same", groups=2, weights_layout="HWIO"),
        lambda: oracle.conv(X, W, 0, (2, 2), pads=[(1, 1), (0, 0)], groups=2),
    ),
    "conv_transpose": (
        lambda b, x: b.conv_transpose(x, T, BIAS, stride=2, padding=(1, 0), output_padding=(0, 1), groups=2),
        lambda: oracle.deconv(X, T, BIAS, (2, 2), [(1, 1), (0, 0)], (0, 1), groups=2),
    ),
    "conv_transpose same": (
        lambda b, x: b.conv_transpose(x, T.transpose(2, 3, 1, 0), stride=2, padding="same", weights_layout="HWOI"),
        lambda: onnx_op("ConvTranspose", X, T, strides=[2, 2], pads=[0, 0, 1, 0]),
    ),
    "max_pool": (
        lambda b, x: b.max_pool(x, 2, ceil=True),
        lambda: onnx_op("MaxPool", X, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    ),
    "avg_pool": (lambda b, x: b.avg_pool(x, 3, stride=2, padding="same"), lambda: oracle.pool(X, True, 3, 2, -1, 0)),
    "avg_pool with padding": (
        lambda b, x: b.avg_pool(x, 3, stride=2, padding=1, ceil=True, count_padding=True),
        lambda: oracle.pool(X, True, 3, 2, 1, 1),
    ),
    "global_avg_pool": (lambda b, x: b.global_avg_pool(x), lambda: X.mean((2, 3))),
    "global_max_pool": (lambda b, x: b.global_max_pool(x, keep=True), lambda: X.max((2, 3), keepdims=True)),
    "nearest": (lambda b, x: b.resize(x, scale=(2, 1.5)), lambda: resized((14, 9), "nearest", "asymmetric")),
    "linear": (lambda b, x: b.resize(x, (5, 10), mode="linear"), lambda: resized((5, 10), "linear", "half_pixel")),
    "aligned": (
        lambda b, x: b.resize(x, 9, mode="linear", align_corners=True),
        lambda: resized((9, 9), "linear", "align_corners"),
    ),
    "scale": (lambda b, x: b.scale(x, C, -C), lambda: (X - 1) * C[:, None, None]),
    "batch_norm": (
        lambda b, x: b.batch_norm(x, C, -C, 2 * C, C * C, epsilon=0.1),
        lambda: ((X.T - 2 * C[:, None]) / np.sqrt(C * C + 0.1)[:, None] * C[:, None] - C[:, None]).T,
    ),
    "prelu": (lambda b, x: b.prelu(x, C), lambda: np.where(X > 0, X, X * C[:, None, None])),
}


def result(build, x=X, backend="reference", shape=None, **options):
    b = strop.GraphBuilder(**options)
    b.output("y", build(b, b.input("x", shape or x.shape, x.dtype)))
    return strop.Session(b.graph(), backend=backend)(x)


def check(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("engine", ["reference", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_both_layouts_and_any_size(name, engine):
    build, expected = LAYERS[name][0], LAYERS[name][1]()
    check(result(build, X, engine, ["n", 4, "h", "w"]), expected)
    check(result(build, np.moveaxis(X, 1, -1), engine, layout="NHWC"), np.moveaxis(expected, 1, -1))


def test_a_layer_may_have_its_own_layout_and_any_number_of_spatial_axes():
    y = result(lambda b, x: b.conv(x, LINE, padding=1, layout="NCHW"), X[..., 0], layout="NHWC")
    check(y, onnx_op("Conv", X[..., 0], LINE, pads=[1, 1]))


def test_layers_over_the_last_axis_and_activations():
    check(result(lambda b, x: b.dense(x, LINE[..., 0].T, C)), X @ LINE[..., 0] + C)
    check(result(lambda b, x: b.layer_norm(x, BIAS, BIAS)), onnx_op("LayerNormalization", X, BIAS, BIAS))
    check(result(lambda b, x: b.silu(b.flatten(x, 1, 2))), (X / (1 + np.exp(-X))).reshape(2, 28, 6))


def test_weights_come_from_arrays_files_and_functions(tmp_path):
    np.save(tmp_path / "w é.npy", np.asfortranarray(W.astype(">f8")))
    calls = []
    for source in (tmp_path / "w é.npy", str(tmp_path / "w é.npy"), W.tolist(), lambda: calls.append(1) or W):
        check(result(lambda b, x, w=source: b.conv(x, w, groups=2)), oracle.conv(X, W, groups=2))
    assert calls == [1]
    np.save(tmp_path / "w.npy", W)
    assert not strop.GraphBuilder().weights(tmp_path / "w.npy").data.flags.owndata


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_scale_folds_into_the_convolution_before_it(layout):
    def operations(finish):
        b = strop.GraphBuilder(layout=layout)
        b.output("y", finish(b, b.conv(b.input("x", [1, 4, 4, 4]), W, BIAS, groups=2)))
        return b.graph(), [getattr(node.op, "function", node.op.name) for node in optimize(b.graph()).nodes]

    (plain, before), (scaled, after) = operations(lambda b, x: x), operations(lambda b, x: b.scale(x, BIAS, BIAS))
    assert after == before
    x, vector = X[:1, :, :4, :4], BIAS[:, None, None] if layout == "NCHW" else BIAS
    check(strop.Session(scaled)(x), strop.Session(plain, backend="reference")(x) * vector + vector)


@pytest.mark.parametrize(("count", "dtype"), [(1, np.float32), (2, np.int32), (9, np.float32)])
def test_add_n_sums_in_one_pass(count, dtype, backend):
    b, terms = strop.GraphBuilder(), np.arange(count * 6, dtype=dtype).reshape(count, 2, 3)
    b.output("y", b.add_n([b.input(f"x{i}", ["n", 3], dtype) for i in range(count)]))
    np.testing.assert_array_equal(strop.Session(b.graph(), backend=backend)(*terms), terms.sum(0, dtype), strict=True)
    assert backend == "reference" or len(generate(b.graph(), host_target()).steps) <= 1


def test_add_n_checks_sizes_that_only_a_run_knows(backend):
    b = strop.GraphBuilder()
    b.output("y", b.add_n([b.input("a", [None]), b.input("b", [None])]))
    with pytest.raises(strop.InputError, match="must agree"):
        strop.Session(b.graph(), backend=backend)([1, 2], [1])


def test_loops_branches_state_and_quantization(backend):
    b = strop.GraphBuilder()
    x = b.input("x", [], np.int8, quantization=b.quantization(0.5, -1))
    b.variable("total", b.constant(0.0))
    (y,) = b.while_loop(lambda y: y < 100, lambda y: [y * 2], [b.dequantize(x)])
    b.assign("total", b.read("total") + b.branch(y > 120, lambda: [y], lambda: [-y])[0])
    b.output("total", b.read("total"))
    session = strop.Session(b.graph(), backend=backend)
    assert [session(np.int8(x)) for x in (1, 13)] == [128, 128 - 112]


MISTAKES = [
    (lambda b, x: b.conv(x, W), "channels of the input and of the weights must agree, got 4 and 2"),
    (lambda b, x: b.conv(x, W, C, groups=2), "length of the bias and the number of channels must agree, got 4 and 6"),
    (lambda b, x: b.conv(x, LINE), "must have 4 axes"),
    (lambda b, x: b.conv(x, W, groups=2, stride=0), "stride must be a whole number of at least 1, got 0"),
    (lambda b, x: b.conv(x, W, groups=2, padding=(1, 1, 1, 1)), "one for each of the 2 spatial axes"),
    (lambda b, x: b.conv(x, W, groups=2, padding="SAME"), "'same', 'valid' or numbers"),
    (lambda b, x: b.conv(x, W, weights_layout="NCHW"), "an order of O, I and HW"),
    (lambda b, x: b.conv(x, "absent.npy"), "cannot read the weights absent.npy"),
    (lambda b, x: b.conv(x, __file__), "not a .npy file"),
    (lambda b, x: b.conv(x, lambda: None), "weights must be numbers"),
    (lambda b, x: b.conv(X, W), "expected a value"),
    (lambda b, x: b.conv_transpose(x, T, groups=3), "4 input channels cannot form 3 groups"),
    (lambda b, x: b.max_pool(x, 2.5), "whole number"),
    (lambda b, x: b.max_pool(x[0, 0], 2), "an image has"),
    (lambda b, x: b.scale(x, C, layout="NHWC"), "must agree, got 4 and 6"),
    (lambda b, x: b.scale(x, C, layout="CHW"), "'NCHW' or 'NHWC'"),
    (lambda b, x: b.dense(x, W), r"\[outputs, inputs\]"),
    (lambda b, x: b.dense(x, LINE[..., 0]), "got 6 and 4"),
    (lambda b, x: b.resize(x), "either a size or a scale"),
    (lambda b, x: b.resize(x, scale=float("nan")), "scale must be positive"),
    (lambda b, x: b.resize(x, 3, mode="cubic"), "cubic"),
    (lambda b, x: b.add_n([x, x[:1]]), "must agree, got 2 and 1"),
    (lambda b, x: b.add_n([x, x[0]]), "shapes must agree"),
    (lambda b, x: b.add_n([x, b.cast(x, np.int32)]), "one type"),
    (lambda b, x: b.add_n([]), "at least one"),
    (lambda b, x: b.map("cube", x), "cube"),
    (lambda b, x: x + strop.GraphBuilder().input("z", [1]), "another builder"),
    (lambda b, x: b.while_loop(lambda y: b.sum(y) > 0, lambda y: y, [x]), "must return a list"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_raises_at_its_line(mistake, message):
    b = strop.GraphBuilder()
    with pytest.raises(strop.ModelError, match=message) as caught:
        mistake(b, b.input("x", X.shape))
    assert mistake.__code__.co_firstlineno in [frame.lineno for frame in traceback.extract_tb(caught.tb)]


def test_the_page_runs_and_its_methods_exist_as_it_lists_them(capsys):
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    assert capsys.readouterr().out == "(2, 10)\n"
    listed = [call for row in re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE) for call in row.strip("`").split("`, `")]
    assert len(listed) > 70
    for name, arguments in (call.split("(", 1) for call in listed):
        promised = inspect.signature(eval(f"lambda {arguments[:-1]}: None", {"float32": np.float32})).parameters
        real = inspect.signature(getattr(strop.GraphBuilder(), name, strop.GraphBuilder)).parameters
        for want, have in zip(promised.values(), list(real.values())[: len(promised)], strict=True):
            assert (want.name, want.kind, want.default) == (have.name, have.kind, have.default), name
    assert [name for name in FUNCTIONS if f"`{name}`" not in PAGE] == []


@pytest.mark.slow
def test_the_resnet_example_knows_a_parrot(models):
    files = [models / "inputs/parrot.jpg", models / "inputs/imagenet_labels.txt"]
    printed = subprocess.check_output([sys.executable, ROOT / "examples/resnet18.py", *files], text=True)
    assert "#88 macaw" in printed.splitlines()[0]


@pytest.mark.parametrize("move", [depth_to_space, space_to_depth])
def test_a_block_of_no_size_is_refused(move):
    b = strop.GraphBuilder()
    with pytest.raises(strop.ModelError, match="at least 1, got 0"):
        move(b, b.input("x", [1, 4, 2, 2]), 0, blocks_first=False)
