"""Whole networks, exported: against their recorded outputs, and within their budgets."""

import os
from pathlib import Path

import numpy as np
import pytest

import strop
from benchmarks import cases, networks
from tests.aot.devices import BOARD, DEVICES, HERE, Deployed, shell

FOLDER = os.environ.get("STROP_TEST_MODELS")
ENTRIES = cases.manifest(Path(FOLDER), "") if FOLDER else {}

pytestmark = pytest.mark.slow

# The largest, whose kinds of layer smaller ones have too, and networks that are also there in another format.
EXHAUSTIVE = """piper_ljspeech minilm.onnx OCRv4_rec yolox_nano deeplabv3 tf2_mobilenet full_range_sparse hand_landmark
    tenginekit_seg face-detection-adas caffe/ultraface caffe/yuface openvino/yunet openvino/silero short_range_v11
    resnet8_v11 tengine_mnist"""
RUNNABLE = [
    pytest.param(name, marks=[pytest.mark.exhaustive] * any(part in name for part in EXHAUSTIVE.split()))
    for name, entry in ENTRIES.items()
    if "refuse" not in entry
]


@pytest.mark.parametrize("name", RUNNABLE or [None])
def test_recorded_outputs_on_aarch64(models, name, tmp_path):
    case = cases.recorded(models, name)
    assert case.fault(Deployed(case.path, tmp_path, DEVICES["cortex-a53"])(*case.inputs)) is None
    for large in ("net.o", "example1"):
        (tmp_path / large).unlink()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tflite/tflm_person_detect.tflite", "onnx/zoo_mnist_2017.onnx"])
def test_recorded_outputs_everywhere(models, name, device, tmp_path):
    case = cases.recorded(models, name)
    deployed = Deployed(case.path, tmp_path, DEVICES[device], threads=(2,))
    assert case.fault(deployed(*case.inputs, threads=deployed.threads[0])) is None


@pytest.mark.parametrize(("target", "cpu"), [("aarch64-linux", None), ("x86_64-linux", "x86-64-v3")])
def test_the_code_of_mobilenet_v2_is_small(target, cpu, tmp_path):
    done = strop.export(networks.saved(networks.mobilenet_v2, (1, 3, 224, 224)), tmp_path, target=target, cpu=cpu)
    assert done.code_bytes < (tmp_path / "net.o").stat().st_size - done.weight_bytes < 300_000


def test_keyword_spotting_fits_a_small_microcontroller(models, tmp_path):
    """The linker holds the whole firmware, with its stack, to 128 kB of flash and 32 kB of RAM."""
    case, device = cases.recorded(models, "tflite/mlperf_kws_int8.tflite"), DEVICES["cortex-m4"]
    device.require()
    (spec,), sample = strop.load(case.path).inputs, case.inputs[0][:1]
    strop.export(case.path, tmp_path, target="cortex-m4", shapes={spec.name: sample.shape})
    (tmp_path / "sample.txt").write_text(", ".join(map(str, sample.ravel().tolist())))
    script = (HERE / "board.ld").read_text().replace("= 4M", "= 128000", 1).replace("= 4M", "= 32000", 1)
    (tmp_path / "small.ld").write_text(script)
    sources = [HERE / "firmware.c", HERE / "board.c", "net.o", "-lgcc"]
    shell(device.compiler, *BOARD, "-nostdlib", "-I.", "-Tsmall.ld", *sources, "-o", "firmware", cwd=tmp_path)
    console = ["-chardev", "file,id=out,path=printed", "-semihosting-config", "chardev=out"]
    shell(*device.emulator, *console, "-kernel", "firmware", cwd=tmp_path)
    result = np.frombuffer(bytes.fromhex((tmp_path / "printed").read_text()), np.int8)
    case.expected = [case.expected[0][:1]]
    assert case.fault([result[None]]) is None
    assert "smlad" in shell("arm-none-eabi-objdump", "-d", "net.o", cwd=tmp_path)
