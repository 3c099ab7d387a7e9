"""From a model and its options to something that runs. Readers and the compiler are imported only on a cache miss."""

from __future__ import annotations

import contextlib
import gc
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from strop.errors import InputError, ModelError, StropError
from strop.files.model_file import ModelFile
from strop.ir.spec import Spec
from strop.ir.types import Array
from strop.runtime.cache import Cache
from strop.runtime.cache.folder import Folder, log
from strop.runtime.cancel import Cancel
from strop.runtime.outputs import Out
from strop.runtime.program import Program, PythonCall, State
from strop.runtime.runner import Runner
from strop.runtime.system import allowed_cores
from strop.runtime.variables import Variables
from strop.runtime.weights import Segment, WeightStore
from strop.session.devices import Placement
from strop.session.options import Options
from strop.session.sources import GraphSource, ProgramSource, Source

if TYPE_CHECKING:
    from strop.runtime.gpu.device import Device
    from strop.runtime.gpu.program import GpuProgram

_WORTH_COLLECTING = 1 << 24  # bytes
# The weights of this process's sessions, by their model's digest, so that those without a cache share them too.
_LIVE: weakref.WeakValueDictionary[tuple[str, str], Segment] = weakref.WeakValueDictionary()


class Backend(Protocol):
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    metadata: dict[str, str]
    state: tuple[State, ...]
    answers: tuple[int, ...]
    overridable: tuple[Spec, ...]
    devices: tuple[str, ...]

    def run(
        self, given: Sequence[Any], state: Variables | None, cancel: Cancel | None = None, out: Out | None = None
    ) -> list[Array]: ...


@dataclass(frozen=True)
class Config:
    """All that decides what a Session runs. Defaults stay open, so that a pickle gets those of where it lands."""

    source: Source
    options: Options
    native: bool
    threads: int | None
    cache: bool | Path
    placement: Placement = field(default_factory=Placement)

    def open(self, *, exclusive: bool = False) -> tuple[Backend, bool]:
        """The back end, and whether it came from the cache. `exclusive`: nobody else has the model's files."""
        with failures_explained():
            if isinstance(self.source, ProgramSource):
                return self._runner(self.source.program()), False
            target, cache = os.environ.get("STROP_TARGET") or None, None
            gpu = self.placement.open_gpu()
            if self.native and (folder := self._folder()):
                key = (self.options.key, gpu.adapter, self.placement.precision) if gpu else self.options.key
                cache = Cache(folder, self.source, key, target)
                if entry := cache.load():
                    return self._backend(entry.program, gpu), True
            backend = self._build(target, gpu, cache, exclusive)
            if isinstance(self.source, ModelFile) and self.source.size > _WORTH_COLLECTING:
                gc.collect()  # graphs have cycles, and their constants keep the file's bytes in memory
            return backend, False

    def _build(self, target: str | None, gpu: Device | None, cache: Cache | None, exclusive: bool) -> Backend:
        from strop.session import compiling

        source = self.source
        assert not isinstance(source, ProgramSource)
        with compiling.forks_wait(), compiling.interpreter_tuned():
            graph = self.options.graph(source)
            if not self.native:
                from strop.session.reference import ReferenceRunner

                return ReferenceRunner(graph)
            known = cache.segments() if cache else [x for key, x in _LIVE.copy().items() if key[0] == source.digest]
            store = WeightStore(known, source.give_up() if exclusive and isinstance(source, ModelFile) else [])
            if gpu:
                program = compiling.for_gpu(graph, gpu, self.placement.halves, self._folder(), target, store)
            else:
                program = compiling.for_this_cpu(graph, target, store)
        _LIVE.update({(source.digest, segment.name): segment for segment in program.weights.segments})
        if cache and not program.calls_user and (isinstance(source, ModelFile) or source.is_unchanged()):
            cache.store(program)
        return self._backend(program, gpu)

    def _backend(self, program: Program | GpuProgram, gpu: Device | None) -> Backend:
        if isinstance(program, Program):
            return self._runner(program)
        from strop.runtime.gpu.runner import GpuRunner

        assert gpu
        return GpuRunner(program, gpu, self._runner, self._on_cpu)

    def _on_cpu(self) -> Backend:
        try:
            return replace(self, placement=Placement()).open()[0]
        finally:
            self.release_files()

    def release_files(self) -> None:
        if isinstance(self.source, ModelFile):
            with contextlib.suppress(ModelError):  # a file that cannot be read has raised that error already
                self.source.release()

    def _folder(self) -> Folder | None:
        try:
            return Folder.chosen(None if self.cache is True else self.cache) if self.cache else None
        except OSError as error:
            log().warning("strop compiles without a cache: %s", error)
            return None

    def _runner(self, program: Program) -> Runner:
        return Runner(program, self.threads or allowed_cores(), _call_python)

    def portable(self, backend: object) -> Config:
        """One that gives the same back end anywhere."""
        if graph := getattr(backend, "graph", None):  # the reference's own copy
            return replace(self, source=GraphSource(graph), options=Options())
        if source := self.source.portable():
            return replace(self, source=source)
        if not isinstance(backend, Runner) or self.placement != Placement():
            raise StropError("the session cannot be pickled, since its model changed while it was being opened")
        return replace(self, source=ProgramSource(backend.program))


def check_backend(backend: object) -> None:
    if backend not in ("native", "reference"):
        raise InputError(f"backend must be 'native' or 'reference', got {backend!r}")


def check_seed(seed: object) -> None:
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise InputError(f"seed must be a whole number that is not negative, got {seed!r}")


def check_threads(threads: object) -> None:
    if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= 1024):
        raise InputError(f"threads must be a whole number from 1 to 1024, got {threads!r}")


def cache_folder(cache: bool | str | os.PathLike[str]) -> bool | Path:
    return Path(cache).absolute() if cache and cache is not True else bool(cache)


@contextlib.contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise StropError("there is not enough memory to open the model") from None
    except OSError as error:
        raise ModelError(f"cannot open {error.filename or 'the model'}: {error.strerror or error}") from error


def _call_python(call: PythonCall, inputs: Sequence[Array]) -> tuple[Array, ...]:
    from strop.ops.foreign import Callback

    import_module("strop.ops.tokens")  # registers the functions on strings and sequences
    return Callback(call.function, call.attributes_json, call.outputs, ()).evaluate(*inputs)
