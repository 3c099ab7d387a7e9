"""A sample of the checks in with_pytorch.py."""

import subprocess
from pathlib import Path

import pytest

from tests.required import require
from tests.training.cases import CASES

GRAPHS = 60


@pytest.mark.slow
def test_gradients_losses_and_optimizers_agree_with_pytorch():
    require("python-zoo")
    parts = ["operators", "graphs", "losses", "programs", "optimizers", "models"]
    command = ["python-zoo", "-m", "tests.training.with_pytorch", *parts, "--seeds", str(GRAPHS), "--reference"]
    done = subprocess.run([*command, "--doors", "pt2"], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = [done.stdout.count(f"right {part}, ") for part in parts]
    assert counts == [sum(not case.misleads for case in CASES.values()), GRAPHS, 12, 3, 5, 5]
