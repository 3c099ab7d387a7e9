"""Gives two models the same inputs, though they may name, order, lay out and quantize them differently."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from strop.errors import InputError
from strop.inputs.feeds import conformed
from strop.ir.spec import Spec
from strop.ir.types import Array


def axis_order(a: Spec, b: Spec) -> tuple[int, ...] | None:
    """The first of these that suits `b`: the axes of `a` as they are, with channels moved last, or moved first."""
    first, second = a.shape or (), b.shape or ()
    axes = tuple(range(len(first)))
    for order in (axes, (*axes[:1], *axes[2:], *axes[1:2]), (*axes[:1], *axes[1:][-1:], *axes[1:-1])):
        sizes = zip((first[axis] for axis in order), second, strict=False)
        if len(first) == len(second) and all(x == y or str in (type(x), type(y)) for x, y in sizes):
            return order
    return None


@dataclass(frozen=True)
class InputPair:
    """The second model's input `b` is the first one's `a`, transposed by `order`."""

    a: Spec
    b: Spec
    order: tuple[int, ...]

    def convert(self, array: Array) -> Array:
        if (self.a.dtype, self.a.quantization) != (self.b.dtype, self.b.quantization):
            both_numbers = self.a.quantization and (self.b.quantization or self.b.dtype != self.a.dtype)
            array = self.a.dequantize(array) if both_numbers else array
        return conformed(array.transpose(self.order), self.b, "").array


_CLUES: tuple[Callable[[Spec, Spec], bool], ...] = (
    lambda a, b: a.name == b.name,
    lambda a, b: a.name in b.name or b.name in a.name,  # as in serving_default_mask:0
    lambda a, b: a.dtype == b.dtype,
    lambda a, b: True,
)


def pair_inputs(first: Sequence[Spec], second: Sequence[Spec]) -> list[InputPair]:
    pairs: dict[str, InputPair] = {}
    for clue in _CLUES:
        for b in second:
            for a in first:
                free = a.name not in pairs and all(b is not x.b for x in pairs.values())
                if free and clue(a, b) and (order := axis_order(a, b)) is not None:
                    pairs[a.name] = InputPair(a, b, order)
    if len(pairs) != len(second):
        raise InputError(f"the models take different inputs: {list(first)} and {list(second)}")
    return list(pairs.values())


def common_specs(first: Sequence[Spec], pairs: Sequence[InputPair]) -> list[Spec]:
    """The first model's inputs, with the sizes that only the second one fixes."""
    specs = {spec.name: spec for spec in first}
    for x in pairs:
        shape = list(x.a.shape or ())
        for axis, size in zip(x.order, x.b.shape or (), strict=True):
            shape[axis] = size if isinstance(size, int) else shape[axis]
        specs[x.a.name] = replace(x.a, shape=tuple(shape))
    return list(specs.values())


def converted(feeds: Mapping[str, Array], pairs: Sequence[InputPair]) -> dict[str, Array]:
    return {x.b.name: x.convert(feeds[x.a.name]) for x in pairs}
