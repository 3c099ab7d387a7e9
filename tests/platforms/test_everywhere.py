"""What must work on every platform, through the public interfaces alone.

These run here like any other tests, and test_windows.py and test_aarch64.py run them under emulators. So they import
nothing but strop's own dependencies.
"""

import ctypes
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import strop
from benchmarks import cases
from strop.cli import main
from tests.aot import graphs

EXAMPLES = Path(__file__).parents[2] / "examples"
X = graphs.noise(8, 600)


def run(session, *inputs):
    return list(session.run({spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}).values())


def save_scaling(path, factor):
    """Over a megabyte, since smaller files are simply read."""
    b = strop.GraphBuilder()
    b.output("y", b.input("x", ["n", 600]) @ (np.eye(600, dtype=np.float32) * factor))
    strop.save(b.graph(), path)
    return path


def printed_json(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def test_the_best_target_is_detected(capsys):
    if not (best := os.environ.get("STROP_TEST_BEST_TARGET")):
        pytest.skip("STROP_TEST_BEST_TARGET does not say what this CPU can run")
    assert printed_json(capsys, "profile", EXAMPLES / "digits.onnx", "--threads", "1")["target"] == best


def recorded(*names):
    return pytest.mark.parametrize("name", names, ids=lambda name: Path(name).stem)


def assert_as_recorded(models, name):
    case = cases.recorded(models, name)
    with strop.Session(case.path, threads=2) as session:
        assert case.fault(run(session, *case.inputs)) is None


@pytest.mark.slow
@recorded("tflite/mlperf_resnet8_fp32.tflite", "onnx/zoo_mnist_2017.onnx", "caffe/mtcnn_det1.prototxt")
def test_real_float_models(models, name):
    assert_as_recorded(models, name)


@pytest.mark.slow
@recorded("tflite/mlperf_resnet8_int8.tflite", "tflite/mlperf_kws_int8.tflite")
def test_real_int8_models(models, name):
    assert_as_recorded(models, name)


def test_threads_give_the_same_bits_and_callers_share_a_session():
    graph, x = graphs.convolutional("batch"), graphs.noise(2, 3, 40, 40)
    alone, together = run(strop.Session(graph, threads=1), x), strop.Session(graph, threads=3)
    for got, wanted in zip(alone, graphs.reference(graph, x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
    with ThreadPoolExecutor(3) as callers:
        for _ in range(3):
            for results in callers.map(lambda _: run(together, x), range(6)):
                np.testing.assert_equal(results, alone)
            time.sleep(0.05)  # the workers fall asleep, and must be woken


def parsed(graph):
    header = '<ir_version: 10, opset_import: ["": 21, "platforms": 1]>'
    return onnx.parser.parse_model(header + graph).SerializeToString()


def test_a_session_outlives_a_timeout_and_a_bad_index():
    model = parsed("""g (int64 trips, int64 index, float[600] x) => (float y) {
        last = Loop(trips, "", x) <body = body (int64 i, bool go, float[600] a) => (bool on, float[600] b) {
            on = Identity(go)
            b = Softmax(a)
        }>
        y = Gather(last, index)
    }""")
    session = strop.Session(model)
    with pytest.raises(strop.StropError, match="time"):
        session.run({"trips": 2**31 - 1, "index": 0, "x": X[0]}, timeout=0.1)
    with pytest.raises(strop.InputError, match="777"):
        session(1, 777, X[0])
    assert session(1, 5, X[0]) == pytest.approx(np.exp(X[0, 5]) / np.exp(X[0]).sum(), rel=1e-5)
    assert np.finfo(np.float32).tiny / np.float32(4) > 0, "the caller's floating-point mode must be back"


def test_generated_code_calls_python():
    strop.register_op("platforms.Reverse", lambda x: x, lambda x: x[::-1].copy())
    model = parsed("g (float[8, 600] x) => (float[8, 600] y) { a = Relu(x) b = platforms.Reverse(a) y = Add(a, b) }")
    positive = np.maximum(X, 0)
    np.testing.assert_array_equal(strop.Session(model)(X), positive + positive[::-1])


@pytest.mark.slow
def test_a_stack_frame_of_several_pages():
    inputs = [graphs.noise(5) + i for i in range(600)]
    with ThreadPoolExecutor(1) as fresh_stack:
        got = fresh_stack.submit(strop.Session(graphs.many_inputs(600)), *inputs).result()
    np.testing.assert_allclose(got, np.sum(inputs, 0), rtol=1e-5)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no affinity masks")
def test_the_default_number_of_threads_follows_the_affinity_mask(capsys):
    def threads():
        return printed_json(capsys, "profile", EXAMPLES / "digits.onnx")["threads"]

    if sys.platform == "win32":
        kernel, process, before = ctypes.WinDLL("kernel32"), ctypes.c_void_p(-1), ctypes.c_size_t()
        assert kernel.GetProcessAffinityMask(process, ctypes.byref(before), ctypes.byref(ctypes.c_size_t()))
        restrict, one = kernel.SetProcessAffinityMask, ctypes.c_size_t(before.value & -before.value)
    else:
        process, before = 0, os.sched_getaffinity(0)
        restrict, one = os.sched_setaffinity, {min(before)}
    restrict(process, one)
    try:
        assert threads() == 1
    finally:
        restrict(process, before)


def open_and_run(path, cache):
    session = strop.Session(path, cache=cache, threads=2)
    return session(X), session.from_cache, "llvmlite" in sys.modules


@pytest.mark.slow
def test_another_process_runs_from_the_cache_and_from_a_pickle(tmp_path):
    path, cache = save_scaling(tmp_path / "für 你.onnx", 2), tmp_path / "cache"
    session = strop.Session(path, cache=cache, threads=2)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        np.testing.assert_equal(other.submit(open_and_run, path, cache).result(), (X * 2, True, False))
        np.testing.assert_array_equal(other.submit(run, session, X).result(), [X * 2])


@pytest.mark.slow
def test_the_cache_sees_another_model_of_the_same_size_and_date(tmp_path):
    for factor in (2, 3):
        os.utime(source := save_scaling(tmp_path / f"{factor}.onnx", factor), (10**9, 10**9))
        shutil.copy2(source, tmp_path / "model.onnx")
        time.sleep(2.5)  # a file that has only just been written is never trusted
        for cached in (False, True):
            with strop.Session(tmp_path / "model.onnx", cache=tmp_path / "cache") as session:
                np.testing.assert_equal((session(X), session.from_cache), (X * factor, cached))


def test_files_can_be_replaced_and_deleted_while_their_model_is_in_use(tmp_path, capsys):
    path, cache = save_scaling(tmp_path / "model.onnx", 2), tmp_path / "cache"
    sessions = [strop.Session(path, cache=cache) for _ in range(2)]
    assert [session.from_cache for session in sessions] == [False, True]
    strop.save(graph := strop.load(path), path)
    save_scaling(path, 3)
    np.testing.assert_array_equal(strop.Session(path, cache=cache)(X), X * 3)
    path.unlink()
    main(["cache", "clear", "--folder", str(cache)])  # Windows keeps the entry that is in use
    for session in [*sessions, strop.Session(graph, backend="reference")]:
        np.testing.assert_array_equal(session(X), X * 2)
        session.close()
    assert main(["cache", "clear", "--folder", str(cache)]) == 0
    capsys.readouterr()
    assert printed_json(capsys, "cache", "--folder", cache)["entries"] == []


@pytest.mark.slow
def test_commands(tmp_path):
    def strop_says(*arguments, status=0):
        command = [sys.executable, "-m", "strop", *arguments]
        done = subprocess.run(command, cwd=folder, input=b"", capture_output=True)
        assert done.returncode == status, done.stderr
        return (done.stdout + done.stderr).decode(errors="replace")

    shutil.copytree(EXAMPLES, folder := tmp_path / "für 你")
    (folder / "samples").mkdir()
    shutil.copy(folder / "seven.png", folder / "samples")
    assert "seven" in strop_says("run", folder / "digits.onnx", "seven.png", "--labels", "digits.txt", "--top", "1")
    assert "float32[batch, 10]" in strop_says("inspect", "digits.onnx")
    strop_says("convert", "digits.onnx", folder / "digits.tflite")
    strop_says("quantize", "digits.tflite", "--data", "samples", "-o", "int8.tflite")
    assert "#7" in strop_says("run", "int8.tflite", "seven.png", "--top", "1")
    strop_says("compare", "digits.onnx", "digits.tflite", "seven.png")
    assert json.loads(strop_says("bench", "digits.onnx", "--runs", "3", "--json"))["runs"] == 3
    strop_says("cache", "warm", "digits.onnx", "--folder", "warmed")
    assert strop.Session(folder / "digits.onnx", cache=folder / "warmed").from_cache
    assert "--target cortex-m4" in strop_says("export", "digits.onnx", "--target", "cortex-m4", "-o", "out")
    program = "import onnxruntime, sys; onnxruntime.InferenceSession('digits.onnx'); sys.exit(7)"
    strop_says("exec", sys.executable, "-c", program, status=7)
    assert "gone.onnx" in strop_says("run", "gone.onnx", status=1)
