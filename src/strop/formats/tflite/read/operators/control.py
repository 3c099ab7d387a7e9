"""Branches, loops, calls and resource variables."""

from collections.abc import Sequence

from strop.builder import GraphBuilder
from strop.builder.control import Step
from strop.errors import ModelError, UnsupportedError
from strop.formats.tflite.read.model import Operator, called_subgraphs
from strop.formats.tflite.read.operators.layers import plain
from strop.formats.tflite.read.registry import Complex, Handle, Item, Node, lowers
from strop.ir.dims import Dim, known
from strop.ir.graph import Value
from strop.ir.types import Array
from strop.ops.base import Op
from strop.ops.foreign import Callback


def _values(items: Sequence[Item]) -> list[Value]:
    """The tensors that items consist of."""
    parts = (part for x in items for part in ((x.real, x.imag) if isinstance(x, Complex) else [x]))
    return [part for part in parts if isinstance(part, Value)]


def _like(items: Sequence[Item], values: Sequence[Value]) -> list[Item]:
    """The inverse of `_values`."""
    rest = iter(values)
    return [
        x if isinstance(x, Handle) else Complex(next(rest), next(rest)) if isinstance(x, Complex) else next(rest)
        for x in items
    ]


def _require_same_resources(a: Sequence[Item], b: Sequence[Item]) -> None:
    if [x for x in a if isinstance(x, Handle)] != [x for x in b if isinstance(x, Handle)]:
        raise UnsupportedError("which resource is meant must not be left to run time")


@lowers("IF")
def _if(b: GraphBuilder, n: Node) -> list[Item]:
    built: list[list[Item]] = []

    def side(option: str) -> list[Value]:
        built.append(n.translation.call(n.options[option], n.arguments[1:]))
        return _values(built[-1])

    results = b.branch(n[0], lambda: side("thenSubgraphIndex"), lambda: side("elseSubgraphIndex"))
    _require_same_resources(built[0], built[-1])
    return _like(built[0], results)


@lowers("STABLEHLO_CASE")
def _case(b: GraphBuilder, n: Node) -> list[Item]:
    """An index outside the branches takes the last."""
    index, branches = b.reshape(n[0], ()), called_subgraphs(n.operator)
    built: list[list[Item]] = []
    if not branches:
        raise ModelError("it has no branch")

    def taken(number: int) -> list[Value]:
        built.append(n.translation.call(branches[number], n.arguments[1:]))
        _require_same_resources(built[0], built[-1])
        return _values(built[-1])

    def from_branch(number: int) -> list[Value]:
        if number == len(branches) - 1:
            return taken(number)
        with b.nested():
            return b.branch(b.map("equal", index, number), lambda: taken(number), lambda: from_branch(number + 1))

    results = from_branch(0)
    return _like(built[0], results)


@lowers("WHILE")
def _while(b: GraphBuilder, n: Node) -> list[Item]:
    """What the body passes on untouched is not carried, so that weights stay constants."""
    body, initial = n.translation.subgraph(n.options["bodySubgraphIndex"]), n.arguments
    if not len(body.inputs) == len(body.outputs) == len(initial):
        raise ModelError(f"the body must take and give the loop's {len(initial)} values")
    changing = [i for i in range(len(initial)) if body.inputs[i] is not body.outputs[i]]
    start = [initial[i] for i in changing]

    def state(carried: Sequence[Value]) -> list[Item]:
        now = dict(zip(changing, _like(start, carried), strict=True))
        return [now.get(i, item) for i, item in enumerate(initial)]

    def goes_on(items: Sequence[Item]) -> Value:
        results = _values(n.translation.call(n.options["condSubgraphIndex"], items))
        if len(results) != 1:
            raise ModelError(f"the condition must give one result, got {len(results)}")
        return results[0]

    def iterate(_: Dim, *carried: Value) -> Step:
        after = n.translation.call(n.options["bodySubgraphIndex"], state(carried))
        _require_same_resources(initial, after)
        return Step(_values([after[i] for i in changing]), go=goes_on(after))

    return state(b.loop(iterate, _values(start), go=goes_on(initial)))


@lowers("STABLEHLO_COMPOSITE")
def _composite(b: GraphBuilder, n: Node) -> list[Item]:
    return n.translation.call(n.options["decompositionSubgraphIndex"], n.arguments)


@lowers("CALL_ONCE")
def _call_once(b: GraphBuilder, n: Node) -> list[Item]:
    """It runs while the model is read: what it assigns is where variables start, at first and after a reset."""
    n.translation.initializing = True
    try:
        return n.translation.call(n.options["initSubgraphIndex"], [])
    finally:
        n.translation.initializing = False


def variable_name(handle: Operator) -> str:
    parts = (handle.options[option] for option in ("container", "sharedName"))
    return "/".join(part.decode(errors="replace") for part in parts if part)


@lowers("VAR_HANDLE")
def _var_handle(b: GraphBuilder, n: Node) -> Handle:
    return Handle(variable_name(n.operator))


def _evaluated(b: GraphBuilder, x: Value) -> Array:
    """A constant that the builder left unfolded, for being large or quantized."""
    op, shape = x.op, known(x.shape)
    if not isinstance(op, Op) or op.graphs or isinstance(op, Callback) or shape is None or any(op.dims()):
        return b.array(x, "a variable's first value")
    with b.nested():
        arrays = [_evaluated(b, operand) for operand in x.operands]
    return b.evaluated(op, arrays, x.type, shape)


@lowers("ASSIGN_VARIABLE")
def _assign_variable(b: GraphBuilder, n: Node) -> list[Item]:
    name, value, starts = n.item(0, Handle).name, plain(b, n[1]), n.translation.first_values
    if n.translation.initializing:
        starts[name] = b.constant(_evaluated(b, value))
        return []
    if name not in starts:
        shape = [b.assume(size, "a variable's shape") for size in value.shape]
        starts[name] = b.constant(_evaluated(b, b.full(shape, 0, value.dtype)))
    b.variable(name, starts[name])
    b.assign(name, value)
    return []


@lowers("READ_VARIABLE")
def _read_variable(b: GraphBuilder, n: Node) -> Value:
    """One that nothing has assigned yet is zero, as in TFLite Micro."""
    name, starts = n.item(0, Handle).name, n.translation.first_values
    if name not in starts:
        starts[name] = plain(b, n.translation.zeros(n.output))
    if n.translation.initializing:
        return starts[name]
    b.variable(name, starts[name])
    return b.read(name)
