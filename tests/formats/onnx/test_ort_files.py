"""What ONNX Runtime saves after optimizing: `.ort` files, and networks in its NCHWc layout."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import strop
from strop.compat import onnxruntime as stand_in
from strop.formats.onnx.read import blocked
from tests.formats.onnx import test_features
from tests.formats.onnx.helpers import Fixed, assert_close, one_node, oracle, parsed, real, run

LEVELS = onnxruntime.GraphOptimizationLevel


def optimized(model, path, level=LEVELS.ORT_ENABLE_ALL):
    """The bytes that ONNX Runtime saves, in the format that the path's suffix names."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    onnxruntime.InferenceSession(model, options)
    return path.read_bytes()


def network(width):
    """It has each thing that the NCHWc optimizer rewrites. Its channels differ in size, as trained ones do."""
    text = f"""g (float[n, 3, 12, 12] x, float[n, 20, 12, 12] side) => (float[] y, float[] z) {{
        a0 = Conv <pads = [1, 1, 1, 1]> (x, first, bias)  a = Relu(a0)
        d0 = Conv <pads = [1, 1, 1, 1], group = {width}> (a, depthwise)  d = HardSigmoid(d0)
        e0 = Conv(side, entry)  e1 = Add(e0, d)  e = Sigmoid(e1)
        mean = GlobalAveragePool(e)  gate = Conv(mean, square)  shifted = Add(e, gate)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (shifted)
        q = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (p)
        scales = Constant <value = float[4] {{1, 1, 2, 2}}> ()
        u = Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
            (q, , scales)
        v = Resize <mode = "linear"> (q, , scales)
        c = Concat <axis = 1> (u, v)  f = Conv(c, last)  y = Transpose <perm = [0, 2, 3, 1]> (f)
        z = GlobalMaxPool(a) }}"""
    model = onnx.load_from_string(parsed(text, 17))
    shapes = {"first": (width, 3, 3, 3), "depthwise": (width, 1, 3, 3), "entry": (width, 20, 1, 1), "bias": (width,)}
    shapes |= {"square": (width, width, 1, 1), "last": (10, 2 * width, 1, 1)}
    for name, shape in shapes.items():
        weights = (real(*shape[::-1], scale=0.2) * np.exp(real(shape[0], scale=0.7))).T
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model.SerializeToString(), {"x": real(2, 3, 12, 12), "side": real(2, 20, 12, 12)}


@pytest.mark.parametrize(("width", "suffix", "backend"), [(32, ".onnx", "reference"), (20, ".ort", "native")])
def test_an_optimized_network(width, suffix, backend, tmp_path):
    model, feeds = network(width)
    assert_close(run(optimized(model, tmp_path / f"saved{suffix}"), feeds, backend), oracle(model, feeds))


def in_blocks(block, outputs, inputs):
    """One convolution as the optimizer writes it for vectors of `block` floats, and the same convolution plain."""
    weights = (real(inputs, outputs) * np.exp(real(outputs))).T.reshape(outputs, inputs, 1, 1)
    stored = weights.reshape(-1, block, inputs // block, block).transpose(0, 2, 3, 1).reshape(weights.shape)
    plain, feeds = one_node("Conv", real(1, inputs, 2, 2), Fixed(weights))
    model = onnx.load_from_string(plain)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(stored, "in1"))
    del model.graph.node[:]
    model.graph.node.extend([
        helper.make_node("ReorderInput", ["in0"], ["a"], domain=blocked.DOMAIN),
        helper.make_node("Conv", ["a", "in1"], ["b"], domain=blocked.DOMAIN),
        helper.make_node("ReorderOutput", ["b"], ["out0"], domain=blocked.DOMAIN, channels=outputs),
    ])  # fmt: skip
    return model.SerializeToString(), feeds, oracle(plain, feeds)


@pytest.mark.parametrize(("features", "usual", "other"), [({"avx2"}, 8, 16), ({"avx512f"}, 16, 8)])
def test_blocks_of_another_cpu_are_told_or_refused(features, usual, other, monkeypatch):
    monkeypatch.setattr(blocked.cpu, "features", lambda: frozenset(features))
    for model, feeds, expected in (in_blocks(usual, 64, 32), in_blocks(8, 24, 32)):
        assert_close(run(model, feeds, "reference"), expected)
    with pytest.raises(strop.UnsupportedError, match=f"for a CPU with vectors of {other} floats"):
        strop.load(in_blocks(other, 64, 32)[0])


@pytest.mark.parametrize(("model", "feeds"), test_features.CASES[::4])
def test_attributes_of_each_kind(model, feeds, tmp_path):
    assert_close(run(optimized(model, tmp_path / "saved.ort"), feeds, "reference"), oracle(model, feeds))


def test_subgraphs_and_metadata(tmp_path):
    text = """g (float[n] x, bool c) => (float[n] y) { y = If <
        then_branch = t () => (float[n] a) { k = Constant <value = float {2}> () a = Mul(x, k) },
        else_branch = e () => (float[n] b) { b = Neg(x) }> (c) }"""
    model = onnx.load_from_string(parsed(text))
    helper.set_model_props(model, {"labels": "cat"})
    optimized(model.SerializeToString(), path := tmp_path / "saved.ort")
    session = strop.Session(path, cache=False)
    assert session.run({"x": np.float32([1, 2]), "c": np.array(True)})["y"].tolist() == [2, 4]
    assert (session.inputs[0].shape, session.metadata["labels"]) == (("n",), "cat")
    ours, theirs = stand_in.InferenceSession(str(path)), onnxruntime.InferenceSession(str(path))
    for session in (ours, theirs):
        assert [(x.type, x.shape) for x in session.get_inputs()] == [("tensor(float)", ["n"]), ("tensor(bool)", [])]
        assert session.run(None, {"x": np.float32([1, 2]), "c": np.array(False)})[0].tolist() == [-1, -2]
    assert ours.get_modelmeta().version == theirs.get_modelmeta().version


@pytest.mark.parametrize("suffix", [".onnx", ".ort"])
def test_an_initializer_from_the_options_leaves_the_large_ones(suffix, tmp_path):
    weights, bias = real(30, 30), real(30)
    model, feeds = one_node("Gemm", real(2, 30), Fixed(weights), Fixed(real(30)))
    options = stand_in.SessionOptions()
    options.add_initializer("in2", stand_in.OrtValue.ortvalue_from_numpy(bias))
    session = stand_in.InferenceSession(optimized(model, tmp_path / f"saved{suffix}"), options)
    assert_close(session.run(None, feeds), [feeds["in0"] @ weights + bias])


def test_faults_are_named(tmp_path, monkeypatch):
    data = optimized(network(32)[0], tmp_path / "saved.ort")
    with pytest.raises(strop.ModelError, match="damaged or cut short"):
        strop.load(data[: len(data) // 2])
    version = data.index(b"\1\0\0\x006\0") + 4
    with pytest.raises(strop.UnsupportedError, match="ORT format's version 7, and the newest that strop knows is 6"):
        strop.load(data[:version] + b"7" + data[version + 1 :])
    monkeypatch.setenv("STROP_MAX_NODES", "5")
    with pytest.raises(strop.ModelError, match="STROP_MAX_NODES"):
        strop.load(data)
