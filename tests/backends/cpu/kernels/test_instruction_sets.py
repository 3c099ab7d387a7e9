"""The real instructions of other CPUs: Arm's run under qemu, and of the newer x86 ones the assembly is read."""

import io
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.backends.cpu import compiler
from strop.backends.cpu.codegen.link import link
from strop.backends.cpu.targets import TARGETS
from strop.ir import dims
from strop.ir.shapes import bind_shapes
from strop.ir.types import Quantization
from strop.ops.spatial import Window
from strop.runtime.program import Call
from strop.runtime.weights import WeightStore
from tests.backends.cpu.codegen.arm import require_tools
from tests.backends.cpu.kernels import floats, quantized
from tests.backends.cpu.kernels.cases import Case, assert_same
from tests.backends.cpu.kernels.guarded import poisoned
from tests.campaigns import seeds

OLDEST_CPUS = {"neon": "cortex-a53", "neon-dotprod": "cortex-a76", "neon-i8mm": "max"}
LAYERS = (*floats.LAYERS, *quantized.LAYERS)
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda f: f"{f.__module__.rpartition('.')[2]}.{f.__name__}")


def emulated(executable, cpu, assembly, inputs):
    graph = assembly.graph
    sizes = bind_shapes((x.name, x.type, array.shape) for x, array in zip(graph.parameters, inputs, strict=True))
    outputs = [poisoned([dims.evaluate(dim, sizes) for dim in y.shape], y.dtype) for y in graph.results]
    words = [0] * (Call.TENSORS + len(inputs) + len(outputs)) + [sizes[symbol] for symbol in assembly.sizes]
    words[Call.THREADS] = 1
    buffers = {
        **dict(enumerate(inputs + outputs, Call.TENSORS)),
        Call.WEIGHTS: WeightStore().add(assembly.weights).joined(),
    }
    message = [np.array([len(words), *words, len(buffers)], np.int64)]
    for word, array in buffers.items():
        message += [np.array([word, array.nbytes], np.int64), array]
    command, given = ["qemu-aarch64", "-cpu", cpu, executable], b"".join(x.tobytes() for x in message)
    reply = io.BytesIO(subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True, timeout=300).stdout)
    return [np.frombuffer(reply.read(x.nbytes), x.dtype).reshape(x.shape) for x in inputs + outputs][len(inputs) :]


@each_layer
@seeds(1, 6)
def test_arm_kernels(seed, layer, tmp_path):
    require_tools()
    c, target = Case(1000 * seed + LAYERS.index(layer)), list(OLDEST_CPUS)[(seed + LAYERS.index(layer)) % 3]
    graph = c.graph(layer(c))
    assembly, reference = compiler.generate(graph, TARGETS[target]), strop.Session(graph, backend="reference")
    (tmp_path / "program.o").write_bytes(assembly.module.object_code())
    sources = [Path(__file__).with_name("driver.c"), tmp_path / "program.o"]
    subprocess.run(["aarch64-linux-gnu-gcc", "-static", "-o", tmp_path / "program", *sources], check=True)
    for inputs in c.runs():
        got = emulated(tmp_path / "program", OLDEST_CPUS[target], assembly, inputs)
        assert_same(got, [reference(*inputs)], 2e-5)


@each_layer
@pytest.mark.slow
@seeds(1, 3)
def test_the_newer_x86_targets_compile(seed, layer):
    c = Case(1000 * seed + LAYERS.index(layer))
    target = ("avx512-vnni", "avx512", "avx-vnni")[(seed + LAYERS.index(layer)) % 3]
    assembly = compiler.generate(c.graph(layer(c)), TARGETS[target])
    assert "entry" in link(assembly.module.object_code())[1]  # the linker refuses code with imports


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx512-vnni", "avx-vnni"])
def test_a_real_model_compiles_for_vnni(models, target):
    graph = strop.load(models / "tflite/mlperf_vww_int8.tflite")
    assert "vpdpbusd" in compiler.generate(graph, TARGETS[target]).module.assembly()


@pytest.mark.parametrize(
    ("target", "integer", "real"),
    [
        ("avx512-vnni", r"vpdpbusd.*zmm", r"vfmadd\w+ps.*zmm"),
        ("avx512", r"vpmaddwd.*zmm", r"vfmadd\w+ps.*zmm"),
        ("avx-vnni", r"\{vex\}\s+vpdpbusd.*ymm", r"vfmadd\w+ps.*ymm"),
        ("avx2", r"vpmaddwd.*ymm", r"vfmadd\w+ps.*ymm"),
        ("sse2", r"pmaddwd", r"mulps"),
        ("neon-i8mm", r"smmla", r"fmla.*4s"),
        ("neon-dotprod", r"sdot", r"fmla.*4s"),
        ("neon", r"s(mull|mlal)", r"fmla.*4s"),
    ],
)
def test_the_assembly_holds_the_instruction(target, integer, real):
    c, q = Case(0), Quantization.of(0.1, 3)
    x = c.input([1, 6, 6, 32], "int8", quantization=q)
    weights = c.b.constant(c.noise([1, 1, 32, 32], "int8"), quantization=Quantization.of(0.1))
    y = c.b.quantize(c.b.convolve(x, weights, [Window(1)] * 2), "int8", q)
    text = compiler.generate(c.graph(y, c.input([6, 32]) @ c.noise([32, 32])), TARGETS[target]).module.assembly()
    assert re.search(integer, text) and re.search(real, text)
