"""Holds a file to `strop.files.limits`, by watching what its reader asks the builder for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from strop.builder.budget import Budget
from strop.errors import ModelError
from strop.files import limits
from strop.ir.dims import Dim, bounds
from strop.ir.types import Array, TensorType, show_shape
from strop.ops.base import Op

_LARGEST_COEFFICIENT = 1 << 62  # generated code works out sizes in 64 bits
_STEPS_PER_REVISIT = 6  # about what it costs to read a node again, for another call or try of its body


class FileBudget(Budget):
    """`stored` gives the bytes of the model's files, which grow as the reader opens more of them."""

    def __init__(self, stored: Callable[[], int]) -> None:
        self._stored = stored
        self._sources: set[str] = set()
        self._expected, self._most_bytes = limits.NODES.value, limits.TENSOR.value
        self._steps = self._allowed_steps = self._allocated = self._allowed_bytes = self._made_up = self._depth = 0
        self._seen: set[tuple[int, tuple[Dim, ...]]] = set()

    def visit(self, source: str) -> None:
        self._steps += _STEPS_PER_REVISIT if source in self._sources else 1
        self._sources.add(source)

    def expect(self, nodes: int) -> None:
        self._expected = nodes

    def foresee(self, steps: int) -> None:
        if self._steps + steps > self._allowed_steps:
            limits.NODES.check(len(self._sources), "the number of nodes and tensors")
            earned = limits.STEPS_PER_NODE * min(len(self._sources), self._expected)
            limits.GROWTH.check(self._steps + steps, "the number of operations that the model unrolls to", earned)
            self._allowed_steps = self._steps + min(limits.GROWTH.value + earned - self._steps, 1000)

    def step(self, op: Op, results: Sequence[TensorType]) -> None:
        self._steps += 1
        self.foresee(0)
        for type_ in results:
            self.tensor(type_)

    def tensor(self, type_: TensorType) -> None:
        if (key := (type_.dtype.itemsize, type_.shape)) in self._seen:
            return
        limits.RANK.check(type_.rank, "the rank of a tensor")
        terms = 1
        for dim in type_.shape:
            if not isinstance(dim, int):
                terms *= len(dim.terms) + bool(dim.constant)
                if max(map(abs, (dim.constant, *dim.terms.values()))) > _LARGEST_COEFFICIENT:
                    raise ModelError(f"the size {dim} does not fit in 64 bits")
        limits.FORMULA_TERMS.check(terms, "the number of terms in the formula for a tensor's size")
        # An empty axis counts as 1, since strides and loops still span the others.
        size = key[0] * math.prod(int(max(bounds(dim)[0], 1)) for dim in type_.shape)
        if size > self._most_bytes:
            limits.TENSOR.check(size, f"the size in bytes of a tensor of shape {show_shape(type_.shape)}")
        self._seen.add(key)

    def allocate(self, size: int, what: str) -> None:
        self._allocated += max(size, 0)
        if self._allocated > self._allowed_bytes:
            earned = limits.BYTES_PER_BYTE * (self._stored() + self._made_up)
            limits.FOLDING.check(self._allocated, f"with {what}, the number of bytes computed at load", earned)
            self._allowed_bytes = limits.FOLDING.value + earned

    def make_up(self, size: int) -> None:
        self._made_up += size
        limits.MADE_UP.check(self._made_up, "the number of bytes of weights to make up")

    def fold(self, op: Op, arrays: Sequence[Array], result: TensorType, shape: Sequence[int]) -> None:
        width = max([result.dtype.itemsize, *(array.itemsize for array in arrays)])
        self.allocate(width * op.folding_cost(math.prod(shape), *arrays), f"the constant result of {op.name}")

    @contextmanager
    def nested(self) -> Iterator[None]:
        limits.NESTING.check(self._depth + 1, "the depth of nested bodies and functions")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
