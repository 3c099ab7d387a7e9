"""What a reader does not know is refused by name, in every format. What cannot change a result is let through."""

import flatbuffers
import numpy as np
import onnx
import pytest
from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import strop
from strop.formats.onnx.read import OPERATORS
from strop.formats.onnx.read.known import NEWEST_OPSETS
from strop.formats.onnx.read.registry import full_name
from strop.formats.tflite.read import BUILTINS
from tests.formats.caffe import helpers as caffe
from tests.formats.onnx.helpers import Fixed, assert_as_onnxruntime, one_node, parsed, real
from tests.formats.openvino.nets import Const, Net, single
from tests.formats.tengine import helpers as tengine
from tests.formats.tflite import models as lite
from tests.formats.tflite.oracle import Interpreter

X, IMAGE, FILTER = real(2, 3), real(1, 1, 3, 3), real(1, 1, 1, 1)


def assert_refused(model, message):
    with pytest.raises(strop.UnsupportedError, match=message):
        strop.load(model)


def _function(call):
    return parsed(f"""g (float[2] x) => (float[2] y) {{ y = local.Twice{call} }}
        <domain: "local", opset_import: ["": 21]> Twice (a) => (b) {{ b = Add(a, a) }}""")


ONNX = {
    "attributes .*: activation": one_node("Conv", IMAGE, Fixed(FILTER), activation="Relu")[0],
    "attributes .*: alpha": one_node("Relu", X, alpha=0.1)[0],
    "attributes .*: axis, broadcast": one_node("Add", X, X, axis=0, broadcast=1)[0],
    "attributes .*: alibi": one_node("com.microsoft.MultiHeadAttention", *[X[None]] * 3, num_heads=1, alibi=1)[0],
    "attributes .*: invert": one_node("ai.onnx.ml.Scaler", X, scale=[2.0], invert=1, opset=3)[0],
    "attributes .*: power": one_node("HannWindow", Fixed(np.array(4)), power=2)[0],
    "attributes .*: factor": _function("<factor = 3.0>(x)"),
    "inputs .*: input 1 'x'": _function("(x, x)"),
    "inputs .*: input 4 'in4'": one_node("Conv", IMAGE, Fixed(FILTER), None, None, IMAGE)[0],
    "inputs .*: input 1 'in1'": one_node("HannWindow", Fixed(np.array(4)), X)[0],
    "ai.onnx opset 99, and the newest": one_node("Relu", X, opset=99)[0],
    "ai.onnx opset 98, and the newest": one_node("HannWindow", Fixed(np.array(4)), opset=98)[0],
    "ai.onnx.ml opset 9, and the newest": one_node("ai.onnx.ml.Scaler", X, scale=[2.0], opset=9)[0],
}


@pytest.mark.parametrize("message", ONNX)
def test_onnx(message):
    assert_refused(ONNX[message], message)


def test_onnx_opsets_count_only_where_they_are_used():
    model, _ = one_node("ai.onnx.ml.Scaler", X, scale=[2.0], opset=3, __note="a tool's own")
    model = onnx.load_from_string(model)
    model.opset_import.add(domain="com.microsoft", version=7)
    np.testing.assert_allclose(strop.Session(model.SerializeToString(), backend="reference")(X), X * 2)


def test_an_onnx_opset_that_is_left_out_is_the_newest():
    model, feeds = one_node("Softmax", real(2, 3, 4))
    model = onnx.load_from_string(model)
    model.opset_import[0].domain, model.opset_import[0].version = "ai.onnx.ml", 3
    assert_as_onnxruntime(model.SerializeToString(), feeds, "reference")


def test_every_attribute_of_onnx_and_its_runtime_is_known():
    schemas = [*defs.get_all_schemas_with_history(), *get_all_operator_schema()]
    read = [(name, s) for s in schemas if (name := full_name(s.domain, s.name)) in OPERATORS]
    unknown = {(name, x) for name, s in read for x in s.attributes if not OPERATORS[name].knows(x, s.since_version)}
    assert len(read) > 500 and unknown == set()
    assert NEWEST_OPSETS[""] == defs.onnx_opset_version()


def _addition(*extra):
    return lite.tables(lite.op("ADD", lite.fed(X), lite.fed(X), *extra, fusedActivationFunction=1))


class LaterOptions:
    """AddOptions, with a field that no schema has yet."""

    def Pack(self, builder: flatbuffers.Builder):
        builder.StartObject(5)
        builder.PrependInt32Slot(4, 7, 0)
        return builder.EndObject()


