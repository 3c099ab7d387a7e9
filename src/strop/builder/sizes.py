"""Turns small integer tensors into symbolic sizes. What only a run can tell is bound to a symbol then."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from strop.builder import symbolic
from strop.errors import ModelError
from strop.ir.dims import LONGEST_FORMULA, MAX_SIZE, Dim, Expr, Shape, length
from strop.ir.graph import Value
from strop.ir.records import record
from strop.ir.types import BOOL, I64, OBJECT, Array, is_integer
from strop.ops.base import ints
from strop.ops.elementwise import Cast, Map, Where
from strop.ops.indexing import Gather
from strop.ops.movement import Concat, View
from strop.ops.sizes import Bind

if TYPE_CHECKING:
    from strop.builder.core import GraphBuilder

_DEEPEST = 32  # operators that an element is traced back through


@record
class Unknown:
    """The element at a row-major `position` of a tensor."""

    tensor: Value
    position: int


def as_shape(sizes: Iterable[Any]) -> Shape:
    return tuple(size if isinstance(size, Expr) else int(size) for size in sizes)


def as_dims(b: GraphBuilder, x: Value, *, low: int | None = None) -> Shape:
    """The elements of a small integer tensor as symbolic integers.

    Those that only a run can tell are bound then: below `low` is an error, and without it they saturate at ±2³¹.
    """
    if not is_integer(x.dtype):
        raise ModelError(f"sizes and indices must be integers, got {x.dtype.name}")
    if x.data is None:
        x = b.reshape(x, [b.assume(size, "the rank") for size in x.shape])
    assert isinstance(x.size, int)
    b.budget.foresee(x.size)
    elements = (_Tracer(b).elements(x) if x.data is None else x.data).ravel()
    sizes = as_shape(_bound(b, n, low) if isinstance(n, Unknown) else n for n in elements)
    if low is not None and (least := min((n for n in sizes if isinstance(n, int)), default=low)) < low:
        raise ModelError(f"a size must be at least {low}, got {least}")
    return sizes


def one_dim(b: GraphBuilder, x: Value, what: str, *, low: int | None = None) -> Dim:
    """`dims` of a tensor that must hold one number."""
    if isinstance(x.size, int) and x.size != 1:
        raise ModelError(f"{what} must be one number, got {x.type}")
    return b.dims(x if x.size == 1 else b.reshape(x, ()), low=low)[0]


def bind(b: GraphBuilder, scalar: Value, low: int, typical: int = 64) -> Dim:
    """A symbol for the value of an int64 scalar."""
    if (scalar, low) not in b._scope.bound:
        b.emit(Bind(symbol := b.symbol("n", low, typical)), [scalar])
        b._scope.bound[scalar, low] = symbol.dim
    return b._scope.bound[scalar, low]


def _bound(b: GraphBuilder, element: Unknown, low: int | None) -> Dim:
    scalar = b.cast(b.reshape(element.tensor, [element.tensor.size])[element.position], I64)
    if low is None:
        return bind(b, b.add(Map("min"), b.add(Map("max"), scalar, b.tensor(-MAX_SIZE)), b.tensor(MAX_SIZE)), -MAX_SIZE)
    size = bind(b, scalar, low)
    if low >= 0:
        b._scope.bound[element] = size
    return size


class _Tracer:
    """Follows each element on its own, since exporters list sizes that are known beside one that is not."""

    def __init__(self, b: GraphBuilder) -> None:
        self._b, self._done = b, dict[Value, Array]()

    def elements(self, x: Value, depth: int = _DEEPEST) -> Array:
        """An array of Dim and Unknown."""
        if x not in self._done:
            found = symbolic.content(x)
            if found is None:
                found = np.empty(ints(x.shape), OBJECT)
                found[...] = self._traced(x, depth) if depth and symbolic.is_small(x.type) else None
                for position, element in enumerate(found.flat):
                    if element is None:
                        found.flat[position] = self._bound_before(Unknown(x, position))
            self._done[x] = found
        return self._done[x]

    def _bound_before(self, element: Unknown) -> Dim | Unknown:
        scopes = self._b._scope.open_scopes()
        return next((scope.bound[element] for scope in scopes if element in scope.bound), element)

    def _traced(self, x: Value, depth: int) -> Any:
        """None stands for an element that is first computed here."""
        op = x.op
        if op is None or not all(symbolic.is_small(y.type) for y in x.operands) or next(op.dims(), None) is not None:
            return None
        inputs = [self.elements(y, depth - 1) for y in x.operands]
        match op:
            case View() | Concat():
                return op.evaluate(*inputs)
            case Gather() if x.operands[1].data is not None:
                return op.evaluate(inputs[0], x.operands[1].data)
            case Cast() if x.dtype == I64 and x.operands[0].dtype != BOOL:
                return inputs[0]
            case Where():
                return np.frompyfunc(self._chosen, 3, 1)(*inputs)
            case Map() if function := symbolic.total_function(op.function, x.operands[0].dtype):

                def result(*operands: Dim | Unknown) -> Dim | None:
                    size = None if any(isinstance(n, Unknown) for n in operands) else function(*operands)
                    return self._if_short(size) if symbolic.fits(size, x.dtype) else None

                return np.frompyfunc(result, len(inputs), 1)(*inputs)
        return None

    def _chosen(self, condition: Dim | Unknown, a: Dim | Unknown, b: Dim | Unknown) -> Dim | Unknown | None:
        if isinstance(condition, int) or a == b:
            return a if condition else b
        if isinstance(condition, Unknown) or isinstance(a, Unknown) or isinstance(b, Unknown):
            return None
        return self._if_short(b + condition * (a - b))

    def _if_short(self, size: Dim | None) -> Dim | None:
        size = None if size is None else self._b.facts.simplified(size)
        return size if size is not None and length(size) <= LONGEST_FORMULA else None
