"""What a session does to the process around it."""

import gc
import sys
import threading
import time
import tracemalloc

import numpy as np
import pytest

import strop
from strop.builder import GraphBuilder
from strop.ops.foreign import PYTHON_FUNCTIONS
from strop.runtime import system
from tests.session.models import assert_dense, in_new_process, linux_only, rows

TINY = np.float32(1e-40)


@linux_only
def test_an_affinity_mask_limits_the_threads_and_none_is_pinned(path):
    script = """
        import os, threading

        def masks_of_workers(**options):
            session = strop.Session(sys.argv[1], **options)
            session(np.ones([500, 64], np.float32))
            return [os.sched_getaffinity(t.native_id) for t in threading.enumerate() if t.name.startswith("strop")]

        allowed = os.sched_getaffinity(0)
        unpinned = masks_of_workers(threads=3) == [allowed] * 2
        os.sched_setaffinity(0, [min(allowed)])
        result = unpinned, len(masks_of_workers())
    """
    strop.Session(path)
    assert in_new_process(script, path) == [True, 0]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "max 100000"}, np.inf),
        ("0::/\n", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/a/b\n", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 0.5),
        ("0::/pod.slice:cri-containerd:a b\n", {"pod.slice:cri-containerd:a b/cpu.max": "200000 100000"}, 2),
        ("5:memory:/x\n4:cpu,cpuacct:/docker/x\n", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("4:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, np.inf),
        ("", {}, np.inf),
    ],
)
@linux_only
def test_a_control_group_quota(tmp_path, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.cpu_quota(tmp_path) == cores


@linux_only
@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (2.5, 2), (np.inf, 64)])
def test_the_default_threads_respect_the_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(system, "cpu_quota", lambda root: quota)
    assert system.allowed_cores() == threads


@linux_only
def test_a_child_forked_in_the_middle_of_runs_builds_its_own_pool(path):
    script = """
        import os, signal, threading, warnings

        warnings.simplefilter("ignore")
        session, x, result = strop.Session(sys.argv[1], threads=3), np.ones([2000, 64], np.float32), []
        wanted, done = session(x), threading.Event()

        def keep_busy():
            while not done.is_set():
                session(x)

        (busy := threading.Thread(target=keep_busy)).start()
        for _ in range(4):
            if not (child := os.fork()):
                signal.alarm(60)
                right = (session(x) == wanted).all() and threading.active_count() == 3
                session.close()
                os._exit(int(not right))
            result.append(os.waitpid(child, 0)[1])
        done.set()
        busy.join()
    """
    strop.Session(path)
    assert in_new_process(script, path) == [0] * 4


@pytest.mark.slow
@linux_only
def test_a_child_forked_while_other_threads_hold_a_turn_and_compile(path):
    script = """
        import os, signal, threading, time, warnings
        from tests.session.models import assert_dense, counter

        warnings.simplefilter("ignore")
        session, result, done = strop.Session(counter()), [], threading.Event()

        def keep(work):
            while not done.is_set():
                try:
                    work()
                except strop.StropError:
                    pass

        works = lambda: session.run({"trips": 2**31 - 1}, timeout=0.2), lambda: strop.Session(sys.argv[1], cache=False)
        for work in works:
            threading.Thread(target=keep, args=[work]).start()
        for _ in range(4):
            time.sleep(0.02)
            if not (child := os.fork()):
                signal.alarm(60)
                assert_dense(strop.Session(sys.argv[1], cache=False))
                os._exit(int(session(1)[0]) - 1)
            result.append(os.waitpid(child, 0)[1])
        done.set()
    """
    assert in_new_process(script, path) == [0] * 4


def test_a_worker_that_cannot_start_is_not_needed(path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    session = strop.Session(path, threads=7)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.warns(UserWarning, match="1 of 7 threads"):
        assert_dense(session, 500)
    assert_dense(session, 500)


@linux_only
def test_workers_sleep_between_calls_and_end_with_the_last_session(path):
    before = set(threading.enumerate())
    session = strop.Session(path, threads=4)
    assert_dense(session, 500)
    workers = set(threading.enumerate()) - before
    assert len(workers) == 3
    for _ in range(2):
        time.sleep(1 / 6)
        assert_dense(session, 500)
    assert all(time.clock_gettime(time.pthread_getcpuclockid(worker.ident)) < 0.03 for worker in workers)
    session.close()
    gc.collect()
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("threads", [1, 3])
def test_subnormals_are_real_in_kernels_in_callbacks_and_afterwards(monkeypatch, threads):
    monkeypatch.setitem(PYTHON_FUNCTIONS, "double", lambda x: np.asarray(TINY * 2 > 0))
    b = GraphBuilder()
    x, divisor = b.input("x", ["n"]), b.input("divisor", [], "int32")
    (in_python,) = b.callback("double", [divisor], [(bool, [])])
    b.output("in_python", in_python)
    b.output("y", x * b.cast(in_python, "float32") * b.cast(2**30 / divisor, "float32"))
    session, tiny = strop.Session(b.graph(), threads=threads), np.full(1 << 20, TINY)
    in_python, y = session(tiny, 1)
    assert in_python and (y == TINY * 2**30).all() and TINY * 2 > 0
    with pytest.raises(strop.InputError):
        session(tiny, 0)
    assert TINY * 2 > 0


@pytest.mark.parametrize("threads", [1, 3])
def test_denormal_weights_count_as_zero(threads):
    """It is the arithmetic on denormals that is slow, and none was done if they leave no trace."""
    weights = np.where(rows(64) > 0, TINY, 0).astype(np.float32)
    b = GraphBuilder()
    b.output("y", b.input("x", ["n", 64]) @ weights)
    x = np.full((4000, 64), 1e30, np.float32)
    assert not strop.Session(b.graph(), threads=threads)(x).any() and (x @ weights).all()


def test_memory_levels_off_over_thousands_of_shapes():
    b = GraphBuilder()
    x = b.input("x", ["m", "n"])
    b.output("y", b.softmax(x @ b.transpose(x, [1, 0])) @ x)
    session, x = strop.Session(b.graph(), threads=1), rows(64)
    tracemalloc.start()
    try:
        levels = []
        for counts in (range(64, 54, -1), range(54, 0, -1)):
            assert all(session(x[:m, :n]).shape == (m, n) for m in counts for n in range(64))
            gc.collect()
            levels.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert levels[1] - levels[0] < 100_000  # under 30 bytes a shape


def test_the_interpreters_settings_are_put_back_after_compiling(path, tmp_path):
    before = gc.get_threshold(), sys.getswitchinterval()
    strop.Session(path, cache=False)
    (damaged := tmp_path / "damaged.onnx").write_bytes(b"\x08\x07\x3a\x7f")
    with pytest.raises(strop.ModelError):
        strop.Session(damaged, cache=False)
    assert (gc.get_threshold(), sys.getswitchinterval()) == before
