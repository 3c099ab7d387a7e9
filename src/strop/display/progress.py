"""A line on a terminal that shows long work going on."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import TypeVar

T = TypeVar("T")

_line = threading.Lock()  # two would draw over each other


@contextmanager
def progress(
    doing: str, total: int | None = 0, *, done: int = 0, stays: bool = False
) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts items, of which there are `total`: None if that is not known.

    A line that `stays` is left behind, below what is printed meanwhile.
    """
    if not (sys.stderr and sys.stderr.isatty() and _line.acquire(blocking=False)):
        yield lambda count: None
        return
    try:
        from rich import progress as bars
        from rich.console import Console

        columns: list[bars.ProgressColumn | str] = [bars.SpinnerColumn(), doing, bars.TimeElapsedColumn()]
        if total != 0:
            columns += bars.BarColumn(), bars.MofNCompleteColumn(), "left:", bars.TimeRemainingColumn()
        with bars.Progress(
            *columns, console=Console(stderr=True), transient=not stays, redirect_stdout=False, redirect_stderr=stays
        ) as line:
            task = line.add_task("", total=total or None, completed=done)
            yield lambda count: line.advance(task, count)
    finally:
        _line.release()


def tracked(items: Iterable[T], doing: str) -> Iterator[T]:
    with progress(doing, length_hint(items) or None) as advance:
        for item in items:
            yield item
            advance(1)
