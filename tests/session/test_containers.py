"""A cache that is warmed on one machine, and read on others."""

import json
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import strop
from strop.backends.cpu.targets import TARGETS
from strop.cli import main
from strop.runtime import cache, cpu
from strop.runtime.system import architecture
from tests.required import require
from tests.session.models import WEIGHTS, assert_dense, dense_model, hits, in_new_process, linux_only, with_side_file

x86_only = pytest.mark.skipif(architecture() != "x86_64", reason="it names x86 levels")
START = """
    session = strop.Session(sys.argv[1], cache=sys.argv[2])
    y = session(np.ones([300, 64], np.float32))[-1].tolist()
    result = session._backend.program.target, session.from_cache, "llvmlite" in sys.modules, y
"""


def warm(path, folder, *cpus, options=()):
    assert main(["cache", "warm", str(path), "--folder", str(folder), *(f"--cpu={x}" for x in cpus), *options]) == 0
    return folder


def started(script, *arguments, **options):
    *facts, y = in_new_process(script, *arguments, **options)
    np.testing.assert_allclose(y, np.maximum(WEIGHTS.sum(0), 0), atol=1e-4)
    return facts


@x86_only
def test_the_best_level_that_fits_is_used(path, tmp_path, monkeypatch, logged):
    folder = warm(path, tmp_path / "image", "x86-64-v3", "x86-64-v4", "x86-64-v2")
    for name, level in {"avx512-vnni": "avx512", "avx-vnni": "avx2", "avx2": "avx2", "sse2": "sse2"}.items():
        monkeypatch.setattr(cpu, "features", lambda name=name: frozenset({"sse2", *TARGETS[name].machine.features}))
        session = strop.Session(path, cache=folder)  # it is not run: this CPU may be older
        assert (session.from_cache, session._backend.program.target) == (True, level)
    assert_dense(session)
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "features", lambda: frozenset(TARGETS["avx512"].machine.features))
        os.truncate(next(folder.glob("*+avx512+*")), 100)
        assert strop.Session(path, cache=folder)._backend.program.target == "avx2"
        assert "the entry for avx512 is damaged" in logged()
    next(folder.glob("*+sse2+*")).unlink()
    assert hits(path, cache=folder) == [False, True]
    assert "too old for the entry for avx2: it lacks avx2, bmi" in logged()


def test_an_image_s_layers_change_paths_and_times(path, tmp_path):
    with_side_file(path, WEIGHTS)
    warm(path, tmp_path / "cache", options=["--shape", "500,64"])
    layer = Path(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name} layer")))
    for file in layer.rglob("*"):
        os.utime(file, (0, 0))
    for threads in (1, 3):
        session = strop.Session(layer / path.name, cache=layer / "cache", shapes={"x": (500, 64)}, threads=threads)
        assert session.from_cache
        assert_dense(session, 500)


def damage(path, folder, monkeypatch):
    (entry,) = folder.glob("*.program")
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")


MISSES = {
    "other model content": lambda path, *_: path.write_bytes(dense_model().SerializeToString()),
    "other side files (weights.bin)": lambda path, *_: with_side_file(path, -WEIGHTS),
    "other options": lambda *_: {"outputs": ["product"]},
    "another version of strop": lambda _, __, patch: patch.setattr(cache, "source_hash", lambda: "newer"),
    "another operating system": lambda _, __, patch: patch.setattr(cpu, "convention", lambda: "plan9"),
    "another STROP_TARGET": lambda _, __, patch: patch.setenv("STROP_TARGET", "portable-neon"),
    "damaged": damage,
}


@pytest.mark.parametrize("reason", MISSES)
def test_a_miss_is_logged_with_its_reason(path, tmp_path, monkeypatch, caplog, reason):
    with_side_file(path, WEIGHTS)
    folder = warm(path, tmp_path / "cache")
    options = MISSES[reason](path, folder, monkeypatch)
    assert not strop.Session(path, cache=folder, **options if isinstance(options, dict) else {}).from_cache
    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("strop.cache", logging.WARNING) and reason in message and path.name in message


@linux_only
@pytest.mark.skipif(sys.platform == "linux" and os.geteuid() != 0, reason="only root can become another user")
def test_another_user_with_no_home_starts_without_llvm(path):
    with tempfile.TemporaryDirectory() as image:
        Path(image).chmod(0o755)
        model, mask = shutil.copy(path, image), os.umask(0o077)
        try:
            folder = warm(model, Path(image, "opt/cache"))
        finally:
            os.umask(mask)
        become = """
    import os, strop.runtime.cache.entries, strop.session

    strop.runtime.cache.entries.source_hash()  # the checkout may be closed to others
    os.environ.clear(), os.setgid(54321), os.setuid(54321)"""
        assert started(become + START, model, folder)[1:] == [True, False]


@pytest.mark.slow
@x86_only
def test_emulated_cpus_get_only_code_that_they_can_run(path, tmp_path):
    require("qemu-x86_64")

    def on(model, folder):
        return started(START, path, folder, emulator=["qemu-x86_64", "-cpu", model])

    levels = warm(path, tmp_path / "levels", "x86-64-v2", "x86-64-v3", "x86-64-v4")
    assert on("Haswell", levels) == ["avx2", True, False]
    assert on("Haswell,-movbe", levels) == on("Nehalem", levels) == ["sse2", True, False]
    newer = tmp_path / "newer"
    strop.Session(path, cache=newer)
    assert on("Nehalem", warm(path, newer, "x86-64-v3")) == ["sse2", False, True]


def test_the_command_shows_and_clears_only_strop_s_files(path, tmp_path, capsys):
    warm(path, tmp_path)
    strop.Session(path, outputs=["x"], cache=tmp_path)
    (tmp_path / "mine.program").touch(), (tmp_path / f"{'0' * 32}.part").touch(), capsys.readouterr()
    assert main(["cache", "--folder", str(tmp_path), "--json"]) == 0
    entries = json.loads(capsys.readouterr().out)["entries"]
    assert [(entry["model"], bool(entry["warmed_for"])) for entry in entries] == [(path.name, x) for x in (False, True)]
    assert main(["cache", "--folder", str(tmp_path)]) == 0 and "warmed for" in capsys.readouterr().out
    assert main(["cache", "--folder", str(tmp_path), "clear"]) == 0
    assert {file.name for file in tmp_path.iterdir()} == {path.name, "mine.program"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cpu", "pentium"], "there is no CPU 'pentium'"),
        (["--cpu", "armv8-a" if architecture() == "x86_64" else "x86-64"], "the image's architecture"),
        (["--folder", f"{__file__}/below a file"], "cannot write"),
    ],
)
def test_warming_fails_aloud(path, capsys, arguments, message):
    assert main(["cache", "warm", str(path), *arguments]) == 1
    assert message in capsys.readouterr().err
