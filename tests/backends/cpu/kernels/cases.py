"""Seeded random cases, each compiled once and compared with the reference at several sizes and thread counts."""

import os
import random
from unittest import mock

import numpy as np
import pytest

import strop
from strop.backends.cpu import chunks, region
from strop.backends.cpu.targets import PORTABLE, TARGETS, runs_here
from strop.builder import GraphBuilder
from strop.ir import dims
from strop.ir.types import integer_range, is_float, is_integer
from strop.ops.spatial import Window
from tests.backends.cpu.kernels.guarded import Guarded


def runnable(name):
    return name if runs_here(TARGETS[name].machine) else PORTABLE + name


# Small layers are never paired, so the target that pairs would only repeat another. test_paired.py forces it to.
TILINGS = [runnable(name) for name, target in TARGETS.items() if not target.spare_adders]
THREADS = (1, 2, 3, 5)
CHANNELS = (1, 2, 3, 5, 7, 8, 9, 16, 17, 24, 31, 33, 48, 67)
LENGTHS = (1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 64, 67, 130)
_RUNS = 3  # of a symbolic case


def compiled(graph, target):
    """Every kernel that has tasks is shared between threads in a few chunks, however small it is."""
    with (
        mock.patch.dict(os.environ, {"STROP_TARGET": target} if target else {}),
        mock.patch.object(region, "chunk_counts", lambda *given: [n + 3 for n in chunks.chunk_counts(*given)]),
    ):
        return strop.Session(graph, threads=1, cache=False)


def program_of(session):
    return session._backend.program


def guarded_runner(session):
    return Guarded(program_of(session))


def kernels_of(session):
    return [step.kernel.rpartition("_")[0] for step in program_of(session).steps]


def assert_same(got, wanted, tolerance):
    """Integers are equal, and floats agree to `tolerance` of the largest of them."""
    assert got is not None, "the program failed"
    for a, b in zip(got, wanted, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if is_float(b.dtype):
            a, b = a.astype(np.float64), b.astype(np.float64)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))
        else:
            np.testing.assert_array_equal(a, b)


def refused_runs(graph, runs):
    """The numbers of the runs that the reference refuses, for tests whose random inputs need not all be valid."""
    reference, numbers = strop.Session(graph, backend="reference"), []
    for number, inputs in enumerate(runs):
        try:
            reference(*inputs)
        except strop.InputError:
            numbers.append(number)
    assert len(numbers) < len(runs), "every run is refused, so no result would be compared"
    return numbers


def compare(graph, runs, target=None, tolerance=2e-5, refused=()):
    """Both back ends must refuse the runs whose numbers are in `refused`, and agree on the others.

    Returns the native session.
    """
    assert runs
    reference, session = strop.Session(graph, backend="reference"), compiled(graph, target)
    guarded = guarded_runner(session)
    for number, inputs in enumerate(runs):
        inputs = [np.asarray(x) for x in inputs]
        feeds = {spec.name: x for spec, x in zip(session.inputs, inputs, strict=True)}
        if number in refused:
            for refusing in (reference, session):
                with pytest.raises(strop.InputError):
                    refusing.run(feeds)
            assert not guarded or guarded.run(inputs) is None
            continue
        wanted = list(reference.run(feeds).values())
        for i, threads in enumerate(THREADS if guarded else ()):
            assert_same(guarded.run(inputs, threads, at_end=(i + number) % 2 == 0), wanted, tolerance)
        assert_same(list(session.run(feeds).values()), wanted, tolerance)
    return session