@pytest.mark.parametrize("identifier", [b"TFL3", b"CIR0"])
def test_tflite_and_circle(identifier):
    later, foreign, newer = (_addition() for _ in range(3))
    later.subgraphs[0].operators[0].builtinOptions = LaterOptions()
    operator = foreign.subgraphs[0].operators[0]
    operator.builtinOptionsType = lite.litert.BuiltinOptions.LeakyReluOptions
    operator.builtinOptions = lite.table(lite.litert.LeakyReluOptionsT, alpha=0.5)
    newer.operatorCodes[0].version = 40
    assert_refused(lite.packed(later, identifier), "options .*: field 4 of AddOptions")
    assert_refused(lite.packed(foreign, identifier), "options .*: alpha")
    assert_refused(lite.packed(newer, identifier), "operator version 40")
    assert_refused(lite.packed(_addition(lite.fed(X)), identifier), "inputs .*: input 2 't")
    strop.load(lite.packed(_addition(None), identifier))


def test_a_custom_tflite_option():
    detection = lite.op("TFLite_Detection_PostProcess", lite.fed(X), custom={"soft": 1, "_output_quantized": True})
    assert_refused(lite.written(detection), "options .*: soft$")


def test_the_newest_tflite_versions_are_those_of_litert():
    model = _addition()

    def is_registered(name, version):
        code = getattr(lite.litert.BuiltinOperator, name)
        fields = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "version": version}
        model.operatorCodes[1:] = [lite.table(lite.litert.OperatorCodeT, **fields)]
        try:
            return bool(Interpreter(model_content=lite.packed(model)))
        except ValueError:
            return False

    for name in BUILTINS.keys() & vars(lite.litert.BuiltinOperator).keys():
        newest = BUILTINS[name].newest
        assert is_registered(name, newest) and not is_registered(name, newest + 1), name


def _decompression(**attributes):
    net = Net()
    weights = net.add("Convert", Const(np.ones((2, 3), "int8")), destination_type="f32", **attributes)
    net.result(net.add("Add", X, net.add("Multiply", weights, 0.5)))
    return net


OPENVINO = {
    "attributes .*: activation": single("Convolution", IMAGE, Const(FILTER), activation="relu"),
    "attributes .*: negative_slope": single("ReLU", X, negative_slope=0.1),
    "attributes .*: rounding": _decompression(rounding="up"),
    "attributes .*: fused": single("ReLU", X, version=5, shapes=[X.shape], fused="tanh"),
    "inputs .*: input 2": single("Convolution", IMAGE, Const(FILTER), [1.0]),
    "opset 18, and the newest": single("ReLU-18", X),
    "opset 100, and the newest": single("ReLU-100", X),
}


@pytest.mark.parametrize("message", OPENVINO)
def test_openvino(message, tmp_path):
    assert_refused(OPENVINO[message].save(tmp_path), message)


def test_what_openvinos_converters_leave_behind(tmp_path):
    leftovers = {"output_padding": [0, 0], "PrimitivesPriority": "cpu:gemm", "anything": ""}
    strop.load(single("Convolution", IMAGE, Const(FILTER), **leftovers).save(tmp_path))
    strop.load(single("ReLU", X, version=5, shapes=[X.shape], engine="caffe.ReLUParameter.DEFAULT").save(tmp_path))


CAFFE = {
    "options .*: ceiling": caffe.layer("ReLU", "relu_param { ceiling: 6 }"),
    "options .*: fused_param": caffe.layer("ReLU", "fused_param { }"),
    "options .*: device": caffe.layer("ReLU", "include { device: 1 }"),
    "options .*: input_layout": 'input_layout: "NHWC"\n' + caffe.layer("ReLU"),
    "inputs .*: input 1 'x0'": caffe.layer("ReLU", bottoms=["x0", "x0"]),
}


@pytest.mark.parametrize("message", CAFFE)
def test_caffe(message, tmp_path):
    assert_refused(caffe.saved(tmp_path, caffe.declared([X.shape]) + CAFFE[message]), message)


def test_caffes_training_settings(tmp_path):
    sigmoid = caffe.layer("Sigmoid", "sigmoid_param { engine: CUDNN } param { lr_mult: 0 } propagate_down: false")
    strop.load(
        caffe.saved(tmp_path, "force_backward: true state { phase: TEST }" + caffe.declared([X.shape]) + sigmoid)
    )


def test_tengine(monkeypatch):
    relu, reshape = 20, 23
    assert_refused(tengine.one_node(relu, [0.0, 6.0], [X]), "parameters .*: bytes 4 to 7")
    assert_refused(tengine.one_node(reshape, [0, 0, [6]], [X, X, X]), "inputs .*: input 2 'x2'")

    def with_node(version, attributes):
        def node(self, code, parameters, inputs, outputs):
            ends = [self.record(len(x), *x) if x else 0 for x in (inputs, outputs)]
            listed = [self.record(self.string(name), self.string("1"), 0) for name in attributes]
            return self.record(0, *ends, self.record(version, code, 0), self.string("it"), listed or 0, 0)

        monkeypatch.setattr(tengine.Writer, "node", node)
        return tengine.one_node(relu, [], [X])

    strop.load(with_node(2, []))
    assert_refused(with_node(3, []), "operator version 3")
    assert_refused(with_node(1, ["ceiling"]), "attributes .*: ceiling")
