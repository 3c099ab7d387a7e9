"""The C API, the header, the example, CMake, and the Python loader."""

import re
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from tests.aot import graphs
from tests.aot.devices import DEVICES, HERE, STRICT, Deployed, shell, symbols
from tests.backends.cpu.kernels.cases import assert_same
from tests.required import require

HOST = DEVICES["host"]
AWKWARD = 'a "b" */ /* \\ ??/ @MARK@ net_run ${x} %s `é中`\n#error \''


def export(graph, folder, device=HOST, **options):
    device.require()
    return strop.export(graph, folder, target=device.target, cpu=device.cpu, **options)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("name", ["host", *slow("dotprod", "armv7", "riscv64")])
def test_two_models_in_one_program_from_several_threads(name, tmp_path):
    device = DEVICES[name]
    export(graphs.selecting(), tmp_path, device)
    export(graphs.doubling(), tmp_path / "twice", device, name="twice")
    device.build(tmp_path, HERE / "api.c", "net_threads.c", "twice/twice_threads.c", "twice/twice.o", "-pthread")
    assert device.run(tmp_path) == "passed\n"
    kinds = symbols(tmp_path / "net.o")
    assert all(symbol.startswith("net_") for symbol, kind in kinds.items() if kind in "TR")
    assert not set(kinds.values()) & set("bBdDC"), "there must be no global state"


@pytest.mark.slow
def test_cpp_and_cmake(tmp_path):
    require("c++", "cmake", "make")
    export(graphs.selecting(), tmp_path / "first one")
    export(graphs.doubling(), tmp_path / "first one" / "twice", name="twice")
    (tmp_path / "main.cpp").write_bytes((HERE / "api.c").read_bytes())
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.14)\nproject(app CXX)\nadd_executable(app main.cpp)\n"
        'add_subdirectory("first one")\nadd_subdirectory("first one/twice")\n'
        "target_link_libraries(app PRIVATE net twice)\n"
    )
    for source in (tmp_path, tmp_path / "first one" / "twice"):
        shell("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}")
        shell("cmake", "--build", source / "build")
    assert shell(tmp_path / "build" / "app") == "passed\n"
    np.arange(4, dtype=np.float32).tofile(tmp_path / "x")
    shell(source / "build" / "example", "x", "y", cwd=tmp_path)
    assert np.fromfile(tmp_path / "y", np.float32).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("name", "cpu", "older"),
    [
        pytest.param("x86-64", "x86-64-v3", "qemu64", marks=pytest.mark.slow),
        ("dotprod", "cortex-a76", "cortex-a53"),
        pytest.param("x86-64", "x86-64-v3", "SandyBridge", marks=pytest.mark.slow),
        pytest.param("x86-64", "x86-64-v4", "Haswell", marks=pytest.mark.slow),
        pytest.param("x86-64", "alderlake", "Haswell", marks=pytest.mark.slow),
        pytest.param("i8mm", "neoverse-v1", "cortex-a76", marks=pytest.mark.slow),
    ],
)
def test_an_older_cpu_gets_an_error(name, cpu, older, tmp_path):
    device = replace(DEVICES[name], cpu=cpu, emulator=(DEVICES[name].emulator[0], "-cpu", older))
    deployed = Deployed(graphs.doubling(["n"]), tmp_path, device, threads=(2,))
    with pytest.raises(RuntimeError, match=r"(?s)gave 1: .*this CPU lacks instructions"):
        deployed(graphs.noise(64), threads=2)


