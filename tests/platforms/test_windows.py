"""strop itself on Windows, and its exports for Windows, under Wine."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.backends.cpu.targets import host_target
from tests.aot import graphs
from tests.aot.devices import HERE as AOT
from tests.aot.devices import STRICT, assert_stands_alone, shell
from tests.backends.cpu.kernels.cases import assert_same
from tests.platforms.guests import assert_tests_pass, output_of
from tests.required import require

pytestmark = pytest.mark.slow

MINGW = "x86_64-w64-mingw32-gcc"
LOADER = """
import sys, numpy as np, net
with np.load("inputs.npz") as inputs:
    np.savez("outputs.npz", *net.Model(threads=3).run(dict(inputs)).values())
"""


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    require("python-windows", "run-windows", MINGW)
    monkeypatch.delenv("CC", raising=False)


def test_sessions_threads_the_cache_and_commands():
    best = host_target().name  # Wine runs on this CPU
    assert_tests_pass("python-windows", "tests/platforms/test_everywhere.py", STROP_TEST_BEST_TARGET=best)


NOT_UNDER_WINE = {
    "test_workers_timeouts_and_signals": "gevent and eventlet are not installed there",
    "test_what_was_read_longest_ago_makes_way": "Wine does not set a file's time of access",
    "test_side_files_beside_a_link_s_target_travel": "Wine has no symbolic links",
    "test_a_variable_s_start_outlives_its_file": "Windows does not let a mapped file be truncated",
    "test_the_best_level_that_fits_is_used": "Windows does not let a mapped file be deleted",
    "test_side_files_travel_and_meet_the_cache": "on Windows, shutil.rmtree stops at a read-only file",
}


def test_the_tests_of_sessions():
    assert_tests_pass("python-windows", "tests/session", "-m", "not slow", "-k", f"not ({' or '.join(NOT_UNDER_WINE)})")


def export(graph, folder, **options):
    strop.export(graph, folder, target="x86_64-windows", **options)
    assert_stands_alone(Path(folder, f"{options.get('name', 'net')}.o"))


def assert_needs_only_windows(path):
    needed = re.findall(r"DLL Name: (\S+)", shell("llvm-objdump", "--private-headers", path))
    assert {name.lower() for name in needed} == {"kernel32.dll", "msvcrt.dll"}


@pytest.mark.parametrize("model", ["convolutional", "large frames"])
def test_a_dll_runs_on_several_threads(model, tmp_path):
    if model == "convolutional":
        graph, inputs = graphs.convolutional("batch"), [graphs.noise(2, 3, 40, 40)]
    else:
        graph, inputs = graphs.many_inputs(600), [graphs.noise(5) + i for i in range(600)]
    export(graph, tmp_path, cpu="native", shared=True)
    assert_needs_only_windows(tmp_path / "net.dll")
    np.savez(tmp_path / "inputs.npz", **{spec.name: x for spec, x in zip(graph.inputs, inputs, strict=True)})
    output_of("python-windows", "-c", LOADER, cwd=tmp_path)
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert_same(list(outputs.values()), graphs.reference(graph, *inputs), 2e-5)


def test_the_whole_c_api(tmp_path):
    export(graphs.selecting(), tmp_path)
    export(graphs.doubling(), tmp_path / "twice", name="twice")
    sources = [AOT / "api.c", "net_threads.c", "net.o", "twice/twice_threads.c", "twice/twice.o"]
    shell(MINGW, "-std=c99", *STRICT, "-I.", *sources, "-static", "-pthread", "-o", "api.exe", cwd=tmp_path)
    assert output_of("run-windows", "api.exe", cwd=tmp_path) == "passed\n"


def test_cmake_builds_the_example_with_threads(tmp_path):
    require("cmake", "make")
    export(graphs.doubling(), tmp_path)
    settings = ["SYSTEM_NAME=Windows", f"C_COMPILER={shutil.which(MINGW)}", "C_FLAGS=-DNET_THREADS=3"]
    shell("cmake", "-B", "build", *(f"-DCMAKE_{setting}" for setting in settings), cwd=tmp_path)
    shell("cmake", "--build", "build", cwd=tmp_path)
    assert_needs_only_windows(tmp_path / "build" / "example.exe")
    np.arange(4, dtype=np.float32).tofile(tmp_path / "x")
    output_of("run-windows", "build/example.exe", "x", "y", cwd=tmp_path)
    assert np.fromfile(tmp_path / "y", np.float32).tolist() == [0, 2, 4, 6]
