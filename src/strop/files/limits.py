"""How much a model file may ask for. Each limit is far above real models, and an environment variable moves it."""

import os
from dataclasses import dataclass

from strop.errors import InputError, ModelError


class PastLimit(ModelError):
    """Unlike other faults, it refuses the model even from within a branch that may never be taken."""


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

    def check(self, amount: int, what: str, earned: int = 0) -> None:
        """`what` names the amount, such as "the number of nodes". A larger model has `earned` more."""
        if amount > (most := self.value + earned):
            raise PastLimit(f"{what} is {amount:,}, over the limit of {most:,}. {self.variable} sets the limit")


NESTING = Limit("STROP_MAX_NESTING", 32)  # bodies within bodies, and functions within functions
RANK = Limit("STROP_MAX_RANK", 32)
NODES = Limit("STROP_MAX_NODES", 500_000)  # once functions are inlined
GROWTH = Limit("STROP_MAX_GROWTH", 10_000)  # operations that nodes unroll to, beyond STEPS_PER_NODE for each
STEPS_PER_NODE = 100
FOLDING = Limit("STROP_MAX_FOLDING", 1 << 26)  # bytes computed at load time, beyond BYTES_PER_BYTE for each stored
BYTES_PER_BYTE = 64
MADE_UP = Limit("STROP_MAX_MADE_UP", 1 << 31)  # bytes of weights for a network that has none
FORMULA_TERMS = Limit("STROP_MAX_FORMULA_TERMS", 1000)  # of the number of elements, once its formula is multiplied out
FORMULA_TEXT = Limit("STROP_MAX_FORMULA_TEXT", 1 << 20)  # characters of a size or a guard in a PyTorch program
EXPANSION = Limit("STROP_MAX_EXPANSION", 100)  # how many times larger than its archive a model may be
TENSOR = Limit("STROP_MAX_TENSOR", 1 << 36)  # bytes
HEADER = Limit("STROP_MAX_HEADER", 1 << 27)  # bytes of a language model's header, or of one of its JSON files
LAYERS = Limit("STROP_MAX_LAYERS", 1000)  # of a language model
HEAD_SIZE = Limit("STROP_MAX_HEAD_SIZE", 4096)  # the features of one of its attention heads
