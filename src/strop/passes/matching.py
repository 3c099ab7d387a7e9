"""Small questions that many rules ask about a value."""

import numpy as np

from strop.ir.dims import Shape
from strop.ir.graph import Value
from strop.ir.types import F32, F64, Array
from strop.ops.elementwise import Map
from strop.ops.linear import MatMul
from strop.ops.movement import View
from strop.ops.spatial import Conv, ConvTranspose, Window

PRODUCTS = (Conv, ConvTranspose, MatMul)


def function_of(x: Value) -> str | None:
    """The name of the elementwise function that made x."""
    return op.function if isinstance(op := x.op, Map) else None


def operands_of(x: Value, *functions: str) -> tuple[Value, ...]:
    """The operands of x if one of these elementwise functions made it, else none."""
    return x.operands if function_of(x) in functions else ()


def is_wide_float(x: Value) -> bool:
    """Narrower floats round too coarsely for their arithmetic to be rearranged."""
    return x.dtype in (F32, F64)


def broadcasts(shape: Shape, x: Value) -> bool:
    """Whether a shape broadcasts to x without making it any larger."""
    return len(shape) <= x.rank and all(a in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False))


def fits(constant: Value, x: Value) -> bool:
    return constant.data is not None and broadcasts(constant.shape, x)


def with_constant(x: Value, *functions: str) -> tuple[Value, Array] | None:
    """y and c, where x is `function(y, c)` for a constant that fits y."""
    match operands_of(x, *functions):
        case (y, Value(data=np.ndarray() as c) as constant) if fits(constant, y):
            return y, c
    return None


def before_clips(x: Value) -> tuple[Value, list[tuple[Value, Array]]]:
    """x without up to two last steps of min or max, and each of those with its bound, in the order that they apply."""
    clips: list[tuple[Value, Array]] = []
    while len(clips) < 2 and (found := with_constant(x, "min", "max")):
        clips.insert(0, (x, found[1]))
        x = found[0]
    return x, clips


def uniform(array: Array | None) -> float | None:
    """The one number that fills an array."""
    if array is None or not array.size:
        return None
    first = array.item(0)
    return first if array.size == 1 or (array.item(-1) == first and (array == array.flat[0]).all()) else None


def per_channel(array: Array) -> Array | None:
    """The array as a vector, or None if it varies along any axis but the last."""
    return array.reshape(-1) if array.size == (array.shape or (1,))[-1] else None


def is_unit(window: Window) -> bool:
    return window.size == window.stride == 1 and not window.before and not window.after


def under_views(x: Value) -> tuple[Value, list[Value]]:
    """What x is a view of, and the views that lead from there to x."""
    views: list[Value] = []
    while isinstance(x.op, View):
        views.insert(0, x)
        (x,) = x.operands
    return x, views
