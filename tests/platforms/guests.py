"""Python for other platforms, under emulators. `.ci/install-platforms` installs it."""

import os
import re
import subprocess
from pathlib import Path

from tests.required import require

ROOT = Path(__file__).parents[2]


def output_of(program, *arguments, cwd=ROOT, **environment):
    """Runs a program of another platform, which must succeed. Wine needs pipes for all three streams."""
    require(program)
    drive = "Z:" if program.endswith("windows") else ""  # where Wine shows this system's files
    environment["PYTHONPATH"] = f"{drive}{ROOT / 'src'}"
    if models := os.environ.get("STROP_TEST_MODELS"):
        environment["STROP_TEST_MODELS"] = f"{drive}{Path(models).absolute()}"
    environment["PYTHONDONTWRITEBYTECODE"] = ""  # compiling Python under an emulator is slow enough once
    done = subprocess.run(
        [program, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=1500,
    )
    assert done.returncode == 0, f"{done.stdout[-20000:]}{done.stderr[-5000:]}"
    return done.stdout


def assert_tests_pass(python, *arguments, **environment):
    """Runs some of this suite there. Slow tests count too, unless the arguments have `-m`."""
    options = ["-m", "", "--quiet", "--tb=short", "-p", "no:cacheprovider"]
    printed = output_of(python, "-m", "pytest", *options, *arguments, **environment)
    assert re.search(r"^\d+ passed", printed, re.MULTILINE), printed
