"""Looks numbers up in a cuckoo hash table: each key is in one of two slots, so a search has no branch."""

import zlib

import numpy as np

from strop.ir.graph import Value
from strop.ir.types import F64, I32, I64, U64, Array, is_float
from strop.ops.selection import Find, last_places
from strop.passes.engine import Rewriter, RuleSet

HASHING = RuleSet()
_FEWEST_KEYS = 5
_MOST_ROUNDS = 200  # of evicting keys, before other hash functions are tried


def _slots(codes: Array, factors: Array, bits: int) -> Array:
    """[2, keys]: the two slots of each. The upper half of a code is folded in, since a product only carries upwards."""
    return np.asarray((codes ^ (codes >> 32)) * factors[:, None] >> (64 - bits), I64)


def _placed(slots: Array, size: int) -> Array | None:
    """The key in each slot, or −1. None if some keys keep evicting each other."""
    owners, side, homeless = np.full(size, -1), np.zeros(slots.shape[1], I64), np.arange(slots.shape[1])
    for _ in range(_MOST_ROUNDS):
        wanted = slots[side[homeless], homeless]
        evicted = np.unique(owners[wanted])
        owners[wanted] = homeless
        homeless = np.concatenate([homeless[owners[wanted] != homeless], evicted[evicted >= 0]])
        side[homeless] ^= 1
        if not homeless.size:
            return owners
    return None


def _codes(b: Rewriter, x: Value) -> Value:
    """64 bits that are equal where the numbers are. All NaN have one code, and so have both zeros."""
    if not is_float(x.dtype):
        return b.cast(x, U64)
    x = b.cast(x, F64)
    return b.where(b.map("equal", x, 0), 0, b.where(b.map("equal", x, x), b.bitcast(x, U64), 2**64 - 1))


@HASHING.on(Find)
def find_by_hashing(b: Rewriter, op: Find, x: Value, keys: Value) -> Value:
    distinct, places = last_places(b.array(keys))
    if distinct.size < _FEWEST_KEYS:
        return op.expand(b, x, keys)
    codes = b.array(_codes(b, b.constant(distinct)))
    if int(codes.max()) < 4 * codes.size:  # small whole numbers are their own slots
        direct = np.full(int(codes.max()) + 2, -1, I32)
        direct[codes] = places
        return b.gather(b.constant(direct), b.cast(b.map("min", _codes(b, x), direct.size - 1), I32))
    bits, owners = (codes.size * 5 // 2).bit_length(), None
    rng = np.random.default_rng(zlib.crc32(codes.tobytes()))  # the same keys always compile alike
    while owners is None:
        factors = rng.integers(0, 2**64, 2, U64) | 1
        owners = _placed(_slots(codes, factors, bits), 1 << bits)
    # An empty slot repeats the last key, which gives the right answer for that key too.
    table, answers, code = b.constant(codes[owners]), b.constant(places[owners]), _codes(b, x)
    first, second = ((code ^ (code >> 32)) * factor >> (64 - bits) for factor in factors)
    slot = b.where(b.map("equal", b.gather(table, first), code), first, second)
    return b.where(b.map("equal", b.gather(table, slot), code), b.gather(answers, slot), -1)