def test_the_example_finds_sizes_and_names_mistakes(tmp_path):
    b = GraphBuilder()
    x, y = b.input("x", ["rows", "columns"]), b.input("y", ["columns"])
    with b.at("node 1 'pairs'"):
        Deployed(graphs.built(b, z=b.reshape(x + y, [-1, 2])), tmp_path, HOST)

    def example(*arguments):
        return HOST.run(tmp_path, *arguments, program="example1")

    for name, count in {"twelve": 12, "three": 3, "five": 5}.items():
        graphs.noise(count).tofile(tmp_path / name)
    assert example("twelve", "three", "z") == "z: [6, 2]\n"
    for arguments, message in [
        (["twelve"], "usage: .* <x> <y> <z>"),
        (["twelve", "five", "z"], "the input x takes 40 bytes, not 48"),
        (["three", "three", "z"], "node 1 'pairs'"),
        (["absent", "three", "z"], "absent: cannot open it"),
        (["twelve", "three", "z", "depth=1"], "no such size"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            example(*arguments)


def test_names_stay_text_and_the_header_gives_quantization(tmp_path):
    b = GraphBuilder()
    x = b.input(AWKWARD, [AWKWARD, 2], "int8", quantization=b.quantization(0.1, -3))
    with b.at(AWKWARD):
        y = b.quantize(b.gather(b.dequantize(x), b.input("i", [1], "int32"), 0), "uint8", b.quantization([1, 2], 7, 1))
    export(graphs.built(b, **{AWKWARD + "!": y}), tmp_path, shared=True)
    (tmp_path / "facts.c").write_text(
        '#include <stdio.h>\n#include "net.h"\nint main(void) {\n'
        "float scales[] = NET_OUTPUT_0_SCALES; int shape[] = NET_INPUT_0_SHAPE;\n"
        'printf("%s|%s|%s|%s|", NET_INPUT_0_NAME, NET_SIZE_0_NAME, NET_OUTPUT_0_NAME, NET_INPUT_0_TYPE);\n'
        'printf("%d %d %g %d %d", NET_INPUT_0_SCALE == 0.1f, NET_INPUT_0_ZERO_POINT, scales[1], shape[0], shape[1]);\n'
        "return 0; }\n"
    )
    HOST.build(tmp_path, "facts.c")
    assert HOST.run(tmp_path) == f"{AWKWARD}|{AWKWARD}|{AWKWARD}!|int8|1 -3 2 -1 2"
    HOST.build(tmp_path, "example.c")
    model = runpy.run_path(tmp_path / "net.py")["Model"]()
    assert model.inputs[0]["name"] == AWKWARD and model.outputs[0]["quantization"]["zero_point"] == [7, 7]
    with pytest.raises(ValueError, match=re.escape(AWKWARD)):
        model(np.zeros((2, 2), np.int8), [2])


def test_the_python_loader_behaves_as_a_session(tmp_path):
    b = GraphBuilder()
    x = b.input("x", ["n", 3])
    b.variable("total", b.constant(np.float32([1, 2, 3])))
    b.assign("total", total := b.read("total") + b.sum(x, 0))
    graph = graphs.built(b, total=total, noise=b.random_uniform([5]), positions=b.nonzero(x > 0))
    export(graph, tmp_path, shared=True, name="adder")
    model = runpy.run_path(tmp_path / "adder.py")["Model"](threads=2, seed=3)
    session = strop.Session(graph, backend="reference", seed=3)
    for rows in (4, 0, 900, 4):
        x = graphs.noise(3, rows).T.astype(">f4")
        assert_same(list(model.run({"x": x}).values()), session(x), 1e-5)
        if rows == 900:
            model.reset(), session.reset()
    for wrong, message in [(np.zeros((2, 3)), "must be float32"), (graphs.noise(2, 4), r"shape \[2, 3\]")]:
        with pytest.raises(ValueError, match=message):
            model(wrong)
    code = "import sys, adder; adder.Model()([[1, 2, 3]]); print({'strop', 'llvmlite'} & set(sys.modules))"
    assert shell(sys.executable, "-c", code, cwd=tmp_path) == "set()\n"


def test_the_arena_of_branches_and_loops_is_known_ahead(tmp_path):
    b = GraphBuilder()
    x, w = b.input("x", [40, 40]), graphs.noise(40, 400) / 20

    def step(_, y):
        return [_ + 1, b.tanh(y @ w) @ w.T]

    def looping():
        return b.while_loop(lambda i, y: i < 3, step, [b.constant(0), x])[1:]

    graph = graphs.built(b, y=b.branch(b.input("go", [], "bool"), looping, lambda: [-x])[0])
    deployed = Deployed(graph, tmp_path, HOST)
    assert f"#define NET_ARENA_BYTES {deployed.sizes.arena_bytes}\n" in deployed.header
    (tmp_path / "fixed.c").write_text(
        '#include "net.h"\nstatic float x[1600], y[1600]; static char go = 1, arena[NET_ARENA_BYTES];\n'
        "int main(void) { static net_call c; c.inputs[0] = x; c.inputs[1] = &go; c.outputs[0] = y; c.arena = arena;\n"
        "c.arena_bytes = sizeof arena; return net_run(&c) || c.arena_needed != sizeof arena; }\n"
    )
    HOST.build(tmp_path, "fixed.c")
    HOST.run(tmp_path)
    for go in (np.array(True), np.array(False)):
        assert_same(deployed(graphs.noise(40, 40), go), graphs.reference(graph, graphs.noise(40, 40), go), 1e-5)
