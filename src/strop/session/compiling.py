"""What surrounds reading and compiling a model. A cached start never imports this."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401, see the last lines
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from strop.display.progress import progress
from strop.runtime.program import Program
from strop.runtime.system import at_fork, cache_sizes
from strop.runtime.weights import WeightStore

if TYPE_CHECKING:
    from strop.backends.cpu.targets import Target
    from strop.ir.graph import Graph
    from strop.runtime.cache.folder import Folder
    from strop.runtime.gpu.device import Device
    from strop.runtime.gpu.program import GpuProgram


def for_this_cpu(graph: Graph, target: str | None, store: WeightStore) -> Program:
    from strop.backends.cpu.targets import host_target

    sizes: dict[str, Any] = {} if target else cache_sizes()  # a named target is the same on every machine
    return for_target(graph, replace(host_target(target), **sizes), "this CPU", store)


def for_target(graph: Graph, target: Target, title: str, store: WeightStore) -> Program:
    with progress(f"strop is compiling the model for {title}"):
        from strop.backends.cpu.compiler import compile_graph

        return compile_graph(graph, target, store)


def for_gpu(
    graph: Graph, device: Device, halves: bool, folder: Folder | None, cpu: str | None, store: WeightStore
) -> Program | GpuProgram:
    """A Program if nothing of the model can run there. `cpu` is the target of the parts that cannot."""
    with progress(f"strop is compiling the model for {device.adapter.name}"):
        from strop.backends.gpu.compiler import Generator, linked
        from strop.backends.gpu.tuning import Tuner

        generated = Generator(device.adapter.limits, Tuner(device, folder).choose, halves=halves).generate(graph)
    if not generated.assembly:
        return for_this_cpu(graph, cpu, store)
    return linked(generated, device.adapter.name, store, lambda part: for_this_cpu(part, cpu, WeightStore()))


_COLLECTING_THRESHOLD = 20_000  # new objects
_SWITCH_INTERVAL = 0.0002  # seconds


@contextmanager
def interpreter_tuned() -> Iterator[None]:
    """Two settings of Python's that suit a compilation. They are put back by the thread that changed them.

    Most new objects stay alive, so frequent garbage collections would take a tenth of the time, in vain. And the
    threads that run LLVM would wait 5 ms for their turn after each call into it.
    """
    threshold, interval = gc.get_threshold(), sys.getswitchinterval()
    with ExitStack() as stack:
        if 0 < threshold[0] < _COLLECTING_THRESHOLD:
            stack.callback(gc.set_threshold, *threshold)
            gc.set_threshold(_COLLECTING_THRESHOLD, *threshold[1:])
        if interval > 2 * _SWITCH_INTERVAL:
            stack.callback(sys.setswitchinterval, interval)
            sys.setswitchinterval(_SWITCH_INTERVAL)
        yield


_gate = threading.RLock()
_busy: set[threading.RLock] = set()


@contextmanager
def forks_wait() -> Iterator[None]:
    """The locks of LLVM and of half-imported modules cannot be renewed in a child, so a fork waits for this to end."""
    with (mine := threading.RLock()):
        with _gate:
            _busy.add(mine)
        try:
            yield
        finally:
            _busy.discard(mine)


def _wait_for_others() -> None:
    _gate.acquire()
    for lock in _busy.copy():
        with lock:
            pass


# The hook that is registered last runs first. It must be this one: the others take locks that the compiler needs.
at_fork(before=_wait_for_others, after_in_parent=_gate.release, after_in_child=_gate.release)
