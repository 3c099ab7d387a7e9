"""The loops that a kernel needs: as few as its addresses allow, and which of them to vectorise."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property

from strop.backends.cpu.kernels.kernel import Kernel
from strop.ir import dims
from strop.ir.dims import Dim, Shape, Symbol
from strop.ir.records import record
from strop.ir.types import BOOL, I64
from strop.schedule.elements import Apply, Element, Index, Load, Lookup, Position, instructions, walk


@record
class Axes:
    """Loops over a shape: each of `groups` lists the axes that one loop covers. Axes of size 1 need none."""

    shape: Shape
    groups: tuple[tuple[int, ...], ...]

    @staticmethod
    def apart(shape: Sequence[Dim]) -> Axes:
        return Axes(tuple(shape), tuple((axis,) for axis, size in enumerate(shape) if size != 1))

    @staticmethod
    def merged(
        shape: Sequence[Dim],
        elements: Callable[[Shape], Iterable[Element]],
        kind: Callable[[int], object] = lambda axis: None,
    ) -> Axes:
        """The fewest loops: neighbouring axes of one kind share a loop if every address steps evenly through both."""
        apart = Axes.apart(shape)
        formulas = {formula for element in walk(*elements(apart.index)) for formula in element.formulas}

        def continues(outer: int) -> bool:
            (a, b), size = apart.symbols[outer : outer + 2], apart.sizes[outer + 1]
            steps = [(dims.coefficient(formula, a), dims.coefficient(formula, b)) for formula in formulas]
            alike = kind(apart.groups[outer][0]) == kind(apart.groups[outer + 1][0])
            return alike and all(small is not None and big == small * size for big, small in steps)

        groups = list(apart.groups[:1])
        for number, group in enumerate(apart.groups[1:]):
            if continues(number):
                groups[-1] += group
            else:
                groups.append(group)
        return Axes(apart.shape, tuple(groups))

    @cached_property
    def sizes(self) -> Shape:
        return tuple(dims.product(self.shape[axis] for axis in group) for group in self.groups)

    @cached_property
    def symbols(self) -> tuple[Index, ...]:
        return tuple(map(Index, self.sizes))

    @cached_property
    def index(self) -> Shape:
        """The index in the shape, in terms of the loops' symbols."""
        index: list[Dim] = [0] * len(self.shape)
        for group, symbol in zip(self.groups, self.symbols, strict=True):
            for axis, i in zip(group, dims.unflatten(symbol.dim, [self.shape[axis] for axis in group]), strict=True):
                index[axis] = i
        return tuple(index)

    @property
    def loops(self) -> list[Loop]:
        return list(map(Loop, self.symbols, self.sizes))


@record
class Loop:
    symbol: Index
    size: Dim

    @staticmethod
    def over(size: Dim) -> Loop:
        return Loop(Index(size), size)


def sizes_of(loops: Iterable[Loop]) -> list[Dim]:
    return [loop.size for loop in loops]


def binding(loops: Iterable[Loop], index: Iterable[Dim]) -> dict[Symbol, Dim]:
    return {loop.symbol: i for loop, i in zip(loops, index, strict=True)}


def lanes_for(k: Kernel, *elements: Element) -> int:
    """How many values of the elements' widest type fill a register. int64 counts only if there is no other type."""
    nodes = [e for e in walk(*elements) if isinstance(e, Load | Apply) and e.dtype != BOOL]
    widths = [e.dtype.itemsize for e in nodes if e.dtype != I64] or [8 if nodes else 1]
    return k.target.vector_bytes // max(widths)


def cheapest_to_vectorise(loops: Sequence[Loop], lanes: int, *elements: Element) -> Loop:
    """The loop along which an element costs least, given short lengths and scattered addresses."""
    nodes = list(walk(*elements))

    def cost(loop: Loop) -> float:
        used = max(1, min(lanes, dims.typical(loop.size) or lanes))  # a difference of unknown sizes is typically 0
        looked_up = {e.symbol for e in nodes if isinstance(e, Lookup) and loop.symbol in e.position.indices}
        total: float = instructions(*elements)
        for e in nodes:
            if isinstance(e, Load | Position):
                step = dims.coefficient(e.formulas[0], loop.symbol)
                if step is None or not looked_up.isdisjoint(e.indices):
                    total += 3 * used
                elif step != 0 and dims.typical(step) != 1:
                    total += used * (1 if dims.typical(step) <= 4 else 1.5)
        return total / used

    return min(reversed(loops), key=cost)


def vectors(k: Kernel, size: Dim, lanes: int, start: Dim = 0, stop: Dim | None = None) -> Iterator[Dim]:
    """Vector indices that cover an axis, or the part from vector `start` to vector `stop`, each element once."""
    whole = size // lanes
    stop = dims.ceildiv(size, lanes) if stop is None else stop
    if isinstance(whole, int) and whole <= 2 and start == 0 and dims.at_least(stop, whole):
        yield from (i * lanes + k.lane(lanes) for i in range(whole))
    else:
        yield from (i * lanes + k.lane(lanes) for i in k.range(start, dims.minimum(stop, whole)))
    if (rest := size % lanes) != 0:
        with nullcontext() if stop == dims.ceildiv(size, lanes) else k.provided(stop - whole - 1):
            if isinstance(rest, int):
                yield whole * lanes + k.lane(rest)
            else:
                yield from k.range(whole * lanes, size)


def blocks(k: Kernel, size: Dim, lanes: int, count: int) -> Iterator[list[Dim]]:
    """Lists of up to `count` vector indices, which together cover an axis."""
    width = lanes * count
    for block in k.range(size // width):
        yield [block * width + i * lanes + k.lane(lanes) for i in range(count)]
    done = size // width * width
    if isinstance(rest := size - done, int):
        if rest:
            yield [done + i + k.lane(min(lanes, rest - i)) for i in range(0, rest, lanes)]
        return
    yield from ([i] for i in vectors(k, size, lanes, size // width * count))


def width(k: Kernel, index: Dim) -> int:
    """How many lanes a vector index has."""
    return max((k.values[symbol].lanes for symbol in k.varying(index)), default=1)
