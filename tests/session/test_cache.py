import errno
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import strop
from strop.cli import main
from strop.files import contents
from strop.runtime import cache, cpu, runner
from strop.runtime.cache import folder as folders
from strop.session import compiling, options
from tests.backends.cpu.kernels.cases import TILINGS
from tests.formats.models import model_bytes
from tests.session.models import WEIGHTS, assert_dense, hits, in_new_process, linux_only, with_side_file


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_CACHE_DIR", str(tmp_path / "cache é"))
    return tmp_path / "cache é"


def test_a_warm_start_imports_no_reader_and_no_compiler(tmp_path):
    proto = onnx.load_from_string(
        model_bytes("(float[n] x) => (float[m] y) { y = Concat<axis = 0>(x, x, w) }", w=WEIGHTS[0])
    )
    onnx.helper.set_model_props(proto, {"author": "é"})
    onnx.save(proto, tmp_path / "model.onnx")
    cold = strop.Session(tmp_path / "model.onnx")
    script = """
        session = strop.Session(sys.argv[1], threads=2)
        y = session.run({"x": [1, 2, 3]}, timeout=60)["y"].tolist()
        result = session.from_cache, y, repr(session), session.metadata, list(sys.modules)
    """
    *warm, modules = in_new_process(script, tmp_path / "model.onnx")
    assert warm == [True, cold([1, 2, 3]).tolist(), repr(cold), cold.metadata]
    assert cold.metadata["author"] == "é"
    own = {name.split(".")[1] for name in modules if name.startswith("strop.")}
    assert own == {"errors", "files", "ir", "runtime", "session"}
    assert {"llvmlite", "onnx", "google", "flatbuffers", "ml_dtypes", "huggingface_hub", "logging"}.isdisjoint(modules)


def test_a_cached_program_takes_plain_arrays_as_they_are(path, monkeypatch):
    assert hits(path) == [False, True]
    (session := strop.Session(path))(WEIGHTS)
    monkeypatch.delattr(runner, "as_input")
    assert session(session(WEIGHTS)).shape == WEIGHTS.shape


def test_what_changes_the_program_changes_the_entry(path, monkeypatch):
    for given in ({}, {"outputs": ["product"]}, *({"shapes": {"x": (n, 64)}} for n in (3, "3", None, "None"))):
        assert hits(path, **given) == [False, True]
    assert hits(path, threads=3, seed=1) == hits(path, shapes={"x": np.array([3, 64])}) == [True, True]
    for change in (
        lambda: monkeypatch.setenv("STROP_TARGET", TILINGS[-1]),
        lambda: monkeypatch.setattr(cpu, "identity", lambda: "an older CPU"),
        lambda: monkeypatch.setattr(cache, "source_hash", lambda: "another release"),
    ):
        change()
        assert hits(path) == [False, True]


@pytest.mark.parametrize("small", [0, 1 << 20])
@pytest.mark.parametrize("changed", ["dense.onnx", "weights.bin"])
def test_a_change_that_no_timestamp_shows(path, monkeypatch, small, changed):
    """Writing through a mapping whose pages are already dirty sets no time, on any system."""
    monkeypatch.setattr(contents, "SMALL", small)
    if changed == "weights.bin":
        with_side_file(path, WEIGHTS)
    mapped = np.memmap(path.with_name(changed), np.uint8)
    weights = mapped[bytes(mapped).index(WEIGHTS.tobytes()) :][: WEIGHTS.nbytes].view(np.float32)
    weights *= 1
    assert hits(path) == [False, True]
    weights *= -1
    assert_dense(strop.Session(path), weights=-WEIGHTS)


def test_entries_are_read_only_and_clearing_goes_past_one_that_is_locked(path, folder, monkeypatch, capsys):
    for size in (1, 2, 3):
        strop.Session(path, shapes={"x": (size, 64)})
    locked, _, _ = folder.glob("*.program")
    assert {file.stat().st_mode & 0o222 for file in folder.iterdir()} == {0}

    def unlink(self, original=Path.unlink, **options):
        if self == locked:
            raise PermissionError(errno.EACCES, "another process is using it")
        original(self, **options)

    monkeypatch.setattr(Path, "unlink", unlink)
    assert main(["cache", "clear"]) != 0
    assert list(folder.iterdir()) == [locked] and not locked.stat().st_mode & 0o222
    assert "dense.onnx: another process is using it" in " ".join(capsys.readouterr().err.split())


