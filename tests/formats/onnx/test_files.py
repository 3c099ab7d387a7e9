"""Files as they are saved: where weights lie, what is declared, and what is missing or damaged."""

import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import strop
from strop.files.model_file import ModelFile
from strop.formats import read
from tests.formats.onnx.helpers import Fixed, floats, ints, one_node, parsed, real, run

WEIGHTS, X = real(40, 30), real(2, 40)
PRODUCT, _ = one_node("MatMul", X, Fixed(WEIGHTS))


def constant_model(tensor):
    graph = helper.make_graph(
        [helper.make_node("Constant", [], ["y"], value=tensor)], "g", [], [onnx.ValueInfoProto(name="y")]
    )
    return helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    "model",
    [PRODUCT, constant_model(helper.make_tensor("w", TensorProto.FLOAT, WEIGHTS.shape, WEIGHTS.ravel().tolist()))],
    ids=["raw initializer", "float_data of a Constant"],
)
def test_weights_are_views_of_the_file(model):
    (weights,) = [x.data for x in read(ModelFile.open(model)).named.values() if x.data is not None]
    np.testing.assert_array_equal(weights, WEIGHTS)
    assert np.shares_memory(weights, np.frombuffer(model, np.uint8))


@pytest.mark.parametrize("count", [0, 7, 4099])
@pytest.mark.parametrize("number", [n for n in TensorProto.DataType.values() if n not in (0, TensorProto.STRING)])
def test_every_element_type_raw_and_listed(number, count):
    array = (np.arange(count) % 2 + (number == TensorProto.FLOAT8E8M0)).astype(helper.tensor_dtype_to_np_dtype(number))
    for tensor in (numpy_helper.from_array(array), helper.make_tensor("", number, array.shape, array)):
        (result,) = strop.load(constant_model(tensor)).results
        assert (result.dtype, result.data.tobytes()) == (array.dtype, array.tobytes())


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "模型 é.onnx"
    onnx.save(onnx.load_from_string(PRODUCT), path, save_as_external_data=True, location="weights é.bin")
    return path


def test_external_data(external, backend):
    np.testing.assert_allclose(strop.Session(external, backend=backend)(X), X @ WEIGHTS, atol=1e-4)


def test_external_data_that_is_short_missing_or_out_of_reach(external):
    with pytest.raises(strop.ModelError, match="given as a path"):
        strop.load(external.read_bytes())
    external.with_name("weights é.bin").write_bytes(b"1234")
    with pytest.raises(strop.ModelError, match="'in1' needs 4800 bytes of data, but has 4"):
        strop.load(external)
    external.with_name("weights é.bin").unlink()
    with pytest.raises(strop.ModelError, match=r"cannot read .*weights é\.bin"):
        strop.load(external)


@pytest.mark.skipif(sys.platform == "win32", reason="needs sparse files")
@pytest.mark.slow
def test_a_tensor_over_2_gb(tmp_path):
    rows, last = 2**21 + 5, real(256)
    with (tmp_path / "table").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    model = onnx.load_from_string(one_node("Gather", Fixed(last[None]), ints(0, -1))[0])
    table = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(table, "table")
    table.ClearField("raw_data")
    table.dims[0] = rows
    (tmp_path / "big.onnx").write_bytes(model.SerializeToString())
    result = strop.Session(tmp_path / "big.onnx", backend="reference")(ints(0, -1))
    np.testing.assert_array_equal(result, [last * 0, last])


