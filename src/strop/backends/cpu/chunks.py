"""Which launches are shared between threads, and how finely. Sizes decide it, so it may wait until run time."""

import functools
from collections.abc import Sequence

from strop.backends.cpu.emitting import KernelCode
from strop.backends.cpu.frame import Frame
from strop.backends.cpu.kernels.kernel import UNDIVIDED
from strop.ir import dims
from strop.ir.dims import Dim

# All in estimated cycles.
_WORTH_WAKING = 250_000  # steps that take less in all are done before a sleeping worker would have helped
_WORTH_SHARING = 12_000
_WORTH_STAYING_SHARED = 1000  # beside a shared step the data is already spread, and gathering it costs more
_CHUNK = 100_000
_MOST_CHUNKS = 8  # for each thread


def chunk_counts(f: Frame, launches: Sequence[KernelCode]) -> list[Dim]:
    """Into how many chunks each thread's share of each launch is cut. None at all keeps it on the calling thread."""
    cycles = [_short(f, launch.cycles) for launch in launches]
    busy = 1 if f.assembly.loops else _short(f, dims.positive(dims.total(cycles) - _WORTH_WAKING))

    @functools.cache  # layers repeat
    def count(own: Dim, near_shared: bool, tasks: Dim, grain: int) -> Dim:
        shared = dims.positive(own - (_WORTH_STAYING_SHARED if near_shared else _WORTH_SHARING))
        further = 0 if grain == UNDIVIDED else dims.minimum(own // _CHUNK, _MOST_CHUNKS - 1)
        if 1 < grain < UNDIVIDED:
            further = dims.clamp(_short(f, tasks) // (grain * f.threads) - 1, 0, further)
        return busy * (shared + further)

    is_large = [dims.typical(launch.cycles) > _WORTH_SHARING for launch in launches]
    return [count(cycles[i], any(is_large[max(i - 1, 0) : i + 2]), x.tasks, x.grain) for i, x in enumerate(launches)]


def _short(f: Frame, dim: Dim) -> Dim:
    return dim if isinstance(dim, int) else f.bind(f.index(dim), 0)
