"""Which tensors of two models hold about the same values, whatever their layouts. Only samples are kept."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from strop.ir.types import F64, Array

Order = tuple[int, ...] | None  # of the axes longer than 1; None leaves the elements as they lie

_SAMPLES, _MOST_AXES, _LARGEST = 512, 5, 1e30
_ALIKE = 0.25  # unrelated tensors are about 1 apart
_CANDIDATES = 8


def arranged(array: Array, order: Order) -> Array:
    return array if order is None else array.squeeze().transpose(order)


def _orders(shape: tuple[int, ...], wanted: tuple[int, ...]) -> Iterator[Order]:
    yield None
    if len(shape) <= _MOST_AXES and sorted(shape) == sorted(wanted):
        for order in itertools.islice(itertools.permutations(range(len(shape))), 1, None):
            if tuple(shape[axis] for axis in order) == wanted:
                yield order


def _sample(array: Array) -> Array:
    if array.dtype.kind in "OU" or not array.size:
        return np.zeros(1)
    places = np.random.default_rng(0).integers(array.size, size=_SAMPLES) if array.size > _SAMPLES else slice(None)
    return np.clip(np.nan_to_num(array.flat[places].astype(F64)), -_LARGEST, _LARGEST)


@dataclass
class _ShapeGroup:
    """The first model's tensors of one shape."""

    numbers: list[int]
    samples: Array
    spreads: Array

    def distances(self, sample: Array) -> Array:
        noise = np.square(self.samples - sample).mean(axis=1)
        return np.asarray(noise / (self.spreads + sample.var() + 1e-60))


class Similarity:
    """Tensors go by their places in `first` and `second`. Only those of equal size can be compared."""

    def __init__(self, first: Iterable[Array], second: Iterable[Array]) -> None:
        found = defaultdict(list)
        for number, array in enumerate(first):
            found[array.size, array.squeeze().shape].append((number, _sample(array)))
        groups: dict[int, dict[tuple[int, ...], _ShapeGroup]] = defaultdict(dict)
        self._places: dict[int, tuple[_ShapeGroup, int]] = {}
        for (size, shape), items in found.items():
            samples = np.stack(np.broadcast_arrays(*(sample for _, sample in items)))
            groups[size][shape] = group = _ShapeGroup([number for number, _ in items], samples, samples.var(axis=1))
            self._places |= {number: (group, row) for row, number in enumerate(group.numbers)}

        self._samples: dict[tuple[int, int], dict[Order, Array]] = {}
        self.alike: set[tuple[int, int]] = set()
        for number, array in enumerate(second):
            for shape, group in groups[array.size].items():
                views = {order: _sample(arranged(array, order)) for order in _orders(array.squeeze().shape, shape)}
                self._samples[group.numbers[0], number] = views
                distances = np.min([group.distances(sample) for sample in views.values()], axis=0)
                nearest = np.argsort(distances, kind="stable")[:_CANDIDATES]
                self.alike |= {(group.numbers[row], number) for row in nearest if distances[row] < _ALIKE}

    def between(self, first: int, second: int) -> tuple[float, Order]:
        """The distance, which is infinite if the sizes differ, and the order of the second's axes that gives it."""
        group, row = self._places[first]
        alone = _ShapeGroup([first], group.samples[row : row + 1], group.spreads[row : row + 1])
        views = self._samples.get((group.numbers[0], second), {})
        options = ((float(alone.distances(sample)[0]), order) for order, sample in views.items())
        return min(options, key=lambda option: option[0], default=(np.inf, None))
