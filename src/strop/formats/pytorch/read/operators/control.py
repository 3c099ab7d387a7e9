"""Branches, loops, assertions, and arithmetic on plain numbers."""

from collections.abc import Sequence
from typing import Any

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.builder.rearranging import step_of
from strop.errors import ModelError, UnsupportedError
from strop.formats.pytorch.read import assumptions, numbers
from strop.formats.pytorch.read.numbers import Number, Real
from strop.formats.pytorch.read.program import Body
from strop.formats.pytorch.read.registry import Node, Operand, operator
from strop.ir.dims import Dim, Expr
from strop.ir.graph import Value
from strop.ir.types import BOOL

_ON_NUMBERS = {
    "_operator": "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_ lshift rshift",
    "math": "trunc floor ceil sqrt",
    "builtins": "round abs",
    "torch": "sym_not sym_int sym_float sym_ite sym_max sym_min sym_sqrt _sym_sqrt",
}


@operator(*(f"{module}.{name}" for module, names in _ON_NUMBERS.items() for name in names.split()))
def on_numbers(
    b: GraphBuilder,
    n: Node,
    first: Number,
    second: Number | None = None,
    third: Number | None = None,
) -> Number:
    function = numbers.SPELLINGS[n.name.rpartition(".")[2]]
    return numbers.compute(b, function, *(x for x in (first, second, third) if x is not None))


@operator("torch.sym_sum")
def sum_of_numbers(b: GraphBuilder, n: Node, args: Sequence[Number]) -> Number:
    return numbers.compute(b, "add", 0, *args)


@operator("item _local_scalar_dense", ranks="one")
def item(b: GraphBuilder, n: Node, x: Value) -> Number:
    return numbers.from_tensor(b, x)


@operator("is_nonzero", ranks="one")
def is_nonzero(b: GraphBuilder, n: Node, x: Value) -> Number:
    return numbers.from_tensor(b, b.cast(x, BOOL))


@operator("_assert_tensor_metadata", ignores="a size stride")
@operator("promote_types", ignores="type1 type2")
@operator("sym_constrain_range sym_constrain_range_for_size", ignores="size min max")
def known_already(b: GraphBuilder, n: Node) -> list[Value]:
    """The declared types say as much, or else assertions that follow."""
    return []


@operator("_assert_scalar _assert_async")
def assertion(b: GraphBuilder, n: Node, x: Operand, assert_msg: str = "an assertion fails") -> list[Value]:
    if isinstance(x, Value):
        n.translation.conditions.append((b.reshape(b.cast(x, BOOL), ()), assert_msg))
    else:
        assumptions.require(n.translation, x, assert_msg)
    return []


def _tensors(b: GraphBuilder, values: Sequence[Any]) -> list[Value]:
    """Numbers pass through branches and loops as scalars."""
    if not all(isinstance(x, Value | int | float | Expr | Real) for x in values):
        raise UnsupportedError("a body can give only real tensors and numbers")
    return [x if isinstance(x, Value) else numbers.as_tensor(b, x) for x in values]


def _as_results(b: GraphBuilder, n: Node, values: Sequence[Value]) -> list[Operand]:
    pairs = zip(n.call.results, values, strict=False)
    return [x if name is None or name in n.translation.body.tensors else numbers.from_tensor(b, x) for name, x in pairs]


@operator("higher_order.cond")
def branch(
    b: GraphBuilder, n: Node, pred: Operand, true_fn: Body, false_fn: Body, operands: Sequence[Operand] = ()
) -> list[Operand]:
    def results_of(body: Body) -> list[Value]:
        return _tensors(b, n.translation.call_body(body, operands))

    (condition,) = _tensors(b, [pred])
    return _as_results(b, n, b.branch(condition, lambda: results_of(true_fn), lambda: results_of(false_fn)))


@operator("higher_order.while_loop")
def while_loop(
    b: GraphBuilder,
    n: Node,
    cond_fn: Body,
    body_fn: Body,
    carried_inputs: Sequence[Operand],
    additional_inputs: Sequence[Operand] = (),
) -> list[Operand]:
    def results_of(body: Body, values: Sequence[Value]) -> list[Value]:
        pairs = zip(carried_inputs, values, strict=True)
        carried = [x if isinstance(first, Value) else numbers.from_tensor(b, x) for first, x in pairs]
        if not (results := n.translation.call_body(body, [*carried, *additional_inputs])):
            raise ModelError("its body gives nothing")
        return _tensors(b, results)

    start = _tensors(b, carried_inputs)
    last = b.while_loop(lambda *x: results_of(cond_fn, x)[0], lambda *x: results_of(body_fn, x), start)
    return _as_results(b, n, last)


@operator("higher_order.scan")
def scan(
    b: GraphBuilder,
    n: Node,
    combine_fn: Body,
    init: Sequence[Value],
    xs: Sequence[Value],
    additional_inputs: Sequence[Operand] = (),
) -> list[Value]:
    if not xs or not xs[0].rank:
        raise ModelError("it has nothing to go through")

    def step(index: Dim, *carried: Value) -> Step:
        slices = [step_of(b, x, index) for x in xs]
        results = _tensors(b, n.translation.call_body(combine_fn, [*carried, *slices, *additional_inputs]))
        return Step(results[: len(init)], results[len(init) :])

    return b.loop(step, init, limit=xs[0].shape[0])


@operator("higher_order.map_impl")
def map_slices(b: GraphBuilder, n: Node, f: Body, xs: Sequence[Value], pos_args: Sequence[Operand] = ()) -> list[Value]:
    return scan(b, n, f, [], xs, pos_args)
