"""One case of a model whose structure depends on its inputs: see builder/cases.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strop.ir.types import Array


@dataclass(eq=False)
class Case:
    """`answers` are those to the first questions that the builder meets. It works out the others from `feeds`."""

    answers: tuple[int, ...] = ()
    feeds: Mapping[str, Array] = field(default_factory=dict)
    default: int = 1  # where the feeds do not tell, as within a loop
    has_guessed: bool = False

    def guess(self) -> int:
        self.has_guessed = True
        return self.default
