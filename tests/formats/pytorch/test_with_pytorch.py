"""Runs what needs PyTorch, which has an environment of its own."""

import subprocess
from pathlib import Path

import pytest

from tests.required import require

pytestmark = pytest.mark.slow


def run(*arguments):
    require("python-zoo")
    done = subprocess.run(
        ["python-zoo", "-m", *arguments], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_both_doors():
    files = Path(__file__).with_name("in_pytorch").glob("*_checks.py")
    assert "skipped" not in run("pytest", "-q", "-p", "no:cacheprovider", *sorted(files))


def test_a_sample_of_the_opinfos():
    patterns = [
        "*pool2d",
        "*.conv2d",
        "*interpolate*",
        "index*",
        "scatter*",
        "*_norm",
        "div*",
        "as_strided",
        "*attention",
    ]
    assert " 0 failed" in run("tests.formats.pytorch.opinfo", "--samples=2", *patterns)
