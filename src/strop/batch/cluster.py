"""Runs chunks as Ray tasks.

Only the driver reads inputs and writes results. So workers need no shared file system, and a task that is repeated
after a worker's death has nothing to undo.
"""

import functools
import ipaddress
import itertools
import logging
import math
import os
import pickle
import socket
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from strop.batch.chunks import Chunk, Results
from strop.batch.worker import Worker
from strop.errors import InputError, StropError
from strop.runtime.system import allowed_cores

LOCAL = "local"
TESTED_RAY = "2.61.0"  # as pyproject.toml pins it. tests/batch/test_ray_privacy.py shows whether another will do
_ATTEMPTS = 3  # for one item
_PIECES = 8  # of a chunk that kills its workers. Each death costs the start of a process, so halving would be slow
_TASKS_PER_WORKER = 4  # in flight, so that workers go on while the driver waits for the oldest


def settings(on_loopback: bool) -> dict[str, str]:
    """Environment variables, which Ray reads when it is imported."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # uv's would upload the folder
    # In spite of its name, this is what keeps Ray on any system from seeking, and listening on, an outside address.
    return quiet | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if on_loopback else {})


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with no dashboard and no statistics, that process of a head node asks three clouds' metadata services.

    Ray has no public way to leave it out, so a private method is patched, in the one version where that was checked.
    """
    import ray

    if ray.__version__ != TESTED_RAY:
        raise StropError(
            f"strop starts only Ray {TESTED_RAY}, which it can keep from asking clouds' metadata services, and this is"
            f" {ray.__version__}. Install that version, or start Ray yourself and give --ray its address"
        )
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def _is_loopback(address: str) -> bool:
    """It also checks that something answers there, since Ray would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.hostname or not parts.port:
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), timeout=20) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except ValueError:
        raise InputError(f"--ray takes the HOST:PORT of a cluster's head, or auto, got {address!r}") from None
    except OSError as error:
        raise InputError(f"cannot reach Ray at {address}: {error.strerror or error}") from None


@contextmanager
def connected(address: str, threads: int) -> Iterator["Cluster"]:
    on_loopback = address == LOCAL or (address != "auto" and _is_loopback(address))
    # Ray tells of dead workers on standard output, which may be JSON.
    with mock.patch.dict(os.environ, settings(on_loopback)), redirect_stdout(sys.stderr):
        import ray

        try:
            _join(address, threads)
            yield Cluster(threads)
        finally:
            ray.shutdown()


def _join(address: str, threads: int) -> None:
    """To Ray, "local" is a new cluster: never one that happens to run, nor the one in RAY_ADDRESS."""
    import ray

    options: dict[str, Any] = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
    if address == LOCAL:  # a TPU, if Ray looked and found one, would send it to a metadata service too
        options |= {"num_cpus": max(allowed_cores(), threads), "num_gpus": 0, "resources": {"TPU": 0}}
    try:
        with without_api_server() if address == LOCAL else nullcontext():
            ray.init(address, **options)
    except Exception as error:  # from sockets, child processes, and checks of versions and tokens
        raise StropError(f"cannot {'start' if address == LOCAL else 'join'} Ray: {error}") from None


class _Task(NamedTuple):
    chunk: Chunk
    deaths: int  # of the workers that had this very chunk
    future: Any


class Cluster:
    def __init__(self, threads: int) -> None:
        import ray

        self._threads = threads
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        cpus = [node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]]
        if 0 < max(cpus) < threads:
            raise InputError(f"--threads is {threads}, and no node has more than {max(cpus):g} CPUs")
        self.workers = max(int(sum(count // threads for count in cpus)), 1)

    def process(self, worker: Worker, chunks: Iterator[Chunk]) -> Iterator[Results]:
        """The results in the order of the chunks."""
        import ray

        # Ray would repeat a task without telling which one kills workers, so strop does the repeating.
        remote = ray.remote(_process).options(num_cpus=self._threads, max_retries=0)
        shared = [ray.put(pickle.dumps(worker))]  # in a list, or Ray would fetch it for every task

        def submit(chunk: Chunk, deaths: int = 0) -> _Task:
            return _Task(chunk, deaths, remote.remote(shared, pickle.dumps(chunk)))

        nothing = Chunk(worker.method.schema.empty_table(), [], {})
        if all(_outcome(submit(nothing)) is None for _ in range(_ATTEMPTS)):  # or every item would be blamed in turn
            raise StropError("Ray's workers die as they open the model: they may have too little memory")
        tasks: deque[_Task] = deque()
        while True:
            tasks.extend(map(submit, itertools.islice(chunks, max(self.workers * _TASKS_PER_WORKER - len(tasks), 0))))
            if not tasks:
                return
            task = tasks.popleft()
            chunk, deaths = task.chunk, task.deaths + 1
            if (results := _outcome(task)) is not None:
                yield from results
            elif len(chunk.items) > 1:
                tasks.extendleft(reversed([*map(submit, chunk.split(math.ceil(len(chunk.items) / _PIECES)))]))
            elif deaths < _ATTEMPTS:
                tasks.appendleft(submit(chunk, deaths))
            else:
                error = f"its Ray worker died, on each of {_ATTEMPTS} attempts: it may need too much memory"
                failures = [chunk.failure(0, error)] if chunk.items else []
                yield Results(nothing.table, {}, chunk.failures + failures)


def _outcome(task: _Task) -> list[Results] | None:
    """None if the task's worker or its node has died."""
    import ray
    from ray import exceptions

    try:
        results: list[Results] = pickle.loads(ray.get(task.future))
    except (
        exceptions.WorkerCrashedError,
        exceptions.OutOfMemoryError,
        exceptions.NodeDiedError,
        exceptions.ObjectLostError,
    ):
        return None
    except exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        raise StropError(f"Ray gave up, and the same command will resume: {cause}") from None
    return results


@functools.lru_cache(maxsize=1)
def _worker(shared: Any) -> Worker:
    """Unpickling compiles the model for this CPU, once in each process."""
    import ray

    worker: Worker = pickle.loads(ray.get(shared))
    return worker


def _process(shared: list[Any], chunk: bytes) -> bytes:
    return pickle.dumps(list(_worker(shared[0]).process(pickle.loads(chunk))))
