"""The thread pool's code. `runtime/pool.py` describes its memory, and starts its threads.

A job is cut into a few chunks for each thread, and a thread does its own first, so that it meets the same rows in
the next layer. Then it helps the others, from the far end of their shares. A chunk is claimed before anything else is
read, and the caller waits only for chunks, never for threads: one that is asleep or late is simply not needed.
"""

from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.module import Module
from strop.backends.cpu.codegen.target import Target
from strop.backends.cpu.codegen.vectors import ADDRESS
from strop.ir.dims import Dim
from strop.ir.types import I32, I64
from strop.runtime.pool import CONTINUING, LINE, PoolWord, WorkerWord


def pool_module(target: Target) -> Module:
    add_pool(module := Module(target), target)
    return module


def add_pool(module: Module, target: Target, prefix: str = "") -> None:
    work = module.add(_work(target), "work")
    module.add(_parallel(target, work), f"{prefix}parallel", exported=True)
    module.add(_serve(target, work), f"{prefix}serve", exported=True)
    module.add(_stop(target), f"{prefix}stop", exported=True)
    clock = Function(target, [], I64)
    clock.leave(clock.ticks())
    module.add(clock, f"{prefix}ticks", exported=True)


def _open(f: Function) -> tuple[Pointer, Dim]:
    pool = Pointer(f.parameters[0], I64)
    return pool, f.bind(pool[PoolWord.THREADS], 1)


def _worker_words(pool: Pointer, thread: Dim) -> Pointer:
    return pool + PoolWord.WORKERS + thread * LINE


def _wake(f: Function, pool: Pointer, worker: Pointer) -> None:
    with f.when((worker + WorkerWord.ASLEEP).update_atomic("xchg", 0).differs(0)):
        f.perform(pool.cast(ADDRESS)[PoolWord.RELEASE], worker.cast(ADDRESS)[WorkerWord.LOCK])


def _work(target: Target) -> Function:
    """Does chunks until none is left to claim."""
    f = Function(target, [ADDRESS, I64])
    (pool, threads), me = _open(f), f.bind(f.parameters[1], 0)
    for turn in f.range(threads):
        owner = f.bind((f.index(me + turn) < threads).select(f.index(me + turn), me + turn - threads), 0)
        worker = _worker_words(pool, owner)
        with f.as_long_as(lambda worker=worker: (worker + WorkerWord.UNCLAIMED).load_atomic() > 0):  # type: ignore[misc]
            left = (worker + WorkerWord.UNCLAIMED).update_atomic("add", -1)
            with f.when(left > 0):
                tasks, chunks = f.bind(worker[WorkerWord.TASKS], 0), f.bind(worker[WorkerWord.CHUNKS], 1)
                is_own = f.index(turn).equals(0)
                counter = f.bind(is_own.select(f.index(WorkerWord.TAKEN), f.index(WorkerWord.STOLEN)))
                count = (worker + counter).update_atomic("add", 1)
                chunk = owner * chunks + f.bind(is_own.select(count, f.index(chunks - 1) - count), 0)
                edges = owner * chunks, chunk, chunk + 1
                first, begin, end = (f.index(tasks * i // (threads * chunks)) for i in edges)
                thread = f.index(me) + (is_own & (first < begin)).select(f.index(CONTINUING), 0)
                with f.when(begin < end):
                    f.perform(
                        worker.cast(ADDRESS)[WorkerWord.KERNEL],
                        worker.cast(ADDRESS)[WorkerWord.ARGUMENTS],
                        begin,
                        end,
                        thread,
                    )
                (worker + WorkerWord.UNFINISHED).update_atomic("add", -1)
    return f


def _parallel(target: Target, work: str) -> Function:
    f = Function(target, [ADDRESS, ADDRESS, ADDRESS, I64, I64])
    (pool, threads), (_, kernel, arguments, tasks, chunks) = _open(f), f.parameters
    with f.when((pool + PoolWord.BUSY).update_atomic("xchg", 1).differs(0)):  # another call has the threads
        f.perform(kernel, arguments, 0, tasks, 0)
        f.leave()
    for i in f.range(threads):
        worker = _worker_words(pool, threads - 1 - i)
        worker.cast(ADDRESS)[WorkerWord.KERNEL], worker.cast(ADDRESS)[WorkerWord.ARGUMENTS] = kernel, arguments
        worker[WorkerWord.TASKS], worker[WorkerWord.CHUNKS], worker[WorkerWord.UNFINISHED] = tasks, chunks, chunks
        worker[WorkerWord.TAKEN], worker[WorkerWord.STOLEN] = 0, 0
        (worker + WorkerWord.UNCLAIMED).store_atomic(chunks)
        with f.when((worker + WorkerWord.ASLEEP).load_atomic().differs(0)):
            _wake(f, pool, worker)
    f.perform(work, pool.address, 0)
    for i in f.range(threads):
        unfinished = _worker_words(pool, i) + WorkerWord.UNFINISHED
        with f.as_long_as(lambda unfinished=unfinished: unfinished.load_atomic() > 0):  # type: ignore[misc]
            target.machine.pause(f)
    (pool + PoolWord.BUSY).store_atomic(0)
    return f


def _serve(target: Target, work: str) -> Function:
    """A worker's life: work, spin for a bounded time in case more comes, sleep."""
    f = Function(target, [ADDRESS, I64])
    pool, _ = _open(f)
    worker, mode = _worker_words(pool, f.bind(f.parameters[1], 0)), target.machine.current_mode(f)
    target.machine.set_mode(f)
    since = f.variable(f.ticks())
    with f.as_long_as(lambda: (pool + PoolWord.STOP).load_atomic().equals(0)):
        target.machine.pause(f)
        with f.when((worker + WorkerWord.UNCLAIMED).load_atomic() > 0):
            f.perform(work, pool.address, f.parameters[1])
            since.value = f.ticks()
        with f.when(f.ticks() - since.value > pool[PoolWord.SPIN_TICKS]):
            (worker + WorkerWord.ASLEEP).update_atomic("xchg", 1)
            with f.when((pool + PoolWord.STOP).load_atomic().equals(0)):
                f.call(
                    pool.cast(ADDRESS)[PoolWord.ACQUIRE],
                    worker.cast(ADDRESS)[WorkerWord.LOCK],
                    f.constant(1, I32),
                    result=I32,
                )
            since.value = f.ticks()
    target.machine.restore_mode(f, mode)
    return f


def _stop(target: Target) -> Function:
    f = Function(target, [ADDRESS])
    pool, threads = _open(f)
    (pool + PoolWord.STOP).update_atomic("xchg", 1)
    for i in f.range(threads):
        _wake(f, pool, _worker_words(pool, i))
    return f
