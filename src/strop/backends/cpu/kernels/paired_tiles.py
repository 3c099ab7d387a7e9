"""The inner loops of paired products. They are subroutines, which all layers of a model share.

Activations lie as [tile, group, row, word], and sums in rows that are `PITCH` apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from strop.backends.arithmetic.functions import cast
from strop.backends.cpu.codegen.blocks import Variable
from strop.backends.cpu.codegen.function import Function
from strop.backends.cpu.codegen.memory import Pointer
from strop.backends.cpu.codegen.target import PAIRS, Target
from strop.backends.cpu.codegen.vectors import ADDRESS, Vec
from strop.backends.cpu.paired_packing import LANES, WIDTH, Terms
from strop.ir import dims
from strop.ir.dims import Dim
from strop.ir.types import F32, I64, U8, DType

ROWS = 4  # of a tile. Its sums, four vectors of weights, two activations and two factors fill the 16 registers
PANELS = 4  # whose sums are finished together
PITCH = (PANELS + 1) * WIDTH  # not a power of two, so that the rows use all of the cache's sets
_ROW_AHEAD = 2048  # bytes; a single row is bound by the arrival of its weights
_CHAINS = 4  # of a single row's sums, to hide the latency of an addition


class _Cursor:
    """Walks along the shared axis. It moves its two addresses, since an index in each load costs 4%."""

    def __init__(self, f: Function, terms: Terms, stored: DType, activations: Vec, weights: Vec) -> None:
        self.f, self.terms, self.stored = f, terms, stored
        self._activations, self._weights = f.variable(activations), f.variable(weights)

    def advance(self, places: int, words: int) -> None:
        self._activations.value = Pointer(self._activations.value, self.terms.sums, places).address
        self._weights.value = Pointer(self._weights.value, self.stored, words * WIDTH * self.terms.per_word).address

    def weights(self, word: int) -> list[Vec]:
        first, count = Pointer(self._weights.value, self.stored), self.terms.per_word
        starts = ((word * WIDTH + column) * count for column in range(0, WIDTH, LANES))
        return [cast(first[start + self.f.lane(LANES * count)], self.terms.operand) for start in starts]

    def fetch_ahead(self, word: int) -> None:
        """Asks for the weights that come a while after this word, once for each cache line."""
        offset = word * WIDTH * self.terms.per_word * self.stored.itemsize
        if offset % 64 == 0:
            Pointer(self._weights.value, U8, offset + _ROW_AHEAD).prefetch(first_level=True)

    def activation(self, row: int, word: int) -> Vec:
        value = Pointer(self._activations.value, self.terms.sums)[row * self.terms.group + word]
        return value.broadcast(LANES).bitcast(self.terms.operand)

    def zeros(self) -> list[Variable]:
        return [self.f.variable(self.f.constant(0, self.terms.sums, LANES)) for _ in range(0, WIDTH, LANES)]

    def add(self, total: Variable, a: Vec, b: Vec) -> None:
        target = self.f.target
        if a.dtype == F32:
            total.value = target.in_order(a.multiply_add(b, total.value), a, b)
        else:
            total.value = target.in_order(target.add_dot(PAIRS, total.value, a, b))

    def add_directly(self, sums: Sequence[Sequence[Variable]], place: int, word: int) -> None:
        weights = self.weights(word)
        for row, line in enumerate(sums):
            x = self.activation(row, place)
            for total, w in zip(line, weights, strict=True):
                self.add(total, x, w)

    def add_pair(self, sums: Sequence[Sequence[Variable]]) -> None:
        firsts, seconds, in_order = self.weights(0), self.weights(1), self.f.target.in_order
        for row, line in enumerate(sums):
            x1, x2 = self.activation(row, 0), self.activation(row, LANES)
            factors = [(in_order(x1 + w2), in_order(x2 + w1)) for w1, w2 in zip(firsts, seconds, strict=True)]
            for total, (a, b) in zip(line, factors, strict=True):
                self.add(total, a, b)

    def add_rest(self, sums: Sequence[Sequence[Variable]], words: Vec) -> None:
        for _ in self.f.range(self.f.bind(words, 0, self.terms.group - 1)):
            self.add_directly(sums, 0, 0)
            self.advance(1, 1)


def multiply_tiles(target: Target, terms: Terms, lines: int) -> Function:
    """`void (activations, weights, sums, whole groups, further words, tiles, words from tile to tile, whether to add to
    the sums, upcoming weights, bytes from one fetch of those to the next)`. A fetch brings `lines` cache lines."""
    f = Function(target, [ADDRESS, ADDRESS, ADDRESS, I64, I64, I64, I64, I64, ADDRESS, I64])
    activations, weights, results, groups, rest, tiles, pitch, adds, upcoming, stride = f.parameters
    ahead, totals = f.variable(upcoming), Pointer(results, terms.sums)
    for tile in f.range(f.bind(tiles, 1, dims.MAX_SIZE)):
        start = Pointer(activations, terms.sums, tile * f.bind(pitch))
        cursor = _Cursor(f, terms, terms.operand, start.address, weights)
        sums = [cursor.zeros() for _ in range(ROWS)]
        for _ in f.range(f.bind(groups, 0, dims.MAX_SIZE)):
            for _ in f.range(LANES, unroll=2):
                for line in range(lines):
                    Pointer(ahead.value, U8, 64 * line).prefetch()
                ahead.value = Pointer(ahead.value, U8, f.bind(stride)).address
                cursor.add_pair(sums)
                for vector in range(2, terms.vectors):
                    cursor.add_directly(sums, vector * LANES, vector)
                cursor.advance(1, terms.vectors)
            cursor.advance(ROWS * terms.group - LANES, 0)
        cursor.add_rest(sums, rest)
        with f.when(adds.differs(0)):
            for total, place in _places(f, sums, tile):
                total.value = total.value + totals[place]
        for total, place in _places(f, sums, tile):
            totals[place] = total.value
    return f


def _places(f: Function, sums: Sequence[Sequence[Variable]], tile: Dim) -> Iterator[tuple[Variable, Dim]]:
    for row, line in enumerate(sums):
        for vector, total in enumerate(line):
            yield total, (tile * ROWS + row) * PITCH + vector * LANES + f.lane(LANES)


def multiply_row(target: Target, terms: Terms, stored: DType) -> Function:
    """`void (a row's activations, weights, sums, whole groups, further words)` adds the direct products to the sums."""
    f = Function(target, [ADDRESS, ADDRESS, ADDRESS, I64, I64])
    activations, weights, results, groups, rest = f.parameters
    cursor, totals = _Cursor(f, terms, stored, activations, weights), Pointer(results, terms.sums)
    chains = [cursor.zeros() for _ in range(_CHAINS)]
    for _ in f.range(f.bind(groups, 0, dims.MAX_SIZE)):
        for word in range(terms.group):
            if (
                stored.itemsize * terms.per_word < 4
            ):  # this gains a quarter from memory, but loses a sixth for wide weights
                cursor.fetch_ahead(word)
            i, vector = divmod(word, terms.vectors)
            cursor.add_directly([chains[word % _CHAINS]], vector * LANES + i, word)
        cursor.advance(ROWS * terms.group, terms.group)
    cursor.add_rest(chains[:1], rest)
    for vector, sums in enumerate(zip(*chains, strict=True)):
        place = vector * LANES + f.lane(LANES)
        totals[place] = sum((total.value for total in sums), totals[place])
    return f


def widen(target: Target, terms: Terms, stored: DType) -> Function:
    """`void (narrow weights, their wide copy, words)`"""
    f = Function(target, [ADDRESS, ADDRESS, I64])
    narrow, wide, count = Pointer(f.parameters[0], stored), Pointer(f.parameters[1], terms.operand), terms.per_word
    for word in f.range(f.bind(f.parameters[2], 1, 1 << 20), unroll=2):
        for column in range(0, WIDTH, LANES):
            place = (word * WIDTH + column) * count + f.lane(LANES * count)
            wide[place] = cast(narrow[place], terms.operand)
    return f
