"""What every operator has: attributes, a shape rule and a NumPy reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

from strop.errors import ModelError
from strop.ir.axes import Order
from strop.ir.dims import Call, Dim, Shape, at_least, differs, maximum, minimum, positive
from strop.ir.graph import Guard, Operation, Value
from strop.ir.records import record
from strop.ir.types import Array, Category, DType, TensorType, category, show_shape

if TYPE_CHECKING:
    from strop.builder import GraphBuilder

FLOAT: tuple[Category, ...] = ("float",)
INTEGER: tuple[Category, ...] = ("int", "uint")
NUMBER = (*FLOAT, *INTEGER)
PYTHON_STEP = 4096  # one turn of a loop in Python, as the number of elements that NumPy handles meanwhile


def _either(a: Dim, b: Dim) -> Dim:
    """The broadcast of two sizes, of which either may be 1."""
    return maximum(a, b) * positive(minimum(a, b))


def _covers(size: Dim, part: Dim) -> bool:
    """Whether `size` is the broadcast of the two. The greater is, unless it is 1 and the other is 0."""
    return differs(size, 1) == 1 or (at_least(size, part) and _empty_only_with(part, size)) or _absorbed(part, size)


def _empty_only_with(part: Dim, size: Dim) -> bool:
    if at_least(part, 1) or at_least(part, size):
        return True
    call = None if isinstance(part, int) else part.atom
    return isinstance(call, Call) and call.kind == "min" and all(_empty_only_with(x, size) for x in (call.a, call.b))


def _absorbed(part: Dim, size: Dim) -> bool:
    """Whether `size` is a broadcast that `part` went into already, so that formulas do not grow with each operator."""
    atoms = [] if isinstance(size, int) else next(iter(size.terms))
    pairs = [(x.a, x.b) for x in atoms if isinstance(x, Call) and x.kind == "max" and _either(x.a, x.b) == size]
    return any(side == part or _absorbed(part, side) for pair in pairs for side in pair)


def literal(text: str) -> str:
    """As part of a guard's message, in which braces stand for details."""
    return text.replace("{", "{{").replace("}", "}}")


class Rules:
    """The conditions of a shape rule: proved, refused, or kept as guards for run time."""

    def __init__(self, source: str = "") -> None:
        self.source = source
        self.guards: list[Guard] = []

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise ModelError(message)

    def guard(self, dim: Dim, exact: bool, message: str, *details: Dim) -> None:
        """`dim` must be zero if `exact`, else not negative. `message` has a {} for each detail."""
        if dim == 0 or (not exact and at_least(dim, 0)):
            return
        if differs(dim, 0) == 1 if exact else at_least(-1, dim):
            raise ModelError(message.format(*details))
        self.guards.append(Guard(dim, exact, self.source, message, details))

    def equal(self, a: Dim, b: Dim, what: str) -> Dim:
        """The simpler of two sizes that must agree."""
        self.guard(a - b, True, literal(what) + " must agree, got {} and {}", a, b)
        return b if isinstance(b, int) else a

    def at_least(self, a: Dim, b: Dim, what: str) -> None:
        self.guard(a - b, False, literal(what) + " must be at least {}, got {}", b, a)

    def category(self, x: TensorType, allowed: Sequence[Category], what: str = "the input") -> None:
        if category(x.dtype) not in allowed:
            raise ModelError(f"{what} must be {' or '.join(allowed)}, got {x.dtype.name}")

    def same_dtype(self, *types: TensorType) -> DType:
        if any(t.dtype != types[0].dtype for t in types):
            raise ModelError(f"the inputs must have one type, got {' and '.join(t.dtype.name for t in types)}")
        return types[0].dtype

    def axes(self, x: TensorType, *axes: int) -> None:
        if len(set(axes)) < len(axes) or not all(0 <= axis < x.rank for axis in axes):
            raise ModelError(f"axes {list(axes)} do not suit a tensor of shape {show_shape(x.shape)}")

    def stretches(self, size: Dim, target: Dim) -> None:
        """A size that broadcasts to `target`: it is that, or 1."""
        if size not in (1, target):
            self.guard(differs(size, 1) * differs(size, target), True, "cannot broadcast size {} to {}", size, target)

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        result: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                if isinstance(size, int) and isinstance(result[axis], int) and len({1, size, result[axis]}) == 3:
                    raise ModelError(f"cannot broadcast shapes {' and '.join(map(show_shape, shapes))}")
                result[axis] = self._broadcast(result[axis], size)
        return tuple(result)

    def _broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if isinstance(b, int) or (not isinstance(a, int) and differs(b, 1) == 1):
            size = b
        elif _covers(a, b):
            size = a
        else:
            size = b if _covers(b, a) else _either(a, b)
        self.stretches(a, size)
        self.stretches(b, size)
        return size


@record
class Op(Operation):
    """An operator. Its `evaluate` is the specification: it folds constants, and kernels are tested against it."""

    # Whether quantized inputs reach the operator as they are. If not, the builder dequantizes them first.
    takes_quantized: ClassVar[bool] = False
    # Whether it only moves elements, and so serves every element type.
    moves: ClassVar[bool] = False

    def infer(self, rules: Rules, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...]:
        """The types of the results, from the TensorType of each input."""
        raise NotImplementedError

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The result (or a tuple of them) from an array for each input. Symbols have been replaced by then."""
        raise NotImplementedError

    def working_axes(self, shape: Shape) -> Sequence[int]:
        """The axes of the first input, which has `shape`, along which it combines, moves or tells apart elements.

        Along any other axis, each index is computed alone and like the rest. To name all axes is always safe.
        """
        return range(len(shape))

    def on_source_axes(self, order: Order) -> Self:
        """The operator that does to x what this one does to x transposed by `order`, if there is one."""
        raise NotImplementedError

    def folding_cost(self, size: int, *arrays: Array) -> int:
        """About how many elements `evaluate` goes through on these inputs, for a result of `size`."""
        return max([size, *(array.size for array in arrays)])


@record
class AlongAxes(Op):
    """The family that works along chosen axes of its first input, whichever they are, and has `on_source_axes`."""


@record
class Composite(Op):
    """An operator that is defined by its expansion into others, and stays whole until a pass expands it.

    Writers, the quantizer and back ends each keep those that they know, and expand the rest.
    """

    def expand(self, b: GraphBuilder, *args: Any, **kwargs: Any) -> Value:
        """The result in simpler operators, from a Value for each input."""
        raise NotImplementedError


def ints(dims: Sequence[Dim]) -> tuple[int, ...]:
    """Attributes as `evaluate` sees them."""
    return tuple(dims)  # type: ignore[arg-type]


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
