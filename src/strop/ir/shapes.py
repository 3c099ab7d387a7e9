"""Matches the shapes of a caller's arrays with those of a graph's inputs."""

from collections.abc import Iterable, Sequence

from strop.errors import InputError, SizesDiffer
from strop.ir.dims import MAX_SIZE, Symbol, as_symbol
from strop.ir.types import TensorType, show_shape


def bind_shapes(inputs: Iterable[tuple[str, TensorType, Sequence[int]]]) -> dict[Symbol, int]:
    """The value of each symbol, given every input's name, type and actual shape."""
    values: dict[Symbol, int] = {}
    givers: dict[Symbol, tuple[str, int]] = {}
    for name, type_, shape in inputs:
        if not _fits(type_, shape):
            shapes = f"input {name!r} must have shape {show_shape(type_.shape)}, got {show_shape(shape)}"
            raise InputError("; ".join([shapes, *_misfits(type_, tuple(shape))]))
        for axis, (dim, size) in enumerate(zip(type_.shape, shape, strict=True)):
            if symbol := as_symbol(dim):
                giver, its_axis = givers.setdefault(symbol, (name, axis))
                if values.setdefault(symbol, size) != size:
                    raise SizesDiffer(
                        f"input {name!r} has {symbol} = {size}, but {giver!r} has {symbol} = {values[symbol]}: "
                        f"axis {axis} of {name!r} and axis {its_axis} of {giver!r} must be equal"
                    )
                if size > MAX_SIZE:
                    raise InputError(f"input {name!r} has {symbol} = {size}, and the limit is {MAX_SIZE}")
    return values


def _fits(type_: TensorType, shape: Sequence[int]) -> bool:
    return len(shape) == type_.rank and all(a == b or as_symbol(a) for a, b in zip(type_.shape, shape, strict=True))


def _misfits(type_: TensorType, shape: tuple[int, ...]) -> list[str]:
    """What is wrong with a shape, and the usual mistakes that would explain it."""
    if len(shape) == type_.rank:
        axis = next(i for i, dim in enumerate(type_.shape) if dim != shape[i] and not as_symbol(dim))
        return _layout_hints(type_, shape) or [f"axis {axis} must be {type_.shape[axis]}"]
    batched = (1, *shape)
    hints = _layout_hints(type_, batched)
    if hints or _fits(type_, batched):
        hints.insert(0, "the batch axis may be missing")
    return [f"its rank must be {type_.rank}, not {len(shape)}", *hints]


def _layout_hints(type_: TensorType, shape: tuple[int, ...]) -> list[str]:
    if len(shape) < 3 or _fits(type_, shape):
        return []
    swapped = {"first (NCHW)": (shape[0], shape[-1], *shape[1:-1]), "last (NHWC)": (shape[0], *shape[2:], shape[1])}
    return [f"the model wants channels {where}" for where, other in swapped.items() if _fits(type_, other)][:1]
