"""One operator on inputs of one size, and how its answers are judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.operators.operands import Operand

_LONGEST_OPTION = 30  # characters, in a label


@dataclass(frozen=True)
class Case:
    """`build` gives the model's bytes and its inputs, in order.

    Floats may differ by `tolerance` of the largest result, and integers by `steps`. Results that are `random` are
    compared by their mean and spread.
    """

    format: str
    operators: tuple[str, ...]  # the first names the case; the others cannot run without it
    label: str
    build: Callable[[], tuple[bytes, list[np.ndarray]]]
    tolerance: float = 1e-4
    steps: int = 0
    random: bool = False

    def __str__(self) -> str:
        return f"{self.operators[0]} {self.label}"

    def fault(self, results: Sequence[Any], expected: Sequence[Any]) -> str | None:
        """How strop's results differ from the peer's, if they do."""
        if len(results) != len(expected):
            return f"{len(results)} results for {len(expected)}"
        return next(filter(None, map(self._fault, results, expected)), None)

    def _fault(self, got: Any, want: Any) -> str | None:
        if isinstance(want, list):
            return self.fault(got, want)
        if isinstance(want, dict):
            return None if got == want else "a map differs"
        if want.dtype.kind in "OS":
            got, want = got.astype("S"), want.astype("S")
            return None if np.array_equal(got, want) else "the texts differ"
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
        if self.random:
            apart = max(abs(got.mean() - want.mean()), abs(got.std() - want.std()))
            return None if apart < 0.1 * want.std() else "the distribution differs"
        if want.dtype.kind == "f":
            tolerance = max(self.tolerance, 4 * np.finfo(want.dtype).eps)
            largest = float(np.abs(want[np.isfinite(want)]).max(initial=0))
            right = np.isclose(got, want, 0, tolerance * largest, equal_nan=True)
        else:
            right = abs(got.astype("int64") - want) <= self.steps if self.steps else got == want
        return None if right.all() else f"{got[~right][0]} for {want[~right][0]}, and {(~right).sum() - 1} more"


def label_of(operands: Sequence[object], options: dict[str, Any]) -> str:
    """The first inputs, and the options and lists that are short."""
    shown = [x for x in operands if isinstance(x, Operand)][:2]
    shown += [x for x in operands if isinstance(x, list | int | float)]
    shown += [f"{name}={value}" for name, value in options.items() if not callable(value)]
    return " ".join(text.replace(" ", "") for x in shown if len(text := str(x)) <= _LONGEST_OPTION + 20 * ("=" in text))
