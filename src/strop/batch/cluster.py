"""Runs chunks on Ray Data.

Only the driver reads inputs and writes results. So workers need no shared file system, and a task that Ray repeats
after a worker's death has nothing to undo.
"""

import functools
import ipaddress
import logging
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from strop.batch.chunks import CHUNK_BYTES, Chunk, Results
from strop.batch.worker import Worker
from strop.errors import InputError, StropError
from strop.runtime.system import allowed_cores

LOCAL = "local"
_WAVE_BYTES_PER_CPU, _MOST_WAVE_BYTES, _WAVE_CHUNKS_PER_CPU = 8 * CHUNK_BYTES, 1 << 30, 128


def settings(on_loopback: bool) -> dict[str, str]:
    """Environment variables, which Ray reads when it is imported."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}  # uv's would upload the folder
    # In spite of its name, this is what keeps Ray on any system from seeking, and listening on, an outside address.
    return quiet | ({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if on_loopback else {})


@contextmanager
def without_api_server() -> Iterator[None]:
    """Even with no dashboard and no statistics, that process of a head node asks three clouds' metadata services."""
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
        import ray.data

        try:
            _join(address, threads)
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = context.print_on_execution_start = False
            context.execution_options.preserve_order = True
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
        with without_api_server():
            ray.init(address, **options)
    except Exception as error:  # from sockets, child processes, and checks of versions and tokens
        raise StropError(f"cannot {'start' if address == LOCAL else 'join'} Ray: {error}") from None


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
        import ray.data

        shared = ray.put(pickle.dumps(worker))
        while wave := self._wave(chunks):
            dataset = ray.data.from_items(wave, override_num_blocks=len(wave)).map_batches(
                functools.partial(_process, shared), batch_size=None, num_cpus=self._threads
            )
            count = 0
            try:
                for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                    for results in batch["results"]:
                        count += 1
                        yield from pickle.loads(results)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None) or error
                raise StropError(f"Ray gave up, and the same command will resume: {cause}") from None
            assert count == len(wave)

    def _wave(self, chunks: Iterator[Chunk]) -> list[dict[str, bytes]]:
        """A dataset cannot stream from its driver, so each is only as large as memory allows."""
        wave, room = [], min(self.workers * _WAVE_BYTES_PER_CPU, _MOST_WAVE_BYTES)
        for chunk in chunks:
            wave.append({"chunk": pickle.dumps(chunk)})
            room -= len(wave[-1]["chunk"])
            if room <= 0 or len(wave) >= self.workers * _WAVE_CHUNKS_PER_CPU:
                break
        return wave


@functools.lru_cache(maxsize=1)
def _worker(shared: Any) -> Worker:
    """Unpickling compiles the model for this CPU, once in each process."""
    import ray

    worker: Worker = pickle.loads(ray.get(shared))
    return worker


def _process(shared: Any, batch: Any) -> dict[str, list[bytes]]:
    """One row for each chunk, whatever the timing: Ray expects a repeated task to give the same blocks."""
    worker = _worker(shared)
    return {"results": [pickle.dumps(list(worker.process(pickle.loads(chunk)))) for chunk in batch["chunk"]]}
