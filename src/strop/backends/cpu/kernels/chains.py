"""Runs several layers together, a few rows at a time, so that what passes between them never leaves the cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from strop.backends.cpu.kernels.evaluate import pointer
from strop.backends.cpu.kernels.kernel import Kernel, Upcoming
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import U8
from strop.ops.spatial import Window
from strop.schedule.buffers import Buffer
from strop.schedule.elements import Index, Load, Operand, Sink

_FEWEST_ROWS = 2  # that one thread takes over from another: the rows at the edge of a band are computed twice


@dataclass(frozen=True)
class Stage:
    """A layer on images. `window` says which rows of its input each of its own rows needs."""

    emit: Callable[[Kernel, Sink], object]
    sink: Sink
    window: Window


def ring_rows(window: Window) -> int:
    """How many rows the buffer before a stage holds. A power of two makes finding a row cheap."""
    return 4 if window.span == 3 else window.span


def slide(k: Kernel, source: Operand, stages: Sequence[Stage], rings: Sequence[Buffer], cycles: Dim) -> None:
    """Each thread takes a band of the last stage's rows. Every stage makes a row when the next one first needs it."""
    k.local.update({ring: k.scratch(U8, ring.size) for ring in rings})
    k.grain = _FEWEST_ROWS
    row_read = _watch_rows(k, source, stages[0].window)
    for (image,), start, stop in k.runs(stages[-1].sink.shape[:2], cycles):
        k.whole = True
        done = [k.variable(k.resumes(start).select(k.index(rows), 0)) for rows in _made_before(stages, start)]

        def make(number: int, first: Dim, end: Dim) -> None:
            stage = stages[number]
            for row in k.range(first, end):
                row = k.named(row, stage.sink.shape[1] - 1)
                if number:
                    made, top = done[number - 1], stage.window.source(row, 0)  # noqa: B023
                    needed = k.index(dims.minimum(top + stage.window.span, stages[number - 1].sink.shape[1]))
                    make(
                        number - 1,
                        k.bind(made.value.maximum(top), 0, dims.MAX_SIZE),
                        k.bind(needed, high=dims.MAX_SIZE),
                    )
                    made.value = made.value.maximum(needed)
                stage.emit(k, stage.sink.part((image, row), (1, 1)))  # noqa: B023
                if not number:
                    row_read(image, row)  # noqa: B023

        make(len(stages) - 1, start, stop)


def _made_before(stages: Sequence[Stage], start: Dim) -> list[Dim]:
    """How far each of the earlier stages has come, once the last has made the rows before `start`."""
    ends = [start]
    for stage, earlier in zip(reversed(stages), reversed(stages[:-1]), strict=False):
        needed = dims.clamp(stage.window.source(ends[-1] - 1, 0) + stage.window.span, 0, earlier.sink.shape[1])
        ends.append(needed * dims.positive(ends[-1]))
    return ends[:0:-1]


def _watch_rows(k: Kernel, source: Operand, window: Window) -> Callable[[Dim, Dim], None]:
    """Gives a function to call after each row of the first stage, so that the next row's input arrives meanwhile."""
    image, row = Index(dims.MAX_SIZE), Index(dims.MAX_SIZE)
    load = source.element((image.dim, row.dim, 0, 0)) if len(source.shape) == 4 else None
    if not isinstance(load, Load) or not (pitch := dims.coefficient(load.offset, row)):
        return lambda *_: None
    size = abs(dims.typical(pitch)) * window.stride * load.dtype.itemsize
    k.upcoming = upcoming = Upcoming(k.variable(k.pointer(load.buffer, U8).address), size)

    def row_read(of: Dim, made: Dim) -> None:
        upcoming.address.value = pointer(k, load, {image: of, row: window.source(made, 0) + window.span}).address

    return row_read


def bands(k: Kernel, tiles: Dim, height: int, start: dims.Symbol, cycles: Dim) -> Iterator[tuple[Dim, Dim]]:
    """Makes each band of `height` tiles a task. Gives its first tile, which is bound to `start`, and its end."""
    for (number,) in k.each([dims.ceildiv(tiles, height)], cycles):
        k.whole, k.values[start] = True, k.index(number * height)
        yield start.dim, start.dim + height if tiles % height == 0 else dims.minimum(start.dim + height, tiles)
