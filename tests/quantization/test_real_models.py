import tracemalloc

import onnx
import pytest
from onnx import helper

import strop
from benchmarks.cases import recorded
from benchmarks.quantizer import measuring, tasks
from tests.formats.saving.runtimes import in_peer
from tests.quantization.nets import error, floats

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "caffe/mtcnn_det3.prototxt",
        "circle/tico_inverted_residual_cnn.circle",
        "onnx/silero_vad.onnx",
        "openvino/landmarks-regression-retail-0009_v10_fp16.xml",
        "tflite/dtln_1.tflite",
        "tmfile/mnist.tmfile",
    ],
)
def test_every_format_as_a_source(name, models, tmp_path):
    case = recorded(models, name)
    session = strop.Session(quantized := strop.quantize(strop.load(case.path), [tuple(case.inputs)]))
    got = session.run({spec.name: x for spec, x in zip(session.inputs, case.inputs, strict=True)}).values()
    assert 0 < max(map(error, case.expected, got)) < 0.1
    # The peers round some ties the other way, and a flipped step spreads: on MTCNN, to 0.023 of an output.
    tolerance = 0.03 if "mtcnn" in name else 0.02
    for file in ("m.onnx", "m.tflite"):
        strop.save(quantized, tmp_path / file)
        assert max(map(error, got, in_peer(tmp_path / file, case.inputs))) < tolerance


def test_as_close_as_onnx_runtimes_quantizer(models, tmp_path, monkeypatch):
    """benchmarks/quantizer has the larger models."""
    monkeypatch.setattr(tasks, "COUNT", 8)
    task = tasks.ultraface(models, tmp_path)
    graph = strop.quantize(strop.load(task.model), task.calibration)
    expected = measuring.in_onnx_runtime(task.model, task.held_out)
    theirs = max(score.snr for score, _ in measuring.their_scores(task, "int8", expected, tmp_path))
    assert min(score.snr for score in measuring.our_scores(task, graph, expected, tmp_path)) >= theirs


def sparse_model(folder, matrices, width):
    """A sum of products whose weights lie in one sparse file. Each matrix is zero but for its first and last rows."""
    nodes, tensors, size = [], [], width * width * 4
    with (folder / "big.data").open("wb") as file:
        for n in range(matrices):
            for row in (0, width - 1):
                file.seek(n * size + row * width * 4)
                file.write(floats(width, seed=n + row).tobytes())
            tensors.append(tensor := onnx.TensorProto(name=f"w{n}", dims=[width, width], data_type=1, data_location=1))
            for key, value in (("location", "big.data"), ("offset", n * size), ("length", size)):
                tensor.external_data.add(key=key, value=str(value))
            nodes.append(helper.make_node("MatMul", ["x", f"w{n}"], [f"y{n}"]))
    nodes.append(helper.make_node("Sum", [f"y{n}" for n in range(matrices)], ["y"]))
    ends = ([helper.make_tensor_value_info(name, 1, [1, width])] for name in "xy")
    onnx.save(helper.make_model(helper.make_graph(nodes, "big", *ends, tensors)), folder / "big.onnx")
    return folder / "big.onnx"


def test_a_model_over_two_gigabytes(tmp_path):
    matrices, width = 9, 8192
    x = floats(1, width)
    x[0, [0, -1]] = 2, -3
    want = sum(2 * floats(width, seed=n) - 3 * floats(width, seed=n + width - 1) for n in range(matrices))[None]
    try:
        graph = strop.load(sparse_model(tmp_path, matrices, width))
        assert (tmp_path / "big.data").stat().st_size > 2**31
        assert error(want, strop.Session(graph)(x)) < 1e-6
        quantized = strop.quantize(graph, [x])
        tracemalloc.start()
        strop.save(graph, tmp_path / "copy.onnx")
        assert tracemalloc.get_traced_memory()[1] < 2**29
        tracemalloc.stop()
        assert (tmp_path / "copy.onnx.data").stat().st_size > 2**31
        strop.save(quantized, tmp_path / "small.onnx")
        assert (tmp_path / "small.onnx").stat().st_size < 2**31 / 3
        assert error(want, strop.Session(tmp_path / "small.onnx", cache=False)(x)) < 0.02
    finally:
        tracemalloc.stop()
        for file in tmp_path.iterdir():
            file.unlink()
