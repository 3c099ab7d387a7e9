"""Corners that engines get wrong, sizes that vary, and state."""

import numpy as np
import openvino
import pytest
from openvino import opset13 as ov
from openvino.op.util import Variable, VariableInfo

import strop
from tests.formats.openvino.nets import Const, Net, floats, single
from tests.formats.openvino.oracle import assert_alike, check, core, native_is_slow, rewritten, run_session


@pytest.mark.parametrize(
    ("bounds", "length"),
    [((0, 10, 3), 4), ((10, 0, -3), 4), ((0, 1, 2), 1), ((5, 0, 1), 0), ((0, 1, 0.01), 101), ((0, 0.3, 0.1), 4)],
)
@pytest.mark.parametrize("version", [7, 11])
@native_is_slow
def test_range_rounds_its_length_up(bounds, length, version, backend, tmp_path):
    net = single("Range", *map(float, bounds), shapes=[[length]], version=version)
    expected = bounds[0] + bounds[2] * np.arange(length, dtype=np.float32)
    assert_alike([strop.Session(net.save(tmp_path), backend=backend)()], [expected])


def test_range_of_inputs(backend, tmp_path):
    net = single("Range-4", *(np.array(x, np.float32) for x in (0, 1, 0.01)), output_type="f32")
    session = strop.Session(net.save(tmp_path), backend=backend)
    assert session(*net.feeds).shape == (101,)
    with pytest.raises(strop.InputError, match="step must not be zero"):
        session(*net.feeds[:2], np.array(0, np.float32))


def pooling(operator, x, rounding, pad, **more):
    window = {"kernel": [2], "strides": [2], "dilations": [1], "pads_begin": [pad], "pads_end": [pad]}
    return single(operator, np.float32([[x]]), rounding_type=rounding, **window, **more)


def test_overhang_is_not_padding(backend, tmp_path):
    net = pooling("AvgPool", [1, 2, 3, 4, 5], "ceil", 0, **{"exclude-pad": False})
    assert check(net, tmp_path, backend)(*net.feeds).tolist() == [[[1.5, 3.5, 5]]]


@pytest.mark.parametrize(("rounding", "length"), [("ceil", 3), ("ceil_torch", 2)])
def test_both_rules_for_rounding_up(rounding, length, backend, tmp_path):
    net = pooling("AvgPool-14", [1, 2, 3], rounding, 1, **{"exclude-pad": False})
    assert check(net, tmp_path, backend).outputs[0].shape == (1, 1, length)


def test_one_graph_serves_every_size(backend, tmp_path):
    net = Net()
    x = net.input(floats(1, 3, 8, 8), shape=["1..4", 3, "?", -1])
    steps = {"strides": [2, 2], "dilations": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0], "auto_pad": "same_upper"}
    y = net.add("Convolution", x, Const(floats(4, 3, 3, 3)), **steps)
    sides = net.add("Gather-8", net.add("ShapeOf-3", x, output_type="i64"), [2, 3], 0)
    y = net.add("Interpolate-11", y, sides, [2, 3], mode="linear_onnx", shape_calculation_mode="sizes")
    net.result(net.add("Reshape", net.add("AdaptiveAvgPool-8", y, [2, 3]), [0, -1], special_zero=True))
    check(net, tmp_path, backend, 1e-4, [[floats(1, 3, 8, 9)], [floats(3, 3, 5, 12)]])
    assert strop.load(rewritten(net, tmp_path)).outputs[0].shape[1] == 24


def test_an_input_without_a_rank(backend, tmp_path):
    net = Net()
    net.result(net.add("ReLU", net.input(floats(2), shape="...")))
    session, inputs = strop.Session(rewritten(net, tmp_path), backend=backend), [floats(3), floats(2, 2)]
    assert_alike(map(session, inputs), [x.clip(0) for x in inputs])


def test_empty_axes(backend, tmp_path):
    """As the specification has them: no axis is reduced, and all are transposed."""
    net, x = Net(), floats(2, 3, 4)
    net.result(net.add("Transpose", net.add("ReduceSum", x, []), []))
    assert_alike([strop.Session(net.save(tmp_path), backend=backend)(x)], [x.T])


def test_equal_bounds_binarize(backend, tmp_path):
    x = np.float32([0.1, 0.2, 0.3])
    net = single("FakeQuantize", x, 0.2, 0.2, -1.0, 1.0, levels=2)
    assert strop.Session(net.save(tmp_path), backend=backend)(x).tolist() == [-1, -1, 1]


def test_the_lowest_truth_value_is_false(tmp_path):
    net = single("SegmentMax-16", np.array([True, True]), [0, 2], fill_mode="LOWEST")
    assert strop.Session(net.save(tmp_path), backend="reference")(*net.feeds).tolist() == [True, False, True]


def test_a_saved_batch_can_change(tmp_path):
    path, x = single("Reshape", floats(1, 2, 3), [1, 6], special_zero=False).save(tmp_path), floats(2, 2, 3)
    assert_alike([strop.Session(path, shapes={"x1": x.shape})(x)], [x.reshape(2, 6)])


def accumulator(start, shape=(2, 3)):
    net = Net()
    x = net.input(floats(2, 3), shape=shape)
    variable = {"variable_id": "total", "variable_type": "f32", "variable_shape": shape}
    before = net.add("ReadValue-6", *start(net, x), shapes=[(2, 3)], **variable)
    net.add("Assign-6", net.add("Add", before, x), variable_id="total")
    net.result(net.add("Multiply", before, 2.0))
    return net


