import json
from pathlib import Path

import numpy as np
import pytest
import typer

from strop.backends.cpu import roofline
from strop.cli import app
from strop.runtime.runner import Runner
from tests.formats.models import model_bytes


@pytest.fixture(autouse=True)
def model(shell, monkeypatch):
    monkeypatch.setattr(roofline, "_STREAMED", 1 << 20)
    monkeypatch.setattr(roofline, "_ROUNDS", 1000)
    text = """(float[n, 32] x) => (float[n, 32] y) {
        a = MatMul(x, w)  b = Relu(a)  c = Softmax(b)  d = MatMul(b, w)  y = Add(c, d)
    }"""
    Path("net.onnx").write_bytes(model_bytes(text, w=np.ones((32, 32), np.float32)))


def test_each_kernel_has_its_nodes_rate_and_reason(shell):
    report = shell.json("profile", "net.onnx", "--shape", "8,32", "--seconds", 0, "--threads", 1, "--trace", "t.json")
    first, softmax, last = report["kernels"]
    assert [node.rpartition(" ")[2] for node in first["nodes"]] == ["(MatMul)", "(Relu)"]
    assert (first["result"], first["not_fused"]) == ("float32[8, 32]", "2 kernels read it")
    assert first["gflops"] * first["microseconds"] * 1e3 == pytest.approx(2 * 8 * 32 * 32)
    assert softmax["gflops"] is None
    assert softmax["gigabytes_per_second"] * softmax["microseconds"] * 1e3 == pytest.approx(2 * 8 * 32 * 4)
    assert "output" in last["not_fused"]
    assert sum(kernel["share"] for kernel in report["kernels"]) == pytest.approx(1)

    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [kernel["kernel"] for kernel in report["kernels"]]
    assert events[1]["ts"] == pytest.approx(events[0]["dur"])


def test_the_table_names_kernels_whose_assembly_can_be_shown(shell, monkeypatch):
    table = shell.text("profile", "net.onnx", "--seconds", 0)
    kernel = next(word for word in table.split() if word.startswith("matmul_"))
    monkeypatch.setenv("STROP_TARGET", "neon")
    text = shell.text("inspect", "net.onnx", "--asm", kernel)
    assert text.startswith(f"{kernel}:")
    assert "fmla" in text
    assert "softmax" not in text
    assert kernel in shell.error("inspect", "net.onnx", "--asm", "nothing")


def test_it_takes_the_options_of_bench(shell, monkeypatch):
    commands = typer.main.get_command(app).commands
    assert {x.name for x in commands["bench"].params} <= {x.name for x in commands["profile"].params}
    timed, timing = [], Runner.step_seconds
    monkeypatch.setattr(Runner, "step_seconds", lambda *arguments: timed.append(1) or timing(*arguments))
    assert shell.json("profile", "net.onnx", "--runs", 2, "--backend", "native")["kernels"]
    assert len(timed) == 2
    assert "only native code" in shell.error("profile", "net.onnx", "--backend", "reference")