def test_sparse_initializers():
    model = onnx.load_from_string(parsed("g () => (float[2, 3] y) { y = Neg(w) }"))
    values, places = numpy_helper.from_array(floats(5, 6), "w"), numpy_helper.from_array(ints([0, 1], [1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert run(model.SerializeToString(), {}, "reference")[0].tolist() == [[0, -5, 0], [0, 0, -6]]


def test_one_error_lists_every_missing_operator():
    text = """g (float[1] x, bool c) => (float[1] y) {
        a = Foo(x)
        b = local.Known(a)
        y = If(c) <
            then_branch = t () => (float[1] p) { p = acme.Bar(b) },
            else_branch = e () => (float[1] q) { q = Foo(b) }
        >
    }
    <domain: "local", opset_import: ["": 21]> Known (a) => (b) { b = Baz(a) }
    <domain: "local", opset_import: ["": 21]> Unused (a) => (b) { b = Harmless(a) }"""
    with pytest.raises(strop.UnsupportedError, match=r"does not have: Baz, Foo, acme\.Bar$"):
        strop.load(parsed(text))


@pytest.mark.parametrize("name", ["acme.Stretch", "Lengthen"])
def test_a_registered_operator_serves_a_custom_node(name, backend):
    strop.register_op(name, lambda x, by: x, lambda x, by: x * np.float32(by))
    model = parsed(f"g (float[N] x) => (float[N] y) {{ y = acme.{name.rpartition('.')[2]} <by = 3.0> (x) }}")
    assert run(model, {"x": floats(1, 2)}, backend)[0].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Add(x)", r"node 0 \(Add\): input 1 is missing"),
        ("Concat(x)", "the attribute 'axis' is missing"),
        ("Relu(nothing)", "nothing produces the tensor 'nothing'"),
        ("Einsum <equation = 3> (x)", "the attribute 'equation' must be a string, got 3"),
        ("Relu(y)", "nothing produces the tensor 'y'"),
    ],
)
def test_a_malformed_node_is_named(node, message):
    with pytest.raises(strop.ModelError, match=message):
        strop.load(parsed(f"g (float[2, 3] x) => (float[2, 3] y) {{ y = {node} }}"))


def test_damage_never_escapes_as_another_exception():
    rng = np.random.default_rng(0)
    model, _ = one_node(
        "Conv", real(1, 4, 5, 5), Fixed(real(8, 4, 3, 3)), Fixed(real(8)), pads=[1] * 4, auto_pad="NOTSET"
    )
    refusals = 0
    for trial in range(600):
        damaged = bytearray(model[: rng.integers(len(model))] if trial < 50 else model)
        if damaged:
            damaged[rng.integers(-130, 130) % len(damaged)] = rng.integers(256)
        try:
            strop.load(bytes(damaged))
        except strop.StropError:
            refusals += 1
    assert refusals > 300


def test_metadata_and_initializers_that_are_also_inputs():
    model = onnx.load_from_string(PRODUCT)
    model.graph.input.append(helper.make_tensor_value_info("in1", TensorProto.FLOAT, WEIGHTS.shape))
    model.producer_name, model.model_version = "maker", 3
    helper.set_model_props(model, {"labels": "猫\ndog"})
    graph = strop.load(model.SerializeToString())
    assert [spec.name for spec in graph.inputs] == ["in0"]
    assert graph.metadata == {
        "producer_name": "maker",
        "graph_name": "MatMul",
        "model_version": "3",
        "labels": "猫\ndog",
    }


def test_names_that_are_not_utf_8():
    model = parsed("g (float[1] XXXX) => (float[1] y) { y = Neg(XXXX) }").replace(b"XXXX", "输入".encode("gbk"))
    session = strop.Session(model, backend="reference")
    assert session.run({session.inputs[0].name: floats(2)})["y"] == -2
    assert session.inputs[0].name.isprintable()


def test_nodes_out_of_order():
    model = parsed("g (float[1] x) => (float[1] y) { y = Add(a, b) b = Neg(a) a = Abs(x) }")
    assert run(model, {"x": floats(-2)}, "reference")[0].tolist() == [0]


def test_sizes_named_none_are_unrelated():
    session = strop.Session(
        parsed("g (float[None, None] x) => (float[A, B] y) { y = Transpose(x) }"), backend="reference"
    )
    assert session(real(2, 3)).shape == (3, 2)


def test_an_input_without_a_rank(backend):
    model = parsed("g (float[] x) => (float[] y) { y = Transpose(x) }")
    session = strop.Session(model, backend=backend)
    assert [spec.shape for spec in (*session.inputs, *session.outputs)] == [None, None]
    assert [session(real(*shape)).shape for shape in ([2, 3], [1, 2, 3])] == [(3, 2), (3, 2, 1)]
    assert strop.load(model, shapes={"x": ["n", 4]}).outputs[0].shape == (4, "n")


def test_outputs_are_as_declared_while_an_input_decides_the_axes(backend):
    model = parsed("g (float[N, 3] x, int64[1] axes) => (float[M] y) { y = ReduceSum <keepdims = 0> (x, axes) }")
    session = strop.Session(model, backend=backend)
    assert session.outputs[0].shape == ("M",)
    assert [session(np.ones((2, 3), np.float32), ints(axis)).tolist() for axis in (0, 1)] == [[2, 2, 2], [3, 3]]


def test_known_sizes_survive_beside_one_that_data_decides(backend):
    model = parsed("""g (float[N, 6] x, int64[1] rows) => (float[A, B, 3] y) {
        rest = Constant <value_ints = [-1, 3]> ()
        shape = Concat <axis = 0> (rows, rest)
        y = Reshape(x, shape)
    }""")
    session = strop.Session(model, backend=backend)
    assert session.outputs[0].shape[2] == 3
    assert [session(real(4, 6), ints(rows)).shape for rows in (0, 8)] == [(4, 2, 3), (8, 1, 3)]


def test_shapes_changes_the_batch_behind_a_constant_reshape(backend):
    model, _ = one_node("Reshape", real(1, 4, 3), Fixed(ints(1, 12)))
    assert strop.Session(model, shapes={"in0": (5, 4, 3)}, backend=backend)(real(5, 4, 3)).shape == (5, 12)


def test_reading_does_not_import_the_onnx_package(external):
    script = textwrap.dedent("""
        import sys, strop
        strop.load(sys.argv[1])
        assert "onnx" not in sys.modules
        import onnx
        onnx.load(sys.argv[1])
    """)
    subprocess.run([sys.executable, "-c", script, external], check=True)


def test_shape_arithmetic_ends_at_load(models):
    graph = strop.load(models / "onnx" / "yunet_n_dynamic.onnx")
    assert "Bind" not in {node.op.name for node in graph.walk()}
    assert {spec.shape[0] for spec in graph.outputs} == {"batch"}
