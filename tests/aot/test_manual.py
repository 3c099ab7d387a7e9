"""The commands and the C program of docs/deployment.md work as they stand there."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np

import strop
from strop.cli import main
from tests.aot.devices import STRICT, shell
from tests.required import require

ROOT = Path(__file__).parents[2]
COMPILER = "aarch64-linux-gnu-gcc"
DEVICE = ["qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu"]


def blocks(language):
    page = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def test_the_page_s_programs_build_and_run_against_its_export(tmp_path, monkeypatch):
    require(COMPILER, DEVICE[0])
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    (program,) = blocks("c")
    Path("classify.c").write_text(program)
    image = np.random.default_rng(0).random((1, 1, 8, 8), np.float32)
    image.tofile("image.raw")

    printed = {}
    for line in "".join(blocks("sh")).splitlines():
        name, *arguments = shlex.split(line, comments=True)
        if name == "strop":
            assert main(arguments) == 0
        elif name == COMPILER:
            shell(name, *STRICT, *arguments)
        else:
            printed[line] = shell(*DEVICE, name, *arguments)

    assert printed["./classify  # prints 7"] == "7\n"
    wanted = strop.Session("examples/digits.onnx", backend="reference")(image)
    np.testing.assert_allclose(np.fromfile("probabilities.raw", np.float32), wanted[0], atol=1e-5)