def test_side_files_are_watched(path, tmp_path):
    with_side_file(path, WEIGHTS)
    assert hits(path) == [False, True]
    (moved := tmp_path / "moved").mkdir()
    for name in (path.name, "weights.bin"):
        shutil.copy(tmp_path / name, moved)
    (tmp_path / "weights.bin").write_bytes((-WEIGHTS).tobytes())
    assert hits(moved / path.name) == [True, True]
    assert_dense(strop.Session(path), weights=-WEIGHTS)
    assert hits(moved / path.name) == hits(path) == [True, True]  # neither has displaced the other
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(strop.ModelError, match=r"weights\.bin"):
        strop.Session(path)


def test_a_side_file_that_is_replaced_during_compilation(path, monkeypatch):
    def compile_then_replace(*arguments, original=compiling.for_this_cpu):
        program = original(*arguments)
        with_side_file(path, -WEIGHTS)
        return program

    with_side_file(path, WEIGHTS)
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "for_this_cpu", compile_then_replace)
        assert_dense(strop.Session(path))
    assert_dense(strop.Session(path), weights=-WEIGHTS)


def overwrite_unnoticed(file, data):
    before = file.stat()
    file.chmod(0o600)
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


@pytest.mark.parametrize("kind", ["program", "weights"])
def test_damage_anywhere_in_an_entry_is_found(path, folder, monkeypatch, logged, kind):
    strop.Session(path)
    (entry,) = folder.glob(f"*.{kind}")
    good = entry.read_bytes()
    swapped = good[:-8192] + good[-4096:] + good[-8192:-4096] if kind == "weights" else good[::-1]
    places = [*range(32), *range(32, len(good), 397), len(good) - 1]
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "for_this_cpu", lambda *_: 1 / 0)
        patch.setattr(options.Options, "graph", lambda *_, **__: 1 / 0)
        for data in (
            b"",
            good[:20],
            good[:-1],
            good + b"\0",
            bytes(len(good)),
            swapped,
            *(flipped(good, i) for i in places),
        ):
            overwrite_unnoticed(entry, data)
            with pytest.raises(ZeroDivisionError):
                strop.Session(path)
            assert "damaged" in logged()
    assert hits(path) == [False, True]
    assert_dense(strop.Session(path))


@pytest.mark.skipif(sys.platform == "win32", reason="there, they are checked at every start")
def test_large_weights_are_checked_again_once_their_file_is_touched(path, folder, monkeypatch):
    monkeypatch.setattr(cache, "_QUICK_TO_SUM", 0)
    assert hits(path) == [False, True]
    (entry,), (note,) = folder.glob("*.weights"), folder.glob("*.note")
    with monkeypatch.context() as patch:
        patch.delattr(cache.segments, "checksum")
        assert hits(path) == [True, True]
    folders.remove(note)
    assert hits(path) == [True, True]
    time.sleep(0.02)  # a tick of the file system's clock
    overwrite_unnoticed(entry, flipped(entry.read_bytes(), entry.stat().st_size - 9))
    assert hits(path) == [False, True]


def test_an_entry_under_another_entry_s_name_is_refused(path, folder):
    strop.Session(path), strop.Session(path, outputs=["product"])
    first, second = folder.glob("*.program")
    overwrite_unnoticed(first, second.read_bytes())
    assert_dense(strop.Session(path))
    assert [spec.name for spec in strop.Session(path, outputs=["product"]).outputs] == ["product"]


def test_a_full_disk_only_costs_time(path, folder, monkeypatch, logged):
    def until_full(*arguments, original=cache.segments.packed):
        class Parts(list):
            def __iter__(self):
                yield self[0]
                if any(folder.glob("*.part")):
                    raise OSError(errno.ENOSPC, "No space left on device")

        return Parts(original(*arguments))

    monkeypatch.setattr(cache.segments, "packed", until_full)
    assert_dense(strop.Session(path))
    assert "No space left" in logged() and not list(folder.iterdir())


