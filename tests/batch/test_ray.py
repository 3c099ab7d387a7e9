"""The same rows on Ray as in-process. Everything here listens on loopback only."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.batch.helpers import (
    assert_same_rows,
    batch,
    failures,
    saved_rows,
    start,
    wait_for,
    write_arrays,
    write_model,
    write_slow_job,
)

pytestmark = [pytest.mark.usefixtures("shell"), pytest.mark.skipif(sys.platform != "linux", reason="needs sessions")]

# A node gives its agent 15 seconds to start, and has no setting for that. A busy machine may need another try.
ATTEMPTS = 4
BUSY = "ray::_process"  # the title of a worker in one of the job's tasks


@pytest.fixture
def ray_folder(monkeypatch):
    """Ray's files, and its token, in a folder whose path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("HOME", folder)
        monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(80 << 20))
        monkeypatch.setenv("RAY_health_check_failure_threshold", "60")  # a starved node is not a dead one
        yield Path(folder)


def family(leader):
    """The live processes of the session that `leader` began, with their command lines."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                found[process] = " ".join(process.cmdline())
    return found


@contextmanager
def ended(leader):
    with leader:
        try:
            yield leader
        finally:
            while processes := family(leader):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


@contextmanager
def two_nodes(folder):
    command = [sys.executable, Path(__file__).with_name("two_nodes.py"), address := folder / "address"]
    settings = os.environ | {"STROP_CACHE_DIR": str(folder / "cache")}
    for _ in range(ATTEMPTS):
        with ended(subprocess.Popen(command, cwd=folder, env=settings, start_new_session=True)) as cluster:
            wait_for(lambda: cluster.poll() is not None or (address.exists() and address.read_text()))
            if cluster.poll() is None:
                yield cluster, address.read_text()
                return
    pytest.fail("the cluster does not start")


def busy_workers(leader):
    return [process for process, title in family(leader).items() if title.startswith(BUSY)]


def assert_private(leader):
    """Nothing is bound or connected beyond loopback, and the process that would ask metadata services is absent."""
    hosts = set()
    for process, title in family(leader).items():
        assert "dashboard.py" not in title
        with suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def stopped_on_both_nodes(cluster):
    """Two workers, each stopped in a task so that the job cannot end; or none."""
    workers = busy_workers(cluster)
    for worker in workers:
        worker.suspend()
    if len({worker.ppid() for worker in workers if worker.cmdline()[0].startswith(BUSY)}) == 2:
        return workers
    for worker in workers:
        worker.resume()
    return []


@pytest.mark.slow
def test_two_nodes_and_workers_that_are_killed(ray_folder):
    good = write_slow_job(1500, trips=20_000)
    expected = batch("--threads", "1", inputs="in.parquet", out="here", backend="native")
    assert expected["id"] == good

    with two_nodes(ray_folder) as (cluster, address), ended(start("--ray", address)) as job:
        wait_for(saved_rows, job)
        victims = wait_for(lambda: stopped_on_both_nodes(cluster), job)
        assert_private(cluster)
        Path("m.onnx").unlink()  # the workers that take over have only what the driver sends
        assert 0 < saved_rows() < len(good)
        for victim in victims:
            victim.send_signal(signal.SIGKILL)
        notices = job.communicate(timeout=600)[1]
        assert job.returncode == 0, notices
        logs = "".join(log.read_text() for log in ray_folder.glob(f"ray/session_latest/logs/*driver*_{job.pid}.log"))
        assert "WORKER_DIED" in logs  # the driver notes it only for a task that had not ended

    assert_same_rows(pq.read_table("out").to_pydict(), expected)
    assert failures() == failures("here")


@pytest.mark.slow
def test_a_local_ray_is_its_own_and_ends_with_the_job(ray_folder):
    write_slow_job(200, trips=10)
    with socket.create_server(("127.0.0.1", 0)) as stray:
        for _ in range(ATTEMPTS):
            with ended(start("--ray", "--batch-size", "1", RAY_ADDRESS=f"127.0.0.1:{stray.getsockname()[1]}")) as job:
                wait_for(lambda: any(title.startswith("ray::") for title in family(job).values()) or job.poll())
                if job.poll() is None:
                    assert_private(job)
                notices = job.communicate(timeout=600)[1]
                if job.returncode == 0:
                    wait_for(lambda: not family(job))
                    break
                assert "timed out during startup" in notices
        stray.setblocking(False)
        with pytest.raises(BlockingIOError):
            stray.accept()
    assert pq.read_table("out").to_pydict() == batch(
        "--batch-size", "1", inputs="in.parquet", out="here", backend="native"
    )


def start_deadly(deadly_rows, at_opening=False):
    """A job on a local Ray, whose workers kill themselves over these rows."""
    script = (
        "from strop.batch import job; from strop.cli import main; from tests.batch import helpers\n"
        "job.Worker = helpers.DeadlyWorker; raise SystemExit(main())"
    )
    command = [sys.executable, "-c", script, "batch", "m.onnx", "in.parquet", "-o", "out", "--ray"]
    settings = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
        "DEADLY": json.dumps({"rows": deadly_rows, "at_opening": at_opening, "log": str(Path("deaths").absolute())}),
    }
    return subprocess.Popen(
        command, env=os.environ | settings, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def notices_of(start_job):
    for _ in range(ATTEMPTS):
        with ended(start_job()) as job:
            notices = job.communicate(timeout=600)[1]
        if "timed out during startup" not in notices:
            break
    return notices


@pytest.mark.slow
def test_an_input_that_kills_workers_is_tried_a_few_times_and_listed(ray_folder):
    good = write_slow_job(120, trips=10)
    assert "row 57: its Ray worker died" in notices_of(lambda: start_deadly([57]))
    assert pq.read_table("out")["id"].to_pylist() == [row for row in good if row != 57]
    assert [failure["row"] for failure in failures()] == [0, 57, 100]
    assert 3 <= len(Path("deaths").read_text()) <= 5
    assert sorted(batch(inputs="in.parquet")["id"]) == good


@pytest.mark.slow
def test_a_model_that_kills_workers_ends_the_job(ray_folder):
    write_slow_job(120, trips=10)
    assert "die as they open the model" in notices_of(lambda: start_deadly([], at_opening=True))
    assert Path("deaths").read_text() == "xxx"


def test_an_address_where_nothing_answers(shell):
    write_model()
    write_arrays([[1, 2, 3]])
    command = "batch", "m.onnx", "in", "-o", "out", "--backend", "reference"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach Ray" in shell.error(*command, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
        assert "HOST:PORT" in shell.error(*command, "--ray", f"ray://127.0.0.1:{closed.getsockname()[1]}")
