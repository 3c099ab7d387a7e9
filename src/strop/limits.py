"""How much a model file may ask for. Each limit is far above real models, and an environment variable moves it."""

import os
from dataclasses import dataclass

from strop.errors import InputError, ModelError


@dataclass(frozen=True)
class Limit:
    variable: str
    default: int

    @property
    def value(self) -> int:
        text = os.environ.get(self.variable)
        if text and not text.isdecimal():
            raise InputError(f"{self.variable} must be a whole number, got {text!r}")
        return int(text) if text else self.default

    def check(self, amount: int, what: str) -> None:
        """`what` names the amount, such as "the number of nodes"."""
        if amount > self.value:
            raise ModelError(f"{what} is {amount:,}, over the limit of {self.value:,}. {self.variable} sets the limit")


NESTING = Limit("STROP_MAX_NESTING", 32)  # bodies within bodies, and functions within functions
RANK = Limit("STROP_MAX_RANK", 32)
NODES = Limit("STROP_MAX_NODES", 1_000_000)  # once functions are inlined
FOLDING = Limit("STROP_MAX_FOLDING", 1 << 28)  # bytes of constants computed at load time, beyond the file's own
EXPANSION = Limit("STROP_MAX_EXPANSION", 100)  # how many times larger than its archive a model may be
TENSOR = Limit("STROP_MAX_TENSOR", 1 << 36)  # bytes
