"""A progress bar on a terminal, which leaves nothing behind."""

import sys
from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

T = TypeVar("T")


def tracked(items: Iterable[T], doing: str) -> Iterator[T]:
    columns = doing, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    console, hidden = Console(stderr=True), not (sys.stderr and sys.stderr.isatty())
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False, disable=hidden
    ) as progress:
        task = progress.add_task("", total=length_hint(items) or None)
        for item in items:
            yield item
            progress.advance(task)
