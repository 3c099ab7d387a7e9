"""Completion as a user gets it: installed by the command, then asked for in a real shell."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from strop.aot.platforms import PLATFORMS
from strop.cli.export import TARGETS
from tests.required import require

COMPLETED = {
    "strop compa": "compare",
    "strop compare --min": "--min-snr",
    "strop run --fit le": "letterbox",
    "strop export --target was": "wasm32",
    "strop run net": "network.onnx",
    "strop run network.onnx pic": "picture.png",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("network.onnx", "picture.png"):
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    for name in ("HOME", "ZDOTDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout


def install(shell):
    require(shell)
    assert f"{shell} completion installed" in run(shell, "-c", "strop --install-completion; true")


def typed(shell, keys):
    """All that a terminal shows."""
    import pty

    keyboard, terminal = pty.openpty()
    with subprocess.Popen([shell, "-i"], stdin=terminal, stdout=terminal, stderr=terminal, start_new_session=True):
        os.close(terminal)
        os.write(keyboard, keys.encode())
        screen = b""
        while b"the end" not in screen:
            screen += os.read(keyboard, 4096)
    os.close(keyboard)
    return screen.decode(errors="replace")


@pytest.mark.slow
@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_tab_completes(home, shell):
    install(shell)
    lines = "".join(f"{start}\t\x01echo >> typed.txt \n" for start in COMPLETED)  # Ctrl-A goes to the line's start
    first = "bindkey -e\nstrop x\t\n" * (shell == "zsh")  # its first Tab only loads typer's script
    typed(shell, f"{first}{lines}echo the' 'end; exit\n")
    assert [line.split()[-1] for line in Path("typed.txt").read_text().splitlines()] == list(COMPLETED.values())


@pytest.mark.slow
def test_fish_completes(home):
    install("fish")
    for start, word in list(COMPLETED.items())[::2]:
        assert run("fish", "-c", f"complete -C '{start}'").split()[0] == word


def test_powershell_gets_its_answer_with_no_reader_or_compiler_imported(monkeypatch):
    monkeypatch.setenv("_STROP_COMPLETE", "complete_powershell")
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", "strop run --backend")
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "strop"], capture_output=True, text=True)
    assert re.findall(r"(\w+):::", done.stdout) == ["native", "reference"]
    assert not re.findall(r"\| +(onnx|llvmlite|soundfile|pyarrow|ray|strop\.(?:ops|formats))$", done.stderr, re.M)


def test_every_target_is_offered():
    assert set(TARGETS) == {*PLATFORMS, "webgpu"}