@pytest.mark.slow
def test_processes_share_a_cache_that_keeps_overflowing(path, folder, monkeypatch):
    monkeypatch.setenv("STROP_MAX_CACHE", "60000")
    script = """
        sessions = ((n, strop.Session(sys.argv[1], shapes={"x": (n, 64)})) for n in [1, 2, 3, 3, 4] * 6)
        result = [session(np.ones([n, 64], np.float32))[-1].tolist() for n, session in sessions]
    """
    with ThreadPoolExecutor(4) as starter:
        results = np.array(list(starter.map(lambda _: in_new_process(script, path), range(4))))
    np.testing.assert_allclose(results, np.broadcast_to(np.maximum(WEIGHTS.sum(0), 0), (4, 30, 64)), atol=1e-4)
    assert 0 < sum(file.stat().st_size for file in folder.iterdir()) <= 60000


def test_a_folder_that_cannot_be_written_only_costs_time(path, folder):
    assert hits(path, cache=path / "below a file") == [False, False]
    assert hits(path) == [False, True]
    folder.chmod(0o500)
    assert hits(path) == [True, True]
    assert strop.Session(path, outputs=["x"])(WEIGHTS).shape == WEIGHTS.shape
    folder.chmod(0o700)


def test_a_folder_of_choice_or_none(path, folder, tmp_path):
    assert hits(path, cache=False) == hits(path, backend="reference") == [False, False]
    assert hits(path.read_bytes(), cache=tmp_path / "other") == [False, True]
    assert not folder.exists()


def test_what_was_read_longest_ago_makes_way(path, folder, monkeypatch):
    assert hits(path, shapes={"x": (1, 64)}) == [False, True]
    (old,), (weights,) = folder.glob("*.program"), folder.glob("*.weights")
    stale = [old, folder / f"{'0' * 32}.part", folder / f"{'0' * 32}.note", folder / "someone else's.program"]
    for file in stale:
        if file != old:
            file.touch()
        os.utime(file, (10**6, 10**6))
    os.utime(old, (10**7, 10**7))
    (folder / f"{'1' * 32}.part").touch()
    monkeypatch.setenv("STROP_MAX_CACHE", str(weights.stat().st_size + old.stat().st_size * 3 // 2))
    assert hits(path, shapes={"x": (2, 64)}) == [False, True]
    assert [file.exists() for file in stale] == [False, False, False, True]
    assert len(list(folder.iterdir())) == 4
    monkeypatch.setenv("STROP_MAX_CACHE", "1")
    assert hits(path) == [False, False]


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("STROP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return tmp_path / "home/strop"


@linux_only
def test_the_default_folder_is_made_private(path, default_folder, logged):
    assert hits(path) == [False, True]
    (entry,) = default_folder.glob("*.program")
    assert (default_folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o400)
    default_folder.chmod(0o777), entry.chmod(0o660)
    assert hits(path) == [False, True]
    assert "another user could have written it" in logged()
    assert (default_folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o400)


@linux_only
def test_another_user_s_folder_is_used_only_if_it_is_named(path, default_folder, monkeypatch, logged):
    assert hits(path) == [False, True]
    monkeypatch.setattr(folders, "user", lambda: os.geteuid() + 1)
    assert hits(path) == [False, False]
    assert "belongs to another user" in logged()
    assert hits(path, cache=default_folder) == [True, True]


@linux_only
def test_a_stranger_s_entry_in_a_folder_that_is_open_to_all(path, folder, monkeypatch):
    assert hits(path) == [False, True]
    folder.chmod(0o1777)
    assert hits(path) == [True, True]
    if os.geteuid() == 0:
        os.chown(next(folder.iterdir()), 12345, -1)
    else:
        monkeypatch.setattr(folders, "user", lambda: os.geteuid() + 1)
    assert not strop.Session(path).from_cache


@linux_only
def test_a_user_without_a_home(path, tmp_path, monkeypatch, logged):
    for name in ("STROP_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert_dense(strop.Session(path))
    assert "no home" in logged() and list(Path().iterdir()) == [Path(path.name)]
