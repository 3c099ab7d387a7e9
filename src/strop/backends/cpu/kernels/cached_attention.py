"""Attention to a cache of keys and values, which is read where it lies and once for all the heads that share it.

One token's heads are too few to fill a vector, so there the lanes hold features. A prompt's queries do fill them, and
then no sum runs across lanes.
"""

from __future__ import annotations

import functools
import math

from strop.backends.arithmetic import functions
from strop.backends.cpu.codegen.memory import Pointer, stack_array
from strop.backends.cpu.codegen.vectors import Vec
from strop.backends.cpu.kernels.axes import Loop, binding
from strop.backends.cpu.kernels.evaluate import evaluate, pointer, write
from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import MAX_SIZE, Dim, Shape
from strop.ir.pages import PAGE
from strop.ir.types import F16, F32, I32, I64, U16, U32
from strop.ops.base import ints
from strop.ops.decoding import CachedAttention
from strop.schedule.elements import Load, Operand, Sink

_KEYS = 32  # at a time, in the first-level cache, while the next ones are fetched
_VECTORS = 3  # of queries, in a band


class _Attention:
    """What both ways need of the inputs, for one sequence and one head of keys."""

    def __init__(self, k: Kernel, op: CachedAttention, inputs: list[Operand], sink: Sink) -> None:
        q, keys, values, self._pages, self._starts = inputs
        length = self._pages.shape[1] * PAGE
        self.k, self.op, self.tokens, self.length, self._cache = k, op, q.shape[1], length, keys.shape[0]
        self.key_heads, self.size, self.group = ints([keys.shape[1], keys.shape[3], q.shape[2] // keys.shape[1]])
        self.keys, self.values = (self._start_of(x) for x in (keys, values))
        self.narrow = math.gcd(self.size, k.target.lanes(F32))  # lanes along the features
        self._loops = list(map(Loop.over, q.shape))
        index = tuple(loop.symbol.dim for loop in self._loops)
        self._q, self._store = q.element(index), sink.store(index)
        self._offsets = k.scratch(I64, self.length + 2 * _KEYS)
        self.sequence: Dim = 0
        self.head: Dim = 0
        self.start: Dim = 0

    def _start_of(self, x: Operand) -> Pointer:
        first = x.element((0, 0, 0, 0))
        assert isinstance(first, Load)
        return pointer(self.k, first, {})

    def _integer(self, x: Operand, index: Shape, highest: Dim) -> Dim:
        loops = list(map(Loop.over, x.shape))
        value = evaluate(self.k, x.element(tuple(loop.symbol.dim for loop in loops)), binding(loops, index))
        return self.k.bind(value.minimum(highest).maximum(0), 0, MAX_SIZE)

    def choose(self, sequence: Dim, head: Dim) -> None:
        self.sequence, self.head = sequence, head
        self.start = self._integer(self._starts, (sequence,), self.length - self.tokens)

    def look_up(self, first: Dim, stop: Dim) -> None:
        """Finds where these positions lie in the cache. The last is repeated, for loops that run or fetch past it."""
        k, lanes = self.k, self.k.target.lanes(I64)
        for number in k.range(first // PAGE, dims.ceildiv(stop, PAGE)):
            page = self._integer(self._pages, (self.sequence, number), self._cache - 1)
            for i in range(0, PAGE, lanes):
                row = (page * self.key_heads + self.head) * PAGE + i + k.lane(lanes)
                self._offsets[number * PAGE + i + k.lane(lanes)] = row * self.size
        last = self._offsets[stop - 1]
        for beyond in k.range(0, 2 * _KEYS, lanes):
            self._offsets[stop + beyond + k.lane(lanes)] = last

    def row(self, cache: Pointer, position: Dim) -> Pointer:
        return cache + self.k.bind(self._offsets[position])

    def fetch(self, cache: Pointer, position: Dim) -> None:
        row = self.row(cache, position)
        for i in range(0, self.size, 64 // cache.dtype.itemsize):
            (row + i).prefetch(first_level=True)

    def features(self, row: Pointer, first: Dim) -> Vec:
        x = row[first + self.k.lane(self.narrow)]
        return functions.cast(x.bitcast(F16), F32) if x.dtype == U16 else x

    def first_seen(self, position: Dim) -> Dim:
        return 0 if self.op.window is None else dims.maximum(position - self.op.window + 1, 0)

    def query(self, token: Dim, member: Dim, feature: Dim) -> Vec:
        at = binding(self._loops, (self.sequence, token, self.head * self.group + member, feature))
        return evaluate(self.k, self._q, at) * self.op.scale

    def put(self, token: Dim, member: Dim, feature: Dim, result: Vec) -> None:
        at = binding(self._loops, (self.sequence, token, self.head * self.group + member, feature))
        write(self.k, self._store, at, result)


def cached_attention(k: Kernel, op: CachedAttention, inputs: list[Operand], sink: Sink) -> None:
    a, sequences = _Attention(k, op, inputs, sink), inputs[0].shape[0]
    band = _VECTORS * k.target.lanes(F32)
    in_bands = dims.positive(a.tokens * a.group - max(band // 2, a.group))
    parts = dims.maximum(in_bands * dims.ceildiv(a.tokens * a.group, band), (1 - in_bands) * a.tokens)
    cycles = dims.product(inputs[0].shape) * (a.length + 16) // 6
    for sequence, head, part in k.each([sequences, a.key_heads, parts], cycles):
        a.choose(sequence, head)
        with k.provided(in_bands - 1):
            _Band(a, part * band, band).run()
        with k.provided(-in_bands):
            _Token(a, part).run()


def _lane_sums(vectors: list[Vec]) -> Vec:
    """Lane i is the sum of the i-th vector's lanes. There are as many vectors as lanes."""
    lanes, span = len(vectors), 1
    while len(vectors) > 1:
        low = [lanes + i - span if i & span else i for i in range(lanes)]
        high = [lanes + i if i & span else i + span for i in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, span = [x.shuffle(low, y) + x.shuffle(high, y) for x, y in pairs], 2 * span
    return vectors[0]


class _Token:
    """The heads of one token."""

    def __init__(self, a: _Attention, token: Dim) -> None:
        k = self.k = a.k
        self.a, self.token, self.lanes, self.lane = a, token, a.narrow, k.lane(a.narrow)
        self.first = a.first_seen(a.start + token)
        self.count = k.bind(k.index(a.start + token + 1 - self.first), 1, MAX_SIZE)
        self.pitch = dims.round_up(a.length, 16) + 16
        self.scores, self.sums = k.scratch(F32, a.group * self.pitch), stack_array(k, F32, a.group * a.size)

    def run(self) -> None:
        k, a = self.k, self.a
        a.look_up(self.first, self.first + self.count)
        self._score()
        for key in k.range(_KEYS):
            a.fetch(a.values, self.first + key)
        totals = stack_array(k, F32, a.group)
        for member in k.range(a.group):
            totals[member] = self._weigh(self.scores + member * self.pitch)
        self._gather()
        for member in k.range(a.group):
            scale = 1 / totals[member]
            for i in k.range(0, a.size, self.lanes):
                a.put(self.token, member, i + self.lane, self.sums[member * a.size + i + self.lane] * scale)

    def _score(self) -> None:
        k, a, lanes, lane = self.k, self.a, self.lanes, self.lane
        queries, partial = stack_array(k, F32, a.group * a.size), stack_array(k, F32, a.group * lanes * lanes)
        for member, i in k.grid([a.group, a.size // lanes]):
            queries[member * a.size + i * lanes + lane] = a.query(self.token, member, i * lanes + lane)
        for key in k.range(_KEYS):
            a.fetch(a.keys, self.first + key)
        height = 2 if lanes > 1 and 3 * a.group < k.target.registers else 1  # keys at a time
        for first in k.range(0, self.count, lanes):
            for key in k.range(0, lanes, height):
                positions = [self.first + first + key + j for j in range(height)]
                for position in positions:
                    a.fetch(a.keys, position + _KEYS)
                for j, line in enumerate(self._products(queries, positions)):
                    for member, total in enumerate(line):
                        partial[(member * lanes + key + j) * lanes + lane] = total
            for member in k.range(a.group):
                vectors = [partial[(member * lanes + key) * lanes + lane] for key in range(lanes)]
                self.scores[member * self.pitch + first + lane] = _lane_sums(vectors)

    def _products(self, queries: Pointer, positions: list[Dim]) -> list[list[Vec]]:
        """For each key and each head, a vector whose lanes add up to the score. The keys share the queries' loads."""
        k, a = self.k, self.a
        rows = [a.row(a.keys, position) for position in positions]
        sums = [[k.constant(0, F32, self.lanes)] * a.group for _ in rows]
        for i in range(0, a.size, self.lanes):
            heads = [queries[member * a.size + i + self.lane] for member in range(a.group)]
            for j, row in enumerate(rows):
                x = a.features(row, i)
                sums[j] = [k.target.in_order(x.multiply_add(*pair)) for pair in zip(heads, sums[j], strict=True)]
        return sums

    def _weigh(self, scores: Pointer) -> Vec:
        """Turns scores into weights, and gives their sum."""
        k, lanes = self.k, self.k.target.lanes(F32)
        scores[self.count + k.lane(lanes)] = lowest = k.constant(-math.inf, F32, lanes)
        peak, total = k.variable(lowest), k.variable(k.constant(0, F32, lanes))
        for i in k.range(0, self.count, lanes):
            peak.value = peak.value.maximum(scores[i + k.lane(lanes)], quick=True)
        origin = peak.value.fold(functools.partial(Vec.maximum, quick=True)).broadcast(lanes)
        for i in k.range(0, self.count, lanes):
            scores[i + k.lane(lanes)] = weight = functions.exp_of_nonpositive(scores[i + k.lane(lanes)] - origin)
            total.value = total.value + weight
        return total.value.fold(Vec.__add__)

    def _gather(self) -> None:
        k, a, lanes, lane = self.k, self.a, self.lanes, self.lane
        room = max((k.target.registers - 4) // a.group, 1)
        breadth = max(n for n in range(1, room + 1) if a.size // lanes % n == 0)
        for i in k.range(0, a.group * a.size, lanes):
            self.sums[i + lane] = k.constant(0, F32)
        for first in k.range(0, self.count, _KEYS):
            stop = dims.minimum(first + _KEYS, self.count)
            for start in k.range(0, a.size, breadth * lanes):
                places = [
                    [self.sums + (m * a.size + start + i * lanes + lane) for i in range(breadth)]
                    for m in range(a.group)
                ]
                sums = [[k.variable(place.load()) for place in line] for line in places]
                for key in k.range(first, stop):
                    ahead = a.row(a.values, self.first + key + _KEYS) + start
                    for i in range(0, breadth * lanes, 64 // ahead.dtype.itemsize):
                        (ahead + i).prefetch(first_level=True)
                    row = a.row(a.values, self.first + key)
                    weights = [self.scores[m * self.pitch + key].broadcast(lanes) for m in range(a.group)]
                    for i in range(breadth):
                        x = a.features(row, start + i * lanes)
                        for line, weight in zip(sums, weights, strict=True):
                            line[i].value = k.target.in_order(x.multiply_add(weight, line[i].value))
                for homes, totals in zip(places, sums, strict=True):
                    for place, total in zip(homes, totals, strict=True):
                        place.store(total.value)


class _Band:
    """`width` queries, of neighbouring tokens and the heads of each. Every array here has the queries innermost."""

    def __init__(self, a: _Attention, first: Dim, width: int) -> None:
        k = self.k = a.k
        self.a, self.first, self.width, self.lanes = a, first, width, k.target.lanes(F32)
        self.last = k.bind(k.index(dims.minimum(first + width, a.tokens * a.group) - 1), 0, MAX_SIZE)
        self.queries, self.sums = (k.scratch(F32, a.size * width) for _ in range(2))
        self.scores, self.rows = k.scratch(F32, _KEYS * width), k.scratch(F32, _KEYS * a.size)
        self.positions, self.totals = stack_array(k, I32, width), stack_array(k, F32, width)
        self.peaks, self.decays = (stack_array(k, F32, width) for _ in range(2))

    def _vectors(self, array: Pointer, row: Dim = 0) -> list[Pointer]:
        return [array + (row * self.width + i + self.k.lane(self.lanes)) for i in range(0, self.width, self.lanes)]

    def run(self) -> None:
        k, a = self.k, self.a
        self._start()
        low, stop = a.first_seen(a.start + self.first // a.group), a.start + self.last // a.group + 1
        a.look_up(low, stop)
        for first in k.range(low, stop, _KEYS):
            self._widen(a.keys, first)
            self._multiply(self.scores, _KEYS, self.queries, a.size, (a.size, 1), decays=False)
            self._weigh(first)
            self._widen(a.values, first)
            self._multiply(self.sums, a.size, self.scores, _KEYS, (1, a.size), decays=True)
        for query in k.range(self.first, self.last + 1):
            scale, lane = 1 / self.totals[query - self.first], k.lane(a.narrow)
            for i in k.range(0, a.size, a.narrow):
                result = self.sums[(i + lane) * self.width + query - self.first] * scale
                a.put(query // a.group, query % a.group, i + lane, result)

    def _start(self) -> None:
        """Lanes past the last query repeat it."""
        k, a, lane = self.k, self.a, self.k.lane(self.a.narrow)
        for column in k.range(self.width):
            query = k.bind(k.index(dims.minimum(self.first + column, self.last)), 0, MAX_SIZE)
            self.positions[column] = a.start + query // a.group
            self.peaks[column], self.totals[column] = k.constant(-math.inf, F32), k.constant(0, F32)
            for i in k.range(0, a.size, a.narrow):
                self.queries[(i + lane) * self.width + column] = a.query(query // a.group, query % a.group, i + lane)
        for i in k.range(0, a.size * self.width, self.lanes):
            self.sums[i + k.lane(self.lanes)] = k.constant(0, F32)

    def _widen(self, cache: Pointer, first: Dim) -> None:
        k, a = self.k, self.a
        for key in k.range(_KEYS):
            a.fetch(cache, first + key + _KEYS)
            row = a.row(cache, first + key)
            for i in k.range(0, a.size, a.narrow, unroll=8):
                self.rows[key * a.size + i + k.lane(a.narrow)] = a.features(row, i)

    def _multiply(
        self, results: Pointer, count: int, right: Pointer, depth: int, strides: tuple[int, int], *, decays: bool
    ) -> None:
        """results[i] = Σ rows[i, j] × right[j], where `strides` are those of i and j. `decays`: it adds to them."""
        k, height = self.k, math.gcd(count, self.k.target.registers // 4)
        for first in k.range(0, count, height):
            places = [self._vectors(results, first + i) for i in range(height)]
            if decays:
                factors = [x.load() for x in self._vectors(self.decays)]
                starts = [[x.load() * factor for x, factor in zip(line, factors, strict=True)] for line in places]
            else:
                starts = [[k.constant(0, F32, self.lanes)] * _VECTORS] * height
            sums = [list(map(k.variable, line)) for line in starts]
            for j in k.range(depth, unroll=4):
                vectors = [x.load() for x in self._vectors(right, j)]
                for i, line in enumerate(sums):
                    x = self.rows[(first + i) * strides[0] + j * strides[1]].broadcast(self.lanes)
                    for total, vector in zip(line, vectors, strict=True):
                        total.value = k.target.in_order(x.multiply_add(vector, total.value))
            for row, line in zip(places, sums, strict=True):
                for place, total in zip(row, line, strict=True):
                    place.store(total.value)

    def _weigh(self, first: Dim) -> None:
        """One step of the running softmax."""
        k, window = self.k, self.a.op.window
        for column in k.range(0, self.width, self.lanes):
            lane = column + k.lane(self.lanes)
            before, behind = self.peaks[lane], self.positions[lane] - first
            peak = k.variable(before)
            for key in k.range(_KEYS, unroll=2):
                seen = behind >= key if window is None else (behind - key).bitcast(U32) < window
                place = self.scores + (key * self.width + lane)
                # Or else LLVM makes a masked store of it, which is very slow on AMD's CPUs.
                place.store(score := k.target.in_order(seen.select(place.load(), -math.inf)))
                peak.value = peak.value.maximum(score, quick=True)
            self.peaks[lane] = peak.value
            origin = peak.value.equals(-math.inf).select(0, peak.value)
            self.decays[lane] = decay = functions.exp_of_nonpositive(before - origin)
            total = k.variable(self.totals[lane] * decay)
            for key in k.range(_KEYS, unroll=2):
                place = self.scores + (key * self.width + lane)
                place.store(weight := functions.exp_of_nonpositive(place.load() - origin))
                total.value = total.value + weight
            self.totals[lane] = total.value
