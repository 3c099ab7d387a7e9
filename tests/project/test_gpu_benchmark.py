"""The GPU benchmark's counts, and how it bears with an engine that fails. Nothing here depends on a speed."""

import os
import sys
import time

import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.workers import EngineError, Worker
from tests.required import gpu_device


@pytest.mark.slow
def test_the_command(models, monkeypatch, capsys):
    options = ["--device", gpu_device(), "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["", "one_operator", "litert_add_dynamic", *options])
    assert main() == 0
    text = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in text.splitlines() if line.startswith("| ")][1:]
    assert [(engine, dispatches, moved, on_cpu) for engine, _, _, dispatches, moved, _, on_cpu in rows] == [
        ("strop", "1", "0.1", ""),
        ("ONNX Runtime", "1", "0.1", ""),
        ("strop", "1", "6.1", ""),
        ("LiteRT", "", "", ""),
    ]
    assert "over 2," in text


@pytest.mark.slow
def test_a_worker_outlives_a_crash_and_a_hang(tmp_path):
    worker = Worker(tmp_path / "log", patience=60)
    with pytest.raises(EngineError, match="ended with status 3"):
        worker.call(os._exit, 3)
    assert worker.call(abs, -2) == 2
    worker.patience = 0.1
    with pytest.raises(EngineError, match="no answer"):
        worker.call(time.sleep, 60)
