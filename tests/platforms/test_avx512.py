"""AVX-512 and VNNI under Bochs, so that they are tested whichever CPU is at hand."""

import pytest

import strop
from benchmarks import cases
from tests.aot import graphs
from tests.aot.devices import shell
from tests.backends.cpu.kernels import quantized
from tests.backends.cpu.kernels.cases import Case, assert_same
from tests.platforms.bochs import machine

pytestmark = pytest.mark.slow

# As strop and Bochs name each CPU.
AVX512 = {"cpu": "x86-64-v4", "emulated": "corei7_skylake_x"}
VNNI = {"cpu": "icelake-server", "emulated": "tigerlake"}
with_and_without_vnni = pytest.mark.parametrize("cpus", [AVX512, VNNI], ids=["avx512", "vnni"])


def instructions(folder):
    return shell("llvm-objdump", "-d", "--no-show-raw-insn", folder / "net.o")


@pytest.mark.parametrize(
    "name",
    [
        "tflite/mlperf_resnet8_fp32.tflite",
        "tflite/mediapipe_face_detection_short_range.tflite",
        "onnx/silero_vad.onnx",
        "caffe/mtcnn_det3.prototxt",
        "circle/tico_embed_rmsnorm_swiglu.circle",
    ],
)
def test_real_float_models(models, name, tmp_path):
    case = cases.recorded(models, name)
    assert case.fault(machine.run(case.path, case.inputs, tmp_path, **AVX512)) is None
    assert "%zmm" in instructions(tmp_path)


@with_and_without_vnni
@pytest.mark.parametrize(
    "name",
    [
        "tflite/mlperf_resnet8_int8.tflite",
        "tflite/mlperf_vww_int8.tflite",
        "tflite/coral_mobilenet_v2_1.0_224_quant.tflite",
        "tflite/dtln_quant_1.tflite",
    ],
)
def test_real_int8_models(models, name, cpus, tmp_path):
    case = cases.recorded(models, name)
    assert case.fault(machine.run(case.path, case.inputs, tmp_path, **cpus)) is None
    assert ("vpdpbusd" in instructions(tmp_path)) == (cpus is VNNI)


@with_and_without_vnni
def test_every_int8_layer_gives_the_reference_s_bits(cpus, tmp_path):
    c = Case(3, symbolic=False)
    graph = c.graph(*(layer(c) for layer in quantized.LAYERS))
    inputs = next(iter(c.runs()))
    assert_same(machine.run(graph, inputs, tmp_path, **cpus), graphs.reference(graph, *inputs), 0)


def test_rows_that_end_in_two_bytes(tmp_path):
    """Their stores use the instruction that Bochs gets wrong, and that `machine` rewrites."""
    b, x = strop.GraphBuilder(), graphs.noise(24, 16).round()
    graph = graphs.built(b, y=b.cast(b.input("x", x.shape) @ graphs.noise(16, 18).round(), "int8"))
    assert_same(machine.run(graph, [x], tmp_path, **VNNI), graphs.reference(graph, x), 0)


def test_a_float_network_agrees_with_the_reference(tmp_path):
    graph, x = graphs.convolutional(2), graphs.noise(2, 3, 40, 40)
    assert_same(machine.run(graph, [x], tmp_path, **AVX512), graphs.reference(graph, x), 2e-5)


@pytest.mark.parametrize(
    ("cpu", "emulated"), [("x86-64-v4", "corei7_haswell_4770"), ("cascadelake", "corei7_skylake_x")]
)
def test_an_older_cpu_is_refused(cpu, emulated, tmp_path):
    with pytest.raises(machine.Refused, match="NET_WRONG_CPU"):
        machine.run(graphs.doubling(), [graphs.noise(4)], tmp_path, cpu=cpu, emulated=emulated)
