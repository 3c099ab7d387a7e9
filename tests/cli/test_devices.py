"""`strop devices`, and `--device` on the other commands."""

import numpy as np
import pytest

import strop
from tests.language.models import write_folder
from tests.required import gpu_device


@pytest.fixture
def on(shell):
    b = strop.GraphBuilder()
    y = b.relu(b.input("x", [2, 8]) @ np.ones((8, 8), np.float32))
    b.output("y", b.cast(b.map("sin", b.cast(y, "float64")), "float32"))
    strop.save(b.graph(), "net.onnx")
    return "--device", gpu_device()


def test_devices(shell, on):
    first = shell.json("devices")["adapters"][0]
    assert first["device"] == "gpu:0"
    assert first["name"] in shell.text("devices")


def test_inspect_names_what_stays_on_the_cpu(shell, on):
    facts = shell.json("inspect", "net.onnx", *on)
    assert facts["devices"] == ["gpu", "cpu"]
    assert [x["reason"] for x in facts["on_cpu"] if "Sin" in x["node"]] == ["a GPU has no float64"]
    assert "a GPU has no float64" in shell.text("inspect", "net.onnx", *on)


def test_profile_times_each_shader_and_inspect_prints_it(shell, on):
    kernels = shell.json("profile", "net.onnx", "--runs", 2, *on)["kernels"]
    assert [x["kernel"] for x in kernels] == ["matmul_0", "cpu_0"]
    assert all(x["microseconds"] > 0 for x in kernels)
    assert "@compute" in shell.text("inspect", "net.onnx", "--asm", "matmul_0", *on)
    assert "matmul_0" in shell.text("profile", "net.onnx", "--runs", 1, "--html", "page.html", *on)


def test_run_and_bench(shell, on):
    np.save("x.npy", np.ones((2, 8), np.float32))
    assert shell.text("run", "net.onnx", "x.npy", *on) == shell.text("run", "net.onnx", "x.npy")
    assert shell.json("bench", "net.onnx", "--runs", 2, "--precision", "float16", *on)["runs"] == 2


def test_compare_and_batch(shell, on, tmp_path):
    assert [x["backend"] for x in shell.json("compare", "net.onnx", *on)["models"]] == ["reference", on[1]]
    (tmp_path / "inputs").mkdir()
    np.save("inputs/x.npy", np.ones((2, 8), np.float32))
    assert shell.json("batch", "net.onnx", "inputs", "-o", "out", *on)["rows"] == 1
    assert "--overwrite" in shell.error("batch", "net.onnx", "inputs", "-o", "out", "--precision", "float16", *on)


@pytest.mark.slow
def test_language_models(shell, on, tmp_path):
    folder = write_folder(tmp_path / "model")
    texts = [
        shell.json("generate", folder, "Hello", "--max-tokens", 5, "--temperature", 0, *x)["text"] for x in (on, ())
    ]
    assert texts[0] == texts[1]
    sizes = "--runs", 1, "--prompt-tokens", 8, "--reply-tokens", 1
    assert any("attention" in x["kernel"] for x in shell.json("profile", folder, *sizes, *on)["kernels"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda"], "device must be 'cpu', 'gpu'"),
        (["--precision", "float16"], "is for a GPU"),
        (["--device", "gpu", "--backend", "reference"], "only on the CPU"),
    ],
)
def test_wrong_options(shell, options, message):
    b = strop.GraphBuilder()
    b.output("y", b.input("x", [2]) + 1)
    strop.save(b.graph(), "net.onnx")
    assert message in shell.error("bench", "net.onnx", *options)