@pytest.mark.parametrize(
    "start", [lambda net, x: [Const(floats(2, 3))], lambda net, x: [net.add("Abs", x)], lambda net, x: []]
)
def test_state_lasts_until_reset(start, backend, tmp_path):
    net, runs = accumulator(start), [[floats(2, 3)] for _ in range(3)]
    session = check(net, tmp_path, backend, runs=runs)
    fresh = run_session(session.clone(), runs[0])
    session.reset()
    assert_alike(run_session(session, runs[0]), fresh)


def test_state_grows_from_empty(backend, tmp_path):
    """As a decoder's cache does, with the batch of its inputs."""
    x, variable = ov.parameter([-1, 2, -1, 4], np.float32, name="x"), _variable("keys", [-1, 2, -1, 4])
    shape = ov.concat([ov.gather(ov.shape_of(x), [0], 0), ov.constant(np.int64([2, 0, 4]))], 0)
    keys = ov.concat([ov.read_value(ov.broadcast(ov.constant(np.float32(0)), shape), variable), x], 2)
    model = openvino.Model([ov.result(ov.relu(keys))], [ov.assign(keys, variable)], [x])
    openvino.save_model(model, path := tmp_path / "m.xml", compress_to_fp16=False)
    session = strop.Session(path, backend=backend)
    parts = [floats(3, 2, length, 4) for length in (5, 1, 1, 30)]
    for count, part in enumerate(parts, 1):  # OpenVINO's CPU plugin refuses so bare a model
        np.testing.assert_array_equal(session(part), np.concatenate(parts[:count], 2).clip(0))
    with pytest.raises(strop.InputError):
        session(floats(2, 2, 1, 4))
    session.reset()
    assert session(floats(2, 2, 1, 4)).shape == (2, 2, 1, 4)


def test_state_takes_its_size_from_the_first_run(backend, tmp_path):
    net = accumulator(lambda net, x: [x], ("?", 3))
    check(net, tmp_path, backend, runs=[[floats(5, 3)] for _ in range(3)])
    assert strop.load(net.save(tmp_path), shapes={"x1": (5, 3)}).outputs[0].shape == (5, 3)


def _variable(name, shape):
    info = VariableInfo()
    info.data_shape, info.data_type, info.variable_id = openvino.PartialShape(shape), openvino.Type.f32, name
    return Variable(info)


def test_a_decoder_whose_beams_multiply(backend, tmp_path):
    """As Optimum exports one: two caches that beams reorder, and keys that only the first step computes."""
    x, memory = (ov.parameter([-1, 2, -1, 4], np.float32, name=name) for name in ("x", "memory"))
    beams = ov.parameter([-1], np.int32, name="beams")
    empty = ov.broadcast(np.float32(0), ov.concat([ov.gather(ov.shape_of(x), [0], 0), np.int64([2, 0, 4])], 0))
    variables = [_variable(name, [-1, 2, -1, 4]) for name in ("keys", "values", "encoded")]
    keys, values = (
        ov.concat([ov.gather(ov.read_value(empty, variable), beams, 0), new], 2)
        for variable, new in zip(variables, (ov.tanh(x), ov.sin(x)), strict=False)
    )
    encoded = ov.read_value(ov.cos(memory), variables[2])
    y = ov.add(ov.scaled_dot_product_attention(x, keys, values), ov.reduce_mean(encoded, [2], keep_dims=True))
    sinks = [ov.assign(value, variable) for value, variable in zip((keys, values, encoded), variables, strict=True)]
    openvino.save_model(openvino.Model([ov.result(y)], sinks, [x, memory, beams]), path := tmp_path / "m.xml", False)
    steps = [(1, 3, 5, [0]), (3, 1, 5, [0, 0, 0]), (3, 1, 2, [2, 0, 2])]
    runs = [[floats(batch, 2, new, 4), floats(1, 2, heard, 4), np.int32(order)] for batch, new, heard, order in steps]
    session = strop.Session(path, backend=backend)
    request = (
        core()
        .compile_model(path, "CPU", {"KV_CACHE_PRECISION": "f32", "INFERENCE_PRECISION_HINT": "f32"})
        .create_infer_request()
    )
    for feeds in runs:
        assert_alike(run_session(session, feeds), request.infer(feeds).to_tuple())


@pytest.mark.parametrize("start", [None, np.ones((1, 2, 3), np.float32)])
def test_state_grows_from_any_start(start, backend, tmp_path):
    x, variable = ov.parameter([1, -1, 3], np.float32), _variable("rows", [1, -1, 3])
    rows = ov.concat([ov.read_value(variable) if start is None else ov.read_value(start, variable), x], 1)
    model = openvino.Model([ov.result(ov.relu(rows))], [ov.assign(rows, variable)], [x])
    openvino.save_model(model, path := tmp_path / "m.xml", compress_to_fp16=False)
    session, parts = strop.Session(path, backend=backend), [] if start is None else [start]
    for length in (2, 1, 4):
        parts.append(floats(1, length, 3))
        np.testing.assert_array_equal(session(parts[-1]), np.concatenate(parts, 1).clip(0))


@pytest.mark.parametrize(("type_", "low", "high", "mean"), [("f32", -1.0, 3.0, 1), ("i64", -2, 3, 0)])
def test_random_numbers_fill_their_range(type_, low, high, mean, backend, tmp_path):
    net = single("RandomUniform-8", [4000], low, high, output_type=type_)
    y = strop.Session(net.save(tmp_path), backend=backend, seed=1)()
    assert low <= y.min() < low + 0.1 and high - 1 <= y.max() < high
    assert y.mean() == pytest.approx(mean, abs=0.1)