class Case:
    """A graph under construction, with a way to fill each input. In some cases, sizes are symbols.

    Consecutive seeds take the targets in turn.
    """

    def __init__(self, seed, *, symbolic=None):
        self.b, self.target = GraphBuilder(), TILINGS[seed % len(TILINGS)]
        self._random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.symbolic = self.chance(0.45) if symbolic is None else symbolic
        self._sizes, self._inputs = [{} for _ in range(_RUNS)], []

    def pick(self, *choices):
        return self._random.choice(choices)

    def chance(self, probability=0.5):
        return self._random.random() < probability

    def order(self, rank):
        return self._random.sample(range(rank), rank)

    def symbol(self, *values, typical=256):
        """A size that has these values in the successive runs."""
        symbol = dims.Symbol(f"s{len(self._sizes[0])}", typical=typical)
        for sizes, value in zip(self._sizes, values, strict=True):
            sizes[symbol] = value
        return symbol.dim

    def size(self, *choices, typical=256):
        if self.symbolic and self.chance(0.7):
            return self.symbol(*(self.pick(*choices) for _ in range(_RUNS)), typical=typical)
        return self.pick(*choices)

    def batch(self):
        return self.size(1, 1, 2, 3, typical=1)

    def shape(self, rank, most=60_000, least=1):
        """Of at most about `most` elements, with long axes anywhere."""
        sizes = []
        for _ in range(rank):
            sizes.append(self.size(*(n for n in (0, *LENGTHS, *LENGTHS) if least <= n <= max(most, least, 1))))
            most //= max(1, *self.values(sizes[-1]))
        return [sizes[axis] for axis in self.order(rank)]

    def values(self, dim):
        return [dims.evaluate(dim, sizes) for sizes in self._sizes]

    def noise(self, shape, dtype="float32"):
        """Integers of up to 16 bits cover their range, and favour its ends."""
        dtype = np.dtype(dtype)
        if is_float(dtype):
            return np.asarray(self.rng.standard_normal(shape)).astype(dtype)
        if not is_integer(dtype):
            return np.asarray(self.rng.random(shape) < 0.5)
        low, high = integer_range(dtype)
        if dtype.itemsize > 2:
            low, high = max(low, -1000), 1000
        ends = self.rng.choice([low, high], shape)
        return np.where(self.rng.random(shape) < 0.2, ends, self.rng.integers(low, high + 1, shape)).astype(dtype)

    def input(self, shape, dtype="float32", *, fill=None, quantization=None):
        """`fill(shape, run)` gives its elements."""
        value = self.b.input(f"x{len(self._inputs)}", shape, dtype, quantization=quantization)
        self._inputs.append((value, fill or (lambda shape, run: self.noise(shape, dtype))))
        return value

    def indices(self, shape, size, dtype="int64"):
        """Valid in an axis of `size`, from either end."""
        return self.input(shape, dtype, fill=lambda at, run: self.rng.integers(-(n := self.values(size)[run]), n, at))

    def operand(self, shape, dtype="float32", *, constant=0.5):
        if dims.known(tuple(shape)) is not None and self.chance(constant):
            return self.b.constant(self.noise(shape, dtype))
        return self.input(shape, dtype)

    def viewed(self, shape, dtype="float32", **options):
        """An input, which is often stored in another order."""
        order = self.order(len(shape)) if self.chance(0.35) else range(len(shape))
        return self.b.transpose(self.input([shape[axis] for axis in order], dtype, **options), np.argsort(order))

    def windows(self, rank, most=7):
        """Windows, and the lengths of an image that they fit."""
        windows, lengths = [], []
        for _ in range(rank):
            size = self.pick(*(n for n in (1, 2, 3, 3, 3, 4, 5, 7, 9) if n <= most))
            window = Window(size, self.pick(1, 1, 1, 2, 2, 3), self.pick(1, 1, 1, 2, 3))
            before, after = (self.pick(0, 1, window.span // 2, window.span - 1) % window.span for _ in range(2))
            extras = (0, 1, 2, 5, 8, 13, 22, 37, 75)[: (9, 8, 4)[rank - 1]]
            lengths.append(self.size(*(max(window.span - before - after, 1) + n for n in extras)))
            padded = Window(size, window.stride, window.dilation, before, after)
            windows.append(window.same(lengths[-1]) if self.chance(0.25) else padded)
        return windows, lengths

    def epilogue(self, y):
        """What usually follows a layer, and fuses into it."""
        b = self.b
        if y.rank and self.chance(0.6):
            y = y + self.operand(y.shape[-1:], y.dtype, constant=0.8) if _plain(y.shape[-1:]) else y
        if self.chance(0.25) and _plain(y.shape):
            y = y + self.input(y.shape, y.dtype)
        if is_float(y.dtype):
            y = self.pick(lambda y: y, b.relu, b.relu, b.hard_swish, b.gelu, lambda y: b.leaky_relu(y, 0.1))(y)
        return b.transpose(y, self.order(y.rank)) if self.chance(0.2) else y

    def graph(self, *outputs):
        for number, y in enumerate(outputs):
            self.b.output(f"y{number}", y)
        return self.b.graph()

    def runs(self):
        return [
            [
                np.asarray(fill([dims.evaluate(dim, sizes) for dim in x.shape], run)).astype(x.dtype)
                for x, fill in self._inputs
            ]
            for run, sizes in enumerate(self._sizes[: _RUNS if self._sizes[0] else 1])
        ]

    def check(self, *outputs, tolerance=2e-5, refused=()):
        graph = self.graph(*outputs)
        print(self.target, self._sizes, graph, sep="\n")
        return compare(graph, self.runs(), self.target, tolerance, refused)


def _plain(shape):
    """Whether an input can have this shape: it cannot hold formulas."""
    return all(isinstance(dim, int) or dims.as_symbol(dim) for dim in shape)
