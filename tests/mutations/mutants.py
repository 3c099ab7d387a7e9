"""What a format supplies, and the mutations that suit any format.

A format is a module in `formats/` with a list `ORIGINALS` and a function `mutated(original, rng)` that gives a Mutant.
"""

import random
import struct
from dataclasses import dataclass
from importlib import import_module

import numpy as np

SMALL = [*range(-3, 9)]
EXTREME_32 = [127, 128, 255, 256, -128, 1000, 65535, 65536, 1 << 20, 1 << 24, 1 << 30, 2**31 - 1, -(2**31), 1 - 2**31]
EXTREME_64 = [*EXTREME_32, 1 << 31, 1 << 32, 1 << 40, 1 << 62, 2**63 - 1, -(2**63), -(1 << 40)]
REALS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, 1e-30, 1e-42, 1e9, 1e30, -1e30, float("inf"), -float("inf"), float("nan")]


@dataclass
class Mutant:
    files: dict  # bytes by name: the model, then the files beside it
    note: str = ""  # what was done to which original
    inputs: tuple = ()  # the original's arrays, which are fed where they still fit
    made_up_weights: bool = False
    is_language_model: bool = False


def mutant_of(name, seed):
    module, rng = import_module(f"tests.mutations.formats.{name}"), random.Random(f"{name} {seed}")
    return module.mutated(rng.choice(module.ORIGINALS), rng)


def integer(rng, near=0, extremes=EXTREME_64):
    return rng.choice(rng.choice([SMALL, SMALL, extremes, [near - 1, near + 1, -near, 2 * near]]))


def int64(rng, near=0):
    return min(max(integer(rng, near), -(2**63)), 2**63 - 1)


def int32(rng, near=0):
    return min(max(integer(rng, near, EXTREME_32), -(2**31)), 2**31 - 1)


def altered(items, new, rng):
    """One item changed by `new(old)`, added or dropped, or all of them changed, dropped or repeated."""
    items, at = list(items), rng.randrange(len(items) or 1)
    item = new(items[at] if items else 0)
    one = [*items[:at], item, *items[at + 1 :]]
    longer, shorter = [*items[:at], item, *items[at:]], items[:at] + items[at + 1 :]
    return rng.choice([one, one, one, one, longer, shorter, rng.choice([[item] * len(items), [], items * 2])])


def with_odd_elements(array, rng):
    """A copy of an array of numbers, with one of them or all replaced."""
    array, at = array.copy(), rng.randrange(array.size)
    with np.errstate(all="ignore"):
        new = rng.choice(REALS) if array.dtype.kind == "f" else int64(rng, int(array.flat[at]))
        array.flat[rng.choice([at, at, slice(None)])] = np.array(new).astype(array.dtype)
    return array


def damaged(data, rng):
    """The bytes after one accident that knows nothing of their format."""
    at, length = rng.randrange(len(data)), rng.choice([1, 2, 4, 16])
    word = at - at % 4
    start, end, new = rng.choice(
        [
            (at, at + 1, bytes([data[at] ^ 1 << rng.randrange(8)])),
            (at, at + 1, rng.randbytes(1)),
            (word, word + 4, struct.pack("<i", int32(rng))),
            (word, word + 4, struct.pack("<i", rng.randrange(len(data)) // 4 * 4)),  # an offset that is in range
            (word, word + 4, struct.pack("<f", rng.choice(REALS))),
            rng.choice([(at, len(data), b""), (at, at + length, b""), (at, at, data[at : at + length])]),
        ]
    )
    return data[:start] + new + data[end:]
