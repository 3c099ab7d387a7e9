"""The same rows on Ray as in-process. Everything here listens on loopback only."""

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

from tests.batch.helpers import batch, failures, saved_rows, start, wait_for, write_arrays, write_model, write_slow_job

pytestmark = [pytest.mark.usefixtures("shell"), pytest.mark.skipif(sys.platform != "linux", reason="needs sessions")]

# A node gives its agent 15 seconds to start, and has no setting for that. A busy machine may need another try.
ATTEMPTS = 4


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
    return [process for process, title in family(leader).items() if title.startswith("ray::MapBatches")]


def assert_private(leader):
    """Nothing is bound or connected beyond loopback, and the process that would ask metadata services is absent."""
    hosts = set()
    for process, title in family(leader).items():
        assert "dashboard.py" not in title
        with suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def stopped_in_a_task(cluster):
    for worker in busy_workers(cluster):
        worker.suspend()
        wait_for(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
        if worker in busy_workers(cluster):
            return worker
        worker.resume()
    return None


@pytest.mark.slow
def test_two_nodes_and_a_worker_that_is_killed(ray_folder):
    good = write_slow_job(1500, trips=20_000)
    expected = batch("--threads", "1", inputs="in.parquet", out="here", backend="native")
    assert expected["id"] == good

    with two_nodes(ray_folder) as (cluster, address), ended(start("--ray", address)) as job:
        nodes = set()

        def both_nodes_work():
            nodes.update(worker.ppid() for worker in busy_workers(cluster))
            return len(nodes) == 2 and saved_rows() > 0

        def has_died_in_a_task():
            return any(
                "WORKER_DIED" in log.read_text() for log in ray_folder.glob(f"ray/*/logs/*driver*_{job.pid}.log")
            )

        wait_for(both_nodes_work, job)
        assert_private(cluster)
        Path("m.onnx").unlink()  # the worker that takes over has only what the driver sends
        assert not has_died_in_a_task()
        while not has_died_in_a_task():  # twice, if the first was just handing in its result
            victim = wait_for(lambda: stopped_in_a_task(cluster), job)
            assert 0 < saved_rows() < len(good)
            victim.send_signal(signal.SIGKILL)
            before = saved_rows()
            wait_for(lambda before=before: has_died_in_a_task() or saved_rows() > before)
        assert job.wait(600) == 0, job.stderr.read()

    assert pq.read_table("out").to_pydict() == expected
    assert failures() == failures("here")


@pytest.mark.slow
def test_a_local_ray_is_its_own_and_ends_with_the_job(ray_folder):
    write_slow_job(200, trips=20_000)
    with socket.create_server(("127.0.0.1", 0)) as stray:
        for _ in range(ATTEMPTS):
            with ended(start("--ray", RAY_ADDRESS=f"127.0.0.1:{stray.getsockname()[1]}")) as job:
                if wait_for(lambda: busy_workers(job) or job.poll() is not None) is not True:
                    assert_private(job)
                    assert job.wait(600) == 0
                    wait_for(lambda: not family(job))
                    break
                assert "timed out during startup" in job.stderr.read()
        stray.setblocking(False)
        with pytest.raises(BlockingIOError):
            stray.accept()
    assert pq.read_table("out").to_pydict() == batch(inputs="in.parquet", out="here", backend="native")


def test_an_address_where_nothing_answers(shell):
    write_model()
    write_arrays([[1, 2, 3]])
    command = "batch", "m.onnx", "in", "-o", "out", "--backend", "reference"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach Ray" in shell.error(*command, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
        assert "HOST:PORT" in shell.error(*command, "--ray", f"ray://127.0.0.1:{closed.getsockname()[1]}")
