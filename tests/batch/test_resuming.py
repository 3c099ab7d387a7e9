"""No row is lost or doubled, and nothing of the user's is touched."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from strop.batch.store import Store
from strop.cli import main
from tests.batch import helpers
from tests.batch.helpers import batch, saved_rows, triples, wait_for, write_arrays, write_model, write_table
from tests.session.models import WEIGHTS, rows, with_side_file

pytestmark = pytest.mark.usefixtures("shell")

COMMAND = ["batch", "m.onnx", "in", "-o", "out", "--backend", "reference"]


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("strop.batch.store._PART_BYTES", 1)
    monkeypatch.setattr("strop.batch.job._CHUNK_ROWS", 2)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("function", ["fsync", "replace"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_fault_while_saving(small_parts, monkeypatch, capsys, table, function, fault):
    write_model()
    write_table("in/t.parquet", x=triples(9).tolist()) if table else write_arrays(triples(9))
    real = getattr(os, function)

    def failing(*arguments):
        real(*arguments)
        if saved_rows() >= 4:
            raise fault

    with monkeypatch.context() as patch:
        patch.setattr(os, function, failing)
        assert main(COMMAND) == (1 if isinstance(fault, OSError) else 130)
    assert ("No space left" if isinstance(fault, OSError) else "will resume") in capsys.readouterr().err
    assert saved_rows() == 4
    assert batch()["y"] == (2 * triples(9)).tolist()
    assert "of which 4 were there already" in capsys.readouterr().out


def test_only_what_is_missing_is_computed(shell, small_parts):
    write_model()
    write_arrays(triples(6))
    batch()
    Path("out/part-000001.parquet").unlink()
    Path("out/.0123456789abcdef.part").write_text("left by a kill")
    write_arrays(triples(7))  # the same content at a later time, and one more
    shutil.move("in", "moved")
    shell.capsys.readouterr()
    summary = shell.json("batch", "m.onnx", "moved", "-o", "out", "--backend", "reference", "--batch-size", "1")
    assert (summary["rows"], summary["resumed"]) == (7, 4)
    assert sorted(pq.read_table("out")["y"].to_pylist()) == (2 * triples(7)).tolist()
    assert not list(Path("out").glob("*.part"))


def changed_in_place():
    status = Path("in/001.npy").stat()
    np.save("in/001.npy", triples(1)[0])
    os.utime("in/001.npy", ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "of another model": (lambda: write_model("(float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"), []),
    "made with another --mean": (lambda: None, ["--mean", "3"]),
    "made with another --shape": (lambda: None, ["--shape", "x=2,3"]),
    "for 001.npy, which has changed": (changed_in_place, []),
    "for 002.npy, which is not among the inputs": (Path("in/002.npy").unlink, []),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_results_that_no_longer_hold(shell, small_parts, reason):
    write_model()
    write_arrays(triples(6))
    batch()
    before = contents("out")
    change, options = CHANGES[reason]
    change()
    assert f"out holds results {reason}" in shell.error(*COMMAND, *options)
    assert contents("out") == before
    replaced, fresh = batch(*options, "--overwrite"), batch(*options, out="fresh")
    assert sorted(zip(*replaced.values(), strict=True)) == list(zip(*fresh.values(), strict=True))


def test_other_weights_beside_the_model_and_other_columns(shell):
    with_side_file(Path("m.onnx"), WEIGHTS)
    write_table("in/t.parquet", x=list(rows(2)), a=[1, 2], b=[3, 4])
    batch()
    assert "other columns" in shell.error(*COMMAND, "--keep", "a")
    with_side_file(Path("m.onnx"), -WEIGHTS)
    assert "another model" in shell.error(*COMMAND)


def test_a_part_that_was_damaged_is_named(shell):
    write_model()
    write_arrays(triples(2))
    batch()
    os.truncate("out/part-000000.parquet", 100)
    assert "part-000000.parquet: cannot read it as Parquet" in shell.error(*COMMAND)


@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("out", ["in", "in/results", "."])
def test_a_folder_that_holds_other_files(shell, out, table):
    write_model()
    if table:
        write_table("in/part-000000.parquet", x=triples(2).tolist())
        write_table("in/results/part-000000.parquet", x=triples(2).tolist())
    else:
        write_arrays(triples(2))
        write_arrays(triples(2), "in/results")
    before = contents(".")
    for resumed, options in ((0, []), (4, []), (0, ["--mean", "1", "--overwrite"])):
        summary = shell.json("batch", "m.onnx", "in", "-o", out, "--backend", "reference", *options)
        assert (summary["rows"], summary["resumed"], summary["failed"]) == (4, resumed, 0)
    assert before.items() <= contents(".").items()


def test_a_file_is_not_taken_for_the_folder(shell):
    write_model()
    write_table(x=triples(2).tolist())
    assert "is a file" in shell.error("batch", "m.onnx", "in.parquet", "-o", "in.parquet")


def test_a_second_job_is_turned_away(shell):
    write_model()
    write_arrays(triples(2))
    with Store(Path("out"), {}, None):
        assert "another job is writing to out" in shell.error(*COMMAND)
    assert len(batch()["y"]) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has other signals")
def test_real_signals_and_a_rival(shell):
    good = helpers.write_slow_job(1500, trips=15_000)
    for signal_, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = saved_rows()
        with helpers.start("--threads", "1") as job:
            try:
                wait_for(lambda before=before: saved_rows() > before, job)
                job.send_signal(signal.SIGSTOP)
                assert "another job" in shell.error("batch", "m.onnx", "in.parquet", "-o", "out")
            finally:
                job.send_signal(signal_)
                job.send_signal(signal.SIGCONT)
            assert job.wait() == status
        assert saved_rows() < len(good)
    resumed = batch(inputs="in.parquet", backend="native")
    assert resumed["id"] == good
    helpers.assert_same_rows(resumed, batch(inputs="in.parquet", backend="native", out="whole"))
    assert len(helpers.failures()) == 15
