"""strop works when it is installed as users install it. These need the package index."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def wheel(folder):
    uv("build", ROOT, "--out-dir", folder)  # by way of the source archive, so that it is tested too
    (built,) = folder.glob("strop-*-py3-none-any.whl")
    return built


def git_address(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    return f"strop @ git+{ROOT.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [wheel, git_address])
def test_it_runs_a_model_with_no_compiler_and_no_checkout(source, tmp_path):
    environment = tmp_path / "environment"
    programs = sysconfig.get_path("scripts", "venv", {"base": str(environment)})
    uv("venv", "--python", sys.executable, environment)
    only_wheels = ["--only-binary", ":all:", *["--no-binary", "strop"] * (source is git_address)]
    uv("pip", "install", "--python", environment, *only_wheels, source(tmp_path))

    files = [shutil.copy(ROOT / "examples" / name, tmp_path) for name in ("digits.onnx", "seven.png")]
    settings = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC")}
    settings |= {"PATH": programs, "STROP_CACHE_DIR": str(tmp_path / "cache")}
    command = [shutil.which("strop", path=programs), "run", *files, "--json"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path, env=settings))
    assert result["outputs"][0]["top"][0][0]["index"] == 7


@pytest.mark.slow
def test_the_readmes_first_command_installs_only_what_strop_needs(tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "shared")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=ignored)
    _, *arguments = re.search(r"```sh\n(.*)", (ROOT / "README.md").read_text("utf-8"))[1].split()
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert "#7  seven" in subprocess.check_output([sys.executable, *arguments], cwd=clone, env=settings, text=True)
    installed = {path.name.split("-")[0] for path in (clone / ".venv").rglob("*.dist-info")}
    assert "llvmlite" in installed and not installed & {"onnxruntime", "openvino", "ray", "pytest", "pyarrow"}
    shutil.rmtree(clone)


def test_the_pins_name_no_host_and_no_telemetry():
    lines = (ROOT / "requirements-dev.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if "==" not in line or "://" in line or "telemetry" in line] == []
