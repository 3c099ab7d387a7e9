"""What a file holds besides its operators, and files that cannot be read."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as litert
from ai_edge_litert.interpreter import Interpreter
from numpy.testing import assert_allclose, assert_array_equal

import strop
from strop.files.model_file import ModelFile
from strop.formats import read
from strop.formats.common import custom
from tests.campaigns import seeds
from tests.formats.tflite.cases.control import accumulator, function
from tests.formats.tflite.models import Graph, Tensor, const, fed, op, packed, state, table, tables, written
from tests.formats.tflite.oracle import floats, run, run_litert, x
from tests.formats.tflite.test_operators import CASES

F32 = "float32"


def _varying(array, *axes):
    return fed(array, shapeSignature=[-1 if axis in axes else size for axis, size in enumerate(array.shape)])


def test_weights_are_views_of_the_file():
    file = ModelFile.open(written(op("CONV_2D", x(1, 4, 4, 8), floats(8, 3, 3, 8), strideH=1, strideW=1)))
    (node,) = read(file).nodes
    assert np.shares_memory(node.inputs[1].data, np.frombuffer(file.data, "uint8"))


def test_one_graph_serves_every_size_that_the_signature_leaves_open(backend):
    image = _varying(floats(1, 4, 4, 2), 0, 1, 2)
    features = op("CONV_2D", image, floats(3, 3, 3, 2), floats(3), strideH=2, strideW=2)
    size = op("STRIDED_SLICE", op("SHAPE", image, out="int32", outType=2), [1], [3], [1], beginMask=0)
    data = written(op("RESIZE_BILINEAR", features, size, halfPixelCenters=True))
    session = strop.Session(data, backend=backend)
    assert session.outputs[0].shape == (*session.inputs[0].shape[:3], 3)
    for array in (floats(1, 5, 8, 2), floats(3, 2, 7, 2)):
        assert_allclose(session(array), run_litert(data, [array])[0][0], atol=1e-5)


def test_sizes_are_followed_through_the_products_of_an_einsum():
    rows = _varying(floats(1, 1, 2, 3), 0, 1)
    sizes = op("UNSORTED_SEGMENT_PROD", op("SHAPE", rows, out="int32", outType=2), [0, 1, 2, 2], 3)
    graph = strop.load(written(op("RESHAPE", rows, sizes)))
    assert graph.outputs[0].shape == (*graph.inputs[0].shape[:2], 6)


def test_a_sequence_may_have_any_length(backend):
    inputs = _varying(floats(2, 1, 3), 1), floats(4, 3), floats(4, 4) / 4, floats(4), state((2, 4))
    data = written(op("UNIDIRECTIONAL_SEQUENCE_RNN", *inputs, fusedActivationFunction=4))
    session = strop.Session(data, backend=backend)
    for array in (floats(2, 1, 3), floats(2, 7, 3)):
        session.reset()
        assert_allclose(session(array), run_litert(data, [array])[0][0], atol=1e-5)


def test_shapes_changes_the_batch_of_a_static_model(backend):
    data = written(op("FULLY_CONNECTED", op("RESHAPE", x(1, 2, 3), [1, 6]), floats(4, 6), keepNumDims=True))
    name, batch = strop.load(data).inputs[0].name, floats(3, 2, 3)
    expected = np.concatenate([run_litert(data, [item[None]])[0][0] for item in batch])
    assert_allclose(strop.Session(data, shapes={name: batch.shape}, backend=backend)(batch), expected, atol=1e-5)


def test_state_follows_the_batch_that_shapes_gives(backend):
    inputs = fed(floats(1, 3), name="x"), floats(4, 3), floats(4, 4) / 4, floats(4), state((1, 4))
    data, batch = written(op("RNN", *inputs, fusedActivationFunction=4)), floats(3, 3)
    session = strop.Session(data, shapes={"x": batch.shape}, backend=backend)
    expected = np.concatenate([run_litert(data, [item[None]], runs=2)[1][0] for item in batch])
    session(batch)
    assert_allclose(session(batch), expected, atol=1e-5)


def test_shapes_gives_a_rank_that_the_file_leaves_open():
    data = written(op("ABS", fed(1.0, name="x")))
    assert strop.load(data, shapes={"x": (2, "n")}).outputs[0].shape == (2, "n")


def test_any_tensor_can_be_asked_for_by_name(backend):
    inner = op("NEG", fed([1.0, -2]), out=Tensor(fields={"name": "inner"}))
    assert_array_equal(run(op("RELU", inner), backend, outputs=["inner"])[0], [-1, 2])


def test_missing_and_repeated_names_are_made_distinct():
    total = op("ADD", fed([1.0], name=None), fed([1.0], name=None), out=Tensor(fields={"name": "y"}))
    graph = strop.load(written([total, total]))
    assert [spec.name for spec in (*graph.inputs, *graph.outputs)] == ["input_0", "input_1", "y", "y_1"]


def test_reset_restores_what_call_once_assigned(backend):
    session, one = strop.Session(written(accumulator(const([1.0, 2, 3]))), backend=backend), np.ones(3, F32)
    assert [session(one)[0] for _ in range(2)] == [2, 3]
    session.reset()
    assert session(one)[0] == 2


def _with_signatures():
    entries = {"difference": Graph([op("SUB", x(2), x(2))]), "size": Graph([op("ABS", x(3))])}
    model = tables(*entries.values())
    model.signatureDefs = []
    for index, (key, graph) in enumerate(zip(entries, model.subgraphs, strict=True)):
        inputs, outputs = (
            [table(litert.TensorMapT, name=name, tensorIndex=i) for name, i in zip(names, side[::-1], strict=False)]
            for names, side in (("ab", graph.inputs), ("y", graph.outputs))
        )
        fields = {"signatureKey": key, "subgraphIndex": index, "inputs": inputs, "outputs": outputs}
        model.signatureDefs.append(table(litert.SignatureDefT, **fields))
    return packed(model)


@pytest.mark.parametrize(("key", "feeds"), [("difference", {"a": [1, 2], "b": [5, 9]}), ("size", {"a": [-1, 2, -3]})])
def test_a_signature_gives_its_own_names(key, feeds, backend):
    data, feeds = _with_signatures(), {name: np.float32(numbers) for name, numbers in feeds.items()}
    got = strop.Session(data, signature=key, backend=backend).run(feeds)
    assert_array_equal(got["y"], Interpreter(model_content=data).get_signature_runner(key)(**feeds)["y"])


def test_signatures_are_listed():
    assert strop.load(_with_signatures()).metadata["signatures"] == "difference, size"
    with pytest.raises(strop.InputError, match=r"no signature 'sum'\. The model has: 'difference', 'size'"):
        strop.Session(_with_signatures(), signature="sum")


def test_metadata_keeps_what_is_text():
    model = tables(op("ABS", x(1)))
    model.description, model.metadata = "größe", []
    for name, data in {"version": b"1.5.0\0\0\0", "packed": b"\x1c\0\0\0M001", "binary": b"\xff\xfe"}.items():
        model.metadata.append(table(litert.MetadataT, name=name, buffer=len(model.buffers)))
        model.buffers.append(table(litert.BufferT, data=list(data)))
    assert strop.load(packed(model)).metadata == {"description": "größe", "version": "1.5.0"}


def test_a_buffer_may_follow_the_flatbuffer(backend):
    model, addend = tables(op("ADD", x(4), np.zeros(4, F32))), floats(4)
    model.buffers[1] = table(litert.BufferT, offset=1024, size=16)
    data = packed(model).ljust(1024, b"\0") + addend.tobytes()
    assert_array_equal(run_litert(data, [addend])[0][0], 2 * addend)
    assert_array_equal(strop.Session(data, backend=backend)(addend), 2 * addend)
    with pytest.raises(strop.ModelError, match="cut short: it needs 1040 bytes"):
        strop.load(data[:-1])


def test_a_buffer_may_lie_in_another_file(tmp_path, backend):
    model, addend = tables(op("ADD", x(4), Tensor(F32, (4,), fields={"externalBuffer": 7}))), floats(4)
    model.externalBufferGroups = [table(litert.ExternalBufferGroupT, name="weights.bin")]
    model.externalBuffers = [table(litert.ExternalBufferT, id=7, group=0, offset=8, length=16)]
    (tmp_path / "model.tflite").write_bytes(packed(model))
    (tmp_path / "weights.bin").write_bytes(bytes(8) + addend.tobytes())
    assert_array_equal(strop.Session(tmp_path / "model.tflite", backend=backend)(addend), 2 * addend)


def test_one_error_lists_every_missing_operator():
    inner = function(lambda a: [op("FlexErf", op("SKIP_GRAM", a))], (F32, (1,)))
    model = op(
        "IF", fed(True), op("STABLEHLO_SORT", op("Mine", x(1))), thenSubgraphIndex=inner, elseSubgraphIndex=inner
    )
    with pytest.raises(strop.UnsupportedError, match=r"FlexErf, Mine, SKIP_GRAM \(.*\), STABLEHLO_SORT$"):
        strop.load(written(model))


@pytest.mark.parametrize("options", [{"factor": 3}, b"\x03"])
def test_a_user_s_operator_gets_its_options(options, backend, monkeypatch):
    monkeypatch.setattr(custom, "_SHAPE_RULES", {})
    strop.register_op("Scale", lambda a, **_: a, lambda a, factor=0, options=b"\0": a * (factor + options[0]))
    assert_array_equal(run(op("Scale", fed([1.0, 2]), custom=options), backend)[0], [3, 6])


def test_complex_numbers_cannot_leave_the_model():
    with pytest.raises(strop.UnsupportedError, match="COMPLEX64"):
        strop.load(written(op("RFFT2D", x(2, 2), [2, 2], out="complex64")))


def test_a_subgraph_cannot_call_itself():
    flag = fed(True)
    with pytest.raises(strop.ModelError, match="calls itself"):
        strop.load(written(op("IF", flag, flag, thenSubgraphIndex=0, elseSubgraphIndex=0)))


@seeds(1, 30)
def test_a_damaged_file_loads_or_gets_a_clear_error(seed):
    random, refused = np.random.default_rng(seed), 0
    for case in CASES:
        data = bytearray(written(case.model))
        for place in random.integers(2, len(data) // 4, 3):
            data[4 * place] = random.integers(12)  # most numbers are words with one low byte
        try:
            strop.load(bytes(data[: random.choice([len(data), random.integers(8, len(data))], p=[0.9, 0.1])]))
        except strop.StropError:
            refused += 1
    assert refused > len(CASES) // 4


def test_reading_leaves_most_of_the_schema_unimported(tmp_path):
    (tmp_path / "model").write_bytes(written(op("ABS", x(1))))
    program = "import strop, sys; strop.load(sys.argv[1]); sys.exit('circle_schema' in sys.modules)"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model"], check=True)
